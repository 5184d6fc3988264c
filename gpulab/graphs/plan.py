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
    """A graph that is ready to run. `Graph.compile` makes it.

    `run` runs it once. A plan of functions also has `map` for arrays of inputs, and `iterate` for
    many steps. A plan of recorded launches has those that a run makes in `calls`.

    Attributes:
        engine: What runs it: "persistent", "cuda-graph" or "cpu".
        reason: Why that engine does.
        trace: The last `Trace` that was taken, or None.
        summary: The plan's size, engine and reason, as text.
        dag: Its tasks and their edges as arrays, which the view draws.

    Example:
        >>> from operator import mul
        >>> plan = gl.Graph({"x": 1.0, "y": (mul, "x", 10.0)}).compile("y", engine="cpu")
        >>> plan.engine, plan.run()
        ('cpu', 10.0)
    """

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
        """Runs the graph once.

        Args:
            inputs: Values for this run, by key, for any of the `inputs` that it was compiled with.
                They keep their types: an int may stand for a float, but not the reverse.
            trace: Whether to record the run, as a `Trace` in `plan.trace`.
            live: Whether to record it and also show it, in a notebook, while it runs.

        Returns:
            The value of the plan's key, or a list for a list of keys. Recorded launches give None.

        Example:
            >>> from operator import mul
            >>> plan = gl.Graph({"x": 1.0, "y": (mul, "x", 10.0)}).compile("y", inputs=["x"])
            >>> plan.run(), plan.run({"x": 2.0})
            (10.0, 20.0)
        """

    def map(self, inputs: Mapping[Hashable, Any]) -> Any:
        """Runs the whole graph of functions for each element of the input arrays.

        Args:
            inputs: Arrays or numbers by key, with at least one array. The arrays broadcast, and
                choose the device.

        Returns:
            An array of the broadcast shape for the plan's key, or a list for a list of keys.

        Example:
            >>> from operator import mul
            >>> plan = gl.Graph({"x": 1.0, "y": (mul, "x", 10.0)}).compile("y", inputs=["x"])
            >>> plan.map({"x": gl.xp.arange(3.0)}).tolist()
            [0.0, 10.0, 20.0]
        """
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
        """Runs the graph of functions for many steps, in one launch.

        Args:
            steps: The number of steps.
            inputs: The first step's values, by key. An array among them starts one simulation for
                each of its elements.
            feed: For an input, the key whose value it takes after each step.
            streams: For an input, its value at each step: an array of the shape `(steps,)`, which all
                simulations share, or `(steps, simulations)`.
            keep: "all", or "last" for only the last step, with no axis for the steps.

        Returns:
            An array of each key's values, of the shape `(steps,)` or `(steps, simulations)`.

        Example:
            >>> from operator import mul
            >>> graph = gl.Graph({"x": 1.0, "gain": 1.0, "next": (mul, "x", "gain")})
            >>> plan = graph.compile("next", inputs=["x", "gain"])
            >>> plan.iterate(3, feed={"x": "next"}, streams={"gain": [2.0, 3.0, 4.0]}).tolist()
            [2.0, 6.0, 24.0]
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
