"""Draws from a mixture of VEGAS grids, and adapts it to a function in rounds."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab.callbacks.python_code import PythonCode
from gpulab.errors import LaunchError
from gpulab.runtime import devices
from gpulab.runtime.describing import is_array
from gpulab.runtime.transfer import to_numpy
from gpulab.stats import arguments, moments, objectives
from gpulab.stats.grids import Mixture
from gpulab.stats.proposals import NOTHING, WEIGHTS, DrawKey

_ROUNDS, _LEAST_ROUNDS = 20, 6
_ROUND_DRAWS = 300, 2**20  # the fewest that are worth another round, and the most
# The first round has the draws of this many, since later ones seldom find a peak that it missed.
_SURVEY = 6
_SETTLING = 5  # rounds at the end, in which no grid is split
_PICKS = 2048
_MAX_BINS = 1024  # as in proposals.cu


@dataclass
class Draws:
    """`values` and `extra` belong to the draws from `first` on. `peak` is the largest size."""

    first: int
    values: Any
    extra: Any
    peak: float


class Sampler:
    """Makes draws in order, checks the function's values, and adapts the mixture to them.

    `drawn` is the number of the next draw. Unless it is `signed`, a negative value is an error.
    """

    def __init__(
        self,
        code: PythonCode,
        args: tuple,
        proposals: Any,
        box: np.ndarray,
        xp: Any,
        signed: bool,
    ) -> None:
        self._code, self._args, self._signed = code, args, signed
        self.proposals, self.xp = proposals, xp
        self.box, self.mixture, self.drawn = box, Mixture.even(box, 1), 0

    def draw(self, count: int, extra: int = NOTHING) -> Draws:
        first, self.drawn = self.drawn, self.drawn + count
        values, extras = self.proposals.weigh(self.mixture, first, count, extra)
        low, high = float(values.min()), float(values.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            raise self._fault(first, values, ~self.xp.isfinite(values), "It must be finite")
        if low < 0 and not self._signed:
            raise self._fault(first, values, values < 0, "A density can't be negative")
        return Draws(first, values, extras, max(-low, high))

    def moments(self, count: int) -> np.ndarray:
        """Of the next draws' values, as a row of moments.py."""
        row = self.proposals.moments(self.mixture, self.drawn, count)
        if not math.isfinite(row[moments.MEAN]):
            self.draw(count)  # the same draws, of which it names the one that is at fault
        self.drawn += count
        return row

    def _fault(self, first: int, values: Any, wrong: Any, rule: str) -> LaunchError:
        index = self.xp.flatnonzero(wrong)[:1]
        value, x = float(values[index][0]), self.proposals.locate(self.mixture, first + index)[0]
        # A GPU gives NaN for an index out of range.
        objectives.try_once(self._code, to_numpy(x), *self._args)
        shown = "negative" if math.isfinite(value) else "NaN" if math.isnan(value) else "infinite"
        place = ", ".join(f"{each:.6g}" for each in x.tolist())
        given = ", ".join(np.array2string(np.asarray(each), threshold=8) for each in self._args)
        where = f"[{place}], with the args {given}" if given else f"[{place}]"
        return LaunchError(f"The function is {shown} at {where}. {rule} within the bounds.")

    def adapt(self, budget: int, power: int) -> None:
        """Fits the grids to the weighted values raised to `power`, in `budget` draws or fewer.

        It takes up to as many again while the grids are still on their way to a narrow peak.
        """
        rounds = min(max(budget // _ROUND_DRAWS[0], _LEAST_ROUNDS), _ROUNDS)
        draws, dims = min(budget // (rounds - 1 + _SURVEY), _ROUND_DRAWS[1]), self.box.shape[1]
        bins = min(2 ** int(math.log2(draws / 2)), _MAX_BINS if dims > 8 else 256)
        self.mixture, exponent = Mixture.even(self.box, bins), 1.0
        counts: list[float] = []  # of the last rounds that were neither tempered nor split
        for done in range(2 * rounds):
            if (done >= rounds and exponent >= 1) or _has_settled(counts):
                break
            size = draws if done else min(_SURVEY * draws, _ROUND_DRAWS[1])
            if not (batch := self.draw(size, WEIGHTS)).peak:
                continue
            grids = len(self.mixture.chances)
            wanted = min(max(max(15 * dims, 100) * grids, draws / 100), draws / 4)
            shares, exponent, count = self._tempered(batch, min(3 * exponent, power), wanted)
            totals = self.proposals.tally(self.mixture, batch.first, shares)
            may_split = done < rounds - _SETTLING and self.mixture.can_split
            picks = self.proposals.picks(batch.first, shares, _PICKS) if may_split else None
            self.mixture = self.mixture.refined(totals, max(exponent, 1), count, picks)
            steady = exponent == power and len(self.mixture.chances) == grids
            counts = [*counts, count] if steady else []

    def _tempered(self, batch: Draws, exponent: float, wanted: float) -> tuple[Any, float, float]:
        """The draws' shares, their exponent, and the number of equal draws that they are worth.

        The exponent is lowered until that number is as wanted. Below 1 it applies to f alone: a
        narrow peak is then wide at first, so its far tails lead to it, and a peak isn't dropped
        because one draw happened to fall closer to another.
        """
        shares_for = self.proposals.tempering(batch.values, batch.extra)
        wanted = min(wanted, int(self.xp.count_nonzero(batch.values)) / 4)
        best = None, 0.0, 0.0
        while True:
            shares, count = shares_for(exponent)
            if count > best[2]:
                best = shares, exponent, count
            if count >= wanted or exponent < 1e-4 or count < best[2] / 2:
                return best
            exponent *= 0.85 if count > wanted / 16 else 0.6


def _has_settled(counts: list[float]) -> bool:
    """Whether the last three rounds have hardly raised the effective number of draws."""
    return len(counts) > 3 and counts[-1] < 1.03 * counts[-4]


def key_of(seed: Any) -> DrawKey:
    if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
        raise LaunchError(f"`seed` is {seed!r}. Give a whole number from 0, or None.")
    return DrawKey(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


@contextmanager
def sampler_for(
    f: Callable[..., float], box: np.ndarray, key: DrawKey, args: Any, *, signed: bool
) -> Iterator[Sampler]:
    """A sampler on `gl.xp`'s device, which is current meanwhile."""
    code, spread, args = objectives.guarded(f), is_array(args), arguments.extra(args)
    code.require_arity(1 + len(args), " To pass an array whole, write args=(p,)." * spread)
    objectives.try_once(code, box.mean(axis=0), *args)
    with objectives.working_on(device := devices.default_device()) as part:
        proposals = part.proposals(code, args, key, box.shape[1], device)
        yield Sampler(code, args, proposals, box, device.xp, signed)
