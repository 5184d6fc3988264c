"""Decodes on the host. This is also what says which chunk is damaged, and how."""

from collections.abc import Sequence
from typing import Any

import numcodecs
import numpy as np

from gpulab.chunks.codecs import files, shards
from gpulab.chunks.codecs.chains import Chain
from gpulab.chunks.codecs.fetching import fetched
from gpulab.chunks.codecs.frames import BLOSC_HEADER
from gpulab.chunks.codecs.shards import Region
from gpulab.runtime import devices
from gpulab.runtime.backend import Device


def why_not_decoded(chain: Chain) -> str:
    return devices.why_cpu() or ""


why_not_encoded = why_not_decoded


def read(array: Any, chain: Chain | str, region: Region, device: Device) -> np.ndarray:
    """A new array. With a reason in place of a chain, Zarr decodes."""
    if isinstance(chain, str):
        return _through_zarr(array, region)
    chunks = shards.chunks_in(region, chain.shape)
    pieces = fetched(array, chain, chunks, files.plain_bytes)
    out = np.empty([part.stop - part.start for part in region], chain.native)
    for number, corner in enumerate(shards.corners(chunks, region, chain.shape)):
        part = out[tuple(map(slice, np.maximum(corner, 0), corner + chain.shape))]
        if pieces.sizes[number] < 0:
            part[...] = 0 if chain.fill is None else chain.fill
            continue
        try:
            values = _decoded(pieces.piece(number), chain)
        except (RuntimeError, ValueError, SystemError, MemoryError) as error:
            raise shards.damaged(array, chunks[number], error) from None
        first = np.maximum(-corner, 0)
        part[...] = values[tuple(map(slice, first, first + part.shape))]
    return out


def _decoded(data: np.ndarray, chain: Chain) -> np.ndarray:
    if not len(data):
        raise ValueError("it is empty")
    # Blosc believes its header, and would read past the end.
    if chain.compressor == "blosc" and len(data) < max(
        BLOSC_HEADER, int.from_bytes(data[12:BLOSC_HEADER].tobytes(), "little")
    ):
        raise ValueError("it is shorter than its header says")
    if chain.compressor:
        data = np.frombuffer(numcodecs.get_codec({"id": chain.compressor}).decode(data), "u1")
    if len(data) != chain.nbytes:
        raise ValueError(f"it holds {len(data):,} bytes, and should hold {chain.nbytes:,}")
    stored = data.view(chain.dtype).reshape([chain.shape[axis] for axis in chain.order])
    return stored.transpose(np.argsort(chain.order))


def _through_zarr(array: Any, region: Region) -> np.ndarray:
    try:
        values = np.asarray(array[(*region, ...)])
    except Exception as error:
        if not (isinstance(error, OSError) and error.errno):  # that is the store's failure
            for chunk in shards.chunks_in(region, array.chunks):
                _require_readable(array, chunk)
        raise
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


def _require_readable(array: Any, chunk: Sequence[int]) -> None:
    try:
        array[tuple(slice(i * n, (i + 1) * n) for i, n in zip(chunk, array.chunks, strict=True))]
    except Exception as error:
        raise shards.damaged(array, tuple(chunk), error) from error
