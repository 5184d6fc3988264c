"""Carries a call's arrays to the worker process and back, through a file."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpulab.errors import DeviceError
from gpulab.measure.copies import MemorySpan, assign, memory_spans
from gpulab.runtime.backend import Device
from gpulab.runtime.call import Call
from gpulab.runtime.transfer import to_numpy


@dataclasses.dataclass(frozen=True)
class Shipment:
    """A call's arrays, as one file in `folder` for each span.

    `spans` give only the layouts, since their addresses belong to the sending process.
    """

    folder: str
    device: Device
    spans: list[MemorySpan]

    def stored(self, span: MemorySpan) -> np.ndarray:
        """The span's bytes in its file."""
        path = os.path.join(self.folder, str(self.spans.index(span)))
        return np.memmap(path, "u1", "r+") if span.size else np.empty(0, "u1")

    def unpack(self) -> dict[MemorySpan, Any]:
        """A copy of each span, on the device."""
        memory = {span: span.allocate(self.device) for span in self.spans}
        for span, copy in memory.items():
            assign(copy, self.stored(span))
        return memory


@contextmanager
def shipped(call: Call) -> Iterator[Shipment]:
    call.device.refuse_capture("Work in the worker process")
    with tempfile.TemporaryDirectory(prefix="gpulab-") as folder, call.device.current():
        call.device.wait()
        described = []
        for number, span in enumerate(memory_spans(call)):
            memory = span.memory()
            try:
                to_numpy(memory).tofile(os.path.join(folder, str(number)))
            except OSError as error:
                raise DeviceError(
                    f"There is no room for `{span.arrays[0].name}` ({span.size:,} B) in "
                    f"{tempfile.gettempdir()}: {error}. Set TMPDIR to a larger folder."
                ) from None
            described.append(MemorySpan([dataclasses.replace(a, owner=None) for a in span.arrays]))
        yield Shipment(folder, call.device, described)
