"""`gl.Graph`."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from numbers import Real
from typing import Any

from gpulab.errors import GraphError
from gpulab.graphs.dag import Dag, brief
from gpulab.graphs.launches import recording
from gpulab.graphs.launches.plan import LaunchPlan
from gpulab.graphs.plan import ENGINES, Plan, flat_keys, refuse_collection
from gpulab.results import Result
from gpulab.runtime.call import Call, intercepted

_TIMEOUT_S = 10.0


class Graph(Result):
    """A graph of small functions, or of kernel launches. `compile` makes a `Plan` that runs it.

    `Graph.record` makes a graph of launches. Only a graph of functions loads Dask and Numba.

    Args:
        tasks: A dict in any form of Dask's spec, or a Dask collection.

    Attributes:
        dependencies: For each key, the set of keys that it needs.
        calls: The recorded Calls, whose keys are 0, 1 and so on. A graph of functions has none.
        dag: The tasks and their edges as arrays, which the view draws.

    Example:
        >>> from operator import add, mul
        >>> graph = gl.Graph({"x": 1.0, "y": (add, "x", 1.0), "z": (mul, "y", 10.0)})
        >>> graph.dependencies["z"], graph.compile("z").run()
        ({'y'}, 20.0)
    """

    calls: Sequence[Call] = ()

    def __init__(self, tasks: Any) -> None:
        from gpulab.graphs.functions.spec import MAX_TASKS

        self._own_keys = None
        if hasattr(type(tasks), "__dask_graph__"):
            keys = tasks.__dask_keys__() if hasattr(type(tasks), "__dask_keys__") else None
            self._own_keys = keys[0] if keys and len(keys) == 1 else keys
            tasks = tasks.__dask_graph__()
        if not isinstance(tasks, Mapping):
            raise GraphError(
                f"A graph is a dict of tasks or a Dask collection, not a {type(tasks).__name__}."
            )
        if len(tasks) > MAX_TASKS:
            raise GraphError(f"The graph has {len(tasks):,} keys, and the limit is {MAX_TASKS:,}.")
        self._tasks = dict(tasks)

    @staticmethod
    @contextmanager
    def record() -> Iterator["Graph"]:
        """Launches that this thread makes inside the block are recorded, not made.

        Anything else in the block, such as a NumPy or CuPy operation, runs at once.

        Returns:
            A context manager that gives the graph. In it, a launch depends on each earlier one that
            shares elements with it, where either writes them.

        Example:
            >>> from gpulab.examples.softmax import softmax
            >>> x, y, z = gl.xp.ones((3, 4, 100), "float32")
            >>> with gl.Graph.record() as graph:
            ...     softmax[4](x, y, N=128)
            ...     softmax[4](y, z, N=128)
            >>> graph.dependencies
            {0: set(), 1: {0}}
            >>> graph.compile().run()
        """
        graph = RecordedGraph()
        token = recording.is_recording.set(True)
        try:
            with intercepted(graph.add):
                yield graph
        finally:
            recording.is_recording.reset(token)

    @property
    def dependencies(self) -> Mapping[Hashable, set[Hashable]]:
        """For each key, the keys that it needs."""
        return self._dependencies

    @cached_property
    def _dependencies(self) -> Mapping[Hashable, set[Hashable]]:
        from gpulab.graphs.functions.spec import dependencies

        return dependencies(self._tasks)

    @property
    def dag(self) -> Dag:
        from gpulab.graphs.functions.spec import dag_of

        return dag_of(self._tasks)

    def compile(
        self,
        keys: Any = None,
        *,
        inputs: Iterable[Hashable] = (),
        engine: str = "auto",
        timeout_s: float = _TIMEOUT_S,
        fuse: bool = False,
        scratch: Sequence[Any] = (),
    ) -> Plan:
        """Compiles what some keys need, and chooses the engine that will run it.

        Args:
            keys: One key or a list of keys. By default they are a collection's own, or else those
                that no task needs.
            inputs: The keys that can take other values in a run. Recorded launches have none.
            engine: "auto", "cpu", "persistent" for functions on a GPU, or "cuda-graph" for launches.
            timeout_s: The watchdog ends a run of functions in which one task takes more seconds.
            fuse: For recorded launches, it merges those that provably give the same arrays as one
                kernel, and on a GPU run faster so. `plan.calls` has the launches that remain.
            scratch: Arrays that only carry values from one recorded launch to another. A run must
                write them before it reads them, and may leave anything in them.

        Returns:
            A `Plan`.

        Example:
            >>> from operator import mul
            >>> gl.Graph({"x": 1.0, "y": (mul, "x", 10.0)}).compile("y", inputs=["x"]).run({"x": 2.0})
            20.0

            >>> from gpulab.examples.softmax import softmax
            >>> x, t, out = (gl.xp.ones((4, 128), "float32") for _ in range(3))
            >>> with gl.Graph.record() as graph:
            ...     softmax[4](x, t, N=128)
            ...     softmax[4](t, out, N=128)
            >>> graph.compile(fuse=True, scratch=[t]).run()  # once merged, they never touch t
        """
        if not isinstance(engine, str) or engine not in ENGINES:
            raise GraphError(f"Unknown engine {brief(engine)}. Use one of {', '.join(ENGINES)}.")
        if not (isinstance(timeout_s, Real) and timeout_s > 0):
            raise GraphError(f"timeout_s must be a positive number, not {brief(timeout_s)}.")
        refuse_collection(inputs)
        if isinstance(inputs, str) or not isinstance(inputs, Iterable):
            raise GraphError(f"`inputs` is a list of keys. Write inputs=[{brief(inputs)}].")
        if not isinstance(fuse, bool):
            raise GraphError(f"`fuse` is True or False, not {brief(fuse)}.")
        if not isinstance(scratch, list | tuple):
            raise GraphError(
                f"`scratch` is a list of arrays, not a {type(scratch).__name__}. Write scratch=[t]."
            )
        return self._plan(keys, flat_keys(list(inputs)), engine, float(timeout_s), fuse, scratch)

    def _plan(
        self,
        keys: Any,
        inputs: list[Hashable],
        engine: str,
        timeout_s: float,
        fuse: bool,
        scratch: Sequence[Any],
    ) -> Plan:
        from gpulab.graphs.functions.plan import FunctionPlan

        if fuse or scratch:
            raise GraphError(
                f"`{'fuse' if fuse else 'scratch'}` is for recorded launches, and this is a graph "
                "of functions."
            )
        if keys is None and (keys := self._own_keys) is None:
            dag = self.dag
            needed = set(dag.sources.tolist())
            ends = {key for number, key in enumerate(dag.keys) if number not in needed}
            keys = [key for key in self._tasks if key in ends]
        try:
            return FunctionPlan(self._tasks, keys, inputs, engine, timeout_s)
        except RecursionError:
            raise GraphError("A value's lists or tuples are nested too deep.") from None

    def __str__(self) -> str:
        return f"Graph of {len(self._tasks):,} key{'s' * (len(self._tasks) != 1)}"


class RecordedGraph(Graph):
    """The `gl.Graph` that `Graph.record` gives. `calls` has its launches, under the keys 0, 1 and so on."""

    calls: list[Call]

    def __init__(self) -> None:
        self.calls = []
        self._conflicts: dict[Any, Any] = {}

    def add(self, call: Call, _: Callable[[], None]) -> None:
        if len(self.calls) >= recording.MAX_LAUNCHES:
            raise GraphError(f"A graph may hold {recording.MAX_LAUNCHES:,} recorded launches.")
        self.calls.append(call)

    @property
    def dependencies(self) -> Mapping[Hashable, set[Hashable]]:
        if len(self._conflicts) != len(self.calls):
            self._conflicts = dict(enumerate(recording.conflicts(self.calls)))
        return self._conflicts

    @property
    def dag(self) -> Dag:
        return recording.launch_dag(self.calls, range(len(self.calls)))

    def _plan(
        self,
        keys: Any,
        inputs: list[Hashable],
        engine: str,
        timeout_s: float,
        fuse: bool,
        scratch: Sequence[Any],
    ) -> Plan:
        if inputs:
            raise GraphError(recording.NO_INPUTS)
        if keys is None:
            return LaunchPlan(self.calls, range(len(self.calls)), engine, fuse, scratch)
        needed: set[Any] = set(flat_keys(keys))
        if missing := needed - self.dependencies.keys():
            raise GraphError(f"The graph has no launch {brief(missing.pop())}.")
        for key in reversed(range(len(self.calls))):
            if key in needed:
                needed |= self.dependencies[key]
        kept = [key for key in range(len(self.calls)) if key in needed]
        return LaunchPlan(self.calls, kept, engine, fuse, scratch)

    def __str__(self) -> str:
        return f"Graph of {len(self.calls):,} recorded launch{'es' * (len(self.calls) != 1)}"
