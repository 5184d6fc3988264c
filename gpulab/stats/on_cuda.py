"""What on_cpu.py offers, as kernels with the user's function inlined. The GPU must be current."""

import struct
from collections.abc import Callable
from functools import cache as memoize
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import carray, types

from gpulab import cache
from gpulab.backends.cuda import images, linking, sharing, streams
from gpulab.backends.cuda.gpus import Gpu
from gpulab.callbacks import guarding, identities, numba_cache
from gpulab.callbacks.python_code import PythonCode, c_type
from gpulab.stats import moments, newton
from gpulab.stats.grids import Mixture
from gpulab.stats.newton import HESSIAN, NUMBERS, advance, point
from gpulab.stats.objectives import once
from gpulab.stats.proposals import NOTHING, STEPS, WHOLE_SHARE, DrawKey, Tempering
from gpulab.stats.searches import Searches, Sums, total

_THREADS = 256  # as in fitting.cu and proposals.cu
_BLOCK_VALUES = 16 * _THREADS  # for one row of moments or of sums, as in proposals.cu


def image_around(
    code: PythonCode,
    file: str,
    arch: str,
    dims: int,
    row: tuple[np.dtype, tuple[int, ...]] | None = None,
    more: Callable[[str], list[bytes]] = lambda arch: [],
    args: tuple = (),
) -> images.Image:
    """A .cu file of this package, with the function inlined as `objective(point[, row])`.

    `row` is the dtype and the shape of a row of data. `more` gives further LTO-IR. With `args`
    it is `objective(point, reals, wholes)`, which reads values like these from their `_words`.
    """
    unpacking = _unpacking(args)

    def build() -> images.Image:
        guarding.enable(gpu=True)
        pointers = [types.CPointer(types.float64)]
        parameters, given, options = "p", f"carray(p, {dims})", [f"-DDIMS={dims}"]
        if row is not None:
            pointers.append(types.CPointer(element := numba.from_dtype(row[0])))
            parameters += ", r"
            given += f", carray(r, {row[1]})" if row[1] else ", r[0]"
            options += [f"-DROW={c_type(element)}", f"-DWIDTH={int(np.prod(row[1]))}"]
        if args:
            pointers += [types.CPointer(types.float64), types.CPointer(types.int64)]
            parameters, given = f"{parameters}, reals, wholes", f"{given}, {unpacking}"
            options.append("-DARGS")
        adapter = code.adapted(parameters, f"f({given})", carray=numba.carray)
        objects = [adapter.ltoir(types.float64(*pointers), "objective", arch), *more(arch)]
        source = linking.packaged(__package__, file)
        return linking.build(source, arch=arch, ltoir=objects, file=file, options=options)

    return once(code, (file, arch, dims, row, unpacking), build)


def _words(args: tuple) -> np.ndarray:
    """The values one after another, in 64 bits each."""
    parts = (each.astype(np.int64) if each.dtype.kind == "b" else each for each in args)
    return np.concatenate([part.reshape(-1).view(np.int64) for part in parts])


def _unpacking(args: tuple) -> str:
    """Python expressions for the arguments, from two pointers to their `_words`."""
    found, start = [], 0
    for each in args:
        pointer, end = "reals" if each.dtype.kind == "f" else "wholes", start + each.size
        if each.ndim:
            found.append(f"carray({pointer}, {end})[{start}:]")
        else:
            found.append(f"{pointer}[{start}]" + " != 0" * (each.dtype.kind == "b"))
        start = end
    return ", ".join(found)


