"""Numbered random points from a mixture of grids, and the function's weighted values there.

A draw depends only on the key, its number and the grids, so threads may take any share of them,
and a point can be made again instead of stored. proposals.cu has the same steps for a GPU.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np

from gpulab.callbacks import numba_cache
from gpulab.callbacks.python_code import PythonCode
from gpulab.stats import moments, objectives
from gpulab.stats.grids import Mixture
from gpulab.stats.objectives import MAX_DIMS, VECTOR, compiled, in_threads, once, reporting

# What may come beside a draw's value: one over the grid's density, or the value over a uniform number.
NOTHING, WEIGHTS, SCORES = range(3)
# For an exponent, each draw's share, and the number of equal draws that they are worth.
Tempering = Callable[[float], tuple[Any, float]]
# The largest share. Shares are integers, since floats that are added in any order would not repeat.
WHOLE_SHARE = np.float64(2**40)
_PIECE = 2**15
_U = np.uint64
_GAMMA, _MIX_1, _MIX_2 = _U(0x9E3779B97F4A7C15), _U(0xBF58476D1CE4E5B9), _U(0x94D049BB133111EB)
_part = numba_cache.njit(error_model="numpy", nogil=True)


class DrawKey(NamedTuple):
    """Draws are independent, or with `even` they fill the box as evenly as they can.

    Even ones start at a random place, and each number then moves by its own irrational step, modulo
    1. Each draw is still uniform, so a mean has no bias.
    """

    bits: np.uint64
    even: bool = False


def _steps(count: int) -> np.ndarray:
    """The step of each axis for even draws, modulo 1 and in units of 2**-64.

    They are the golden ratio and the square roots of the primes. 5 is left out, since the golden
    ratio is made from its root.
    """
    primes = [n for n in range(2, 8 * count) if n != 5 and all(n % k for k in range(2, n))]
    golden = math.isqrt(5 << 126) + 2**63
    roots = [math.isqrt(prime << 128) for prime in primes[: count - 1]]
    return np.array([each % 2**64 for each in (golden, *roots)], _U)


STEPS = _steps(MAX_DIMS + 2)


@_part
def _uniform(key: Any, draw: Any, axis: Any, dims: int) -> Any:
    """One of a draw's uniform numbers, strictly between 0 and 1, from SplitMix64.

    A draw has a number for each axis, then one for its score, and one that picks its grid.
    """
    z = key.bits + _U((0 if key.even else draw) * (dims + 2) + axis) * _GAMMA
    z = (z ^ z >> _U(30)) * _MIX_1
    z = (z ^ z >> _U(27)) * _MIX_2
    z ^= z >> _U(31)
    if key.even:
        z += _U(draw) * STEPS[axis]
    return (np.int64(z >> _U(12)) + 0.5) * 2.0**-52


@numba.njit(inline="always")
def _grid_of(key: Any, draw: int, dims: int, chances: Any) -> int:
    grid = 0
    if len(chances) > 1:
        left = _uniform(key, draw, dims + 1, dims) - chances[0]
        while left > 0 and grid < len(chances) - 1:
            grid += 1
            left -= chances[grid]
    return grid


@numba.njit(inline="always")
def _place(key: Any, draw: int, edges: Any, chances: Any, x: Any, found: Any) -> float:
    """Fills x, and returns one over the mixture's density there. `found` is scratch."""
    dims, bins = len(x), edges.shape[2] - 1
    own, weight = _grid_of(key, draw, dims, chances), 1.0
    for axis in range(dims):
        position = _uniform(key, draw, axis, dims) * bins
        bin_ = int(position)
        width = edges[own, axis, bin_ + 1] - edges[own, axis, bin_]
        x[axis] = edges[own, axis, bin_] + (position - bin_) * width
        weight *= width * bins
    if len(chances) == 1 or weight == 0:
        return weight
    density = chances[own]
    for grid in range(len(chances)):
        if grid != own:
            # The axes are searched in step, so that their loads overlap.
            found[:], reach, other = 0, bins // 2, 1.0
            while reach:
                for axis in range(dims):
                    beyond = edges[grid, axis, _U(found[axis] + reach)] <= x[axis]
                    found[axis] += reach * beyond
                reach //= 2
            for axis in range(dims):
                other *= (
                    edges[grid, axis, found[axis] + 1] - edges[grid, axis, found[axis]]
                ) * bins
            density += chances[grid] * (weight / other)
    return weight / density


