"""From a recipe to a kernel: the backward program, trimmed, printed and loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from gpulab.derive.gradients import pinning
from gpulab.derive.gradients.forward import Forward
from gpulab.derive.gradients.parameters import DerivedParameter
from gpulab.derive.gradients.recipes import Recipe
from gpulab.derive.gradients.reversing import Reverser
from gpulab.derive.source import kernel_from
from gpulab.frontend import hinting
from gpulab.runtime.kernel import Kernel
from gpulab.tileir.dataflow import Dataflow
from gpulab.tileir.ir import Op, Program, Region, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer import KernelSpec, print_kernel
from gpulab.tileir.printer.arithmetic import function
from gpulab.tileir.printer.rules import RULES
from gpulab.tileir.printer.writer import SourceWriter, call
from gpulab.tileir.rewriting import Rewriter, live_parts, rewrite, without_dead_code

_TIMES = '''\
def times(a, b):
    """A lane that is masked or padded gives 0, even beside a NaN."""
    return ct.where((a == 0) | (b == 0), 0, a * b)
'''
_loaded = lru_cache(256)(kernel_from)


@dataclass(frozen=True)
class Derived:
    kernel: Kernel
    parameters: Sequence[DerivedParameter]
    spec: KernelSpec
    program: Program

    def hinted(self, given: Mapping[str, Any]) -> "Derived":
        """The `given` hints replace its own, and None drops one."""
        hints = {**self.spec.hints, **hinting.plain(dict(given))}
        hints = {name: hint for name, hint in hints.items() if hint is not None}
        spec = KernelSpec(self.spec.name, self.spec.parameters, hints)
        return replace(self, kernel=self.kernel.replace_hints(**given), spec=spec)

    @cached_property
    def source(self) -> str:
        return _printed(self.program, self.spec)


def derive(forward: Forward, recipe: Recipe) -> Derived | None:
    """The derived kernel for this recipe, or None if launches of `product` do all the work."""
    reverser = Reverser(forward, recipe)
    candidates = list(reverser.given.all.values())
    program = reverser.program()
    order = program.body.parameters
    program = _finished(program, {each.values[0] for each in candidates if each.role == "tape"})
    if not program.body.find(Kind.EFFECT):
        return None
    new = dict(zip(order, program.body.parameters, strict=True))
    used = {value for op in program.body.walk() for value in op.inputs}
    kept = [each for each in candidates if any(new[value] in used for value in each.values)]
    body = Region(tuple(new[value] for each in kept for value in each.values), program.body.ops)
    # The backward pass holds more tiles at once, so the forward's occupancy would make it spill.
    hints = {name: hint for name, hint in forward.spec.hints.items() if name != "occupancy"}
    hints = {name: hint for name, hint in hints.items() if hint is not None}
    spec = KernelSpec(f"{forward.spec.name}_backward", {p.name: p.spec for p in kept}, hints)
    program = pinning.pinned(replace(program, body=body))
    return Derived(_loaded(_printed(program, spec)), kept, spec, program)


def _printed(program: Program, spec: KernelSpec) -> str:
    return print_kernel(program, spec, _RULES, {"times": _TIMES, "in_place": pinning.HELPER})


def _finished(program: Program, tapes: set[Value]) -> Program:
    """Without dead code, the tapes that are never read, and the forward's lines."""
    flow = Dataflow(program)
    idle = {op for op in program.body.find(Kind.STORE) if op.operand("pointer") in tapes}
    while True:
        live = live_parts(program, flow, idle)[0]
        read = {op.operand("pointer") for op in live if op.kind is Kind.LOAD}
        if not (needed := {op for op in idle if op.operand("pointer") in read}):
            break
        idle -= needed
    # The barriers that come with TMA and with loads ahead can hang the GPU beside atomics in loops.
    plain = any(loop.regions[0].find(Kind.UPDATE) for loop in program.body.find(Kind.LOOP))

    def rule(b: Rewriter, op: Op) -> Sequence[Value]:
        attrs = dict(op.attrs)
        if plain and "view" in attrs:
            given = attrs.get("hints", {}).get("default", {})
            attrs["hints"] = {"default": given | {"allow_tma": False, "latency": 1}}
        return () if op in idle else b.copy(replace(op, attrs=attrs, location=None, call_site=None))

    return without_dead_code(rewrite(program, rule))


def _product(w: SourceWriter, op: Op) -> None:
    if op.attrs.get("absorbing"):
        dtype = w.dtype(*op.inputs)
        w.let(op.results[0], call("times", *w.operands(op.inputs, dtype)), dtype)
    else:
        RULES[op.name](w, op)


def _comparison(w: SourceWriter, op: Op) -> None:
    if op.attrs.get("pins"):
        counter = w.operands(op.inputs, w.dtype(*op.inputs))[0]
        w.let(op.results[0], call("in_place", counter), "bool_")
    else:
        RULES[op.name](w, op)


# cuTile may contract these sums as it likes.
_SUMS = {"addf": function("add", "+"), "subf": function("sub", "-")}
_RULES = RULES | _SUMS | {"mulf": _product, "cmpi": _comparison}
