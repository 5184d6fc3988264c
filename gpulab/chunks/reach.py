"""Finds how far from an element of its output a launch reads, along one axis.

A few blocks from the middle of the grid run on the CPU, on made-up values. Then they run with all
of an input beyond some index spoilt, and the outputs that change are those that depend on that part.
A distance counts only if it is the same for three neighbouring outputs, as in a stencil: so a sum
over a tile, a scan or a transpose has none, and neither has a tile's overhang.
"""

import bisect
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpulab.backends.cpu.made_up import MadeUp, Stored
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.tracing import steering_arrays
from gpulab.errors import Location
from gpulab.frontend.grids import padded, sizes_of
from gpulab.runtime.arrays import Array
from gpulab.runtime.binding import map_leaves
from gpulab.runtime.tile_call import TileCall
from gpulab.runtime.transfer import to_numpy
from gpulab.tileir import Op

_NEIGHBOURS = 3
_MAX_COPIED_BYTES = 2**20  # of an array that is no chunk, such as a stencil's weights
_WORK_FOR_FIRST_RUN = 2**21
_WORK_FOR_THE_REST = 2**26


class Along(NamedTuple):
    """One axis of a launch's array. Each of its elements stands for `scale` of a chunk's."""

    name: str
    axis: int
    scale: int


class Dependence(NamedTuple):
    """In elements of a chunk. `location` is a line that reads so far."""

    distance: int = 0
    location: Location | None = None


