"""The CUDA driver and CuPy: finding them, and the driver's errors."""

from functools import cache
from importlib import import_module
from typing import Any

from gpulab.errors import DeviceError
from gpulab.runtime import backend

INSTALL_GPU_EXTRA = 'In gpulab\'s folder, run: pip install ".[gpu]"'
_MIN_DRIVER_VERSION = 13000

# After any of these, CUDA refuses all further work in the process.
_FATAL_ERRORS = {
    "CUDA_ERROR_ASSERT": "failed an assertion",
    "CUDA_ERROR_ILLEGAL_ADDRESS": "used a bad address",
    "CUDA_ERROR_MISALIGNED_ADDRESS": "used a misaligned address",
    "CUDA_ERROR_INVALID_ADDRESS_SPACE": "used a bad address",
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": "ran an illegal instruction",
    "CUDA_ERROR_HARDWARE_STACK_ERROR": "overran its stack",
    "CUDA_ERROR_LAUNCH_TIMEOUT": "ran too long",
    "CUDA_ERROR_LAUNCH_FAILED": "crashed",
}


@cache
def api() -> Any:
    return import_module("cuda.bindings.driver")


def checked(reply: tuple) -> Any:
    """The value that a driver function returned beside its status."""
    status, *values = reply
    if status:
        raise lost_context() or DeviceError(f"The CUDA driver reports {status.name}.")
    return values[0] if len(values) == 1 else values


@cache
def why_no_driver() -> str | None:
    try:
        [status] = api().cuInit(0)
    except (ImportError, RuntimeError, OSError):
        return "no NVIDIA driver was found"
    if status:
        return f"the NVIDIA driver found no GPU ({status.name})"
    if (version := checked(api().cuDriverGetVersion())) < _MIN_DRIVER_VERSION:
        return f"the driver supports CUDA {version // 1000}, and cuTile needs 13 (driver 580)"
    return None


def device_handle(index: int) -> Any:
    if reason := why_no_driver():
        raise DeviceError(f"This needs a GPU, but {reason}.")
    return checked(api().cuDeviceGet(index))


@cache
def cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError:
        raise DeviceError(f"This needs CuPy for GPU memory. {INSTALL_GPU_EXTRA}") from None


def fatal_error() -> str | None:
    """What a kernel did that ended this process's CUDA context, if one has."""
    return None if why_no_driver() else _FATAL_ERRORS.get(api().cuStreamQuery(0)[0].name)


def lost_context() -> DeviceError | None:
    return backend.lost_context(fatal_error())
