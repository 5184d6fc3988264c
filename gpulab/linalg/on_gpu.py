"""Batches of (count, n, n) CuPy arrays: the choice of a kernel, and a launch that costs little.

All of it runs inside `results.working_on`.
"""

import ctypes
import threading
from functools import cache
from typing import Any

import numpy as np

from gpulab.backends.cuda import devices, images, linking, streams

MAX_LANES = 32  # up to this n, a matrix takes part of one warp
_SMALL_THREADS = 128  # as in small.cu
_TILE, _TILE_THREADS = 64, 256  # as in large.cu
_own = threading.local()


def image(file: str, dtype: np.dtype, lanes: int, arch: str) -> images.Image:
    source = "".join(linking.packaged(__package__, name) for name in ("common.cu", file))
    options = [f"-DREAL={'float' if dtype == np.float32 else 'double'}", f"-DLANES={lanes}"]
    return linking.build(source, arch=arch, file=file, options=options)


@cache
def _function(file: str, name: str, dtype: np.dtype, lanes: int, device: int) -> Any:
    return image(file, dtype, lanes, devices.gpu(device).arch).function(name, device)


def _launch(kernel: tuple, grid: tuple[int, int], threads: int, *words: int) -> None:
    """Every parameter is 8 bytes wide, or a struct of such, so they go as one buffer."""
    cuda, packed = devices.driver(), (ctypes.c_int64 * len(words))(*words)
    size = ctypes.c_size_t(8 * len(words))
    extra = (ctypes.c_int64 * 5)(1, ctypes.addressof(packed), 2, ctypes.addressof(size), 0)
    stream = devices.cupy().cuda.get_current_stream().ptr
    sizes = *grid, 1, threads, 1, 1
    function = _function(*kernel)
    devices.checked(cuda.cuLaunchKernel(function, *sizes, 0, stream, 0, ctypes.addressof(extra)))


def _strided(array: Any) -> tuple[int, ...]:
    """common.cu's `Matrices`."""
    return array.data.ptr, *[stride // array.itemsize for stride in array.strides]


def _flag() -> np.ndarray:
    """This thread's word of pinned memory, which a kernel sets. Reading it needs no copy."""
    if not hasattr(_own, "flag"):
        _own.flag = np.frombuffer(devices.cupy().cuda.alloc_pinned_memory(4), "i4", 1)
    _own.flag[0] = 0
    return _own.flag


def _lanes(n: int) -> int:
    return max(1 << (n - 1).bit_length(), 2)


def factor(a: Any, l: Any, check: bool) -> bool:
    """Fills `l`. With `check`, it waits, and says whether any matrix failed."""
    cupy, (count, n, _), device = devices.cupy(), a.shape, a.data.device_id
    flag = _flag() if check else None
    words = *_strided(a), l.data.ptr, count, n, 0 if flag is None else flag.ctypes.data
    if n <= MAX_LANES:
        grid = -(-count * _lanes(n) // _SMALL_THREADS), 1
        _launch(("small.cu", "factor", a.dtype, _lanes(n), device), grid, _SMALL_THREADS, *words)
    elif n <= _TILE:
        _launch(("large.cu", "factor_one", a.dtype, 0, device), (count, 1), _TILE_THREADS, *words)
    else:
        side = -(-n // _TILE)
        progress, grid = cupy.zeros(1 + count * side, "i4"), (count * side * (side + 1) // 2, 1)
        kernel = "large.cu", "factor", a.dtype, 0, device
        _launch(kernel, grid, _TILE_THREADS, *words, progress.data.ptr)
    if flag is None:
        return False
    streams.finish(cupy.cuda.get_current_stream().ptr)
    return bool(flag[0])


def solve(l: Any, b: Any, x: Any) -> None:
    (count, n, k), device = b.shape, l.data.device_id
    words = *_strided(l), *_strided(b), x.data.ptr, count, n, k
    if n <= MAX_LANES:
        blocks = -(-count * _lanes(n) // _SMALL_THREADS)
        grid = blocks, min(k, -(-4096 // blocks))  # few matrices share out their many sides
        _launch(("small.cu", "solve", l.dtype, _lanes(n), device), grid, _SMALL_THREADS, *words)
    else:
        threads = min(-(-n // 64) * 32, 512)
        _launch(("large.cu", "solve", l.dtype, 0, device), (count * k, 1), threads, *words)
