"""Carries a call's arrays to the worker process and back, through a file."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpulab.errors import DeviceError
from gpulab.measure.copies import MemorySpan, assign, regions
from gpulab.runtime.backend import Device
from gpulab.runtime.call import Call
from gpulab.runtime.transfer import to_numpy


@dataclasses.dataclass(frozen=True)
class Shipment:
    """A call's arrays, as one file in `folder` for each region.

    `regions` give only the layouts, since their addresses belong to the sending process.
    """

    folder: str
    device: Device
    regions: list[MemorySpan]

    def stored(self, region: MemorySpan) -> np.ndarray:
        """The region's bytes in its file."""
        path = os.path.join(self.folder, str(self.regions.index(region)))
        return np.memmap(path, "u1", "r+") if region.size else np.empty(0, "u1")

    def unpack(self) -> dict[MemorySpan, Any]:
        """A copy of each region, on the device."""
        memory = {region: region.allocate(self.device) for region in self.regions}
        for region, copy in memory.items():
            assign(copy, self.stored(region))
        return memory


@contextmanager
def shipped(call: Call) -> Iterator[Shipment]:
    call.device.refuse_capture("Work in the worker process")
    with tempfile.TemporaryDirectory(prefix="gpulab-") as folder, call.device.current():
        call.device.wait()
        described = []
        for number, region in enumerate(regions(call)):
            memory = region.memory()
            try:
                to_numpy(memory).tofile(os.path.join(folder, str(number)))
            except OSError as error:
                raise DeviceError(
                    f"There is no room for `{region.arrays[0].name}` ({region.size:,} B) in "
                    f"{tempfile.gettempdir()}: {error}. Set TMPDIR to a larger folder."
                ) from None
            described.append(
                MemorySpan([dataclasses.replace(a, owner=None) for a in region.arrays])
            )
        yield Shipment(folder, call.device, described)
