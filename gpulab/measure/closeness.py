"""When an answer counts as right, on the host or on a GPU.

A tight tolerance settles most answers. One that misses it gets, for each element, the slack that
the kernel's own rounding explains.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import ml_dtypes
import numpy as np

from gpulab.backends.cpu.noise import SIGMAS, Noise, measure_noise
from gpulab.backends.cpu.rounding import FORMATS
from gpulab.errors import LaunchError
from gpulab.frontend.grids import padded
from gpulab.measure.copies import host_arguments
from gpulab.measure.expecting import Expected
from gpulab.runtime.describing import device_of
from gpulab.runtime.tile_call import TileCall
from gpulab.runtime.transfer import to_numpy
from gpulab.tileir import Kind, Op, Program
from gpulab.tileir.counts import flops
from gpulab.tileir.dataflow import Dataflow
from gpulab.tileir.ir import BITS, FLOAT_BITS

_CHUNK = 2**22
_APPROXIMATE = 2.0**-11  # the hardware's fast functions, and the sums of fp8 tensor cores
_LEAST_BIAS = 0.03  # a common factor nearer to 1 than this may be the rounding's own


def _epsilon(element: str) -> float:
    return 2.0 ** -FORMATS[element].fraction_bits if element in FORMATS else 0.0


def _dtype_epsilon(dtype: np.dtype) -> float:
    return 0.0 if dtype.kind in "biu" else float(ml_dtypes.finfo(dtype).eps)


def _rounds(op: Op) -> bool:
    if op.kind is Kind.CAST and op.inputs[0].type.element in FLOAT_BITS:
        return _epsilon(op.type.element) > _epsilon(op.inputs[0].type.element)
    return bool(op.results) and (op.info.rounds is not None or flops(op) > 0)


def coarsest_rounding(program: Program) -> Op | None:
    """The op at which the kernel loses most precision."""
    rounding = (op for op in program.body.walk() if _rounds(op) and op.location)
    return max(rounding, key=lambda op: _epsilon(op.type.element), default=None)


@dataclass(frozen=True)
class Tolerance:
    """`slack` is None, or has a further allowance for each element."""

    rtol: float
    atol: float
    slack: Any = None


@dataclass(frozen=True)
class Precision:
    """What decides a kernel's tolerance. `rtol` and `atol` are the user's, or None.

    `epsilon` is that of the narrowest type of 16 bits or more that the kernel rounds to.
    `accumulates` says whether it has a reduction, a scan, a loop, a product or an atomic float add.
    """

    epsilon: float
    accumulates: bool
    rtol: float | None
    atol: float | None

    @staticmethod
    def require_valid(rtol: float | None, atol: float | None) -> None:
        for name, value in (("rtol", rtol), ("atol", atol)):
            if value is not None and not (isinstance(value, Real) and value >= 0):
                raise LaunchError(f"`{name}` must be a number that is zero or more, not {value!r}.")

    @classmethod
    def of(cls, program: Program, rtol: float | None, atol: float | None) -> "Precision":
        cls.require_valid(rtol, atol)
        ops, epsilon = Dataflow(program).ops, 0.0
        for op in ops:
            if _rounds(op) and BITS[op.type.element] > 8:
                epsilon = max(epsilon, _epsilon(op.type.element))
            fp8_product = op.kind is Kind.MATMUL and op.inputs[0].type.element.startswith("f8")
            if fp8_product or op.attrs.get("rounding") == "approx":
                epsilon = max(epsilon, _APPROXIMATE)
        sums = Kind.FOLD | Kind.LOOP | Kind.MATMUL
        accumulates = any(op.kind in sums or op.is_atomic_float_add for op in ops)
        return cls(epsilon, accumulates, rtol, atol)

    def tolerance(self, dtype: np.dtype, expected: Expected) -> Tolerance:
        """The tight tolerance, with no slack, for an array of `dtype`.

        The floors leave room for a reference that was computed in float32.
        """
        rtol = atol = 0.0
        if _dtype_epsilon(dtype):
            # Two steps of fp8 are a quarter of a value or more, so its rounding is left to the slack.
            stored = [
                2 * _dtype_epsilon(each) for each in (dtype, expected.dtype) if each.itemsize > 1
            ]
            if expected.dtype.itemsize == 1 and expected.dtype != dtype:
                stored.append(_dtype_epsilon(expected.dtype) / 2)
            double = dtype.itemsize == 8 and max(*stored, self.epsilon) < 1e-10
            floor = 1e-7 if double else 1e-4 if self.accumulates else 1e-5
            rtol = max(*stored, 2 * self.epsilon, floor)
            atol = (floor if self.accumulates else floor / 20) * _typical_size(expected.values)
            atol += float(ml_dtypes.finfo(dtype).smallest_subnormal)
        return Tolerance(
            rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol
        )


def noise_of(call: TileCall) -> Noise:
    return measure_noise(call.program(), padded(call.grid), host_arguments(call, call.arrays))


def slack_for(noise: Noise, name: str, expected: Any) -> Any:
    """The error that rounding explains in each element of the array `name`, or None if none does.

    It is on the device of `expected`. If `noise` followed only a sample of the blocks, the slack of
    the other elements is extrapolated from the sample's.
    """
    variances = noise.variances.get(name)
    if variances is None or not (written := variances > 0).any():
        return None
    xp = _module(expected)
    with np.errstate(over="ignore"):
        found = (SIGMAS * np.sqrt(variances[written])).astype(np.float32)
    slack = xp.zeros(expected.shape, np.float32)
    if noise.coverage < 1:
        sizes = np.nan_to_num(abs(to_numpy(expected[xp.asarray(written)]).astype("f8")), posinf=0)
        found /= noise.coverage if name in noise.summed else 1
        ratios = found[sizes > 0] / sizes[sizes > 0]
        rate = float(np.median(ratios)) if ratios.size else 0.0
        # Elements outside the sample get twice the least `rest + rate × |expected|` that covers it.
        # But a sum that the sample has missed has few terms, and mustn't get the slack of one with
        # many, so sums take the median.
        rest = np.median(found) if name in noise.summed else max((found - rate * sizes).max(), 0)
        for part in _slices(expected.shape):
            slack[part] = 2 * (float(rest) + rate * abs(expected[part].astype(np.float32)))
    places = xp.asarray(written)
    slack[places] = xp.maximum(xp.asarray(found), slack[places] if name in noise.summed else 0)
    return slack


def _module(x: Any) -> Any:
    return device_of(x).xp


def _slices(shape: tuple[int, ...]) -> Iterator[Any]:
    rows = max(_CHUNK // max(math.prod(shape[1:]), 1), 1)
    return (slice(i, i + rows) for i in range(0, shape[0], rows)) if shape else iter([...])


def spaced(x: Any, count: int) -> np.ndarray:
    """About that many elements from all over an array, in float64 on the host."""
    with np.errstate(invalid="ignore"):  # NumPy warns when it casts a signalling NaN
        return to_numpy(x.ravel()[:: max(x.size // count, 1) | 1]).astype(np.float64)


def _typical_size(x: Any) -> float:
    """The mean magnitude, without the largest tenth, which a few huge elements would decide."""
    sizes = np.abs(spaced(x, 4099))
    sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
    return 1.5 * float(sizes[: max(len(sizes) * 9 // 10, 1)].mean()) if sizes.size else 0.0


def wrong_elements(got: Any, expected: Any, tolerance: Tolerance) -> Any:
    """A mask of the elements beyond the tolerance. NaN equals NaN, and an infinity only itself."""
    xp, rtol, atol, slack = _module(got), tolerance.rtol, tolerance.atol, tolerance.slack
    wrong, exact = xp.empty(got.shape, bool), not (rtol or atol) and slack is None
    with np.errstate(all="ignore"):
        for part in _slices(got.shape):
            x, y = got[part], expected[part]
            wrong[part] = differs = x != y
            if (device_of(got).queues or differs.any()) and (not exact or x.dtype.kind == "f"):
                x, y = (v if v.dtype.kind == "f" else v.astype("f8") for v in (x, y))
                # A hair more, since the slack of an integer that may be off by one is itself rounded.
                allowed = atol + rtol * abs(y) + (0 if slack is None else 1.001 * slack[part])
                close = (abs(x - y) <= allowed) & (allowed > 0) & xp.isfinite(y)
                wrong[part] = differs & ~close & ((x == x) | (y == y))
    return wrong


def only_reordered(got: Any, expected: Any, tolerance: Tolerance, fixed: Any = None) -> bool:
    """Whether the arrays hold the same values, and those that `fixed` marks in the same places.

    Two large sets from one distribution are alike when sorted, so only a close match counts.
    """
    xp, tight = _module(got), replace(tolerance, slack=None)
    if fixed is not None and wrong_elements(got[fixed], expected[fixed], tight).any():
        return False
    return not wrong_elements(xp.sort(got, None), xp.sort(expected, None), tight).any()


def common_factor(got: Any, expected: Any, tolerance: Tolerance) -> float | None:
    """A factor between the arrays that is too steady to be rounding, if there is one.

    Errors of rounding average out, so this finds a fault that hides in each element's slack.
    Elements beyond their slack are left out, and the others count by how well they are known.
    """
    if tolerance.slack is None:
        return None
    x, y, slack = (spaced(each, 2**16) for each in (got, expected, tolerance.slack))
    with np.errstate(all="ignore"):
        slack += tolerance.atol + max(tolerance.rtol, 0.01) * abs(y)
        x, y, slack = (each[(abs(x - y) <= slack) & (y != 0)] for each in (x, y, slack))
        weights = (y / slack) ** 2
        bias = ((x - y) / y) @ weights / weights.sum()
        # Equal values were probably rounded alike, and count as one.
        chance = np.sqrt(np.float64(y.size) / len(np.unique(y)) / weights.sum())
    return 1 + float(bias) if abs(bias) > _LEAST_BIAS + tolerance.rtol + chance else None


def times(factor: float) -> str:
    """The factor in words, with enough digits to tell it from 1, as in "1.0004 times"."""
    near_one = 1 + float(f"{factor - 1:.2g}")
    return f"{near_one:.10g} times" if abs(factor - 1) < 0.1 else f"{factor:.3g} times"
