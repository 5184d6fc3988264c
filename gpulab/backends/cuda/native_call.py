"""A call of a kernel that comes as machine code."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpulab.backends.cuda import architectures
from gpulab.backends.cuda.gpus import Gpu
from gpulab.errors import DeviceError, LaunchError, Location
from gpulab.runtime import devices
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Executable
from gpulab.runtime.call import Call


@dataclass(frozen=True)
class MachineCode:
    """`symbol` is the kernel's in `cubin`, and `source` holds the lines that it comes from."""

    cubin: bytes
    symbol: str
    source: Mapping[Location, str]


class NativeCall(Call):
    """`block` holds the threads of a block, and `shared_bytes` its dynamic shared memory."""

    block: tuple[int, ...]
    shared_bytes: int
    _arrays: list[Array]
    _executable: Executable | None = None

    @property
    def arrays(self) -> list[Array]:
        return self._arrays

    def prepare(self) -> Executable:
        self.require_unmoved()
        if self._executable is None:
            device = self.device
            self._executable = self.load(device) if isinstance(device, Gpu) else self.load_on_host()
        return self._executable

    @abstractmethod
    def load(self, gpu: Gpu) -> Executable: ...

    def load_on_host(self) -> Executable:
        """The call can still be inspected, so only its launch refuses."""
        return _NeedsGpu()

    @abstractmethod
    def machine_code(self, arch: str) -> MachineCode: ...


class _NeedsGpu(Executable):
    def launch(self, call: Call, stream: Any, options: Any) -> None:
        if reason := devices.why_cpu():
            cause = f"{reason}. gl.inspect works without one"
        else:
            cause = f"`{call.arrays[0].name}` is on the host. Move it with gl.asarray"
        raise DeviceError(f"A launch of CUDA C++ needs a GPU, but {cause}.")


def require_shared(needed: int, arch: str) -> None:
    limits = architectures.architecture(arch)
    if needed > (most := limits.shared_bytes - limits.reserved_shared_bytes):
        raise LaunchError(f"The block needs {needed:,} B of shared memory; {arch} has {most:,}.")
