"""The reader from which each task of `gl.from_zarr` gets its region of a Zarr array."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import zarr

from gpulab.chunks.codecs import coder_for, on_cpu
from gpulab.chunks.codecs.chains import chain_or_reason
from gpulab.chunks.stores import present
from gpulab.chunks.unpacking import Unpacking
from gpulab.runtime import devices
from gpulab.runtime.backend import Device
from gpulab.runtime.describing import device_of
from gpulab.runtime.transfer import to_numpy


class Placement(NamedTuple):
    """Whether a worker's own device may decode, and whether it gets the values."""

    decodes: bool
    keeps: bool


ON_HOST = Placement(decodes=False, keeps=False)


class RegionReader:
    """Like a read-only array, for the indices that Dask gives. Only numbers have an `unpacking`."""

    tasks: tuple[tuple[int, ...], ...]  # only for `lineage`

    def __init__(
        self, array: zarr.Array, unpacking: Unpacking | None, placement: Placement
    ) -> None:
        self.array, self.unpacking = array, unpacking
        self.placement = placement if unpacking else ON_HOST
        self.chain, self.shape, self.ndim = chain_or_reason(array), array.shape, array.ndim
        self.dtype = unpacking.dtype if unpacking else np.dtype(array.dtype)

    def home(self) -> Device:
        """The device that holds the values which it returns."""
        return devices.default_device() if self.placement.keeps else devices.host()

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        parts = zip(key + (slice(None),) * self.ndim, self.shape, strict=False)
        pairs = list(itertools.starmap(_span, parts))
        return self._values([span for span, _ in pairs])[(*(rest for _, rest in pairs), ...)]

    def _values(self, region: list[slice]) -> Any:
        decodes, keeps = self.placement
        device = devices.default_device() if decodes or keeps else devices.host()
        with device.current():
            if 0 in (shape := [part.stop - part.start for part in region]):
                return self.home().xp.empty(shape, self.dtype)
            coder = coder_for(device) if decodes else on_cpu
            values = coder.read(present(self.array), self.chain, region, device)
            if not self.unpacking:
                return values
            unpacker = device if keeps else device_of(values)
            values = self.unpacking(unpacker.asarray(values), unpacker.xp)
            return values if keeps else to_numpy(values)


def _span(part: Any, length: int) -> tuple[slice, Any]:
    """What an index along one axis needs to be read, and what it then takes from that."""
    if isinstance(part, slice):
        taken = range(length)[part]
        low, high = sorted((taken[0], taken[-1])) if taken else (0, -1)
        return slice(low, high + 1), slice(None, None, taken.step)
    places = np.asarray(part, np.intp) % max(length, 1)
    low, high = (int(places.min()), int(places.max())) if places.size else (0, -1)
    return slice(low, high + 1), (places - low).tolist()
