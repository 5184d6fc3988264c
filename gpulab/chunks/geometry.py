"""How the chunks of the inputs and of the output line up."""

import itertools
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

from gpulab.errors import LaunchError
from gpulab.frontend.integers import is_integer

BOUNDARIES = ("none", "reflect", "nearest", "periodic")
Chunks = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Axis:
    """What the options of `map_chunks` ask for along one axis.

    `depth` is the halo before and after a chunk. `factor` divides the output's length, and `size`
    is that length if it was given. `bounded` says that the user gave a boundary, even if `boundary`
    is "none" because there is no halo. `first` is the index of the first element, which is negative
    once `on_cubed` has lengthened a periodic axis.
    """

    depth: tuple[int, int] = (0, 0)
    boundary: Any = "none"
    factor: int = 1
    dropped: bool = False
    size: int | None = None
    name: Hashable = None
    bounded: bool = False
    first: int = 0

    @property
    def whole(self) -> bool:
        """Whether each chunk has all of it."""
        return self.dropped or self.size is not None

    def out_length(self, length: int) -> int:
        return length // self.factor if self.size is None else self.size


class ChunkPlace(tuple):
    """A chunk's slice of each axis, halo included. Index it by number or by a dimension's name."""

    names: Sequence[Hashable] = ()

    def __getitem__(self, axis: Any) -> Any:
        if not isinstance(axis, slice):
            axis = axis_number(axis, self.names, len(self))
        return super().__getitem__(axis)


def axis_number(axis: Any, names: Sequence[Hashable], rank: int) -> int:
    if isinstance(axis, str) and axis in names:
        return list(names).index(axis)
    if is_integer(axis) and -rank <= axis < rank:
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
    output_sizes: Any,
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

    if not isinstance(output_sizes, Mapping | None):
        raise LaunchError('`output_sizes` maps axes to lengths, as in output_sizes={"time": 12}.')
    listed = drop_axis if isinstance(drop_axis, tuple | list) else [drop_axis]
    dropped = {axis_number(axis, names, rank) for axis in listed if axis is not None}
    options = (
        each("depth", depth, 0),
        each("boundary", boundary, "none"),
        each("coarsen", coarsen, 1),
        each("output_sizes", output_sizes, None),
    )
    return tuple(
        replace(
            _axis(repr(names[i]) if names else str(i), length, i in dropped, *given),
            name=names[i] if names else None,
        )
        for i, (length, *given) in enumerate(zip(shape, *options, strict=True))
    )


def _axis(
    name: str, length: int, dropped: bool, depth: Any, boundary: Any, factor: Any, size: Any
) -> Axis:
    sides = tuple(depth) if isinstance(depth, tuple | list) else (depth, depth)
    if len(sides) != 2 or not all(is_integer(side) and side >= 0 for side in sides):
        raise LaunchError(
            f"`depth` is {depth!r} along axis {name}. Give a whole number, 0 or more."
        )
    if not is_integer(factor) or factor < 1:
        raise LaunchError(
            f"`coarsen` is {factor!r} along axis {name}. Give a whole number, 1 or more."
        )
    boundary = "none" if boundary is None else boundary
    if not (boundary in BOUNDARIES if isinstance(boundary, str) else isinstance(boundary, Real)):
        raise LaunchError(
            f"`boundary` is {boundary!r}. Give a number, or one of {', '.join(BOUNDARIES)}."
        )
    if size is not None:
        if not is_integer(size) or size < 1:
            raise LaunchError(
                f"`output_sizes` is {size!r} along axis {name}. Give a whole number, 1 or more."
            )
        if dropped or factor > 1:
            raise LaunchError(
                f"Axis {name} is in `output_sizes`, so it can't be {'dropped' if dropped else 'coarsened'} too."
            )
        return Axis(size=operator.index(size))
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
    made = boundary if any(sides) else "none"
    return Axis((int(sides[0]), int(sides[1])), made, int(factor), bounded=boundary != "none")


