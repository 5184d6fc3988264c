"""The cuda-graph engine: recorded launches as a CUDA graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpulab.backends.cuda import loading, streams
from gpulab.backends.cuda.cuda_graphs import CudaGraph
from gpulab.backends.cuda.functions import Node
from gpulab.backends.cuda.sharing import setting_up
from gpulab.graphs.dag import Dag
from gpulab.graphs.launches.stamped_graph import StampedGraph
from gpulab.graphs.runs import Run
from gpulab.runtime import tensors
from gpulab.runtime.backend import Device
from gpulab.runtime.call import Call


class CudaLaunches:
    name, reason = "cuda-graph", "Its arrays are on the GPU."

    def __init__(self, calls: Sequence[Call], dag: Dag, gpu: Device, held: Any) -> None:
        """`held` is whatever else must outlive the graph's work."""
        self.dag, self.gpu = dag, gpu
        owners = {id(owner): owner for call in calls for owner in call.owners}
        self.order = streams.Order(owners.values(), gpu.index)
        self._shortcut = self.order.shortcut()
        made: list[Any] = [None if 0 in call.grid else call.prepare() for call in calls]
        pairs = list(zip(calls, made, strict=True))
        written = (call.owners[i] for call, code in pairs if code for i in code.written)
        self.written = tensors.distinct(written)
        waits = [part.tolist() for part in np.split(dag.sources, dag.starts[1:])[:-1]]
        loading.unload_dropped(gpu.index)
        with setting_up(gpu.index):
            steps: list[list[Node]] = [code.nodes(call) if code else [] for call, code in pairs]
            self.executable = CudaGraph(steps, waits, held)
        self._stamped = StampedGraph(dag, gpu, steps, waits, self.executable.held)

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

    def start_traced(self, live: bool) -> Run:
        self.gpu.refuse_capture("A traced run", "Run the plan without a trace.")
        slices = self._stamped.slices(live)
        tensors.note_writes(self.written)
        with self.order.entered() as stream:
            return self._stamped.start(slices, stream)


engine = CudaLaunches
