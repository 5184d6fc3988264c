"""Long jobs say what they are doing, and whoever shows it listens."""

from collections.abc import Callable

Listener = Callable[[object], None]

_listeners: list[Listener] = []


def subscribe(listener: Listener) -> Callable[[], None]:
    """Calls `listener` with each event, on the job's thread. Returns the way to stop."""
    if listener not in _listeners:
        _listeners.append(listener)
    return lambda: _listeners.remove(listener)


def emit(event: object) -> None:
    for listener in list(_listeners):
        listener(event)