def run_alone(code: PythonCode, searches: Searches, gpu: Gpu) -> None:
    """Each search takes one thread."""
    s, m, base, free = searches.s, searches.m, searches.base, searches.free
    most, image = (
        newton.most_points(len(free)),
        image_around(code, "fitting.cu", gpu.arch, len(base), None, _ltoir),
    )
    arrays = [*map(gpu.xp.asarray, (s, m, base, free)), gpu.xp.empty((len(s), most))]
    sizes = len(s), len(free), s.shape[1], m[0].size, most
    image.run("descend", (-(-len(s) // 32),), 32, *arrays, *sizes)
    arrays[0].get(out=s)
    arrays[1].get(out=m)


def _c_point(s: Any, m: Any, dims: int, number: int, out: Any) -> None:
    point(carray(s, NUMBERS), carray(m, (HESSIAN + 2 * dims, dims)), number, carray(out, dims))


def _c_advance(s: Any, m: Any, dims: int, values: Any) -> None:
    rows = carray(m, (HESSIAN + 2 * dims, dims))
    advance(carray(s, NUMBERS), rows, carray(values, dims * (dims + 2) + 1))


@memoize
def _ltoir(arch: str) -> list[bytes]:
    """`point` and `advance` of newton.py as LTO-IR, under the names that fitting.cu calls."""
    from gpulab.callbacks import device_code

    array, index, objects = types.CPointer(types.float64), types.int64, []
    texts = [numba_cache.sources(Path(file).parent) for file in (__file__, device_code.__file__)]
    for function, signature in (
        (_c_point, types.void(array, array, index, index, array)),
        (_c_advance, types.void(array, array, index, array)),
    ):
        symbol = function.__name__.replace("_c", "newton")
        key = cache.key(symbol, texts, arch, identities.gpu_compilers())
        if (stored := cache.load(key)) is None:
            cache.store(key, stored := PythonCode(function).ltoir(signature, symbol, arch))
        objects.append(stored)
    return objects


def values_of(code: PythonCode, dims: int, gpu: Gpu) -> Sums:
    """A sum over one row that the function ignores."""
    summed = once(code, ("values",), partial(code.adapted, "p, row", "f(p)"))
    return sums_over(summed, gpu.xp.zeros(1), dims, gpu)


def _summing(code: PythonCode, data: Any, dims: int, gpu: Gpu) -> tuple[images.Image, int]:
    """The compiled kernels, and the number of blocks that share one sum.

    That number doesn't depend on how many points there are, so equal points give equal sums.
    """
    image = image_around(code, "fitting.cu", gpu.arch, dims, (data.dtype, data.shape[1:]))
    return image, min(-(-len(data) // (8 * _THREADS)), 8 * gpu.sms)


def sums_over(code: PythonCode, data: Any, dims: int, gpu: Gpu) -> Sums:
    image, blocks = _summing(code, data, dims, gpu)

    def sums(points: np.ndarray) -> np.ndarray:
        given, parts = gpu.xp.asarray(points), gpu.xp.empty((len(points), blocks))
        image.run("sums", parts.shape, _THREADS, given, data, len(data), parts)
        return total(parts.get())

    return sums


def sum_at(code: PythonCode, data: Any, dims: int, gpu: Gpu) -> Callable[[np.ndarray], float]:
    """One launch and no copy: the point is a parameter, and the blocks write to the host."""
    image, blocks = _summing(code, data, dims, gpu)

    def summed(p: np.ndarray) -> float:
        parts, point = sharing.pinned_words(blocks).view(np.float64), np.void(p.tobytes())
        try:
            image.run("sum_at", (blocks,), _THREADS, point, data, len(data), parts.ctypes.data)
        finally:  # also after Ctrl-C, since `parts` goes back to a pool
            streams.finish(gpu.xp.cuda.get_current_stream().ptr)
        return float(total(parts[None])[0])

    return summed


@memoize
def _steps_on(gpu: Gpu) -> Any:
    return gpu.constant(STEPS)


class GpuProposals:
    """As `CpuProposals`."""

    batch = 2**24

    def __init__(self, code: PythonCode, args: tuple, key: DrawKey, dims: int, gpu: Gpu) -> None:
        self._dims, self._xp = dims, gpu.xp
        steps = _steps_on(gpu).data.ptr if key.even else 0
        self._packed_key = np.void(struct.pack("<QQ", int(key.bits), steps))
        self._image = image_around(code, "proposals.cu", gpu.arch, dims, args=args)
        self._args = self._xp.asarray(_words(args)) if args else 0
        self._sent: tuple[Mixture | None, tuple] = None, ()

    def _run(self, name: str, grid: tuple[int, ...], mixture: Mixture, *arguments: Any) -> None:
        if self._sent[0] is not mixture:
            arrays = map(self._xp.asarray, (mixture.edges, mixture.chances))
            self._sent = mixture, (self._packed_key, *arrays, mixture.shape[0], mixture.shape[2])
        if grid[0]:
            self._image.run(name, grid, _THREADS, *self._sent[1], *arguments)

    def weigh(self, mixture: Mixture, first: int, count: int, extra: int) -> tuple[Any, Any]:
        values, extras = self._xp.empty(count), self._xp.empty(count) if extra else 0
        grid = (-(-count // _THREADS),)
        self._run("weigh", grid, mixture, self._args, first, count, values, extra, extras)
        return values, extras

    def moments(self, mixture: Mixture, first: int, count: int) -> np.ndarray:
        values, _ = self.weigh(mixture, first, count, NOTHING)
        rows = self._xp.empty((-(-count // _BLOCK_VALUES), 4))
        self._image.run("moments", (len(rows),), _THREADS, values, count, rows)
        return moments.merged(rows.get())

    def locate(self, mixture: Mixture, draws: Any) -> Any:
        points, count = self._xp.empty((len(draws), mixture.shape[1])), len(draws)
        self._run("locate", (-(-count // _THREADS),), mixture, draws, count, points)
        return points

    def tempering(self, values: Any, weights: Any) -> Tempering:
        run, count = self._image.run, len(values)
        logs, rows = self._xp.empty(count), self._xp.empty((-(-count // _BLOCK_VALUES), 3))

        def shares_for(exponent: float) -> tuple[Any, float]:
            given = values, weights, count, np.float64(exponent), logs, rows
            run("temper", (len(rows),), _THREADS, *given)
            (tops, sums, squares), shares = rows.get().T, self._xp.empty(count, np.int64)
            scales, blocks = np.exp(tops - tops.max()), -(-count // _THREADS)
            run("share", (blocks,), _THREADS, logs, count, tops.max(), WHOLE_SHARE, shares)
            return shares, float((scales * sums).sum() ** 2 / (scales**2 * squares).sum())

        return shares_for

    def picks(self, first: int, shares: Any, count: int) -> np.ndarray:
        places, reached = self._xp.empty((self._dims + 2, count)), shares.cumsum()
        given = self._packed_key, first, reached, len(reached), count, places
        self._image.run("pick", (-(-count // _THREADS),), _THREADS, *given)
        return places.get()

    def tally(self, mixture: Mixture, first: int, shares: Any) -> np.ndarray:
        totals, count = self._xp.zeros((*mixture.shape, 2), np.int64), len(shares)
        grid = min(-(-count // (16 * _THREADS)), 256), mixture.shape[1], mixture.shape[0]
        self._run("tally", grid, mixture, first, count, shares, totals)
        return totals.get()


proposals = GpuProposals
