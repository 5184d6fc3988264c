"""Decodes and encodes on a GPU. Each task has a stream, so reads, copies and kernels overlap."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpulab.backends.cuda import lanes, nvcomp
from gpulab.chunks.codecs import frames, moves, on_cpu, shards
from gpulab.chunks.codecs.chains import Chain
from gpulab.chunks.codecs.fetching import fetched
from gpulab.chunks.codecs.shards import Index, Region
from gpulab.errors import DeviceError, LaunchError
from gpulab.runtime.backend import Device, fatal_error

# One stream is decoded by few threads, so the host is quicker at long ones. Blosc's are always short.
MAX_STREAM_BYTES = {"zstd": 2**22, "lz4": 2**20}
MAX_CHUNK_BYTES = 2**30  # the kernels count a chunk's bytes in 32 bits
MAX_ZSTD_LEVEL = 3  # Zstd's default. nvCOMP has one level, a quick one.
_NVCOMP_NAMES = {frames.ZSTD: "Zstd", frames.LZ4: "LZ4"}
PATIENCE_S = 3.0
_LOST = (
    "nvCOMP hung or crashed on it, and this process has lost its GPU arrays. Restart Python. "
    'With decoder="host", a damaged chunk is only an error.'
)
_SLOT = 16  # the alignment of each chunk that is encoded


def why_not_decoded(chain: Chain) -> str | None:
    inner = chain.options.get("cname", "lz4")
    if inner not in ("lz4", "lz4hc", "zstd"):
        return f"the GPU has no codec for Blosc's {inner}"
    if chain.options.get("checksum"):
        return "nvCOMP doesn't verify Zstd's checksums"
    limit = MAX_STREAM_BYTES.get(chain.compressor, MAX_CHUNK_BYTES)
    return _too_large(chain, limit) or (nvcomp.why_unusable() if chain.compressor else None)


def why_not_encoded(chain: Chain) -> str | None:
    if chain.compressor != "zstd":
        return "the GPU encodes only Zstd"
    if chain.options.get("checksum") or chain.options.get("level", 0) > MAX_ZSTD_LEVEL:
        return f"nvCOMP has neither Zstd's checksums nor its levels above {MAX_ZSTD_LEVEL}"
    return _too_large(chain, nvcomp.MAX_ENCODED_BYTES) or nvcomp.why_unusable()


def _too_large(chain: Chain, limit: int) -> str | None:
    if chain.nbytes <= limit:
        return None
    return (
        f"its chunks have {chain.nbytes / 2**20:,.1f} MiB, and the GPU takes up to {limit >> 20:,}"
    )


def read(array: Any, chain: Chain | str, region: Region, gpu: Device) -> Any:
    """A new CuPy array, in order with the current stream. NumPy's if the host had to decode."""
    gpu.refuse_capture("A chunk of gl.from_zarr")
    if isinstance(chain, Chain) and not why_not_decoded(chain):
        try:
            return _decoded(array, chain, region, gpu)
        except frames.Irregular:
            pass
        except Exception:
            if fatal_error() and (damage := _damage(array, chain, region, gpu)):
                raise DeviceError(f"{damage} {_LOST}") from None
            raise
    return on_cpu.read(array, chain, region, gpu)


def _damage(array: Any, chain: Chain, region: Region, gpu: Device) -> str | None:
    """Decodes the region on the host. Gives the message that names a damaged chunk, if any."""
    try:
        on_cpu.read(array, chain, region, gpu)
    except LaunchError as error:
        return error.message
    return None


