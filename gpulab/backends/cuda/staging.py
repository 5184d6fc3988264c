"""Takes chunks through a function on the GPU."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpulab import forking
from gpulab.backends.cuda import contexts, driver
from gpulab.backends.cuda.lanes import as_torchs_too, from_pinned, lane, pinned
from gpulab.backends.cuda.narrowing import typed

# Results stay in pinned memory, which saves a copy, while their users hold less than this.
_MAX_LENT_BYTES = 2**31
_lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_lending = forking.Lock()


def _bits(dtype: np.dtype) -> str:
    return f"u{dtype.itemsize}"


def _staged(
    work: Callable[..., Any],
    chunks: Sequence[np.ndarray],
    shape: tuple[int, ...],
    dtype: np.dtype,
    device: int,
) -> np.ndarray:
    """The `out` that `work(*chunks, out)` fills on the GPU."""
    cupy = driver.cupy()
    with contexts.current(device):
        # The host's copies are the slow part, so every thread makes its own before it waits its turn.
        staged = [pinned(chunk.shape, _bits(chunk.dtype)) for chunk in chunks]
        for copy, chunk in zip(staged, chunks, strict=True):
            np.copyto(copy, chunk.view(copy.dtype))
    size = sum(chunk.nbytes for chunk in chunks) + math.prod(shape) * dtype.itemsize
    with lane(device, size) as stream:
        inputs = list(map(from_pinned, staged))
        out, result = cupy.zeros(shape, _bits(dtype)), pinned(shape, _bits(dtype))
        work(
            *(typed(x, chunk.dtype) for x, chunk in zip(inputs, chunks, strict=True)),
            typed(out, dtype),
        )
        out.get(stream, out=result, blocking=False)
        del inputs, out  # the lane's next chunk takes their memory
    return _handed_over(result).view(dtype)


def _handed_over(result: np.ndarray) -> np.ndarray:
    """The pinned result itself, or a plain copy if users already hold too much pinned memory."""
    owner = result.base  # every view of the result keeps this alive
    with _lending:
        lends = sum(held.nbytes for held in _lent.values()) + result.nbytes <= _MAX_LENT_BYTES
        if lends:
            _lent[id(owner)] = owner
    return result if lends else result.copy()


def filled(
    work: Callable[..., Any],
    chunks: Sequence[Any],
    shape: tuple[int, ...],
    dtype: np.dtype,
    device: int,
) -> Any:
    """The `out` that `work(*chunks, out)` fills. It stays on the GPU if any chunk is there."""
    if all(isinstance(chunk, np.ndarray) for chunk in chunks):
        return _staged(work, chunks, shape, dtype, device)
    cupy = driver.cupy()
    with contexts.current(device):
        with as_torchs_too(stream := cupy.cuda.get_current_stream(), device):
            out = cupy.zeros(shape, dtype)
            if out.size:
                inputs = map(cupy.asarray, chunks)
                work(*(x.copy() if min(x.strides, default=0) < 0 else x for x in inputs), out)
        stream.synchronize()
    return out
