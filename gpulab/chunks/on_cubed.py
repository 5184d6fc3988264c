"""Cubed arrays. Cubed pads only with a constant, so the other boundaries are made here."""

import multiprocessing.connection
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import cubed
import numpy as np

from gpulab.chunks import cubed_internals
from gpulab.chunks.gate import GatedPool
from gpulab.chunks.geometry import Axis, Chunks, Geometry
from gpulab.chunks.job import Job

_PAD_MODES = {"reflect": "symmetric", "nearest": "edge"}


def lazy(array: Any, like: Any, chunks: Any = None) -> cubed.Array:
    """`chunks` are for an array that isn't Cubed's yet. It gets the spec of `like`, which is."""
    if isinstance(array, cubed.Array):
        return array
    if not array.shape:  # Cubed can't read one with no axes
        array, chunks = np.asarray(array)[None], ((1,),)
    return cubed.from_array(array, _largest(chunks), spec=like.spec)


def _largest(chunks: Chunks) -> tuple[int, ...]:
    return tuple(map(max, chunks))


def with_rank(array: cubed.Array, rank: int) -> cubed.Array:
    while array.ndim < rank:
        array = cubed.expand_dims(array, axis=0)
    return array if rank or not array.ndim else cubed.squeeze(array, 0)


def checked(array: cubed.Array, label: str) -> cubed.Array:
    """Cubed's chunks have no masks."""
    return array


def mapped(
    arrays: Sequence[cubed.Array],
    chunks: Chunks,
    axes: tuple[Axis, ...],
    job_for: Callable[[Geometry], Job],
) -> cubed.Array:
    for number, axis in enumerate(axes):
        if axis.boundary == "periodic":
            return _wrapped_around(arrays, chunks, axes, job_for, number)
    job = job_for(geometry := Geometry.of([x.shape for x in arrays], chunks, axes))
    arrays = [
        _with_halos(array, geometry.chunks_of(i), geometry.axes_for(i))
        for i, array in enumerate(arrays)
    ]
    if geometry.repeats[0]:  # Cubed numbers the blocks by its first array
        counts = tuple(map(len, geometry.chunks))
        arrays.insert(0, cubed.empty(counts, dtype=bool, chunks=1, spec=arrays[0].spec))
    # Cubed wants an offset for each block of the inputs, so the dropped axes go afterwards.
    kept = iter(geometry.out_chunks)
    chunks = tuple((1,) if axis.dropped else next(kept) for axis in axes)
    result = cubed.map_blocks(partial(_run, job), *arrays, dtype=job.dtype, chunks=chunks)
    return cubed.squeeze(result, tuple(geometry.dropped)) if geometry.dropped else result


def _with_halos(array: cubed.Array, chunks: Chunks, axes: Sequence[Axis]) -> cubed.Array:
    array = array.rechunk(_largest(chunks))
    if not any(depth := [max(axis.depth) for axis in axes]):
        return array
    haloed = tuple(tuple(n + 2 * d for n in sizes) for sizes, d in zip(chunks, depth, strict=True))
    options = {"chunks": haloed, "depth": dict(enumerate(depth)), "boundary": 0}
    return cubed.map_overlap(np.asarray, array, dtype=array.dtype, **options)


def _run(job: Job, *chunks: np.ndarray, block_id: Sequence[int] = ()) -> np.ndarray:
    geometry = job.geometry
    bounded = (
        _bounded(chunk, geometry.axes_for(i), geometry.at_edges(block_id))
        for i, chunk in enumerate(chunks[-len(geometry.repeats) :])
    )
    place = [i for i, axis in zip(block_id, geometry.axes, strict=True) if not axis.dropped]
    return np.expand_dims(job(*bounded, block_id=place), geometry.dropped)


