"""Every use of Dask's and distributed's internals.

tests/test_dask_internals.py holds each to its meaning.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import dask.threaded
from dask import _task_spec as nodes
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.core import literal
from dask.delayed import _swap
from dask.system import CPU_COUNT

from gpulab.runtime.describing import library_of

_CONTAINERS = nodes.List, nodes.Tuple, nodes.Dict


def opened(item: Any) -> tuple[str, Any]:
    """What a part of a graph in the form of `dask.Task` is, and what it holds.

    "key"    the key that it refers to
    "data"   the value
    "items"  list, tuple or dict, and the items. A dict's names and values take turns.
    "call"   the function, its arguments and its keywords
    "fused"  the inner tasks by key, the result's key, and the parts that they name, by those names
    """
    if isinstance(item, nodes.TaskRef):
        return "key", item.key
    if not isinstance(item, nodes.GraphNode):
        return "data", item
    if isinstance(item, nodes.Alias):
        return "key", item.target
    if isinstance(item, nodes.DataNode):
        return "data", item.value
    if item.func is nodes._execute_subgraph:
        inner, result, names, *given = item.args
        return "fused", (inner, result, dict(zip(names, given, strict=True)))
    if type(item) in _CONTAINERS:
        return "items", (item.klass, item.args)
    if item.func is nodes._identity_cast and item.kwargs["typ"] in (list, tuple):
        return "items", (item.kwargs["typ"], item.args)
    return "call", (item.func, item.args, item.kwargs)


def is_reflection(function: Any) -> bool:
    """Whether `function(f, a, b)` is `f(b, a)`, as in the task for `1 - delayed(x)`."""
    return function is _swap


def is_quotation(function: Any) -> bool:
    """Whether `function()` only gives data that would otherwise be read as a task."""
    return type(function) is literal


def empty_chunk(array: Any) -> Any:
    """Of the same class and dtype as a Dask array's chunks. Nothing is computed."""
    from dask.array.utils import meta_from_array

    return meta_from_array(array)


def client() -> Any:
    """The dask.distributed client that would run a computation now, if there is one."""
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if library_of(owner) == "distributed" else None


def own_threads(collections: Sequence[Any]) -> int:
    """How many threads Dask's own pool would compute these on, or 0 if they would run elsewhere."""
    threaded = get_scheduler(collections=collections) is dask.threaded.get
    if not threaded or dask.config.get("pool", None):
        return 0
    return dask.config.get("num_workers", None) or CPU_COUNT


def callbacks_with(after_task: Callable[[Hashable], None]) -> list[tuple]:
    """For `compute(callbacks=...)`: those that the user has set, and one for this computation alone.

    One that is set by `with Callback(...)` goes to whichever thread computes next.
    """
    return [*Callback.active, (None, None, None, lambda key, *_: after_task(key), None)]


def scheduler_knows(cluster: Any, keys: Sequence[Hashable]) -> bool:
    """Whether it has yet to forget any of these."""
    return cluster.run_on_scheduler(_knows, keys)


def workers_are_busy(cluster: Any, span_id: str) -> bool:
    """Whether a task of this span is waiting or running on a worker, though it may be cancelled."""
    return any(cluster.run(_is_busy, span_id, on_error="ignore").values())


def _knows(keys: Sequence[Hashable], dask_scheduler: Any) -> bool:
    return any(key in dask_scheduler.tasks for key in keys)


def _is_busy(span_id: str, dask_worker: Any) -> bool:
    idle = ("memory", "error", "released", "forgotten")
    tasks = dask_worker.state.tasks.values()
    return any(task.span_id == span_id and task.state not in idle for task in tasks)
