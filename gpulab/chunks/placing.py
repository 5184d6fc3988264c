"""Gets a task's chunks ready for a device, and orders its work after what that device has queued."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpulab import forking
from gpulab.backends.cuda import streams
from gpulab.runtime import devices
from gpulab.runtime.backend import Device
from gpulab.runtime.describing import device_of, library_of

_counting = forking.Lock()
_in_flight: Counter[tuple[str, Device]] = Counter()  # chunks, by job and GPU


def refuse_capture(what: str) -> None:
    if "cupy" in sys.modules or streams.uses_torch():
        devices.default_device().refuse_capture(what)


def usable(chunk: Any) -> Any:
    """A host chunk as a kernel takes it. It is read-only, since other tasks may share it."""
    if library_of(chunk) == "cupy":
        return chunk
    array = np.asarray(chunk)
    misaligned = any(n % array.itemsize for n in (array.ctypes.data, *array.strides))
    if misaligned or not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    array = array.view()
    array.flags.writeable = False
    return array


def resident_device(chunks: Sequence[Any]) -> Device | None:
    """The GPU that holds some of these `usable` chunks, if one does."""
    return next((device_of(x) for x in chunks if not isinstance(x, np.ndarray)), None)


@contextmanager
def after_earlier_work(device: Device, token: str, what: str) -> Iterator[None]:
    """Waits for all the device's work, since a task can't know its caller's streams.

    A chunk waits only if no other of the job with this `token` is in flight, so chunks still
    overlap.
    """
    device.refuse_capture(f"A chunk of {what}")
    key = token, device
    with _counting:
        if not _in_flight[key]:
            device.wait()
        _in_flight[key] += 1
    try:
        yield
    finally:
        with _counting:
            _in_flight[key] -= 1
            if not _in_flight[key]:
                del _in_flight[key]
