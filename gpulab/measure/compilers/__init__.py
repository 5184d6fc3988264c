"""What a search needs of the compiler for a device. Each backend's module has its `compiler`."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from gpulab.backends.cuda.toolchain import Binary
from gpulab.runtime.backend import Device
from gpulab.runtime.tile_call import TileCall

if TYPE_CHECKING:
    from gpulab.measure.auto.pool import Pool
    from gpulab.measure.auto.sizes import TileSizes


class TunedCompiler(ABC):
    @property
    def arch(self) -> str | None:
        """What cuTile writes bytecode for, if that is one of NVIDIA's architectures."""
        return None

    @abstractmethod
    def version(self) -> str:
        """Its name and version. A choice that another version made is made again."""

    @abstractmethod
    def hints(self, multiplies: bool) -> dict[str, tuple[int | None, ...]]:
        """The space of a search that is given none."""

    @abstractmethod
    def pool(self, sizes: "TileSizes") -> "Pool":
        """The space of an automatic search."""

    @abstractmethod
    def too_large(self, call: TileCall) -> str | None:
        """Why the call can't be the fastest, if that shows before it is compiled."""

    @abstractmethod
    def compile(self, call: TileCall, **limits: float) -> Binary | None:
        """Compiles the call, and raises any error that its launch would.

        A binary that it returns is sent to the worker, which then needn't compile again.
        """

    def wasteful(self, call: TileCall) -> str | None:
        """Why the call can't be the fastest, if its compiled code shows that."""
        return None

    def estimate(self, call: TileCall) -> float:
        """Its time in any unit, for a search that times nothing."""
        raise NotImplementedError


def compiler_for(device: Device) -> TunedCompiler:
    return device.backend.part_of(__name__).compiler(device)
