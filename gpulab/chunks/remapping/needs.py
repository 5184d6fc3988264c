"""Which parts of the source each chunk of indices needs."""

import itertools
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np

from gpulab.chunks.geometry import Chunks
from gpulab.chunks.remapping.kernel import Piece
from gpulab.runtime.transfer import to_numpy

# For each source chunk that is needed, by its place along the last two axes: the part of it.
Needs = dict[tuple[int, int], Piece]


def needs_of(rows: da.Array, columns: da.Array, chunks: Chunks, nearest: bool) -> list[Needs]:
    """For each chunk of the indices, in C order. It computes them, and keeps none.

    `chunks` are the source's, along its last two axes.
    """
    edges = [np.cumsum([0, *sizes]) for sizes in chunks]
    found = da.map_blocks(
        _boxed_needs,
        rows,
        columns,
        edges=edges,
        nearest=nearest,
        chunks=(1,) * rows.ndim,
        meta=np.empty((0,) * rows.ndim, object),
    )
    return [box.item() for box in dask.compute(*found.to_delayed().ravel())]


def _boxed_needs(rows: Any, columns: Any, edges: Sequence[np.ndarray], nearest: bool) -> np.ndarray:
    return np.full((1,) * rows.ndim, _needs(to_numpy(rows), to_numpy(columns), edges, nearest))


def _needs(
    rows: np.ndarray, columns: np.ndarray, edges: Sequence[np.ndarray], nearest: bool
) -> Needs:
    """The same arithmetic as the kernel's, so that both choose the same neighbours."""
    y, x = (np.asarray(index, np.float64).ravel() for index in (rows, columns))
    inside = (y >= 0) & (y <= edges[0][-1] - 1) & (x >= 0) & (x <= edges[1][-1] - 1)
    if not inside.any():
        return {}
    bands, spans = [], []
    for index, own in zip((y[inside], x[inside]), edges, strict=True):
        ends = [np.floor(index + 0.5)] if nearest else [np.floor(index), np.ceil(index)]
        low, high = int(ends[0].min()), int(ends[-1].max()) + 1
        band_of = np.searchsorted(own, np.arange(low, high), "right") - 1
        bands.append([band_of[end.astype(np.intp) - low] for end in ends])
        spans.append((low, high))
    count = len(edges[1])
    codes: set[int] = set()
    for i, j in itertools.product(*bands):
        each = i * count + j
        codes.update(np.unique(each[np.diff(each, prepend=-1) != 0]).tolist())  # runs are long

    def part(axis: int, band: int) -> range:
        start, stop = edges[axis][band : band + 2].tolist()
        return range(max(start, spans[axis][0]), min(stop, spans[axis][1]))

    places = (divmod(code, count) for code in sorted(codes))
    return {(i, j): Piece(part(0, i), part(1, j)) for i, j in places}
