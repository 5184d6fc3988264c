"""`gl.Graph`."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from gpulab.errors import GraphError
from gpulab.graphs import recording
from gpulab.graphs.dag import Dag, brief
from gpulab.graphs.launch_plan import LaunchPlan
from gpulab.graphs.plan import ENGINES, Plan
from gpulab.measure.results import Result
from gpulab.runtime.call import Call, intercepted


class Graph(Result):
    """A graph of small functions, in any form of Dask's spec. `Graph.record` makes one of launches."""

    calls: Sequence[Call] = ()

    @staticmethod
    @contextmanager
    def record() -> Iterator["Graph"]:
        """Launches that this thread makes inside the block are recorded, not made."""
        graph = RecordedGraph()
        token = recording.is_recording.set(True)
        try:
            with intercepted(graph.add):
                yield graph
        finally:
            recording.is_recording.reset(token)


class RecordedGraph(Graph):
    calls: list[Call]

    def __init__(self) -> None:
        self.calls = []
        self._dependencies: dict[Hashable, set[Hashable]] = {}

    def add(self, call: Call, _: Callable[[], None]) -> None:
        if len(self.calls) >= recording.MAX_LAUNCHES:
            raise GraphError(f"A graph may hold {recording.MAX_LAUNCHES:,} recorded launches.")
        self.calls.append(call)

    @property
    def dependencies(self) -> Mapping[Hashable, set[Hashable]]:
        if len(self._dependencies) != len(self.calls):
            self._dependencies = dict(enumerate(map(set, recording.conflicts(self.calls))))
        return self._dependencies

    @property
    def dag(self) -> Dag:
        return recording.launch_dag(self.calls, range(len(self.calls)))

    def compile(self, keys: Any = None, *, engine: str = "auto") -> Plan:
        return LaunchPlan(self.calls, range(len(self.calls)), engine)
