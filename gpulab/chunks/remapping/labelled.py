"""Puts xarray's dimensions and coordinates around a remapped array."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import xarray as xr

from gpulab.chunks import cf_links, on_xarray
from gpulab.errors import LaunchError

# Takes bare indices, and gives the function that remaps a bare array.
Remapper = Callable[[Any, Any], Callable[[Any], Any]]


def remapped(x: Any, rows: Any, columns: Any, remapper: Remapper) -> xr.DataArray | xr.Dataset:
    for label, given in (("x", x), ("rows", rows), ("columns", columns)):
        if isinstance(given, xr.Variable) or (label != "x" and isinstance(given, xr.Dataset)):
            raise LaunchError(f"`{label}` is a {type(given).__name__}. Give a DataArray.")
    labelled = [index for index in (rows, columns) if isinstance(index, xr.DataArray)]
    dims, coordinates = None, xr.Dataset()
    if labelled:
        sizes = on_xarray.common_sizes(labelled)
        dims, coordinates = list(sizes), on_xarray.common_coordinates(labelled)
        for label, index in (("`rows`", rows), ("`columns`", columns)):
            on_xarray.require_fit(index, sizes, label)
        # Indices that are in memory are chunked to suit the source.
        rows, columns = (
            on_xarray.laid_out(index, dims, as_dask="preferred_chunks" in index.encoding)
            if isinstance(index, xr.DataArray)
            else index
            for index in (rows, columns)
        )
    grid = _NewGrid(remapper(rows, columns), dims, coordinates, labelled)
    return grid.dataset(x) if isinstance(x, xr.Dataset) else grid.array(x)


class _NewGrid:
    """Remaps arrays and labels the results. `dims` is None if the indices had no labels."""

    def __init__(
        self,
        remap: Callable[[Any], Any],
        dims: Sequence[Hashable] | None,
        coordinates: xr.Dataset,
        indices: Sequence[xr.DataArray],
    ) -> None:
        self.remap, self.dims, self.coordinates = remap, dims, coordinates
        self.indices = indices

    def array(self, x: Any) -> xr.DataArray:
        labelled = isinstance(x, xr.DataArray)
        if labelled:
            self._require_order(x.dims[-2:])
        data = self.remap(on_xarray.laid_out(x, x.dims) if labelled else x)
        if not labelled:
            leading = [f"layer_{i}" for i in range(len(x.shape) - 2)]
            x = xr.DataArray(data, dims=[*leading, *(self.dims or ())]).rename(None)
            return self._with_projection(x.assign_coords(self.coordinates.coords))
        leading, old = list(x.dims[:-2]), x.dims[-2:]
        dims = self._dims(old, data.ndim - len(leading))
        if shared := [name for name in dims if name in leading]:
            raise LaunchError(
                f"The indices have the dimension {shared[0]!r}, which `x` keeps. Rename it."
            )
        gone = [*cf_links.projections(x), *self.coordinates.coords, *dims]
        kept = x.coords.to_dataset().drop_dims(old, errors="ignore")
        coords = kept.drop_vars(gone, errors="ignore").assign_coords(self.coordinates.coords).coords
        result = on_xarray.labelled_like(x, data, coords, leading + dims)
        cf_links.unlink({**result.coords.variables, None: result.variable}, {*x.coords} - {*coords})
        return self._with_projection(result)

    def _require_order(self, old: Sequence[Hashable]) -> None:
        """Refuses swapped indices, which show if they run along the old grid's own dimensions."""
        if [index.dims for index in self.indices] == [(name,) for name in old[::-1]]:
            raise LaunchError(
                f"`rows` runs along {old[1]!r} and `columns` along {old[0]!r}, but `x` ends in "
                f"{tuple(old)}. Transpose `x`, or rename the indices' dimensions if this is meant."
            )

    def _dims(self, old: Sequence[Hashable], rank: int) -> list[Hashable]:
        if self.dims is None and rank > 2:
            raise LaunchError(f"The indices have {rank} axes. Name them: make `rows` a DataArray.")
        return list(self.dims if self.dims is not None else [(), ("points",), old][rank])

    def _with_projection(self, result: xr.DataArray) -> xr.DataArray:
        """Replaces the old `grid_mapping` by the indices' own, if that names their coordinate."""
        for attributes in (result.attrs, result.encoding):
            attributes.pop("grid_mapping", None)
        for index in self.indices[::-1]:
            if set(cf_links.projections(index)) <= set(result.coords):
                for ours, theirs in (
                    (result.attrs, index.attrs),
                    (result.encoding, index.encoding),
                ):
                    ours.update({key: theirs[key] for key in ("grid_mapping",) if key in theirs})
        return result

    def dataset(self, x: xr.Dataset) -> xr.Dataset:
        """The old grid is the last two dimensions of the variables that have the most."""
        ranks = on_xarray.numeric_ranks(x)
        grids = {name: x[name].dims[-2:] for name in ranks if ranks[name] == max(ranks.values())}
        first, old = next(iter(grids.items()))
        for name in (name for name, dims in grids.items() if set(dims) != set(old)):
            raise LaunchError(
                f"Variable {first!r} ends in the dimensions {old}, and {name!r} in {grids[name]}. "
                "Transpose the Dataset, or remap them apart."
            )
        results = on_xarray.each_variable(
            (name for name in ranks if set(old) <= set(x[name].dims)),
            lambda name: self.array(x[name].transpose(..., *old)),
        )
        gone = {name for variable in results for name in cf_links.projections(x[variable])}
        # Single numbers, such as a projection, give way to the new grid's. Other data never does.
        gone |= {n for n in self.coordinates.coords if n not in x.data_vars or not x[n].ndim}
        kept = x.drop_dims(old).drop_vars(gone, errors="ignore")
        merged = on_xarray.merged(x, kept, results, "The new grid doesn't fit the other variables")
        cf_links.unlink(merged.variables, x.variables.keys() - merged.variables.keys())
        return merged
