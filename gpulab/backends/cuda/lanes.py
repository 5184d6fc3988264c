"""Streams and pinned memory for chunks.

Each chunk in flight has a lane, which is a stream of its own, so that copies overlap compute.
"""

import math
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from gpulab import forking
from gpulab.backends.cuda import contexts, driver, streams

_MAX_IN_FLIGHT = 8
_SHARE_OF_MEMORY = 0.5  # for the chunks in flight; the rest is for what the kernel's function makes


def pinned(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An array in pinned memory from CuPy's pool, which gets it back once its last view is gone."""
    count = math.prod(shape)
    memory = driver.cupy().cuda.alloc_pinned_memory(max(count, 1) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def pinned_bytes(count: int) -> np.ndarray:
    return pinned((count,), "u1")


def from_pinned(array: np.ndarray) -> Any:
    """A copy of a pinned array, on the current stream. Keep the array until that has finished."""
    cupy = driver.cupy()
    (copy := cupy.empty(array.shape, array.dtype)).set(array, cupy.cuda.get_current_stream())
    return copy


def as_torchs_too(stream: Any, device: int) -> AbstractContextManager[Any]:
    """Makes CuPy's stream PyTorch's current one, for a function that uses both on a chunk."""
    if not streams.uses_torch() or streams.current_stream("torch", device)() == stream.ptr:
        return nullcontext()
    cuda = sys.modules["torch"].cuda
    theirs = cuda.ExternalStream(stream.ptr, device) if stream.ptr else cuda.default_stream(device)
    return cuda.stream(theirs)


class _Lanes:
    def __init__(self, device: int) -> None:
        cuda = driver.cupy().cuda
        with contexts.current(device):
            self.free = [cuda.Stream(non_blocking=True) for _ in range(_MAX_IN_FLIGHT)]
            self.room = _SHARE_OF_MEMORY * cuda.runtime.memGetInfo()[0]
        self.changed = threading.Condition()


_lanes_of = cache(_Lanes)
_making = forking.Lock()


@contextmanager
def lane(device: int, size: int) -> Iterator[Any]:
    """A stream that is current in the block, and has finished after it.

    It waits for a free stream and for `size` bytes of room, but a lone chunk may take all memory.
    CuPy's pool keeps memory for each stream, so drop the block's arrays inside it.
    """
    with _making:
        lanes = _lanes_of(device)
    with lanes.changed:
        lanes.changed.wait_for(
            lambda: len(lanes.free) == _MAX_IN_FLIGHT or (lanes.free and size <= lanes.room)
        )
        stream = lanes.free.pop()  # the last one used, whose memory is still in the pool
        lanes.room -= size
    try:
        with contexts.current(device), stream, as_torchs_too(stream, device):
            try:
                yield stream
            finally:
                stream.synchronize()  # after an error too: copies may still use pinned memory
    finally:
        with lanes.changed:
            lanes.free.append(stream)
            lanes.room += size
            lanes.changed.notify_all()
