"""Machine code, and its kernels on a GPU."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpulab.backends.cuda import contexts, devices


@dataclass(eq=False)
class Image:
    """Machine code for one architecture.

    Once loaded it stays loaded: a CUDA graph or a function pointer may outlive this object.
    """

    cubin: bytes
    arch: str
    symbols: dict[str, str] = field(default_factory=dict)
    log: str = ""
    _modules: dict[int, Any] = field(default_factory=dict, repr=False)

    def module(self, device: int) -> Any:
        """The `CUmodule` in that GPU's primary context."""
        if device not in self._modules:
            with contexts.current(device):
                self._modules[device] = devices.checked(
                    devices.driver().cuModuleLoadData(self.cubin)
                )
        return self._modules[device]

    def function(self, name: str, device: int, shared_bytes: int = 0) -> Any:
        """The `CUfunction` of a symbol or a name expression, allowed that much dynamic memory."""
        cuda, symbol = devices.driver(), self.symbols.get(name, name)
        function = devices.checked(cuda.cuModuleGetFunction(self.module(device), symbol.encode()))
        if shared_bytes:
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if shared_bytes > devices.checked(cuda.cuFuncGetAttribute(limit, function)):
                devices.checked(cuda.cuFuncSetAttribute(function, limit, shared_bytes))
        return function

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return Image, (self.cubin, self.arch, self.symbols, self.log)


class Arguments:
    """A kernel's arguments, packed once. A Python int is an address; the rest are NumPy scalars."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = [np.array(v, "u8" if type(v) is int else None) for v in values]
        addresses = (value.ctypes.data for value in self._values)
        self._table = (ctypes.c_void_p * max(len(values), 1))(*addresses)
        self.address = ctypes.addressof(self._table)


def launch(
    function: Any,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: Arguments | Sequence[Any],
    *,
    shared_bytes: int = 0,
    stream: int = 0,
) -> None:
    """The function's context must be current: see `contexts.current`."""
    packed = arguments if isinstance(arguments, Arguments) else Arguments(arguments)
    sizes = (*grid, 1, 1)[:3] + (*block, 1, 1)[:3]
    devices.checked(
        devices.driver().cuLaunchKernel(function, *sizes, shared_bytes, stream, packed.address, 0)
    )
