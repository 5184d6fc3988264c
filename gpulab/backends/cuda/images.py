"""Machine code, and its kernels on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpulab.backends.cuda import contexts, driver
from gpulab.backends.cuda.functions import Function, Node, format_of, word_of


@dataclass(eq=False)
class Image:
    """Machine code for one architecture.

    It stays loaded unless `loading` says otherwise: a graph or a function pointer may outlive it.
    """

    cubin: bytes
    arch: str = ""
    symbols: dict[str, str] = field(default_factory=dict)
    log: str = ""
    _modules: dict[int, Any] = field(default_factory=dict, repr=False)
    _functions: dict[tuple, Function] = field(default_factory=dict, repr=False)

    def module(self, device: int) -> Any:
        """The `CUmodule` in that GPU's primary context."""
        if device not in self._modules:
            with contexts.current(device):
                self._modules[device] = driver.checked(driver.api().cuModuleLoadData(self.cubin))
        return self._modules[device]

    def function(self, name: str, device: int, shared_bytes: int = 0) -> Any:
        """The `CUfunction` of a symbol or a name expression, allowed that much dynamic memory."""
        cuda, symbol = driver.api(), self.symbols.get(name, name)
        function = driver.checked(cuda.cuModuleGetFunction(self.module(device), symbol.encode()))
        if shared_bytes:
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if shared_bytes > driver.checked(cuda.cuFuncGetAttribute(limit, function)):
                driver.checked(cuda.cuFuncSetAttribute(function, limit, shared_bytes))
        return function

    def run(self, name: str, grid: tuple[int, ...], threads: int, *arguments: Any) -> None:
        """On CuPy's current GPU and stream. Python's integers are 64 bits wide."""
        cuda, words = driver.cupy().cuda, list(map(word_of, arguments))
        if (key := (name, threads, cuda.Device().id)) not in self._functions:
            handle = self.function(name, key[2])
            self._functions[key] = Function(handle, list(map(format_of, words)), (threads,))
        Node(self._functions[key], grid, words).launch(cuda.get_current_stream().ptr)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return Image, (self.cubin, self.arch, self.symbols, self.log)
