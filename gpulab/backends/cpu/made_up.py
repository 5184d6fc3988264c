"""Runs a few blocks of a launch whose arrays have no memory. The caller makes up what they hold."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpulab.backends.cpu.batch import Batch
from gpulab.backends.cpu.dtypes import dtype_of, signed
from gpulab.backends.cpu.machine import Machine, Step
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.plain import Plain, Transfer
from gpulab.backends.cpu.sites import Site
from gpulab.frontend.grids import Grid
from gpulab.runtime.arrays import Array
from gpulab.tileir import Kind, Op

# Takes a load, its array and some offsets in that. Gives the elements, in a type of their size.
Contents = Callable[[Op, Array, np.ndarray], np.ndarray]

_LANES_FOR_A_STEP = 2**12  # what an access or a turn of a loop costs, however small


class TooCostly(Exception):
    """The runs have used up the work that they were allowed."""


class Stored(NamedTuple):
    """All that a run wrote to one array, in order. Equal `bits` are equal values."""

    offsets: np.ndarray
    bits: np.ndarray


class MadeUp(Plain):
    """A store is only noted, so no load sees it. `work_left` counts lanes, over all runs."""

    def __init__(self, parameters: Parameters, grid: Grid, work_left: int) -> None:
        super().__init__(parameters.program)
        self.parameters, self.grid, self.work_left = parameters, grid, work_left
        self._code = self.code()

    def run(self, blocks: Sequence[range], contents: Contents) -> dict[Array, Stored]:
        """`blocks` has a range for each axis of the grid."""
        self._contents = contents
        self._stores: dict[Array, list[list[np.ndarray]]] = {}
        machine = Machine(self._code, self.grid, self.parameters)
        machine.run([machine.batch_of(*blocks)])
        return {
            array: Stored(*map(np.concatenate, zip(*parts, strict=True)))
            for array, parts in self._stores.items()
        }

    def keeps(self, op: Op) -> bool:
        return op.kind not in (Kind.PRINT, Kind.ASSERT)

    def _spend(self, lanes: int) -> None:
        self.work_left -= lanes + _LANES_FOR_A_STEP
        if self.work_left < 0:
            raise TooCostly

    def each_turn(self, loop: Op) -> Iterable[Step]:
        return [lambda batch: self._spend(0)]

    def transfer(self, op: Op) -> Transfer:
        if self.parameters.is_lookup(op):
            return super().transfer(op)
        return self._made_up_load(op) if op.kind is Kind.LOAD else self._noted_store(op)

    def _made_up_load(self, op: Op) -> Transfer:
        result, dtype = self.slot(op.results[0]), dtype_of(op.type.element)
        padding_of, view = self.operand(op, "padding"), op.attrs.get("view")
        fill = np.zeros((1,) * (3 + len(op.type.shape)), dtype)
        if view and view.padding is not None:
            fill[...] = view.padding

        def load(batch: Batch, site: Site) -> None:
            elements, padding = site.elements, padding_of(batch)
            active = True if elements.active is None else elements.active
            offsets, active, tile = np.broadcast_arrays(
                elements.offsets, active, signed(fill if padding is None else padding)
            )
            self._spend(tile.size)
            tile = tile.copy()
            tile[active] = signed(self._contents(op, site.buffer, offsets[active]))
            batch.values[result] = tile.view(dtype)

        return load

    def _noted_store(self, op: Op) -> Transfer:
        """Notes a store or an atomic. An atomic's old values are zeros."""
        value = self.slot(op.operand("value"))

        def store(batch: Batch, site: Site) -> None:
            lanes = site.elements.lanes(signed(batch.values[value]))
            self._spend(lanes[0].size)
            self._stores.setdefault(site.buffer, []).append(lanes)
            if op.kind is Kind.UPDATE:
                batch.values[self.slot(op.results[0])] = np.zeros_like(batch.values[value])

        return store
