"""`gl.integrate`: adaptive Monte Carlo."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpulab.errors import LaunchError
from gpulab.results import Result
from gpulab.stats import moments, objectives, vegas
from gpulab.stats.digits import with_error
from gpulab.stats.grids import Mixture
from gpulab.stats.proposals import DrawKey

# If the sum of (value / largest value)² is below this, too few points carry the result.
_LEAST_SQUARES = 5


@dataclass(frozen=True)
class FinalDraws:
    """An integral's grids, and the numbers of the draws that it made from them."""

    box: np.ndarray
    key: DrawKey
    mixture: Mixture
    first: int
    end: int


@dataclass(frozen=True, repr=False)
class Integral(Result):
    """What `gl.integrate` found. It can also be given to a later call as `reuse`.

    Attributes:
        value: The estimate of the integral.
        error: One standard deviation of `value`.

    Example:
        >>> def decay(x, rate):
        ...     return np.exp(-rate * x[0])
        >>> area = gl.integrate(decay, [(0, 5)], args=(1.0,), samples=100_000, seed=0)
        >>> round(area.value, 2), area.error < 0.001
        (0.99, True)
    """

    value: float
    error: float
    _draws: FinalDraws | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return " ± ".join(with_error(self.value, self.error))


def integrate(
    f: Callable[..., float],
    bounds: Any,
    *,
    args: Any = (),
    samples: int | None = None,
    seed: int | None = None,
    reuse: Integral | None = None,
) -> Integral:
    """The integral of `f(x, *args)` over a box, by adaptive Monte Carlo on `gl.xp`'s device.

    A peak so narrow that the first draws miss it may be lost, with no warning.

    Args:
        f: The integrand. `x` is a 1-D array, with a value for each axis.
        bounds: A finite (low, high) for each axis.
        args: Numbers and 1-D arrays for `f`. New values of the same types need no compile.
        samples: The number of values of `f` in all, a million by default. Up to a third of them
            shape the grids, or two thirds for a hard peak, and are then dropped. The rest are
            independent draws, so the value has no bias and the error is their own scatter.
        seed: The same seed gives the same answer. With None, each call draws other points.
        reuse: In place of `samples` and `seed`, an earlier result over the same bounds. Its grids
            are filled with evenly spread points, which are the same in each call. The value is
            then as smooth in `args` as `f` is, which a likelihood's normalisation must be. The
            error is that of independent points, and in a few dimensions far too cautious.

    Returns:
        An `Integral`, with `value` and `error`.

    Example:
        >>> def decay(x, rate):
        ...     return np.exp(-rate * x[0])
        >>> first = gl.integrate(decay, [(0, 5)], args=(1.0,), seed=0)
        >>> round(gl.integrate(decay, [(0, 5)], args=(1.25,), reuse=first).value, 2)
        0.8
    """
    box = objectives.box(bounds, open_ends=False)
    if reuse is None:
        draws, key = None, vegas.key_of(seed)
        end = objectives.whole_number("samples", 1e6 if samples is None else samples, 1000, 10**13)
    else:
        draws = _draws_of(reuse, box, samples, seed)
        key, end = DrawKey(draws.key.bits, even=True), draws.end
    with vegas.sampler_for(f, box, key, args, signed=True) as sampler:
        if draws is None:
            sampler.adapt(end // 3, 2)
            draws = FinalDraws(box, key, sampler.mixture, sampler.drawn, end)
        sampler.mixture, sampler.drawn, rows = draws.mixture, draws.first, []
        while size := min(end - sampler.drawn, sampler.proposals.batch):
            rows.append(sampler.moments(size))
    count, peak, mean, scatter = moments.merged(np.array(rows)).tolist()
    if not peak:
        _warn(f"The function was 0 at all {int(count):,} points", reuse)
        return Integral(0.0, 0.0, draws)
    if scatter + count * mean**2 < _LEAST_SQUARES:
        _warn("A few points carry the whole result, so its error can't be trusted", reuse)
    error = math.sqrt(scatter / (count * (count - 1)))
    return Integral(mean * peak, max(error, 1e-14 * abs(mean)) * peak, draws)


def _draws_of(reuse: Any, box: np.ndarray, samples: Any, seed: Any) -> FinalDraws:
    if not isinstance(reuse, Integral) or reuse._draws is None:
        raise LaunchError(f"`reuse` is {reuse!r:.60}. Give an earlier result of gl.integrate.")
    if samples is not None or seed is not None:
        name = "seed" if samples is None else "samples"
        raise LaunchError(
            f"`reuse` fixes the points, so `{name}` belongs in the call that made it."
        )
    if not np.array_equal(box, reuse._draws.box):
        raise LaunchError(
            f"`bounds` is {box.T.tolist()}, but the grids of `reuse` cover "
            f"{reuse._draws.box.T.tolist()}. If the bounds vary, change variables to a fixed box."
        )
    return reuse._draws


def _warn(cause: str, reuse: Integral | None) -> None:
    cure = "Use more samples, or draw the bounds closer around any narrow peak."
    if reuse is not None:
        cure = "The grids of `reuse` don't suit these `args`. Make it again, nearer to them."
    warnings.warn(f"{cause}. {cure}", RuntimeWarning, stacklevel=3)
