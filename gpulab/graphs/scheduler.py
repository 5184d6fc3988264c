"""`gl.get`: a scheduler for Dask."""

from typing import Any

from gpulab.graphs.graph import Graph


def get(graph: Any, keys: Any, *, engine: str = "auto", **_: Any) -> Any:
    """A scheduler for Dask, as `dask.get` is. It builds a plan on each call, and runs it.

    Options that are meant for other schedulers are accepted, and ignored.

    Args:
        graph: What `gl.Graph` takes: a dict of tasks, or a Dask collection.
        keys: One key, or a list of keys. Lists may nest.
        engine: As in `Graph.compile`.

    Returns:
        The key's value, or a tuple for a list of keys.

    Example:
        >>> import dask
        >>> from operator import mul
        >>> gl.get({"x": 1.0, "y": (mul, "x", 10.0)}, ["x", "y"])
        (1.0, 10.0)
        >>> dask.delayed(mul)(2.0, 10.0).compute(scheduler=gl.get)
        20.0
    """
    return _packed(keys, Graph(graph).compile(keys, engine=engine).run())


def _packed(keys: Any, values: Any) -> Any:
    return tuple(map(_packed, keys, values)) if isinstance(keys, list) else values
