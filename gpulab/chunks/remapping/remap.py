"""`gl.remap`."""

import math
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import dask.array as da
import numpy as np

from gpulab.chunks import on_dask
from gpulab.chunks.broadcasting import cut_to
from gpulab.chunks.geometry import Chunks
from gpulab.chunks.inputs import lazy_input, require_array
from gpulab.chunks.placing import refuse_capture
from gpulab.chunks.remapping import tasks
from gpulab.chunks.remapping.needs import Needs, needs_of
from gpulab.errors import LaunchError
from gpulab.runtime.describing import library_of

_METHODS = ("bilinear", "nearest")
_CHUNK_ELEMENTS = 2**24  # an output chunk may grow to this, if the source's are smaller
_MAX_LENGTH = 2**31 - 2**10  # the kernel's indices have 32 bits


def remap(x: Any, rows: Any, columns: Any, *, method: str = "bilinear") -> Any:
    """A lazy array of `x`'s values at fractional indices into its last two axes.

    The indices are computed once now, a chunk at a time, to find the chunks of `x` that each chunk
    of the result needs. `x` is read only when the result is computed.

    Args:
        x: A Dask, NumPy or Zarr array, a DataArray or a Dataset.
        rows, columns: Arrays of indices, in memory or lazy, which broadcast against each other.
        method: "bilinear" or "nearest", as in `scipy.ndimage.map_coordinates` of order 1 or 0.

    Returns:
        An array with `x`'s other axes and then those of the indices, with their dimensions and
        coordinates if they are DataArrays. It is float32, or float64 if `x`'s dtype needs that. A point
        that isn't within 0 and the last index gives NaN, and so does a NaN of `x` that has any weight.

    Example:
        >>> x = np.array([[0, 1], [2, 3]], "float32")
        >>> rows, columns = np.meshgrid([0, 0.5], [0, 0.5, 1, 1.5], indexing="ij")
        >>> gl.remap(x, rows, columns).compute().tolist()
        [[0.0, 0.5, 1.0, nan], [1.0, 1.5, 2.0, nan]]
    """
    if not isinstance(method, str) or method not in _METHODS:
        raise LaunchError(f'`method` is {method!r}. Give "bilinear" or "nearest".')
    refuse_capture("gl.remap")
    remapper = partial(_remapper, nearest=method == "nearest")
    if "xarray" in map(library_of, (x, rows, columns)):
        return import_module("gpulab.chunks.remapping.labelled").remapped(
            x, rows, columns, remapper
        )
    return remapper(rows, columns)(x)


def _remapper(rows: Any, columns: Any, nearest: bool) -> Callable[[Any], da.Array]:
    """Checks the indices, and gives the function that remaps an array by them.

    A Dataset's variables that are chunked alike share one pass over the indices.
    """
    for label, index in (("`rows`", rows), ("`columns`", columns)):
        _require_usable(index, label)
        if np.dtype(index.dtype).kind == "b":
            raise LaunchError(f"{label} has dtype bool. Give indices, as floats or integers.")
    try:
        shape = np.broadcast_shapes(rows.shape, columns.shape)
    except ValueError:
        raise LaunchError(
            f"`rows` has shape {rows.shape} and `columns` has {columns.shape}, and those don't "
            "broadcast. For a grid, give rows[:, None] and columns[None, :]."
        ) from None

    @cache
    def planned(source: Chunks, chunks: Chunks) -> tuple[da.Array, da.Array, list[Needs]]:
        pair = _index(rows, "`rows`", chunks), _index(columns, "`columns`", chunks)
        if not any(needs := needs_of(*pair, source, nearest)) and math.prod(shape):
            warnings.warn(
                f"gl.remap: every point lies outside the {sum(source[0])} × {sum(source[1])} of `x`, "
                "so all is NaN. `rows` and `columns` are indices, not coordinates.",
                RuntimeWarning,
                stacklevel=4,
            )
        return *pair, needs

    def remapped(x: Any) -> da.Array:
        _require_usable(x, "`x`")
        if len(x.shape) < 2:
            raise LaunchError(f"`x` has shape {x.shape}. It needs two axes or more.")
        x = lazy_input(on_dask, x, "`x`")
        if x.dtype.name.startswith(("bfloat", "float8")):
            x = x.astype(np.float32)
        chunks = _index_chunks(x, rows, columns, shape)
        largest = math.prod(x.chunksize[-2:]), math.prod(map(max, chunks))
        if max(*largest, *x.shape[-2:]) > _MAX_LENGTH:
            raise LaunchError(
                f"gl.remap takes at most {_MAX_LENGTH:,} elements along an axis of `x`, in a layer "
                "of one of its chunks, and in a chunk of the indices. Rechunk, or split the work."
            )
        return tasks.remapped(x, *planned(x.chunks[-2:], chunks), nearest)

    return remapped


def _require_usable(array: Any, label: str) -> None:
    require_array(array, label)
    if library_of(array) == "cubed":
        raise LaunchError(f"{label} is a Cubed array, and gl.remap runs only on Dask.")


def _index_chunks(x: da.Array, rows: Any, columns: Any, shape: tuple[int, ...]) -> Chunks:
    """The indices' own chunks if they have any, and otherwise about as many as `x` has."""
    room = max(_CHUNK_ELEMENTS // max(math.prod(x.chunksize[:-2]), 1), 1)
    if len(shape) == 2:
        sides = zip(shape, x.numblocks[-2:], x.chunksize[-2:], strict=True)
        chunks = [max(min(-(-n // count), math.isqrt(room)), size, 1) for n, count, size in sides]
    else:
        chunks = [max(int(room ** (1 / len(shape))), 1) for _ in shape]
    for index in (columns, rows):
        for axis, own in zip(
            range(-len(index.shape), 0), on_dask.own_chunks(index) or (), strict=False
        ):
            # A row and a column may each be one chunk, though their product is vast.
            whole = index.shape != shape and own == (shape[axis],)
            if index.shape[axis] == shape[axis] and not whole:
                chunks[axis] = own
    return on_dask.normalized(tuple(chunks), shape, np.float64)


def _index(index: Any, label: str, chunks: Chunks) -> da.Array:
    own = cut_to(chunks, index.shape)
    index = lazy_input(on_dask, index, label, chunks=own).rechunk(own)
    if index.dtype.name not in ("float32", "float64"):
        index = index.astype(np.float64)
    return da.broadcast_to(index, tuple(map(sum, chunks)), chunks)
