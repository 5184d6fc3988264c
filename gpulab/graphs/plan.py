"""`gl.Plan`: a graph that is ready to run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from gpulab import events
from gpulab.errors import GraphError
from gpulab.graphs import runs
from gpulab.graphs.dag import Dag, brief
from gpulab.graphs.functions.values import dask_collection
from gpulab.graphs.trace import Trace
from gpulab.results import Result

ENGINES = ("auto", "persistent", "cuda-graph", "cpu")


class Plan(Result, ABC):
    """Made by `Graph.compile`. `reason` says why `engine` runs it; `trace` is the last one taken."""

    dag: Dag
    engine: str
    reason: str
    trace: Trace | None = None

    @abstractmethod
    def run(
        self,
        inputs: Mapping[Hashable, Any] | None = None,
        *,
        trace: bool = False,
        live: bool = False,
    ) -> Any:
        """The values of the plan's keys. `trace` records the run, and `live` also shows it."""

    def map(self, inputs: Mapping[Hashable, Any]) -> Any:
        """Runs the whole graph for each element of the input arrays."""
        raise GraphError("map needs a graph of functions, and this one holds recorded launches.")

    def iterate(
        self,
        steps: int,
        inputs: Mapping[Hashable, Any] | None = None,
        *,
        feed: Mapping[Hashable, Hashable] | None = None,
        streams: Mapping[Hashable, Any] | None = None,
        keep: str = "all",
    ) -> Any:
        """Runs the graph `steps` times in one launch, and gives an array of each key's values.

        `inputs` are those of the first step. An array among them starts one simulation for each
        of its elements, and the results then have the shape `(steps, simulations)`.
        `feed` gives, for an input, the key whose value it takes after each step.
        `streams` gives, for an input, its value at each step: an array of the shape `(steps,)`,
        which all simulations share, or `(steps, simulations)`.
        `keep="last"` returns only the last step, with no axis for the steps.

            plan.iterate(1000, feed={"q": "next"}, streams={"clk": wave})
            plan.iterate(250, {"spot": spots}, feed={"spot": "next"}, streams={"z": noise})
        """
        raise GraphError(
            "iterate needs a graph of functions, and this one holds recorded launches."
        )

    def _traced(self, start: Callable[[], runs.Run], live: bool) -> None:
        if not live:
            runs.finish(start(), keep=self._keep)
            return
        before = self.trace
        job = runs.announce(self.dag, self.engine)
        try:
            runs.finish(start(), keep=self._keep, job=job)
        except BaseException as error:
            taken = None if self.trace is before else self.trace
            events.emit(runs.RunEnded(taken, runs.explanation(error), job=job))
            raise
        events.emit(runs.RunEnded(self.trace, None, job=job))

    def _keep(self, trace: Trace) -> None:
        self.trace = trace

    @property
    def summary(self) -> str:
        return f"Plan of {self.dag}, on the {self.engine} engine. {self.reason}"

    def __str__(self) -> str:
        return self.summary


def refuse_collection(key: Any) -> None:
    if what := dask_collection(key):
        cure = "Give its `.key`" if what.endswith("Delayed") else "Give a key of the graph"
        raise GraphError(f"A {what} is no key. {cure}.")


def flat_keys(keys: Any) -> list[Hashable]:
    """Lists may nest. A tuple is one key."""
    if isinstance(keys, list):
        return [key for each in keys for key in flat_keys(each)]
    refuse_collection(keys)
    try:
        hash(keys)
    except TypeError:
        raise GraphError(f"{brief(keys)} is no key. Give one key, or a list of keys.") from None
    return [keys]
