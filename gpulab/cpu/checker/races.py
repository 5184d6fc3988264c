"""Remembers which blocks last touched each element, to find accesses that conflict."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpulab.cpu.buffers import Buffer
from gpulab.cpu.checker.findings import first_lane
from gpulab.cpu.checker.ordering import Ordering
from gpulab.cpu.sites import Site
from gpulab.tileir.effects import Access

# A stamp holds the block's number plus one, its epoch and the number of the op. Zero is "nobody".
_OP_BITS, _BLOCK_SHIFT = 14, 30
_MAX_EPOCH = 2 ** (_BLOCK_SHIFT - _OP_BITS) - 1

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


class Shadow:
    """The history of a group of overlapping arrays, in cells that none of their elements splits.

    Each sort of access has a table of its latest stamps. A second one keeps an earlier stamp of
    another block, since a block's own access would otherwise hide the others'.
    """

    def __init__(self, group: list[Buffer], sorts: set[Sort], ordering: Ordering | None) -> None:
        self._start = group[0].address
        self._unit = math.gcd(*(n for b in group for n in (b.dtype.itemsize, b.address - self._start)))
        self._cells = (max(buffer.end for buffer in group) - self._start) // self._unit
        self._sorts = {sort for sort in sorts if any(_conflict(sort, other) for other in sorts)}
        self._ordering = ordering
        self._tables: dict[tuple[Sort, int], np.ndarray] = {}

    def watches(self, sort: Sort) -> bool:
        return sort in self._sorts

    def _planes(self, sort: Sort, rank: int, buffer: Buffer) -> list[np.ndarray]:
        """A table as arrays that stand for the buffer's span, one for each cell of an element."""
        if (sort, rank) not in self._tables:
            self._tables[sort, rank] = np.zeros(self._cells, np.int64)
        first, width = (buffer.address - self._start) // self._unit, buffer.dtype.itemsize // self._unit
        table = self._tables[sort, rank]
        return [table[first + cell :: width][: buffer.span] for cell in range(width)]

    def written(self, buffer: Buffer) -> np.ndarray:
        """Whether a plain store has reached each element."""
        return buffer.shaped(self._planes(PLAIN_WRITE, 0, buffer)[0]) != 0

    def touch(self, site: Site, sort: Sort, blocks: np.ndarray, op: int) -> Iterator[Race]:
        """Notes an access by `blocks`, which is shaped like its tiles, and yields its races."""
        stamps = (blocks + 1) << _BLOCK_SHIFT | op % 2**_OP_BITS
        if self._ordering:
            stamps |= np.minimum(self._ordering.epochs(blocks), _MAX_EPOCH) << _OP_BITS
        nobody = np.zeros((1,) * blocks.ndim, np.int64)
        for other, rank in list(self._tables):
            if _conflict(sort, other):
                for plane in self._planes(other, rank, site.buffer):
                    yield from self._races(site, site.read(plane, nobody), blocks)
        for cell, plane in enumerate(self._planes(sort, 0, site.buffer)):
            earlier = nobody if sort == PLAIN_WRITE else site.read(plane, nobody)
            earlier = earlier.copy() if earlier.any() else nobody
            site.write(plane, stamps)
            latest = site.read(plane, nobody)
            if sort == PLAIN_WRITE:
                if (latest != stamps).any():
                    yield from self._races(site, latest, blocks)
                continue
            for hidden in (stamps,) if earlier is nobody else (earlier, stamps):
                differs = hidden != latest
                if differs.any():
                    differs &= (hidden != 0) & (latest != 0) & ((hidden ^ latest) >> _BLOCK_SHIFT != 0)
                if differs.any():
                    offsets, kept, differs = site.elements.lanes(hidden, differs)
                    self._planes(sort, 1, site.buffer)[cell][offsets[differs]] = kept[differs]

    def _races(self, site: Site, others: np.ndarray, blocks: np.ndarray) -> Iterator[Race]:
        if not others.any():
            return
        racing = (others != 0) & (others >> _BLOCK_SHIFT != blocks + 1)
        if self._ordering and racing.any():
            both = np.stack([np.broadcast_to(x, racing.shape)[racing] for x in (others, blocks)], 1)
            # Neighbouring lanes mostly repeat the same pair.
            starts = np.flatnonzero(np.diff(both, axis=0, prepend=-1).any(1))
            ordered = [
                self._ordering.precedes((stamp >> _BLOCK_SHIFT) - 1, stamp >> _OP_BITS & _MAX_EPOCH, block)
                for stamp, block in both[starts].tolist()
            ]
            racing[racing] = ~np.repeat(ordered, np.diff(starts, append=len(both)))
        if racing.any():
            offset, block, stamp = first_lane(racing, site.elements.offsets, blocks, others)
            yield Race(offset, block, (stamp >> _BLOCK_SHIFT) - 1, stamp % 2**_OP_BITS)
