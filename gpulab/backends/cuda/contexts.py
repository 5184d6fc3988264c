"""Makes a GPU's primary context, which CuPy and PyTorch use too, the current one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from gpulab.backends.cuda import driver


@cache
def primary(device: int) -> int:
    return int(driver.checked(driver.api().cuDevicePrimaryCtxRetain(driver.device_handle(device))))


def is_current(device: int) -> bool:
    return int(driver.api().cuCtxGetCurrent()[1]) == primary(device)


class current:
    """In this block, the driver and CuPy work on that GPU."""

    __slots__ = ("_device", "_pushed")

    def __init__(self, device: int) -> None:
        self._device, self._pushed = device, False

    def __enter__(self) -> None:
        cuda, wanted = driver.api(), primary(self._device)
        if (found := int(cuda.cuCtxGetCurrent()[1])) == wanted:
            return
        if not found and self._device == 0:
            # As CUDA's runtime does in a new thread. CuPy expects that context to stay.
            driver.checked(cuda.cuCtxSetCurrent(wanted))
        else:
            driver.checked(cuda.cuCtxPushCurrent(wanted))
            self._pushed = True

    def __exit__(self, *_: Any) -> None:
        if self._pushed:
            driver.api().cuCtxPopCurrent()


def stay_in(context: Any) -> None:
    """Makes the context current for good, so it is only for a thread that gpulab has started."""
    driver.api().cuCtxSetCurrent(context)


def synchronize(device: int) -> None:
    """Waits for all of a GPU's streams."""
    with current(device):
        driver.checked(driver.api().cuCtxSynchronize())


@contextmanager
def relaxed() -> Iterator[None]:
    """Lets this thread allocate, load code and query events without spoiling a graph's capture."""
    cuda = driver.api()
    mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    status, before = cuda.cuThreadExchangeStreamCaptureMode(mode)
    try:
        yield
    finally:
        if not status:
            cuda.cuThreadExchangeStreamCaptureMode(before)
