"""An adapter as a device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpulab import forking
from gpulab.backends.cpu.backend import HOST
from gpulab.backends.webgpu import adapters, clocks
from gpulab.backends.webgpu.arrays import WebGpuArray
from gpulab.backends.webgpu.connection import TIMESTAMPS, Connection
from gpulab.backends.webgpu.launching import ShaderCode
from gpulab.backends.webgpu.memory import OFFSET_BITS, allocation_of
from gpulab.errors import DeviceError
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Backend, Device, Executable, Job
from gpulab.runtime.call import Call
from gpulab.runtime.tile_call import TileCall

# WebGPU doesn't tell the size of a cache, so these are meant to exceed any.
_DISCRETE_CACHE_BYTES, _INTEGRATED_CACHE_BYTES = 2**28, 2**26


class WebGpu(Backend):
    """A device's index is twice its adapter's place, and one more if it keeps to the standard.

    So the worker process opens the same device, whatever its environment says.
    """

    name = "webgpu"

    def __init__(self) -> None:
        self._devices: dict[int, WebGpuDevice] = {}
        self._opening = forking.Lock()

    def device(self, index: int | None = None) -> "WebGpuDevice":
        if index is None:
            index = 2 * adapters.chosen() + adapters.keeps_to_the_standard()
        with self._opening:
            if index not in self._devices:
                self._devices[index] = WebGpuDevice(index)
            return self._devices[index]

    def why_unusable(self) -> str | None:
        try:
            adapters.adapters()
        except DeviceError as error:
            return error.message
        return None

    def device_used_by(self, job: Job) -> Device | None:
        before = {each: each.connection.passes for each in [*self._devices.values()]}
        if before:
            job()
        return next((each for each, n in before.items() if each.connection.passes > n), None)


BACKEND = WebGpu()


class WebGpuDevice(Device):
    backend, arch, has_xp = BACKEND, None, False

    def __init__(self, index: int) -> None:
        found, (place, standard) = adapters.adapters(), divmod(index, 2)
        if place >= len(found):
            raise DeviceError(f"This process has no WebGPU adapter number {place}.")
        self.index, self.adapter = index, found[place]
        self.name = f"{self.adapter.name} ({'standard ' * standard}WebGPU)"
        self.place = f"the {self.name}"
        self.capabilities = self.adapter.capabilities(bool(standard))
        self.connection = Connection(self.adapter, self.capabilities, self.name)

    def compile(self, call: TileCall) -> Executable:
        return ShaderCode(call, self.connection, self.capabilities)

    def queue(self, call: Call) -> None:
        call.start()

    @property
    def cache_bytes(self) -> int:
        """What a job must read to leave nothing else in the cache. On a CPU, that isn't tried."""
        wanted = _DISCRETE_CACHE_BYTES if self.adapter.discrete else _INTEGRATED_CACHE_BYTES
        return 0 if self.adapter.software else min(wanted, self.capabilities.binding_bytes)

    def sample(self, job: Job, reset: Job, budget_s: float) -> list[float]:
        return clocks.sample(self.connection, job, reset, budget_s, self.cache_bytes)

    def caveat(self, arch: str) -> str:
        remarks = [
            "A software adapter runs on the CPU, so its times say nothing of a GPU's."
            * self.adapter.software,
            "This adapter has no timestamps, so its times are by the host's clock."
            * (TIMESTAMPS not in self.connection.device.features),
            f"Occupancy, PTX and SASS are those of NVIDIA's compiler for {arch}, and say nothing "
            "of the WebGPU shader.",
        ]
        return " ".join(filter(None, remarks))

    def wait(self) -> None:
        self.connection.wait()

    @property
    def xp(self) -> Any:
        raise self.refusal("This")

    def bytes_at(self, address: int, count: int, owner: Any) -> WebGpuArray:
        number, offset = divmod(address, 2**OFFSET_BITS)
        return WebGpuArray(self, allocation_of(number), offset, (count,), (1,), np.dtype("u1"))

    def view(self, memory: WebGpuArray, array: Array, dtype: Any) -> WebGpuArray:
        strides = tuple(stride * array.dtype.itemsize for stride in array.strides)
        return memory.laid_out(0, array.shape, strides, dtype)

    def room_for(self, arrays: Sequence[Array], count: int) -> WebGpuArray:
        return self.empty(None, (count,), "u1")

    def empty(self, like: Any, shape: tuple[int, ...], dtype: Any) -> WebGpuArray:
        return WebGpuArray.zeros(self, tuple(shape), np.dtype(dtype))

    def asarray(self, x: Any, dtype: np.dtype | None = None) -> WebGpuArray:
        if isinstance(x, WebGpuArray) and x.device is self and (dtype is None or dtype == x.dtype):
            return x
        return WebGpuArray.of(self, HOST.asarray(x, dtype))

    def to_numpy(self, x: WebGpuArray) -> np.ndarray:
        return x.to_numpy()

    def constant(self, values: np.ndarray) -> WebGpuArray:
        return self.asarray(values)

    def filled(
        self, work: Callable[..., Any], inputs: Sequence[Any], shape: Any, dtype: Any
    ) -> Any:
        raise self.refusal("Work on chunks")
