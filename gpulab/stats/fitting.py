"""`gl.minimize`: the minimum of a function, or of its sum over data, with errors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpulab.callbacks.python_code import PythonCode
from gpulab.errors import LaunchError
from gpulab.results import Result, table
from gpulab.runtime import masks
from gpulab.runtime.backend import Device
from gpulab.runtime.describing import is_array
from gpulab.runtime.transfer import to_numpy
from gpulab.stats import fit_data, newton, objectives, searches, verdicts
from gpulab.stats.digits import with_error
from gpulab.stats.searches import Searches

_MAX_STATE_BYTES = 2**30
_RETRIES = 16
_MESSAGES = {
    newton.CONVERGED: "Converged.",
    newton.NOT_FINITE: "The function is NaN or infinite at this point or right beside it. On a GPU, "
    "an index out of range also gives NaN.",
    newton.STALLED: "No step from here leads lower, but the function doesn't clearly rise on every "
    "side: it may level off, a parameter may have no effect, or two may have the same.",
    newton.ENDLESS: "The function was still falling when the search ended. It may have no minimum, "
    "or the start may be too far from one.",
}


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Result):
    """What `gl.minimize` found. Its arrays are NumPy's, and read-only.

    Attributes:
        x: The parameters at the minimum, or else at the lowest point that was found.
        fun: The function's value there, or its sum over the data.
        covariance: The inverse Hessian, as for a negative log-likelihood. Halve a χ² for its errors.
        errors: The square roots of its diagonal: one standard error for each parameter.
        converged: Whether `x` is a minimum. If not, `covariance` and `errors` are NaN.
        message: Why the search ended.

    Example:
        >>> fit = gl.minimize(lambda p, x: (x - p[0]) ** 2 / 2, [0], data=gl.xp.arange(4.0))
        >>> fit.converged, round(fit.fun, 3), fit.errors.round(3).tolist()
        (True, 2.5, [0.5])
    """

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
        pairs = enumerate(map(with_error, self.x.tolist(), self.errors.tolist()))
        return f"{head}\n" + table([[f"p[{i}]", x, f"± {error}"] for i, (x, error) in pairs])


def minimize(
    f: Callable[..., float],
    start: Any,
    *,
    data: Any = None,
    columns: Any = None,
    bounds: Any = None,
) -> Fit:
    """Minimises `f(p)`, or the sum of `f(p, row)` over data, from one start or the best of many.

    It uses Newton's method on finite differences, which suits smooth functions. The data, or else
    `start`, chooses the device if it is an array.

    Args:
        f: A function that Numba can compile. `p` is a 1-D array of the parameters.
        start: The parameters to start from, in shape (d,) or (starts, d), with d up to 64.
        data: An array of rows; a row of 1-D data is a scalar.
        columns: In place of `data`, 1-D arrays of one length: `row[i]` is from `columns[i]`.
        bounds: A (low, high) for each parameter. None is open, and equal ends fix the parameter.
            A start outside them is moved in.

    Returns:
        A `Fit`, with `x`, `errors`, `covariance` and `converged`.

    Example:
        >>> def misfit(p, row):
        ...     return (row[1] - p[0] * row[0]) ** 2 / 2
        >>> x = gl.xp.arange(10.0)
        >>> fit = gl.minimize(misfit, [1], columns=(x, 3 * x))
        >>> fit.converged, fit.x.round(3).tolist()
        (True, [3.0])
    """
    code, starts = objectives.guarded(f), _starts(start)
    dims = starts.shape[1]
    box = objectives.box([None] * dims if bounds is None else bounds, open_ends=True)
    if box.shape[1] != dims:
        raise LaunchError(f"`bounds` has {box.shape[1]} pairs, and a start has {dims} parameters.")
    starts, arrays = np.clip(starts, *box), fit_data.named_arrays(data, columns)
    device = fit_data.device_among(
        arrays if any(map(is_array, arrays.values())) else {"start": start}
    )
    with objectives.working_on(device) as part, np.errstate(all="ignore"):
        if not arrays:
            objectives.try_once(code, starts[0])
            return _fit(_alone(code, starts, box, device))
        rows = fit_data.rows_of(arrays, device)
        objectives.try_once(code, starts[0], to_numpy(rows[:1])[0])
        sums = part.sums_over(code, rows, dims, device)
        searches.run_together(found := Searches.of(starts, box, len(rows)), sums)
        return _fit(verdicts.settled(verdicts.lowest(found, box), lambda: sums))


def _alone(
    code: PythonCode, starts: np.ndarray, box: np.ndarray, device: Device
) -> verdicts.Ending:
    """Minimises a function that takes no data. If a single start fails, it tries some near it."""
    part = device.backend.part_of(__package__)

    def search(starts: np.ndarray) -> verdicts.Ending:
        part.run_alone(code, found := Searches.of(starts, box, 1), device)
        values = partial(part.values_of, code, starts.shape[1], device)
        return verdicts.settled(verdicts.lowest(found, box), values)

    first = search(starts)
    if len(starts) > 1 or first.s[newton.PHASE] in (newton.CONVERGED, newton.NOT_FINITE):
        return first
    # Where the function curves down, Newton's first step may pick a valley that leads nowhere.
    shifts = np.random.default_rng(0).uniform(-1, 1, (_RETRIES, starts.shape[1]))
    second = search(np.clip(starts + shifts * np.where(starts, starts, 1), *box))
    lower = second.s[newton.VALUE] < first.s[newton.VALUE]
    return second if lower and second.s[newton.PHASE] == newton.CONVERGED else first


def _starts(start: Any) -> np.ndarray:
    masks.refuse_mask("`start`", start)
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


def _fit(ending: verdicts.Ending) -> Fit:
    phase, x = int(ending.s[newton.PHASE]), ending.x
    converged = phase == newton.CONVERGED
    covariance = ending.covariance() if converged else np.full((len(x), len(x)), np.nan)
    errors, value = np.sqrt(covariance.diagonal()), float(ending.s[newton.VALUE])
    return Fit(x, value, errors, covariance, converged, _MESSAGES[phase])
