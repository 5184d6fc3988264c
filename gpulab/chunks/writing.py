"""`gl.to_zarr`."""

import os
from collections.abc import Sequence
from contextlib import closing
from importlib import import_module
from typing import Any

from gpulab.chunks.mapping import library_for
from gpulab.chunks.progress import Progress
from gpulab.errors import Error, LaunchError
from gpulab.runtime.arrays import library_of


def to_zarr(
    array: Any,
    target: Any,
    *,
    chunks: Sequence[int] | None = None,
    shards: Sequence[int] | None = None,
    compressors: Any = "auto",
    zarr_format: int | None = None,
    progress: bool = True,
) -> Any:
    """Computes a lazy array into `target`, with one writer for each shard. Returns the Zarr object.

    `target` is a Zarr array to fill, or a new path or store. The options describe a new one.
    """
    try:
        import zarr
    except ImportError:
        raise Error('This needs Zarr. In gpulab\'s folder, run: pip install ".[chunks]"') from None
    labelled = library_of(array) == "xarray"
    if not labelled and library_of(array) not in ("dask", "cubed"):
        raise LaunchError(
            f"gl.to_zarr takes a Dask, Cubed or xarray array, not a {type(array).__name__}."
        )

    def layout(data: Any) -> dict[str, Any]:
        default = tuple(max(*sizes, 1) for sizes in data.chunks)
        options = {"chunks": tuple(chunks or shards or default), "shards": shards and tuple(shards)}
        return options | ({} if compressors == "auto" else {"compressors": compressors})

    if isinstance(target, zarr.Array):
        if chunks or shards or zarr_format or compressors != "auto":
            raise LaunchError(
                "`target` is a Zarr array already, so it has its chunks, shards and format."
            )
        pairs, result = [(_fitting(array, target), target)], target
    else:
        target = os.fspath(target) if isinstance(target, os.PathLike) else target
        try:
            if labelled:
                pairs = import_module("gpulab.chunks.on_xarray").create_store(
                    array, target, zarr_format, layout
                )
                result = zarr.open_group(target, mode="r+")
            else:
                options = {
                    "shape": array.shape,
                    "dtype": array.dtype,
                    "zarr_format": zarr_format or 3,
                }
                result = zarr.create_array(target, **options, **layout(array))
                pairs = [(array, result)]
        except (FileExistsError, zarr.errors.ContainsArrayError, zarr.errors.ContainsGroupError):
            raise LaunchError(
                f"{target} holds data already. Delete it, or pass the open Zarr array to overwrite it."
            ) from None
        except (OSError, ValueError) as error:
            raise LaunchError(f"Can't create {target}: {error}") from None
    with closing(Progress(progress)) as report:
        for library in {library_for(data) for data, _ in pairs}:
            own = [
                (_in_whole_shards(x, to), to)
                for x, to in pairs
                if library_for(x) is library and x.size
            ]
            library.store(own, report)
    return result


def _fitting(array: Any, target: Any) -> Any:
    if not hasattr(array, "shape"):
        raise LaunchError("A Dataset needs a path or a store, not one Zarr array.")
    if array.shape != target.shape:
        raise LaunchError(f"The array has shape {array.shape}, but the target has {target.shape}.")
    if target.read_only:
        raise LaunchError('The target is read-only. Open it with mode="r+".')
    data = array.data if library_of(array) == "xarray" else array
    return library_for(data).lazy(data, None)


def _in_whole_shards(array: Any, target: Any) -> Any:
    """Zarr rewrites a whole shard, or chunk, for any write to it: two writers would lose data."""
    units = zip(array.chunks, target.shards or target.chunks, strict=True)
    return array.rechunk(tuple(max(max(sizes) // unit, 1) * unit for sizes, unit in units))
