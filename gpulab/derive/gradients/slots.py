"""Where a call keeps each run-time argument, so that a step needn't describe its arrays again."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from gpulab.derive.gradients.forward import Forward
from gpulab.derive.gradients.schedules import ValueSlot
from gpulab.derive.ownership import LaunchNumbers
from gpulab.frontend.constraints import may_overlap_itself
from gpulab.runtime.arrays import Array, overlapping_groups
from gpulab.runtime.tensors import is_tensor
from gpulab.runtime.tile_call import TileCall


class ArgumentSlots:
    """Finds each argument among the values of a call, for all the calls of one variant.

    A schedule is given the call's `owners`, which are the user's arrays, then its `words`, and then
    the seeds. An array's words are its address, lengths and strides. A list has one word, with such
    a row for each of its arrays.

    The variant settles whether any spans `overlap`, and whether an array may have a `self_overlap`.
    So only such calls pay for the closer tests.
    """

    def __init__(self, forward: Forward, call: TileCall) -> None:
        self.device, self.first_seed = call.device, len(call.owners) + len(call.words)
        self.all_tensors = all(map(is_tensor, call.owners))
        self.overlap = any(len(group) > 1 for group in overlapping_groups(call.arrays))
        self.self_overlap = any(may_overlap_itself(x.shape, x.strides) for x in call.arrays)
        self._kinds = [(array.name, array.dtype) for array in call.arrays]
        self._words: dict[int, int | slice] = {}  # of each input
        self._sizes: list[int] = []
        self._lists: list[int] = []
        start = 0
        for place, given in zip(forward.inputs, call.binding.arguments, strict=True):
            if isinstance(given, Array):
                end = start + 1 + 2 * len(given.shape)
                self._words[place] = slice(start, end)
                self._sizes += range(start + 1, end)
            else:
                self._words[place], end = start, start + 1
                if isinstance(given, list):
                    self._lists.append(start)
                elif place in forward.steering:
                    self._sizes.append(start)
            start = end

    def sizes(self, words: tuple) -> tuple:
        """All that a plan depends on: lengths, strides, and the numbers that steer accesses."""
        rows = [row[1:] for index in self._lists for row in words[index]]
        return *map(words.__getitem__, self._sizes), *rows

    def arguments(self, words: tuple) -> dict[int, Any]:
        """By place. An array is a layout whose owner is a slot, and a number is a slot."""
        owners = count()

        def array(row: Sequence[int]) -> Array:
            (name, dtype), middle = self._kinds[index := next(owners)], len(row) // 2 + 1
            layout = tuple(row[1:middle]), tuple(row[middle:])
            return Array(name, 0, *layout, dtype, self.device, False, ValueSlot(index))

        def argument(at: int | slice) -> Any:
            if isinstance(at, slice):
                return array(words[at])
            return (
                list(map(array, words[at]))
                if at in self._lists
                else ValueSlot(len(self._kinds) + at)
            )

        return {place: argument(at) for place, at in self._words.items()}

    def numbers(self, call: TileCall) -> LaunchNumbers:
        """The call's grid and parameters, with 0 for each address."""
        numbers: list[Any] = []
        for at in self._words.values():
            if isinstance(at, slice):
                numbers += 0, *call.words[at][1:]
            else:
                numbers += (0, len(call.words[at])) if at in self._lists else (call.words[at],)
        return LaunchNumbers(call.grid, numbers)
