"""The stream that a launch belongs on: the current one of its arrays' library."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from gpulab.runtime import devices
from gpulab.runtime.arrays import NarrowArray, library_of

Stream = Callable[[], int]


def current_streams(values: Iterable[Any], device: int) -> list[Stream]:
    """For each library that `values` come from, a function that gives its current stream."""
    streams: dict[Any, Stream] = {}
    for value in values:
        library = "cupy" if isinstance(value, NarrowArray) else library_of(value)
        if library == "cupy":
            streams[library] = _cupy_stream(device)
        elif library == "torch":
            streams[library] = _torch_stream(device)
        elif not hasattr(value, "__dlpack__"):
            # Such an array names its own stream. 1 is the interface's word for the default one.
            handle = value.__cuda_array_interface__.get("stream") or 0
            streams[handle] = (0 if handle == 1 else handle).__int__
    if not streams and "cupy" in sys.modules:
        return [_cupy_stream(device)]
    return list(streams.values()) or [int]


def _cupy_stream(device: int) -> Stream:
    current = devices.cupy().cuda.get_current_stream
    return lambda: current(device).ptr


def _torch_stream(device: int) -> Stream:
    torch = sys.modules["torch"]
    # The public way builds a Stream object, which costs as much as the launch.
    if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return lambda: raw(device)
    return lambda: torch.cuda.current_stream(device).cuda_stream


def wait_for(waiting: int, other: int) -> None:
    """Makes one stream wait for the work that is already in another."""
    if waiting != other:
        cuda = devices.driver()
        event = devices.checked(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        devices.checked(cuda.cuEventRecord(event, other))
        devices.checked(cuda.cuStreamWaitEvent(waiting, event, 0))
        devices.checked(cuda.cuEventDestroy(event))


def handle_of(stream: Any) -> int:
    """The driver's handle for any library's stream object."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))


def is_capturing(stream: int) -> bool:
    status, capture = devices.driver().cuStreamIsCapturing(stream)
    return bool(status or capture)
