"""Opens a store as xarray would, and gives its arrays of numbers a reader of ours."""

import math
import uuid
from collections.abc import Hashable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
import zarr
from dask.utils import parse_bytes

from gpulab.chunks import lineage
from gpulab.chunks.claim import is_unfinished, listed
from gpulab.chunks.codecs import coder_for
from gpulab.chunks.codecs.chains import chain_or_reason, codec_names
from gpulab.chunks.layout import ChunkLayout
from gpulab.chunks.packing import FILLS, cf_attributes
from gpulab.chunks.regions import ON_HOST, Placement, RegionReader
from gpulab.chunks.stores import anchored, dimension_names, located
from gpulab.chunks.unpacking import Unpacking
from gpulab.errors import LaunchError
from gpulab.runtime import devices

_SOURCE = "`source` is a {}. Give a path, a URL, a store, or a Zarr group or array."


def lazy(source: Any, chunks: Any, host_decodes: bool, to_host: bool, decode_times: bool) -> Any:
    # Without a GPU of its own, the caller couldn't receive a worker's CuPy arrays.
    placement = Placement(not host_decodes, not (to_host or devices.why_cpu()))
    node = _opened(source)
    if isinstance(node, zarr.Array):
        names = dimension_names(node)
        named = isinstance(chunks, dict) and any(isinstance(key, str) for key in chunks)
        dims = names if names and named else tuple(range(node.ndim))
        reader = RegionReader(node, _unpacking_of(node), placement)
        return _in_tasks(reader, ChunkLayout(chunks, None, [dims]).chunk_sizes(dims))
    dataset = _dataset(node, decode_times)
    layout = ChunkLayout(chunks, None, [dataset[name].dims for name in (*dataset, *dataset.coords)])
    for name, variable in dataset.variables.items():
        if name in dataset.xindexes:
            continue
        sizes, array = layout.chunk_sizes(variable.dims), node[str(name)]
        if _is_numeric(variable, array):
            unpacking = Unpacking(array.dtype, variable.dtype, variable.encoding)
            own = ON_HOST if _why_on_host(dataset, name, array) else placement
            variable.data = _in_tasks(RegionReader(array, unpacking, own), sizes)
        elif variable.ndim:
            lengths = _task_shape(array, variable.dtype, sizes)
            variable.data = variable.chunk(dict(zip(variable.dims, lengths, strict=True))).data
    return dataset


def reasons(source: Any) -> dict[str, tuple[list[str], str | None, str | None]]:
    """For each array: its codecs, why the host would decode it, and why the host would encode it."""
    node, coder = _opened(source), coder_for(devices.default_device())
    if isinstance(node, zarr.Array):
        arrays: dict[str, tuple[zarr.Array, str | None]] = {"": (node, None)}
    else:
        try:
            dataset = _dataset(node, decode_times=True)
        except LaunchError:
            dataset = _dataset(node, decode_times=False)
        members = {str(name): node[str(name)] for name in (*dataset, *dataset.coords)}
        arrays = {name: (x, _why_on_host(dataset, name, x)) for name, x in members.items()}
    found = {}
    for name, (array, why) in arrays.items():
        chain = why or chain_or_reason(array)
        asked = coder.why_not_decoded, coder.why_not_encoded
        reading, writing = (chain if isinstance(chain, str) else ask(chain) for ask in asked)
        found[name] = codec_names(array), reading, writing
    return found


def _opened(source: Any) -> zarr.Array | zarr.Group:
    if isinstance(source, zarr.Array):
        return anchored(source)
    is_group = isinstance(source, zarr.Group)
    place = located(source.store_path if is_group else source, _SOURCE)
    try:
        return zarr.open(place.store, path=place.path, mode="r")
    except FileNotFoundError:
        cure = " A write to it hasn't finished, or was killed." * is_unfinished(place)
        raise LaunchError(f"There is no Zarr group or array at {place}.{cure}") from None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise LaunchError(f"Zarr can't read the metadata of {place}: {error}") from error


