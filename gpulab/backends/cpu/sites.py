"""The elements that one memory op names, for a batch of blocks.

A site reads and writes a `flat` array that stands for its buffer's span: the buffer's own memory,
or a shadow of it. It never touches an element outside the buffer.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from operator import lt
from typing import Any

import numpy as np

from gpulab.backends.cpu.buffers import contains, holds, overlaps_itself, strided
from gpulab.backends.cpu.ops.table import batch_shape, per_tile
from gpulab.runtime.arrays import Array
from gpulab.tileir import ViewType


def both(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    """`a & b`, where None stands for all true."""
    return b if a is None else a if b is None else a & b


def _or_none(mask: np.ndarray | None) -> np.ndarray | None:
    return None if mask is None or mask.all() else mask


class Elements:
    """Elements named one by one. `mask` is None where the op asks for all of them."""

    def __init__(self, buffer: Array, offsets: np.ndarray, mask: np.ndarray | None) -> None:
        self.buffer = buffer
        self.offsets = offsets
        self.mask = _or_none(mask)
        self.inside = _or_none(contains(buffer, offsets))
        self.active = both(self.mask, self.inside)

    @property
    def elements(self) -> "Elements":
        return self

    def read(self, flat: np.ndarray, padding: np.ndarray) -> np.ndarray:
        if self.active is None:
            return flat.take(self.offsets)
        if not flat.size:
            return padding
        return np.where(self.active, flat.take(self.offsets * self.active), padding)

    def write(self, flat: np.ndarray, value: np.ndarray) -> None:
        offsets, value = self.lanes(value)
        flat[offsets] = value

    def lanes(self, *values: np.ndarray) -> list[np.ndarray]:
        """The offsets and `values` of the active lanes, flat and in order."""
        if self.active is None:
            return [x.ravel() for x in np.broadcast_arrays(self.offsets, *values)]
        active, *arrays = np.broadcast_arrays(self.active, self.offsets, *values)
        return [x[active] for x in arrays]


class Tiles:
    """One tile for each block, from a box that lies inside the buffer and is the same for all.

    `sizes`, `strides` and `index` are in the order of the tile's axes.
    """

    def __init__(
        self,
        buffer: Array,
        view: ViewType,
        offset: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        index: Sequence[np.ndarray],
    ) -> None:
        self.buffer, self.view, self.offset = buffer, view, offset
        self.sizes, self.strides, self.index = sizes, strides, index
        self.batch = batch_shape(*index)
        self.whole = True
        for i, size, step, length in zip(index, sizes, view.steps, view.tile, strict=True):
            low, high = (i.item(), i.item()) if i.size == 1 else (i.min(), i.max())
            if low < 0 or int(high) * step + length > size:
                self.whole = False

    @cached_property
    def extents(self) -> list[np.ndarray]:
        """How much of each block's tile lies inside the box, along each axis."""
        axes = zip(self.index, self.sizes, self.view.steps, self.view.tile, strict=True)
        return [
            np.clip(size - i.astype(np.int64) * step, 0, length) * (i >= 0)
            for i, size, step, length in axes
        ]

    @cached_property
    def elements(self) -> Elements:
        offset, *numbers = (
            np.full((1, 1, 1), n) for n in (self.offset, *self.sizes, *self.strides)
        )
        rank = len(self.sizes)
        return view_elements(
            self.buffer, self.view, offset, numbers[:rank], numbers[rank:], self.index
        )

    def corners(self) -> "Tiles | None":
        """Each tile's first element, if tiles that share any element must share that one."""
        view = self.view
        if any(map(lt, view.steps, view.tile)) or overlaps_itself(self.buffer):
            return None
        view = replace(view, tile=(1,) * len(view.tile))
        return Tiles(self.buffer, view, self.offset, self.sizes, self.strides, self.index)

    def read(self, flat: np.ndarray, padding: np.ndarray) -> np.ndarray:
        """The result may be a view of `flat`."""
        if self.whole:
            tiles, key = self._select(flat, self.index, self.view.tile)
            return tiles[key]
        result = np.full(self.batch + self.view.tile, padding.item(), flat.dtype)
        for part, index, extents in self._pieces():
            tiles, key = self._select(flat, index, extents)
            result[part] = tiles[key]
        return result

    def write(self, flat: np.ndarray, value: np.ndarray) -> None:
        # Of the blocks that write the same tile, the last one wins.
        value = value[tuple(slice(-n, None) for n in self.batch)]
        if self.whole:
            tiles, key = self._select(flat, self.index, self.view.tile)
            tiles[key] = value
            return
        value = np.broadcast_to(value, self.batch + self.view.tile)
        for part, index, extents in self._pieces():
            tiles, key = self._select(flat, index, extents)
            tiles[key] = value[part]

    def _pieces(self) -> Iterator[tuple[tuple, Sequence[np.ndarray], tuple[int, ...]]]:
        """The blocks, grouped by how much of their tile exists."""
        choices = [set(extent.ravel().tolist()) - {0} for extent in self.extents]
        for extents in itertools.product(*choices):
            chosen = np.ones(self.batch, bool)
            for extent, length in zip(self.extents, extents, strict=True):
                chosen &= extent == length
            inner = tuple(map(slice, extents))
            if chosen.all():
                yield (..., *inner), self.index, extents
            elif chosen.any():
                index = [np.broadcast_to(i, self.batch)[chosen] for i in self.index]
                yield (chosen, *inner), index, extents

    def _select(
        self, flat: np.ndarray, index: Sequence[np.ndarray], extents: tuple[int, ...]
    ) -> tuple[np.ndarray, Any]:
        """A view and a key that give the tiles. Evenly spaced tiles need no key, and no copy."""
        jumps = [step * stride for step, stride in zip(self.view.steps, self.strides, strict=True)]
        rank = index[0].ndim if index else 3
        offset, batch, slopes = self.offset, [1] * rank, [0] * rank
        for i, jump in zip(index, jumps, strict=True):
            line = i.ravel()
            offset += int(line[0]) * jump
            if i.size > 1:
                slope = int(line[1]) - int(line[0])
                if i.size not in i.shape or (line[1:] - line[:-1] != slope).any():
                    break
                axis = i.shape.index(i.size)
                batch[axis] = i.size
                slopes[axis] += slope * jump
        else:
            return strided(flat, offset, (*batch, *extents), (*slopes, *self.strides)), ...
        axes = zip(self.sizes, extents, self.view.steps, strict=True)
        counts = [(size - length) // step + 1 for size, length, step in axes]
        return strided(flat, self.offset, (*counts, *extents), (*jumps, *self.strides)), tuple(
            index
        )


Site = Elements | Tiles


def view_elements(
    buffer: Array,
    view: ViewType,
    offset: np.ndarray,
    sizes: Sequence[np.ndarray],
    strides: Sequence[np.ndarray],
    index: Sequence[np.ndarray],
) -> Elements:
    """Any access through a view, element by element."""
    rank = len(view.tile)
    offsets, mask = per_tile(offset, rank), None
    for axis, (i, size, stride) in enumerate(zip(index, sizes, strides, strict=True)):
        positions = i.astype(np.int64)
        if axis != view.sparse_axis:
            positions = positions[..., None] * view.steps[axis] + np.arange(view.tile[axis])
        shape = [positions.shape[3] if a == axis else 1 for a in range(rank)]
        positions = positions.reshape(*positions.shape[:3], *shape)
        mask = both(mask, _or_none((positions >= 0) & (positions < per_tile(size, rank))))
        offsets = offsets + positions * per_tile(stride, rank)
    return Elements(buffer, offsets, mask)


def view_site(
    buffer: Array,
    view: ViewType,
    offset: np.ndarray,
    shape: Sequence[np.ndarray],
    strides: Sequence[np.ndarray],
    index: Sequence[np.ndarray],
) -> Site:
    order = view.order
    if view.sparse_axis is None and all(x.size == 1 for x in (offset, *shape, *strides)):
        sizes, steps = tuple(x.item() for x in shape), tuple(x.item() for x in strides)
        if holds(buffer, offset.item(), sizes, steps):
            sizes, steps = tuple(sizes[a] for a in order), tuple(steps[a] for a in order)
            return Tiles(buffer, view, offset.item(), sizes, steps, index)
    shape, strides = [shape[a] for a in order], [strides[a] for a in order]
    return view_elements(buffer, view, offset, shape, strides, index)
