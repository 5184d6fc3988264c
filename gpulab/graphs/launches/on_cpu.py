"""The cpu engine for recorded launches: one after another, on the CPU backend."""

import time
from collections.abc import Sequence

import numpy as np

from gpulab.errors import Error, GraphError
from gpulab.graphs.dag import Dag
from gpulab.graphs.runs import CpuRun
from gpulab.graphs.trace import Trace, from_clock
from gpulab.runtime.call import Call


class CpuLaunches:
    name, reason = "cpu", "Its arrays are in the host's memory."

    def __init__(self, calls: Sequence[Call], dag: Dag, *_: object) -> None:
        self.calls, self.dag = calls, dag

    def launch(self) -> None:
        for task in range(len(self.calls)):
            self.launch_one(task)

    def launch_one(self, task: int) -> None:
        try:
            self.calls[task].start()
        except Exception as error:
            known = error if isinstance(error, Error) else Error(repr(error))
            raise GraphError(
                f"The run ended at {self.dag.describe(task)}: {known.message}", known.location
            ) from (None if known is error else error)

    def start_traced(self, live: bool) -> "_TracedRun":
        return _TracedRun(self)


engine = CpuLaunches


class _TracedRun(CpuRun):
    def __init__(self, engine: CpuLaunches) -> None:
        self._engine, self._stopped = engine, False
        self.stamps = np.zeros((3, len(engine.dag)), "i8")
        self._failure: tuple[int, Error] | None = None
        self.begin(self._work)

    def _work(self) -> None:
        for task in range(len(self._engine.dag)):
            if self._stopped:
                return
            self.stamps[0, task] = time.perf_counter_ns()
            try:
                self._engine.launch_one(task)
            except Error as error:
                self._failure = task, error
                return
            self.stamps[1, task] = time.perf_counter_ns()

    def stop(self) -> None:
        self._stopped = True

    def failure(self) -> tuple[int, Error] | None:
        return self._failure

    def trace(self) -> Trace:
        return Trace(self._engine.dag, "cpu", "cpu", "thread", 1, *from_clock(self.stamps))
