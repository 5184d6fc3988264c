"""`gl.kernel`, `k[grid](...)` and `gl.launch`."""

import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import cuda.tile as ct

from gpulab.backends.cuda import contexts, lifetimes, streams
from gpulab.errors import CompileError, LaunchError
from gpulab.frontend import cutile, pickling
from gpulab.runtime import tensors
from gpulab.runtime.arrays import NarrowArray
from gpulab.runtime.build import Build
from gpulab.runtime.call import interceptor
from gpulab.runtime.grids import GridLike, sizes_of
from gpulab.runtime.tile_call import HINTS, TileCall, launch_failure

_MAX_ROUTES = 4096


class Kernel(ct.kernel):
    """A cuTile kernel that also runs on NumPy arrays. Takes a function or a `ct.kernel`, and hints."""

    def __new__(cls, function: Any = None, /, **hints: Any) -> Any:
        if function is None:
            return functools.partial(cls, **hints)
        return super().__new__(cls, function)

    def __init__(self, function: Any = None, /, **hints: Any) -> None:
        if isinstance(function, ct.kernel):
            function, hints = cutile.function_of(function), cutile.hints_of(function) | hints
        if not isinstance(function, FunctionType):
            raise CompileError(
                f"A kernel is made from a function, not a {type(function).__name__}."
            )
        for name, value in hints.items():
            if name not in HINTS:
                raise CompileError(f"Unknown hint `{name}`. The hints are {', '.join(HINTS)}.")
            if not isinstance(value, int | ct.ByTarget | None):
                raise CompileError(f"The hint `{name}` must be an int, not {value!r}.")
        try:
            super().__init__(function, **hints)
        except (TypeError, ValueError, NameError) as error:
            raise CompileError(f"{function.__name__}: {error}") from None
        self.function, self.hints = function, cutile.hints_of(self)
        self.__name__, self.__doc__ = function.__name__, function.__doc__
        self._signature = inspect.signature(function)
        self.parameters = tuple(self._signature.parameters)
        self.annotations = cutile.annotations_of(self)
        constants = [i for i, annotation in enumerate(self.annotations) if annotation.constant]
        self._constants_of = itemgetter(*constants) if constants else len
        self._build: Build | None = None

    def __getitem__(self, grid: GridLike) -> "Launcher":
        return Launcher(self, grid)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise LaunchError(f"A kernel needs a grid: write {self.__name__}[grid](...).")

    def __repr__(self) -> str:
        hints = "".join(f", {name}={value!r}" for name, value in self.hints.items())
        return f"<Kernel {self.__name__}({', '.join(self.parameters)}){hints}>"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        hints = {
            name: cutile.by_target_keywords(value) if isinstance(value, ct.ByTarget) else value
            for name, value in self.hints.items()
        }
        return _unpickled, (pickling.dumps(self.build().frozen.function), hints)

    def replace_hints(self, **hints: Any) -> "Kernel":
        return Kernel(self, **hints)

    def hints_for(self, arch: str) -> dict[str, Any]:
        return {name: cutile.for_target(value, arch) for name, value in self.hints.items()}

    def pinned(self) -> "Kernel":
        """The kernel as it stands now, whatever becomes of its globals."""
        build = self.build()
        pinned = Kernel(build.frozen.function, **self.hints)
        pinned.build().share(build)
        return pinned

    def build(self) -> Build:
        """The kernel as its globals and helpers stand now."""
        if self._build is None or self._build.stale():
            self._build = Build(self.function, self.hints)
        return self._build

    def ordered(self, args: tuple, kwargs: dict[str, Any]) -> tuple:
        """The arguments in the order of the parameters."""
        if len(args) + len(kwargs) == len(self.parameters):
            try:
                return (*args, *map(kwargs.__getitem__, self.parameters[len(args) :]))
            except KeyError:
                pass
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise LaunchError(f"{self.__name__}({', '.join(self.parameters)}): {error}.") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def launch(self, stream: Any, grid: Any, values: tuple, options: dict[str, Any]) -> None:
        """GPU arguments laid out like ones that were checked before go straight to cuTile."""
        handler, build = interceptor.get(), self._build
        if build is None or build.stale():
            build = self.build()
        routes = build.routes
        layout: tuple | None
        try:
            layout = (self._constants_of(values), *[_LAYOUTS[type(v)](v) for v in values])
            route = routes.get(layout)
        except (KeyError, RuntimeError, TypeError):
            layout = route = None
        if handler is None and route is not None:
            dispatcher, shortcut, stand_ins, scalars, written, device = route
            if scalars:
                stand_ins = list(stand_ins)
                for place in scalars:
                    stand_ins[place] = values[place]
                stand_ins = tuple(stand_ins)
            sizes = sizes_of(grid(dict(zip(self.parameters, values))) if callable(grid) else grid)  # noqa: B905
            if 0 in sizes:
                return
            try:
                current = shortcut()
                handle = current if stream is None else streams.handle_of(stream)
                if current is not None and handle == current:
                    ct.launch(handle, sizes, dispatcher, stand_ins, **options)
                elif current is not None and not streams.is_capturing(handle):
                    with contexts.current(device):
                        ct.launch(handle, sizes, dispatcher, stand_ins, **options)
                        lifetimes.keep(handle, values)
                else:
                    arrays = (v for v in values if not isinstance(v, int | float))
                    with streams.Order(arrays, device).entered(stream) as handle:
                        ct.launch(handle, sizes, dispatcher, stand_ins, **options)
            except Exception as error:
                TileCall(self, grid, values)  # its checks give the better message, if they have one
                raise launch_failure(error) from None
            if written:
                tensors.note_writes([values[place] for place in written])
            return
        call = TileCall(self, grid, values)
        if handler is not None:
            call.given_stream = stream
            handler(call, functools.partial(call.launch, stream, **options))
            return
        call.launch(stream, **options)
        if call.route and call.arrays:
            _learn_layouts()
            if len(routes) >= _MAX_ROUTES:
                routes.clear()
            # 0.0 equals -0.0, so a constant float zero can't be part of a key.
            pairs = zip(values, self.annotations, strict=True)
            if layout and not any(type(v) is float and not v for v, a in pairs if a.constant):
                routes[layout] = tuple(call.route)  # a plain tuple is quicker to unpack


