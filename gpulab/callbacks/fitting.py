"""`gl.minimize`: the minimum of a function, or of its sum over data, with errors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab.callbacks import newton, objectives, searches
from gpulab.callbacks.python_code import code_of
from gpulab.callbacks.searches import Searches
from gpulab.errors import LaunchError
from gpulab.measure.results import Result, table
from gpulab.runtime import devices
from gpulab.runtime.arrays import describe, is_array, library_of
from gpulab.runtime.transfer import to_numpy

_MAX_STATE_BYTES = 2**30
_MESSAGES = {
    newton.CONVERGED: "Converged.",
    newton.NOT_FINITE: "The function is NaN or infinite at this point or right beside it.",
    newton.STALLED: "No step from here leads lower, and this is no clear minimum: a parameter "
    "may have no effect, or two may have the same.",
    newton.ENDLESS: "The function keeps falling. It may have no minimum.",
}


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Result):
    """`covariance` is the inverse Hessian. Unless `converged`, it and `errors` are NaN."""

    x: np.ndarray
    fun: float
    errors: np.ndarray
    covariance: np.ndarray
    converged: bool
    message: str

    def __post_init__(self) -> None:
        for array in (self.x, self.errors, self.covariance):
            array.flags.writeable = False

    def __str__(self) -> str:
        head = f"Minimum {self.fun:.12g}" if self.converged else f"NOT CONVERGED. {self.message}"
        pairs = enumerate(zip(self.x, self.errors, strict=True))
        return f"{head}\n" + table([[f"p[{i}]", f"{x:.8g}", f"± {e:.3g}"] for i, (x, e) in pairs])


def minimize(f: Callable[..., float], start: Any, *, data: Any = None, bounds: Any = None) -> Fit:
    """Minimises `f(p)`, or the sum of `f(p, row)` over `data`, from one start or the best of many.

    In `bounds`, None is open and equal ends fix a parameter. A start outside them is moved in.
    """
    code, starts = code_of(f), _starts(start)
    dims = starts.shape[1]
    box = objectives.box([None] * dims if bounds is None else bounds, open_ends=True)
    if box.shape[1] != dims:
        raise LaunchError(f"`bounds` has {box.shape[1]} pairs, and a start has {dims} parameters.")
    starts = np.clip(starts, *box)
    device = _device(data if is_array(data) else start)
    if data is None:
        objectives.try_once(code, starts[0])
        searches.run_alone(code, found := Searches.of(starts, box, 1), device)
        return _best(found)
    with objectives.working_on(device) as xp:
        rows = _rows(data, xp)
        objectives.try_once(code, starts[0], to_numpy(rows[:1])[0])
        sums = searches.cpu_sums(code, rows) if xp is np else searches.gpu_sums(code, rows, dims)
        searches.run_together(found := Searches.of(starts, box, len(rows)), sums)
    return _best(found)


def _device(value: Any) -> int | None:
    if isinstance(value, np.ndarray):
        return None
    if library_of(value) == "cupy":
        return value.device.id
    return describe("data", value).device if is_array(value) else devices.default_device()


def _starts(start: Any) -> np.ndarray:
    try:
        starts = to_numpy(start).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise LaunchError("`start` must hold real numbers, in shape (d,) or (starts, d).") from None
    if starts.ndim not in (1, 2) or not starts.size or starts.shape[-1] > objectives.MAX_DIMS:
        raise LaunchError(
            f"`start` has shape {starts.shape}. Give (d,) or (starts, d), "
            f"with d from 1 to {objectives.MAX_DIMS}."
        )
    if not np.isfinite(starts).all():
        raise LaunchError("`start` holds NaN or infinity.")
    starts = np.atleast_2d(starts)
    dims = starts.shape[1]
    if len(starts) > (most := _MAX_STATE_BYTES // (8 * (3 * dims * dims + 10 * dims + 16))):
        raise LaunchError(
            f"There are {len(starts):,} starts. With d = {dims} the limit is {most:,}."
        )
    return starts


def _rows(data: Any, xp: Any) -> Any:
    if is_array(data) and xp is not np and library_of(data) != "cupy":
        array = describe("data", data)
        devices.synchronize(array.device)
        data = array.bits().view(array.dtype)
    elif xp is np or not is_array(data):
        try:
            data = to_numpy(data)
        except ValueError:
            raise LaunchError("The rows of `data` must have one length.") from None
    if data.dtype.name in ("float16", "bfloat16"):
        data = data.astype(np.float32)
    if data.dtype.kind not in "biuf" or data.dtype.itemsize > 8:
        raise LaunchError(f"`data` has dtype {data.dtype}. It must hold real numbers.")
    if not data.ndim or not data.size:
        raise LaunchError(f"`data` has shape {data.shape}. It needs one row or more.")
    return xp.ascontiguousarray(xp.asarray(data, data.dtype.newbyteorder("=")))


def _best(found: Searches) -> Fit:
    """The lowest search wins. One that converged also wins a tie within rounding."""
    values = found.s[:, newton.VALUE]
    slack = 1e-10 * (found.s[:, newton.FLOOR] + np.where(np.isfinite(values), abs(values), 0))
    ranks = values - slack * (found.s[:, newton.PHASE] == newton.CONVERGED)
    best = np.argmin(np.where(np.isnan(ranks), np.inf, ranks))
    s, m, x = found.s[best], found.m[best], found.base.copy()
    x[found.free] = m[newton.X]
    converged = bool(s[newton.PHASE] == newton.CONVERGED)
    covariance = np.full((len(x), len(x)), 0.0 if converged else np.nan)
    if converged and len(found.free):
        covariance[np.ix_(found.free, found.free)] = _covariance(s, m)
    errors, message = np.sqrt(covariance.diagonal()), _MESSAGES[int(s[newton.PHASE])]
    return Fit(x, float(values[best]), errors, covariance, converged, message)


def _covariance(s: np.ndarray, m: np.ndarray) -> np.ndarray:
    """If a bound alone holds a parameter, it has no error, and the rest are given its value."""
    dims = m.shape[1]
    hessian, kept = m[newton.HESSIAN : newton.HESSIAN + dims], np.arange(dims)
    diagonal = hessian.diagonal()
    definite = (diagonal > 1e-3 * newton.target(s)).all()
    if definite:
        unit = hessian / np.outer(np.sqrt(diagonal), np.sqrt(diagonal))
        definite = np.linalg.eigvalsh(unit)[0] > newton.least_pivot(s)
    if not definite:
        kept = np.flatnonzero(m[newton.HELD] == 0)
    covariance, steps, block = (
        np.full((dims, dims), np.nan),
        m[newton.STEP, kept],
        np.ix_(kept, kept),
    )
    inverse = np.linalg.inv(hessian[block])
    covariance[block] = (inverse + inverse.T) / 2 * np.outer(steps, steps)
    return covariance
