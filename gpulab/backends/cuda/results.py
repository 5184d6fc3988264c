"""Work with CuPy on any library's GPU arrays, and the allocator of its results.

A result is a tensor from PyTorch's allocator if the first array is a tensor, and else CuPy's.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from gpulab.backends.cuda import contexts, driver, lifetimes, streams
from gpulab.runtime.describing import describe, library_of
from gpulab.runtime.tensors import is_tensor


def working_on(
    arrays: Sequence[Any], device: int, library: str | None = None
) -> AbstractContextManager[int]:
    """`streams.Order.entered`, with that stream as CuPy's current one. It gives the handle.

    `library` is that of the results, if not the first array's. A graph that captures the block
    holds all that CuPy allocates in it.
    """
    lifetimes.release()  # the block may then reuse that memory
    if {library or "cupy", *map(library_of, arrays)} == {"cupy"} and contexts.is_current(device):
        stream = driver.cupy().cuda.get_current_stream(device).ptr
        if not streams.is_capturing(stream):  # the usual case, with nothing to order or to keep
            return nullcontext(stream)
    library = library or ("torch" if arrays and is_tensor(arrays[0]) else "cupy")
    return _ordered(streams.Order(arrays, device, library))


@contextmanager
def _ordered(order: streams.Order) -> Iterator[int]:
    with order.entered() as stream:
        if streams.is_capturing(stream):
            with cupy_stream(stream), _held_by_graph(stream):
                yield stream
        else:
            with cupy_stream(stream):
                yield stream


class _Borrowed:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def cupy_stream(handle: int) -> Any:
    """CuPy's object for a stream that someone else owns."""
    cuda = driver.cupy().cuda
    if (current := cuda.get_current_stream()).ptr == handle:
        return current
    return cuda.Stream.from_external(_Borrowed(handle)) if handle else cuda.Stream.null


def _held_by_graph(stream: int) -> Any:
    cuda = driver.cupy().cuda
    allocate = cuda.get_allocator()

    def allocate_and_keep(size: int) -> Any:
        lifetimes.keep(stream, memory := allocate(size))
        return memory

    return cuda.using_allocator(allocate_and_keep)


def as_cupy(name: str, array: Any) -> Any:
    """A view of a GPU array, to be used inside `working_on`. CuPy has no fp8."""
    if library_of(array) == "cupy":
        return array
    described = describe(name, array)
    return described.bits().view(described.dtype)


@cache
def _torchs(dtype: Any) -> Any:
    return getattr(sys.modules["torch"], np.dtype(dtype).name)


def empty(like: Any, shape: tuple[int, ...], dtype: Any, device: int) -> Any:
    """A new array of the library of `like`, to be made inside `working_on`."""
    cupy = driver.cupy()
    if not is_tensor(like):
        return cupy.ndarray(shape, dtype)
    torch, stream = sys.modules["torch"], cupy.cuda.get_current_stream().ptr
    tensor = torch.empty(shape, dtype=_torchs(dtype), device=device)
    # PyTorch looks after its tensors only in its own graphs.
    if streams.is_capturing(stream) and streams.current_stream("torch", device)() != stream:
        lifetimes.keep(stream, tensor)
    return tensor
