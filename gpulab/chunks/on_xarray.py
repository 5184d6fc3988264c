"""Keeps xarray's dimensions, coordinates, indexes and attributes around a mapped array."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import xarray as xr

from gpulab.chunks import cf_links
from gpulab.chunks.geometry import Axis
from gpulab.errors import Error, LaunchError
from gpulab.runtime.describing import library_of

# Takes the bare arrays, the names of their axes, and the name of a Dataset's variable.
Mapper = Callable[[Sequence[Any], Sequence[Hashable], Hashable], tuple[Any, tuple[Axis, ...]]]


def mapped(arrays: Sequence[Any], mapper: Mapper) -> xr.DataArray | xr.Dataset:
    if not isinstance(arrays[0], xr.DataArray | xr.Dataset):
        raise LaunchError(
            f"Input 0 is a {type(arrays[0]).__name__}. Give a DataArray or a Dataset."
        )
    arrays = _with_variables_as_arrays(arrays)
    given = {name for x in arrays if isinstance(x, xr.DataArray) for name in x.coords}
    if datasets := [x for x in arrays if isinstance(x, xr.Dataset)]:
        result = _dataset(datasets[0], arrays, mapper)
        variables, given = result.variables, set(datasets[0].variables)
    else:
        result = _array(arrays, mapper, _leading(arrays), None)
        variables = {**result.coords.variables, None: result.variable}
    cf_links.unlink(variables, given - variables.keys())
    return result


def unlabelled(arrays: Sequence[Any]) -> list[Any]:
    """For a result with no labels: the bare arrays, with the DataArrays' axes matched by name."""
    for number, array in enumerate(arrays):
        if isinstance(array, xr.Dataset):
            raise LaunchError(
                f"Input {number} is a Dataset, but input 0 has no labels. Make input 0 a DataArray, "
                "or give one of the Dataset's variables."
            )
    arrays = _with_variables_as_arrays(arrays)
    return _bare(arrays, list(common_sizes([x for x in arrays if isinstance(x, xr.DataArray)])))


def _with_variables_as_arrays(arrays: Sequence[Any]) -> list[Any]:
    """An `xarray.Variable` names its dimensions too."""
    return [xr.DataArray(x) if isinstance(x, xr.Variable) else x for x in arrays]


def _leading(arrays: Sequence[Any]) -> xr.DataArray:
    """The first of the DataArrays with the most dimensions."""
    return max((x for x in arrays if isinstance(x, xr.DataArray)), key=lambda x: x.ndim)


def _bare(arrays: Sequence[Any], dims: Sequence[Hashable]) -> list[Any]:
    cubed = any(map(_is_cubed, arrays))
    return [laid_out(x, dims, not cubed) if isinstance(x, xr.DataArray) else x for x in arrays]


def _array(
    arrays: Sequence[Any], mapper: Mapper, like: xr.DataArray, variable: Hashable
) -> xr.DataArray:
    """The result has `like`'s name and attributes."""
    labelled = [x for x in arrays if isinstance(x, xr.DataArray)]
    sizes = common_sizes(labelled)
    for number, array in enumerate(arrays):
        require_fit(array, sizes, f"Input {number}")
    data, axes = mapper(_bare(arrays, list(sizes)), list(sizes), variable)
    by_name = dict(zip(sizes, axes, strict=True))
    dims = [name for name, axis in by_name.items() if not axis.dropped]
    gone = [name for name, a in by_name.items() if a.dropped or a.size not in (None, sizes[name])]
    coordinates = _coordinates(
        common_coordinates(labelled).drop_dims(gone, errors="ignore"), by_name
    )
    return labelled_like(like, data, coordinates, dims)


def labelled_like(
    like: xr.DataArray, data: Any, coordinates: Any, dims: Sequence[Hashable]
) -> xr.DataArray:
    result = xr.DataArray(data, coordinates, dims, like.name, dict(like.attrs))
    # The packing was chosen for the old values, and xarray lists the coordinates by itself.
    result.encoding = {k: v for k, v in cf_links.among(like.encoding).items() if k != "coordinates"}
    return result.rename(like.name)  # with none, xarray has taken Dask's


def _is_cubed(array: Any) -> bool:
    chunked = isinstance(array, xr.DataArray) and array.chunks is not None
    return library_of(array.data if chunked else array) == "cubed"


def common_sizes(arrays: Sequence[xr.DataArray]) -> dict[Hashable, int]:
    """In the order of the first array that has every dimension, and else as they first appear."""
    sizes: dict[Hashable, int] = {}
    indexes: dict[Hashable, Any] = {}
    for array in arrays:
        for name, size in array.sizes.items():
            index = array.indexes.get(name)
            if index is not None and not indexes.setdefault(name, index).equals(index):
                raise _unaligned(name, indexes[name], index)
            if sizes.setdefault(name, size) != size and size == size:  # NaN is refused later
                raise LaunchError(
                    f"The inputs have different lengths along {name!r}: {sizes[name]} and {size}. "
                    "Only a dimension that an input lacks is broadcast."
                )
    order = next((array.dims for array in arrays if array.ndim == len(sizes)), sizes)
    return {name: sizes[name] for name in order}