class Rehearsal:
    """A copy of a launch that can run on the CPU, and holds none of a device's memory.

    The arrays in `shapes` are given those shapes. They are dense, but for the axes in `repeats`.
    """

    def __init__(
        self,
        call: TileCall,
        shapes: Mapping[str, tuple[int, ...]],
        repeats: Mapping[str, frozenset[int]],
    ) -> None:
        read = call.effects().read
        self._copies = {
            array.name: np.array(to_numpy(array.flat))
            for array in read
            if array.name not in shapes and 0 < array.end - array.address <= _MAX_COPIED_BYTES
        }
        self._arrays = {
            array.name: _bare(array, number, shapes.get(array.name), repeats.get(array.name, ()))
            for number, array in enumerate(call.arrays)
        }
        self._call, self._grid = call.on(self._arrays), padded(_grid_for(call, shapes))
        self._runner: MadeUp | None = None
        self._blocks = [range((n - 1) // 2, (n + 1) // 2) for n in self._grid]
        self._stored: dict[str, Stored] = {}
        self._loaded: dict[tuple[str, Op], list[np.ndarray]] = {}

    def reach(self, source: Along, target: Along, forward: bool, harmless: int) -> Dependence:
        """How far an element of `target` reads in `source`: towards higher indices if `forward`.

        A distance of `harmless` or less may be given as 0, which saves runs.
        """
        self._start()
        step, uneven = divmod(target.scale, source.scale)
        if uneven or target.name not in self._stored:
            return Dependence()
        self._widen(target)

        def index(along: Along, offsets: np.ndarray) -> np.ndarray:
            """Mirrored for the backward side, so that further is always greater."""
            found = self._index(along, offsets)
            return found if forward else -1 - found

        array, stored = self._arrays[source.name], self._stored[target.name]
        furthest = {
            op: int(index(source, offsets).max())
            for (name, op), parts in self._loaded.items()
            if name == source.name and array.strides[source.axis]
            if (offsets := np.concatenate(parts)).size
        }
        places = index(target, stored.offsets)
        outputs = np.unique(places)
        if not furthest or len(outputs) < _NEIGHBOURS:
            return Dependence()
        last = max(furthest.values())
        # If the loads end inside the array, and near the stores, nothing more need be run.
        edge = array.shape[source.axis] - 1 if forward else -1
        if last < edge and (last + 1 - (outputs[-1] + 1) * step) * source.scale <= harmless:
            return Dependence()

        @cache
        def changed(start: int, large: bool, only: Op | None) -> set[int]:
            def contents(op: Op, array: Array, offsets: np.ndarray) -> np.ndarray:
                values = self._contents(array, offsets)
                if array.name == source.name and only in (None, op):
                    values[index(source, offsets) >= start] = _spoilt(array.dtype, large)
                return values

            bits = self._run(contents)[target.name].bits
            return set(np.unique(places[bits != stored.bits]).tolist())

        def depends(output: int, beyond: int, only: Op | None = None) -> bool:
            """On an element that lies so far past the output's own, or further."""
            start = (output + 1) * step - 1 + beyond
            # A minimum ignores a large value, and a maximum a small one.
            return start <= last and any(output in changed(start, x, only) for x in (True, False))

        first, near = int(outputs[(len(outputs) - _NEIGHBOURS) // 4]), harmless // source.scale + 1
        if not depends(first, near):
            return Dependence()
        far = near + 1
        while depends(first, far):
            near, far = far, 2 * far
        near += bisect.bisect(range(near + 1, far), False, key=lambda n: not depends(first, n))
        for output in range(first + 1, first + _NEIGHBOURS):
            if not depends(output, near) or depends(output, near + 1):
                return Dependence()
        loads = sorted(furthest, key=lambda op: -furthest[op])
        load = next((op for op in loads if depends(first, near, op)), loads[0])
        return Dependence(near * source.scale, load.location)

    def _start(self) -> None:
        if self._runner is None:
            parameters = Parameters.of(self._call)
            self._runner = MadeUp(parameters, self._grid, _WORK_FOR_FIRST_RUN)
            # Made-up addresses and branches would say nothing of the real ones.
            if all(array.name in self._copies for array in steering_arrays(parameters)):
                self._run_unspoilt()
                self._runner.work_left = _WORK_FOR_THE_REST

    def _run(self, contents: Any) -> dict[str, Stored]:
        assert self._runner is not None
        return {a.name: stored for a, stored in self._runner.run(self._blocks, contents).items()}

    def _run_unspoilt(self) -> None:
        def contents(op: Op, array: Array, offsets: np.ndarray) -> np.ndarray:
            self._loaded.setdefault((array.name, op), []).append(offsets)
            return self._contents(array, offsets)

        self._loaded, self._stored = {}, {}
        self._stored = self._run(contents)

    def _widen(self, target: Along) -> None:
        """Takes more blocks, if those so far write too few neighbours along the axis."""

        def count() -> int:
            return len(np.unique(self._index(target, self._stored[target.name].offsets)))

        for axis, size in enumerate(self._grid):
            if (before := count()) < _NEIGHBOURS and len(self._blocks[axis]) == 1 and size > 1:
                kept = list(self._blocks), self._loaded, self._stored
                start = max(min(self._blocks[axis].start, size - _NEIGHBOURS), 0)
                self._blocks[axis] = range(start, min(start + _NEIGHBOURS, size))
                self._run_unspoilt()
                if count() == before:
                    self._blocks, self._loaded, self._stored = kept

    def _index(self, along: Along, offsets: np.ndarray) -> np.ndarray:
        array = self._arrays[along.name]
        return offsets // array.strides[along.axis] % array.shape[along.axis]

    def _contents(self, array: Array, offsets: np.ndarray) -> np.ndarray:
        """Small whole numbers, which each dtype holds and whose sums are exact."""
        if array.name in self._copies:
            return self._copies[array.name][offsets]
        mixed = (offsets + (array.address >> 40)) * 2654435761 >> 13
        return (mixed & 1 if array.dtype.kind == "b" else 1 + (mixed & 7)).astype(array.dtype)


def _spoilt(dtype: np.dtype, large: bool) -> int:
    size = 1000 if dtype.itemsize > 1 else 100
    return size if large else 0 if dtype.kind in "bu" else -size


def _bare(
    array: Array, number: int, shape: tuple[int, ...] | None, repeats: Collection[int]
) -> Array:
    """The array with no memory, at a made-up address far from the others and aligned as before."""
    bare = replace(array, address=((number + 1) << 40) + array.address % 256, owner=None)
    if shape is None:
        return bare
    held = [1 if i in repeats else n for i, n in enumerate(shape)]
    strides = (0 if i in repeats else math.prod(held[i + 1 :]) for i in range(len(shape)))
    return replace(bare, shape=shape, strides=tuple(strides))


def _grid_for(call: TileCall, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    if not callable(call.given_grid) or all(
        shapes.get(array.name, array.shape) == array.shape for array in call.arrays
    ):
        return call.grid
    stand_ins = {
        array.name: np.broadcast_to(np.zeros((), array.dtype), shapes[array.name])
        for array in call.arrays
        if array.name in shapes
    }
    args = {name: map_leaves(stand_ins.get, name, value) for name, value in call.args.items()}
    return sizes_of(call.given_grid(args))
