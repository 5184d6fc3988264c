"""What a task of `gl.from_zarr` indexes."""

import itertools
from typing import Any

import numpy as np
import zarr

from gpulab.chunks.codecs import coder_for, on_cpu
from gpulab.chunks.codecs.chains import chain_of
from gpulab.chunks.stores import present
from gpulab.chunks.unpacking import Unpacking
from gpulab.runtime import devices
from gpulab.runtime.backend import Device


class RegionReader:
    """Like a read-only array, for the indices that Dask gives.

    With `on_device`, values go to each worker's own device, if the caller has a GPU to receive them.
    """

    tasks: tuple[tuple[int, ...], ...]  # only for `lineage`

    def __init__(
        self, array: zarr.Array, unpacking: Unpacking | None, on_device: bool, host_decodes: bool
    ) -> None:
        self.array, self.unpacking, self.host_decodes = array, unpacking, host_decodes
        self.chain, self.shape, self.ndim = chain_of(array), array.shape, array.ndim
        self.dtype = unpacking.dtype if unpacking else np.dtype(array.dtype)
        self.on_device = bool(on_device and unpacking and not devices.why_cpu())

    def device(self) -> Device:
        return devices.default_device() if self.on_device else devices.host()

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        parts = zip(key + (slice(None),) * self.ndim, self.shape, strict=False)
        pairs = list(itertools.starmap(_span, parts))
        return self._values([span for span, _ in pairs])[(*(rest for _, rest in pairs), ...)]

    def _values(self, region: list[slice]) -> Any:
        device = self.device()
        with device.current():
            if 0 in (shape := [part.stop - part.start for part in region]):
                return device.xp.empty(shape, self.dtype)
            coder = on_cpu if self.host_decodes else coder_for(device)
            values = coder.read(present(self.array), self.chain, region, device)
            return self.unpacking(device.asarray(values), device.xp) if self.unpacking else values


def _span(part: Any, length: int) -> tuple[slice, Any]:
    """What an index along one axis needs to be read, and what it then takes from that."""
    if isinstance(part, slice):
        taken = range(length)[part]
        low, high = sorted((taken[0], taken[-1])) if taken else (0, -1)
        return slice(low, high + 1), slice(None, None, taken.step)
    places = np.asarray(part, np.intp) % max(length, 1)
    low, high = (int(places.min()), int(places.max())) if places.size else (0, -1)
    return slice(low, high + 1), (places - low).tolist()
