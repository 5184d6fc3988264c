"""A kernel that is loaded on a GPU. Every launch is packed here, for a stream or for a graph."""

import ctypes
import itertools
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpulab.backends.cuda import driver
from gpulab.backends.cuda.driver import checked
from gpulab.errors import DeviceError
from gpulab.frontend.grids import PADDING, padded


def format_of(word: Any) -> str:
    """A parameter's `struct` format. All integers are 64 bits: the driver reads what it needs."""
    if isinstance(word, bytes):
        return f"{len(word)}s"
    return "f" if isinstance(word, float) else "Q" if word >= 2**63 else "q"


def word_of(value: Any) -> Any:
    """A CuPy array as its address, and a NumPy scalar as its bytes."""
    if isinstance(value, np.generic):
        return value.tobytes()
    return value if isinstance(value, int) else value.data.ptr


class OtherContext(DeviceError):
    """The stream, or for a default one the thread, has a context that isn't the function's."""


class Packed:
    """Parameters in memory that the driver can read. `address` is that of their addresses."""

    def __init__(self, layout: struct.Struct, offsets: Sequence[int]) -> None:
        memory = ctypes.create_string_buffer(layout.size + 8)
        start = ctypes.addressof(memory)
        self._table = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self.address = ctypes.addressof(self._table)
        self.fill = partial(layout.pack_into, memoryview(memory), 0)
        self.words: Any = None  # of the last launch, which a bound call needn't pack again


class Function:
    """A loaded kernel, with the size of its blocks and the `struct` format of each parameter.

    `owner` keeps the code loaded. All the blocks of a `cooperative` kernel are resident at once.
    """

    def __init__(
        self,
        handle: Any,
        formats: Sequence[str],
        block: Sequence[int] = (1,),
        shared_bytes: int = 0,
        *,
        cooperative: bool = False,
        owner: Any = None,
    ) -> None:
        self.handle, self.owner, cuda = handle, owner, driver.api()
        self._launch = _launch_together if cooperative else cuda.cuLaunchKernel
        self.shape = *padded(tuple(block)), shared_bytes
        sizes = (struct.calcsize(f"<{each}") for each in formats)
        offsets = [*itertools.accumulate(sizes, initial=0)]
        self.packed = partial(Packed, struct.Struct("".join(["<", *formats])), offsets)
        self._spare: list[Packed] = []  # one for each thread that has launched it at once

    def launch(self, work: Any, stream: int, early: bool = False) -> None:
        """Launches `work.grid` on `work.words`, which are packed once and so must never change.

        The function's context must be current, or be the stream's. An `early` launch may start
        while the one before it still runs, and must wait by itself.
        """
        try:
            packed = self._spare.pop()
        except IndexError:
            packed = self.packed()
        if (words := work.words) is not packed.words:
            packed.fill(*words)
            packed.words = words
        x, y, z = (grid := work.grid) + PADDING[len(grid)]
        width, height, depth, shared = self.shape
        launch = _launch_early if early else self._launch
        on = stream or None  # the bindings make an object of any number
        reply = launch(self.handle, x, y, z, width, height, depth, shared, on, packed.address, 0)
        self._spare.append(packed)
        if reply[0]:
            if reply[0].name in ("CUDA_ERROR_INVALID_HANDLE", "CUDA_ERROR_INVALID_CONTEXT"):
                raise OtherContext(f"The stream isn't one of the arrays' GPU ({reply[0].name}).")
            checked(reply)


def _launch_together(*given: Any) -> tuple:
    return driver.api().cuLaunchCooperativeKernel(*given[:-1])


def _launch_early(handle: Any, *given: Any) -> tuple:
    cuda = driver.api()
    config, early = cuda.CUlaunchConfig(), cuda.CUlaunchAttribute()
    early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    set_shape(config, given[:3], given[3:7])
    config.hStream, config.attrs, config.numAttrs = given[7] or 0, [early], 1
    return cuda.cuLaunchKernelEx(config, handle, *given[8:])


def set_shape(given: Any, grid: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """Writes the sizes into the driver's launch config or node. `shape` is a `Function`'s."""
    given.gridDimX, given.gridDimY, given.gridDimZ = padded(grid)
    given.blockDimX, given.blockDimY, given.blockDimZ, given.sharedMemBytes = shape


class Node(NamedTuple):
    """One launch of a function. `owner` holds memory that it uses."""

    function: Function
    grid: tuple[int, ...]
    words: Sequence[Any]
    owner: Any = None
    early: bool = False

    def launch(self, stream: int) -> None:
        self.function.launch(self, stream)


def attribute_of(handle: Any, name: str) -> int:
    cuda = driver.api()
    return checked(
        cuda.cuFuncGetAttribute(
            getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), handle
        )
    )


def resident_blocks(handle: Any, threads: int) -> int:
    """How many blocks of the function one SM can hold at once."""
    return checked(driver.api().cuOccupancyMaxActiveBlocksPerMultiprocessor(handle, threads, 0))


def stack_bytes(at_least: int = 0) -> int:
    """Each thread's stack size in the current context, raised to `at_least` if there is room."""
    cuda = driver.api()
    limit = cuda.CUlimit.CU_LIMIT_STACK_SIZE
    if checked(cuda.cuCtxGetLimit(limit)) < at_least:
        cuda.cuCtxSetLimit(limit, at_least)
    return checked(cuda.cuCtxGetLimit(limit))
