"""The cuda-graph engine: recorded launches as a CUDA graph.

It is built node by node. A stream capture would be spoilt by any thread that synchronises the
device meanwhile, and cuTile can't capture a launch that takes a list.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpulab.backends.cuda import contexts, devices, lifetimes, streams
from gpulab.backends.cuda.devices import checked
from gpulab.graphs.dag import Dag
from gpulab.graphs.gpu_runs import setting_up
from gpulab.graphs.launches.nodes import Node, nodes_of
from gpulab.runtime import tensors
from gpulab.runtime.call import Call


class Executable:
    """A CUDA graph in which each step waits for the earlier steps that `waits` lists for it.

    A step is a chain of nodes. They, and `held`, outlive this object while its work is in flight.
    """

    def __init__(
        self, steps: Sequence[Sequence[Node]], waits: Sequence[Sequence[int]], held: Any = None
    ) -> None:
        cuda = self._cuda = devices.driver()
        self.held = steps, held
        self.graph = checked(cuda.cuGraphCreate(0))
        self._done = checked(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        made: list[Any] = []
        weakref.finalize(self, _destroy, self.graph, made, self._done, self.held).atexit = False
        early = cuda.CUgraphEdgeData()
        early.type = cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        early.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        last_nodes: list[list[Any]] = []
        for step, sources in zip(steps, waits, strict=True):
            before = list({int(n): n for source in sources for n in last_nodes[source]}.values())
            for node in step:
                plain = [] if node.early else before
                added = checked(
                    cuda.cuGraphAddKernelNode(self.graph, plain, len(plain), node.parameters())
                )
                for source in before if node.early else ():
                    checked(cuda.cuGraphAddDependencies(self.graph, [source], [added], [early], 1))
                before = [added]
            last_nodes.append(before)
        self._handle = checked(cuda.cuGraphInstantiate(self.graph, 0))
        made.append(self._handle)

    def launch(self, stream: int) -> None:
        checked(self._cuda.cuGraphLaunch(self._handle, stream))
        self._cuda.cuEventRecord(self._done, stream)

    def add_to_capture(self, stream: int) -> None:
        """CUDA can't capture the launch of a graph, but takes a copy of it as one node."""
        cuda = self._cuda
        if not any(self.held[0]):
            return
        graph, ends = checked(cuda.cuStreamGetCaptureInfo(stream))[2:4]
        before = [cuda.CUgraphNode(int(node)) for node in ends or ()]
        added = checked(cuda.cuGraphAddChildGraphNode(graph, before, len(before), self.graph))
        replace = cuda.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        plain = [cuda.CUgraphEdgeData()]
        checked(cuda.cuStreamUpdateCaptureDependencies(stream, [added], plain, 1, replace))
        lifetimes.keep(stream, self.held)


def _destroy(graph: Any, executables: list[Any], done: Any, held: Any) -> None:
    """Launches of one executable run in order, so the last one's event covers them all."""
    cuda = devices.driver()
    with contexts.relaxed():
        for executable in executables:
            cuda.cuGraphExecDestroy(executable)
        cuda.cuGraphDestroy(graph)
    lifetimes.keep_until(done, held)


class CudaGraph:
    def __init__(self, calls: Sequence[Call], dag: Dag, device: int, held: Any) -> None:
        """`held` is whatever else must outlive the graph's work."""
        self.dag, self.device = dag, device
        owners = {id(array.owner): array.owner for call in calls for array in call.arrays}
        self.order = streams.Order(owners.values(), device)
        self._shortcut = self.order.shortcut()
        # Views of one tensor share its count of writes.
        written = (t for call in calls if 0 not in call.grid for t in call.written_tensors())
        self.written = list({id(t if t._base is None else t._base): t for t in written}.values())
        self.waits = [part.tolist() for part in np.split(dag.sources, dag.starts[1:])[:-1]]
        with setting_up(device):
            self.steps = [nodes_of(call, device) for call in calls]
            self.executable = Executable(self.steps, self.waits, held)

    def launch(self) -> None:
        tensors.note_writes(self.written)
        if (stream := self._shortcut()) is not None:
            self.executable.launch(stream)
            return
        with self.order.entered() as stream:
            if streams.is_capturing(stream):
                self.executable.add_to_capture(stream)
            else:
                self.executable.launch(stream)
