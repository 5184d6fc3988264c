"""Notes the launches of a cell, with a snapshot of each kernel's inputs."""

import os
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from gpulab.errors import DeviceError, Error
from gpulab.measure.copies import Copy, spanned_bytes, without_data
from gpulab.measure.elsewhere import moved_to
from gpulab.measure.safe import launch_safely
from gpulab.runtime.backend import Device
from gpulab.runtime.call import Call

MAX_PANELS = 16
_HOST_CAP_MB, _GPU_CAP_MB = 256, 4096


def snapshot_cap(device: Device) -> int:
    """The bytes that all snapshots on a device may take together."""
    if given := os.environ.get("GPULAB_SNAPSHOT_MB"):
        if not given.isdecimal():
            raise DeviceError(f"GPULAB_SNAPSHOT_MB is {given!r}. Set it to a whole number.")
        return int(given) << 20
    total = device.memory_bytes()
    return min(_GPU_CAP_MB << 20, total // 8) if total else _HOST_CAP_MB << 20


class Launch:
    """A kernel's first launch in a cell, or a recorded launch that was clicked.

    `call` is on a snapshot, unless `no_data` says why there is none; then it has only the arrays' layouts.
    """

    _held: "WeakKeyDictionary[Launch, int]" = WeakKeyDictionary()  # oldest first

    def __init__(self, call: Call, no_data: str = "", kernel: Any = None) -> None:
        self.count = 0
        self.host_seconds: float | None = None
        self.call: Any = call
        self.kernel = kernel or call.kernel  # the user's own: a copy's is pinned to its globals
        self.no_data = no_data
        if no_data:
            return
        try:
            self._make_room(size := spanned_bytes(call))
            self.call = Copy(call, everything=True).call
            self._held[self] = size
        except Error as error:
            self.drop(error.message)

    def _make_room(self, size: int) -> None:
        cap = snapshot_cap(self.call.device)
        if size > cap:
            raise DeviceError(
                f"The arrays take {size / 2**20:,.0f} MiB, and snapshots are capped at {cap >> 20:,} "
                "MiB (GPULAB_SNAPSHOT_MB). gl.bench, gl.check and gl.tune work at any size."
            )
        if size > self.call.device.spare_bytes() / 4:
            raise DeviceError("The GPU is too full for a snapshot: the cell may need that memory.")
        others = [other for other in self._held if other.call.device == self.call.device]
        while size + sum(self._held[other] for other in others) > cap:
            others.pop(0).drop("The snapshot made room for newer ones. Run the cell again.")

    def drop(self, reason: str) -> None:
        self.call, self.no_data = without_data(self.call), reason
        self.kernel = self.call.kernel
        self._held.pop(self, None)


class Launches:
    """An interceptor. Tile kernels run on any `destination`, and `unmoved` names those that don't."""

    def __init__(self, safe: bool, keep: bool, destination: Device | None = None) -> None:
        self.safe, self.keep, self.destination = safe, keep, destination
        self.unmoved: set[str] = set()
        self.first: dict[Any, Launch] = {}
        self.originals: dict[Launch, Call] = {}  # on the user's arrays, so no panel keeps them

    def __call__(self, call: Call, proceed: Callable[[], None]) -> None:
        if not self.destination or call.device is self.destination:
            self._make(call, call, proceed)
        elif call.tiled and call.arrays:
            with moved_to(self.destination, call.tiled) as moved:
                self._make(moved, call, moved.start)
        else:
            self.unmoved.add(call.kernel.__name__)
            self._make(call, call, proceed)

    def _make(self, call: Call, original: Call, proceed: Callable[[], None]) -> None:
        """`call` is the user's `original`, or that on another device."""
        call.prepare()
        launch = None
        if self.keep and 0 not in call.grid and not call.device.captures(call):
            key = original.code().kernel
            if key not in self.first and len(self.first) < MAX_PANELS:
                self.first[key] = Launch(call, kernel=original.kernel)
                self.originals[self.first[key]] = original
            launch = self.first.get(key)
        start = time.perf_counter()
        launch_safely(call) if self.safe else proceed()
        if launch:
            launch.count += 1
            if launch.count == 1 and not call.device.queues and not self.safe:
                launch.host_seconds = time.perf_counter() - start
            if launch.count == 1:
                call.device.wait()  # so that a fault is reported at its launch
