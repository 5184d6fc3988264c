"""A run that is under way, and the events that tell of it."""

import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpulab import events
from gpulab.errors import Error, GraphError
from gpulab.graphs.dag import Dag
from gpulab.graphs.trace import Trace
from gpulab.measure.results import Result

_SECONDS_BETWEEN_REPORTS = 0.1
_SECONDS_TO_STOP = 30.0


@dataclass(frozen=True, repr=False)
class RunStarted(Result):
    """Displayed, it is a view that follows the run."""

    dag: Dag
    engine: str

    def __str__(self) -> str:
        return f"Running {self.dag}, on the {self.engine} engine."


@dataclass(frozen=True)
class RunProgress:
    """`trace` is the run so far."""

    trace: Trace
    elapsed_ns: int


@dataclass(frozen=True)
class RunEnded:
    """`trace` is None if the run could not start, or the device was lost."""

    trace: Trace | None
    error: str | None


class Run(ABC):
    """Work that an engine has started."""

    @abstractmethod
    def wait(self, seconds: float) -> bool:
        """Whether it has ended, after that long at most."""

    @abstractmethod
    def stop(self) -> None:
        """Asks it to end soon."""

    @abstractmethod
    def trace(self) -> Trace:
        """What has happened so far, if the run is traced."""

    def failure(self) -> tuple[int | None, Error] | None:
        """The task that ended the run early, and why."""
        return None


class ThreadRun(Run):
    """A run on the CPU. `work` has a thread of its own, so that the caller can watch and stop it."""

    def begin(self, work: Callable[[], None]) -> None:
        self._ended = threading.Event()

        def guarded() -> None:
            try:
                work()
            finally:
                self._ended.set()

        threading.Thread(target=guarded, name="gpulab graph", daemon=True).start()

    def wait(self, seconds: float) -> bool:
        return self._ended.wait(seconds)


def stalled(dag: Dag, task: int, timeout_s: float) -> GraphError:
    return GraphError(
        f"The watchdog ended the run: {dag.describe(task)} was still going after {timeout_s:g} s. "
        "If it needs longer, compile with a larger timeout_s."
    )


def announce(dag: Dag, engine: str) -> None:
    """Comes before a live run. In a notebook, a view then follows it."""
    started = RunStarted(dag, engine)
    if (ipython := sys.modules.get("IPython")) and ipython.get_ipython():
        started._ipython_display_()
    events.emit(started)


def finish(run: Run, *, keep: Callable[[Trace], None] | None = None, live: bool = False) -> None:
    """Waits for the run, or stops it on an interrupt. `keep` gets its trace, however it ends."""
    began = time.perf_counter_ns()
    failed, problem = None, None
    try:
        pause = _SECONDS_BETWEEN_REPORTS / 4
        while not run.wait(pause):
            reported = time.perf_counter()
            if live:
                events.emit(RunProgress(run.trace(), time.perf_counter_ns() - began))
            # A report takes the GIL from a run on the CPU, so a slow one comes less often.
            pause = max(_SECONDS_BETWEEN_REPORTS, 20 * (time.perf_counter() - reported))
        if failure := run.failure():
            failed = failure[0]
            raise failure[1]
    except BaseException as error:
        problem = explanation(error)
        if not isinstance(error, Error):
            run.stop()
            run.wait(_SECONDS_TO_STOP)
        raise
    finally:
        if keep:
            keep(replace(run.trace(), failed=failed, error=problem))


def explanation(error: BaseException) -> str:
    return "Interrupted." if isinstance(error, KeyboardInterrupt) else str(error)
