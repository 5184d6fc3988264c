"""Reads from an array's metadata what its chunks have been through."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_AXES = 8  # as in chunks.cu
COMPRESSORS = ("zstd", "lz4", "blosc")
_Codec = tuple[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Sharding:
    """A shard holds `counts` chunks along each axis, and an index with the place of each."""

    counts: tuple[int, ...]
    index_dtype: np.dtype
    index_first: bool
    index_checksum: bool

    @property
    def index_bytes(self) -> int:
        return 16 * math.prod(self.counts) + 4 * self.index_checksum


@dataclass(frozen=True)
class Chain:
    """The codecs of one array.

    A chunk's axes are stored in `order`, the slowest first, and `dtype` has the stored byte order.
    `compressor` is one of COMPRESSORS, or empty. With `checksum`, a CRC-32C ends each chunk.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    fill: Any
    order: tuple[int, ...]
    compressor: str
    options: Mapping[str, Any]
    checksum: bool
    sharding: Sharding | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def native(self) -> np.dtype:
        return self.dtype.newbyteorder("=")


class _UnknownCodec(Exception):
    pass


def codec_names(array: Any) -> list[str]:
    """As the metadata has them, less the one that only turns numbers into bytes."""

    def names(codecs: Sequence[_Codec]) -> list[str]:
        found = []
        for name, options in codecs:
            if name == "sharding_indexed":
                found += [*names(_listed(options["codecs"])), "shards"]
            elif name != "bytes":
                found.append(f"blosc with {options['cname']}" if name == "blosc" else name)
        return found

    return names(_codecs(array))


def chain_or_reason(array: Any) -> Chain | str:
    """The chain, or why only Zarr itself can read and write the array."""
    dtype = np.dtype(array.dtype)
    if dtype.kind not in "biufc":
        return f"it holds {dtype}, not numbers"
    if not 1 <= array.ndim <= MAX_AXES:
        return f"it has {array.ndim} axes, not 1 to {MAX_AXES}"
    try:
        return _parsed(array, dtype)
    except _UnknownCodec as unknown:
        return f"the GPU has no codec for {unknown}"


def _parsed(array: Any, dtype: np.dtype) -> Chain:
    grid = array.metadata.to_dict().get("chunk_grid", {"name": "regular"})["name"]
    if grid != "regular":
        raise _UnknownCodec(f"a {grid} grid of chunks")
    codecs, sharding = _codecs(array), None
    if len(codecs) == 1 and (options := _taken(codecs, "sharding_indexed")) is not None:
        counts = tuple(s // c for s, c in zip(array.shards, array.chunks, strict=True))
        index = _listed(options["index_codecs"])
        index_dtype = _stored(np.dtype("u8"), index)
        checksum = _taken(index, "crc32c") is not None
        _require_end(index)
        first = options.get("index_location") == "start"
        codecs, sharding = (
            _listed(options["codecs"]),
            Sharding(counts, index_dtype, first, checksum),
        )
    order = tuple((_taken(codecs, "transpose") or {"order": range(array.ndim)})["order"])
    if array.metadata.zarr_format == 3:
        dtype = _stored(dtype, codecs)
    compressor, options = codecs.pop(0) if codecs and codecs[0][0] in COMPRESSORS else ("", {})
    checksum = _taken(codecs, "crc32c", location=(None, "end")) is not None
    _require_end(codecs)
    shape = tuple(array.chunks)
    return Chain(shape, dtype, array.fill_value, order, compressor, options, checksum, sharding)


def _codecs(array: Any) -> list[_Codec]:
    """Those of format 2 are put as format 3 would list them."""
    metadata = array.metadata
    if metadata.zarr_format == 3:
        return _listed(metadata.to_dict()["codecs"])
    turned = [("transpose", {"order": range(array.ndim)[::-1]})] * (metadata.order == "F")
    used = [*(metadata.filters or ()), *filter(None, [metadata.compressor])]
    return [*turned, *((codec.codec_id, codec.get_config()) for codec in used)]


def _listed(codecs: Sequence[Mapping[str, Any]]) -> list[_Codec]:
    return [(codec["name"].removeprefix("numcodecs."), _options(codec)) for codec in codecs]


def _options(codec: Mapping[str, Any]) -> dict[str, Any]:
    """Some versions of Zarr keep an enum in place of a text."""
    return {key: getattr(x, "value", x) for key, x in codec.get("configuration", {}).items()}


def _taken(codecs: list[_Codec], name: str, **allowed: tuple) -> Mapping[str, Any] | None:
    """Removes the first codec if it is that one, and gives its options."""
    if not codecs or codecs[0][0] != name:
        return None
    if any(codecs[0][1].get(key) not in values for key, values in allowed.items()):
        return None
    return codecs.pop(0)[1]


def _stored(dtype: np.dtype, codecs: list[_Codec]) -> np.dtype:
    """Takes the `bytes` codec off the list, and gives the dtype in that codec's byte order."""
    if (options := _taken(codecs, "bytes")) is None:
        raise _UnknownCodec(codecs[0][0])
    return dtype.newbyteorder(">" if options.get("endian") == "big" else "<")


def _require_end(codecs: Sequence[_Codec]) -> None:
    if codecs:
        raise _UnknownCodec(codecs[0][0])
