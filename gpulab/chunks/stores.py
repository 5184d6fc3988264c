"""Finds Zarr stores and arrays in a way that means the same in every process."""

import os
from pathlib import Path
from typing import Any

import zarr
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath

from gpulab.errors import LaunchError
from gpulab.runtime.describing import library_of

_TARGET = "`target` is a {}. Give a new path or store, or a Zarr array to fill."


def located(target: Any, wanted: str = _TARGET) -> StorePath:
    """What Zarr takes for a store, but with an absolute path: a worker has a folder of its own."""
    if isinstance(target, StorePath):
        return located(target.store) / target.path
    if type(target) is LocalStore:
        return StorePath(LocalStore(target.root.resolve(), read_only=target.read_only))
    if isinstance(target, Store):
        return StorePath(target)
    if isinstance(target, str) and target.startswith("file://"):
        target = target.removeprefix("file://")  # fsspec wouldn't make the folders
    if isinstance(target, str) and ("://" in target or "::" in target):
        try:
            return StorePath(FsspecStore.from_url(target))
        except (ImportError, ValueError) as error:
            raise LaunchError(f"Can't open {target}: {error}") from None
    if isinstance(target, str | os.PathLike):
        return located(LocalStore(Path(target).expanduser()))
    if target is None or isinstance(target, dict):
        return StorePath(MemoryStore(target))
    if library_of(target) == "fsspec":
        return StorePath(FsspecStore.from_mapper(target))
    raise LaunchError(wanted.format(type(target).__name__))


def array_at(place: StorePath, like: zarr.Array) -> zarr.Array:
    """An array with `like`'s metadata and its chunks at `place`. Nothing is read or written."""
    return zarr.Array(zarr.AsyncArray(like.metadata, place, getattr(like, "config", None)))


def anchored(array: zarr.Array) -> zarr.Array:
    """The same array by its absolute path, so that each worker finds the same files."""
    return present(array_at(located(array.store_path), array))


def present(array: zarr.Array) -> zarr.Array:
    """The array, unless its local files are gone. Zarr would read fill values, and write anew."""
    place = array.store_path
    document = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
    if (
        isinstance(place.store, LocalStore)
        and not (place.store.root / place.path / document).exists()
    ):
        raise LaunchError(
            f"There is no Zarr array at {place}. It was deleted, it is on another machine's disk, "
            "or it was opened by a relative path from another folder. Open it again."
        )
    return array


def keeps_empty_chunks(array: zarr.Array) -> bool:
    """Whether a chunk that holds only the fill value is stored all the same."""
    default = zarr.config.get("array.write_empty_chunks")
    wanted = getattr(getattr(array, "config", None), "write_empty_chunks", default)
    return wanted or array.fill_value is None


def dimension_names(array: zarr.Array) -> tuple[str | None, ...]:
    """Empty if it has none."""
    names = getattr(array.metadata, "dimension_names", None)
    return tuple(names or array.attrs.get("_ARRAY_DIMENSIONS", ()))