@contextmanager
def _watched(array: Any, chain: Chain, region: Region, gpu: Device) -> Iterator[None]:
    """Ends the CUDA context if nvCOMP hangs in the block, as it may on a damaged stream.

    After `PATIENCE_S`, the host decodes the region too. The context is ended only if that finds
    damage, and the block is still running `PATIENCE_S` later.
    """
    stop, ended = nvcomp.stopper(gpu), threading.Event()

    def watch() -> None:
        if ended.wait(PATIENCE_S) or not (damage := _damage(array, chain, region, gpu)):
            return
        if not ended.wait(PATIENCE_S):
            # Any task may be the first to fail now, and its error wouldn't tell the cause.
            logging.getLogger("gpulab").error("%s %s", damage, _LOST)
            stop()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _decoded(array: Any, chain: Chain, region: Region, gpu: Device) -> Any:
    xp, chunks = gpu.xp, shards.chunks_in(region, chain.shape)
    pieces = fetched(array, chain, chunks, lanes.pinned_bytes)
    found, shuffles = frames.frames_in(pieces, chain)
    stored, rows = pieces.sizes >= 0, np.zeros((len(chunks), 3), np.int64)
    rows[stored] = shuffles
    # CuPy reuses freed memory in the order of the stream that it was made on, which must be its users'.
    out = xp.empty([part.stop - part.start for part in region], chain.native)
    unused = xp.cuda.get_current_stream().record()
    size = len(shuffles) * chain.nbytes
    moves.load(chain.dtype.itemsize, gpu)
    with (
        lanes.lane(gpu.index, len(pieces.data) + size + nvcomp.work_bytes(size)) as stream,
        _watched(array, chain, region, gpu),
    ):
        data, decoded = lanes.from_pinned(pieces.data), xp.empty(size, "u1")
        bases = np.array([[data.data.ptr], [0], [decoded.data.ptr], [0]])
        sources, sizes, targets, _ = found.of_kind(frames.RAW) + bases
        moves.copy(sources, sizes, targets, gpu)
        verdicts = [
            nvcomp.decompress(name, found.of_kind(kind) + bases, gpu)
            for kind, name in _NVCOMP_NAMES.items()
        ]
        addresses = stored * (decoded.data.ptr + (np.cumsum(stored) - 1) * chain.nbytes)
        corners = shards.corners(chunks, region, chain.shape)
        stream.wait_event(unused)
        moves.run("place", chain, moves.chunk_rows(chain, corners, addresses, rows), out, gpu)
        stream.synchronize()
        del data, decoded
    if not all(verdict() for verdict in verdicts):
        raise frames.Irregular
    return out


def encoded(
    values: Any, corner: Sequence[int], chain: Chain, keeps_empty: bool, gpu: Device
) -> dict[Index, np.ndarray | None]:
    """The files of whole chunks or shards, in pinned memory. None stands for only fill values."""
    xp = gpu.xp
    region = [slice(i, i + n) for i, n in zip(corner, values.shape, strict=True)]
    chunks = shards.chunks_in(region, chain.shape)
    count, ready = len(chunks), xp.cuda.get_current_stream().record()
    slot, room = (-(-n // _SLOT) * _SLOT for n in (chain.nbytes, nvcomp.most_bytes(chain.nbytes)))
    size = count * (slot + 2 * room) + nvcomp.work_bytes(count * slot)
    with lanes.lane(gpu.index, size) as stream:
        plain, packed = xp.empty(count * slot, "u1"), xp.empty(count * room, "u1")
        sources = plain.data.ptr + np.arange(count) * slot
        targets = packed.data.ptr + np.arange(count) * room
        rows = moves.chunk_rows(chain, shards.corners(chunks, region, chain.shape), sources)
        used = xp.zeros(count, "i4")
        stream.wait_event(ready)
        moves.run("cut", chain, rows, values, gpu, used)
        sizes = nvcomp.compress(sources, chain.nbytes, targets, gpu)
        kept = used.get().astype(bool) | keeps_empty
        layout = shards.FileLayout(chunks, np.where(kept, sizes, -1), chain)
        files, data = xp.empty(layout.total, "u1"), lanes.pinned_bytes(layout.total)
        moves.copy(targets[kept], sizes[kept], files.data.ptr + layout.starts[kept], gpu)
        files.get(stream, out=data, blocking=False)
        del plain, packed, used, files
    return layout.finished(data)
