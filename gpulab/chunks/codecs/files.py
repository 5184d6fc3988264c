"""Reads many files of a store, or parts of them, into one buffer, and writes many."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.storage import LocalStore, StorePath

from gpulab.chunks.zarr_internals import awaited

Allocate = Callable[[int], np.ndarray]
# A key, and slice(None) for its whole file, slice(-n, None) for its end, or slice(start, stop).
Request = tuple[str, slice]


class Pieces(NamedTuple):
    """Several runs of bytes in one buffer, `data`. A piece that doesn't exist has the size -1."""

    data: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    def piece(self, number: int) -> np.ndarray:
        return self.data[self.starts[number] :][: self.sizes[number]]


def plain_bytes(count: int) -> np.ndarray:
    return np.empty(count, "u1")


def read(place: StorePath, requests: Sequence[Request], allocate: Allocate) -> Pieces:
    """A part that runs past its file's end comes back shorter."""
    if type(place.store) is LocalStore:
        return _from_disk(os.fspath(place.store.root / place.path), requests, allocate)
    found = _together(lambda key, part: (place / key).get(byte_range=_range(part)), requests)
    parts = [
        None if each is None else _cut(each.as_numpy_array().view("u1"), part)
        for each, (_, part) in zip(found, requests, strict=True)
    ]
    pieces = _laid_out([-1 if each is None else len(each) for each in parts], allocate)
    for number, each in enumerate(parts):
        if each is not None:
            pieces.piece(number)[:] = each
    return pieces


def _cut(data: np.ndarray, part: slice) -> np.ndarray:
    """A plain HTTP server ignores a range, and sends the whole file."""
    whole = part.stop is None or len(data) > part.stop - part.start
    return data[part] if whole else data


def write(place: StorePath, files: Mapping[str, np.ndarray | None]) -> None:
    """None deletes a file. The store may keep the arrays."""

    def put(key: str, content: np.ndarray | None) -> Awaitable[None]:
        if content is None:
            return (place / key).delete()
        return (place / key).set(default_buffer_prototype().buffer.from_bytes(content.data))

    _together(put, files.items())


def _from_disk(folder: str, requests: Sequence[Request], allocate: Allocate) -> Pieces:
    """Straight into the buffer. Zarr would first put each file in new memory, at half the speed."""
    spans: list[range | None] = []
    for key, part in requests:
        try:
            spans.append(range(os.path.getsize(f"{folder}/{key}"))[part])
        except (FileNotFoundError, NotADirectoryError):
            spans.append(None)
    pieces = _laid_out([-1 if span is None else len(span) for span in spans], allocate)
    for number, ((key, _), span) in enumerate(zip(requests, spans, strict=True)):
        if span:
            with open(f"{folder}/{key}", "rb") as file:
                file.seek(span.start)
                pieces.sizes[number] = file.readinto(pieces.piece(number).data)
    return pieces


def _laid_out(sizes: Sequence[int], allocate: Allocate) -> Pieces:
    ends = np.cumsum([0, *(max(size, 0) for size in sizes)])
    return Pieces(allocate(int(ends[-1])), ends[:-1], np.array(sizes, np.int64))


def _range(part: slice) -> Any:
    if part.stop is not None:
        return RangeByteRequest(part.start, part.stop)
    return SuffixByteRequest(-part.start) if part.start else None


def _together(start: Callable[..., Awaitable[Any]], jobs: Iterable[tuple]) -> list[Any]:
    """Awaits `start(*job)` for each job, as many at a time as Zarr is set to.

    All have ended before the first error is raised.
    """

    async def all_of_them() -> list[Any]:
        turns = asyncio.Semaphore(zarr.config.get("async.concurrency") or 2**31)

        async def one(job: tuple) -> Any:
            async with turns:
                return await start(*job)

        return await asyncio.gather(*map(one, jobs), return_exceptions=True)

    results = awaited(all_of_them())
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
