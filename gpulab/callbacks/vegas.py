"""Lepage's VEGAS grid: each axis has equally likely bins, narrow where the function is large."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab.callbacks import objectives
from gpulab.callbacks.proposals import NOTHING, WEIGHTS, CpuProposals, GpuProposals
from gpulab.callbacks.python_code import code_of
from gpulab.errors import LaunchError
from gpulab.runtime import devices

ROUNDS = 12
MAX_ROUND_DRAWS = 2**20
_MAX_BINS = 256  # as in proposals.cu
_EVEN_SHARE = 0.05  # of the bins stay spread over the whole axis, so that no weight is huge


@dataclass
class Batch:
    """`values` and `extra` belong to the draws from `first` on. `peak` is the largest size."""

    first: int
    values: Any
    extra: Any
    peak: float


class Grid:
    def __init__(
        self, proposals: CpuProposals | GpuProposals, box: np.ndarray, xp: Any, signed: bool
    ) -> None:
        self.proposals, self.xp, self._signed = proposals, xp, signed
        self.edges, self.drawn = box.T.copy(), 0

    def draw(self, count: int, extra: int = NOTHING) -> Batch:
        first, self.drawn = self.drawn, self.drawn + count
        values, extras = self.proposals.weigh(self.edges, first, count, extra)
        low, high = float(values.min()), float(values.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            raise self._fault(first, values, ~self.xp.isfinite(values), "It must be finite")
        if low < 0 and not self._signed:
            raise self._fault(first, values, values < 0, "A density can't be negative")
        return Batch(first, values, extras, max(-low, high))

    def _fault(self, first: int, values: Any, wrong: Any, rule: str) -> LaunchError:
        index = self.xp.flatnonzero(wrong)[:1]
        value, x = float(values[index][0]), self.proposals.locate(self.edges, first + index)[0]
        shown = "negative" if math.isfinite(value) else "NaN" if math.isnan(value) else "infinite"
        place = ", ".join(f"{each:.6g}" for each in x.tolist())
        return LaunchError(f"The function is {shown} at [{place}]. {rule} within the bounds.")

    def adapt(self, draws: int, power: int) -> None:
        """Follows the mean of that power of the weighted values."""
        bins = min(2 ** int(math.log2(max(draws / 16, 2))), _MAX_BINS)
        self.edges = np.linspace(self.edges[:, 0], self.edges[:, -1], bins + 1, axis=1).copy()
        roots = ROUNDS - 2
        for _ in range(ROUNDS):
            if (batch := self.draw(draws, WEIGHTS)).peak:
                shares, taken = self._tempered(batch, roots)
                roots = max(taken - 1, 0)
                for _ in range(int(math.log2(power))):
                    shares *= shares
                totals = self.proposals.tally((len(self.edges), bins), batch.first, shares)
                means = totals[..., 0] / np.maximum(totals[..., 1], 1)
                self.edges = np.array([*map(_refined, self.edges, means, [power] * len(means))])

    def _tempered(self, batch: Batch, most: int) -> tuple[Any, int]:
        """The weighted values of f after as many square roots as it takes for many draws to count.

        A narrow peak is then wide at first, so its far tails lead to it, and no peak is lost
        because one draw happened to fall closer to another.
        """
        weights = batch.extra / batch.extra.max()
        heights = abs(batch.values) / batch.peak / self.xp.maximum(weights, 1e-100)
        wanted = min(max(len(weights) / 50, 16), int(self.xp.count_nonzero(heights)) / 4)
        for roots in range(most + 1):
            shares = heights * weights
            shares /= shares.max()
            if roots == most or float(shares.sum() ** 2 / (shares * shares).sum()) >= wanted:
                break
            heights = self.xp.sqrt(heights)
        return shares, roots


def _refined(edges: np.ndarray, means: np.ndarray, power: int) -> np.ndarray:
    smooth = np.convolve(np.pad(means, 1, "edge"), [1, 6, 1], "valid") ** (2 / power)
    share = np.clip(smooth / smooth.sum(), 1e-30, 1 - 1e-9)
    # Lepage's damping: a round that one draw dominates doesn't pull all the bins to it.
    wanted = ((1 - share) / -np.log(share)) ** 1.5
    wanted = wanted / wanted.sum() + _EVEN_SHARE * np.diff(edges) / (edges[-1] - edges[0])
    reached = np.concatenate([[0], np.cumsum(wanted)])
    return np.interp(np.linspace(0, reached[-1], len(edges)), reached, edges)


@contextmanager
def grid_for(f: Callable[..., float], bounds: Any, seed: Any, *, signed: bool) -> Iterator[Grid]:
    """A grid on `gl.xp`'s device, which is current meanwhile."""
    code, box = code_of(f), objectives.box(bounds, open_ends=False)
    if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
        raise LaunchError(f"`seed` is {seed!r}. Give a whole number from 0, or None.")
    [key] = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    objectives.try_once(code, box.mean(axis=0))
    with objectives.working_on(device := devices.default_device()) as xp:
        if device is None:
            yield Grid(CpuProposals(code, key), box, xp, signed)
        else:
            yield Grid(GpuProposals(code, key, box.shape[1], device), box, xp, signed)
