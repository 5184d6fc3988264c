"""For `gl.check`: follows a NaN or an infinity in the answer back to where it starts."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from gpulab.backends.cpu.checker import Checked
from gpulab.backends.cpu.checker.findings import subscript
from gpulab.errors import Error
from gpulab.measure.copies import regions
from gpulab.measure.debugger import Block, Debugger, Origin
from gpulab.measure.tile_map import writers_of
from gpulab.runtime.arrays import Array
from gpulab.runtime.tile_call import TileCall
from gpulab.runtime.transfer import numbers, to_numpy

MAX_KEPT_BYTES = 256 << 20  # of the arrays that a report keeps, so that a finding can open Values


class Origins:
    """`problems` says why one couldn't be found."""

    def __init__(self, call: TileCall, checked: Checked) -> None:
        self._call, self._checked = call, checked
        self.problems: list[str] = []

    @cached_property
    def _debugger(self) -> Debugger:
        return Debugger(self._call)

    def to_keep(self) -> Debugger | None:
        """With only the first copy of the arrays."""
        if sum(region.size for region in regions(self._call)) > MAX_KEPT_BYTES:
            return None
        self._debugger.rest()
        return self._debugger

    def _of(self, block: Block | int, name: str, element: tuple[int, ...]) -> Origin | None:
        try:
            index = self._debugger.block_at(block) if isinstance(block, int) else block
            return self._debugger.origin_in(index, name, element)
        except Error as error:
            self.problems.append(f"{subscript(name, element)} couldn't be traced back. {error}")
            return None

    def of_wrong(
        self, name: str, element: tuple[int, ...], writers: Sequence[Block], wrong: np.ndarray
    ) -> Origin | None:
        """Where many blocks add to an element, or the data decides which, the checker knows one."""
        origin = self._of(writers[0], name, element) if writers else None
        seen = self._checked.not_finite.get(name)
        if origin is None and seen and wrong[seen.element]:
            return self._of(seen.block, name, seen.element)
        return origin

    def of_unjudged(
        self, names: set[str], answer: Mapping[str, Array] | None
    ) -> Iterator[tuple[str, Origin]]:
        """For the arrays with no `expect`: a note, and its origin. A line gets only one."""
        lines = set()
        for name in sorted(names):
            if found := self._checked.not_finite.get(name):
                element, origin = found.element, self._of(found.block, name, found.element)
            elif answer and self._checked.coverage < 1 and (odd := _first_odd(answer[name])):
                element, writers = odd, writers_of(self._call, name, odd)[1]
                origin = self._of(writers[0], name, element) if writers else None
            else:
                continue
            # An infinity that the source or the input gives is most likely meant.
            meant = origin and origin.is_given and np.isinf(origin.value)
            if origin and not meant and origin.location not in lines:
                lines.add(origin.location)
                kind = "a NaN" if np.isnan(origin.value) else "an infinity"
                yield f"{subscript(name, element)} gets {kind}. {origin}", origin


def _first_odd(array: Array) -> tuple[int, ...] | None:
    """The first NaN, or else the first infinity."""
    values = numbers(to_numpy(array.bits()), array.dtype)
    for odd in (test(values) for test in (np.isnan, np.isinf)):
        if odd.any():
            return tuple(map(int, np.unravel_index(odd.argmax(), odd.shape)))
    return None
