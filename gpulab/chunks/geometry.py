"""How the chunks of the inputs and of the output line up."""

import itertools
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from gpulab.errors import LaunchError

BOUNDARIES = ("none", "reflect", "nearest", "periodic")
Chunks = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Axis:
    """`depth` is the halo before and after a chunk. `factor` divides the output's length."""

    depth: tuple[int, int] = (0, 0)
    boundary: Any = "none"
    factor: int = 1
    dropped: bool = False


def axis_number(axis: Any, names: Sequence[Hashable], rank: int) -> int:
    if isinstance(axis, str) and axis in names:
        return list(names).index(axis)
    if hasattr(axis, "__index__") and -rank <= axis < rank:
        return operator.index(axis) % rank
    known = f"the dimensions are {', '.join(map(str, names))}" if names else f"there are {rank}"
    raise LaunchError(f"There is no axis {axis!r}: {known}.")


def axes_of(
    shape: tuple[int, ...],
    names: Sequence[Hashable],
    depth: Any,
    boundary: Any,
    drop_axis: Any,
    coarsen: Any,
) -> tuple[Axis, ...]:
    """Reads `map_chunks`'s options."""
    rank = len(shape)

    def each(option: str, value: Any, default: Any) -> list[Any]:
        if isinstance(value, Mapping):
            given = {axis_number(axis, names, rank): item for axis, item in value.items()}
            return [given.get(axis, default) for axis in range(rank)]
        if not isinstance(value, tuple | list):
            return [default if value is None else value] * rank
        if len(value) != rank:
            raise LaunchError(
                f"`{option}` has {len(value)} entries, and the array has {rank} axes."
            )
        return list(value)

    listed = drop_axis if isinstance(drop_axis, tuple | list) else [drop_axis]
    dropped = {axis_number(axis, names, rank) for axis in listed if axis is not None}
    options = (
        each("depth", depth, 0),
        each("boundary", boundary, "none"),
        each("coarsen", coarsen, 1),
    )
    return tuple(
        _axis(repr(names[i]) if names else str(i), length, i in dropped, *given)
        for i, (length, *given) in enumerate(zip(shape, *options, strict=True))
    )


def _axis(name: str, length: int, dropped: bool, depth: Any, boundary: Any, factor: Any) -> Axis:
    sides = tuple(depth) if isinstance(depth, tuple | list) else (depth, depth)
    if len(sides) != 2 or not all(hasattr(side, "__index__") and side >= 0 for side in sides):
        raise LaunchError(
            f"`depth` is {depth!r} along axis {name}. Give a whole number, 0 or more."
        )
    if not hasattr(factor, "__index__") or factor < 1:
        raise LaunchError(
            f"`coarsen` is {factor!r} along axis {name}. Give a whole number, 1 or more."
        )
    boundary = "none" if boundary is None else boundary
    if not isinstance(boundary, Real) and boundary not in BOUNDARIES:
        raise LaunchError(
            f"`boundary` is {boundary!r}. Give a number, or one of {', '.join(BOUNDARIES)}."
        )
    if dropped:
        if factor > 1:
            raise LaunchError(f"Axis {name} can't be both dropped and coarsened.")
        return Axis(dropped=True)
    if max(sides) > length:
        raise LaunchError(f"`depth` is {depth}, but axis {name} has only {length} elements.")
    if sides[0] != sides[1] and boundary != "none":
        raise LaunchError(f'Unequal depths along axis {name} need boundary="none".')
    for what, number in (("length", length), ("depth", sides[0]), ("depth", sides[1])):
        if number % factor:
            raise LaunchError(
                f"`coarsen` is {factor} along axis {name}, which doesn't divide its {what}, {number}."
            )
    return Axis((int(sides[0]), int(sides[1])), boundary if any(sides) else "none", int(factor))


def fitted(chunks: Chunks, axes: Sequence[Axis]) -> Chunks:
    """The same chunks if they will do, and else the nearest even ones that will."""

    def along(sizes: tuple[int, ...], axis: Axis) -> tuple[int, ...]:
        length, least = sum(sizes), max(axis.depth)
        if axis.dropped or not length:
            return (length,)
        if all(size >= max(least, 1) and size % axis.factor == 0 for size in sizes):
            return sizes
        size = -(-max(*sizes, least) // axis.factor) * axis.factor
        while 0 < length % size < least:
            size += axis.factor
        return (size,) * (length // size) + (length % size,) * bool(length % size)

    return tuple(itertools.starmap(along, zip(chunks, axes, strict=True)))


@dataclass(frozen=True)
class Geometry:
    """`chunks` are the inputs', without their halos."""

    axes: tuple[Axis, ...]
    chunks: Chunks

    @property
    def dropped(self) -> list[int]:
        return [number for number, axis in enumerate(self.axes) if axis.dropped]

    @property
    def out_chunks(self) -> Chunks:
        pairs = zip(self.chunks, self.axes, strict=True)
        return tuple(
            tuple(n // axis.factor for n in sizes) for sizes, axis in pairs if not axis.dropped
        )

    @property
    def largest(self) -> tuple[int, ...]:
        """The shape of the largest chunk, halo included."""
        return tuple(
            max(sizes) + sum(axis.depth) for sizes, axis in zip(self.chunks, self.axes, strict=True)
        )

    def out_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Of the output for a chunk of this shape."""
        return tuple(
            n // axis.factor for n, axis in zip(shape, self.axes, strict=True) if not axis.dropped
        )

    def at_edges(self, place: Sequence[int]) -> list[tuple[bool, bool]]:
        return [(i == 0, i == len(sizes) - 1) for i, sizes in zip(place, self.chunks, strict=True)]

    def interior(self, place: Sequence[int]) -> tuple[slice, ...]:
        """The part of a chunk's output that isn't halo."""
        parts = []
        for i, sizes, axis in zip(place, self.chunks, self.axes, strict=True):
            start = 0 if i == 0 and axis.boundary == "none" else axis.depth[0]
            parts += (
                []
                if axis.dropped
                else [slice(start // axis.factor, (start + sizes[i]) // axis.factor)]
            )
        return tuple(parts)

    def describe(self, place: Sequence[int]) -> str:
        spans = (
            f"{sum(sizes[:i])}:{sum(sizes[: i + 1])}"
            for i, sizes in zip(place, self.chunks, strict=True)
        )
        return f"chunk {tuple(place)}, which is [{', '.join(spans)}]"
