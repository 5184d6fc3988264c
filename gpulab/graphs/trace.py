"""When and where each task of a run ran."""

import json
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import heappop, heappush
from typing import Any

import numpy as np

from gpulab.graphs.dag import Dag, brief
from gpulab.results import Result, clock_of, duration

NEVER = -1


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Result):
    """When and where each task of a run ran. `plan.run(trace=True)` leaves it in `plan.trace`.

    Its arrays follow `keys`, and what has not happened is -1. A task's number is its place in `keys`.

    Attributes:
        keys: The tasks' keys. Data and aliases are not tasks.
        start_ns, end_ns: Each task's times in ns, counted from the first task's start.
        durations_ns: Each task's time in ns, or 0 if it didn't end.
        span_ns: The whole run's time in ns.
        worker: The number of the worker that ran each task.
        worker_kind: "SM", "stream" or "thread".
        engine, device: The engine's name, and "cpu" or the GPU's name.
        capacity: The number of tasks that the engine could run at once.
        done: The number of tasks that ended.
        critical_path: The keys of the chain of dependent tasks whose times add up to the most.
            `critical_tasks` has their numbers.
        bound: One sentence on what bounds the run: the path, the width or the scheduler.
        error, failed: Why the run ended early, and the number of the task at fault. Either may be None.
        stopped_ns: When the run ended, if that was in the middle of a task, and else 0.
        value_of: Gives a finished task's value by its number. It may be None.
        dag: The tasks and their edges as arrays, which the view draws.

    Example:
        >>> from operator import mul
        >>> plan = gl.Graph({"x": 1.0, "y": (mul, "x", 10.0), "z": (mul, "y", 10.0)}).compile("z")
        >>> plan.run(trace=True)
        100.0
        >>> plan.trace.done, plan.trace.critical_path
        (2, ['y', 'z'])
    """

    dag: Dag
    engine: str
    device: str
    worker_kind: str
    capacity: int  # the number of tasks that the engine could run at once
    start_ns: np.ndarray
    end_ns: np.ndarray
    worker: np.ndarray
    value_of: Callable[[int], Any] | None = None  # by a finished task's number
    failed: int | None = None  # a task's number
    error: str | None = None
    stopped_ns: int = 0  # when a run ended, if that was in the middle of a task

    def __post_init__(self) -> None:
        for column in (self.start_ns, self.end_ns, self.worker):
            column.flags.writeable = False

    @property
    def keys(self) -> Sequence[Hashable]:
        return self.dag.keys

    @property
    def done(self) -> int:
        return int(np.count_nonzero(self.end_ns != NEVER))

    @property
    def span_ns(self) -> int:
        return int(max(self.end_ns.max(initial=0), self.start_ns.max(initial=0), self.stopped_ns))

    @cached_property
    def durations_ns(self) -> np.ndarray:
        return np.where(self.end_ns == NEVER, 0, self.end_ns - self.start_ns)

    @cached_property
    def critical_tasks(self) -> list[int]:
        """The numbers of the tasks of `critical_path`."""
        starts, sources = self.dag.starts.tolist(), self.dag.sources.tolist()
        # Of paths that the clock can't tell apart, the one with more tasks wins.
        lengths = (self.durations_ns + 1e-3).tolist()
        before = [NEVER] * len(lengths)
        for task, (first, last) in enumerate(zip(starts, starts[1:], strict=False)):  # noqa: RUF007
            if first < last:
                before[task] = longest = max(sources[first:last], key=lengths.__getitem__)
                lengths[task] += lengths[longest]
        finished = np.flatnonzero(self.end_ns != NEVER).tolist()
        path, task = [], max(finished, key=lengths.__getitem__, default=NEVER)
        while task != NEVER:
            path.append(task)
            task = before[task]
        return path[::-1]

    @property
    def critical_path(self) -> list[Hashable]:
        """The keys, in order, of the chain of dependent tasks whose times add up to the most."""
        return [self.keys[task] for task in self.critical_tasks]

    @property
    def bound(self) -> str:
        """One sentence on what bounds the run: the path, the width or the scheduler."""
        if self.done < len(self.dag):
            return f"The run stopped after {self.done:,} of {len(self.dag):,} tasks."
        if not self.span_ns:
            return "The run was too short for the clock to show what bounds it."
        path = self.durations_ns[self.critical_tasks].sum() / self.span_ns
        width = self.durations_ns.sum() / self.capacity / self.span_ns
        if max(path, width) < 0.5:
            return (
                f"The scheduler bounds this run: the critical path fills only {path:.0%} of it, "
                f"and the engine spends {width:.0%} of its capacity inside tasks."
            )
        if path >= width:
            return (
                f"The path bounds this run: {len(self.critical_tasks):,} tasks that wait for "
                f"one another fill {path:.0%} of it."
            )
        return (
            f"The width bounds this run: the engine runs {self.capacity:,} at a time, "
            f"and is {width:.0%} busy."
        )

    def to_chrome(self, path: str | os.PathLike) -> None:
        """Writes the finished tasks to the file `path`, in Chrome's trace format, which Perfetto opens.

        Example:
            >>> from operator import mul
            >>> plan = gl.Graph({"x": 1.0, "y": (mul, "x", 10.0)}).compile("y")
            >>> plan.run(trace=True)
            10.0
            >>> plan.trace.to_chrome("trace.json")
        """
        finished = np.flatnonzero(self.end_ns != NEVER)
        starts, ends = self.start_ns[finished], self.end_ns[finished]
        # The slices of one track must not overlap, and an SM runs many tasks at once.
        workers, tracks = self.worker[finished], np.zeros(len(finished), int)
        events: list[dict] = []
        for worker in np.unique(workers).tolist():
            own = workers == worker
            tracks[own] = packed(starts[own], ends[own])
            name = {"name": f"{self.worker_kind} {worker}"}
            events.append({"ph": "M", "name": "process_name", "pid": worker + 1, "args": name})
        threads = np.unique(workers * (len(finished) + 1) + tracks, return_inverse=True)[1]
        threads += workers.max(initial=0) + 2  # past the processes' numbers
        columns = (column.tolist() for column in (finished, starts, ends, workers, threads))
        events += [
            {
                "ph": "X",
                "name": self.dag.name(task),
                "ts": start / 1e3,
                "dur": (end - start) / 1e3,
                "pid": worker + 1,
                "tid": thread,
                "args": {"key": brief(self.keys[task])},
            }
            for task, start, end, worker, thread in zip(*columns, strict=True)
        ]
        text = json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)

    def __str__(self) -> str:
        where = clock_of(self.device).where
        head = f"{self.dag}: {duration(self.span_ns / 1e3)} {where}, by the {self.engine} engine."
        return " ".join(filter(None, [head, self.bound, self.error]))


def packed(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For each interval, the lowest lane that is free at its start."""
    order, lanes = np.argsort(starts, kind="stable"), []
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for start, end in zip(starts[order].tolist(), ends[order].tolist(), strict=True):
        while busy and busy[0][0] <= start:
            heappush(free, heappop(busy)[1])
        lanes.append(lane := heappop(free) if free else len(busy))
        heappush(busy, (end, lane))
    return np.array(lanes, int)[np.argsort(order)]


def from_clock(stamps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A trace's columns, from rows of starts, ends and workers in which a time of 0 is none."""
    starts, ends, workers = stamps[:3].copy()
    started = starts != 0
    origin = starts[started].min() if started.any() else 0
    return (
        np.where(started, starts - origin, NEVER),
        np.where(started & (ends != 0), ends - origin, NEVER),
        np.where(started, workers, NEVER),
    )
