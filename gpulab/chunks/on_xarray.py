"""Keeps xarray's dimensions, coordinates and attributes around a mapped array."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import xarray as xr

from gpulab.chunks.geometry import Axis
from gpulab.errors import LaunchError

# Takes the bare arrays and the names of their axes.
Mapper = Callable[[Sequence[Any], Sequence[Hashable]], tuple[Any, tuple[Axis, ...]]]


def mapped(arrays: Sequence[Any], mapper: Mapper) -> xr.DataArray | xr.Dataset:
    first = arrays[0]
    if isinstance(first, xr.Dataset):
        return _dataset(arrays, mapper)
    data, axes = mapper([_data(array, first) for array in arrays], first.dims)
    by_name = dict(zip(first.dims, axes, strict=True))
    dims = [name for name, axis in by_name.items() if not axis.dropped]
    return xr.DataArray(data, _coordinates(first, by_name), dims, first.name, dict(first.attrs))


def _data(array: Any, first: xr.DataArray) -> Any:
    if isinstance(array, xr.Dataset):
        raise LaunchError(
            "The first input is a DataArray, so no other can be a Dataset. Pick a variable."
        )
    if not isinstance(array, xr.DataArray):
        return array
    if set(array.dims) != set(first.dims):
        raise LaunchError(
            f"The inputs have different dimensions, {first.dims} and {array.dims}. Use xarray.broadcast."
        )
    for name in (name for name in first.dims if name in first.indexes and name in array.indexes):
        if not first.indexes[name].equals(array.indexes[name]):
            raise LaunchError(
                f"The inputs have different coordinates along {name!r} ({first.sizes[name]} and "
                f"{array.sizes[name]} of them). Use xarray.align."
            )
    array = array.transpose(*first.dims)
    if array.chunks is None:  # `.data` would read a whole file
        array = array.chunk(array.encoding.get("preferred_chunks") or "auto")
    return array.data


def _coordinates(array: Any, axes: Mapping[Hashable, Axis]) -> Any:
    """Those along a dropped axis go, and those along a coarsened one are averaged."""
    factors = {name: axis.factor for name, axis in axes.items() if axis.factor > 1}
    kept = {}
    for name, coordinate in array.coords.items():
        variable, own = (
            coordinate.variable,
            {d: n for d, n in factors.items() if d in coordinate.dims},
        )
        if any(axes[dim].dropped for dim in variable.dims if dim in axes):
            continue
        if own and variable.dtype.kind in "iufmM":
            variable = variable.to_base_variable().coarsen(own, "mean", keep_attrs=True)
        elif own:
            variable = variable.isel({dim: slice(None, None, n) for dim, n in own.items()})
        kept[name] = variable
    return kept


def _dataset(datasets: Sequence[Any], mapper: Mapper) -> xr.Dataset:
    """Maps the variables that have the most dimensions. The others stay, if their axes do."""
    first = datasets[0]
    if not first.data_vars:
        raise LaunchError("The Dataset has no variables.")
    rank = max(variable.ndim for variable in first.data_vars.values())
    results = {}
    for name in (name for name, variable in first.data_vars.items() if variable.ndim == rank):
        if any(isinstance(other, xr.Dataset) and name not in other for other in datasets):
            raise LaunchError(f"One of the Datasets has no variable {name!r}.")
        results[name] = mapped(
            [d[name] if isinstance(d, xr.Dataset) else d for d in datasets], mapper
        )
    changed = {
        d
        for name, result in results.items()
        for d in first[name].dims
        if result.sizes.get(d) != first.sizes[d]
    }
    return first.drop_vars(list(results)).drop_dims(changed, errors="ignore").assign(results)


def create_store(
    labelled: Any, target: Any, zarr_format: int | None, encode: Callable[[Any], dict]
) -> list[tuple[Any, Any]]:
    """Writes all but the lazy numbers. Returns those, each with its Zarr array."""
    import dask.array as da
    import zarr

    dataset = (
        labelled
        if isinstance(labelled, xr.Dataset)
        else labelled.to_dataset(name=labelled.name or "data")
    )
    dataset, pending, encoding = dataset.copy(), {}, {}
    for name, variable in dataset.variables.items():
        if variable.chunks is None:
            for key in (
                "chunks",
                "shards",
                "compressors",
                "compressor",
                "filters",
                "serializer",
                "codecs",
            ):
                variable.encoding.pop(
                    key, None
                )  # they were the source's, perhaps in another format
        elif variable.dtype.kind in "biuf" and variable.ndim:
            pending[name], encoding[name] = variable.data, encode(variable.data)
            variable.data, variable.encoding = (
                da.empty(variable.shape, dtype=variable.dtype, chunks=-1),
                {},
            )
        else:
            variable.data, variable.encoding = variable.data.compute(), {}
    options = {"zarr_format": zarr_format, "encoding": encoding, "consolidated": zarr_format == 2}
    dataset.to_zarr(target, mode="w-", compute=False, safe_chunks=False, **options)
    group = zarr.open_group(target, mode="r+", use_consolidated=False)
    return [(data, group[str(name)]) for name, data in pending.items()]
