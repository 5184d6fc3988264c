"""Runs Newton searches from many starts, with the loop compiled around the user's function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache as memoize
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import carray, types
from numba.extending import intrinsic

from gpulab import cache
from gpulab.backends.cuda import devices
from gpulab.callbacks import numba_cache
from gpulab.callbacks.python_code import PythonCode
from gpulab.stats import newton, objectives
from gpulab.stats.newton import COUNT, HESSIAN, NUMBERS, advance, point
from gpulab.stats.objectives import VECTOR, compiled, in_threads, once, reporting

Sums = Callable[[np.ndarray], np.ndarray]
_THREADS = 256  # as in fitting.cu
_POINTS_AT_ONCE = 2**15


@dataclass
class Searches:
    """`s` and `m` are newton.py's, for each start. They cover the `free` parameters of `base`."""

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


def run_alone(code: PythonCode, searches: Searches, device: int | None) -> None:
    """Each search runs to its end in one compiled loop: on a GPU, in one thread."""
    s, m, base, free = searches.s, searches.m, searches.base, searches.free
    most = newton.most_points(len(free))
    if device is None:
        loop = reporting(code, once(code, ("descend",), partial(_cpu_loop, code)))
        in_threads(lambda a, b: loop(s[a:b], m[a:b], base, free, np.empty(most)), len(s), 16)
        return
    image = objectives.on_gpu(code, "fitting.cu", devices.gpu(device).arch, len(base), None, _ltoir)
    with objectives.working_on(device) as xp:
        arrays = [*map(xp.asarray, (s, m, base, free)), xp.empty((len(s), most))]
        sizes = len(s), len(free), s.shape[1], m[0].size, most
        objectives.run(image, "descend", (-(-len(s) // 32),), 32, *arrays, *sizes)
        s[:], m[:] = arrays[0].get(), arrays[1].get()


def _cpu_loop(code: PythonCode) -> Any:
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


def _c_point(s: Any, m: Any, dims: int, number: int, out: Any) -> None:
    point(carray(s, NUMBERS), carray(m, (HESSIAN + 2 * dims, dims)), number, carray(out, dims))


def _c_advance(s: Any, m: Any, dims: int, values: Any) -> None:
    rows = carray(m, (HESSIAN + 2 * dims, dims))
    advance(carray(s, NUMBERS), rows, carray(values, dims * (dims + 2) + 1))


@memoize
def _ltoir(arch: str) -> list[bytes]:
    from gpulab.callbacks import device_code

    array, index, objects = types.CPointer(types.float64), types.int64, []
    texts = [numba_cache.sources(Path(file).parent) for file in (__file__, device_code.__file__)]
    for function, signature in (
        (_c_point, types.void(array, array, index, index, array)),
        (_c_advance, types.void(array, array, index, array)),
    ):
        symbol = function.__name__.replace("_c", "newton")
        key = cache.key(symbol, texts, arch, device_code.versions())
        if (stored := cache.load(key)) is None:
            cache.store(key, stored := PythonCode(function).ltoir(signature, symbol, arch))
        objects.append(stored)
    return objects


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


def sums_over(code: PythonCode, data: Any, dims: int) -> Sums:
    """Gives the sum of the function over the rows at each of some points, where the data is."""
    return (_cpu_sums if isinstance(data, np.ndarray) else _gpu_sums)(code, data, dims)


def values_of(code: PythonCode, dims: int, device: int | None) -> Sums:
    """The same for a function that takes no data: on a GPU, a sum over one row that it ignores."""
    if device is None:
        f = reporting(code, code.dispatcher)
        return lambda points: np.array([*map(f, np.ascontiguousarray(points))], float)
    summed = once(code, ("values",), partial(code.adapted, "p, row", "f(p)"))
    return _gpu_sums(summed, devices.cupy().zeros(1), dims)


@intrinsic
def _borrowed(_: Any, array: Any, shape: Any) -> Any:
    """The array, given its own shape with constants in it, and with no count of references.

    The checks of constant indices then fold away, and the others' exits have nothing to release.
    """

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        view.shape = context.cast(builder, values[1], shape, types.UniTuple(types.intp, array.ndim))
        view.meminfo = view.meminfo.type(None)
        return view._getvalue()

    return array(array, shape), lower


def _cpu_sums(code: PythonCode, data: np.ndarray, dims: int) -> Sums:
    row_shape = data.shape[1:]

    def make() -> Any:
        f = objectives.on_cpu(code, VECTOR, numba.typeof(data[0]))

        def sums(all_points: Any, all_rows: Any) -> Any:
            points = _borrowed(all_points, (len(all_points), dims))
            rows = _borrowed(all_rows, all_rows.shape[:1] + row_shape)
            totals = np.zeros(len(points))
            for first in range(0, len(rows), 512):  # short sums round less, and stay in cache
                for number in range(len(points)):
                    p, total = points[number], 0.0
                    for i in range(first, min(first + 512, len(rows))):
                        total += f(p, rows[i])
                    totals[number] += total
            return totals

        return compiled(sums)

    loop = reporting(code, once(code, ("sums", numba.typeof(data), row_shape, dims), make))

    def sums(points: np.ndarray) -> np.ndarray:
        parts = in_threads(lambda a, b: loop(points, data[a:b]), len(data), 2**15)
        return _total(np.stack(parts, axis=1))

    return sums


def _gpu_sums(code: PythonCode, data: Any, dims: int) -> Sums:
    """To be called, and its result too, with the data's GPU current."""
    cupy, gpu = devices.cupy(), devices.gpu(data.device.id)
    image = objectives.on_gpu(code, "fitting.cu", gpu.arch, dims, (data.dtype, data.shape[1:]))
    # The same for any number of points, so that equal points give equal sums.
    blocks = min(-(-len(data) // (8 * _THREADS)), 8 * gpu.sms)

    def sums(points: np.ndarray) -> np.ndarray:
        given, parts = cupy.asarray(points), cupy.empty((len(points), blocks))
        objectives.run(image, "sums", parts.shape, _THREADS, given, data, len(data), parts)
        return _total(parts.get())

    return sums


def _total(parts: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return parts.sum(axis=1)
