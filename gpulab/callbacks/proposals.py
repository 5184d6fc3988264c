"""Numbered random points from a grid, and the function's weighted values there.

A draw depends only on the key, its number and the grid, so threads may take any share of them,
and a point can be made again instead of stored. proposals.cu has the same steps for a GPU.
"""

from functools import partial
from typing import Any

import numba
import numpy as np

from gpulab.callbacks import numba_cache, objectives
from gpulab.callbacks.objectives import VECTOR, compiled, in_threads, once
from gpulab.callbacks.python_code import PythonCode
from gpulab.runtime import devices

# What may come beside a draw's value: one over the grid's density, or the value over a uniform number.
NOTHING, WEIGHTS, SCORES = range(3)
_THREADS = 256  # as in proposals.cu
_PIECE = 2**15
_U = np.uint64
_GAMMA, _MIX_1, _MIX_2 = _U(0x9E3779B97F4A7C15), _U(0xBF58476D1CE4E5B9), _U(0x94D049BB133111EB)
_part = numba_cache.njit(error_model="numpy", nogil=True)


@_part
def _uniform(key: Any, draw: int, axis: int, dims: int) -> float:
    z = key + _U(draw * (dims + 1) + axis) * _GAMMA
    z = (z ^ z >> _U(30)) * _MIX_1
    z = (z ^ z >> _U(27)) * _MIX_2
    return (np.int64((z ^ z >> _U(31)) >> _U(12)) + 0.5) * 2.0**-52


@numba.njit(inline="always")
def _place(key: Any, draw: int, edges: Any, x: Any) -> float:
    weight, bins = 1.0, edges.shape[1] - 1
    for axis in range(len(edges)):
        position = _uniform(key, draw, axis, len(edges)) * bins
        bin_ = int(position)
        width = edges[axis, bin_ + 1] - edges[axis, bin_]
        x[axis] = edges[axis, bin_] + (position - bin_) * width
        weight *= width * bins
    return weight


@_part
def _locate(key: Any, draws: Any, edges: Any, points: Any) -> None:
    for i in range(len(draws)):
        _place(key, draws[i], edges, points[i])


@_part
def _tally(key: Any, first: int, shares: Any, totals: Any) -> None:
    dims, bins = totals.shape[:2]
    for i in range(len(shares)):
        for axis in range(dims):
            bin_ = int(_uniform(key, first + i, axis, dims) * bins)
            totals[axis, bin_, 0] += int(shares[i] * 2.0**40)
            totals[axis, bin_, 1] += 1


def _cpu_loop(code: PythonCode) -> Any:
    f = objectives.on_cpu(code, VECTOR)

    def weigh(key: Any, first: int, edges: Any, values: Any, extra: int, extras: Any) -> None:
        x = np.empty(len(edges))
        for i in range(len(values)):
            weight = _place(key, first + i, edges, x)
            values[i] = weight * f(x)
            if extra == WEIGHTS:
                extras[i] = weight
            elif extra == SCORES:
                extras[i] = values[i] / _uniform(key, first + i, len(edges), len(edges))

    return compiled(weigh)


class CpuProposals:
    batch = 2**20

    def __init__(self, code: PythonCode, key: np.uint64) -> None:
        self._key, self._loop = key, once(code, ("weigh",), partial(_cpu_loop, code))

    def weigh(self, edges: np.ndarray, first: int, count: int, extra: int) -> tuple[Any, Any]:
        """f over the grid's density at each draw, and the `extra` that is asked for."""
        values, extras = np.empty(count), np.empty(count if extra else 0)
        work = lambda a, b: self._loop(self._key, first + a, edges, values[a:b], extra, extras[a:b])
        in_threads(work, count, _PIECE)
        return values, extras

    def locate(self, edges: np.ndarray, draws: Any) -> Any:
        _locate(self._key, draws, edges, points := np.empty((len(draws), len(edges))))
        return points

    def tally(self, shape: tuple[int, int], first: int, shares: Any) -> np.ndarray:
        """For each axis and bin, the sum of the draws' shares times 2**40, and their number."""
        _tally(self._key, first, shares, totals := np.zeros((*shape, 2), np.int64))
        return totals


class GpuProposals:
    """As `CpuProposals`, on the current GPU."""

    batch = 2**24

    def __init__(self, code: PythonCode, key: np.uint64, dims: int, device: int) -> None:
        self._key, self._xp = key, devices.cupy()
        self._image = objectives.on_gpu(code, "proposals.cu", devices.gpu(device).arch, dims)

    def _run(self, name: str, grid: tuple[int, ...], *arguments: Any) -> None:
        if grid[0]:
            objectives.run(self._image, name, grid, _THREADS, self._key, *arguments)

    def weigh(self, edges: np.ndarray, first: int, count: int, extra: int) -> tuple[Any, Any]:
        values, extras = self._xp.empty(count), self._xp.empty(count) if extra else 0
        grid = self._xp.asarray(edges), edges.shape[1] - 1
        self._run("weigh", (-(-count // _THREADS),), first, count, *grid, values, extra, extras)
        return values, extras

    def locate(self, edges: np.ndarray, draws: Any) -> Any:
        points, count = self._xp.empty((len(draws), len(edges))), len(draws)
        grid = self._xp.asarray(edges), edges.shape[1] - 1
        self._run("locate", (-(-count // _THREADS),), draws, count, *grid, points)
        return points

    def tally(self, shape: tuple[int, int], first: int, shares: Any) -> np.ndarray:
        totals, count = self._xp.zeros((*shape, 2), np.int64), len(shares)
        blocks = min(-(-count // (16 * _THREADS)), 256)
        self._run("tally", (blocks, shape[0]), first, count, shares, shape[1], totals)
        return totals.get()
