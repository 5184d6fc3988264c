"""The axes along which a tile's elements may be combined with each other, as in a sum."""

from collections.abc import Iterator

from gpulab.tileir import Kind, Op, Value
from gpulab.tileir.dataflow import Dataflow

TileAxis = tuple[Value, int]


def mixed_axes(flow: Dataflow) -> set[TileAxis]:
    """Padding along any other axis stays in its own rows, so no fold can bring it into the rest."""
    found = {each for op in flow.ops for each in _mixed_by(flow, op)}
    pending = list(found)
    while pending:
        new = set(_earlier(flow, *pending.pop())) - found
        found |= new
        pending += new
    return found


def _all_axes(values: tuple[Value, ...]) -> Iterator[TileAxis]:
    return ((value, axis) for value in values for axis in range(len(value.type.shape)))


def _long_axes(value: Value) -> dict[int, int]:
    return {axis: length for axis, length in enumerate(value.type.shape) if length > 1}


def _keeps_axes(flow: Dataflow, op: Op) -> bool:
    """Whether each element of the result comes from the same place along each long axis."""
    if reshaped := flow.operands_of(op.results[0], "reshape"):
        return [*_long_axes(reshaped[0]).values()] == [*_long_axes(op.results[0]).values()]
    spread = flow.operands_of(op.results[0], "broadcast")
    return op.kind in Kind.ELEMENTWISE or bool(spread) or "permutation" in op.attrs


def _mixed_by(flow: Dataflow, op: Op) -> Iterator[TileAxis]:
    if op.kind in Kind.FOLD:
        yield from ((value, op.attrs["axis"]) for value in op.inputs)
    elif op.kind is Kind.MATMUL:
        x, y, _, *scales = op.inputs
        yield from ((x, len(x.type.shape) - 1), (y, len(y.type.shape) - 2))
        yield from _all_axes(tuple(scales))
    elif op.results and op.kind not in Kind.CONTROL and not _keeps_axes(flow, op):
        yield from _all_axes(op.inputs)  # their elements can't be followed any further


def _earlier(flow: Dataflow, value: Value, axis: int) -> Iterator[TileAxis]:
    """The axes, of the tiles that `value` is made from, that become this one."""
    op, rank = flow.producer.get(value), len(value.type.shape)
    if op and op.kind is Kind.REDUCE:
        yield from ((each, axis + (axis >= op.attrs["axis"])) for each in op.inputs)
    elif op and op.kind is Kind.MATMUL:
        x, y, acc = op.inputs[:3]
        factors = {rank - 2: [x], rank - 1: [y]}.get(axis, [x, y])
        yield from ((each, axis) for each in (*factors, acc))
    elif op and "permutation" in op.attrs:
        yield op.inputs[0], op.attrs["permutation"][axis]
    elif reshaped := flow.operands_of(value, "reshape"):
        pairs = zip(_long_axes(value), _long_axes(reshaped[0]), strict=False)
        yield from ((reshaped[0], old) for new, old in pairs if new == axis)
    else:
        yield from ((each, axis) for each in flow.sources[value] if len(each.type.shape) == rank)
