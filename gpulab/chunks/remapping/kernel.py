"""The tile kernel of `gl.remap`, and how source chunks are laid out for it.

A launch has only some pieces of the source, packed side by side. It adds up the neighbours that lie
in those, so the results of launches that share out the pieces add up to the whole.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cuda.tile as ct
import numpy as np

from gpulab.runtime.kernel import Kernel

# With 512 a thread takes four times the registers, and the compile twenty times as long.
_TILE = 128
_LAYERS_FOR_A_BLOCK = 8  # a block finds its points' neighbours once, for this many layers
_MAX_BLOCKS_DOWN = 65535
_ROUND = 16  # lengths that are multiples of this share one compiled kernel


class Piece(NamedTuple):
    """A part of the source's last two axes."""

    rows: range
    columns: range


@Kernel
def interpolate(
    source: ct.Array,
    table: ct.Array,
    rows: ct.Array,
    columns: ct.Array,
    out: ct.Array,
    shape: tuple,
    window: tuple,
    layers: int,
    NEAREST: ct.Constant[bool],
    T: ct.Constant[int],
) -> None:
    row0, height, column0, width = window
    points = ct.bid(0) * T + ct.arange(T, dtype=ct.int32)
    y = ct.gather(rows, points).astype(ct.float64)
    x = ct.gather(columns, points).astype(ct.float64)
    inside = (y >= 0) & (y <= shape[0] - 1) & (x >= 0) & (x <= shape[1] - 1)  # never for a NaN
    y, x = ct.where(inside, y, 0), ct.where(inside, x, 0)
    if NEAREST:
        y, x = ct.floor(y + 0.5), ct.floor(x + 0.5)
    top, left = ct.floor(y), ct.floor(x)
    down, right = y - top, x - left

    def neighbour(below: int, beside: int, weight: ct.Tile) -> tuple:
        i, j = top.astype(ct.int32) + below - row0, left.astype(ct.int32) + beside - column0
        # One of weight 0 is left out: it may be a NaN, or lie past the last row.
        used = inside & (weight > 0) & (i >= 0) & (i < height) & (j >= 0) & (j < width)
        j = j + 2 * height
        crossing = ct.gather(table, i) + ct.gather(table, j)
        start = ct.gather(table, crossing)
        offset = ct.gather(table, i + height) * ct.gather(table, j + 2 * width)
        offset += start + ct.gather(table, j + width)
        return ct.where(used & (start >= 0), offset, -1), weight.astype(out.dtype)

    def term(layer: int, offset: ct.Tile, weight: ct.Tile) -> ct.Tile:
        return ct.where(offset >= 0, weight * ct.gather(source, (layer, offset)), 0)

    a = neighbour(0, 0, (1 - down) * (1 - right))
    b = neighbour(0, 1, (1 - down) * right)
    c = neighbour(1, 0, down * (1 - right))
    d = neighbour(1, 1, down * right)
    first = ct.bid(1) * layers
    for layer in range(first, min(first + layers, out.shape[0])):
        total = term(layer, a[0], a[1])
        if not NEAREST:
            total += term(layer, b[0], b[1]) + term(layer, c[0], c[1]) + term(layer, d[0], d[1])
        ct.scatter(out, (layer, points), ct.where(inside, total, np.nan))


def _rounded_up(count: int) -> int:
    return -(-count // _ROUND) * _ROUND


def _starts(pieces: Sequence[Piece]) -> list[int]:
    return list(itertools.accumulate((len(p.rows) * len(p.columns) for p in pieces), initial=0))


def window_of(pieces: Sequence[Piece]) -> Piece:
    """The smallest part of the source that holds them all."""
    sides = zip(*pieces, strict=True)
    return Piece(*(range(min(r.start for r in side), max(r.stop for r in side)) for side in sides))


def table_for(pieces: Sequence[Piece]) -> np.ndarray:
    """Tells the kernel where an element of the pieces' window lies, once they are packed.

    The pieces cut the window into bands of rows and of columns. The table has, one after another:
    for each row, where its band's crossings start in the table, and its index in the band; for each
    column, its band's number, its index in the band and the band's width; and for each crossing of two
    bands, the offset of its piece, or -1. Band 0 stands for the rows or columns that no piece has.
    """
    window = window_of(pieces)
    numbers, parts = [], []
    for side, bands in zip(window, zip(*pieces, strict=True), strict=True):
        numbers.append({band: number for number, band in enumerate(dict.fromkeys(bands), 1)})
        parts.append(part := np.zeros((3, len(side)), np.int32))
        for band, number in numbers[-1].items():
            own = part[:, band.start - side.start : band.stop - side.start]
            own[0], own[1], own[2] = number, np.arange(len(band)), len(band)
    crossings = np.full([len(each) + 1 for each in numbers], -1, np.int32)
    for piece, start in zip(pieces, _starts(pieces), strict=False):
        crossings[numbers[0][piece.rows], numbers[1][piece.columns]] = start
    rows, columns = parts[0][:2], parts[1]
    rows[0] = rows.size + columns.size + rows[0] * crossings.shape[1]
    table = np.concatenate([rows, columns, crossings], axis=None)
    return np.pad(table, (0, _rounded_up(table.size) - table.size))


def fill(
    xp: Any, pieces: Sequence[Piece], shape: tuple[int, int], nearest: bool, *arrays: Any
) -> None:
    """`shape` is the whole source's. `arrays` are the table, the indices, the pieces and `out`."""
    table, rows, columns, *values, out = arrays
    out = out.reshape(-1, rows.size)
    starts, count = _starts(pieces), out.shape[0]
    packed = xp.empty((count, _rounded_up(starts[-1])), out.dtype)
    for value, (start, stop) in zip(values, itertools.pairwise(starts), strict=True):
        packed[:, start:stop] = value.reshape(count, -1)
    rows, columns = (xp.ascontiguousarray(x).reshape(-1) for x in (rows, columns))
    down, across = window_of(pieces)
    window = down.start, len(down), across.start, len(across)
    layers = max(_LAYERS_FOR_A_BLOCK, ct.cdiv(count, _MAX_BLOCKS_DOWN))
    grid = ct.cdiv(rows.size, _TILE), ct.cdiv(count, layers)
    interpolate[grid](packed, table, rows, columns, out, shape, window, layers, nearest, _TILE)
