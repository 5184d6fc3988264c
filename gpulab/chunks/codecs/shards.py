"""Which file of a store holds a chunk, and where in it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numcodecs.checksum32 import CRC32C

from gpulab.chunks.codecs.chains import Chain, Sharding
from gpulab.errors import LaunchError

Index = tuple[int, ...]
Region = Sequence[slice]


def chunks_in(region: Region, shape: Sequence[int]) -> list[Index]:
    """The chunks of that shape which it touches."""
    spans = (range(r.start // n, -(-r.stop // n)) for r, n in zip(region, shape, strict=True))
    return list(itertools.product(*spans))


def corners(chunks: Sequence[Index], region: Region, shape: Sequence[int]) -> np.ndarray:
    """Of each chunk, from the region's own corner."""
    return np.array(chunks, np.int64) * shape - [part.start for part in region]


def by_file(chunks: Sequence[Index], chain: Chain) -> dict[Index, list[tuple[int, int]]]:
    """For each file, its chunks' places in `chunks` and in its index."""
    counts = chain.sharding.counts if chain.sharding else (1,) * len(chain.shape)
    shards, inner = np.divmod(np.array(chunks), counts)
    slots = np.ravel_multi_index(tuple(inner.T), counts).tolist()
    found: dict[Index, list[tuple[int, int]]] = {}
    for number, (shard, slot) in enumerate(zip(shards.tolist(), slots, strict=True)):
        found.setdefault(tuple(shard), []).append((number, slot))
    return found


def key_of(array: Any, file: Index) -> str:
    return array.metadata.encode_chunk_key(file)


def damaged(array: Any, chunk: Index, cause: Any) -> LaunchError:
    sizes, files = array.chunks, array.shards or array.chunks
    axes = zip(chunk, sizes, array.shape, strict=True)
    spans = (f"{i * n}:{min((i + 1) * n, end)}" for i, n, end in axes)
    key = key_of(array, tuple(i * n // m for i, n, m in zip(chunk, sizes, files, strict=True)))
    return LaunchError(
        f"Chunk {chunk} of {array.store_path}, which is [{', '.join(spans)}] and lies in the file "
        f"{key}, is damaged: {str(cause).rstrip('.')}."
    )


def verified(data: np.ndarray) -> np.ndarray:
    """The bytes without the CRC-32C at their end. Raises ValueError if it doesn't match."""
    if len(data) < 4 or (_checksum(data[:-4]) != data[-4:]).any():
        raise ValueError("its checksum is wrong")
    return data[:-4]


def _checksum(data: np.ndarray) -> np.ndarray:
    return np.array([CRC32C.checksum(data.tobytes())], "<u4").view("u1")


def entries(index: np.ndarray, sharding: Sharding) -> np.ndarray:
    """The start and the size of each chunk in a shard, or -1 for one that is absent."""
    if len(index) != sharding.index_bytes:
        raise ValueError("it is cut short")
    index = verified(index) if sharding.index_checksum else index
    return index.view(sharding.index_dtype).astype(np.int64).reshape(-1, 2)


class FileLayout:
    """Lays out, one after another, the files of whole shards or chunks.

    `sizes` are the chunks' encoded sizes, and -1 for one that needn't be stored. Put each at its
    place in `starts`, in `total` bytes, and `finished` adds the checksums and the indexes.
    """

    def __init__(self, chunks: Sequence[Index], sizes: np.ndarray, chain: Chain) -> None:
        self.chain, self.sizes, self.total = chain, sizes, 0
        self.starts = np.zeros(len(chunks), np.int64)
        self._files: dict[Index, tuple[slice, np.ndarray, np.ndarray]] = {}
        index_bytes = chain.sharding.index_bytes if chain.sharding else 0
        before = index_bytes if chain.sharding and chain.sharding.index_first else 0
        for file, members in by_file(chunks, chain).items():
            numbers, slots = (
                np.array([m for m in members if sizes[m[0]] >= 0], int).reshape(-1, 2).T
            )
            lengths = sizes[numbers] + 4 * chain.checksum
            self.starts[numbers] = self.total + before + np.cumsum(lengths) - lengths
            end = self.total + int(lengths.sum()) + index_bytes * bool(len(numbers))
            self._files[file] = slice(self.total, end), numbers, slots
            self.total = end

    def finished(self, data: np.ndarray) -> dict[Index, np.ndarray | None]:
        """Each file's bytes, or None for one that holds nothing."""
        if self.chain.checksum:
            for start, size in zip(self.starts, self.sizes, strict=True):
                if size >= 0:
                    data[start + size :][:4] = _checksum(data[start : start + size])
        return {
            file: self._indexed(data[span], span.start, numbers, slots) if len(numbers) else None
            for file, (span, numbers, slots) in self._files.items()
        }

    def _indexed(
        self, file: np.ndarray, start: int, numbers: np.ndarray, slots: np.ndarray
    ) -> np.ndarray:
        if sharding := self.chain.sharding:
            places = np.full((np.prod(sharding.counts), 2), -1)
            places[slots, 0] = self.starts[numbers] - start
            places[slots, 1] = self.sizes[numbers] + 4 * self.chain.checksum
            index = places.astype(sharding.index_dtype).view("u1").ravel()
            index = np.append(index, _checksum(index)) if sharding.index_checksum else index
            (file[: len(index)] if sharding.index_first else file[-len(index) :])[:] = index
        return file
