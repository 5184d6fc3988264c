"""A kernel that is loaded on a GPU. Every launch is packed here, for a stream or for a graph."""

import ctypes
import itertools
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpulab.backends.cuda import driver
from gpulab.backends.cuda.driver import checked

# `CUlaunchConfig`: the grid, the block, shared bytes, the stream, attributes and their count.
_CONFIG = "<7I4xQQI4x"
_PADDING = {1: (1, 1), 2: (1,), 3: ()}


def format_of(word: Any) -> str:
    """For `struct`. Any integer may go as 64 bits: the driver takes as many as the kernel wants."""
    if isinstance(word, bytes):
        return f"{len(word)}s"
    return "f" if isinstance(word, float) else "Q" if word >= 2**63 else "q"


def word_of(value: Any) -> Any:
    """A CuPy array as its address, and a NumPy scalar as its bytes."""
    if isinstance(value, np.generic):
        return value.tobytes()
    return value if isinstance(value, int) else value.data.ptr


class Packed:
    """A launch's configuration and parameters, in memory that the driver can read."""

    def __init__(self, offsets: Sequence[int]) -> None:
        self.memory = ctypes.create_string_buffer(offsets[-1] + 8)
        start = ctypes.addressof(self.memory)
        self._table = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self.parameters = ctypes.addressof(self._table)
        self.config = driver.api().CUlaunchConfig(start)


class Function:
    """`formats` has `struct`'s format for each parameter. `owner` keeps the code loaded.

    All the blocks of a `cooperative` one are resident at once.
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
        self.handle, self.owner, self._launch = handle, owner, driver.api().cuLaunchKernelEx
        self.shape = *block, *_PADDING[len(block)], shared_bytes
        self._attributes = (_attribute("COOPERATIVE").getPtr(), 1) if cooperative else (0, 0)
        sizes = (struct.calcsize(f"<{each}") for each in formats)
        self._offsets = [*itertools.accumulate(sizes, initial=struct.calcsize(_CONFIG))]
        self._pack = struct.Struct(_CONFIG + "".join(formats)).pack_into
        self._spare: list[Packed] = []  # one for each thread that has launched it at once

    def launch(
        self, stream: int, grid: Sequence[int], words: Sequence[Any], early: bool = False
    ) -> None:
        """Its context must be current, or be the stream's.

        An `early` launch may start while the one before it still runs, and must wait by itself.
        """
        try:
            packed = self._spare.pop()
        except IndexError:
            packed = Packed(self._offsets)
        attributes = (_attribute(_EARLY).getPtr(), 1) if early else self._attributes
        self._pack(
            packed.memory, 0, *grid, *_PADDING[len(grid)], *self.shape, stream, *attributes, *words
        )
        reply = self._launch(packed.config, self.handle, packed.parameters, 0)
        self._spare.append(packed)
        if reply[0]:
            checked(reply)

    def packed(self, grid: Sequence[int], words: Sequence[Any]) -> Packed:
        packed = Packed(self._offsets)
        self._pack(packed.memory, 0, *grid, *_PADDING[len(grid)], *self.shape, 0, 0, 0, *words)
        return packed


class Node(NamedTuple):
    """One launch of a function. `owner` holds memory that it uses."""

    function: Function
    grid: Sequence[int]
    words: Sequence[Any]
    owner: Any = None
    early: bool = False


_EARLY = "PROGRAMMATIC_STREAM_SERIALIZATION"


@cache
def _attribute(name: str) -> Any:
    """That flag of a launch, set."""
    cuda = driver.api()
    attribute = cuda.CUlaunchAttribute()
    attribute.id = getattr(cuda.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    setattr(
        attribute.value,
        "programmaticStreamSerializationAllowed" if name == _EARLY else "cooperative",
        1,
    )
    return attribute


def attribute_of(handle: Any, name: str) -> int:
    cuda = driver.api()
    return checked(
        cuda.cuFuncGetAttribute(
            getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), handle
        )
    )


def resident_blocks(handle: Any, threads: int) -> int:
    """On one SM."""
    return checked(driver.api().cuOccupancyMaxActiveBlocksPerMultiprocessor(handle, threads, 0))


def stack_bytes(at_least: int = 0) -> int:
    """The stack of each thread in the current context, raised to that if the GPU has room."""
    cuda = driver.api()
    limit = cuda.CUlimit.CU_LIMIT_STACK_SIZE
    if checked(cuda.cuCtxGetLimit(limit)) < at_least:
        cuda.cuCtxSetLimit(limit, at_least)
    return checked(cuda.cuCtxGetLimit(limit))
