"""A launch that has not been made yet, and the one point that every launch passes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import FunctionType, MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from cuda.tile import DType

from gpulab.errors import CompileError, LaunchError, Location
from gpulab.frontend import pytorch
from gpulab.runtime import tensors
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Device, Executable

if TYPE_CHECKING:
    from gpulab.runtime.tile_call import TileCall

# An interceptor gets each launch in place of the device, and `proceed()` makes it as it was asked.
Interceptor = Callable[["Call", Callable[[], None]], None]

interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


@contextmanager
def intercepted(by: Interceptor | None) -> Iterator[None]:
    """Launches made by this thread go to `by`. With None they go straight to the device."""

    def handle(call: Call, proceed: Callable[[], None]) -> None:
        assert by is not None
        with intercepted(None):
            by(call, proceed)

    token = interceptor.set(by and handle)
    try:
        yield
    finally:
        interceptor.reset(token)


class Effects(NamedTuple):
    """The arrays that a launch may read, and those that it may write."""

    read: set[Array]
    written: set[Array]


class Code(NamedTuple):
    """What a call runs: `settings` are its hints or block size, `functions` its Python code.

    `kernel` is equal for the launches of one kernel, and `identity` for those of one version of it.
    """

    origin: Location
    kernel: Any
    identity: Callable[[], tuple]
    settings: Mapping[str, Any]
    functions: Sequence[FunctionType] = ()


class Call(ABC):
    """A `kernel` with its `grid` and `args`, from `kernel[grid].bind(...)`. Calling it makes the launch.

    >>> from gpulab.examples.softmax import softmax
    >>> softmax[4].bind(np.ones((4, 8)), np.empty((4, 8)), N=8).replace(occupancy=2)()
    """

    kernel: Any
    grid: tuple[int, ...]
    device: Device
    values: tuple  # for each of the kernel's `parameters`
    owners: Sequence[Any]  # the user's object for each of `arrays`
    given_stream: Any = None  # that of the `gl.launch` which an interceptor is handling
    _places: Sequence[tensors.Place] = ()

    @property
    def args(self) -> Mapping[str, Any]:
        """The arguments, by name."""
        return MappingProxyType(dict(zip(self.kernel.parameters, self.values, strict=True)))

    @property
    @abstractmethod
    def arrays(self) -> list[Array]: ...

    @property
    def tiled(self) -> "TileCall | None":
        """The call itself if its kernel is Tile IR, which can be checked, traced and tuned."""
        return None

    @abstractmethod
    def replace(self, **changes: Any) -> Self:
        """The same call with other arguments or hints. A callable grid follows them."""

    @abstractmethod
    def on(self, arrays: Mapping[str, Any]) -> Self:
        """The same launch on other arrays, given by name. Later changes of globals don't reach it.

        On `Array`s that have no owner, it can be pickled and compiled but not launched.
        """

    @abstractmethod
    def code(self) -> Code: ...

    @abstractmethod
    def effects(self) -> Effects: ...

    def hidden_effects(self) -> str | None:
        """How it may reach memory other than its arrays', as in "uses the bare address `p`".

        Such a launch must not be repeated, made on copies, or moved past another.
        """
        return None

    def prints(self) -> bool:
        return False

    @abstractmethod
    def prepare(self) -> Executable:
        """Compiles what the launch needs and checks its arguments, so that errors come now."""

    def keep(self) -> None:
        """Notes its tensors' addresses, so that a later launch can refuse one that has moved."""
        self._places = tensors.places_of(self.arrays)

    def require_unmoved(self) -> None:
        if self._places:
            tensors.require_unmoved(self._places)

    def submit(self, stream: Any = None, options: Any = None, past: bool = False) -> None:
        """The point that every launch passes. With `past`, no interceptor sees it."""
        if (handler := interceptor.get()) is not None and not past:
            self.keep()
            self.given_stream = stream
            return handler(self, partial(self.submit, stream, options, True))
        executable = self.prepare()
        if 0 not in self.grid:
            for place in executable.written:  # first, since a launch on the CPU may fail half way
                pytorch.write_counter()((self.owners[place],))
            executable.launch(self, stream, options)

    def start(self) -> None:
        """Makes the launch, past any interceptor."""
        self.submit(past=True)

    @pytorch.breaks_graph
    def __call__(self) -> None:
        if pytorch.dynamo_is_loaded() and pytorch.is_watched():  # `@uncompiled`, inlined
            pytorch.dynamo.skip_frame()
            return pytorch.unwatched(Call.submit)(self)
        self.submit()

    def __repr__(self) -> str:
        shown = {a.name: f"{a.dtype}{list(a.shape)}" for a in self.arrays}
        listed = (f"{name}={shown.get(name) or _brief(value)}" for name, value in self.args.items())
        return (
            f"<Call {self.kernel.__name__}[{', '.join(map(str, self.grid))}]({', '.join(listed)})>"
        )


def written_tensors(call: Call) -> list[int]:
    """The indices in `call.arrays` of the PyTorch tensors that the launch may write."""
    places = [i for i, array in enumerate(call.arrays) if tensors.is_tensor(array.owner)]
    try:
        written = call.effects().written if places else ()
    except CompileError:  # a kernel that our reader can't follow still runs on a GPU
        return places
    return [place for place in places if call.arrays[place] in written]


def require_call(call: Any, function: str) -> None:
    if not isinstance(call, Call):
        raise LaunchError(
            f"gl.{function} takes a Call, not {'None' if call is None else f'a {type(call).__name__}'}. "
            + getattr(type(call), "HOW_TO_GET_CALLS", "Make one with kernel[grid].bind(...).")
        )


def _brief(value: Any) -> str:
    short = isinstance(value, int | float | str | DType)
    return repr(value) if short else f"<{type(value).__name__}>"
