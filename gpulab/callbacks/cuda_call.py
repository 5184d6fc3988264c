"""A kernel of a `CudaModule`, and a call of it."""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpulab.backends.cuda import contexts, devices, images, streams, unloading
from gpulab.backends.cuda.native_call import MachineCode, NativeCall, require_shared
from gpulab.callbacks import pointers
from gpulab.callbacks.declarations import without_comments
from gpulab.callbacks.parameters import Parameter
from gpulab.errors import DeviceError, LaunchError, Location
from gpulab.runtime import tensors
from gpulab.runtime.arrays import Array
from gpulab.runtime.binding import _common_device

if TYPE_CHECKING:
    from gpulab.callbacks.modules import CudaModule
    from gpulab.callbacks.reach import Effects

_GRID_LIMITS, _BLOCK_LIMITS, _MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024


class CudaKernel:
    """`kernel[grid, block](...)` launches it. A third entry gives dynamic shared bytes."""

    # Whether a pointer may take an array with gaps. The kernel then needs its strides too.
    strided = False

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

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self.bind(*args, **kwargs)()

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
        self._arrays: list[Array] = []
        self._checked = list(map(self._check, kernel.declared, self.values))
        self._device = _common_device(self._arrays)
        self._function: Any = None

    def _check(self, parameter: Parameter, value: Any) -> Any:
        """A NumPy scalar, an address, or a `gl.cfunc` whose address is yet to be taken."""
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
        self._arrays.append(parameter.array(value, strided=self.kernel.strided))
        return self._arrays[-1].address

    @property
    def args(self) -> Mapping[str, Any]:
        return MappingProxyType(dict(zip(self.kernel.parameters, self.values, strict=True)))

    @property
    def device(self) -> int | None:
        return self._device

    @property
    def arrays(self) -> list[Array]:
        return self._arrays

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
    def _found_effects(self) -> "Effects":
        return self.kernel.module.effects_of(self.kernel, self.args, [a.name for a in self.arrays])

    def effects(self) -> tuple[set[Array], set[Array]]:
        const = {p.name for p in self.kernel.declared if p.const}
        if any(array.name in const for array in self.arrays):
            const -= self._found_effects.written  # C++ can cast `const` away
        return set(self.arrays), {array for array in self.arrays if array.name not in const}

    def hidden_effects(self) -> str | None:
        return self._found_effects.hidden

    def blueprint(self) -> Callable[[Mapping[str, Any]], Any]:
        blanks = dict.fromkeys(array.name for array in self.arrays)
        shape = self.grid, self.block, self.shared_bytes
        return partial(_assembled, self.kernel, shape, {**self.args, **blanks})

    def machine_code(self, arch: str) -> MachineCode:
        return self.kernel.module.machine_code(self.kernel, arch)

    def identity(self) -> tuple:
        scalars = [value for value in self._checked if isinstance(value, np.generic)]
        return self.kernel.module.fingerprint, self.block, self.shared_bytes, repr(scalars)

    @property
    def origin(self) -> Location:
        return Location(self.kernel.module.file, 1)

    def prints(self) -> bool:
        return bool(re.search(r"\bprintf\b", without_comments(self.kernel.module.source)))

    @cached_property
    def _places(self) -> list[tensors.Place]:
        return tensors.places_of(self.arrays)

    def prepare(self) -> None:
        """With no GPU there is nothing to load, and only `start` refuses."""
        tensors.require_unmoved(self._places)
        if self._function is not None or (device := self.device) is None:
            return
        cuda, arch = devices.driver(), devices.gpu(device).arch
        image = self.kernel.module.image_of(self.kernel, arch)
        with contexts.current(device), contexts.relaxed():
            unloading.load(image, device)
            function = image.function(self.kernel.symbol, device)

            def ask(name: str) -> int:
                attribute = getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                return devices.checked(cuda.cuFuncGetAttribute(attribute, function))

            if (threads := math.prod(self.block)) > (most := ask("MAX_THREADS_PER_BLOCK")):
                raise LaunchError(
                    f"The block has {threads} threads, and the registers or the launch bounds of "
                    f"{self.kernel.__name__} allow {most}."
                )
            if self.shared_bytes:
                require_shared(self.shared_bytes + ask("SHARED_SIZE_BYTES"), arch)
                image.function(self.kernel.symbol, device, self.shared_bytes)
            self._arguments = images.Arguments([_addressed(v, device) for v in self._checked])
            takes_function = any(each.kind == "function" for each in self.kernel.declared)
            if takes_function or "-rdc=true" in self.kernel.module.options:
                pointers.make_room(device, ask("LOCAL_SIZE_BYTES"))
        self._written, self._shortcut = self.written_tensors(), self.order().shortcut()
        self._function = function

    def start(self, stream: Any = None, **options: Any) -> None:
        if self.device is None:
            raise self._needs_a_gpu()
        self.prepare()
        if 0 in self.grid:
            return
        tensors.note_writes(self._written)
        if stream is None and (stream := self._shortcut()) is None:
            with self.order().entered(keep=[self.kernel]) as handle:
                self._launch(handle)
        else:
            with contexts.current(self.device):
                self._launch(streams.handle_of(stream))

    def loaded(self) -> tuple[Any, images.Arguments]:
        self.prepare()
        return self._function, self._arguments

    def _launch(self, stream: int) -> None:
        shape = self.grid, self.block, self._arguments
        images.launch(self._function, *shape, shared_bytes=self.shared_bytes, stream=stream)

    def _needs_a_gpu(self) -> DeviceError:
        if reason := devices.why_cpu():
            cause = f"{reason}. gl.inspect works without one"
        else:
            cause = f"`{self.arrays[0].name}` is on the host. Move it with gl.asarray"
        return DeviceError(f"A launch of CUDA C++ needs a GPU, but {cause}.")


def _addressed(value: Any, device: int) -> Any:
    """A `gl.cfunc` as its address. Finding that takes a launch, which a capture must not take."""
    if not hasattr(value, "address_on"):
        return value
    if not streams.captures(device):
        return value.address_on(device)
    with devices.cupy().cuda.Stream(non_blocking=True):
        return value.address_on(device)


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


def _assembled(
    kernel: CudaKernel, shape: tuple, args: dict[str, Any], arrays: Mapping[str, Any]
) -> CudaCall:
    return CudaCall(kernel, shape, [arrays.get(name, value) for name, value in args.items()])
