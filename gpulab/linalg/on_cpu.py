"""Batches of (count, n, n) NumPy arrays, in loops that Numba compiles."""

from functools import cache
from typing import Any

import numpy as np

from gpulab.callbacks import numba_cache
from gpulab.linalg.calls import BatchCall
from gpulab.runtime.backend import Executable
from gpulab.runtime.call import written_tensors
from gpulab.stats.objectives import in_threads

# Sums may be reordered, so that they fill vectors. NaN keeps its meaning.
_loop = numba_cache.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
_WORK_FOR_A_THREAD = 2**24


@_loop
def _dot(x: Any, y: Any, length: int) -> Any:
    total = x.dtype.type(0)
    for k in range(length):
        total += x[k] * y[k]
    return total


@_loop
def _factor(matrices: Any) -> bool:
    failed = False
    for l in matrices:
        # A band of rows goes past each earlier row while that is in the cache.
        for first in range(0, len(l), 32):
            end = min(first + 32, len(l))
            for j in range(end):
                if j >= first:
                    pivot = l[j, j] - _dot(l[j], l[j], j)
                    good = 0 < pivot < np.inf
                    l[j, j], failed = np.sqrt(pivot) if good else np.nan, failed or not good
                    l[j, j + 1 :] = 0
                for i in range(max(first, j + 1), end):
                    l[i, j] = (l[i, j] - _dot(l[i], l[j], j)) / l[j, j]
    return failed


@_loop
def _solve(factors: Any, sides: Any) -> None:
    """Each right-hand side is a row of `sides[number]`."""
    for number in range(len(factors)):
        l = factors[number]
        for x in sides[number]:
            for i in range(len(l)):
                x[i] = (x[i] - _dot(l[i], x, i)) / l[i, i]
            for i in range(len(l) - 1, -1, -1):
                known = x[i] = x[i] / l[i, i]
                for k in range(i):
                    x[k] -= l[i, k] * known


@cache
def _compile(dtype: np.dtype, solves: bool) -> None:
    """Has Numba compile a loop before the launch, which may be timed."""
    one = np.ones((1, 1, 1), dtype)
    _solve(one, one) if solves else _factor(one)


class Loops(Executable):
    def __init__(self, call: BatchCall) -> None:
        self.written = written_tensors(call)
        _compile(call.arrays[0].dtype, len(call.arrays) > 2)

    def launch(self, call: BatchCall, stream: Any, options: Any) -> None:
        axes, views = len(call.batch), []
        for array in call.arrays:
            view = array.bits().view(array.dtype)
            if view.shape[:axes] != call.batch:
                view = np.broadcast_to(view, call.batch + view.shape[axes:])
            views.append(view.reshape(call.count, call.n, -1))
        if len(views) == 2:
            call.failed = factor(*views)
        else:
            solve(*views)


def factor(a: np.ndarray, l: np.ndarray) -> bool:
    """Fills `l`, and says whether any matrix failed."""
    l[...], piece = a, _WORK_FOR_A_THREAD // (a.shape[1] + 4) ** 3 + 1
    return any(in_threads(lambda first, end: _factor(l[first:end]), len(l), piece))


def solve(l: np.ndarray, b: np.ndarray, x: np.ndarray) -> None:
    l, rows = np.ascontiguousarray(l), np.array(b.swapaxes(1, 2), order="C")
    piece = _WORK_FOR_A_THREAD // ((l.shape[1] + 4) ** 2 * (b.shape[2] + 1)) + 1
    in_threads(lambda first, end: _solve(l[first:end], rows[first:end]), len(l), piece)
    x[...] = rows.swapaxes(1, 2)
