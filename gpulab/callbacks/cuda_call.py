"""A kernel of a `CudaModule`, and a call of it."""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpulab.backends.cuda import contexts, loading
from gpulab.backends.cuda.functions import Function, Node, attribute_of, format_of, word_of
from gpulab.backends.cuda.gpus import Gpu
from gpulab.backends.cuda.launching import GpuCode
from gpulab.backends.cuda.native_call import MachineCode, NativeCall, require_shared
from gpulab.callbacks import pointers
from gpulab.callbacks.declarations import without_comments
from gpulab.callbacks.parameters import Parameter
from gpulab.errors import LaunchError, Location
from gpulab.frontend.pytorch import uncompiled
from gpulab.runtime import devices
from gpulab.runtime.backend import Executable
from gpulab.runtime.call import Code, Effects, written_tensors

if TYPE_CHECKING:
    from gpulab.callbacks.modules import CudaModule
    from gpulab.callbacks.reach import Reached

_GRID_LIMITS, _BLOCK_LIMITS, _MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024


class CudaKernel:
    """`kernel[grid, block](...)` launches it. A third entry gives dynamic shared bytes."""

    def __init__(
        self,
        module: "CudaModule",
        name: str,
        symbol: str,
        parameters: Sequence[Parameter],
        instantiated: bool,
    ) -> None:
        self.module, self.__name__, self.symbol = module, name, symbol
        self.declared, self.instantiated = tuple(parameters), instantiated
        self.parameters = tuple(parameter.name for parameter in parameters)
        self.loaded: dict[tuple, _Loaded] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loaded": {}}

    def __getitem__(self, shape: Any) -> "CudaLauncher":
        if not isinstance(shape, tuple) or len(shape) not in (2, 3):
            raise LaunchError(
                f"Write {self.__name__}[grid, block] or {self.__name__}[grid, block, shared_bytes]."
            )
        return CudaLauncher(self, shape if len(shape) == 3 else (*shape, 0))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise LaunchError(f"A kernel needs a grid: write {self.__name__}[grid, block](...).")

    def __str__(self) -> str:
        return f"{self.__name__}({', '.join(f'{p.type} {p.name}' for p in self.declared)})"

    def __repr__(self) -> str:
        return f"<CudaKernel {self}>"

    def ordered(self, args: tuple, kwargs: dict[str, Any]) -> tuple:
        rest = self.parameters[len(args) :]
        if len(args) > len(self.parameters):
            problem = f"takes {len(self.parameters)} arguments, not {len(args)}"
        elif extra := [name for name in kwargs if name not in rest]:
            problem = f"got `{extra[0]}`, which is unknown or given twice"
        elif missing := [name for name in rest if name not in kwargs]:
            problem = f"lacks its argument `{missing[0]}`"
        else:
            return (*args, *map(kwargs.__getitem__, rest))
        raise LaunchError(f"{self} {problem}.")


class CudaLauncher:
    """A kernel with its grid, block and shared bytes."""

    def __init__(self, kernel: CudaKernel, shape: tuple) -> None:
        self.kernel, self.shape = kernel, shape

    @uncompiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self.bind(*args, **kwargs)()

    @uncompiled
    def bind(self, /, *args: Any, **kwargs: Any) -> "CudaCall":
        """The same launch, not yet made."""
        return CudaCall(self.kernel, self.shape, self.kernel.ordered(args, kwargs))


