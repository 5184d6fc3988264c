"""Writes into a new Zarr store, or into an array that exists."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import zarr

from gpulab.chunks.claim import Claim
from gpulab.chunks.codecs import coder_for, files
from gpulab.chunks.codecs.chains import chain_or_reason
from gpulab.chunks.codecs.shards import Index, key_of
from gpulab.chunks.drafts import Part, drafted
from gpulab.chunks.mapping import library_for
from gpulab.chunks.packing import Packing
from gpulab.chunks.progress import Progress
from gpulab.chunks.stores import anchored, array_at, dimension_names, keeps_empty_chunks, located
from gpulab.errors import LaunchError
from gpulab.runtime.describing import device_of, library_of
from gpulab.runtime.masks import unmasked
from gpulab.runtime.transfer import to_numpy


def create(
    source: Any,
    target: Any,
    progress: bool,
    chunks: Any,
    shards: Any,
    compressors: Any,
    zarr_format: int,
) -> Any:
    """The metadata is written last, so not even a killed process leaves a store that opens."""
    place = located(target)
    with Claim(place, new=True) as claim:
        _require_reach(claim, source)
        parts, metadata = drafted(source, chunks, shards, compressors, zarr_format)
        _write(claim, parts, progress)
        if place.path:  # a group finds only the members that have groups above them
            parent = place.path.rpartition("/")[0]
            zarr.open_group(place.store, path=parent, mode="a", zarr_format=zarr_format)
        claim.run(claim.put, metadata)
    opened = zarr.open_group if library_of(source) == "xarray" else zarr.open_array
    return opened(place, mode="r+", zarr_format=zarr_format)


def fill(source: Any, target: zarr.Array, progress: bool) -> None:
    if not hasattr(source, "dtype"):
        raise LaunchError("A Dataset needs a path or a store, not one Zarr array.")
    target, attrs = anchored(target), {}
    if library_of(source) == "xarray":
        source, attrs = _in_order(source, dimension_names(target)), source.attrs
        source = library_for(source.data).lazy(source.data, None)
    if source.shape != target.shape:
        raise LaunchError(f"The array has shape {source.shape}, but the target has {target.shape}.")
    part = Part(source, target, "", Packing(target, "The array", attrs))
    with Claim(target.store_path, new=False) as claim:
        _require_reach(claim, source)
        try:
            _write(claim, [part], progress)
        except BaseException as error:
            error.add_note(f"{claim.name} may now hold some new values among its old ones.")
            raise


def _in_order(source: Any, names: Sequence[str | None]) -> Any:
    """Transposed to the target's dimensions. Those with no name keep their order."""
    others = (dim for dim in source.dims if dim not in names)
    dims = [name or next(others, None) for name in names]
    if names and (set(dims) != set(source.dims) or len(dims) != source.ndim):
        raise LaunchError(
            f"The array has dimensions {source.dims}, but the target has {names}. Rename them."
        )
    return source.transpose(*dims) if names else source


def _is_lazy(values: Any) -> bool:
    return library_of(values) in ("dask", "cubed")


def _require_reach(claim: Claim, source: Any) -> None:
    """Refuses, before any work starts, a target that the source's workers can't write to."""
    arrays = [source]
    if library_of(source) == "xarray":
        labelled = [*getattr(source, "data_vars", {"": source}).values(), *source.coords.values()]
        arrays = [array.data for array in labelled if array.chunks is not None]
    for library, array in {library_for(array): array for array in arrays}.items():
        claim.require_answers(library.on_workers(claim.answer, array))


class _ChunkWriter:
    """What a task calls, with a chunk and the place of its first element."""

    def __init__(self, claim: Claim, part: Part) -> None:
        self.claim, self.path, self.packing = claim, part.path, part.packing
        self.array = array_at(located({}), part.array)  # only the metadata has to travel
        self.chain, self.keeps_empty = chain_or_reason(part.array), keeps_empty_chunks(part.array)

    def __call__(self, chunk: Any, corner: Sequence[int]) -> None:
        chunk = unmasked(chunk, self.packing.label)
        if library_of(chunk) == "cupy" and (encoded := self._encoded(chunk, corner)):
            self.claim.run(self._put, encoded)
            return
        stored = self.packing(to_numpy(chunk))
        region = tuple(slice(i, i + n) for i, n in zip(corner, stored.shape, strict=True))
        self.claim.run(self._store, region, stored)

    def _encoded(self, chunk: Any, corner: Sequence[int]) -> dict[Index, Any] | None:
        """The chunk's files, if its own device can make them."""
        coder = coder_for(device := device_of(chunk))
        if isinstance(self.chain, str) or coder.why_not_encoded(self.chain):
            return None
        with device.current():
            if (stored := self.packing.packed_on_device(chunk, device.xp)) is None:
                return None
            return coder.encoded(stored, corner, self.chain, self.keeps_empty, device)

    def _put(self, encoded: dict[Index, Any]) -> None:
        # Any store but a folder may keep what it is given, and pinned memory is scarce.
        keeps = self.claim.folder is None
        contents = {
            key_of(self.array, file): data.copy() if keeps and data is not None else data
            for file, data in encoded.items()
            if data is not None or not self.claim.new
        }
        with self.claim.writing() as place:
            files.write(place / self.path, contents)

    def _store(self, region: tuple[slice, ...], stored: Any) -> None:
        with self.claim.writing() as place:
            array_at(place / self.path, self.array)[region] = stored


def _write(claim: Claim, parts: Sequence[Part], progress: bool) -> None:
    lazy: dict[Any, list] = {}
    for part in (part for part in parts if part.values.size):
        if _is_lazy(part.values):
            library = library_for(part.values)
            values = _in_whole_shards(library.checked(part.values, part.packing.label), part.array)
            lazy.setdefault(library, []).append((values, _ChunkWriter(claim, part)))
        else:
            _ChunkWriter(claim, part)(part.values, (0,) * part.values.ndim)
    with closing(Progress(progress)) as report:
        for library, pairs in lazy.items():
            library.store(pairs, claim, report)


def _in_whole_shards(array: Any, target: zarr.Array) -> Any:
    """Rechunks so that each shard, or each chunk if there are none, has one writer.

    Zarr rewrites a whole file for any write to it, so two writers would lose data.
    """
    units = zip(array.chunks, target.shards or target.chunks, strict=True)
    return array.rechunk(tuple(max(max(sizes) // unit, 1) * unit for sizes, unit in units))
