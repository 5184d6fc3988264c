"""Finds the store that a lazy array was computed from, so that a new store can be chunked like it."""

import weakref
from typing import Any

from gpulab.runtime.describing import library_of

# By the name of a Dask array whose tasks `gl.from_zarr` chose. That array's graph keeps the entry.
readers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def source_of(array: Any) -> Any:
    """The Zarr array, if this one still has the chunks that `gl.from_zarr` chose for that."""
    if library_of(array) != "dask":
        return None
    found = filter(None, map(readers.get, array.dask.layers))
    return next((reader.array for reader in found if reader.tasks == array.chunks), None)
