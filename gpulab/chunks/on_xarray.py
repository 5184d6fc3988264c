"""Keeps xarray's dimensions, coordinates, indexes and attributes around a mapped array."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import xarray as xr

from gpulab.chunks import cf_links
from gpulab.chunks.geometry import Axis
from gpulab.errors import Error, LaunchError

# Takes the bare arrays, the names of their axes, and the name of a Dataset's variable.
Mapper = Callable[[Sequence[Any], Sequence[Hashable], Hashable], tuple[Any, tuple[Axis, ...]]]


def mapped(arrays: Sequence[Any], mapper: Mapper) -> xr.DataArray | xr.Dataset:
    first = arrays[0]
    if isinstance(first, xr.Dataset):
        result = _dataset(arrays, mapper)
        cf_links.unlink(result.variables, first.variables.keys() - result.variables.keys())
    elif isinstance(first, xr.DataArray):
        result = _array(arrays, mapper, None)
        variables = {**result.coords.variables, None: result.variable}
        cf_links.unlink(variables, set(first.coords) - set(result.coords))
    else:
        raise LaunchError(f"Input 0 is a {type(first).__name__}. Give a DataArray or a Dataset.")
    return result


def _array(arrays: Sequence[Any], mapper: Mapper, variable: Hashable) -> xr.DataArray:
    first = arrays[0]
    data, axes = mapper([_data(array, first) for array in arrays], first.dims, variable)
    by_name = dict(zip(first.dims, axes, strict=True))
    dims = [name for name, axis in by_name.items() if not axis.dropped]
    result = xr.DataArray(data, _coordinates(first, by_name), dims, first.name, dict(first.attrs))
    # The packing was chosen for the old values, and xarray lists the coordinates by itself.
    result.encoding = {
        k: v for k, v in cf_links.among(first.encoding).items() if k != "coordinates"
    }
    return result.copy(deep=False)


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


def _coordinates(array: xr.DataArray, axes: Mapping[Hashable, Axis]) -> xr.Coordinates:
    """Those along a dropped axis go, and those along a coarsened one are averaged if they can be."""
    old = array.coords.to_dataset()
    old = old.drop_dims([name for name, axis in axes.items() if axis.dropped], errors="ignore")
    factors = {
        dim: axis.factor for dim, axis in axes.items() if axis.factor > 1 and dim in old.dims
    }
    new = old.isel({dim: slice(None, None, factor) for dim, factor in factors.items()})
    for name, variable in old.variables.items():
        own = {dim: factor for dim, factor in factors.items() if dim in variable.dims}
        level = name in old.xindexes and len(old.xindexes.get_all_coords(name)) > 1
        if own and variable.dtype.kind in "iufmM" and not level:
            mean = variable.to_base_variable().coarsen(own, "mean", keep_attrs=True)
            mean.encoding = cf_links.among(variable.encoding)
            new = new.drop_vars(name).assign_coords({name: mean})
            if name in old.xindexes and name not in new.xindexes:
                new = new.set_xindex(name)
    return new.coords


def _dataset(datasets: Sequence[Any], mapper: Mapper) -> xr.Dataset:
    """Maps the data that has the most dimensions. The other variables stay, if their axes do."""
    first = datasets[0]
    described = cf_links.named_by(first.variables)
    ranks = {
        name: variable.ndim
        for name, variable in first.data_vars.items()
        if name not in described and variable.dtype.kind not in "mMOSTU"
    }
    if not ranks:
        raise LaunchError("The Dataset has no variables of numbers, other than CF's metadata.")
    results = {}
    for name in (name for name, rank in ranks.items() if rank == max(ranks.values())):
        if any(isinstance(other, xr.Dataset) and name not in other for other in datasets):
            raise LaunchError(f"One of the Datasets has no variable {name!r}.")
        try:
            arrays = [d[name] if isinstance(d, xr.Dataset) else d for d in datasets]
            results[name] = _array(arrays, mapper, name)
        except Error as error:
            raise type(error)(f"Variable {name!r}: {error.message}", error.location) from None
    changed = {
        d
        for name, result in results.items()
        for d in first[name].dims
        if result.sizes.get(d) != first.sizes[d]
    }
    kept = first.drop_vars(list(results)).drop_dims(changed, errors="ignore")
    try:
        merged = xr.merge([kept, *results.values()], compat="override", join="exact").copy()
    except ValueError as error:
        raise LaunchError(f"The results don't line up. Give axes by name: {error}") from None
    merged.encoding = dict(first.encoding)
    return merged