class CudaCall(NativeCall):
    kernel: CudaKernel

    def __init__(self, kernel: CudaKernel, shape: tuple, values: Sequence[Any]) -> None:
        self.kernel, self._shape = kernel, shape
        self.values = tuple(
            pointers.at_address.get(int(value), value)
            if parameter.pointer and isinstance(value, int | np.integer)
            else value
            for parameter, value in zip(kernel.declared, values, strict=True)
        )
        grid, block, shared = shape
        self.grid = _sizes("grid", grid(dict(self.args)) if callable(grid) else grid, _GRID_LIMITS)
        self.block = _sizes("block", block, _BLOCK_LIMITS)
        if not 0 < (threads := math.prod(self.block)) <= _MAX_THREADS:
            raise LaunchError(f"The block has {threads} threads. It may have 1 to {_MAX_THREADS}.")
        if not isinstance(shared, int | np.integer) or shared < 0:
            raise LaunchError(f"The shared bytes are {shared!r}. Give a whole number.")
        self.shared_bytes = int(shared)
        self._arrays = []
        self._checked = list(map(self._check, kernel.declared, self.values))
        self.device = devices.common_device(self._arrays)
        self.device.require_xp("A kernel in CUDA C++")
        self.owners = [array.owner for array in self._arrays]
        self.keep()

    def _check(self, parameter: Parameter, value: Any) -> Any:
        """Checks an argument, and gives a NumPy scalar, an address, or a `gl.cfunc` as it is."""
        if not parameter.pointer:
            return parameter.scalar(value)
        if value is None:
            return 0
        whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
        if parameter.kind in ("void", "function") and whole and 0 <= value < 2**64:
            return int(value)
        if parameter.kind in ("void", "function") and hasattr(value, "address_on"):
            return value
        if parameter.kind == "function":
            raise parameter.refusal(f"a {type(value).__name__}", "Pass a gl.cfunc or an address.")
        self._arrays.append(parameter.array(value))
        return self._arrays[-1].address

    def replace(self, **changes: Any) -> Self:
        """Takes arguments, and also `grid`, `block` and `shared_bytes`."""
        args = self.args
        shape = dict(zip(("grid", "block", "shared_bytes"), self._shape, strict=True))
        if unknown := [name for name in changes if name not in args and name not in shape]:
            raise LaunchError(
                f"`{unknown[0]}` is neither an argument of {self.kernel} nor one of {', '.join(shape)}."
            )
        shape |= {name: value for name, value in changes.items() if name not in args}
        values = [changes.get(name, value) for name, value in args.items()]
        return type(self)(self.kernel, tuple(shape.values()), values)

    @cached_property
    def _found_effects(self) -> "Reached":
        return self.kernel.module.effects_of(self.kernel, self.args, [a.name for a in self.arrays])

    def effects(self) -> Effects:
        const = {p.name for p in self.kernel.declared if p.const}
        if any(array.name in const for array in self.arrays):
            const -= self._found_effects.written  # C++ can cast `const` away
        return Effects(
            set(self.arrays), {array for array in self.arrays if array.name not in const}
        )

    def hidden_effects(self) -> str | None:
        return self._found_effects.hidden

    def on(self, arrays: Mapping[str, Any]) -> Self:
        values = [arrays.get(name, value) for name, value in self.args.items()]
        return type(self)(self.kernel, (self.grid, self.block, self.shared_bytes), values)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return type(self), (self.kernel, (self.grid, self.block, self.shared_bytes), self.values)

    def machine_code(self, arch: str) -> MachineCode:
        return self.kernel.module.machine_code(self.kernel, arch)

    def code(self) -> Code:
        module, scalars = (
            self.kernel.module,
            [x for x in self._checked if isinstance(x, np.generic)],
        )
        settings = {"block": "×".join(map(str, self.block)), "shared_bytes": self.shared_bytes}
        return Code(
            Location(module.file, 1),
            self.kernel,
            lambda: (module.fingerprint, repr(scalars)),
            settings,
        )

    def prints(self) -> bool:
        return bool(re.search(r"\bprintf\b", without_comments(self.kernel.module.source)))

    def load(self, gpu: Gpu) -> Executable:
        """Calls that pass only numbers and arrays share what an earlier one loaded."""
        pairs = zip(self.kernel.declared, self.values, strict=True)
        addresses = sum(each.pointer and value is not None for each, value in pairs)
        if addresses > len(self._arrays) or "-rdc=true" in self.kernel.module.options:
            return self._load(gpu)
        key = gpu, self.block, self.shared_bytes, *map(type, self.values)
        self.words = list(map(word_of, self._checked))
        return self.kernel.loaded.get(key) or self.kernel.loaded.setdefault(key, self._load(gpu))

    def _load(self, gpu: Gpu) -> "_Loaded":
        kernel, device = self.kernel, gpu.index
        image = kernel.module.image_of(kernel, gpu.arch)
        with gpu.current(), contexts.relaxed():
            loading.unload_when_dropped(image, device)
            ask = partial(attribute_of, handle := image.function(kernel.symbol, device))
            if (threads := math.prod(self.block)) > (most := ask("MAX_THREADS_PER_BLOCK")):
                raise LaunchError(
                    f"The block has {threads} threads, and the registers or the launch bounds of "
                    f"{kernel.__name__} allow {most}."
                )
            if self.shared_bytes:
                require_shared(self.shared_bytes + ask("SHARED_SIZE_BYTES"), gpu.arch)
                image.function(kernel.symbol, device, self.shared_bytes)
            self.words = [word_of(_addressed(value, gpu)) for value in self._checked]
            takes_function = any(each.kind == "function" for each in kernel.declared)
            if takes_function or "-rdc=true" in kernel.module.options:
                pointers.make_room(device, ask("LOCAL_SIZE_BYTES"))
        shape = [*map(format_of, self.words)], self.block, self.shared_bytes
        return _Loaded(self, Function(handle, *shape, owner=kernel))


class _Loaded(GpuCode):
    def __init__(self, call: CudaCall, function: Function) -> None:
        super().__init__(call.owners, call.device.index)
        self._function, self.queue = function, function.launch
        self.written = written_tensors(call)

    def nodes(self, call: CudaCall) -> list[Node]:
        return [Node(self._function, call.grid, call.words, call)]


def _addressed(value: Any, gpu: Gpu) -> Any:
    """A `gl.cfunc` as its address. Finding that takes a launch, which must not be captured."""
    if not hasattr(value, "address_on"):
        return value
    with gpu.xp.cuda.Stream(non_blocking=True) if gpu.captures() else nullcontext():
        return value.address_on(gpu.index)


def _sizes(what: str, given: Any, limits: tuple[int, ...]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given if isinstance(given, tuple | list) else (given,)))
    except TypeError:
        sizes = ()
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise LaunchError(f"The {what} is {given!r}. Give one to three whole numbers.")
    if any(map(operator.gt, sizes, limits)):
        raise LaunchError(f"The {what} {sizes} is too large: the limits are {limits}.")
    return sizes
