"""For `gl.check`: follows a NaN or an infinity in the answer back to where it starts."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property

import numpy as np

from gpulab.backends.cpu import quietly
from gpulab.backends.cpu.checker import Checked
from gpulab.backends.cpu.checker.findings import subscript
from gpulab.backends.cpu.parameters import Parameters
from gpulab.errors import DeviceError, Error
from gpulab.measure.copies import Copy, spanned_bytes
from gpulab.measure.debugger import Block, Debugger, Origin
from gpulab.measure.tile_map import writers_of
from gpulab.runtime.arrays import Array
from gpulab.runtime.tile_call import TileCall
from gpulab.runtime.transfer import numbers, to_numpy

MAX_KEPT_BYTES = 256 << 20  # of the arrays that a report keeps, so that a finding can open Values


class OriginFinder:
    """Finds the origins for one launch. `problems` says why any of them couldn't be found."""

    def __init__(self, call: TileCall, checked: Checked) -> None:
        self._call, self._checked = call, checked
        self.problems: list[str] = []

    @cached_property
    def _debugger(self) -> Debugger:
        return Debugger(self._call)

    def to_keep(self) -> Debugger | None:
        """A debugger for the report to keep, or None if its copy of the arrays is too large."""
        if spanned_bytes(self._call) > MAX_KEPT_BYTES:
            return None
        with suppress(DeviceError):  # there is no room for it
            self._debugger.release()
            return self._debugger
        return None

    def _of(self, block: Block | int, name: str, element: tuple[int, ...]) -> Origin | None:
        try:
            index = self._debugger.block_at(block) if isinstance(block, int) else block
            return self._debugger.origin_in(index, name, element)
        except Error as error:
            self.problems.append(f"{subscript(name, element)} couldn't be traced back. {error}")
            return None

    def of_element(
        self, name: str, element: tuple[int, ...], value: float, wrong: np.ndarray | None = None
    ) -> Origin | None:
        """The origin of the NaN or the infinity `value`, which the answer has at that element.

        If many blocks add to the element, or the data decides which block writes it, the block in
        which the checker saw such a value is followed. That may be at another element, if `wrong`
        marks it.
        """
        seen = self._checked.not_finite.get(name)
        is_seen = seen is not None and seen.element == element
        writers = () if is_seen else writers_of(self._call, name, element)[1]
        origin = self._of(writers[0], name, element) if writers else None
        if seen and not origin and (is_seen or (wrong is not None and wrong[seen.element])):
            origin = self._of(seen.block, name, seen.element)
        if origin is None or math.isnan(value) > math.isnan(origin.value):
            block = origin.block if origin else writers[0] if writers else ()
            return self._of_sum(name, element, value, block) or origin
        return origin

    def _of_sum(self, name: str, element: tuple, value: float, block: Block) -> Origin | None:
        """If no block adds such a value, and the element began finite, atomic adds have made it."""
        [array] = (each for each in self._call.arrays if each.name == name)
        targets = Parameters.of(self._call).targets
        adds = [op for op in targets if op.is_atomic_float_add and array in targets[op]]
        if not adds or not np.isfinite(_numbers(array)[element]):
            return None
        what = "add inf and -inf" if math.isnan(value) else f"overflow {array.dtype}"
        message = (
            f"The {'NaN' if math.isnan(value) else value} starts at {adds[0].location}: the atomic "
            f"adds to {subscript(name, element)} {what}."
        )
        return Origin(value, adds[0].location, block, (), message, False, None)

    def of_unjudged(
        self, names: set[str], answer: Mapping[str, Array] | None
    ) -> Iterator[tuple[str, Origin]]:
        """For the arrays with no `expect`: a note, and its origin. A line gets only one."""
        lines = set()
        # The checker misses what the blocks outside its sample write, and what a sum comes to.
        sums = any(op.is_atomic_float_add for op in self._call.program().body.walk())
        searched = answer if sums or self._checked.coverage < 1 else None
        for name in sorted(names):
            odd = None
            if seen := self._checked.not_finite.get(name):
                odd = seen.element, math.inf if seen.is_infinity else math.nan
            if searched and (seen is None or seen.is_infinity):
                odd = _first_odd(searched[name]) or odd
            if odd is None or (origin := self.of_element(name, *odd)) is None:
                continue
            is_meant = origin.is_given and math.isinf(origin.value)  # most likely, as in a mask
            if not is_meant and origin.location not in lines:
                lines.add(origin.location)
                kind = "a NaN" if math.isnan(origin.value) else "an infinity"
                yield f"{subscript(name, odd[0])} gets {kind}. {origin}", origin


def answer_of(call: TileCall) -> dict[str, Array]:
    """The arrays after a plain launch on copies."""
    copy = Copy(call).call
    with quietly():
        copy.start()
    call.device.wait()
    return {array.name: array for array in copy.arrays}


def first_odd_writer(call: TileCall) -> Block | None:
    """From a whole launch on copies: a block that writes a NaN, or else an infinity."""
    answer = answer_of(call)
    found = {array.name: _first_odd(answer[array.name]) for array in call.effects().written}
    odd = sorted((not math.isnan(each[1]), name, each[0]) for name, each in found.items() if each)
    return next((block for _, name, at in odd for block in writers_of(call, name, at)[1]), None)


def _numbers(array: Array) -> np.ndarray:
    return numbers(to_numpy(array.bits()), array.dtype)


def _first_odd(array: Array) -> tuple[tuple[int, ...], float] | None:
    """The first NaN, or else the first infinity, and its element."""
    values = _numbers(array)
    for odd in (test(values) for test in (np.isnan, np.isinf)):
        if odd.any():
            element = tuple(map(int, np.unravel_index(odd.argmax(), odd.shape)))
            return element, float(values[element])
    return None
