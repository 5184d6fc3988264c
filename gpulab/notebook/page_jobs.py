"""A launch as messages for a page, and the page's answer as arrays."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpulab.backends.webgpu.submissions import STATUS_BYTES, Storage, submission_of
from gpulab.errors import DeviceError, LaunchError
from gpulab.measure.copies import Copy, memory_spans, spanned_bytes, writes_of
from gpulab.notebook.page_reports import PageAdapter
from gpulab.runtime.arrays import Array
from gpulab.runtime.describing import describe
from gpulab.runtime.devices import host
from gpulab.runtime.tile_call import TileCall

MAX_BYTES = 64 << 20
# Tornado closes a websocket that is sent a message of over 10 MiB, and so may a proxy, either way.
MESSAGE_BYTES = 1 << 20
# Windows resets a GPU that is busy for 2 s. A software adapter holds up no screen.
LIMIT_MS, SOFTWARE_LIMIT_MS, PATIENCE_MS = 1500, 10_000, 30_000


class Stretch(NamedTuple):
    """Bytes of one of the storages, few enough for a message."""

    storage: int
    offset: int
    size: int


def for_the_page(call: TileCall) -> TileCall:
    """The call on the host, with zeros in the arrays that it only writes, so that they needn't be sent."""
    read, written = call.effects()
    if (size := spanned_bytes(call, read | written)) > MAX_BYTES:
        raise LaunchError(
            f"The arrays span {-(-size >> 20):,} MiB, and a run in the page is capped at "
            f"{MAX_BYTES >> 20} MiB. Launch the kernel on smaller arrays, or on contiguous slices."
        )
    if 0 in call.grid:
        raise LaunchError("The grid is empty, so there is nothing to run.")
    copy = Copy(call, to=host()).call
    for span in memory_spans(copy, writes_of(copy).write_only):
        span.memory()[...] = 0
    return copy


class PageJob:
    """What a page needs to run a call whose arrays are on the host.

    `updated` names the arrays that each launch changes for the next.
    """

    def __init__(self, call: TileCall, adapter: PageAdapter) -> None:
        self.call, self.adapter = call, adapter
        self._submission = submission_of(call, adapter.capabilities)
        self._storages = self._submission.storages
        self.updated = {array.name for array in writes_of(call).updated}
        self._returned: list[tuple[int, int, Array]] = []  # each with its storage and its offset
        self._wanted: list[Stretch] = []

    def uploads(self) -> Iterator[tuple[Stretch, np.ndarray]]:
        """A buffer starts as zeros, so those are left out."""
        for index, storage in enumerate(self._storages):
            image = _image_of(storage)
            for stretch in _stretches(index, 0, storage.size):
                if (part := image[stretch.offset :][: stretch.size]).any():
                    yield stretch, part

    def plan(self, names: Collection[str]) -> dict[str, Any]:
        """`Job` in extension/src/widgets/webgpu/launch.ts. It asks for the arrays with those names."""
        self._returned, self._wanted = [], []
        for index, storage in enumerate(self._storages):
            for piece in storage.pieces:
                if arrays := [array for array in piece.arrays if array.name in names]:
                    shift = piece.offset - piece.address
                    start, end = min(a.address for a in arrays), max(a.end for a in arrays)
                    self._wanted += _stretches(index, start + shift, end + shift)
                    self._returned += [(index, a.address + shift, a) for a in arrays]
        if self._submission.shader.failures:
            self._wanted.append(Stretch(len(self._storages) - 1, 0, STATUS_BYTES))
        return {
            "wgsl": self._submission.shader.wgsl,
            "storages": list(map(self._described, self._storages)),
            "dispatches": [
                {"uniforms": np.frombuffer(uniforms, "<u4").tolist(), "workgroups": workgroups}
                for uniforms, workgroups in self._submission.dispatches
            ],
            "wanted": self._wanted,
            "limit_ms": SOFTWARE_LIMIT_MS if self.adapter.software else LIMIT_MS,
            "patience_ms": PATIENCE_MS,
        }

    def _described(self, storage: Storage) -> dict[str, Any]:
        updated = any(a.name in self.updated for piece in storage.pieces for a in piece.arrays)
        return {"size": storage.size, "writable": storage.writable, "updated": updated}

    @property
    def parts(self) -> int:
        """How many messages the answer takes."""
        return len(self._wanted)

    def answer(self, parts: Sequence[memoryview | bytes]) -> dict[str, Array]:
        """The call's arrays by name, with those that `plan` asked for as the page has left them.

        A failure that the shader reports, such as an assertion's, is raised.
        """
        if [len(part) for part in parts] != [stretch.size for stretch in self._wanted]:
            raise DeviceError(
                f"The page sent back {sum(map(len, parts)):,} B in {len(parts)} parts, not "
                f"{sum(each.size for each in self._wanted):,} B in {self.parts}. Try again."
            )
        if self._submission.shader.failures:
            self._submission.shader.raise_failure(bytes(parts[-1]))
        images = [np.zeros(storage.size, "u1") for storage in self._storages]
        for (index, offset, size), part in zip(self._wanted, parts, strict=True):
            images[index][offset : offset + size] = np.frombuffer(part, "u1")
        found = {array.name: array for array in self.call.arrays}
        for index, offset, array in self._returned:
            memory = images[index][offset:]
            found[array.name] = replace(array, address=describe("", memory).address, owner=memory)
        return found


def _image_of(storage: Storage) -> np.ndarray:
    """Only the arrays' own elements go in. What lies between them is no business of the page's."""
    image = np.zeros(storage.size, "u1")
    image[: len(storage.prefix)] = np.frombuffer(storage.prefix, "u1")
    for piece in storage.pieces:
        for array in piece.arrays:
            memory, bits = image[piece.offset + array.address - piece.address :], array.bits()
            array.device.view(memory, array, bits.dtype)[...] = bits
    return image


def _stretches(storage: int, start: int, end: int) -> list[Stretch]:
    """In whole words, since WebGPU copies no less."""
    start, end = start & ~3, (end + 3) & ~3
    return [
        Stretch(storage, offset, min(end - offset, MESSAGE_BYTES))
        for offset in range(start, end, MESSAGE_BYTES)
    ]
