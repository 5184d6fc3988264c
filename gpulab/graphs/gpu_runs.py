"""Waiting for a stream, and sharing memory with a kernel while it works."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from gpulab.backends.cuda import contexts, devices, lifetimes
from gpulab.graphs.runs import Run

_SECONDS_OF_SPINNING = 0.002


@contextmanager
def setting_up(device: int) -> Iterator[None]:
    """What CuPy does in this block is done at its end, so that any stream may then use it.

    It is no part of a graph that is being captured, and doesn't spoil one.
    """
    with contexts.current(device), contexts.relaxed(), side_stream(device) as stream:
        lifetimes.release()
        yield
        stream.synchronize()


@cache
def side_stream(device: int) -> Any:
    """A stream that waits for no other: its copies go on beside a running kernel."""
    with contexts.current(device):
        return devices.cupy().cuda.Stream(non_blocking=True)


def pinned_words(count: int) -> np.ndarray:
    """Zeros in host memory that a kernel can use at the same address."""
    memory = devices.cupy().cuda.alloc_pinned_memory(8 * max(count, 1))
    words = np.frombuffer(memory, "i8", count)
    words[:] = 0
    return words


def uploaded(array: np.ndarray, stream: int) -> Any:
    """A CuPy copy of 64-bit numbers. A graph can capture this, though not CuPy's own copy."""
    staged, copy = pinned_words(array.size), devices.cupy().empty(array.shape, array.dtype)
    staged[:] = array.view("i8").ravel()
    send = devices.driver().cuMemcpyHtoDAsync
    devices.checked(send(copy.data.ptr, staged.ctypes.data, array.nbytes, stream))
    lifetimes.keep(stream, staged)
    return copy


class GpuRun(Run):
    """The work that is in `stream` now."""

    def __init__(self, device: int, stream: int) -> None:
        self.device, self.stream = device, stream

    def wait(self, seconds: float) -> bool:
        cuda, began = devices.driver(), time.perf_counter()
        busy = cuda.CUresult.CUDA_ERROR_NOT_READY
        with contexts.current(self.device):
            while (reply := cuda.cuStreamQuery(self.stream))[0] == busy:
                waited = time.perf_counter() - began
                if waited > seconds:
                    return False
                if waited > _SECONDS_OF_SPINNING:
                    time.sleep(min(waited / 50, 0.001))
            devices.checked(reply)
        return True

    def peek(self, array: Any) -> np.ndarray:
        """A contiguous CuPy array as it stands now."""
        cuda, side = devices.driver(), side_stream(self.device).ptr
        copy = np.empty(array.shape, array.dtype)
        with contexts.current(self.device):
            devices.checked(
                cuda.cuMemcpyDtoHAsync(copy.ctypes.data, array.data.ptr, copy.nbytes, side)
            )
            devices.checked(cuda.cuStreamSynchronize(side))
        return copy