def fitted(chunks: Chunks, axes: Sequence[Axis]) -> Chunks:
    """The same chunks if they will do, and else the nearest even ones that will."""

    def along(sizes: tuple[int, ...], axis: Axis) -> tuple[int, ...]:
        length, least = sum(sizes), max(axis.depth)
        if axis.whole or not length:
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
    """`chunks` are the inputs', once broadcast and without their halos.

    `repeats` has, for each input, the axes along which it is broadcast. It has one element there.
    """

    axes: tuple[Axis, ...]
    chunks: Chunks
    repeats: tuple[frozenset[int], ...]

    @classmethod
    def of(
        cls, shapes: Sequence[Sequence[int]], chunks: Chunks, axes: tuple[Axis, ...]
    ) -> "Geometry":
        """For inputs that have one number of axes. `chunks` are kept if they will do."""
        repeats = tuple(
            frozenset(i for i, n in enumerate(shape) if n != sum(chunks[i])) for shape in shapes
        )
        return cls(axes, fitted(chunks, axes), repeats)

    def chunks_of(self, number: int) -> Chunks:
        """Of that input."""
        repeats = self.repeats[number]
        return tuple((1,) if i in repeats else sizes for i, sizes in enumerate(self.chunks))

    def axes_for(self, number: int) -> tuple[Axis, ...]:
        """That input needs no halo along an axis on which it repeats."""
        repeats = self.repeats[number]
        return tuple(Axis() if i in repeats else axis for i, axis in enumerate(self.axes))

    @property
    def dropped(self) -> list[int]:
        return [number for number, axis in enumerate(self.axes) if axis.dropped]

    @property
    def out_chunks(self) -> Chunks:
        pairs = zip(self.chunks, self.axes, strict=True)
        return tuple(
            tuple(map(axis.out_length, sizes)) for sizes, axis in pairs if not axis.dropped
        )

    def out_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Of the output for a chunk of this shape."""
        return tuple(
            axis.out_length(n) for n, axis in zip(shape, self.axes, strict=True) if not axis.dropped
        )

    def at_edges(self, place: Sequence[int]) -> list[tuple[bool, bool]]:
        return [(i == 0, i == len(sizes) - 1) for i, sizes in zip(place, self.chunks, strict=True)]

    def interior(self, place: Sequence[int]) -> tuple[slice, ...]:
        """The part of a chunk's output that isn't halo."""
        parts = []
        for i, sizes, axis in zip(place, self.chunks, self.axes, strict=True):
            start = 0 if i == 0 and axis.boundary == "none" else axis.depth[0]
            start //= axis.factor
            parts += [] if axis.dropped else [slice(start, start + axis.out_length(sizes[i]))]
        return tuple(parts)

    @cached_property
    def _starts(self) -> list[list[int]]:
        pairs = zip(self.chunks, self.axes, strict=True)
        return [list(itertools.accumulate(sizes, initial=axis.first)) for sizes, axis in pairs]

    def slices(self, place: Sequence[int]) -> ChunkPlace:
        """Where a boundary makes the halo, they reach below 0 or past the axis's length."""
        parts = []
        for i, starts, axis, edges in zip(
            place, self._starts, self.axes, self.at_edges(place), strict=True
        ):
            before, after = (
                0 if edge and axis.boundary == "none" else depth
                for depth, edge in zip(axis.depth, edges, strict=True)
            )
            parts.append(slice(starts[i] - before, starts[i + 1] + after))
        found = ChunkPlace(parts)
        found.names = [axis.name for axis in self.axes if axis.name is not None]
        return found

    def describe(self, place: Sequence[int]) -> str:
        spans = (
            f"{sum(sizes[:i])}:{sum(sizes[: i + 1])}"
            for i, sizes in zip(place, self.chunks, strict=True)
        )
        return f"chunk {tuple(place)}, which is [{', '.join(spans)}]"
