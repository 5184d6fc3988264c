"""Cholesky and triangular solves on tiles, for use inside a cuTile kernel. Leading axes are a batch."""

import math
from typing import Any

import cuda.tile as ct

# The compiler unrolls a loop around `ct.extract`, which for a wider tile takes it too long.
_MAX_UNROLLED = 32


def tile_cholesky(t: ct.Tile, *, n: int | ct.Tile | None = None) -> ct.Tile:
    """The lower factor of `t`, a float32 or float64 tile of shape (..., N, N), from its lower triangle.

    `n` is the side of a smaller matrix, as a constant or a run-time integer. Only the leading n x n
    is then read, and the rest of the factor is the identity. If a matrix isn't positive definite,
    its factor holds NaN from that pivot on.

        l = linalg.tile_cholesky(ct.load(a, (0, 0), (8, 8)), n=7)
    """
    _require_square(t, n)
    t = _triangle(t, n, True)
    rows, columns = _rows(t), _rows(t).transpose()
    for j in range(_steps(t, n)):
        column = _column(t, j)
        pivot = _row(column, j)
        root = ct.sqrt(ct.where((pivot > 0) & (pivot < math.inf), pivot, math.nan))
        column = ct.where(rows > j, column / root, ct.where(rows == j, root, 0))
        t = ct.where(columns > j, t - column * _flipped(column), ct.where(columns == j, column, t))
    return _triangle(t, n, True)  # a failure's NaN would fill the padding too


def tile_solve_triangular(
    l: ct.Tile, b: ct.Tile, *, lower: bool = True, n: int | ct.Tile | None = None
) -> ct.Tile:
    """x with l @ x = b, in b's shape and l's dtype. `l` is (..., N, N), and `b` (..., N) or (..., N, k).

    Only l's lower triangle is read, or with `lower=False` its upper one. With `n`, only the leading
    n x n of `l` and n rows of `b` are read, and the other rows of x are zero. A zero on the diagonal
    gives infinity or NaN.

        y = linalg.tile_solve_triangular(l, b)
        x = linalg.tile_solve_triangular(l.transpose(-1, -2), y, lower=False)
    """
    _require_square(l, n)
    ct.static_assert(
        isinstance(lower, bool), f"`lower` must be a constant True or False, not {lower}."
    )
    x = _substituted(_triangle(l, n, lower), _right_sides(l, b, n), n, lower, False)
    return _leading_rows(x, n).reshape(b.shape)


def tile_cholesky_solve(l: ct.Tile, b: ct.Tile, *, n: int | ct.Tile | None = None) -> ct.Tile:
    """x with l @ l.T @ x = b, in b's shape and l's dtype. It reads l's lower triangle.

    `l` is (..., N, N), and `b` is (..., N) or (..., N, k). With `n`, only the leading n x n of `l`
    and n rows of `b` are read, and the other rows of x are zero.

        x = linalg.tile_cholesky_solve(linalg.tile_cholesky(t, n=7), b, n=7)
    """
    y = tile_solve_triangular(l, b, n=n)
    x = _substituted(_triangle(l, n, True), _right_sides(l, y, None), n, False, True)
    return _leading_rows(x, n).reshape(b.shape)


def _substituted(t: ct.Tile, x: ct.Tile, n: Any, forward: bool, transposed: bool) -> ct.Tile:
    """Solves with `t`, from the first row or from the last. For its transpose, it reads t's rows."""
    rows, steps = _rows(t), _steps(t, n)
    for step in range(steps):
        j = step if forward else steps - 1 - step
        column = _flipped(_row(t, j)) if transposed else _column(t, j)
        known = _row(x, j) / _row(column, j)
        unsolved = rows > j if forward else rows < j
        x = ct.where(unsolved, x - column * known, ct.where(rows == j, known, x))
    return x


def _require_square(t: ct.Tile, n: Any) -> None:
    ct.static_assert(
        t.ndim >= 2 and t.shape[-1] == t.shape[-2],
        f"The matrix must be a tile of shape (..., n, n), not {t.shape}.",
    )
    ct.static_assert(
        t.dtype in (ct.float32, ct.float64),
        f"The matrix must be float32 or float64, not {t.dtype}.",
    )
    if ct.static_eval(isinstance(n, ct.Tile)):
        ct.static_assert(
            n.shape == () and "int" in str(n.dtype),
            f"`n` must be one integer, not a tile of {n.dtype} with shape {n.shape}.",
        )
        ct.assert_((n >= 0) & (n <= t.shape[-1]), "`n` must be from 0 to the side of the tile")
    else:
        ct.static_assert(
            n is None or (type(n) is int and 0 <= n <= t.shape[-1]),
            f"`n` is {n!r}. Give a whole number from 0 to {t.shape[-1]}, the side of the tile.",
        )


def _right_sides(l: ct.Tile, b: ct.Tile, n: Any) -> ct.Tile:
    """`b` as columns."""
    ct.static_assert(
        b.ndim - l.ndim in (-1, 0) and b.shape[: l.ndim - 1] == l.shape[:-1],
        f"A factor of shape {l.shape} takes b of shape {l.shape[:-1]}, or that with one more axis, "
        f"not {b.shape}.",
    )
    x = b.astype(l.dtype)
    return _leading_rows(ct.expand_dims(x, -1) if b.ndim < l.ndim else x, n)


def _steps(t: ct.Tile, n: Any) -> int:
    """A run-time `n` takes every step: on the identity they change nothing, and the count is constant."""
    return ct.static_eval(n if isinstance(n, int) else t.shape[-1])


def _triangle(t: ct.Tile, n: Any, lower: bool) -> ct.Tile:
    """With `n`, that triangle of the leading n x n, and the identity elsewhere."""
    if n is None:
        return t
    rows, columns = _rows(t), _rows(t).transpose()
    inside = (columns <= rows) & (rows < n) if lower else (rows <= columns) & (columns < n)
    return ct.where(inside, t, (rows == columns).astype(t.dtype))


def _leading_rows(x: ct.Tile, n: Any) -> ct.Tile:
    return x if n is None else ct.where(_rows(x) < n, x, 0)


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
