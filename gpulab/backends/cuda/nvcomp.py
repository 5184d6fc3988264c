"""nvCOMP's batched C interface, on CuPy's current stream.

Here a "stream" is also one piece of compressed data. nvCOMP's Python binding makes an object for
each piece, and doesn't tell which of them failed.
"""

import ctypes
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from gpulab import forking
from gpulab.backends.cuda import driver, lanes, linking
from gpulab.backends.cuda.functions import Function, Node
from gpulab.backends.cuda.images import Image
from gpulab.errors import DeviceError
from gpulab.runtime.backend import Device

_MAJOR_VERSION = "6"  # the functions' parameters change with it
MAX_ENCODED_BYTES = 2**24  # of one stream
_DECODED_AT_ONCE, _ENCODED_AT_ONCE = 2**28, 2**30  # bytes
_WORK_PER_BYTE = 3
_GATHERING_S = 0.008  # tasks come in waves, and a launch takes ten times as long as this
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
    """Roughly how much working memory nvCOMP needs, beside its input and output."""
    return _WORK_PER_BYTE * min(plain_bytes, _DECODED_AT_ONCE)


@cache
def most_bytes(plain_bytes: int) -> int:
    """The largest size that Zstd may compress `plain_bytes` to."""
    most = ctypes.c_size_t()
    _call("ZstdCompressGetMaxOutputChunkSize", plain_bytes, _NvcompOptions(), ctypes.byref(most))
    return most.value


def _batches(
    name: str, sizes: np.ndarray, most: int, options: _NvcompOptions, stream: int
) -> Iterator[tuple[slice, int, Any]]:
    """Splits the pieces into batches of about `most` bytes at most, to bound the working memory.

    It yields each batch's slice, its number of pieces and its working memory.
    """
    longest, needed = int(sizes.max()), ctypes.c_size_t()
    step = max(most // longest, 1)
    for start in range(0, len(sizes), step):
        part = slice(start, start + step)
        count, total = len(sizes[part]), int(sizes[part].sum())
        _call(f"{name}GetTempSize", count, longest, options, ctypes.byref(needed), total, stream)
        yield part, count, driver.cupy().empty(needed.value, "u1")


@cache
def guards(arch: str) -> Image:
    return linking.build(linking.packaged(__package__, "nvcomp.cu"), arch=arch, file="nvcomp.cu")


def decompress(codec: str, streams: np.ndarray, gpu: Device) -> Callable[[], bool]:
    """Queues the decompression of some pieces with the codec "Zstd" or "LZ4".

    The rows of `streams` are the sources' addresses and sizes, then the targets'. Once the CUDA
    stream has finished, the returned function says whether each piece filled its target. A damaged
    Zstd piece may never finish: see `stopper`.
    """
    if not (total := streams.shape[1]):
        return lambda: True
    cupy, options, name = gpu.xp, _NvcompOptions(_CUDA_BACKEND), f"{codec}Decompress"
    stream, table = cupy.cuda.get_current_stream(), cupy.asarray(np.ascontiguousarray(streams))
    made, statuses = cupy.zeros(total, "i8"), cupy.zeros(total, "i4")
    if codec == "LZ4":
        guards(gpu.arch).run("vet_lz4", (total,), 1, table)
    for part, count, work in _batches(name, streams[3], _DECODED_AT_ONCE, options, stream.ptr):
        sources, sizes, targets, rooms = (table[row, part] for row in range(4))
        given = sources, sizes, rooms, made[part], count, work, work.size, targets
        _call(f"{name}Async", *given, options, statuses[part], stream.ptr)
    sizes, failures = _coming(made), _coming(statuses)
    return lambda: not failures.any() and bool((sizes == streams[3]).all())


@cache
def stopper(gpu: Device) -> Callable[[], None]:
    """A function that ends the GPU's context, which is the only way to stop a kernel that hangs.

    Get it before that kernel is launched, since loading its code would wait for the GPU.
    """
    with gpu.current():
        stream = gpu.xp.cuda.Stream(non_blocking=True, priority=-1)  # it has a queue of its own
        function = Function(guards(gpu.arch).function("stop", gpu.index), [])

    def stop() -> None:
        with gpu.current():
            Node(function, (1,), []).launch(stream.ptr)

    return stop


class _Compressor:
    """A launch takes as long for 64 MiB as for 256, so the requests of all threads go together."""

    def __init__(self, gpu: Device) -> None:
        self.stream = gpu.xp.cuda.Stream(non_blocking=True)
        self.waiting: deque[tuple[np.ndarray, Any, Future]] = deque()
        self.turn = forking.Lock()

    def compress(self, streams: np.ndarray) -> np.ndarray:
        sizes: Future = Future()
        self.waiting.append((streams, driver.cupy().cuda.get_current_stream().record(), sizes))
        with self.turn, self.stream:
            if not sizes.done():
                count = 0
                while count < (count := len(self.waiting)):  # each lane has one at most
                    time.sleep(_GATHERING_S)
                self._serve([self.waiting.popleft() for _ in range(count)])
        return sizes.result()

    def _serve(self, requests: list[tuple[np.ndarray, Any, Future]]) -> None:
        tables, events, answers = zip(*requests, strict=True)
        try:
            for event in events:
                self.stream.wait_event(event)
            sizes = self._compressed(np.concatenate(tables, axis=1))
        except BaseException as error:
            for answer in answers:
                answer.set_exception(error)
            raise
        ends = np.cumsum([table.shape[1] for table in tables])
        for answer, own in zip(answers, np.split(sizes, ends[:-1]), strict=True):
            answer.set_result(own)

    def _compressed(self, streams: np.ndarray) -> np.ndarray:
        cupy, options, plain, on = driver.cupy(), _NvcompOptions(), streams[1], self.stream.ptr
        table, longest = cupy.asarray(streams), int(plain.max())
        made, statuses = cupy.zeros(len(plain), "i8"), cupy.zeros(len(plain), "i4")
        try:
            for part, count, work in _batches("ZstdCompress", plain, _ENCODED_AT_ONCE, options, on):
                sources, sizes, targets = (table[row, part] for row in range(3))
                given = sources, sizes, longest, count, work, work.size, targets, made[part]
                _call("ZstdCompressAsync", *given, options, statuses[part], on)
            sizes, failures = _coming(made), _coming(statuses)
        finally:
            self.stream.synchronize()
        if failures.any():
            raise DeviceError(f"nvCOMP couldn't compress a chunk: status {failures.max()}.")
        return sizes.copy()


_compressors: dict[Device, _Compressor] = {}


def compress(sources: np.ndarray, size: int, targets: np.ndarray, gpu: Device) -> np.ndarray:
    """Compresses `size` bytes at each source with Zstd. Waits, and gives each target's size."""
    compressor = _compressors.get(gpu) or _compressors.setdefault(gpu, _Compressor(gpu))
    return compressor.compress(np.array([sources, np.full(len(sources), size), targets], np.int64))


def _coming(array: Any) -> np.ndarray:
    """A copy that holds the values once the stream has finished."""
    return array.get(out=lanes.pinned(array.shape, array.dtype), blocking=False)
