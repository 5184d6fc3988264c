"""CUDA graphs, built node by node.

A stream capture would be spoilt by any thread that synchronises the device meanwhile.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gpulab.backends.cuda import contexts, driver, lifetimes
from gpulab.backends.cuda.driver import checked
from gpulab.backends.cuda.functions import Node, set_shape


class CudaGraph:
    """A CUDA graph in which each step waits for the earlier steps that `waits` lists for it.

    A step is a chain of nodes. They, and `held`, outlive this object while its work is in flight.
    """

    def __init__(
        self, steps: Sequence[Sequence[Node]], waits: Sequence[Sequence[int]], held: Any = None
    ) -> None:
        cuda = self._cuda = driver.api()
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
                added = _added(self.graph, node, plain)
                for source in before if node.early else ():
                    checked(cuda.cuGraphAddDependencies(self.graph, [source], [added], [early], 1))
                before = [added]
            last_nodes.append(before)
        self._handle = checked(cuda.cuGraphInstantiate(self.graph, 0))
        made.append(self._handle)

    def launch(self, stream: int) -> None:
        checked(self._cuda.cuGraphLaunch(self._handle, stream or None))
        self._cuda.cuEventRecord(self._done, stream or None)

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
    cuda = driver.api()
    with contexts.relaxed():
        for executable in executables:
            cuda.cuGraphExecDestroy(executable)
        cuda.cuGraphDestroy(graph)
    lifetimes.keep_until(done, held)


def _added(graph: Any, node: Node, after: list[Any]) -> Any:
    cuda, packed = driver.api(), node.function.packed()
    packed.fill(*node.words)
    given = cuda.CUDA_KERNEL_NODE_PARAMS()
    given.func, given.kernelParams = node.function.handle, packed.address
    set_shape(given, node.grid, node.function.shape)
    return checked(cuda.cuGraphAddKernelNode(graph, after, len(after), given))


def feed(graphs: Sequence[CudaGraph], stream: int, stopped: Callable[[], bool]) -> None:
    """Launches the graphs in turn until `stopped()`, and waits for them.

    Only one is queued behind the one that runs: the GPU never idles, and a stop comes soon.
    """
    cuda = driver.api()
    ends = [checked(cuda.cuEventCreate(0)) for _ in range(2)]
    for number, graph in enumerate(graphs):
        checked(cuda.cuEventSynchronize(ends[number % 2]))
        if stopped():
            break
        graph.launch(stream)
        checked(cuda.cuEventRecord(ends[number % 2], stream))
    for event in ends:
        checked(cuda.cuEventSynchronize(event))
        cuda.cuEventDestroy(event)
