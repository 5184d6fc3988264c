"""Remembers which blocks last touched each element, to find accesses that conflict."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpulab.backends.cpu.buffers import shaped, zeros_for
from gpulab.backends.cpu.checker.findings import first_lane
from gpulab.backends.cpu.checker.ordering import Ordering
from gpulab.backends.cpu.sites import Site, Tiles
from gpulab.runtime.arrays import Array
from gpulab.tileir.effects import Access

_EPOCH_BITS = 16

# Accesses come in four sorts, by (writes, atomic).
Sort = tuple[bool, bool]
PLAIN_WRITE = (True, False)


def sort_of(access: Access) -> Sort:
    return access.writes, access.atomic


def _conflict(a: Sort, b: Sort) -> bool:
    return (a[0] or b[0]) and not (a[1] and b[1])


@dataclass(frozen=True)
class Race:
    offset: int
    block: int
    other_block: int
    other_op: int


class Stamps:
    """Packs a block's number plus one, its epoch and an op's number. Zero is "nobody"."""

    def __init__(self, blocks: int, ops: int, ordering: Ordering | None) -> None:
        self.ordering = ordering
        self.op_bits = ops.bit_length()
        self.block_shift = self.op_bits + (_EPOCH_BITS if ordering else 0)
        self.dtype = np.min_scalar_type(-((blocks + 1) << self.block_shift))  # signed

    def pack(self, blocks: np.ndarray, op: int) -> np.ndarray:
        stamps = (blocks + 1) << self.block_shift | op
        if self.ordering:
            stamps |= np.minimum(self.ordering.epochs(blocks), 2**_EPOCH_BITS - 1) << self.op_bits
        return stamps.astype(self.dtype)

    def unpack(self, stamp: int) -> tuple[int, int, int]:
        """The block, the epoch and the op."""
        block, rest = divmod(stamp, 1 << self.block_shift)
        return block - 1, *divmod(rest, 1 << self.op_bits)

    def differ_in_block(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a != 0) & (b != 0) & ((a ^ b) >> self.block_shift != 0)


class Shadow:
    """The history of a group of overlapping arrays, in cells that none of their elements splits.

    Each sort of access has a table of its latest stamps. A second one keeps an earlier stamp of
    another block, since a block's own access would otherwise hide the others'.
    """

    def __init__(self, group: list[Array], sorts: set[Sort], stamps: Stamps) -> None:
        self._group, self._start = group, group[0].address
        self._unit = math.gcd(
            *(n for b in group for n in (b.dtype.itemsize, b.address - self._start))
        )
        self._cells = (max(buffer.end for buffer in group) - self._start) // self._unit
        self._sorts = {sort for sort in sorts if any(_conflict(sort, other) for other in sorts)}
        self._stamps = stamps
        self._tables: dict[tuple[Sort, int], np.ndarray] = {}

    def watches(self, sort: Sort) -> bool:
        return sort in self._sorts

    def _planes(self, sort: Sort, rank: int, buffer: Array) -> list[np.ndarray]:
        """A table as arrays that stand for the buffer's span, one for each cell of an element."""
        if (sort, rank) not in self._tables:
            self._tables[sort, rank] = zeros_for(self._group, self._cells, self._stamps.dtype)
        first, width = (
            (buffer.address - self._start) // self._unit,
            buffer.dtype.itemsize // self._unit,
        )
        table = self._tables[sort, rank]
        return [table[first + cell :: width][: buffer.span] for cell in range(width)]

    def written(self, buffer: Array) -> np.ndarray:
        """Whether a plain store has reached each element."""
        return self._stores(buffer) != 0

    def all_written(self, buffer: Array) -> bool:
        return bool(self._stores(buffer).min())

    def _stores(self, buffer: Array) -> np.ndarray:
        return shaped(buffer, self._planes(PLAIN_WRITE, 0, buffer)[0])

    def touch(self, site: Site, sort: Sort, blocks: np.ndarray, op: int) -> Iterator[Race]:
        """Notes an access by `blocks`, which is shaped like its tiles, and yields its races."""
        stamps = self._stamps.pack(blocks, op)
        nobody = np.zeros((1,) * blocks.ndim, stamps.dtype)
        for other, rank in list(self._tables):
            if _conflict(sort, other):
                for plane in self._planes(other, rank, site.buffer):
                    if (others := site.read(plane, nobody)).any():
                        yield from self._races(site, others, stamps)
        corners = site.corners() if sort == PLAIN_WRITE and isinstance(site, Tiles) else None
        for cell, plane in enumerate(self._planes(sort, 0, site.buffer)):
            earlier = nobody if sort == PLAIN_WRITE else site.read(plane, nobody)
            covered = [earlier.copy(), stamps] if earlier.any() else [stamps]
            site.write(plane, stamps)
            # Where the corners show that no block's store hid another's, the rest needn't be read.
            if (
                corners
                and not self._stamps.differ_in_block(corners.read(plane, nobody), stamps).any()
            ):
                continue
            latest = site.read(plane, nobody)
            for hidden in (each for each in covered if (each != latest).any()):
                if sort == PLAIN_WRITE:
                    yield from self._races(site, latest, stamps)
                elif (differs := self._stamps.differ_in_block(hidden, latest)).any():
                    offsets, kept, differs = site.elements.lanes(hidden, differs)
                    self._planes(sort, 1, site.buffer)[cell][offsets[differs]] = kept[differs]

    def _races(self, site: Site, others: np.ndarray, ours: np.ndarray) -> Iterator[Race]:
        racing, unpack = self._stamps.differ_in_block(others, ours), self._stamps.unpack
        if (ordering := self._stamps.ordering) and racing.any():
            pairs = np.stack([np.broadcast_to(x, racing.shape)[racing] for x in (others, ours)], 1)
            # Neighbouring lanes mostly repeat the same pair.
            starts = np.flatnonzero(np.diff(pairs, axis=0, prepend=-1).any(1))
            ordered = [
                ordering.precedes(*unpack(other)[:2], unpack(our)[0])
                for other, our in pairs[starts].tolist()
            ]
            racing[racing] = ~np.repeat(ordered, np.diff(starts, append=len(pairs)))
        if racing.any():
            offset, our, other = first_lane(racing, site.elements.offsets, ours, others)
            other_block, _, other_op = unpack(other)
            yield Race(offset, unpack(our)[0], other_block, other_op)