def _dataset(group: zarr.Group, decode_times: bool) -> xr.Dataset:
    options = {
        "consolidated": group.metadata.consolidated_metadata is not None,
        "zarr_format": group.metadata.zarr_format,
        "decode_times": decode_times,
    }
    try:
        dataset = xr.open_zarr(group.store, group.path or None, chunks=None, **options)
    except Exception as error:
        _require_sound_members(group)
        raise LaunchError(f"xarray can't open {group.store_path}: {error}") from error
    if dataset.variables:
        return dataset
    if inner := sorted(group.group_keys()):
        raise LaunchError(
            f"{group.store_path} holds only the groups {', '.join(inner)}. Add one to the path."
        )
    raise LaunchError(
        f"No array is listed in {group.store_path}. If its server lists no files, add an array's "
        "name to the path, or have its owner call zarr.consolidate_metadata."
    )


def _require_sound_members(group: zarr.Group) -> None:
    """xarray's errors don't say which array is at fault."""
    try:
        arrays = list(group.arrays())
    except (ValueError, TypeError, KeyError):
        for name in listed(group.store_path):
            if not name.startswith(".") and name != "zarr.json":
                _opened(group.store_path / name)
        return
    for name, array in arrays:
        if len(dimension_names(array)) != array.ndim:
            raise LaunchError(
                f"The array {name!r} has no dimension names, which a Dataset needs. Open it by its "
                f"own path, {array.store_path}."
            ) from None
        if array.ndim == 1:  # it may be an index, which xarray reads at once
            RegionReader(array, None, ON_HOST)[:]


def _is_numeric(variable: xr.Variable, array: zarr.Array) -> bool:
    return variable.dtype.kind in "biufc" and array.dtype.kind in "biufc"


def _why_on_host(dataset: xr.Dataset, name: Hashable, array: zarr.Array) -> str | None:
    if name in dataset.coords:
        return "it is a coordinate"
    if not _is_numeric(dataset.variables[name], array):
        return f"it holds {dataset[name].dtype}, not numbers"
    return None if array.ndim else "it is one number"


def _unpacking_of(array: zarr.Array) -> Unpacking | None:
    """As xarray would unpack it in a group, but times stay numbers."""
    if array.dtype.kind not in "biufc":
        return None
    attrs = cf_attributes(array)
    attrs |= {key: array.attrs[key] for key in FILLS[1:] if key in attrs}  # there may be several
    empty = xr.Dataset({"values": ("x", np.empty(0, array.dtype), attrs)})
    variable = xr.decode_cf(empty)["values"]
    return Unpacking(array.dtype, variable.dtype, variable.encoding)


def _in_tasks(reader: RegionReader, sizes: Sequence[Any]) -> da.Array:
    """Dask hands a slice of the result on to the reader, which then reads no more than that."""
    shape, name = _task_shape(reader.array, reader.dtype, sizes), f"from_zarr-{uuid.uuid4().hex}"
    meta = reader.home().xp.empty((0,) * reader.ndim, reader.dtype)
    array = da.from_array(reader, shape, name, asarray=False, meta=meta, inline_array=True)
    if not any(sizes):
        reader.tasks, lineage.readers[name] = array.chunks, reader
    return array


def _task_shape(array: zarr.Array, dtype: np.dtype, sizes: Sequence[Any]) -> tuple[int, ...]:
    """The region that one task reads. An axis with no size given grows, up to Dask's chunk size.

    A batch needs many chunks to fill a GPU. The last axes grow first, and by whole shards if one
    fits.
    """
    budget = parse_bytes(dask.config.get("array.chunk-size")) // max(dtype.itemsize, 1)
    lengths = [max(length, 1) for length in array.shape[: len(sizes)]]
    free = [axis for axis, size in enumerate(sizes) if size in (None, "auto")]
    for units in filter(None, (array.shards, array.chunks)):
        shape = [
            length if size == -1 else min(unit if axis in free else size, length)
            for axis, (size, unit, length) in enumerate(zip(sizes, units, lengths, strict=False))
        ]
        if math.prod(shape) <= budget:
            break
    for axis in reversed(free):
        shape[axis] = min(shape[axis] * max(budget // math.prod(shape), 1), lengths[axis])
    return tuple(shape) if sizes else ()
