"""From a merged stage to cuTile source, and to the call of that kernel."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from gpulab.derive.fusion import interface
from gpulab.derive.fusion.merging import trimmed
from gpulab.derive.fusion.stages import LaunchStage, StageArgument, StageBuilder
from gpulab.derive.ownership import Runs, Unlisted
from gpulab.derive.source import kernel_from
from gpulab.runtime.call import Call
from gpulab.tileir.counts import address_inputs, control_inputs
from gpulab.tileir.dataflow import Dataflow
from gpulab.tileir.ir import INTEGER_BITS, Op, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer import ConstantSpec, KernelSpec, print_kernel
from gpulab.tileir.printer.arithmetic import float_sum
from gpulab.tileir.printer.rules import RULES
from gpulab.tileir.printer.writer import SourceWriter, call
from gpulab.tileir.rewriting import Rewriter, rewrite
from gpulab.tileir.touches import Form, integer_forms

_ROUNDED = '''\
def rounded(product):
    """Keeps cuTile from joining a product and a sum into one fma, which would round otherwise."""
    return ct.expand_dims(product, 0).reshape(product.shape)
'''
_HIDDEN = '''\
def hidden(n):
    """Always n. The compiler can't see that, so it doesn't unroll the loop."""
    return n + ct.maximum(ct.bid(0) - ct.num_blocks(0), 0)
'''
_HELPERS = {"rounded": _ROUNDED, "hidden": _HIDDEN}


def _maximum(w: SourceWriter, op: Op) -> None:
    if op.attrs.get("hides"):
        w.let(op.results[0], call("hidden", w.operands(op.inputs, "int32")[0]), "int32")
    else:
        RULES[op.name](w, op)


_RULES = RULES | {
    "maxi": _maximum,
    "addf": float_sum("add", "+", "rounded({product})"),
    "subf": float_sum("sub", "-", "rounded({product})"),
}
_loaded = lru_cache(256)(kernel_from)


def call_of(stage: LaunchStage, parts: Sequence[LaunchStage] = ()) -> Call:
    """Prints and loads the stage's kernel, and binds it to the stage's arguments.

    The proofs hold only for these shapes and for the integers that steer its accesses, so the
    kernel asserts them. `parts` are the recorded launches that went into it, in their order.
    """
    stage = _with_hidden_stops(stage)
    flow = Dataflow(stage.program)
    used = {value for op in stage.program.body.walk() for value in op.inputs}
    steering = flow.ancestors(
        value for op in flow.ops for value in (*address_inputs(op), *control_inputs(op))
    )
    kept = [each for each, values in stage.parameters.items() if values[0] in used]
    kept.sort(key=lambda each: (not each.is_array, each.is_array and each.extent in stage.written))
    fixed = [
        each
        for each in kept
        if each.elements[0] in INTEGER_BITS and stage.parameters[each][0] in steering
    ]
    b = StageBuilder(each for each in kept if each not in fixed)
    b.rule = partial(_tidied, flow, integer_forms(stage.program))
    for each, values in stage.parameters.items():
        if each in b.arguments:
            b.substitute(values, b.given(each))
            continue
        for slot, value in enumerate(values):
            if value in used:
                b.substitute([value], [_stand_in(b, each, slot)])
    b.run(stage.program.body.ops[:-1])

    named = interface.named(kept, parts)
    specs = {name: ConstantSpec(x.value) if x in fixed else x.spec for name, x in named.items()}
    spec = KernelSpec(stage.name, specs, stage.hints)
    helpers = _HELPERS | {interface.MISFIT: interface.misfit_source(specs)}
    kernel = _loaded(print_kernel(b.program(), spec, _RULES, helpers, interface.MISFIT))
    given = (each.value.owner if each.is_array else each.value for each in kept)
    return kernel[trimmed(stage.grid)].bind(*given)


def _with_hidden_stops(stage: LaunchStage) -> LaunchStage:
    """Hides from the compiler each loop's stop that depends only on the arguments.

    The merged kernel's shapes are static, so it would otherwise unroll loops that were tuned as
    loops.
    """
    forms, runs = integer_forms(stage.program), Runs(stage.numbers._replace(grid=(1,)), ())
    stops: dict[Op, int] = {}
    for loop in stage.program.body.find(Kind.FOR):
        form = forms.get(loop.inputs[1])
        symbols = {atom.name for atom in form.atoms() if not atom.arguments} if form else set()
        if form and symbols == {"parameter"} and loop.inputs[1].type.element == "i32":
            with suppress(Unlisted):
                if abs(stop := int(runs.of(form)[0])) < 2**31:
                    stops[loop] = stop

    def rule(b: Rewriter, op: Op) -> Sequence[Value] | None:
        if op not in stops:
            return None
        number = b.constant(stops[op], "i32")
        stop = b.op("maxi", number, number)
        b.last.attrs["hides"] = True
        results = b.copy(op)
        start, _stop, *rest = b.last.inputs
        b.last.operands = {"values": (start, stop, *rest)}
        return results

    return stage.with_program(rewrite(stage.program, rule)) if stops else stage


def _tidied(
    flow: Dataflow, forms: Mapping[Value, Form | None], b: Rewriter, op: Op
) -> Sequence[Value] | None:
    """The positions in the tile at index 0 need no `0 * T +` before them."""
    match flow.operands_of(op.results[0], "addi") if op.results else ():
        case [start, lanes] if (made := flow.producer.get(lanes)) and made.kind is Kind.IOTA:
            if (form := forms.get(start)) and form.number == 0 and not form.provisos:
                return [b.new[lanes]]
    return None


def _stand_in(b: StageBuilder, gone: StageArgument, slot: int) -> Value:
    """What replaces one number of an argument that the kernel doesn't take.

    It is a constant, or the same length of another array if there is one, which reads better.
    """
    number, element = gone.numbers[slot], gone.elements[slot]
    if gone.is_array and slot <= len(gone.extent.shape):
        for other in reversed(b.arguments):
            alike = other.is_array and other.extent.shape == gone.extent.shape
            if alike and other.elements == gone.elements:
                return b.given(other)[slot]
    return b.constant(number, element)
