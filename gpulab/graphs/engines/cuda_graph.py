"""The cuda-graph engine: recorded launches as a CUDA graph."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from importlib.resources import files
from typing import Any

import numpy as np

from gpulab.errors import Error, GraphError
from gpulab.graphs.dag import Dag
from gpulab.graphs.engines.gpu_runs import GpuRun, pinned_words
from gpulab.graphs.trace import NEVER, Trace, from_clock, packed
from gpulab.runtime import devices, streams
from gpulab.runtime.call import Call
from gpulab.runtime.devices import checked

# A step puts its work into the stream whose handle it gets.
Step = Callable[[int], None]


class Executable:
    """A CUDA graph in which each step waits for the earlier steps that `waits` lists for it."""

    def __init__(self, steps: Sequence[Step], waits: Sequence[Sequence[int]]) -> None:
        cuda, stream = devices.driver(), devices.cupy().cuda.Stream(non_blocking=True)
        # Relaxed, since a kernel's first launch loads its code.
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        replace = cuda.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        checked(cuda.cuStreamBeginCapture(stream.ptr, mode))
        try:
            last_nodes: list[list[int]] = []
            for step, sources in zip(steps, waits, strict=True):
                handles = {node for source in sources for node in last_nodes[source]}
                nodes = [cuda.CUgraphNode(handle) for handle in handles]
                checked(
                    cuda.cuStreamUpdateCaptureDependencies(
                        stream.ptr, nodes, None, len(nodes), replace
                    )
                )
                step(stream.ptr)
                ends = checked(cuda.cuStreamGetCaptureInfo(stream.ptr))[3]
                last_nodes.append([int(node) for node in ends or ()])
        finally:
            ended = cuda.cuStreamEndCapture(stream.ptr)
            if not ended[0]:
                weakref.finalize(self, cuda.cuGraphDestroy, ended[1]).atexit = False
        self.graph = checked(ended)
        self._handle = checked(cuda.cuGraphInstantiate(self.graph, 0))
        weakref.finalize(self, cuda.cuGraphExecDestroy, self._handle).atexit = False
        self._launch = cuda.cuGraphLaunch

    def launch(self, stream: int) -> None:
        checked(self._launch(self._handle, stream))


class CudaGraph:
    def __init__(self, calls: Sequence[Call], dag: Dag, device: int) -> None:
        self.calls, self.dag, self.device = calls, dag, device
        owners = (array.owner for call in calls for array in call.arrays)
        self._stream, *self._others = streams.current_streams(owners, device)
        self._waits = [part.tolist() for part in np.split(dag.sources, dag.starts[1:])[:-1]]
        with devices.cupy().cuda.Device(device):
            self.executable = Executable([call.start for call in calls], self._waits)

    def launch(self, executable: Executable | None = None) -> int:
        """On the arrays' current stream, which it returns."""
        stream = self._stream()
        for other in self._others:
            streams.wait_for(stream, other())
        (executable or self.executable).launch(stream)
        for other in self._others:
            streams.wait_for(other(), stream)
        return stream

    def start_traced(self) -> "_TracedRun":
        stamps, executable = self._traced
        stamps[:] = 0
        return _TracedRun(self, self.launch(executable), stamps)

    @cached_property
    def _traced(self) -> tuple[np.ndarray, Executable]:
        """A second graph, with a node that reads the clock on each side of each launch."""
        count = len(self.dag)
        # In host memory, so that they outlast a launch that crashes.
        stamps = pinned_words(3 * count).reshape(3, count)
        starts, ends = (
            stamps[row].ctypes.data + 8 * np.arange(count, dtype="u8") for row in (0, 1)
        )
        followers = np.bincount(self.dag.sources, minlength=count)
        # Along a chain, one node marks an end and the next start.
        heirs = {
            sources[0]: task
            for task, sources in enumerate(self._waits)
            if len(sources) == 1 and followers[sources[0]] == 1
        }
        marked = set(heirs.values())

        def step(task: int, stream: int) -> None:
            if task not in marked:
                _stamp(stream, starts[task], starts[task])
            self.calls[task].start(stream)
            _stamp(stream, ends[task], starts[heirs[task]] if task in heirs else ends[task])

        with devices.cupy().cuda.Device(self.device):
            return stamps, Executable([partial(step, task) for task in range(count)], self._waits)


@cache
def _stamp_kernel() -> Any:
    return devices.cupy().RawKernel((files(__package__) / "stamp.cu").read_text(), "stamp")


def _stamp(stream: int, first: np.uint64, second: np.uint64) -> None:
    with devices.cupy().cuda.ExternalStream(stream):
        _stamp_kernel()((1,), (1,), (first, second))


class _TracedRun(GpuRun):
    def __init__(self, engine: CudaGraph, stream: int, stamps: np.ndarray) -> None:
        super().__init__(engine.device, stream)
        self._engine, self._stamps = engine, stamps
        self._crash: Error | None = None

    def wait(self, seconds: float) -> bool:
        try:
            return super().wait(seconds)
        except Error as error:
            self._crash = error
            return True

    def stop(self) -> None:
        """A CUDA graph runs to its end."""

    def failure(self) -> tuple[int | None, Error] | None:
        if self._crash is None:
            return None
        running = np.flatnonzero((self._stamps[0] != 0) & (self._stamps[1] == 0)).tolist()
        suspects = " or ".join(map(self._engine.dag.describe, running[:4])) or "a launch"
        error = GraphError(f"The run ended at {suspects}: {self._crash.message}")
        return (running[0] if running else None), error

    def trace(self) -> Trace:
        starts, ends, lanes = from_clock(self._stamps)
        # CUDA doesn't say which of its streams took a node: launches that overlap get a lane each.
        begun = starts != NEVER
        lanes[begun] = packed(starts[begun], np.where(ends == NEVER, 2**62, ends)[begun])
        name, capacity = devices.gpu(self.device).name, int(lanes.max(initial=0)) + 1
        return Trace(self._engine.dag, "cuda-graph", name, "stream", capacity, starts, ends, lanes)
