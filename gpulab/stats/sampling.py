"""`gl.sample`: independent points with a given density, by rejection from adapted grids."""

from collections.abc import Callable
from typing import Any

from gpulab.errors import LaunchError
from gpulab.stats import objectives, vegas
from gpulab.stats.proposals import SCORES

_MAX_POINTS = 10**9
_MAX_BATCHES = 2**12
_LEAST_DRAWS = 2**18  # so that a small sample has seen the highest weights too


def sample(
    f: Callable[..., float], bounds: Any, n: int, *, args: Any = (), seed: int | None = None
) -> Any:
    """Independent points in a box, with a density in proportion to `f(x, *args)`.

    A peak so narrow that the first draws miss it may be lost, with no warning.

    Args:
        f: The density, which needn't be normalised. `x` is a 1-D array, with a value for each axis.
        bounds: A finite (low, high) for each axis.
        n: The number of points.
        args: Numbers and 1-D arrays for `f`. New values of the same types need no compile.
        seed: The same seed gives the same points. With None, each call draws others.

    Returns:
        An (n, dims) array on `gl.xp`'s device.

    Example:
        >>> def decay(x, rate):
        ...     return np.exp(-rate * x[0])
        >>> gl.sample(decay, [(0, 5)], 1000, args=(2.0,), seed=0).shape
        (1000, 1)
    """
    n = objectives.whole_number("n", n, 0, _MAX_POINTS)
    box = objectives.box(bounds, open_ends=False)
    with vegas.sampler_for(f, box, vegas.key_of(seed), args, signed=False) as sampler:
        xp, most = sampler.xp, sampler.proposals.batch
        sampler.adapt(max(3 * n, 2**19), 4)
        draws, scores, ceiling = xp.empty(0, "i8"), xp.empty(0), 0.0
        begun, count, mass = sampler.drawn, min(max(2 * n, _LEAST_DRAWS), most), 0.0
        while len(draws) < n:
            batch = sampler.draw(count, SCORES)
            # A draw is kept if its weight exceeds a uniform share of the ceiling. When the
            # ceiling rises, earlier draws are judged again, so all meet the same test.
            if batch.peak > ceiling:
                ceiling = batch.peak
                draws, scores = draws[scores > ceiling], scores[scores > ceiling]
            kept = xp.flatnonzero(batch.extra > ceiling)
            draws = xp.concatenate([draws, batch.first + kept])
            scores = xp.concatenate([scores, batch.extra[kept]])
            mass, tried = mass + float(batch.values.sum()), sampler.drawn - begun
            if not ceiling and tried >= most:
                raise LaunchError(
                    f"The density was 0 at all {tried:,} points. Draw the bounds closer around it."
                )
            rate = mass / ceiling / tried if ceiling else 1 / most
            if len(draws) < n and tried >= 4 * most and n / rate > _MAX_BATCHES * most:
                raise LaunchError(
                    f"Only about one point in {1 / rate:,.0f} is accepted, too few for {n:,}. "
                    "Change variables so that the density's ridges lie along the axes."
                )
            count = int(min(max(1.1 * (n - len(draws)) / rate, 2**14), most))
        return sampler.proposals.locate(sampler.mixture, draws[:n])
