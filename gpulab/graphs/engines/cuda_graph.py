"""The cuda-graph engine: recorded launches as a CUDA graph."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from gpulab.callbacks import linking
from gpulab.graphs.dag import Dag
from gpulab.graphs.engines.gpu_runs import on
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
                plain = [cuda.CUgraphEdgeData() for _ in nodes]
                checked(
                    cuda.cuStreamUpdateCaptureDependencies(
                        stream.ptr, nodes, plain, len(nodes), replace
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
        self.waits = [part.tolist() for part in np.split(dag.sources, dag.starts[1:])[:-1]]
        with on(device):
            self.executable = Executable([call.start for call in calls], self.waits)

    def stream(self) -> int:
        """The arrays' current stream, which now waits for those of any further libraries."""
        stream = self._stream()
        for other in self._others:
            streams.wait_for(stream, other())
        return stream

    def launch(self) -> None:
        with linking.current(self.device):
            self.executable.launch(stream := self.stream())
            for other in self._others:
                streams.wait_for(other(), stream)