def _bounded(
    chunk: np.ndarray, axes: Sequence[Axis], at_edges: Sequence[tuple[bool, bool]]
) -> np.ndarray:
    """Puts the boundary that was asked for in place of Cubed's zeros."""
    edges = list(zip(axes, at_edges, strict=True))
    cuts = [
        [max(a.depth) - (0 if edge else d) for d, edge in zip(a.depth, ends, strict=True)]
        for a, ends in edges
    ]
    chunk = chunk[
        tuple(
            slice(before, n - after) for n, (before, after) in zip(chunk.shape, cuts, strict=True)
        )
    ]
    for number, (axis, ends) in enumerate(edges):
        if axis.boundary != "none" and any(ends):
            widths = [(0, 0)] * chunk.ndim
            widths[number] = (axis.depth[0] * ends[0], axis.depth[1] * ends[1])
            mode = _PAD_MODES.get(axis.boundary)
            options: dict[str, Any] = {"mode": mode} if mode else {"constant_values": axis.boundary}
            chunk = np.pad(chunk, widths, **options)
    return chunk


def _wrapped_around(
    arrays: Sequence[cubed.Array],
    chunks: Chunks,
    axes: tuple[Axis, ...],
    job_for: Callable[[Geometry], Job],
    number: int,
) -> cubed.Array:
    """Lengthens an axis by its other ends, and cuts them off the result."""
    axis, depth = axes[number], axes[number].depth[0]
    length, size = sum(chunks[number]), max(chunks[number])

    def part(array: cubed.Array, along: int, start: int, stop: int) -> cubed.Array:
        return array[(slice(None),) * along + (slice(start, stop),)]

    def lengthened(x: cubed.Array) -> cubed.Array:
        if x.shape[number] != length:  # it is broadcast
            return x
        ends = part(x, number, length - depth, length), part(x, number, 0, depth)
        return cubed.concat([ends[0], x, ends[1]], axis=number, chunks=x.chunksize)

    count, rest = divmod(length + 2 * depth, size)
    longer = (*chunks[:number], (size,) * count + (rest,) * bool(rest), *chunks[number + 1 :])
    inner = (*axes[:number], replace(axis, boundary="nearest", first=-depth), *axes[number + 1 :])
    result = mapped(list(map(lengthened, arrays)), longer, inner, job_for)
    along, cut = sum(not a.dropped for a in axes[:number]), depth // axis.factor
    return part(result, along, cut, result.shape[along] - cut)


def on_workers(task: Callable[[], int], like: cubed.Array) -> list[int]:
    """Runs `task` once on the executor of `like`, and gives its result in a list."""
    one = cubed.asarray([0], spec=like.spec)
    answer = cubed.map_blocks(lambda _: np.array([task()]), one, dtype=np.int64)
    return [int(answer.compute()[0])]


class _WriteWatcher(cubed.Callback):
    def __init__(self, claim: Any, progress: Callable[[int, int], None]) -> None:
        self.claim, self.progress, self.done, self.total = claim, progress, 0, 0

    def on_compute_start(self, event: Any) -> None:
        # Cubed queues all of an operation's tasks at once, and lets them run on after an error.
        self.total = cubed_internals.run_tasks_through(self.claim.run, event)
        self.progress(0, self.total)

    def on_task_end(self, event: Any) -> None:
        self.done += event.num_tasks
        self.progress(self.done, self.total)


def _write(
    write: Callable[..., None],
    sizes: tuple[int, ...],
    chunk: np.ndarray,
    block_id: Sequence[int] = (),
) -> np.ndarray:
    write(chunk, [i * size for i, size in zip(block_id, sizes, strict=True)])
    return np.zeros((1,) * chunk.ndim, bool)


def store(
    pairs: Sequence[tuple[cubed.Array, Callable[..., None]]],
    claim: Any,
    progress: Callable[[int, int], None],
) -> None:
    """Calls `write(chunk, corner)` for each array's chunks. No local task outlives this call."""
    writes = [
        cubed.map_blocks(
            partial(_write, write, x.chunksize),
            x,
            dtype=bool,
            chunks=tuple((1,) * n for n in x.numblocks),
        )
        for x, write in pairs
    ]
    others = set(multiprocessing.active_children())
    # In a notebook, Cubed holds an interrupt back until all its work is done.
    with GatedPool(1) as thread:
        try:
            thread.submit(
                cubed.compute, *writes, callbacks=[_WriteWatcher(claim, progress)]
            ).result()
        except BaseException:
            claim.stop()
            if getattr(writes[0].spec.executor, "name", None) == "processes":
                for process in set(multiprocessing.active_children()) - others:
                    multiprocessing.connection.wait([process.sentinel])
            raise
