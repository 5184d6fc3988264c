"""The Dask graph of `gl.remap`. A task depends only on the source chunks that it reads."""

import itertools
import math
import operator
import uuid
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from gpulab.chunks import on_dask
from gpulab.chunks.placing import after_earlier_work, resident_device, usable
from gpulab.chunks.remapping import kernel
from gpulab.chunks.remapping.kernel import Piece
from gpulab.chunks.remapping.needs import Needs
from gpulab.runtime import devices
from gpulab.runtime.call import intercepted
from gpulab.runtime.describing import library_of

# A task reads this much of the source. An output chunk that needs more is a sum of several tasks.
_TASK_BYTES = 2**28


@dataclass(frozen=True)
class _Remapper:
    """`shape` is the source's along its last two axes. `on_gpu` is whether the result is."""

    shape: tuple[int, int]
    nearest: bool
    dtype: np.dtype
    on_gpu: bool
    token: str

    def part(
        self, pieces: Sequence[Piece], corners: Sequence[tuple[int, int]], *arrays: Any
    ) -> Any:
        """`arrays` are the rows, the columns and the source chunks, which start at `corners`."""
        rows, columns, *chunks = arrays
        cuts = [
            chunk[..., down.start - i : down.stop - i, across.start - j : across.stop - j]
            for chunk, (down, across), (i, j) in zip(chunks, pieces, corners, strict=True)
        ]
        inputs = list(map(usable, (kernel.table_for(pieces), rows, columns, *cuts)))
        resident = resident_device(inputs)
        device = resident or devices.default_device()
        work = partial(kernel.fill, device.xp, pieces, self.shape, self.nearest)
        waiting = after_earlier_work(device, self.token, "gl.remap") if resident else nullcontext()
        with intercepted(None), waiting:
            return device.filled(work, inputs, chunks[0].shape[:-2] + rows.shape, self.dtype)

    def outside(self, shape: tuple[int, ...]) -> Any:
        xp = devices.default_device().xp if self.on_gpu else np
        return xp.full(shape, np.nan, self.dtype)


def remapped(
    x: da.Array, rows: da.Array, columns: da.Array, needs: Sequence[Needs], nearest: bool
) -> da.Array:
    """`rows` and `columns` have the same chunks, and `needs` has an entry for each."""
    dtype = np.result_type(x.dtype, np.float32)
    chunks, token = x.chunks[:-2] + rows.chunks, uuid.uuid4().hex
    meta = on_dask.meta_for([x, rows, columns], dtype, len(chunks))
    remapper = _Remapper(x.shape[-2:], nearest, dtype, library_of(meta) == "cupy", token)
    starts = [list(itertools.accumulate(sizes, initial=0)) for sizes in x.chunks[-2:]]
    chunk_bytes = math.prod(x.chunksize) * dtype.itemsize
    at_once = max(_TASK_BYTES // max(chunk_bytes, 1), 1)
    name, tasks = f"remap-{token}", dict[tuple, tuple]()
    for place, needed in zip(np.ndindex(rows.numblocks), needs, strict=True):
        indices = (rows.name, *place), (columns.name, *place)
        groups = [
            (group, [needed[at] for at in group], [(starts[0][i], starts[1][j]) for i, j in group])
            for group in _groups(list(needed), at_once)
        ]
        for layer in np.ndindex(x.numblocks[:-2]):
            shape = tuple(sizes[i] for sizes, i in zip(chunks, layer + place, strict=True))
            parts = [
                (partial(remapper.part, pieces, corners), *indices)
                + tuple((x.name, *layer, *at) for at in group)
                for group, pieces, corners in groups
                if all(shape)
            ]
            _add_sum(tasks, (name, *layer, *place), parts or [(partial(remapper.outside, shape),)])
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=[x, rows, columns])
    return da.Array(graph, name, chunks, meta=meta)


def _groups(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _add_sum(tasks: dict[tuple, tuple], key: tuple, parts: Sequence[tuple]) -> None:
    """In a tree, so that few of the parts are in memory at once."""
    numbers = itertools.count()

    def total(parts: Sequence[tuple]) -> tuple:
        if len(parts) == 1:
            return parts[0]
        keys = [(f"part-of-{key[0]}", *key[1:], next(numbers)) for _ in range(2)]
        half = len(parts) // 2
        tasks[keys[0]], tasks[keys[1]] = total(parts[:half]), total(parts[half:])
        return operator.add, *keys

    tasks[key] = total(parts)
