"""Checks the arrays that a lazy operation is given, and makes them lazy."""

import math
from importlib import import_module
from typing import Any

import numpy as np

from gpulab.errors import LaunchError
from gpulab.runtime.describing import library_of, require_dtype
from gpulab.runtime.masks import unmasked


def require_array(array: Any, label: str, cure: str = "") -> None:
    """`label` starts a sentence. `cure` is for something that is no array at all."""
    if not hasattr(array, "shape") or not hasattr(array, "dtype"):
        raise LaunchError(f"{label} is a {type(array).__name__}, not an array. {cure}".rstrip())
    if library_of(array) == "torch":
        raise LaunchError(
            f"{label} is a PyTorch tensor. Convert it with gl.to_numpy or gl.asarray."
        )
    require_dtype(label.strip("`").lower(), np.dtype(array.dtype).name)
    if any(map(math.isnan, array.shape)):
        raise LaunchError(f"{label} has chunks of unknown size. Call .compute_chunk_sizes().")


def lazy_input(library: Any, array: Any, label: str, like: Any = None, chunks: Any = "auto") -> Any:
    """`library` is `on_dask` or `on_cubed`. Masked values are refused, now or in their chunk."""
    if library_of(array) == "zarr":
        array = import_module("gpulab.chunks.stores").anchored(array)
    return library.checked(library.lazy(unmasked(array, label), like, chunks), label)
