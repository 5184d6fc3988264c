"""The floating-point work of an op, and the part of a program that is known without any data."""

from collections.abc import Callable

from gpulab.tileir.dataflow import Dataflow
from gpulab.tileir.ir import Op, Program, Value
from gpulab.tileir.kinds import Kind


def flops(op: Op) -> int:
    """What one block spends on the op, padding included. A loop's body is not counted here."""
    if op.kind is Kind.MATMUL:
        return 2 * op.type.size * op.operand("x").type.shape[-1]
    if op.kind in Kind.FOLD:
        tile = op.inputs[0].type
        combinations = tile.size - tile.size // tile.shape[op.attrs["axis"]]
        return combinations * sum(map(flops, op.regions[0].ops))
    if op.is_atomic_float_add:
        return op.operand("value").type.size
    return op.info.flops and op.info.flops * op.type.size


def control_inputs(op: Op) -> tuple[Value, ...]:
    """The operands that decide where control goes."""
    return op.inputs[: {Kind.IF: 1, Kind.FOR: 3}.get(op.kind, 0)]


def address_inputs(op: Op) -> list[Value]:
    """The operands that decide which elements a memory op touches."""
    names = ("pointer", "shape", "strides", "index", "mask")
    return [value for name in names for value in op.operands.get(name, ())]


class DataDependence:
    """`values` depend on what the arrays hold, and so does whether or how often `ops` run.

    `is_known(load)` says that the result of a load or an atomic is not to count as data.
    """

    def __init__(self, program: Program, is_known: Callable[[Op], bool]) -> None:
        self.flow = Dataflow(program)
        self.values: set[Value] = set()
        self.ops: set[Op] = set()
        for op in self.flow.ops:
            if op.kind in (Kind.LOAD, Kind.UPDATE) and not is_known(op):
                self.values.update(op.results)
        sizes = None
        while sizes != (sizes := (len(self.values), len(self.ops))):
            for value, sources in self.flow.sources.items():
                if not self.values.isdisjoint(sources):
                    self.values.add(value)
            self._follow_control(program.body.ops)

    def steers(self, access: Op) -> bool:
        """Whether the data decides if a memory op runs, or which elements it touches."""
        return access in self.ops or not self.values.isdisjoint(address_inputs(access))

    def _follow_control(self, ops: list[Op]) -> set[Kind]:
        """Marks each op that data can skip or repeat, and its results.

        Returns the kinds of jump out of `ops` that depend on data.
        """
        escapes: set[Kind] = set()
        for op in ops:
            inner = {kind for region in op.regions for kind in self._follow_control(region.ops)}
            unknown = escapes or not self.values.isdisjoint(control_inputs(op))
            if unknown or (inner and op.kind in Kind.LOOP):
                self.ops.update(op.walk())
                self.values.update(result for each in op.walk() for result in each.results)
                inner |= _jumps_out_of(op)
            escapes |= inner & {Kind.RETURN} if op.kind in Kind.LOOP else inner
        return escapes


def _jumps_out_of(op: Op) -> set[Kind]:
    if op.kind in (Kind.BREAK, Kind.CONTINUE, Kind.RETURN):
        return {op.kind}
    inner = {kind for region in op.regions for each in region.ops for kind in _jumps_out_of(each)}
    return inner & {Kind.RETURN} if op.kind in Kind.LOOP else inner
