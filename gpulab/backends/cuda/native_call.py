"""A call of a kernel that comes as machine code, and so runs on a GPU alone."""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from gpulab.backends.cuda import architectures
from gpulab.errors import LaunchError, Location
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

    @abstractmethod
    def machine_code(self, arch: str) -> MachineCode: ...

    @abstractmethod
    def identity(self) -> tuple:
        """Equal for calls that do the same work, given the same arrays and grid."""

    @property
    @abstractmethod
    def origin(self) -> Location:
        """Where the source begins."""

    @abstractmethod
    def prints(self) -> bool: ...

    @abstractmethod
    def loaded(self) -> tuple[Any, Any]:
        """Its `CUfunction` and its packed arguments, which last as long as the call does."""

    def pinned(self) -> Self:
        return self  # it has no globals that could change

    def moved(self, arrays: Mapping[str, Any]) -> Self:
        return self.on(arrays)

    def hollow(self) -> Self:
        """The call with only the layout of its arrays. It can be inspected, not made."""
        return self.on({a.name: dataclasses.replace(a, owner=None) for a in self.arrays})


def require_shared(needed: int, arch: str) -> None:
    limits = architectures.architecture(arch)
    if needed > (most := limits.shared_bytes - limits.reserved_shared_bytes):
        raise LaunchError(f"The block needs {needed:,} B of shared memory; {arch} has {most:,}.")