def common_coordinates(arrays: Sequence[xr.DataArray]) -> xr.Dataset:
    """Those of the leading array, and any others that lie along a dimension."""
    found = _leading(arrays).coords.to_dataset()
    for coords in (array.coords for array in arrays):
        known = {name for name in coords if name in found.coords or not coords[name].ndim}
        for name in known & coords.xindexes.keys():  # a MultiIndex can't lose only some levels
            known.update(coords.xindexes.get_all_coords(name))
        if len(known) < len(coords):
            found = found.assign_coords(coords.to_dataset().drop_vars(known).coords)
    return found


def require_fit(array: Any, sizes: Mapping[Hashable, int], label: str) -> None:
    """An array with no labels takes the last dimensions."""
    shape = () if isinstance(array, xr.DataArray) else getattr(array, "shape", ())
    pairs = zip(reversed(shape), reversed(list(sizes.values())), strict=False)
    if len(shape) > len(sizes) or any(n not in (1, size) and n == n for n, size in pairs):
        raise LaunchError(
            f"{label} has shape {tuple(shape)}, which doesn't broadcast to the dimensions "
            f"{dict(sizes)}. Make it a DataArray."
        )


def laid_out(array: xr.DataArray, dims: Sequence[Hashable], as_dask: bool = True) -> Any:
    """Its data, with the axes in that order, and of length 1 where it lacks one."""
    array = array.transpose(*(name for name in dims if name in array.dims))
    if array.chunks is None and as_dask and array.ndim:  # `.data` would read a whole file
        array = array.chunk(array.encoding.get("preferred_chunks") or "auto")
    key = tuple(slice(None) if name in array.dims else None for name in dims)
    return array.data[key] if None in key else array.data


def _coordinates(old: xr.Dataset, axes: Mapping[Hashable, Axis]) -> xr.Coordinates:
    """Those along a coarsened axis are averaged if they can be."""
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


def numeric_ranks(dataset: xr.Dataset) -> dict[Hashable, int]:
    """The number of dimensions of each variable that holds data."""
    described = cf_links.named_by(dataset.variables)
    ranks = {
        name: variable.ndim
        for name, variable in dataset.data_vars.items()
        if name not in described and variable.dtype.kind not in "mMOSTU"
    }
    if not ranks:
        raise LaunchError("The Dataset has no variables of numbers, other than CF's metadata.")
    return ranks


def _dataset(first: xr.Dataset, inputs: Sequence[Any], mapper: Mapper) -> xr.Dataset:
    """Maps the data that has the most dimensions. The other variables stay, if their axes do."""

    def one(name: Hashable) -> xr.DataArray:
        if any(isinstance(x, xr.Dataset) and name not in x for x in inputs):
            raise LaunchError("Another of the Datasets lacks it.")
        arrays = [x[name] if isinstance(x, xr.Dataset) else x for x in inputs]
        result = _array(arrays, mapper, first[name], name)
        # Such as `crs`, which is data or a coordinate by how a file was opened.
        doubled = [n for n in result.coords if n in first.data_vars and n not in result.xindexes]
        return result.drop_vars(doubled)

    ranks = numeric_ranks(first)
    results = each_variable((name for name in ranks if ranks[name] == max(ranks.values())), one)
    changed = {
        d
        for name, result in results.items()
        for d in first[name].dims
        if result.sizes.get(d) != first.sizes[d]
    }
    kept = first.drop_vars(list(results)).drop_dims(changed, errors="ignore")
    return merged(first, kept, results, "The results don't line up. Give axes by name")


def each_variable(
    names: Iterable[Hashable], make: Callable[[Hashable], xr.DataArray]
) -> dict[Hashable, xr.DataArray]:
    """What `make` gives for each name. An error names its variable."""
    results = {}
    for name in names:
        try:
            results[name] = make(name)
        except Error as error:
            raise type(error)(f"Variable {name!r}: {error.message}", error.location) from None
    return results


def merged(
    like: xr.Dataset, kept: xr.Dataset, results: Mapping[Hashable, xr.DataArray], misfit: str
) -> xr.Dataset:
    """`kept` and the results, with `like`'s attributes. `misfit` starts the error if they clash."""
    labels = {name for result in results.values() for name in (*result.dims, *result.coords)}
    if taken := [name for name in (*results, *kept.data_vars) if name in labels]:
        raise LaunchError(
            f"{taken[0]!r} is a variable of the Dataset, and a dimension or a coordinate of another "
            "input. Rename one of them."
        )
    try:
        dataset = xr.merge([kept, *results.values()], compat="override", join="exact").copy()
    except ValueError as error:
        raise LaunchError(f"{misfit}: {error}") from None
    dataset.attrs, dataset.encoding = dict(like.attrs), dict(like.encoding)
    return dataset


def _unaligned(name: Hashable, one: Any, other: Any) -> LaunchError:
    head = f"The inputs have different coordinates along {name!r}"
    if len(one) != len(other):
        return LaunchError(f"{head} ({len(one)} and {len(other)} of them). Use xarray.align.")
    first, second = next(((a, b) for a, b in zip(one, other, strict=True) if a != b), ("?", "?"))
    return LaunchError(
        f"{head}, such as {first} and {second}. If they are one grid, use "
        'xarray.align(..., join="override"); if only their order differs, `reindex_like`.'
    )
