"""Newton searches from many starts. Each backend's module compiles their loops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab.callbacks import numba_cache
from gpulab.stats import newton
from gpulab.stats.newton import COUNT, HESSIAN, NUMBERS, advance, point

Sums = Callable[[np.ndarray], np.ndarray]
_POINTS_AT_ONCE = 2**15


@dataclass
class Searches:
    """The state of one search for each start: `s[i]` and `m[i]` are as in newton.py.

    They vary only the parameters whose indices are in `free`. The rest keep their values in `base`.
    """

    s: np.ndarray
    m: np.ndarray
    base: np.ndarray
    free: np.ndarray

    @classmethod
    def of(cls, starts: np.ndarray, box: np.ndarray, rows: int) -> "Searches":
        free = np.flatnonzero(box[0] < box[1])
        s = np.zeros((len(starts), NUMBERS))
        m = np.zeros((len(starts), HESSIAN + 2 * len(free), len(free)))
        s[:, COUNT], s[:, newton.ROWS] = 1, rows
        m[:, newton.X], m[:, newton.LOW], m[:, newton.HIGH] = starts[:, free], *box[:, free]
        return cls(s, m, starts[0].copy(), free)


def run_together(searches: Searches, sums: Sums) -> None:
    """The searches go in step, so that one pass over the data serves all their points."""
    most = newton.most_points(len(searches.free))
    group = max(_POINTS_AT_ONCE // most, 1)
    for first in range(0, len(searches.s), group):
        s, m = searches.s[first : first + group], searches.m[first : first + group]
        while count := int(s[:, COUNT].sum()):
            points = np.tile(searches.base, (count, 1))
            points[:, searches.free] = _asked(s, m, count)
            _answer(s, m, sums(points))


@numba_cache.njit()
def _asked(s: Any, m: Any, count: int) -> Any:
    points, row = np.empty((count, m.shape[2])), 0
    for search in range(len(s)):
        for number in range(int(s[search, COUNT])):
            point(s[search], m[search], number, points[row])
            row += 1
    return points


@numba_cache.njit()
def _answer(s: Any, m: Any, values: Any) -> None:
    first = 0
    for search in range(len(s)):
        count = int(s[search, COUNT])
        if count:
            advance(s[search], m[search], values[first : first + count])
        first += count


def total(parts: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return parts.sum(axis=1)
