"""The kernel that is differentiated, in the form that the backward pass is derived from."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from gpulab.derive.gradients import refusals
from gpulab.derive.gradients.activity import WRITES, Activity
from gpulab.derive.gradients.cancelling import with_constant_peaks
from gpulab.derive.gradients.lowering import lowered
from gpulab.derive.gradients.products import Product, find_products
from gpulab.derive.gradients.structuring import structured, zeros
from gpulab.derive.gradients.tilings import GridTiling
from gpulab.derive.inputs import inputs_of
from gpulab.derive.ownership import Coverage, coverages_of
from gpulab.tileir.counts import address_inputs, control_inputs
from gpulab.tileir.effects import accesses
from gpulab.tileir.ir import Op, Program, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer import print_kernel
from gpulab.tileir.printer.facts import Facts
from gpulab.tileir.printer.specs import KernelSpec
from gpulab.tileir.printer.user_names import UserNames
from gpulab.tileir.rewriting import Rewriter, rewrite, without_dead_code
from gpulab.tileir.touches import Form, loop_counters, touches

# In the IR every access has strides or offsets. Only the printer finds which of them are plain
# indices, so its source is searched for those that are left.
_SIGNS_OF_OFFSETS = ".get_raw_memory(", ".from_foreign(", ".strides["


class Forward:
    """The forward program, without jumps and with only the outputs in `of`, and its analyses.

    Arguments are known by their `Input.place`. An array's twin is the array that holds its
    gradient, or for an output its seed. If the kernel is `by_offsets`, it computes addresses from
    its arrays' strides, so their twins need the same strides.
    """

    def __init__(
        self, program: Program, spec: KernelSpec, wrt: Collection[int], of: Collection[int]
    ) -> None:
        self.spec, self.wrt, self.of = spec, wrt, of
        self.inputs = {each.place: each for each in inputs_of(spec)}
        known = accesses(program)
        outputs = [op for op in program.body.find(WRITES) if set(known[op].parameters) & set(of)]
        names = {place: each.name for place, each in self.inputs.items()}
        refusals.require_repeatable(program, outputs, names)
        source = print_kernel(program, spec)
        self.by_offsets = any(sign in source for sign in _SIGNS_OF_OFFSETS)
        program = structured(without_dead_code(_plain(program, outputs)))
        program = without_dead_code(lowered(Activity(program, wrt)))
        program = _without_idle_writes(Activity(program, wrt), of)
        program = with_constant_peaks(Activity(program, wrt))
        self.program, self.activity = program, Activity(program, wrt)
        refusals.require_no_bit_casts(self.activity)
        self.places = {op: access.parameters[0] for op, access in accesses(program).items()}
        self.writes = program.body.find(WRITES)
        self._activities: dict[tuple[Op, ...], Activity] = {(): self.activity}

    def activity_beside(self, products: Sequence[Product]) -> Activity:
        """What is left for the derived kernel when other kernels take these products."""
        if (ops := tuple(product.op for product in products)) not in self._activities:
            self._activities[ops] = Activity(self.program, self.wrt, ops)
        return self._activities[ops]

    @cached_property
    def coverages(self) -> dict[Op, Coverage | None]:
        return coverages_of(self.program, touches(self.program))

    @cached_property
    def tilings(self) -> dict[Op, GridTiling | None]:
        return {op: GridTiling.of(coverage) for op, coverage in self.coverages.items()}

    @cached_property
    def stored_in_loops(self) -> dict[Op, set[int]]:
        """For each loop, the places of the arrays that it stores to."""
        return {
            loop: {self.places[op] for op in loop.regions[0].find(Kind.STORE)}
            for loop in self.program.body.find(Kind.FOR)
        }

    @cached_property
    def counters(self) -> dict[Op, Form | None]:
        return loop_counters(self.program)

    @cached_property
    def products(self) -> list[Product]:
        return list(find_products(self.activity))

    @cached_property
    def steering(self) -> list[int]:
        """The parameters that decide which elements it touches, floats apart."""
        ops, parameters = self.activity.flow.ops, self.program.body.parameters
        roots = (value for op in ops for value in (*address_inputs(op), *control_inputs(op)))
        used = self.activity.flow.ancestors(roots)
        return [i for i, x in enumerate(parameters) if x in used and x.type.element[0] == "i"]


def _plain(program: Program, outputs: Collection[Op]) -> Program:
    """With no other effects and no undefined padding. Its ops carry the user's names."""
    names = UserNames(Facts(program))

    def rule(b: Rewriter, op: Op) -> Sequence[Value] | None:
        if op.kind in Kind.EFFECT | Kind.DEPENDENCY and op not in outputs:
            return zeros(b, op.results)
        attrs = dict(op.attrs)
        if op.kind is Kind.FOR:
            attrs["counter"] = names.of_counter(op)
        elif op.kind not in Kind.CONTROL:
            attrs["names"] = tuple(map(names.of_result, op.results))
        if op.kind is Kind.LOAD:
            attrs |= {"order": "weak", "scope": None}
            view = attrs.get("view")
            if view and view.padding is None and op.type.size > 1 and not all(attrs["inbounds"]):
                attrs["view"] = replace(view, padding=0.0)
        return b.copy(replace(op, attrs=attrs))

    return rewrite(program, rule)


def _without_idle_writes(activity: Activity, of: Collection[int]) -> Program:
    """Drops the writes to each array that gets nothing from the inputs."""
    known = accesses(activity.program)
    writes = {op: known[op].parameters[0] for op in activity.program.body.find(WRITES)}
    fed = {place for op, place in writes.items() if op.operand("value") in activity.values}
    idle = {op for op, place in writes.items() if place not in fed or place not in of}
    rule = lambda b, op: zeros(b, op.results) if op in idle else None
    return without_dead_code(rewrite(activity.program, rule))
