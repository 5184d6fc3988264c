"""Dask arrays."""

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.overlap import overlap

from gpulab.chunks.gate import GatedPool
from gpulab.chunks.geometry import Axis, Chunks, Geometry
from gpulab.chunks.job import Job
from gpulab.errors import LaunchError
from gpulab.graphs import dask_internals
from gpulab.runtime.describing import library_of
from gpulab.runtime.masks import unmasked

_POLL_S = 0.05


def own_chunks(array: Any) -> Any:
    """As Dask takes them, or None if it has none. A task reads whole shards of a Zarr array."""
    return getattr(array, "shards", None) or getattr(array, "chunks", None)


def normalized(chunks: Any, shape: tuple[int, ...], dtype: Any) -> Chunks:
    return da.empty(shape, chunks=chunks, dtype=dtype).chunks


def lazy(array: Any, like: Any = None, chunks: Any = "auto") -> da.Array:
    """`chunks` are for an array that has none. Dask needs nothing of `like`, a lazy array."""
    if isinstance(array, da.Array):
        return array
    return da.from_array(array, own_chunks(array) or chunks, name=False)


def with_rank(array: da.Array, rank: int) -> da.Array:
    return array[(None,) * (rank - array.ndim)] if array.ndim < rank else array


def meta_for(arrays: Sequence[da.Array], dtype: Any, rank: int) -> Any:
    """Dask's `meta` for a result. It is CuPy's if the chunks of any of these arrays are."""
    kinds = map(dask_internals.empty_chunk, arrays)
    like = next((kind for kind in kinds if library_of(kind) == "cupy"), np.empty(0))
    return np.empty_like(like, dtype, shape=(0,) * rank)


def checked(array: da.Array, label: str) -> da.Array:
    """The array, with a check that refuses a masked chunk.

    Only a computed chunk shows its mask, and joining chunks may lose it, so this comes first.
    """
    meta = dask_internals.empty_chunk(array)
    meta = meta.data if isinstance(meta, np.ma.MaskedArray) else meta
    return array.map_blocks(partial(unmasked, label=label), meta=meta)


def mapped(
    arrays: Sequence[da.Array],
    chunks: Chunks,
    axes: tuple[Axis, ...],
    job_for: Callable[[Geometry], Job],
) -> da.Array:
    job = job_for(geometry := Geometry.of([x.shape for x in arrays], chunks, axes))
    arrays = [
        _with_halos(array.rechunk(geometry.chunks_of(i)), geometry.axes_for(i))
        for i, array in enumerate(arrays)
    ]
    # With `meta`, Dask doesn't try the kernel on empty arrays.
    meta = meta_for(arrays, job.dtype, len(geometry.out_chunks))
    options = {"chunks": geometry.out_chunks, "drop_axis": geometry.dropped, "meta": meta}
    return da.map_blocks(job, *arrays, name=f"map_chunks-{job.token}", dtype=job.dtype, **options)


def _with_halos(array: da.Array, axes: Sequence[Axis]) -> da.Array:
    if not any(any(axis.depth) for axis in axes):
        return array
    depth = {i: a.depth if a.depth[0] != a.depth[1] else a.depth[0] for i, a in enumerate(axes)}
    boundary = {i: axis.boundary for i, axis in enumerate(axes)}
    return overlap(array, depth, boundary, allow_rechunk=False)


def on_workers(task: Callable[[], int], like: da.Array) -> list[int]:
    """What `task` returns on each worker of a cluster, or else where a task of `like` would run."""
    cluster = dask_internals.client()
    answers = list(cluster.run(task).values()) if cluster else []
    return answers or [dask.delayed(task, name=f"reach-{uuid.uuid4().hex}")().compute()]


def _write(write: Callable[..., None], chunk: Any, block_info: Any = None) -> np.ndarray:
    spans = block_info[0]["array-location"]
    if chunk.shape != (shape := tuple(stop - start for start, stop in spans)):
        raise LaunchError(f"A chunk has shape {chunk.shape}, but its Dask array says {shape}.")
    write(chunk, [start for start, _ in spans])
    return np.zeros((1,) * chunk.ndim, bool)


def store(
    pairs: Sequence[tuple[da.Array, Callable[..., None]]],
    claim: Any,
    progress: Callable[[int, int], None],
) -> None:
    """Calls `write(chunk, corner)` for each array's chunks. No task outlives this call."""
    writes = [
        array.map_blocks(
            partial(_write, write),
            name=f"to_zarr-{uuid.uuid4().hex}",
            chunks=(1,) * array.ndim,
            meta=np.empty((0,) * array.ndim, bool),
        )
        for array, write in pairs
    ]
    total = sum(array.npartitions for array in writes)
    progress(0, total)
    if cluster := dask_internals.client():
        _on_cluster(cluster, writes, lambda done: progress(done, total))
    else:
        _on_this_machine(writes, lambda done: progress(done, total))


def _on_this_machine(writes: Sequence[da.Array], progress: Callable[[int], None]) -> None:
    names, finished = {array.name for array in writes}, set()

    def after_task(key: Any) -> None:
        if isinstance(key, tuple) and key[0] in names:
            finished.add(key)
            progress(len(finished))

    # After an error Dask leaves the tasks in its own pool running. This pool waits for them.
    count = dask_internals.own_threads(writes)
    with GatedPool(count or 1) as threads:
        pool = {"pool": threads} if count else {}
        da.compute(*writes, callbacks=dask_internals.callbacks_with(after_task), **pool)


def _on_cluster(cluster: Any, writes: Sequence[da.Array], progress: Callable[[int], None]) -> None:
    from distributed import as_completed, futures_of, span

    with span("gpulab.to_zarr") as span_id:
        futures = futures_of(cluster.persist(writes))
    try:
        for done, future in enumerate(as_completed(futures, loop=cluster.loop), 1):
            if future.status != "finished":
                future.result()
            progress(done)
    except BaseException:
        # A cluster that is gone has no tasks left, and its error would hide the cause.
        with suppress(Exception):
            cluster.cancel(futures)
            # Cancelling returns at once, and a task that has begun runs to its end.
            keys = [future.key for future in futures]
            while dask_internals.scheduler_knows(cluster, keys):
                time.sleep(_POLL_S)
            while dask_internals.workers_are_busy(cluster, span_id):
                time.sleep(_POLL_S)
        raise
