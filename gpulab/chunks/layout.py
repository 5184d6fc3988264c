"""Reads the options `chunks` and `shards`, for each array of a store."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any

import zarr

from gpulab.chunks import lineage
from gpulab.chunks.geometry import axis_number
from gpulab.errors import LaunchError

Dims = tuple[Hashable, ...]


class ChunkLayout:
    """`arrays` has the dimensions of each array. One with no names has its axes' numbers."""

    def __init__(self, chunks: Any, shards: Any, arrays: Sequence[Dims]) -> None:
        self.arrays = arrays
        # Zarr's own dict for shards is {"shape": ..., "index_location": ...}.
        self.sharding = {}
        if isinstance(shards, Mapping) and "shape" in shards and "shape" not in sum(arrays, ()):
            self.sharding, shards = dict(shards), shards["shape"]
        self.automatic_shards = isinstance(shards, str) and shards == "auto"
        self.given = {"chunks": chunks, "shards": None if self.automatic_shards else shards}

    def of(self, dims: Dims, array: Any, zarr_format: int) -> dict[str, Any]:
        """Zarr's `chunks` and `shards`, for a lazy array or a variable."""
        if not dims:
            return {}
        unasked = not self.automatic_shards and all(x is None for x in self.given.values())
        lazy = array.data if hasattr(array, "dims") and array.chunks else array
        if unasked and (source := lineage.source_of(lazy)) is not None:
            sharded = source.shards and zarr_format == 3
            return {"chunks": source.chunks} | ({"shards": source.shards} if sharded else {})
        chunks, shards = self._by_dimension("chunks", dims), self._by_dimension("shards", dims)
        dtype = array.dtype if array.dtype.kind in "biufc" else "f8"
        guesses = zarr.create_array({}, shape=array.shape, dtype=dtype).chunks
        own = [max(*sizes, 1) for sizes in array.chunks] if array.chunks else guesses
        pairs = [
            _sizes(dim, max(length, 1), chunks.get(dim), shards.get(dim), default, guess)
            for dim, length, default, guess in zip(dims, array.shape, own, guesses, strict=True)
        ]
        inner, outer = zip(*pairs, strict=True)
        if self.automatic_shards:
            return {"chunks": inner, "shards": "auto"}
        if not shards.keys() & set(dims):
            return {"chunks": inner}
        return {
            "chunks": inner,
            "shards": self.sharding | {"shape": outer} if self.sharding else outer,
        }

    def chunk_sizes(self, dims: Dims) -> list[Any]:
        """Along each: a number, -1, "auto" or None."""
        given = self._by_dimension("chunks", dims)
        return [_size("chunks", dim, given.get(dim)) for dim in dims]

    def _by_dimension(self, option: str, dims: Dims) -> dict[Hashable, Any]:
        value = self.given[option]
        if value is None:
            return {}
        if isinstance(value, Mapping):
            known = list(dict.fromkeys(sum(self.arrays, ())))
            if known == list(range(len(known))):
                return {axis_number(axis, (), len(known)): size for axis, size in value.items()}
            if unknown := [name for name in value if name not in known]:
                raise LaunchError(
                    f"`{option}` names {unknown[0]!r}, but the dimensions are "
                    f"{', '.join(map(str, known))}."
                )
            return dict(value)
        if isinstance(value, str) or not hasattr(value, "__len__"):
            return dict.fromkeys(dims, value)
        # A variable of another rank follows, by name, the first one that the tuple fits.
        for names in (dims, *self.arrays):
            if len(names) == len(value):
                return {d: -1 if n is None else n for d, n in zip(names, value, strict=True)}
        raise LaunchError(
            f"`{option}` has {len(value)} entries, and the array has "
            f"{max(map(len, self.arrays))} axes."
        )


def _sizes(
    dim: Hashable, length: int, chunk: Any, shard: Any, own: int, guess: int
) -> tuple[int, int]:
    """Of a chunk and of a shard, along one axis."""
    chunk, shard = _size("chunks", dim, chunk), _size("shards", dim, shard)
    if chunk is None:
        chunk = own if shard in (None, "auto") else shard
    if chunk == "auto" and shard not in (None, "auto", -1):
        chunk = next(size for size in range(min(guess, shard), 0, -1) if shard % size == 0)
    chunk = {"auto": guess, -1: length}.get(chunk, chunk)
    if shard in (None, "auto", -1):
        shard = -(-length // chunk) * chunk if shard == -1 else chunk
    if shard % chunk:
        raise LaunchError(
            f"Along axis {dim!r}, `shards` is {shard}, which isn't a multiple of `chunks`, {chunk}."
        )
    return chunk, shard


def _size(option: str, dim: Hashable, given: Any) -> Any:
    size = given
    if isinstance(given, tuple | list) and given:  # the size of each chunk, as Dask lists them
        regular = all(isinstance(n, Integral) for n in given) and given[-1] <= given[0]
        size = given[0] if regular and len(set(given[:-1])) <= 1 else given
    if size is None or (isinstance(size, str) and size == "auto"):
        return size
    if isinstance(size, Integral) and not isinstance(size, bool) and (size == -1 or int(size) > 0):
        return int(size)
    raise LaunchError(
        f"`{option}` is {given!r} along axis {dim!r}. Give one whole number, 1 or more; -1 for the "
        'whole axis; or "auto".'
    )
