"""`gl.kernel`, `k[grid](...)` and `gl.launch`."""

import functools
import inspect
import pickle
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cuda.tile as ct

from gpulab.errors import CompileError, LaunchError
from gpulab.frontend import cutile, hinting, keywords, pickling, pytorch
from gpulab.frontend.build import Build
from gpulab.frontend.grids import GridLike
from gpulab.frontend.pytorch import uncompiled
from gpulab.runtime.forms import Forms
from gpulab.runtime.tile_call import TileCall


class Kernel(ct.kernel):
    """A cuTile kernel that also runs on NumPy arrays. `function` may be a `ct.kernel`; `hints` are cuTile's.

    >>> @gl.kernel
    ... def double(x, out):
    ...     ct.store(out, (ct.bid(0),), 2 * ct.load(x, (ct.bid(0),), (4,)))
    >>> double[2](np.ones(8), np.empty(8))  # launches 2 blocks; double[2].bind(...) gives a Call
    """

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
        hints = hinting.checked(hints)
        try:
            super().__init__(function, **hints)
        except (TypeError, ValueError, NameError) as error:
            raise CompileError(f"{function.__name__}: {error}") from None
        self.function, self.hints = function, cutile.hints_of(self)
        self.__name__, self.__doc__ = function.__name__, function.__doc__
        self.annotations = cutile.annotations_of(self)
        self.parameters = tuple(inspect.signature(function).parameters)
        self.forms = Forms(self.parameters, self.annotations)
        self.order = keywords.orderer(function, self.parameters)
        self._build: Build | None = None
        self._hinted: WeakValueDictionary[str, Kernel] = WeakValueDictionary()

    def __getitem__(self, grid: GridLike) -> "Launcher":
        launcher = Launcher()  # an __init__ would double the cost
        launcher.kernel, launcher.grid = self, grid
        return launcher

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise LaunchError(f"A kernel needs a grid: write {self.__name__}[grid](...).")

    def __repr__(self) -> str:
        hints = "".join(f", {name}={value!r}" for name, value in self.hints.items())
        return f"<Kernel {self.__name__}({', '.join(self.parameters)}){hints}>"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return _unpickled, (pickling.dumps(self.build().frozen.function), hinting.plain(self.hints))

    def replace_hints(self, **hints: Any) -> "Kernel":
        key = repr(hints)  # live calls with these hints share a kernel, and what it has compiled
        return self._hinted.get(key) or self._hinted.setdefault(key, Kernel(self, **hints))

    def hints_for(self, arch: str) -> dict[str, Any]:
        return {name: cutile.for_target(value, arch) for name, value in self.hints.items()}

    def pinned(self) -> "Kernel":
        """A copy of the kernel that keeps the present values of its globals."""
        if (build := self.build()).pinned is None:
            pinned = Kernel(build.frozen.function, **self.hints)
            pinned.build().made, pinned.build().pinned = build.made, pinned
            build.pinned = pinned
        return build.pinned

    def build(self) -> Build:
        """The kernel as its globals and helpers stand now."""
        if self._build is None or self._build.stale():
            self._build = Build(self.function, self.hints)
        return self._build

    def ordered(self, args: tuple, kwargs: dict[str, Any]) -> tuple:
        """The arguments in the order of the parameters."""
        try:
            return self.order(*args, **kwargs)
        except TypeError:
            return keywords.ordered(self.function, args, kwargs)


class Launcher:
    """A kernel with a grid."""

    __slots__ = ("grid", "kernel")
    kernel: Kernel
    grid: GridLike

    @pytorch.breaks_graph
    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if pytorch.dynamo_is_loaded() and pytorch.is_watched():  # `@uncompiled`, inlined
            pytorch.dynamo.skip_frame()
            return self.bind(*args, **kwargs)()
        kernel = self.kernel
        try:
            values = kernel.order(*args, **kwargs)
        except TypeError:
            values = keywords.ordered(kernel.function, args, kwargs)
        TileCall(kernel, self.grid, values, False).submit()

    @uncompiled
    def bind(self, /, *args: Any, **kwargs: Any) -> TileCall:
        """The same launch as a `gl.Call`, not yet made, as in `gl.check(add[4].bind(a, b, out))`."""
        return TileCall(self.kernel, self.grid, self.kernel.ordered(args, kwargs))


kernel = Kernel
_wrappers: WeakKeyDictionary[ct.kernel, Kernel] = WeakKeyDictionary()


def as_kernel(kernel: Any) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if not isinstance(kernel, ct.kernel):
        cure = (
            "Pass its `.kernel`." if hasattr(kernel, "kernel") else "Decorate it with @gl.kernel."
        )
        raise LaunchError(f"Expected a kernel, not a {type(kernel).__name__}. {cure}")
    if kernel not in _wrappers:
        _wrappers[kernel] = Kernel(kernel)
    return _wrappers[kernel]


@uncompiled
def launch(
    stream: Any,
    grid: GridLike,
    kernel: ct.kernel,
    kernel_args: Sequence[Any],
    /,
    *,
    programmatic_dependent_launch: bool = False,
) -> None:
    """`ct.launch` for any backend: it runs `kernel[grid](*kernel_args)`, and returns None.

    A `stream` of None is the arrays' current one. `programmatic_dependent_launch` is as in `ct.launch`.
    >>> from gpulab.examples.softmax import softmax
    >>> gl.launch(None, (4,), softmax, (gl.xp.ones((4, 8)), gl.xp.empty((4, 8)), 8))
    """
    if not isinstance(kernel_args, tuple | list):
        raise LaunchError(
            f"The kernel's arguments go in a tuple, not a {type(kernel_args).__name__}."
        )
    options = {"programmatic_dependent_launch": True} if programmatic_dependent_launch else None
    wrapped, kept = as_kernel(kernel), pytorch.dynamo_is_loaded() and pytorch.is_watched()
    TileCall(wrapped, grid, wrapped.ordered(tuple(kernel_args), {}), kept).submit(stream, options)


def _unpickled(function: bytes, hints: dict[str, Any]) -> Kernel:
    return Kernel(pickle.loads(function), **hinting.from_plain(hints))
