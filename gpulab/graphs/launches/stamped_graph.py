"""Traces recorded launches on a GPU: a second CUDA graph, with nodes that read the clock.

CUDA can't stop a graph. So a live run is cut into slices, which a thread feeds to the GPU.
"""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from gpulab.backends.cuda import linking
from gpulab.backends.cuda.cuda_graphs import CudaGraph, feed
from gpulab.backends.cuda.functions import Function, Node
from gpulab.backends.cuda.sharing import pinned_words, setting_up
from gpulab.errors import Error, GraphError
from gpulab.graphs.dag import Dag
from gpulab.graphs.runs import ThreadRun
from gpulab.graphs.trace import NEVER, Trace, from_clock, packed
from gpulab.runtime.backend import Device

_SLICE_NS = 40_000_000
# These size the slices, in launches, until a run has shown how long the launches take.
_MAX_SLICES, _MIN_SLICE = 32, 8


class StampedGraph:
    def __init__(
        self, dag: Dag, gpu: Device, steps: list[list[Node]], waits: list[list[int]], held: Any
    ) -> None:
        self.dag, self.gpu, self._steps, self._waits, self._held = dag, gpu, steps, waits, held
        self._order = np.argsort(self.dag.levels, kind="stable")
        self._slices: dict[tuple[int, ...], list[CudaGraph]] = {}
        self._timed_cuts: tuple[int, ...] | None = None

    @cached_property
    def stamps(self) -> np.ndarray:
        """In host memory, so that they outlast a launch that crashes."""
        return pinned_words(3 * len(self.dag)).reshape(3, len(self.dag))

    def slices(self, live: bool) -> list[CudaGraph]:
        """The graphs to launch in turn: one, unless the run is `live`.

        A live run is cut by the count of launches, until a whole traced run has timed them. From
        then on it is cut every `_SLICE_NS`.
        """
        count, ends = len(self.dag), self.stamps[1]
        if self._timed_cuts is None and count and ends.all():
            periods = np.maximum.accumulate(ends[self._order] - self.stamps[0].min()) // _SLICE_NS
            self._timed_cuts = tuple(np.flatnonzero(np.diff(periods)) + 1)
        cuts = self._timed_cuts if live else ()
        if cuts is None:
            size = max(count // _MAX_SLICES, _MIN_SLICE)
            cuts = tuple(range(size, count, size))
        if cuts not in self._slices:
            with setting_up(self.gpu.index):
                self._slices[cuts] = [self._slice(p.tolist()) for p in np.split(self._order, cuts)]
        return self._slices[cuts]

    def start(self, slices: list[CudaGraph], stream: int) -> "_StampedRun":
        self.stamps[:] = 0
        return _StampedRun(self, slices, stream)

    def _slice(self, tasks: Sequence[int]) -> CudaGraph:
        places, waits = {task: place for place, task in enumerate(tasks)}, self._waits
        followers = np.bincount(self.dag.sources, minlength=len(self.dag))
        # Along a chain, one node marks an end and the next start.
        heirs = {
            waits[task][0]: task
            for task in tasks
            if len(waits[task]) == 1 and waits[task][0] in places and followers[waits[task][0]] == 1
        }
        marked, stamp = set(heirs.values()), partial(_stamp, self.gpu)
        start, end = (lambda task, row=row: self.stamps[row, task:].ctypes.data for row in (0, 1))

        def step(task: int) -> list[Node]:
            own, second = self._steps[task], start(heirs[task]) if task in heirs else end(task)
            first = [] if task in marked else [stamp(start(task), start(task), early=False)]
            return [*first, *own, stamp(end(task), second, early=bool(own))]

        inner = [[places[source] for source in waits[task] if source in places] for task in tasks]
        return CudaGraph(list(map(step, tasks)), inner, (self.stamps, self._held))


@cache
def _stamper(gpu: Device) -> Function:
    image = linking.build(linking.packaged(__package__, "stamp.cu"), arch=gpu.arch, file="stamp.cu")
    return Function(image.function("stamp", gpu.index), "qq")


def _stamp(gpu: Device, first: int, second: int, *, early: bool) -> Node:
    early = early and int(gpu.arch.removeprefix("sm_")) >= 90
    return Node(_stamper(gpu), (1,), (first, second), early=early)


class _StampedRun(ThreadRun):
    def __init__(self, owner: StampedGraph, slices: Sequence[CudaGraph], stream: int) -> None:
        self._dag, self._stamps, self._gpu = owner.dag, owner.stamps, owner.gpu
        self._stopped = False
        self._crash: Error | None = None
        self.begin(partial(self._feed, slices, stream))

    def _feed(self, slices: Sequence[CudaGraph], stream: int) -> None:
        try:
            with self._gpu.current():
                feed(slices, stream, lambda: self._stopped)
        except Error as error:
            self._crash = error

    def stop(self) -> None:
        self._stopped = True

    def failure(self) -> tuple[int | None, Error] | None:
        if self._crash is None:
            return None
        running = np.flatnonzero((self._stamps[0] != 0) & (self._stamps[1] == 0)).tolist()
        suspects = " or ".join(map(self._dag.describe, running[:4])) or "a launch"
        error = GraphError(f"The run ended at {suspects}: {self._crash.message}")
        return (running[0] if running else None), error

    def trace(self) -> Trace:
        starts, ends, lanes = from_clock(self._stamps)
        # CUDA doesn't say which of its streams took a node: launches that overlap get a lane each.
        begun = starts != NEVER
        lanes[begun] = packed(starts[begun], np.where(ends == NEVER, 2**62, ends)[begun])
        name, capacity = self._gpu.name, int(lanes.max(initial=0)) + 1
        return Trace(self._dag, "cuda-graph", name, "stream", capacity, starts, ends, lanes)
