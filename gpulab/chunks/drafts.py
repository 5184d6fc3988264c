"""Has Zarr or xarray make a new store's metadata in memory, to be written after its chunks."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import zarr
from numcodecs.abc import Codec

from gpulab.chunks.layout import ChunkLayout
from gpulab.chunks.packing import FILLS, Packing
from gpulab.errors import LaunchError
from gpulab.runtime.describing import library_of
from gpulab.runtime.masks import unmasked

# These keys of an `encoding` say how the source was stored, perhaps in another format.
_STORAGE = (
    "chunks", "shards", "compressors", "compressor", "filters", "serializer", "codecs",
    "chunk_key_encoding",
)  # fmt: skip


class Part(NamedTuple):
    """Values, and the Zarr array that describes how they are stored at `path` in the target."""

    values: Any
    array: zarr.Array
    path: str
    packing: Packing


def drafted(
    source: Any, chunks: Any, shards: Any, compressors: Any, zarr_format: int
) -> tuple[list[Part], dict[str, bytes]]:
    """The parts whose values are still to be written, and the files that then make a store.

    The files are in the order in which to write them.
    """
    files: dict[str, Any] = {}
    codecs = {} if compressors == "auto" else {"compressors": compressors}
    if zarr_format == 3 and isinstance(compressors, Codec):
        raise LaunchError(
            f"`compressors` is numcodecs' {type(compressors).__name__}, which is for zarr_format=2. "
            "Format 3 takes those of zarr.codecs."
        )
    draft = _dataset if library_of(source) == "xarray" else _array
    parts = draft(source, zarr.storage.MemoryStore(files), chunks, shards, codecs, zarr_format)
    # A reader needs these to open an array or a group, so the root's come last of all.
    opening = (".zarray", ".zgroup", ".zmetadata", "zarr.json")
    order = sorted(files, key=lambda key: (-key.count("/"), key.endswith(opening)))
    return parts, {key: files[key].to_bytes() for key in order}


def _array(
    source: Any, store: Any, chunks: Any, shards: Any, codecs: dict[str, Any], zarr_format: int
) -> list[Part]:
    axes = tuple(range(source.ndim))
    options = ChunkLayout(chunks, shards, [axes]).of(axes, source, zarr_format) | codecs
    try:
        array = zarr.create_array(
            store, shape=source.shape, dtype=source.dtype, zarr_format=zarr_format, **options
        )
    except Exception as error:
        raise _refused(error) from error
    return [Part(source, array, "", Packing(array, "The array", {}))]


def _dataset(
    source: Any, store: Any, chunks: Any, shards: Any, codecs: dict[str, Any], zarr_format: int
) -> list[Part]:
    """Has xarray write the metadata, with the indexes, times and strings.

    Each other variable gets a lazy placeholder, which is never computed, and becomes a `Part`.
    """
    try:
        if not hasattr(source, "data_vars"):
            source = source.to_dataset(name=source.name or "data")
    except ValueError as error:
        raise _refused(error) from error
    dataset = source.copy()
    layout = ChunkLayout(
        chunks, shards, [dataset[name].dims for name in (*dataset, *dataset.coords)]
    )
    numbers: dict[Hashable, Any] = {}
    for name, variable in dataset.variables.items():
        if not isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "biufc":
            raise LaunchError(f"Variable {name!r} has pandas' dtype {variable.dtype}. Use NumPy's.")
        _make_writable(variable)
        indexed = name in dataset.xindexes
        variable.encoding |= (
            codecs if indexed else codecs | layout.of(variable.dims, variable, zarr_format)
        )
        if variable.dtype.kind in "biufc" and not indexed:
            numbers[name] = variable.data
            variable.data = da.empty(variable.shape, dtype=variable.dtype, chunks=-1)
        elif variable.chunks is not None:  # how times and strings are stored depends on them all
            variable.data = unmasked(variable.data.compute(), f"Variable {name!r}")
    options = {"zarr_format": zarr_format, "consolidated": zarr_format == 2}
    try:
        dataset.to_zarr(store, compute=False, safe_chunks=False, **options)
    except Exception as error:
        raise _refused(error) from error
    parts = []
    for name, variable in dataset.variables.items():
        array = zarr.open_array(store, path=str(name))
        packing = Packing(array, f"Variable {name!r}", source.variables[name].attrs)
        if name in numbers:
            parts.append(Part(numbers[name], array, str(name), packing))
        elif variable.dtype.kind in "iuf" or (
            variable.dtype.kind in "mM" and array.dtype.itemsize < 8
        ):
            packing(variable.values)  # xarray has written it, but without a check
    return parts


def _make_writable(variable: Any) -> None:
    """Keeps the encoding, less what xarray would refuse or get wrong."""
    encoding = {k: v for k, v in variable.encoding.items() if k not in _STORAGE}
    fills = [key for key in FILLS if encoding.get(key) is not None]
    if len(fills) == 2 and not np.array_equal(*(encoding[key] for key in fills)):
        del encoding["_FillValue" if np.isnan(encoding["_FillValue"]) else "missing_value"]
    if "_Unsigned" in encoding and not fills:
        variable.attrs["_Unsigned"] = encoding.pop("_Unsigned")
    if variable.dtype.kind in "SU":  # the strings may have grown
        encoding.pop("dtype", None)
    variable.encoding = encoding


def _refused(error: Exception) -> LaunchError:
    return LaunchError(f"Can't make a Zarr store of this: {error}")
