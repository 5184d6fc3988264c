"""Copies of a call's arrays that keep their strides, alignment and aliasing."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, TypeVar

import numpy as np

from gpulab.backends.cpu.buffers import (
    Argument,
    Buffer,
    host_bytes,
    is_sparse,
    overlapping_groups,
    zeros_for,
)
from gpulab.backends.cuda import contexts, devices, streams
from gpulab.errors import DeviceError, LaunchError
from gpulab.runtime.arrays import Array, describe, device_bytes
from gpulab.runtime.call import Call
from gpulab.runtime.tile_call import TileCall
from gpulab.runtime.transfer import typed

_ALIGNMENT = 256
_MEASURING = "Checking or timing a launch"
C = TypeVar("C", bound=Call)


@dataclass(eq=False)
class MemorySpan:
    """The memory that a group of overlapping arrays spans."""

    arrays: list[Array]

    @property
    def address(self) -> int:
        return self.arrays[0].address

    @property
    def size(self) -> int:
        return max(array.end for array in self.arrays) - self.address

    def memory(self) -> Any:
        """The bytes, as a NumPy or CuPy view."""
        device = self.arrays[0].device
        if device is None:
            return host_bytes(self.address, self.size, self)
        return device_bytes(self.address, self.size, device, self)

    def allocate(self, device: int | None) -> Any:
        """Room for the bytes, aligned as they are."""
        count = self.size + 2 * _ALIGNMENT
        try:
            room: Any = (
                zeros_for(self.arrays, count, "u1")
                if device is None
                else devices.cupy().empty(count, "u1")
            )
        except (MemoryError, OSError):
            raise DeviceError(
                f"There is no room for a copy of `{self.arrays[0].name}` ({self.size:,} B)."
            ) from None
        start = (
            self.address - (room.ctypes.data if device is None else room.data.ptr)
        ) % _ALIGNMENT
        return room[start : start + max(self.size, 1)][: self.size or None]

    def copy_to(self, memory: Any) -> None:
        """On the host, wide gaps between the elements are left out."""
        if isinstance(memory, np.ndarray) and is_sparse(self.arrays):
            for array in filter(attrgetter("size"), self.arrays):
                start = memory[array.address - self.address :]
                assign(array.view_of(start, f"i{array.dtype.itemsize}"), array.bits())
        else:
            assign(memory, self.memory())

    def views(self, memory: Any) -> dict[str, Any]:
        """The arrays, by name, on a copy of the bytes."""
        return {
            a.name: typed(
                a.view_of(memory[a.address - self.address :], f"u{a.dtype.itemsize}"), a.dtype
            )
            for a in self.arrays
        }


def regions(call: Call, containing: Iterable[Buffer] | None = None) -> list[MemorySpan]:
    wanted = set(call.arrays if containing is None else containing)
    return [
        MemorySpan(group)
        for group in overlapping_groups(call.arrays)
        if not wanted.isdisjoint(group)
    ]


def arrays_on(memory: dict[MemorySpan, Any]) -> dict[str, Any]:
    return {
        name: view for region, copy in memory.items() for name, view in region.views(copy).items()
    }


def assign(target: Any, source: Any) -> None:
    """Copies between NumPy and CuPy arrays, in any direction."""
    if not source.size:
        return
    if isinstance(target, np.ndarray) and not isinstance(source, np.ndarray):
        source = source.get()
    elif isinstance(source, np.ndarray) and not isinstance(target, np.ndarray):
        source = devices.cupy().asarray(source)
    target[...] = source


def spare_bytes(device: int) -> int:
    """What CuPy could still allocate on that GPU."""
    cupy = devices.cupy()
    with contexts.current(device):
        pool = cupy.get_default_memory_pool()
        free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free


def host_arguments(call: TileCall, wanted: Iterable[Buffer]) -> list[Argument]:
    """The call's arguments, in which those arrays may be read on the host, and changed freely."""
    streams.refuse_capture(_MEASURING, call.device)
    written, memory = call.effects()[1], {}
    with contexts.current(call.device):
        devices.synchronize(call.device)
        for region in regions(call, wanted):
            if call.device is not None or not written.isdisjoint(region.arrays):
                memory[region] = region.allocate(None)
                region.copy_to(memory[region])
    copies = {name: describe(name, view) for name, view in arrays_on(memory).items()}

    def moved(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(moved, argument))
        return copies.get(argument.name, argument) if isinstance(argument, Array) else argument

    return list(map(moved, call.binding.arguments))


class Copy(Generic[C]):
    """`call` is the original on copies: of all its arrays, or only of those that it can change."""

    def __init__(self, original: C, *, everything: bool = False, to_host: bool = False) -> None:
        if hidden := original.hidden_effects():
            raise LaunchError(
                f"{original.kernel.__name__} isn't repeated on copies, since it {hidden}, and no "
                "copy can stand in for that. gl.bench(lambda: call()) times it as it is."
            )
        streams.refuse_capture(_MEASURING, original.device)
        self.device = None if to_host else original.device
        written = original.effects()[1]
        moves = everything or self.device != original.device
        with contexts.current(original.device):
            devices.synchronize(original.device)
            self._memory = {
                region: region.allocate(self.device)
                for region in regions(original, None if moves else written)
            }
            self._changing = [r for r in self._memory if not written.isdisjoint(r.arrays)]
            for region, memory in self._memory.items():
                region.copy_to(memory)
            self.arrays = arrays_on(self._memory)
            devices.synchronize(original.device)
        self.call = original.on(self.arrays)

    def reset(self) -> None:
        """Puts back what a launch may have changed. On a GPU this goes on CuPy's current stream."""
        for region in self._changing:
            region.copy_to(self._memory[region])
