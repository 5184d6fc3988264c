"""An NVIDIA GPU as a device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from gpulab.backends.cuda import (
    clocks,
    contexts,
    driver,
    narrowing,
    results,
    sharing,
    staging,
    streams,
    tiles,
    transfer,
)
from gpulab.backends.cuda.architectures import ARCHITECTURES, DEFAULT
from gpulab.backends.cuda.driver import checked
from gpulab.errors import DeviceError
from gpulab.runtime import devices
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Device, Executable, Job, backend_named
from gpulab.runtime.call import Call
from gpulab.runtime.tile_call import TileCall


@dataclass(eq=False, repr=False)
class Gpu(Device):
    index: int
    name: str
    arch: str
    sms: int
    clock_hz: float
    l2_bytes: int
    bytes_per_s: float  # nominal, from the memory's clock and width

    def __post_init__(self) -> None:
        self.backend, self.place = backend_named("cuda"), f"GPU {self.index}"

    def compile(self, call: TileCall) -> Executable:
        if reason := why_unsupported(self):
            raise DeviceError(f"This can't run here: {reason}. NumPy arrays run on the CPU.")
        return tiles.TileCode(call)

    def queue(self, call: Call) -> None:
        code: Any = call.prepare()
        if 0 not in call.grid:
            code.queue(call, self.xp.cuda.get_current_stream().ptr)

    def sample(self, job: Job, reset: Job, budget_s: float) -> list[float]:
        return clocks.sample(self, job, reset, budget_s)

    def caveat(self, arch: str) -> str:
        return f"The compiler's figures are for {arch}, not for this GPU." * (arch != self.arch)

    def current(self) -> AbstractContextManager[Any]:
        return contexts.current(self.index)

    def working_on(self, arrays: Sequence[Any], ours: bool = False) -> AbstractContextManager[int]:
        return results.working_on(arrays, self.index, "cupy" if ours else None)

    def wait(self) -> None:
        contexts.synchronize(self.index)

    def captures(self, call: Call | None = None) -> bool:
        if call is None:
            return bool(streams.captures(self.index))
        if call.given_stream is None:
            return streams.is_capturing(streams.Order(call.owners, self.index).stream())
        return streams.is_capturing(streams.handle_of(call.given_stream))

    def refuse_capture(self, what: str, cure: str = "") -> None:
        streams.refuse_capture(what, self.index, cure)

    @property
    def xp(self) -> Any:
        return driver.cupy()

    @cache  # noqa: B019 (a device is never dropped)
    def memory_bytes(self) -> int:
        return checked(driver.api().cuDeviceTotalMem(driver.device_handle(self.index)))

    def spare_bytes(self) -> int:
        """What CuPy could still allocate."""
        with self.current():
            pool = self.xp.get_default_memory_pool()
            free = self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
            return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def bytes_at(self, address: int, count: int, owner: Any) -> Any:
        memory = self.xp.cuda.UnownedMemory(address, count, owner, self.index)
        return self.xp.ndarray(count, "u1", self.xp.cuda.MemoryPointer(memory, 0))

    def view(self, memory: Any, array: Array, dtype: Any) -> Any:
        strides = tuple(stride * array.dtype.itemsize for stride in array.strides)
        return self.xp.ndarray(array.shape, dtype, memory.data, strides)

    def typed(self, bits: Any, dtype: np.dtype) -> Any:
        return narrowing.typed(bits, dtype)

    def room_for(self, arrays: Sequence[Array], count: int) -> Any:
        return self.xp.empty(count, "u1")

    def empty(self, like: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        return results.empty(like, shape, dtype, self.index)

    def borrow(self, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return sharing.uploaded(x, self.xp.cuda.get_current_stream().ptr)
        return results.as_cupy("array", x)

    def asarray(self, x: Any, dtype: np.dtype | None = None) -> Any:
        return transfer.on_gpu(x, dtype, self)

    def to_numpy(self, x: Any) -> np.ndarray:
        self.refuse_capture("gl.to_numpy")
        try:
            with self.current():
                return transfer.fetched(x, self.index)
        except RuntimeError as error:
            raise driver.lost_context() or error from None

    def constant(self, values: np.ndarray) -> Any:
        # On a stream of its own: any stream may use it, and a capture must not take this.
        with self.xp.cuda.Stream(non_blocking=True):
            return self.xp.array(values, blocking=True)

    def filled(
        self, work: Callable[..., Any], inputs: Sequence[Any], shape: Any, dtype: Any
    ) -> Any:
        return staging.filled(work, inputs, shape, dtype, self.index)


_gpus: dict[int, Gpu] = {}


def gpu(index: int) -> Gpu:
    """The same object each time, also for threads that ask at once."""
    return _gpus.get(index) or _gpus.setdefault(index, _described(index))


def _described(index: int) -> Gpu:
    device, cuda = driver.device_handle(index), driver.api()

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
    """The whole card's memory and load, read without making a context. None if NVML can't tell."""
    nvml, cuda = import_module("pynvml"), driver.api()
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
    if reason := driver.why_no_driver() or why_unsupported(gpu(0)):
        return reason
    return None if find_spec("cupy") else f"CuPy is missing. {driver.INSTALL_GPU_EXTRA}"


def gpu_for(device: Device) -> Gpu | None:
    """The GPU that work on this device runs on, or else the one that it would run on."""
    found = device if isinstance(device, Gpu) else devices.default_device()
    return found if isinstance(found, Gpu) else None


def arch_for(device: Device) -> str:
    """The architecture that NVIDIA's compilers target for this device: `DEFAULT` with no GPU."""
    return card.arch if (card := gpu_for(device)) else DEFAULT
