"""Work whose failure is only a note: the launch that a view is about has succeeded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from gpulab.errors import Error

T = TypeVar("T")


@dataclass(frozen=True)
class Attempt(Generic[T]):
    """`value` is None when `problem` says why there is none."""

    value: T | None = None
    problem: str = ""

    def require(self) -> T:
        if self.value is None:
            raise Error(self.problem)
        return self.value


def attempt(what: str, work: Callable[[], T]) -> Attempt[T]:
    """gpulab's own errors explain themselves. Any other is reported as `what` having failed."""
    try:
        return Attempt(work())
    except Error as error:
        return Attempt(problem=str(error))
    except Exception as error:
        return Attempt(problem=f"{what} failed with {type(error).__name__}: {error}")


def answer(what: str, work: Callable[[], T], give: Callable[[Attempt[T]], None]) -> None:
    """For a page that waits: `give` gets the outcome even if the work is interrupted."""
    try:
        outcome = attempt(what, work)
    except KeyboardInterrupt:
        give(Attempt(problem="Interrupted. Run the cell again, or choose this once more."))
        raise
    give(outcome)
