"""`gl.get`: a scheduler for Dask."""

from typing import Any

from gpulab.graphs.graph import Graph


def get(graph: Any, keys: Any, *, engine: str = "auto", **_: Any) -> Any:
    """As `dask.get`, which also gives a tuple for a list of keys. Other schedulers' options pass."""
    return _packed(keys, Graph(graph).compile(keys, engine=engine).run())


def _packed(keys: Any, values: Any) -> Any:
    return tuple(map(_packed, keys, values)) if isinstance(keys, list) else values
