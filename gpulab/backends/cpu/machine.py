"""Cuts a grid into batches and gives them turns.

Blocks that disagree at a branch go on as separate batches. A batch that waits for another gives up
its turn, and more blocks start while all are waiting. Each such order is one that a GPU may choose.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab.backends.cpu.batch import GRID_SLOTS, INDEX_SLOTS, Batch
from gpulab.backends.cpu.parameters import Parameters
from gpulab.errors import LaunchError
from gpulab.frontend.grids import Grid
from gpulab.tileir import Op

# A step returns None to go on, or where to jump. `~position` gives up the turn as well.
Step = Callable[[Batch], int | None]

# Limits on the blocks that have started and not ended. Both are beyond any GPU's.
_MAX_RESIDENT_BLOCKS = 8192
_MAX_RESIDENT_ELEMENTS = 2**25


class Hang(LaunchError):
    """The kernel would never end. `block` is one that is stuck."""


@dataclass
class Lowered:
    """A program, ready to run. `values` holds its constants, in their slots."""

    steps: list[Step]
    values: list[Any]
    parameter_slots: list[int]
    largest_tile: int
    blocks_at_once: int
    loop_at: dict[int, Op]


class Machine:
    def __init__(self, code: Lowered, grid: Grid, parameters: Parameters) -> None:
        self.code, self.grid, self.parameters = code, grid, parameters
        self.ready: deque[Batch] = deque()
        self.version = 0  # goes up whenever memory may have changed
        self.started = 0
        self._values = list(code.values)
        for slot, value in zip(code.parameter_slots, parameters.values(), strict=True):
            self._values[slot] = value
        for slot, size in zip(GRID_SLOTS, grid, strict=True):
            self._values[slot] = np.full((1, 1, 1), size, np.int32)
        self._box = _box(grid, code.blocks_at_once)
        self._counts = [-(-size // side) for size, side in zip(grid, self._box, strict=True)]
        self.batch_count = math.prod(self._counts)

    def block(self, number: int) -> tuple[int, ...]:
        """The index of a block, without the grid's unused axes."""
        width, height, depth = self.grid
        index = (number % width, number // width % height, number // width // height)
        return index[: 3 if depth > 1 else 2 if height > 1 else 1]

    def batch(self, number: int) -> Batch:
        ranges = []
        for size, side, count in zip(self.grid, self._box, self._counts, strict=True):
            number, place = divmod(number, count)
            ranges.append(range(place * side, min(size, place * side + side)))
        return self.batch_of(*ranges)

    def batch_of(self, x: range, y: range, z: range) -> Batch:
        values = list(self._values)
        for slot, axis, span in zip(INDEX_SLOTS, (2, 1, 0), (x, y, z), strict=True):
            shape = [-1 if a == axis else 1 for a in range(3)]
            values[slot] = np.arange(span.start, span.stop, dtype=np.int32).reshape(shape)
        return Batch(self, (len(z), len(y), len(x)), values)

    def batch_at(self, numbers: range) -> Batch:
        """The blocks at these places in the grid, with x counting fastest."""
        values = list(self._values)
        indices = np.unravel_index(numbers, self.grid, order="F")
        for slot, index in zip(INDEX_SLOTS, indices, strict=True):
            values[slot] = index.astype(np.int32).reshape(1, 1, -1)
        return Batch(self, (1, 1, len(numbers)), values)

    def sample(self, enough: Callable[[], bool], in_order: bool) -> Iterator[Batch]:
        """Batches from all over the grid, or from its start: two, and then until `enough()`."""
        numbers = range(self.batch_count) if in_order else _spread_out(self.batch_count)
        for taken, number in enumerate(numbers):
            # Blocks that are still waiting may need the next ones.
            if taken >= 2 and not self.ready and enough():
                return
            yield self.batch(number)

    def run(self, batches: Iterable[Batch | None] | None = None) -> None:
        """Runs `batches`, or else the whole grid, to the end. A None among them means "not yet"."""
        waiting = iter(map(self.batch, range(self.batch_count)) if batches is None else batches)
        ready, turns_without_an_end = self.ready, 0
        with np.errstate(all="ignore"):
            while True:
                if not ready or turns_without_an_end > 2 * len(ready):
                    turns_without_an_end = 0
                    if self._has_room() and (batch := next(waiting, None)):
                        self.started += batch.size
                        ready.append(batch)
                    elif not ready:
                        return
                    elif all(batch.stuck_at == self.version for batch in ready):
                        raise self._deadlock()
                batch = ready.popleft()
                if batch.stuck_at != self.version and self._take_turn(batch):
                    turns_without_an_end = 0
                else:
                    turns_without_an_end += 1
                    ready.append(batch)

    def _take_turn(self, batch: Batch) -> bool:
        """Returns whether the batch has ended."""
        steps, position = self.code.steps, batch.position
        end = len(steps)
        while 0 <= position < end:
            jump = steps[position](batch)
            position = position + 1 if jump is None else jump
        batch.position = ~position
        return position >= 0

    def _has_room(self) -> bool:
        blocks = sum(batch.size for batch in self.ready)
        elements = blocks * self.code.largest_tile
        return blocks < _MAX_RESIDENT_BLOCKS and elements < _MAX_RESIDENT_ELEMENTS

    def _deadlock(self) -> Hang:
        batch = min(self.ready, key=lambda batch: batch.numbers().min())
        cause = "no other block will change it. Check the loop's condition and who sets it"
        if not self._has_room():
            cause = (
                "the blocks that might change it can't start, because a GPU holds only so many at "
                "once. Wait only for earlier blocks, or use a smaller grid"
            )
        loop = self.code.loop_at[batch.position]
        return self.hang(batch, loop, f"repeats this loop with the same state, and {cause}.")

    def hang(self, batch: Batch, loop: Op, what: str) -> Hang:
        block = self.block(int(batch.numbers().min()))
        error = Hang(f"The kernel never ends: block {block} {what}", loop.location)
        error.block = block
        return error


def _spread_out(count: int) -> Iterator[int]:
    """Every number below `count`: the first, the last, and then ever finer between them."""
    if count:
        yield from dict.fromkeys((0, count - 1))
    gap = 1 << count.bit_length()
    while gap > 1:
        yield from range(gap // 2, count - 1, gap)
        gap //= 2


def _box(grid: Grid, capacity: int) -> list[int]:
    """The sides of a batch, as equal as the grid allows: neighbours tend to share tiles."""
    box = [1, 1, 1]
    while growing := [a for a in range(3) if box[a] < grid[a]]:
        axis = min(growing, key=box.__getitem__)
        longer = min(2 * box[axis], grid[axis])
        if math.prod(box) // box[axis] * longer > capacity:
            break
        box[axis] = longer
    return box
