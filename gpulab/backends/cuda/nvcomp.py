"""nvCOMP's batched C interface, on CuPy's current stream.

Its Python binding makes an object for each stream, and doesn't tell which of them failed.
"""

import ctypes
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from gpulab.backends.cuda import driver, lanes
from gpulab.errors import DeviceError

_MAJOR_VERSION = "6"  # the functions' parameters change with it
_BATCH_BYTES = 2**28  # more than this is done in turns, which bounds nvCOMP's working memory
_WORK_PER_BYTE = 4
_CUDA_BACKEND = 2  # a decompression engine, where the GPU has one, reports no damage


class _NvcompOptions(ctypes.Structure):
    """Every codec's options have this size, and zeros are the defaults."""

    _fields_ = [("backend", ctypes.c_int), ("rest", ctypes.c_char * 60)]


@cache
def why_unusable() -> str | None:
    cure = 'In gpulab\'s folder, run: pip install ".[gpu-chunks]"'
    try:
        version = import_module("nvidia.libnvcomp").__version__
    except ImportError:
        return f"nvCOMP is missing. {cure}"
    if version.partition(".")[0] != _MAJOR_VERSION:
        return f"nvCOMP is {version}, not {_MAJOR_VERSION}. {cure}"
    return None if _library() else f"nvCOMP's library doesn't load. {cure}"


@cache
def _library() -> Any:
    return import_module("nvidia.libnvcomp").load_library()


def _call(name: str, *arguments: Any) -> None:
    """Integers go as 64 bits, and CuPy arrays as their addresses."""
    words = [getattr(getattr(x, "data", None), "ptr", x) for x in arguments]
    words = [ctypes.c_uint64(x) if isinstance(x, int) else x for x in words]
    if status := getattr(_library(), f"nvcompBatched{name}")(*words):
        raise driver.lost_context() or DeviceError(f"nvCOMP's {name} failed with status {status}.")


def work_bytes(plain_bytes: int) -> int:
    """Roughly, what it needs beside its input and output."""
    return _WORK_PER_BYTE * min(plain_bytes, _BATCH_BYTES)


@cache
def most_bytes(plain_bytes: int) -> int:
    """That Zstd may make of so many."""
    most = ctypes.c_size_t()
    _call("ZstdCompressGetMaxOutputChunkSize", plain_bytes, _NvcompOptions(), ctypes.byref(most))
    return most.value


def _batches(
    name: str, sizes: np.ndarray, options: _NvcompOptions, stream: int
) -> Iterator[tuple[slice, int, Any]]:
    """Each one's streams, their number, and its working memory."""
    longest, needed = int(sizes.max()), ctypes.c_size_t()
    step = max(_BATCH_BYTES // longest, 1)
    for start in range(0, len(sizes), step):
        part = slice(start, start + step)
        count, total = len(sizes[part]), int(sizes[part].sum())
        _call(f"{name}GetTempSize", count, longest, options, ctypes.byref(needed), total, stream)
        yield part, count, driver.cupy().empty(needed.value, "u1")


def decompress(codec: str, streams: np.ndarray) -> Callable[[], bool]:
    """Queues "Zstd" or "LZ4". The rows of `streams` are sources, their sizes, targets and theirs.

    Once the stream has finished, the function that comes back says whether each filled its target.
    """
    if not (total := streams.shape[1]):
        return lambda: True
    cupy, options = driver.cupy(), _NvcompOptions(_CUDA_BACKEND)
    stream, table = cupy.cuda.get_current_stream(), cupy.asarray(np.ascontiguousarray(streams))
    made, statuses = cupy.zeros(total, "i8"), cupy.zeros(total, "i4")
    for part, count, work in _batches(f"{codec}Decompress", streams[3], options, stream.ptr):
        sources, sizes, targets, rooms = (table[row, part] for row in range(4))
        given = sources, sizes, rooms, made[part], count, work, work.size, targets
        _call(f"{codec}DecompressAsync", *given, options, statuses[part], stream.ptr)
    sizes, failures = _coming(made), _coming(statuses)
    return lambda: not failures.any() and bool((sizes == streams[3]).all())


def compress(sources: np.ndarray, size: int, targets: np.ndarray) -> np.ndarray:
    """Zstd, of `size` bytes at each source. Waits, and gives the size at each target."""
    cupy, options, plain = driver.cupy(), _NvcompOptions(), np.full(len(sources), size)
    stream, table = cupy.cuda.get_current_stream(), cupy.asarray([sources, plain, targets])
    made, statuses = cupy.zeros(len(plain), "i8"), cupy.zeros(len(plain), "i4")
    for part, count, work in _batches("ZstdCompress", plain, options, stream.ptr):
        given = table[0, part], table[1, part], size, count, work, work.size, table[2, part]
        _call("ZstdCompressAsync", *given, made[part], options, statuses[part], stream.ptr)
    sizes, failures = _coming(made), _coming(statuses)
    stream.synchronize()
    if failures.any():
        raise DeviceError(f"nvCOMP couldn't compress a chunk: status {failures.max()}.")
    return sizes.copy()


def _coming(array: Any) -> np.ndarray:
    """A copy that holds the values once the stream has finished."""
    return array.get(out=lanes.pinned(array.shape, array.dtype), blocking=False)
