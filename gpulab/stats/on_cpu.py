"""The loops of fits, compiled around the user's function for the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

from gpulab.callbacks.numba_internals import borrowed
from gpulab.callbacks.python_code import PythonCode
from gpulab.runtime.backend import Device
from gpulab.stats import newton, objectives
from gpulab.stats.newton import COUNT, advance, point
from gpulab.stats.objectives import VECTOR, compiled, in_threads, once, reporting
from gpulab.stats.proposals import CpuProposals, DrawKey
from gpulab.stats.searches import Searches, Sums, total


def proposals(
    code: PythonCode, args: tuple, key: DrawKey, dims: int, device: Device
) -> CpuProposals:
    return CpuProposals(code, args, key, dims)


def run_alone(code: PythonCode, searches: Searches, device: Device) -> None:
    """Each search runs to its end in one compiled loop."""
    s, m, base, free = searches.s, searches.m, searches.base, searches.free
    most, loop = (
        newton.most_points(len(free)),
        reporting(code, once(code, ("descend",), partial(_descent, code))),
    )
    in_threads(lambda a, b: loop(s[a:b], m[a:b], base, free, np.empty(most)), len(s), 16)


def _descent(code: PythonCode) -> Any:
    f = objectives.on_cpu(code, VECTOR)

    def descend(all_s: Any, all_m: Any, base: Any, free: Any, values: Any) -> None:
        p, own = base.copy(), base.copy()
        for search in range(len(all_s)):
            s, m = all_s[search], all_m[search]
            while s[COUNT]:
                for number in range(int(s[COUNT])):
                    point(s, m, number, own)
                    for i in range(len(free)):
                        p[free[i]] = own[i]
                    values[number] = f(p)
                advance(s, m, values)

    return compiled(descend)


def values_of(code: PythonCode, dims: int, device: Device) -> Sums:
    """As `sums_over`, for a function that takes no data."""
    f = reporting(code, code.dispatcher)
    return lambda points: np.array([*map(f, np.ascontiguousarray(points))], float)


def sums_over(code: PythonCode, data: np.ndarray, dims: int, device: Device) -> Sums:
    """Gives the sum of the function over the rows, at each of some points."""
    row_shape = data.shape[1:]

    def make() -> Any:
        f = objectives.on_cpu(code, VECTOR, numba.typeof(data[0]))

        def sums(all_points: Any, all_rows: Any) -> Any:
            points = borrowed(all_points, (len(all_points), dims))
            rows = borrowed(all_rows, all_rows.shape[:1] + row_shape)
            totals = np.zeros(len(points))
            for first in range(0, len(rows), 512):  # short sums round less, and stay in cache
                for number in range(len(points)):
                    p, part = points[number], 0.0
                    for i in range(first, min(first + 512, len(rows))):
                        part += f(p, rows[i])
                    totals[number] += part
            return totals

        return compiled(sums)

    loop = reporting(code, once(code, ("sums", numba.typeof(data), row_shape, dims), make))

    def sums(points: np.ndarray) -> np.ndarray:
        parts = in_threads(lambda a, b: loop(points, data[a:b]), len(data), 2**15)
        return total(np.stack(parts, axis=1))

    return sums


def sum_at(
    code: PythonCode, data: np.ndarray, dims: int, device: Device
) -> Callable[[np.ndarray], float]:
    """As `sums_over`, for one point at a time."""
    sums = sums_over(code, data, dims, device)
    return lambda p: float(sums(p[None])[0])


def value_at(code: PythonCode) -> Callable[[np.ndarray], float]:
    """As `sum_at`, for a function that takes no data. One value is never worth a launch."""
    f = reporting(code, objectives.on_cpu(code, VECTOR))
    return lambda p: float(f(p))
