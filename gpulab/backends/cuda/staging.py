"""Takes host chunks through the GPU. Each in flight has a stream, so copies overlap compute."""

import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from gpulab import forking
from gpulab.backends.cuda import contexts, driver, streams
from gpulab.backends.cuda.narrowing import typed

_MAX_IN_FLIGHT = 8
_SHARE_OF_MEMORY = 0.5  # for the chunks in flight; the rest is for what the kernel's function makes
# Results stay in pinned memory, which saves a copy, while their users hold less than this.
_MAX_LENT_BYTES = 2**31


def _pinned(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """From CuPy's pool, to which it returns with its last view."""
    count = math.prod(shape)
    memory = driver.cupy().cuda.alloc_pinned_memory(max(count, 1) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def _bits(dtype: np.dtype) -> str:
    return f"u{dtype.itemsize}"


def as_torchs_too(stream: Any, device: int) -> AbstractContextManager[Any]:
    """Makes CuPy's stream PyTorch's current one, for a function that uses both on a chunk."""
    if not streams.uses_torch() or streams.current_stream("torch", device)() == stream.ptr:
        return nullcontext()
    cuda = sys.modules["torch"].cuda
    theirs = cuda.ExternalStream(stream.ptr, device) if stream.ptr else cuda.default_stream(device)
    return cuda.stream(theirs)


class Stage:
    def __init__(self, device: int) -> None:
        self.device = device
        cuda = driver.cupy().cuda
        with contexts.current(device):
            self._streams = [cuda.Stream(non_blocking=True) for _ in range(_MAX_IN_FLIGHT)]
            self._room = _SHARE_OF_MEMORY * cuda.runtime.memGetInfo()[0]
        self._changed = threading.Condition()
        self._lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @contextmanager
    def _turn(self, size: int) -> Iterator[Any]:
        """Waits for a stream and for room. A chunk that is alone may take all the memory."""
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    len(self._streams) == _MAX_IN_FLIGHT or (self._streams and size <= self._room)
                )
            )
            stream = self._streams.pop()  # the last one used, whose memory is still in the pool
            self._room -= size
        try:
            with contexts.current(self.device), stream, as_torchs_too(stream, self.device):
                yield stream
        finally:
            with self._changed:
                self._streams.append(stream)
                self._room += size
                self._changed.notify_all()

    def run(
        self,
        work: Callable[..., Any],
        chunks: Sequence[np.ndarray],
        shape: tuple[int, ...],
        dtype: np.dtype,
    ) -> np.ndarray:
        """The `out` that `work(*chunks, out)` fills on the GPU."""
        cupy = driver.cupy()
        size = sum(chunk.nbytes for chunk in chunks) + math.prod(shape) * dtype.itemsize
        with self._turn(size) as stream:
            staged, inputs = [], []
            try:
                for chunk in chunks:
                    staged.append(_pinned(chunk.shape, _bits(chunk.dtype)))
                    np.copyto(staged[-1], chunk.view(_bits(chunk.dtype)))
                    inputs.append(cupy.empty(chunk.shape, staged[-1].dtype))
                    inputs[-1].set(staged[-1], stream)
                out, result = cupy.zeros(shape, _bits(dtype)), _pinned(shape, _bits(dtype))
                work(
                    *(typed(x, chunk.dtype) for x, chunk in zip(inputs, chunks, strict=True)),
                    typed(out, dtype),
                )
                out.get(stream, out=result, blocking=False)
            finally:
                stream.synchronize()  # the copies may still be reading `staged`
            return self._handed_over(result).view(dtype)

    def _handed_over(self, result: np.ndarray) -> np.ndarray:
        owner = result.base  # every view of the result keeps this alive
        with self._changed:
            lends = (
                sum(held.nbytes for held in self._lent.values()) + result.nbytes <= _MAX_LENT_BYTES
            )
            if lends:
                self._lent[id(owner)] = owner
        return result if lends else result.copy()


_stages = cache(Stage)
_making = forking.Lock()


def filled(
    work: Callable[..., Any],
    chunks: Sequence[Any],
    shape: tuple[int, ...],
    dtype: np.dtype,
    device: int,
) -> Any:
    """If a chunk is on the GPU already, the result stays there."""
    if all(isinstance(chunk, np.ndarray) for chunk in chunks):
        with _making:
            stage = _stages(device)
        return stage.run(work, chunks, shape, dtype)
    cupy = driver.cupy()
    with contexts.current(device):
        with as_torchs_too(stream := cupy.cuda.get_current_stream(), device):
            out = cupy.zeros(shape, dtype)
            if out.size:
                inputs = map(cupy.asarray, chunks)
                work(*(x.copy() if min(x.strides, default=0) < 0 else x for x in inputs), out)
        stream.synchronize()
    return out
