"""Copies of a call's arrays that keep their strides, alignment and aliasing."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gpulab.backends.cpu.buffers import is_sparse
from gpulab.errors import DeviceError, LaunchError
from gpulab.runtime.arrays import Argument, Array, overlapping_groups
from gpulab.runtime.backend import Device
from gpulab.runtime.call import Call
from gpulab.runtime.describing import describe, device_of
from gpulab.runtime.devices import host
from gpulab.runtime.tile_call import TileCall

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
        """The bytes, as their device's view."""
        return self.arrays[0].device.bytes_at(self.address, self.size, self)

    def allocate(self, device: Device) -> Any:
        """Room for the bytes on `device`, at an address that is aligned as theirs is."""
        try:
            room = device.room_for(self.arrays, self.size + 2 * _ALIGNMENT)
        except (MemoryError, OSError):
            raise DeviceError(
                f"There is no room for a copy of `{self.arrays[0].name}` ({self.size:,} B)."
            ) from None
        start = (self.address - describe("", room).address) % _ALIGNMENT
        return room[start : start + max(self.size, 1)][: self.size or None]

    def copy_to(self, memory: Any) -> None:
        """Copies the bytes into `memory`. On the host, wide gaps between elements are left out."""
        if isinstance(memory, np.ndarray) and is_sparse(self.arrays):
            for array in filter(attrgetter("size"), self.arrays):
                assign(self.view(memory, array, "i"), array.bits())
        else:
            assign(memory, self.memory())

    def view(self, memory: Any, array: Array, kind: str) -> Any:
        """One of the arrays, as integers of that kind, on a copy of the bytes."""
        start = memory[array.address - self.address :]
        return device_of(memory).view(start, array, f"{kind}{array.dtype.itemsize}")

    def views(self, memory: Any) -> dict[str, Any]:
        """The arrays, by name, on a copy of the bytes."""
        typed = device_of(memory).typed
        return {a.name: typed(self.view(memory, a, "u"), a.dtype) for a in self.arrays}


def without_data(call: C) -> C:
    """The call without its data: it holds only its arrays' layouts. `Call.on` gives it arrays."""
    return call.on({array.name: replace(array, owner=None) for array in call.arrays})


def memory_spans(call: Call, containing: Iterable[Array] | None = None) -> list[MemorySpan]:
    """The spans of memory of the call's arrays, or only those that hold one of `containing`."""
    wanted = set(call.arrays if containing is None else containing)
    return [
        MemorySpan(group)
        for group in overlapping_groups(call.arrays)
        if not wanted.isdisjoint(group)
    ]


def spanned_bytes(call: Call, containing: Iterable[Array] | None = None) -> int:
    return sum(span.size for span in memory_spans(call, containing))


class Writes(NamedTuple):
    """The arrays that a launch writes. Those in a span that it also reads are `updated`."""

    updated: set[Array]
    write_only: set[Array]


def writes_of(call: Call) -> Writes:
    read, written = call.effects()
    near_reads = {array for span in memory_spans(call, read) for array in span.arrays}
    return Writes(written & near_reads, written - near_reads)


def arrays_on(memory: dict[MemorySpan, Any]) -> dict[str, Any]:
    return {name: view for span, copy in memory.items() for name, view in span.views(copy).items()}


def assign(target: Any, source: Any) -> None:
    """Copies between the arrays of any two devices."""
    if source.size:
        target[...] = device_of(target).asarray(source)


def _must_copy(span: MemorySpan, to: Device, written: set[Array]) -> bool:
    return span.arrays[0].device is not to or not written.isdisjoint(span.arrays)


def host_arguments(call: TileCall, wanted: Iterable[Array]) -> list[Argument]:
    """The call's arguments, with the `wanted` arrays on the host for a run of the CPU backend.

    An array is copied if it is on another device, or if the kernel writes its memory.
    """
    call.device.refuse_capture(_MEASURING)
    written, memory = call.effects().written, {}
    with call.device.current():
        call.device.wait()
        for span in memory_spans(call, wanted):
            if _must_copy(span, host(), written):
                memory[span] = span.allocate(host())
                span.copy_to(memory[span])
    copies = {name: describe(name, view) for name, view in arrays_on(memory).items()}

    def moved(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(moved, argument))
        return copies.get(argument.name, argument) if isinstance(argument, Array) else argument

    return list(map(moved, call.binding.arguments))


def require_repeatable(call: Call) -> None:
    if hidden := call.hidden_effects():
        raise LaunchError(
            f"{call.kernel.__name__} isn't repeated on copies, since it {hidden}, and no "
            "copy can stand in for that. gl.bench(lambda: call()) times it as it is."
        )


class Copy(Generic[C]):
    """A call on copies of its arrays, so that launching `call` leaves the original's unchanged.

    The copies are on the original's device, or on the device `to`. An array that is already there
    and that the kernel only reads is shared, unless `everything` is true.
    """

    def __init__(self, original: C, *, everything: bool = False, to: Device | None = None) -> None:
        require_repeatable(original)
        original.device.refuse_capture(_MEASURING)
        self.device = to or original.device
        written = original.effects().written
        with original.device.current():
            original.device.wait()
            self._memory = {
                span: span.allocate(self.device)
                for span in memory_spans(original)
                if everything or _must_copy(span, self.device, written)
            }
            self._changing = [r for r in self._memory if not written.isdisjoint(r.arrays)]
            for span, memory in self._memory.items():
                span.copy_to(memory)
            self.arrays = arrays_on(self._memory)
            original.device.wait()
        self.call = original.on(self.arrays)

    def reset(self) -> None:
        """Puts back what a launch may have changed, in order with the work of the device's `xp`."""
        for span in self._changing:
            span.copy_to(self._memory[span])
