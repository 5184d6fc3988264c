"""The distinct elements of one array that a launch reads, or writes."""

import math

import numpy as np

from gpulab.backends.cpu.buffers import shaped, zeros_for
from gpulab.backends.cpu.sites import Site, Tiles
from gpulab.runtime.arrays import Array

_MAX_SPAN = 2**29  # a map of the elements takes a byte for each


class Footprint:
    """Tiles are marked on a small map of tiles, and painted element by element only if need be."""

    def __init__(self, buffer: Array) -> None:
        self.buffer = buffer
        self.known = True
        self._tiles: dict[tuple, tuple[Tiles, np.ndarray]] = {}
        self._elements: np.ndarray | None = None

    def add(self, site: Site) -> None:
        if isinstance(site, Tiles):
            view = site.view
            key = (site.offset, site.sizes, site.strides, view.tile, view.steps)
            if key not in self._tiles:
                if len(self._tiles) >= 16:
                    self._paint()
                counts = [-(-n // step) for n, step in zip(site.sizes, view.steps, strict=True)]
                self._tiles[key] = site, np.zeros(counts, bool)
            index = site.index
            if not site.whole:
                exists = np.all(np.broadcast_arrays(*site.extents), axis=0)
                index = [np.broadcast_to(i, exists.shape)[exists] for i in index]
            self._tiles[key][1][tuple(index)] = True
        elif (elements := self._map()) is not None:
            site.write(elements, np.array(True))

    def _map(self) -> np.ndarray | None:
        self.known &= self.buffer.span <= _MAX_SPAN
        if self.known and self._elements is None:
            self._elements = zeros_for([self.buffer], self.buffer.span, bool)
        return self._elements

    def _paint(self) -> None:
        for site, marks in self._tiles.values():
            if (elements := self._map()) is not None:
                index = [i.reshape(1, 1, -1) for i in np.nonzero(np.atleast_1d(marks))]
                if index[0].size:
                    index = index[: marks.ndim]
                    tiles = Tiles(
                        site.buffer, site.view, site.offset, site.sizes, site.strides, index
                    )
                    tiles.write(elements, np.ones((1,) * (3 + marks.ndim), bool))
        self._tiles.clear()

    def touched(self) -> np.ndarray | None:
        """Whether each element of the array is touched."""
        self._paint()
        elements = self._map()
        return None if elements is None else shaped(self.buffer, elements)

    def count(self) -> int | None:
        if (
            len(self._tiles) == 1
            and self._elements is None
            and self.buffer.size <= self.buffer.span
        ):
            [(site, marks)] = self._tiles.values()
            view = site.view
            if all(map(int.__le__, view.tile, view.steps)):
                if marks.all() and view.tile == view.steps:
                    return math.prod(site.sizes)
                total = marks.astype(np.int64)
                for size, step, length in zip(site.sizes, view.steps, view.tile, strict=True):
                    lengths = np.minimum(size - np.arange(0, size, step), length)
                    total = np.tensordot(lengths, total, 1)
                return int(total)
        self._paint()
        elements = self._map()
        return None if elements is None else int(np.count_nonzero(elements))
