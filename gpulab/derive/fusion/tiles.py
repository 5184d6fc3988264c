"""Moves a tile between the order of its array's axes and that of an access, and pads it."""

from collections.abc import Sequence

from gpulab.derive.fusion.places import TilePlace
from gpulab.tileir.builder import Builder
from gpulab.tileir.ir import FLOAT_BITS, Op, Value


def reshaped(b: Builder, value: Value, shape: tuple[int, ...]) -> Value:
    return value if value.type.shape == shape else b.op("reshape", value, shape=shape)


def permuted(b: Builder, value: Value, order: Sequence[int]) -> Value:
    return value if [*order] == sorted(order) else b.op("permute", value, permutation=tuple(order))


def spread(b: Builder, value: Value, shape: tuple[int, ...]) -> Value:
    if value.type.shape == shape:
        return value
    value = reshaped(b, value, (1,) * (len(shape) - len(value.type.shape)) + value.type.shape)
    return value if value.type.shape == shape else b.op("broadcast", value, shape=shape)


def in_array_order(b: Builder, value: Value, access: Op) -> Value:
    order = access.attrs["view"].order
    return permuted(b, value, [order.index(axis) for axis in range(len(order))])


def positions(b: Builder, index: Value, tile: tuple[int, ...], axis: int) -> Value:
    """The index of each of a tile's elements along one axis. The other axes have a length of 1."""
    length, element = tile[axis], index.type.element
    if length == 1:
        return index
    start = spread(b, b.op("muli", index, length), (length,))
    along = b.op("addi", start, b.op("iota", element=element, shape=(length,)))
    return reshaped(b, along, (length,) + (1,) * (len(tile) - axis - 1))


def named(b: Builder, value: Value, name: str | None) -> Value:
    """If the last op made the value, it is printed under the name of the load that it stands for."""
    if name and b.has_just_made(value):
        b.last.attrs["names"] = (name,)
    return value


def padded(
    b: Builder,
    value: Value,
    place: TilePlace,
    padding: float | None,
    overhangs: Sequence[tuple[bool, bool]],
) -> Value:
    """What a load would give after `value` was stored there. `place` has the new program's values."""
    inside, element = None, value.type.element
    for axis, ends in enumerate(overhangs if padding is not None else ()):
        at = positions(b, place.index[axis], place.tile, axis) if any(ends) else value
        for crosses, predicate, end in zip(
            ends, ("ge", "lt"), (0, place.extent.shape[axis]), strict=True
        ):
            if crosses:
                test = spread(b, b.op("cmpi", at, end, predicate=predicate), place.tile)
                inside = test if inside is None else b.op("andi", inside, test)
    if inside is None or padding is None:
        return value
    if FLOAT_BITS.get(element, 16) >= 16:
        return b.op("select", inside, value, padding)
    # cuTile computes nothing in the narrowest floats, and float32 holds each of them.
    wide = b.op("select", inside, b.op("ftof", value, element="f32"), padding)
    return b.op("ftof", wide, element=element)
