"""Carries a call's arrays to the worker process and back, through a file."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpulab.backends.cuda import contexts, devices, streams
from gpulab.errors import DeviceError
from gpulab.measure.copies import MemorySpan, assign, regions
from gpulab.runtime.call import Call


@dataclasses.dataclass(frozen=True)
class Shipment:
    """`regions` only describe: their addresses belong to the sender."""

    folder: str
    device: int | None
    regions: list[MemorySpan]

    def stored(self, region: MemorySpan) -> np.ndarray:
        """The region's bytes in its file."""
        path = os.path.join(self.folder, str(self.regions.index(region)))
        return np.memmap(path, "u1", "r+") if region.size else np.empty(0, "u1")

    def unpack(self) -> dict[MemorySpan, Any]:
        """A copy of each region, on the device."""
        if self.device is not None:
            devices.cupy().cuda.Device(self.device).use()
        memory = {region: region.allocate(self.device) for region in self.regions}
        for region, copy in memory.items():
            assign(copy, self.stored(region))
        return memory


@contextmanager
def shipped(call: Call) -> Iterator[Shipment]:
    streams.refuse_capture("Work in the worker process", call.device)
    with tempfile.TemporaryDirectory(prefix="gpulab-") as folder, contexts.current(call.device):
        devices.synchronize(call.device)
        described = []
        for number, region in enumerate(regions(call)):
            memory = region.memory()
            try:
                (memory if call.device is None else memory.get()).tofile(
                    os.path.join(folder, str(number))
                )
            except OSError as error:
                raise DeviceError(
                    f"There is no room for `{region.arrays[0].name}` ({region.size:,} B) in "
                    f"{tempfile.gettempdir()}: {error}. Set TMPDIR to a larger folder."
                ) from None
            described.append(
                MemorySpan([dataclasses.replace(a, owner=None) for a in region.arrays])
            )
        yield Shipment(folder, call.device, described)
