"""The sizes at which a kernel's tiles end, found from its IR and from how sizes reach its arrays."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from gpulab.backends.cpu.parameters import Parameters
from gpulab.frontend.constraints import ALIGNMENT
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir.effects import accesses
from gpulab.tileir.touches import Touch, touches

Sizes = dict[str, int]
Domains = Mapping[str, Sequence[int]]  # the values that each size may take, in rising order
Place = tuple[str, int]  # an array's name, and an axis

SMALL = 2**22  # elements in a call's arrays, up to which it is made just to see its tiles
_FIRST_LOOKS = 40, 5, 300


class Tiling(NamedTuple):
    """The length of each axis of one call's arrays, and the lengths of the tiles along it."""

    lengths: dict[Place, int]
    tiles: dict[Place, set[int]]

    @classmethod
    def of(cls, call: TileCall) -> "Tiling":
        lengths = {(a.name, axis): n for a in call.arrays for axis, n in enumerate(a.shape)}
        tiles: dict[Place, set[int]] = {place: set() for place in lengths}
        program = call.program()
        touched = touches(program)
        for op, arrays in Parameters.of(call).targets.items():
            touch, view = touched[op], op.attrs.get("view")
            box = touch.box() if isinstance(touch, Touch) else None
            for name, axis in (p for p in lengths if any(a.name == p[0] for a in arrays)):
                along: Sequence[int]
                if view and axis in view.order:
                    along = [each[view.order.index(axis)] for each in (view.tile, view.steps)]
                else:
                    along = (
                        [box[axis][1]] if box and axis < len(box) else accesses(program)[op].tile
                    )
                tiles[name, axis].update(n for n in along if n > 1)
        return cls(lengths, tiles)


class Edges:
    """Learns how each size sets the arrays' lengths, and so at which sizes a tile ends.

    `look` gives the tiling at some sizes, or None where there is no call. Each length is taken to
    be linear in each size. By a size's name, `tiles` has the lengths of the tiles that it meets,
    and `values` has the values to try.
    """

    def __init__(self, domains: Domains, look: Callable[[Sizes], Tiling | None]) -> None:
        self.domains = domains
        for near in _FIRST_LOOKS:
            self._start = {name: at_least(domain, near) for name, domain in domains.items()}
            if first := look(self._start):
                break
        self._first = first or Tiling({}, {})
        self._slopes: dict[str, dict[Place, Fraction]] = {name: {} for name in domains}
        self.tiles: dict[str, list[int]] = {}
        self.values: dict[str, list[int]] = {}
        for name, domain in domains.items():
            steps = self._steps(name, look)
            self.tiles[name] = sorted({tile for tile, _, _ in steps})
            wanted: list[Fraction | int] = [domain[0], domain[-1], *_marks(steps, domain)]
            self.values[name] = list(dict.fromkeys(n for x in wanted for n in around(domain, x)))

    def _steps(self, name: str, look: Callable[[Sizes], Tiling | None]) -> list[tuple]:
        """For each tile: its length, a size at which it ends, and the distance to the next such."""
        domain, start, slopes = self.domains[name], self._start[name], self._slopes[name]
        seen = [self._first]
        others = [at_least(domain, start * 8**power + 7) for power in (0, 1, 2, 3)] + [domain[0]]
        for value in dict.fromkeys(n for n in others if n != start):
            sizes = self._start | {name: value}
            if (len(seen) == 1 or self.elements(sizes) <= SMALL) and (tiling := look(sizes)):
                seen.append(tiling)
                for place, before in self._first.lengths.items():
                    if gain := tiling.lengths.get(place, before) - before:
                        slopes.setdefault(place, Fraction(gain, value - start))
        steps = set()
        # A size that is no array's length may be a number that bounds any of them.
        for place, slope in (slopes or dict.fromkeys(self._first.lengths, Fraction(1))).items():
            origin = start - self._first.lengths[place] / slope if slopes else 0
            along = [tiling.tiles.get(place, set()) for tiling in seen]
            tiles = set().union(*along)
            if len({max(each) for each in along if each}) > 1:  # the tile follows the size
                tiles |= {2**bits for bits in range(1, int(domain[-1] * slope).bit_length() + 1)}
            steps |= {(tile, origin, tile / abs(slope)) for tile in tiles}
        return sorted(steps, reverse=True)

    def elements(self, sizes: Sizes) -> int:
        """About how many elements the arrays hold at these sizes."""
        counts: dict[str, float] = {}
        for place, first in self._first.lengths.items():
            growths = (
                1 + slopes.get(place, 0) * (sizes[name] - self._start[name]) / max(first, 1)
                for name, slopes in self._slopes.items()
            )
            length = max(first, 1) * math.prod(max(each, 0) for each in growths)
            counts[place[0]] = counts.get(place[0], 1) * float(length)
        return round(sum(counts.values()))


def _marks(steps: Sequence[tuple], domain: Sequence[int]) -> Iterator[Fraction | int]:
    """The sizes at and beside the first, second and last end of each tile, the most telling first.

    The compiler makes other code for 1 and for multiples of 16, so 16 counts as a tile.
    """
    steps = [*steps, (ALIGNMENT, 0, Fraction(ALIGNMENT))]
    ends = []
    for _, origin, period in steps:
        first = origin + max(math.ceil((domain[0] - origin) / period), 1) * period
        last = origin + (domain[-1] - origin) // period * period
        ends.append((first, first + period, last))
    for number, marks in enumerate(zip(*ends, strict=True)):
        for mark in marks:
            yield from (mark, mark + 1, mark - 1)
        if number == 0:
            yield from (marks[0] + ALIGNMENT, domain[0] + 1)  # aligned, but not to the tile


def at_least(domain: Sequence[int], value: float) -> int:
    """The domain's least value that is `value` or more, or else its largest."""
    return domain[min(bisect_left(domain, value), len(domain) - 1)]


def around(domain: Sequence[int], value: Fraction | int) -> list[int]:
    """The domain's nearest value on each side of `value`, which may be itself, or [] if outside."""
    if not domain[0] <= value <= domain[-1]:
        return []
    return [domain[bisect_right(domain, value) - 1], at_least(domain, value)]  # type: ignore[arg-type]
