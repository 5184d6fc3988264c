"""`gl.integrate`: adaptive Monte Carlo."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab.results import Result
from gpulab.stats import vegas
from gpulab.stats.digits import with_error
from gpulab.stats.objectives import whole_number

_LEAST_SQUARES = 5  # of the values over the largest of them, summed


@dataclass(frozen=True, repr=False)
class Integral(Result):
    """`error` is one standard deviation of `value`."""

    value: float
    error: float

    def __str__(self) -> str:
        return " ± ".join(with_error(self.value, self.error))


def integrate(
    f: Callable[[Any], float], bounds: Any, *, samples: int = 10**6, seed: int | None = None
) -> Integral:
    """The integral of `f(x)` over a box, from `samples` values of it in all.

    Up to a third of them shape the grids, or two thirds for a hard peak, and are then dropped. The
    rest are independent draws, so the value has no bias and the error is their own scatter.

        gl.integrate(lambda x: math.exp(-x[0] * x[1]), [(0, 1), (0, 2)], seed=0).value
    """
    samples = whole_number("samples", samples, 1000, 10**13)
    with vegas.sampler_for(f, bounds, seed, signed=True) as sampler:
        sampler.adapt(samples // 3, 2)
        rows = []
        while count := min(samples - sampler.drawn, sampler.proposals.batch):
            batch = sampler.draw(count)
            values = batch.values
            values /= batch.peak or 1  # squares then neither overflow nor vanish
            values -= (mean := float(values.sum()) / count)
            values *= values
            rows.append((count, batch.peak, mean, float(values.sum())))
    counts, peaks, means, squares = np.array(rows).T
    if not (peak := peaks.max()):
        _warn(f"The function was 0 at all {int(counts.sum()):,} points")
        return Integral(0.0, 0.0)
    total, means, squares = counts.sum(), means * (peaks / peak), squares * (peaks / peak) ** 2
    mean = counts @ means / total
    scatter = squares.sum() + counts @ (means - mean) ** 2
    error = math.sqrt(scatter / (total * (total - 1)))
    if scatter + total * mean**2 < _LEAST_SQUARES:
        _warn("A few points carry the whole result, so its error can't be trusted")
    return Integral(float(mean * peak), float(max(error, 1e-14 * abs(mean)) * peak))


def _warn(cause: str) -> None:
    cure = "Use more samples, or draw the bounds closer around any narrow peak."
    warnings.warn(f"{cause}. {cure}", RuntimeWarning, stacklevel=3)
