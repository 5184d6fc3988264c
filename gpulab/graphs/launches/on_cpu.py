"""The cpu engine for recorded launches, on the CPU backend. Long ones may run side by side."""

import heapq
import threading
import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from gpulab import cores
from gpulab.errors import Error, GraphError
from gpulab.graphs import runs
from gpulab.graphs.dag import Dag
from gpulab.graphs.trace import Trace, from_clock
from gpulab.runtime.call import Call

_MAX_THREADS = 4  # a launch holds the GIL between NumPy's operations
_SHORTEST_NS = 2e6  # launches that are shorter on average only get in each other's way
_LONGEST_NS = 2e9  # an interrupt has to wait for a launch on another thread


class _Pace:
    """Chooses the number of threads, by a trial.

    A plan's first run has one thread. If its launches were long, the second run has several and the
    third has one again. Later runs take the faster way.
    """

    def __init__(self, dag: Dag) -> None:
        self._width, self._worth_a_trial, self._runs_alone = dag.width, False, 0
        self._best_ns: dict[bool, int] = {}  # by whether the run had several threads

    def threads(self) -> int:
        if not self._worth_a_trial:
            return 1
        if True in self._best_ns and (
            self._runs_alone < 2 or self._best_ns[True] >= self._best_ns[False]
        ):
            return 1
        return min(cores.count(), self._width, _MAX_THREADS)

    def note(self, threads: int, starts: np.ndarray, ends: np.ndarray) -> None:
        """Of a run that has come to its end."""
        if self._width < 2:
            return
        span, shared = int(ends.max() - starts.min()), threads > 1
        self._best_ns[shared] = min(span, self._best_ns.get(shared, span))
        if not shared:
            self._runs_alone += 1
            times = ends - starts
            self._worth_a_trial = times.mean() >= _SHORTEST_NS and times.max() <= _LONGEST_NS


class CpuLaunches:
    name, reason = "cpu", "Its arrays are in the host's memory."

    def __init__(self, calls: Sequence[Call], dag: Dag, *_: object) -> None:
        self.calls, self.dag, self.pace = calls, dag, _Pace(dag)

    def launch(self) -> None:
        if (threads := self.pace.threads()) > 1:
            runs.finish(_LaunchRun(self, threads))
            return
        clock = np.full(len(self.calls) + 1, time.perf_counter_ns())
        for task in range(len(self.calls)):
            self.launch_one(task)
            clock[task + 1] = time.perf_counter_ns()
        self.pace.note(1, clock[:-1], clock[1:])

    def launch_one(self, task: int) -> None:
        try:
            self.calls[task].start()
        except Exception as error:
            known = error if isinstance(error, Error) else Error(repr(error))
            raise GraphError(
                f"The run ended at {self.dag.describe(task)}: {known.message}", known.location
            ) from (None if known is error else error)

    def start_traced(self, live: bool) -> runs.Run:
        return _LaunchRun(self, self.pace.threads())


engine = CpuLaunches


class _LaunchRun(runs.CpuRun):
    """Each thread takes the earliest launch that is ready, so one thread keeps the recorded order."""

    def __init__(self, engine: CpuLaunches, threads: int) -> None:
        self._engine, self._threads, dag = engine, threads, engine.dag
        self.stamps = np.zeros((3, len(dag)), "i8")
        self._failure: tuple[int, Error] | None = None
        self._followers: list[list[int]] = [[] for _ in range(len(dag))]
        for source, target in zip(dag.sources.tolist(), dag.targets.tolist(), strict=True):
            self._followers[source].append(target)
        self._needs = np.diff(dag.starts).tolist()
        self._ready = [task for task, count in enumerate(self._needs) if not count]
        self._left, self._stopped, self._change = len(dag), False, threading.Condition()
        first, *helpers = (partial(self._work, thread) for thread in range(threads))
        self.begin(first, helpers)

    def _take(self) -> int | None:
        with self._change:
            self._change.wait_for(lambda: self._ready or self._stopped or not self._left)
            return heapq.heappop(self._ready) if self._ready and not self._stopped else None

    def _work(self, thread: int) -> None:
        try:
            while (task := self._take()) is not None:
                self.stamps[2, task], self.stamps[0, task] = thread, time.perf_counter_ns()
                try:
                    self._engine.launch_one(task)
                except Error as error:
                    self._failure = self._failure or (task, error)
                    return
                self.stamps[1, task] = time.perf_counter_ns()
                self._release(task)
        finally:
            self.stop()

    def _release(self, task: int) -> None:
        with self._change:
            for follower in self._followers[task]:
                self._needs[follower] -= 1
                if not self._needs[follower]:
                    heapq.heappush(self._ready, follower)
            self._left -= 1
            if not self._left:
                self._engine.pace.note(self._threads, self.stamps[0], self.stamps[1])
            self._change.notify_all()

    def stop(self) -> None:
        with self._change:
            self._stopped = True
            self._change.notify_all()

    def failure(self) -> tuple[int, Error] | None:
        return self._failure

    def trace(self) -> Trace:
        where = "cpu", "cpu", "thread", self._threads
        return Trace(self._engine.dag, *where, *from_clock(self.stamps))