@_part
def _locate(key: Any, draws: Any, edges: Any, chances: Any, points: Any) -> None:
    found = np.empty(edges.shape[1], np.int64)
    for i in range(len(draws)):
        _place(key, draws[i], edges, chances, points[i], found)


@_part
def _tally(key: Any, first: int, chances: Any, shares: Any, totals: Any) -> None:
    dims, bins = totals.shape[1:3]
    for i in range(len(shares)):
        grid = _grid_of(key, first + i, dims, chances)
        for axis in range(dims):
            bin_ = int(_uniform(key, first + i, axis, dims) * bins)
            totals[grid, axis, bin_, 0] += shares[i]
            totals[grid, axis, bin_, 1] += 1


def _cpu_loop(code: PythonCode, kinds: tuple) -> Any:
    f = objectives.on_cpu(code, VECTOR, *kinds)

    def weigh(
        args: tuple,
        key: Any,
        first: int,
        edges: Any,
        chances: Any,
        values: Any,
        extra: int,
        extras: Any,
    ) -> None:
        x, found = np.empty(edges.shape[1]), np.empty(edges.shape[1], np.int64)
        for i in range(len(values)):
            weight = _place(key, first + i, edges, chances, x, found)
            values[i] = weight * f(x, *args)
            if extra == WEIGHTS:
                extras[i] = weight
            elif extra == SCORES:
                extras[i] = values[i] / _uniform(key, first + i, len(x), len(x))

    return compiled(weigh)


class CpuProposals:
    """Makes draws on the CPU. A caller asks for at most `batch` of them at a time."""

    batch = 2**20

    def __init__(self, code: PythonCode, args: tuple, key: DrawKey, dims: int) -> None:
        kinds = tuple(map(numba.typeof, args))
        loop = once(code, ("weigh", kinds), partial(_cpu_loop, code, kinds))
        self.key, self._dims, self._loop = key, dims, partial(reporting(code, loop), args)

    def weigh(self, mixture: Mixture, first: int, count: int, extra: int) -> tuple[Any, Any]:
        """f over the mixture's density at each draw, and the `extra` that is asked for."""
        values, extras = np.empty(count), np.empty(count if extra else 0)
        grids = mixture.edges, mixture.chances
        work = lambda a, b: self._loop(self.key, first + a, *grids, values[a:b], extra, extras[a:b])
        in_threads(work, count, _PIECE)
        return values, extras

    def moments(self, mixture: Mixture, first: int, count: int) -> np.ndarray:
        """Of the values that `weigh` gives, as a row of moments.py."""
        return moments.of(self.weigh(mixture, first, count, NOTHING)[0])

    def locate(self, mixture: Mixture, draws: Any) -> Any:
        points = np.empty((len(draws), mixture.shape[1]))
        _locate(self.key, draws, mixture.edges, mixture.chances, points)
        return points

    def tempering(self, values: Any, weights: Any) -> Tempering:
        """A share goes as |f| to the exponent, times the weight to the exponent or at least to 1."""
        weights = np.log(np.maximum(weights, np.finfo(float).smallest_subnormal))
        with np.errstate(divide="ignore"):
            heights = np.log(abs(values)) - weights

        def shares_for(exponent: float) -> tuple[Any, float]:
            logs = exponent * heights + max(exponent, 1) * weights
            shares = np.exp(logs - logs.max())
            count = float(shares.sum() ** 2 / (shares * shares).sum())
            return (shares * WHOLE_SHARE).astype(np.int64), count

        return shares_for

    def picks(self, first: int, shares: Any, count: int) -> np.ndarray:
        """Some of the draws, chosen in proportion to their shares: a column of numbers for each."""
        reached, axes = np.cumsum(shares), np.arange(self._dims + 2)[:, None]
        marks = np.arange(1, 2 * count, 2) * (reached[-1] // (2 * count))
        return _uniform.py_func(self.key, first + np.searchsorted(reached, marks), axes, self._dims)

    def tally(self, mixture: Mixture, first: int, shares: Any) -> np.ndarray:
        """For each grid, axis and bin, the sum of its draws' shares, and their number."""
        totals = np.zeros((*mixture.shape, 2), np.int64)
        _tally(self.key, first, mixture.chances, shares, totals)
        return totals
