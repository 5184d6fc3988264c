"""Finds the GPU, decides where work goes that has no arrays, and explains a lost context."""

import os
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from gpulab.backends.cuda.architectures import ARCHITECTURES
from gpulab.errors import DeviceError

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


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    arch: str
    sms: int
    clock_hz: float
    l2_bytes: int
    bytes_per_s: float  # nominal, from the memory's clock and width


@cache
def driver() -> Any:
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
        [status] = driver().cuInit(0)
    except (ImportError, RuntimeError, OSError):
        return "no NVIDIA driver was found"
    if status:
        return f"the NVIDIA driver found no GPU ({status.name})"
    if (version := checked(driver().cuDriverGetVersion())) < _MIN_DRIVER_VERSION:
        return f"the driver supports CUDA {version // 1000}, and cuTile needs 13 (driver 580)"
    return None


@cache
def gpu(index: int) -> Gpu:
    if reason := why_no_driver():
        raise DeviceError(f"This needs a GPU, but {reason}.")
    cuda = driver()
    device = checked(cuda.cuDeviceGet(index))

    def ask(name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(cuda.cuDeviceGetAttribute(attribute, device))

    return Gpu(
        index,
        name=checked(cuda.cuDeviceGetName(128, device)).split(b"\0")[0].decode(),
        arch=f"sm_{ask('COMPUTE_CAPABILITY_MAJOR')}{ask('COMPUTE_CAPABILITY_MINOR')}",
        sms=ask("MULTIPROCESSOR_COUNT"),
        clock_hz=ask("CLOCK_RATE") * 1e3,
        l2_bytes=ask("L2_CACHE_SIZE"),
        bytes_per_s=ask("MEMORY_CLOCK_RATE") * 2e3 * ask("GLOBAL_MEMORY_BUS_WIDTH") / 8,
    )


@dataclass(frozen=True)
class Usage:
    bytes_used: int
    bytes_total: int
    load: float


def usage(index: int) -> Usage | None:
    """Of the whole card, without making a context on it. None if the driver doesn't tell."""
    nvml, cuda = import_module("pynvml"), driver()
    address = checked(cuda.cuDeviceGetPCIBusId(32, checked(cuda.cuDeviceGet(index))))
    try:
        nvml.nvmlInit()
        card = nvml.nvmlDeviceGetHandleByPciBusId(address.split(b"\0")[0])
        memory = nvml.nvmlDeviceGetMemoryInfo(card)
        return Usage(memory.used, memory.total, nvml.nvmlDeviceGetUtilizationRates(card).gpu / 100)
    except nvml.NVMLError:
        return None


def why_unsupported(card: Gpu) -> str | None:
    if card.arch in ARCHITECTURES:
        return None
    return f"the {card.name} is {card.arch}, and cuTile supports sm_80 to sm_121"


@cache
def why_no_gpu() -> str | None:
    """Why this machine has no usable GPU, or None if it has one."""
    if reason := why_no_driver() or why_unsupported(gpu(0)):
        return reason
    return None if find_spec("cupy") else f"CuPy is missing. {INSTALL_GPU_EXTRA}"


def why_cpu() -> str | None:
    """Why work with no arrays goes to the CPU, or None if it goes to the GPU."""
    choice = os.environ.get("GPULAB_DEVICE", "").strip().lower()
    if choice not in ("", "cpu", "gpu"):
        raise DeviceError(f"GPULAB_DEVICE is {choice!r}. Set it to cpu or gpu, or unset it.")
    if choice == "cpu":
        return "GPULAB_DEVICE is cpu"
    if choice == "gpu" and why_no_gpu():
        raise DeviceError(f"GPULAB_DEVICE is gpu, but {why_no_gpu()}.")
    return why_no_gpu()


@cache
def cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError:
        raise DeviceError(f"This needs CuPy for GPU memory. {INSTALL_GPU_EXTRA}") from None


def array_module() -> Any:
    """`gl.xp`."""
    return import_module("numpy") if why_cpu() else cupy()


def default_device() -> int | None:
    """The index of `gl.xp`'s GPU. None is the CPU."""
    return None if why_cpu() else cupy().cuda.Device().id


def synchronize(device: int | None) -> None:
    """Waits for all of a device's streams."""
    if device is not None:
        cuda = driver()
        handle = checked(cuda.cuDeviceGet(device))
        checked(cuda.cuCtxPushCurrent(checked(cuda.cuDevicePrimaryCtxRetain(handle))))
        try:
            checked(cuda.cuCtxSynchronize())
        finally:
            cuda.cuCtxPopCurrent()
            cuda.cuDevicePrimaryCtxRelease(handle)


def fatal_error() -> str | None:
    """What a kernel did that ended this process's CUDA context, if one has."""
    return None if why_no_driver() else _FATAL_ERRORS.get(driver().cuStreamQuery(0)[0].name)


def lost_context() -> DeviceError | None:
    if (cause := fatal_error()) is None:
        return None
    return DeviceError(
        f"A kernel {cause}, and that ends the CUDA context: this process has lost its GPU arrays. "
        "Restart Python. gl.check finds the line on the CPU, and %%tile --safe survives the fault."
    )
