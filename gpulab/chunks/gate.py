"""Stops work that other threads have queued or begun."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from gpulab.errors import LaunchError


class Gate:
    """Work runs in `with gate:`. `close` lets no more in, and waits for what is inside."""

    def __init__(self) -> None:
        self._changed, self._inside, self._closed = threading.Condition(), 0, False

    def __reduce__(self) -> tuple[type, tuple]:
        return Gate, ()  # another process can't share this one

    def __enter__(self) -> None:
        with self._changed:
            if self._closed:
                raise LaunchError("The write was stopped.")
            self._inside += 1

    def __exit__(self, *_: Any) -> None:
        with self._changed:
            self._inside -= 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._inside)


class GatedPool(ThreadPoolExecutor):
    """A thread pool whose `with` block ends only when its running tasks have.

    A plain pool doesn't wait for a thread that it was starting when Ctrl-C came.
    """

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.gate = Gate()

    def submit(self, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        def gated() -> Any:
            with self.gate:
                return task(*args, **kwargs)

        return super().submit(gated)

    def __exit__(self, *_: Any) -> None:
        self.shutdown(wait=False)
        self.gate.close()
