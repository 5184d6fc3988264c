"""Makes a GPU's primary context, which CuPy and PyTorch use too, the current one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from gpulab.backends.cuda import devices


@cache
def primary(device: int) -> int:
    cuda = devices.driver()
    handle = devices.checked(cuda.cuDeviceGet(devices.gpu(device).index))
    return int(devices.checked(cuda.cuDevicePrimaryCtxRetain(handle)))


class current:
    """In this block, the driver and CuPy work on that GPU. With None, the host, it does nothing."""

    __slots__ = ("_device", "_pushed")

    def __init__(self, device: int | None) -> None:
        self._device, self._pushed = device, False

    def __enter__(self) -> None:
        if self._device is None:
            return
        cuda, wanted = devices.driver(), primary(self._device)
        if (found := int(cuda.cuCtxGetCurrent()[1])) == wanted:
            return
        if not found and self._device == 0:
            # As CUDA's runtime does in a new thread. CuPy expects that context to stay.
            devices.checked(cuda.cuCtxSetCurrent(wanted))
        else:
            devices.checked(cuda.cuCtxPushCurrent(wanted))
            self._pushed = True

    def __exit__(self, *_: Any) -> None:
        if self._pushed:
            devices.driver().cuCtxPopCurrent()


@contextmanager
def relaxed() -> Iterator[None]:
    """Lets this thread allocate, load code and query events without spoiling a graph's capture."""
    cuda = devices.driver()
    mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    status, before = cuda.cuThreadExchangeStreamCaptureMode(mode)
    try:
        yield
    finally:
        if not status:
            cuda.cuThreadExchangeStreamCaptureMode(before)
