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
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.system import CPU_COUNT

from gpulab.chunks.gate import GatedPool
from gpulab.chunks.geometry import Axis, Geometry, fitted
from gpulab.chunks.job import Job
from gpulab.errors import LaunchError
from gpulab.runtime.describing import library_of
from gpulab.runtime.masks import unmasked

_POLL_S = 0.05


def client() -> Any:
    """The dask.distributed client that would run a computation now, if there is one."""
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if library_of(owner) == "distributed" else None


def lazy(array: Any, like: Any = None) -> da.Array:
    """A task reads whole shards of a Zarr array."""
    if isinstance(array, da.Array):
        return array
    chunks = getattr(array, "shards", None) or getattr(array, "chunks", None)
    return da.from_array(array, chunks or ("auto" if like is None else like.chunks), name=False)


def checked(array: da.Array, label: str) -> da.Array:
    """Only a chunk tells whether it is masked, and joining chunks may lose that."""
    meta = da.utils.meta_from_array(array)
    meta = meta.data if isinstance(meta, np.ma.MaskedArray) else meta
    return array.map_blocks(partial(unmasked, label=label), meta=meta)


def mapped(
    arrays: Sequence[da.Array], axes: tuple[Axis, ...], job_for: Callable[[Geometry], Job]
) -> da.Array:
    job = job_for(geometry := Geometry(axes, fitted(arrays[0].chunks, axes)))
    arrays = [array.rechunk(geometry.chunks) for array in arrays]
    if any(any(axis.depth) for axis in axes):
        depth = {i: a.depth if a.depth[0] != a.depth[1] else a.depth[0] for i, a in enumerate(axes)}
        boundary = {i: axis.boundary for i, axis in enumerate(axes)}
        arrays = [overlap(array, depth, boundary, allow_rechunk=False) for array in arrays]
    kinds = map(da.utils.meta_from_array, arrays)
    like = next((kind for kind in kinds if library_of(kind) == "cupy"), np.empty(0))
    # With `meta`, Dask doesn't try the kernel on empty arrays.
    meta = np.empty_like(like, job.dtype, shape=(0,) * len(geometry.out_chunks))
    options = {"chunks": geometry.out_chunks, "drop_axis": geometry.dropped, "meta": meta}
    return da.map_blocks(job, *arrays, name=f"map_chunks-{job.token}", dtype=job.dtype, **options)


def on_workers(task: Callable[[], int], like: da.Array) -> list[int]:
    """What `task` returns on each worker of a cluster, or else where a task of `like` would run."""
    cluster = client()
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
    if cluster := client():
        _on_cluster(cluster, writes, lambda done: progress(done, total))
    else:
        _on_this_machine(writes, lambda done: progress(done, total))


def _on_this_machine(writes: Sequence[da.Array], progress: Callable[[int], None]) -> None:
    names, finished = {array.name for array in writes}, set()

    def after_task(key: Any, *_: Any) -> None:
        if isinstance(key, tuple) and key[0] in names:
            finished.add(key)
            progress(len(finished))

    # After an error Dask leaves the tasks in its own pool running. This pool waits for them.
    threaded = get_scheduler(collections=writes) is dask.threaded.get
    threads = GatedPool(dask.config.get("num_workers", None) or CPU_COUNT)
    pool = {"pool": threads} if threaded and not dask.config.get("pool", None) else {}
    with threads, Callback(posttask=after_task):
        da.compute(*writes, **pool)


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
            while cluster.run_on_scheduler(_knows, keys):
                time.sleep(_POLL_S)
            while any(cluster.run(_is_busy, span_id, on_error="ignore").values()):
                time.sleep(_POLL_S)
        raise


def _knows(keys: Sequence[Any], dask_scheduler: Any) -> bool:
    return any(key in dask_scheduler.tasks for key in keys)


def _is_busy(span_id: str, dask_worker: Any) -> bool:
    idle = ("memory", "error", "released", "forgotten")
    tasks = dask_worker.state.tasks.values()
    return any(task.span_id == span_id and task.state not in idle for task in tasks)
