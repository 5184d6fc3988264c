"""Has wgpu carry out a submission, on its own buffers or on others with the same layout."""

import struct
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpulab.backends.webgpu.connection import Connection
from gpulab.backends.webgpu.memory import OFFSET_BITS, STORAGE, Allocation, whole_words
from gpulab.backends.webgpu.pipelines import bind_group, pipeline_of
from gpulab.backends.webgpu.submissions import STATUS_BYTES, Storage, Submission
from gpulab.runtime.arrays import Array

_MAX_BIND_GROUPS = 8  # that are kept for one submission


class _Transfer(NamedTuple):
    """Whole words of a launch's buffer number `source`, and their offset in a binding."""

    source: int
    start: int
    size: int
    offset: int
    written: bool


class _StorageLayout(NamedTuple):
    """One binding: a range of its only piece's buffer, or if `gathered` a new buffer of copies."""

    size: int
    prefix: bytes
    pieces: list[_Transfer]
    gathered: bool


class Encoding:
    """A submission's pipeline and uniforms, which keep no array alive.

    `order` maps the high bits of each buffer's address to its place in `submit`'s `allocations`.
    """

    def __init__(
        self,
        connection: Connection,
        submission: Submission,
        order: Mapping[int, int],
        written: Collection[Array],
    ) -> None:
        self._connection, self._shader = connection, submission.shader
        writable = tuple(storage.writable for storage in submission.storages)
        self._pipeline = pipeline_of(connection, self._shader.wgsl, writable)
        storages = submission.storages[: -1 if self._shader.failures else None]
        self._storages = [_layout(storage, order, written) for storage in storages]
        self._gathers = any(storage.gathered and storage.pieces for storage in self._storages)
        self._status = connection.buffer(STATUS_BYTES, STORAGE) if self._shader.failures else None
        self._uniforms = [
            self._holding(each.uniforms, len(each.uniforms), "UNIFORM|COPY_DST")
            for each in submission.dispatches
        ]
        self._images = [bytearray(each.uniforms) for each in submission.dispatches]
        self._scalars = submission.scalars
        self._workgroups = [each.workgroups for each in submission.dispatches]
        self._groups: dict[tuple[int, ...], list[Any]] = {}

    def _holding(self, prefix: bytes, size: int, usage: str) -> Any:
        buffer = self._connection.buffer(size, usage)
        if prefix:
            with self._connection as device:
                device.queue.write_buffer(buffer, 0, prefix)
        return buffer

    def _pass(self, device: Any, scalars: Sequence[float]) -> None:
        """Writes changed scalars to the uniforms. Earlier launches in the queue keep their own."""
        for image, buffer in zip(self._images, self._uniforms, strict=True):
            changed = bytearray(image)
            for (offset, format), number in zip(self._scalars, scalars, strict=True):
                struct.pack_into(format, changed, offset, number)
            if changed != image:
                device.queue.write_buffer(buffer, 0, changed)
                image[:] = changed

    def submit(self, allocations: Sequence[Allocation], scalars: Sequence[float]) -> None:
        """It waits only if the shader can fail."""
        with (connection := self._connection) as device:
            if scalars:
                self._pass(device, scalars)
            key = tuple(each.serial for each in allocations)
            copies: list[tuple[Any, Any, _Transfer]] = []
            if (groups := self._groups.get(key)) is None:
                groups, copies = self._bound(device, allocations)
                if len(self._groups) >= _MAX_BIND_GROUPS:
                    self._groups.clear()
                if not self._gathers:  # such a group would keep a copy of the arrays
                    self._groups[key] = groups
            with connection.commands() as encoder:
                if self._status:
                    encoder.clear_buffer(self._status)
                if copies:
                    connection.mark(encoder)
                for own, binding, piece in copies:
                    encoder.copy_buffer_to_buffer(
                        own, piece.start, binding, piece.offset, piece.size
                    )
                self._dispatch(encoder, groups)
                for own, binding, piece in (each for each in copies if each[2].written):
                    encoder.copy_buffer_to_buffer(
                        binding, piece.offset, own, piece.start, piece.size
                    )
                if copies:
                    connection.mark(encoder)
            if self._status:
                connection.read(self._status, 0, status := np.empty(STATUS_BYTES, np.uint8))
                self._shader.raise_failure(status.tobytes())

    def _dispatch(self, encoder: Any, groups: list[Any]) -> None:
        compute = self._connection.begin_pass(encoder)
        compute.set_pipeline(self._pipeline.handle)
        for group, workgroups in zip(groups, self._workgroups, strict=True):
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(*workgroups)
        compute.end()

    def _bound(
        self, device: Any, allocations: Sequence[Allocation]
    ) -> tuple[list[Any], list[tuple[Any, Any, _Transfer]]]:
        """A bind group for each dispatch, and each gathered piece with its two buffers."""
        ranges, copies = [], []
        for size, prefix, pieces, gathered in self._storages:
            if gathered:
                ranges.append((buffer := self._holding(prefix, size, STORAGE), 0, size))
                copies += [(allocations[each.source].buffer, buffer, each) for each in pieces]
            else:
                [piece] = pieces
                ranges.append((allocations[piece.source].buffer, piece.start - piece.offset, size))
        if self._status:
            ranges.append((self._status, 0, STATUS_BYTES))
        groups = [
            bind_group(device, self._pipeline, [(uniforms, 0, uniforms.size), *ranges])
            for uniforms in self._uniforms
        ]
        return groups, copies


def _layout(
    storage: Storage, order: Mapping[int, int], written: Collection[Array]
) -> _StorageLayout:
    pieces = []
    for piece in storage.pieces:
        number, start = divmod(piece.address, 2**OFFSET_BITS)
        first, end = whole_words(start, piece.size)
        changes = storage.writable and any(array in written for array in piece.arrays)
        offset = piece.offset - (start - first)
        pieces.append(_Transfer(order[number], first, end - first, offset, changes))
    gathered = len(pieces) != 1 or bool(storage.prefix)
    return _StorageLayout(storage.size, storage.prefix, pieces, gathered)
