"""A process with a CUDA context of its own, in which a kernel may crash or hang."""

import atexit
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeVar

from gpulab import forking
from gpulab.errors import Error, LaunchError
from gpulab.frontend import pickling
from gpulab.runtime import backend
from gpulab.runtime.devices import host

T = TypeVar("T")
_START = "import sys; sys.path[:] = sys.argv[2:]; from gpulab.runtime.worker import serve; serve()"


class Timeout(LaunchError):
    """The worker didn't answer in time, and was ended."""


class Fault(LaunchError):
    """The work ended the worker's context, or the worker itself."""


class Worker:
    """Starts at once, in the background. After a fault or a timeout it is no longer `alive`."""

    device: backend.Device | None = None  # the one that is current for its work

    @forking.unforked()
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._log_read = 0
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _START, str(os.getpid()), *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for the parent, which then ends the worker
        )
        self._replies: queue.Queue[Any] = queue.Queue()
        reader = (self._process.stdout, self._replies.put)
        threading.Thread(target=_read_all, args=reader, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(self, function: Callable[..., T], *args: Any, timeout_s: float | None = None) -> T:
        """`function(*args)`, in the worker."""
        try:
            request = pickling.dumps((self.device or host(), function, args))
        except (TypeError, pickle.PicklingError) as error:
            raise LaunchError(f"The kernel can't be sent to the worker process: {error}") from None
        try:
            with suppress(BrokenPipeError):
                _write(self._process.stdin, request)
            reply = self._replies.get(timeout=timeout_s)
        except queue.Empty:
            self.stop()
            raise Timeout(f"The kernel was still running after {timeout_s:.3g} s.") from None
        except BaseException:
            self.stop()
            raise
        if reply is None:
            self.stop()
            raise Fault(f"The worker process died with status {self._process.returncode}.")
        result, failure = pickle.loads(reply)
        if isinstance(failure, Fault):
            self.stop()
        if failure:
            raise failure
        return result

    def output(self) -> str:
        """What the worker and its kernels have printed since the last look."""
        self._log.seek(self._log_read)
        data = self._log.read()
        self._log_read += len(data)
        return data.decode(errors="replace")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()  # type: ignore[union-attr]


class Lease:
    """One caller's exclusive use of the shared worker."""

    _worker: Worker | None = None

    def __init__(self, device: backend.Device | None = None) -> None:
        self.device = device

    @property
    def worker(self) -> Worker:
        """The shared worker. A new one is started if there is none, or if the last has ended."""
        if Lease._worker is None or not Lease._worker.alive:
            Lease._worker = Worker()
        Lease._worker.device = self.device
        return Lease._worker


_turn = forking.Lock()


@contextmanager
def lease(device: backend.Device | None = None) -> Iterator[Lease]:
    with _turn:
        yield Lease(device)


def _disown() -> None:
    """A forked child has no thread that reads the worker's replies, and mustn't take the parent's."""
    Lease._worker = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


@atexit.register
def shut_down() -> None:
    if Lease._worker is not None:
        Lease._worker.stop()


def _write(stream: Any, message: bytes) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _read_all(stream: IO[bytes], deliver: Callable[[bytes | None], None]) -> None:
    with stream, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            deliver(pickle.load(stream))
    deliver(None)


def serve() -> None:
    """The worker's side. It ends with its parent, even in the middle of a kernel."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: queue.Queue[bytes] = queue.Queue()

    def deliver(message: bytes | None) -> None:
        os._exit(0) if message is None else requests.put(message)

    def watch_parent() -> None:
        # A fork of the parent may hold the pipe open.
        while os.name == "nt" or os.getppid() == int(sys.argv[1]):
            time.sleep(0.2)
        os._exit(0)

    threading.Thread(target=_read_all, args=(sys.stdin.buffer, deliver), daemon=True).start()
    threading.Thread(target=watch_parent, daemon=True).start()
    while True:
        reply: tuple[Any, Error | None]
        try:
            device, function, args = pickle.loads(requests.get())
            with device.current():
                reply = function(*args), None
        except Exception as error:
            if cause := backend.fatal_error():
                reply = None, Fault(f"The kernel {cause} on the GPU.")
            else:
                other = LaunchError(f"{type(error).__name__}: {error}")
                reply = None, error if isinstance(error, Error) else other
        function = args = None  # they may hold device memory
        message, reply = pickling.dumps(reply), (None, None)  # and so may an error's frames
        for each in backend.loaded:  # the parent may need what the work has freed
            each.give_memory_back()
        _write(replies, message)
