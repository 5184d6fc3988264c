"""Dask arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.overlap import overlap
from dask.callbacks import Callback

from gpulab.chunks.geometry import Axis, Geometry, fitted
from gpulab.chunks.job import Job
from gpulab.runtime import devices
from gpulab.runtime.arrays import library_of
from gpulab.runtime.transfer import to_numpy


def client() -> Any:
    """The dask.distributed client that would run a computation now, if there is one."""
    from dask.base import get_scheduler

    owner = getattr(get_scheduler(), "__self__", None)
    return owner if library_of(owner) == "distributed" else None


def lazy(array: Any, like: Any = None) -> da.Array:
    """A task reads whole shards of a Zarr array."""
    if isinstance(array, da.Array):
        return array
    chunks = getattr(array, "shards", None) or getattr(array, "chunks", None)
    return da.from_array(array, chunks or ("auto" if like is None else like.chunks), name=False)


def mapped(
    arrays: Sequence[da.Array], axes: tuple[Axis, ...], job_for: Callable[[Geometry], Job]
) -> da.Array:
    job = job_for(geometry := Geometry(axes, fitted(arrays[0].chunks, axes)))
    arrays = [array.rechunk(geometry.chunks) for array in arrays]
    if any(any(axis.depth) for axis in axes):
        depth = {i: a.depth if a.depth[0] != a.depth[1] else a.depth[0] for i, a in enumerate(axes)}
        boundary = {i: axis.boundary for i, axis in enumerate(axes)}
        arrays = [overlap(array, depth, boundary, allow_rechunk=False) for array in arrays]
    on_gpu = any(library_of(da.utils.meta_from_array(array)) == "cupy" for array in arrays)
    # With `meta`, Dask doesn't try the kernel on empty arrays.
    meta = (devices.cupy() if on_gpu else np).empty((0,) * len(geometry.out_chunks), job.dtype)
    options = {"chunks": geometry.out_chunks, "drop_axis": geometry.dropped, "meta": meta}
    return da.map_blocks(job, *arrays, name=f"map_chunks-{job.token}", dtype=job.dtype, **options)


def _write(target: Any, chunk: Any, block_info: Any = None) -> np.ndarray:
    target[tuple(slice(*span) for span in block_info[0]["array-location"])] = to_numpy(chunk)
    return np.zeros((1,) * chunk.ndim, bool)


def store(pairs: Sequence[tuple[da.Array, Any]], progress: Callable[[int, int], None]) -> None:
    """Each array's chunks are made of whole shards of its Zarr target."""
    writes = [
        array.map_blocks(
            partial(_write, target),
            chunks=(1,) * array.ndim,
            meta=np.empty((0,) * array.ndim, bool),
        )
        for array, target in pairs
    ]
    total, names = sum(array.npartitions for array in writes), {array.name for array in writes}
    progress(0, total)
    if cluster := client():
        from distributed import as_completed, futures_of

        futures = futures_of(cluster.persist(writes))
        try:
            for done, future in enumerate(as_completed(futures, loop=cluster.loop), 1):
                if future.status != "finished":
                    future.result()
                progress(done, total)
        except BaseException:
            cluster.cancel(futures)
            raise
        return
    finished = set()

    def after_task(key: Any, *_: Any) -> None:
        if isinstance(key, tuple) and key[0] in names:
            finished.add(key)
            progress(len(finished), total)

    with Callback(posttask=after_task):
        da.compute(*writes)
