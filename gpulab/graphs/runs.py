"""A run that is under way, and the events that tell of it."""

import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpulab import events
from gpulab.errors import Error, GraphError
from gpulab.graphs.dag import Dag
from gpulab.graphs.trace import NEVER, Trace
from gpulab.results import Result

_SECONDS_BETWEEN_REPORTS = 0.1
_SECONDS_TO_STOP = 30.0
_SECONDS_ALONE = 100e-6


@dataclass(frozen=True, repr=False)
class RunStarted(Result, events.Event):
    """Displayed, it is a view that follows the run."""

    dag: Dag
    engine: str

    def __str__(self) -> str:
        return f"Running {self.dag}, on the {self.engine} engine."


@dataclass(frozen=True)
class RunProgress(events.Event):
    """`trace` is the run so far."""

    trace: Trace
    elapsed_ns: int


@dataclass(frozen=True)
class RunEnded(events.Event):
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

    def elapsed_ns(self, began_ns: int) -> int:
        """The time on the trace's axis, now or when the run ended. Waiting began at `began_ns`."""
        return time.perf_counter_ns() - began_ns


class ThreadRun(Run):
    """`work` has a thread of its own, so that the caller can watch and stop it."""

    _ended_ns = 0

    def begin(self, work: Callable[[], None], helpers: Sequence[Callable[[], None]] = ()) -> None:
        """Starts `work`. Each of `helpers` gets a thread too, once `wait` finds the run going on.

        The run ends when all that have started have returned. `work` mustn't need a helper.
        """
        self._ended, self._counting = threading.Event(), threading.Lock()
        self._working, self._helpers = 1, list(helpers)
        threading.Thread(target=self._do, args=(work,), name="gpulab graph", daemon=True).start()

    def _do(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            with self._counting:
                self._working -= 1
                if not self._working:
                    self._ended_ns = time.perf_counter_ns()
                    self._ended.set()

    def _help(self, work: Callable[[], None]) -> None:
        with self._counting:
            if not self._working:
                return
            self._working += 1
        self._do(work)

    def wait(self, seconds: float) -> bool:
        if self._helpers and not self._ended.wait(_SECONDS_ALONE):
            while self._helpers and not self._ended.is_set():
                work = self._helpers.pop(0)
                threading.Thread(
                    target=self._help, args=(work,), name="gpulab graph", daemon=True
                ).start()
        return self._ended.wait(seconds)


class CpuRun(ThreadRun):
    """If it is traced, `stamps` has rows of starts, ends and workers, by `time.perf_counter_ns`."""

    stamps: np.ndarray

    def elapsed_ns(self, began_ns: int) -> int:
        # The thread may compile its loop for seconds before the first task starts.
        first = int(self.stamps[0, :1].sum())
        return first and (self._ended_ns or time.perf_counter_ns()) - first


def stalled(dag: Dag, task: int, timeout_s: float) -> GraphError:
    return GraphError(
        f"The watchdog ended the run: {dag.describe(task)} was still going after {timeout_s:g} s. "
        "If it needs longer, compile with a larger timeout_s."
    )


def overflowed(dag: Dag, task: int, stack_bytes: int, cure: str) -> GraphError:
    return GraphError(
        f"The run ended at {dag.describe(task)}: its recursion has filled {stack_bytes:,} B of "
        f"stack, and may have no end. If it has one: {cure}."
    )


def announce(dag: Dag, engine: str) -> int:
    """Comes before a live run, and gives its job's id. In a notebook, a view then follows it."""
    started = RunStarted(dag, engine, job=events.new_job())
    if (ipython := sys.modules.get("IPython")) and ipython.get_ipython():
        started._ipython_display_()
    events.emit(started)
    return started.job


def finish(run: Run, *, keep: Callable[[Trace], None] | None = None, job: int = 0) -> None:
    """Waits for the run, or stops it on an interrupt. `keep` gets its trace, however it ends.

    A live run has a `job`, from `announce`.
    """
    began = time.perf_counter_ns()
    failed, problem = None, None
    try:
        pause = _SECONDS_BETWEEN_REPORTS / 4
        while not run.wait(pause):
            reported = time.perf_counter()
            if job:
                events.emit(RunProgress(run.trace(), run.elapsed_ns(began), job=job))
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
            elapsed, trace = run.elapsed_ns(began), run.trace()
            cut_short = (
                problem is not None and (trace.end_ns[trace.start_ns != NEVER] == NEVER).any()
            )
            keep(
                replace(trace, failed=failed, error=problem, stopped_ns=elapsed if cut_short else 0)
            )


def explanation(error: BaseException) -> str:
    return "Interrupted." if isinstance(error, KeyboardInterrupt) else str(error)
