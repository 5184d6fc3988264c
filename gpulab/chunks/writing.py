"""`gl.to_zarr`."""

import math
from importlib import import_module
from numbers import Real
from typing import Any

from gpulab.errors import Error, LaunchError
from gpulab.runtime.describing import is_array, library_of


def require_zarr() -> Any:
    try:
        return import_module("zarr")
    except ImportError:
        raise Error('This needs Zarr. In gpulab\'s folder, run: pip install ".[chunks]"') from None


def to_zarr(
    array: Any,
    target: Any,
    *,
    chunks: Any = None,
    shards: Any = None,
    compressors: Any = "auto",
    zarr_format: int | None = None,
    progress: bool = True,
) -> Any:
    """Computes a lazy array into Zarr.

    Values are packed as the target says, and one that doesn't fit is refused. A GPU encodes the
    chunks that are on it, if they go into Zstd chunks of up to 16 MiB.

    Args:
        array: A Dask, Cubed or xarray array, or a Dataset.
        target: A new path or store, which opens only once it is whole, or a Zarr array to fill.
        chunks, shards: Those of a new store: a number, "auto", a tuple, or a dict by dimension.
        compressors: Those of a new store, as Zarr takes them.
        zarr_format: That of a new store: 2, or by default 3.
        progress: Whether to print a line of progress during a long run.

    Returns:
        The Zarr array, or for xarray the group.

    Example:
        >>> import tempfile
        >>> import dask.array as da
        >>> stored = gl.to_zarr(da.arange(8.0), f"{tempfile.mkdtemp()}/x.zarr", chunks=2, shards=4)
        >>> stored.chunks, stored.shards
        ((2,), (4,))
    """
    zarr = require_zarr()
    _require_writable(array)
    if is_array(progress):
        raise LaunchError("`progress` is an array. Give True or False.")
    if is_array(compressors):
        raise LaunchError("`compressors` is an array. Give Zarr's codecs, or None.")
    if library_of(array) == "xarray" and not hasattr(array, "coords"):
        array = import_module("xarray").DataArray(array)
    targets = import_module("gpulab.chunks.targets")
    if not isinstance(target, zarr.Array):
        if not isinstance(zarr_format, Real | None) or zarr_format not in (None, 2, 3):
            raise LaunchError(f"`zarr_format` is {zarr_format!r}. Give 2 or 3.")
        return targets.create(
            array, target, progress, chunks, shards, compressors, zarr_format or 3
        )
    if compressors != "auto" or any(option is not None for option in (chunks, shards, zarr_format)):
        raise LaunchError(
            "`target` is a Zarr array already, so it has its chunks, shards and format."
        )
    targets.fill(array, target, progress)
    return target


def _require_writable(array: Any) -> None:
    library, kind = library_of(array), type(array).__name__
    if library == "xarray" and kind == "Dataset":
        shapes = [variable.shape for variable in array.variables.values()]
    elif library in ("dask", "cubed", "xarray") and hasattr(type(array), "shape"):
        shapes = [array.shape]
    else:
        raise LaunchError(f"gl.to_zarr takes a Dask, Cubed or xarray array, not a {kind}.")
    if any(math.isnan(length) for shape in shapes for length in shape):
        raise LaunchError("The array has chunks of unknown size. Call .compute_chunk_sizes().")
