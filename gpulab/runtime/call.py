"""A launch that has not been made yet, and the one point that every launch passes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from gpulab.runtime.arrays import Array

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
        """Makes the launch, past any interceptor."""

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


def _brief(value: Any) -> str:
    return repr(value) if isinstance(value, int | float | str) else f"<{type(value).__name__}>"
