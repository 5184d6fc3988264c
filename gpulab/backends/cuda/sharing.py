"""Memory that the host shares with a kernel, and work that goes on beside other streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from gpulab.backends.cuda import contexts, driver, lifetimes, streams


@contextmanager
def setting_up(device: int) -> Iterator[None]:
    """What CuPy does in this block is done at its end, so that any stream may then use it.

    It is no part of a graph that is being captured, and doesn't spoil one.
    """
    with contexts.current(device), contexts.relaxed(), _free_stream(device) as stream:
        lifetimes.release()
        yield
        stream.synchronize()


def _free_stream(device: int) -> Any:
    """CuPy's current stream if nothing else is using it, or else the side stream.

    Zeroing an array on the side stream can leave an H100 or H200 in a state in which each node of
    any CUDA graph takes 0.2 µs longer, until the next switch of context.
    """
    current = driver.cupy().cuda.get_current_stream(device)
    # For the default stream, this fails while a stream that it waits for is being captured.
    unusable = driver.api().cuStreamIsCapturing(current.ptr)[0]
    taken = unusable or streams.captures(device) or streams.is_busy(current.ptr)
    return side_stream(device) if taken else current


@cache
def side_stream(device: int) -> Any:
    """A stream that waits for no other: its copies go on beside a running kernel."""
    with contexts.current(device):
        return driver.cupy().cuda.Stream(non_blocking=True)


def pinned_words(count: int) -> np.ndarray:
    """Zeros in host memory that a kernel can use at the same address."""
    memory = driver.cupy().cuda.alloc_pinned_memory(8 * max(count, 1))
    words = np.frombuffer(memory, "i8", count)
    words[:] = 0
    return words


def uploaded(array: np.ndarray, stream: int) -> Any:
    """A CuPy copy. A graph can capture this, though not CuPy's own copy."""
    staged, copy = (
        pinned_words(-(-array.nbytes // 8)),
        driver.cupy().empty(array.shape, array.dtype),
    )
    staged.view("u1")[: array.nbytes] = array.ravel().view("u1")
    send = driver.api().cuMemcpyHtoDAsync
    driver.checked(send(copy.data.ptr, staged.ctypes.data, array.nbytes, stream))
    lifetimes.keep(stream, staged)
    return copy


def peek(array: Any, device: int) -> np.ndarray:
    """A contiguous CuPy array as it stands now."""
    copy, side = np.empty(array.shape, array.dtype), side_stream(device).ptr
    with contexts.current(device):
        fetch = driver.api().cuMemcpyDtoHAsync
        driver.checked(fetch(copy.ctypes.data, array.data.ptr, copy.nbytes, side))
        streams.finish(side)
    return copy
