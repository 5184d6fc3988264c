"""Long jobs say what they are doing, and whoever shows it listens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count


@dataclass(frozen=True)
class Event:
    """`job` is the same in all the events of one run, search or write, and in no others."""

    job: int = field(default=0, kw_only=True, compare=False)


Listener = Callable[[Event], None]

_listeners: list[Listener] = []
_jobs = count(1)


def new_job() -> int:
    return next(_jobs)


def subscribe(listener: Listener) -> Callable[[], None]:
    """Calls `listener` with each event, on the job's thread. Returns a function to unsubscribe."""
    if listener not in _listeners:
        _listeners.append(listener)
    return lambda: _listeners.remove(listener)


def emit(event: Event) -> None:
    for listener in list(_listeners):
        listener(event)
