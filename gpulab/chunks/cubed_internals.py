"""Every use of Cubed's internals. tests/test_store_internals.py holds each to its meaning."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any


def run_tasks_through(run: Callable[..., Any], started: Any) -> int:
    """Makes each task a call of `run(task, *args, **kwargs)`, and gives the number of tasks.

    `started` is the event of `Callback.on_compute_start`.
    """
    nodes = [node for _, node in started.dag.nodes(data=True) if "primitive_op" in node]
    for node in nodes:
        task = partial(run, node["pipeline"].function)
        node["pipeline"] = replace(node["pipeline"], function=task)
    return sum(node["primitive_op"].num_tasks for node in nodes)
