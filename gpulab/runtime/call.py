"""A launch that has not been made yet, and the one point that every launch passes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from gpulab.backends.cuda.streams import Order, handle_of, is_capturing
from gpulab.errors import CompileError, LaunchError
from gpulab.runtime.arrays import Array
from gpulab.runtime.tensors import is_tensor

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


class Call(ABC):
    """A kernel with its grid and arguments. Calling it makes the launch."""

    kernel: Any
    grid: tuple[int, ...]
    given_stream: Any = None  # that of the `gl.launch` which an interceptor is handling

    @property
    @abstractmethod
    def args(self) -> Mapping[str, Any]:
        """The arguments, by name."""

    @abstractmethod
    def replace(self, **changes: Any) -> Self:
        """The same call with other arguments or hints. A callable grid follows them."""

    @property
    @abstractmethod
    def device(self) -> int | None:
        """The index of the GPU that it runs on. None is the CPU."""

    @property
    @abstractmethod
    def arrays(self) -> list[Array]: ...

    @abstractmethod
    def effects(self) -> tuple[set[Array], set[Array]]:
        """The arrays that it may read, and those that it may write."""

    def hidden_effects(self) -> str | None:
        """How it may reach memory other than its arrays', as in "uses the bare address `p`".

        Such a launch must not be repeated, made on copies, or moved past another.
        """
        return None

    def written_tensors(self) -> list[Any]:
        """The PyTorch tensors that it may write, for `tensors.note_writes`."""
        if not any(is_tensor(array.owner) for array in self.arrays):
            return []
        return [array.owner for array in self._written_arrays() if is_tensor(array.owner)]

    def _written_arrays(self) -> list[Array]:
        try:
            return list(filter(self.effects()[1].__contains__, self.arrays))
        except CompileError:  # a kernel that our reader can't follow still runs on a GPU
            return self.arrays

    def order(self) -> Order:
        """The streams that a launch on a GPU concerns."""
        assert self.device is not None
        return Order((array.owner for array in self.arrays), self.device)

    def is_captured(self) -> bool:
        """Whether a launch now would go into a CUDA graph. Nothing may then wait for it."""
        if self.device is None:
            return False
        given = self.given_stream
        return is_capturing(self.order().stream() if given is None else handle_of(given))

    @abstractmethod
    def blueprint(self) -> Callable[[Mapping[str, Any]], Self]:
        """The call without its arrays: it can be pickled, and takes them by name to make a call."""

    def on(self, replacements: Mapping[str, Any]) -> Self:
        """The same call and grid, with these in place of the arrays of those names."""
        return self.blueprint()({a.name: replacements.get(a.name, a.owner) for a in self.arrays})

    @abstractmethod
    def prepare(self) -> None:
        """Compiles what the launch needs and checks its arguments, so that errors come now."""

    @abstractmethod
    def start(self, stream: Any = None, **options: Any) -> None:
        """Makes the launch, past any interceptor, by the rule of `streams.Order`.

        With a `stream`, it is only queued there: the caller sees to order and lifetimes.
        """

    def __call__(self) -> None:
        handler = interceptor.get()
        if handler is None:
            self.start()
        else:
            handler(self, self.start)

    def __repr__(self) -> str:
        shown = {a.name: f"{a.dtype}{list(a.shape)}" for a in self.arrays}
        listed = (f"{name}={shown.get(name) or _brief(value)}" for name, value in self.args.items())
        return (
            f"<Call {self.kernel.__name__}[{', '.join(map(str, self.grid))}]({', '.join(listed)})>"
        )


def require_call(call: Any, function: str) -> None:
    if not isinstance(call, Call):
        raise LaunchError(
            f"gl.{function} takes a Call, not {'None' if call is None else f'a {type(call).__name__}'}. "
            "Make one with kernel[grid].bind(...)."
        )


def _brief(value: Any) -> str:
    return repr(value) if isinstance(value, int | float | str) else f"<{type(value).__name__}>"
