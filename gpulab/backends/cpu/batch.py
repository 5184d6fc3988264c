"""Blocks that run in step with each other."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gpulab.backends.cpu.ops.products import PendingSum

if TYPE_CHECKING:
    from gpulab.backends.cpu.machine import Machine

# The first slots of `Batch.values` hold the block's index and the grid's size.
INDEX_SLOTS = (0, 1, 2)
GRID_SLOTS = (3, 4, 5)
FIRST_FREE_SLOT = 6


class Batch:
    """`values` has a slot for each value of the program, and `position` is the next step."""

    __slots__ = ("machine", "position", "shape", "stuck_at", "values")

    def __init__(
        self, machine: "Machine", shape: tuple[int, ...], values: list[Any], position: int = 0
    ) -> None:
        self.machine, self.shape, self.values, self.position = machine, shape, values, position
        # The version of memory in which another turn of the current loop would change nothing.
        self.stuck_at: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def numbers(self) -> np.ndarray:
        """Each block's place in the grid, with x counting fastest."""
        x, y, z = (self.values[slot].astype(np.int64) for slot in INDEX_SLOTS)
        width, height, _ = self.machine.grid
        return np.broadcast_to((z * height + y) * width + x, self.shape)

    def agree(self, condition: np.ndarray, position: int) -> bool:
        """Makes `condition` the same for all the blocks here, and returns it.

        If the blocks disagree, those unlike the first leave, to go on from `position` later.
        """
        first = bool(condition.flat[0])
        if condition.size > 1 and not (same := condition == first).all():
            self.machine.ready.appendleft(Batch(self.machine, *self._only(~same), position))
            self.shape, self.values[:] = self._only(same)
        return first

    def _only(self, chosen: np.ndarray) -> tuple[tuple[int, ...], list[Any]]:
        count = int(chosen.sum())
        if chosen.size in chosen.shape:  # they differ along one axis, so the others can stay
            axis, line = chosen.shape.index(chosen.size), chosen.ravel()
            shape = tuple(count if a == axis else n for a, n in enumerate(self.shape))
            return shape, self._mapped(lambda x: x.compress(line, axis) if x.shape[axis] > 1 else x)
        chosen = np.broadcast_to(chosen, self.shape)
        return (1, 1, int(chosen.sum())), self._mapped(
            lambda x: self._spread(x)[chosen][None, None]
        )

    def fold(self, columns: int) -> None:
        """Lays the same blocks out in rows of `columns`."""
        shape = (1, self.size // columns, columns)
        self.values[:] = self._mapped(lambda x: self._spread(x).reshape(shape + x.shape[3:]))
        self.shape = shape

    def _spread(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape + x.shape[3:])

    def _mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> list[Any]:
        """The values, with `function` applied to those that differ between blocks."""
        values = [x.settle() if type(x) is PendingSum else x for x in self.values]
        return [
            function(x) if type(x) is np.ndarray and x.shape[:3] != (1, 1, 1) else x for x in values
        ]
