"""Which other shapes a call's grid and constants fit, found from what its accesses touch.

A length is free if, when it grows, the kernel still reaches as near to the end of each axis, and
goes no further past one. Any other length, and any in doubt, must stay as it is.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from gpulab.derive.exporting.walks import Length, Walks
from gpulab.derive.source import general_program
from gpulab.errors import CompileError, Error
from gpulab.frontend.cutile import Annotation
from gpulab.runtime.binding import map_leaves, parts_of
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Program
from gpulab.tileir.effects import accesses

# Far past any tile or grid, and a multiple of each.
_GROWTH = 2**32


@dataclass
class FreeLengths:
    """These may change together, by multiples of `step`. Each has its value in the call."""

    lengths: dict[Length, int]
    step: int = 1


def free_lengths(call: TileCall, grid: Any, numbers: Iterable[float]) -> list[FreeLengths]:
    """`grid` is sizes or a function. `numbers` are those in the kernel's source and globals."""
    try:
        return list(_Fitter(call, grid).free(numbers))
    except CompileError:  # our reader can't follow the kernel
        return []


class _Fitter:
    def __init__(self, call: TileCall, grid: Any) -> None:
        self.call, self.grid, self.walks = call, grid, Walks(call)
        self.lengths, self.integers = self.walks.lengths, self.walks.integers

    def free(self, numbers: Iterable[float]) -> Iterator[FreeLengths]:
        baked = self._baked(numbers)
        groups = [
            group
            for group in self.walks.groups()
            if self.walks.fixed.isdisjoint(group) and baked.isdisjoint(group.values())
        ]
        free = [group for group in groups if self._fits(group, _GROWTH)]
        # Equal lengths may be one size that the accesses don't show as one, or be given as a number.
        numbers_given = [{name: value} for name, value in self.integers.items()]
        for group in groups:
            if any(group.keys() & each.keys() for each in free):
                continue
            others = [each for each in groups + numbers_given if each is not group]
            equal = [each for each in others if {*each.values()} & {*group.values()}]
            for partners in (*([each] for each in equal), *[equal] * (len(equal) > 1)):
                joined = reduce(operator.or_, partners, group)
                met = [each for each in free if each.keys() & joined.keys()]
                if self._fits(joined := reduce(operator.or_, met, joined), _GROWTH):
                    free = [*(each for each in free if each not in met), joined]
                    break
        for group in free:
            units = (self.walks.multiples.get(length, 1) for length in group)
            if step := math.lcm(self._step(group), *units):
                yield FreeLengths(group, step)

    def _step(self, group: Mapping[Length, int]) -> int:
        """The number by whose multiples these lengths may change, or 0 if no power of two serves.

        A grid or a loop that rounds down fits only multiples of its tile. It misses the most at a
        length next to a multiple, so those lengths are tried first.
        """
        worst = {side - length for length in group.values() for side in (-1, 1)}
        if all(self._fits(group, _GROWTH + gain) for gain in worst):
            return 1
        powers = (2**bits for bits in range(24, -1, -1))
        return 2 * next((gain for gain in powers if not self._fits(group, _GROWTH + gain)), 0)

    def _baked(self, numbers: Iterable[float]) -> set[int]:
        """The lengths that a constant may stand for, other than one that sizes a tile."""
        tiles = _tiles(self.walks.program)
        sizes = {n for tile in tiles for n in tile}
        baked = {n for x in numbers for n in _meant(x) if type(x) is float or x not in sizes}
        for part in self.call.kernel.forms.parts(self.call.values):
            for value in set(_constants(*part)):
                meant = _meant(value) & set(self.lengths.values())
                if meant and not (value in sizes and self._retiles(part[0], value, tiles)):
                    baked |= meant
        return baked

    def _retiles(self, name: str, value: float, tiles: list[tuple[int, ...]]) -> bool:
        """Whether the tiles change when this value, in that argument, is doubled."""
        double = lambda _, x: 2 * x if type(x) is int and x == value else x
        try:
            other = self.call.replace(**{name: map_leaves(double, name, self.call.args[name])})
            return _tiles(general_program(other)[0]) != tiles
        except Error:
            return False

    def _fits(self, group: Mapping[Length, int], gain: int) -> bool:
        """Whether no margin gets worse when each length in the group grows by `gain`."""
        lengths = self.lengths | self.integers | {n: x + gain for n, x in group.items()}
        try:
            grid = self.grid(self._args(lengths)) if callable(self.grid) else self.grid
            sizes = tuple(map(operator.index, grid if isinstance(grid, tuple | list) else [grid]))
        except Exception:  # the user's function, on what are no real arrays
            return False
        margins = zip(self.walks.own_margins, self.walks.margins(lengths, sizes), strict=True)
        return all(after <= max(before, 0) for before, after in margins)

    def _args(self, lengths: Mapping[Length, int]) -> dict[str, Any]:
        arrays = {array.name: array for array in self.call.arrays}

        def resized(name: str, value: Any) -> Any:
            if name not in arrays:
                return lengths.get(Length(name), value)
            return _Resized(value, [lengths[Length(name, i)] for i in range(len(value.shape))])

        return {name: map_leaves(resized, name, x) for name, x in self.call.args.items()}


def _tiles(program: Program) -> list[tuple[int, ...]]:
    return [access.tile for access in accesses(program).values()]


def _constants(name: str, annotation: Annotation, value: Any) -> Iterator[float]:
    for part in parts_of(name, annotation, value) or ():
        yield from _constants(*part)
    if type(value) in (int, float) and annotation.constant:
        yield value


def _meant(number: float) -> set[int]:
    """The lengths that it may have been made from: n itself, 1 / n or 1 / sqrt(n)."""
    if not 2**-32 < number < 2**62:
        return set()
    guesses = number, 1 / number, number**-2
    return {round(n) for n in guesses if math.isclose(n, round(n), rel_tol=1e-7)}


class _Resized:
    """Passes for the array, with another shape."""

    def __init__(self, array: Any, shape: list[int]) -> None:
        self._array, self.shape, count = array, tuple(shape), math.prod(shape)
        by_axis: Callable[..., Any] = lambda axis=None: self.shape if axis is None else shape[axis]
        self.size = by_axis if callable(getattr(array, "size", None)) else count
        self.numel = self.nelement = lambda: count

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name not in ("dtype", "ndim", "dim", "device", "itemsize", "element_size", "is_cuda"):
            raise AttributeError(name)
        return getattr(self._array, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._array)