class Launcher:
    """A kernel with a grid."""

    __slots__ = ("grid", "kernel")

    def __init__(self, kernel: Kernel, grid: GridLike) -> None:
        self.kernel, self.grid = kernel, grid

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        kernel = self.kernel
        kernel.launch(None, self.grid, kernel.ordered(args, kwargs), {})

    def bind(self, /, *args: Any, **kwargs: Any) -> TileCall:
        """The same launch, not yet made."""
        return TileCall(self.kernel, self.grid, self.kernel.ordered(args, kwargs))


kernel = Kernel
_wrappers: WeakKeyDictionary[ct.kernel, Kernel] = WeakKeyDictionary()


def as_kernel(kernel: Any) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if not isinstance(kernel, ct.kernel):
        raise LaunchError(
            f"Expected a kernel, not a {type(kernel).__name__}. Decorate it with @gl.kernel."
        )
    if kernel not in _wrappers:
        _wrappers[kernel] = Kernel(kernel)
    return _wrappers[kernel]


def launch(
    stream: Any,
    grid: GridLike,
    kernel: ct.kernel,
    kernel_args: Sequence[Any],
    /,
    *,
    programmatic_dependent_launch: bool = False,
) -> None:
    """`ct.launch` for both backends. A `stream` of None is the arrays' current one."""
    if not isinstance(kernel_args, tuple | list):
        raise LaunchError(
            f"The kernel's arguments go in a tuple, not a {type(kernel_args).__name__}."
        )
    wrapped = as_kernel(kernel)
    options = {"programmatic_dependent_launch": True} if programmatic_dependent_launch else {}
    wrapped.launch(stream, grid, wrapped.ordered(tuple(kernel_args), {}), options)


def _unpickled(function: bytes, hints: dict[str, Any]) -> Kernel:
    hints = {k: ct.ByTarget(**v) if isinstance(v, dict) else v for k, v in hints.items()}
    return Kernel(pickle.loads(function), **hints)


# By type: all that the checks and the compiled code depend on, but for a constant's value.
_LAYOUTS: dict[type, Callable[[Any], Any]] = {bool: type, int: type, float: type}


def _learn_layouts() -> None:
    """Adds the array types of the libraries that are in use."""
    if cupy := sys.modules.get("cupy"):
        _LAYOUTS[cupy.ndarray] = attrgetter("data.ptr", "shape", "strides", "dtype")
        _LAYOUTS[NarrowArray] = attrgetter("bits.data.ptr", "shape", "bits.strides", "dtype")
    if torch := sys.modules.get("torch"):
        _LAYOUTS[torch.Tensor] = _LAYOUTS[torch.nn.Parameter] = _tensor_layout


def _tensor_layout(t: Any) -> tuple:
    """Only a complex tensor can be lazily conjugated, and no kernel takes one."""
    return t.data_ptr(), t.shape, t.stride(), t.dtype, t.is_cuda, t.is_neg()
