"""Cholesky on tiles, for use inside a cuTile kernel. Leading axes are a batch."""

import math

import cuda.tile as ct

# The compiler unrolls a loop around `ct.extract`, which for a wider tile takes it too long.
_MAX_UNROLLED = 32


def tile_cholesky(t: ct.Tile) -> ct.Tile:
    """The lower factor of an (..., n, n) tile, from its lower triangle.

    If a matrix isn't positive definite, its factor holds NaN from that pivot on.
    """
    _require_square(t)
    rows, columns = _rows(t), _rows(t).transpose()
    for j in range(t.shape[-1]):
        column = _column(t, j)
        pivot = _row(column, j)
        root = ct.sqrt(ct.where((pivot > 0) & (pivot < math.inf), pivot, math.nan))
        column = ct.where(rows > j, column / root, ct.where(rows == j, root, 0))
        t = ct.where(columns > j, t - column * _flipped(column), ct.where(columns == j, column, t))
    return t


def tile_cholesky_solve(l: ct.Tile, b: ct.Tile) -> ct.Tile:
    """x with l @ l.T @ x = b, where `b` is (..., n) or (..., n, k). Reads l's lower triangle."""
    _require_square(l)
    ct.static_assert(
        b.ndim - l.ndim in (-1, 0) and b.shape[: l.ndim - 1] == l.shape[:-1],
        f"A factor of shape {l.shape} takes b of shape {l.shape[:-1]}, or that with one more axis, "
        f"not {b.shape}.",
    )
    x = b.astype(l.dtype)
    if b.ndim < l.ndim:
        x = ct.expand_dims(x, -1)
    rows, n = _rows(l), l.shape[-1]
    for j in range(n):
        column = _column(l, j)
        known = _row(x, j) / _row(column, j)
        x = ct.where(rows > j, x - column * known, ct.where(rows == j, known, x))
    for step in range(n):
        j = n - 1 - step
        column = _flipped(_row(l, j))
        known = _row(x, j) / _row(column, j)
        x = ct.where(rows < j, x - column * known, ct.where(rows == j, known, x))
    return x.reshape(b.shape)


def _require_square(t: ct.Tile) -> None:
    ct.static_assert(
        t.ndim >= 2 and t.shape[-1] == t.shape[-2],
        f"Cholesky takes a tile of shape (..., n, n), not {t.shape}.",
    )
    ct.static_assert(
        t.dtype in (ct.float32, ct.float64), f"Cholesky takes float32 or float64, not {t.dtype}."
    )


def _rows(t: ct.Tile) -> ct.Tile:
    return ct.arange(t.shape[-2], dtype=ct.int32).reshape((t.shape[-2], 1))


def _row(t: ct.Tile, j: int) -> ct.Tile:
    if t.shape[-2] > _MAX_UNROLLED:
        return ct.sum(ct.where(_rows(t) == j, t, 0), -2, keepdims=True)
    index = ct.static_eval((0,) * (t.ndim - 2) + (j, 0))
    return ct.extract(t, index, ct.static_eval(t.shape[:-2] + (1, t.shape[-1])))


def _column(t: ct.Tile, j: int) -> ct.Tile:
    if t.shape[-1] > _MAX_UNROLLED:
        return ct.sum(ct.where(_rows(t).transpose() == j, t, 0), -1, keepdims=True)
    index = ct.static_eval((0,) * (t.ndim - 1) + (j,))
    return ct.extract(t, index, ct.static_eval(t.shape[:-1] + (1,)))


def _flipped(line: ct.Tile) -> ct.Tile:
    """A row as a column, or a column as a row."""
    return line.reshape(ct.static_eval(line.shape[:-2] + line.shape[:-3:-1]))
