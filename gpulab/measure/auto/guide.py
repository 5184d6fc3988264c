"""Chooses the next configurations to try, from a first guess at each and the results so far.

A Gaussian process learns where the guess is wrong. The next are those that may well be the fastest.
"""

from collections.abc import Callable

import numpy as np

_SPREAD, _NOISE = 0.3, 0.03  # of the logarithm of a time: around its guess, and between two timings
_REACH = 2.0  # in doublings: configurations that near err alike
_HOPE = 1.0  # in standard deviations
_WORST_SURPRISE = 0.7  # one very slow trial mustn't condemn all of its neighbours
_HOPELESS = 1.3  # times the best so far


class Guide:
    """Knows each configuration by its index. `open` marks those that may still be proposed.

    `places` has a row of coordinates for each, and `guesses` has their times in any unit.
    """

    def __init__(self, places: np.ndarray, guesses: np.ndarray) -> None:
        self.places, self.guesses = places, np.log(guesses)
        self.open = np.ones(len(places), bool)
        self.results: dict[int, float | None] = {}

    def tell(self, index: int, time: float | None) -> None:
        """None stands for a configuration that gave no time."""
        self.results[index], self.open[index] = time, False

    def propose(self, count: int, allowed: Callable[[int], bool] = lambda _: True) -> list[int]:
        """Up to `count` `allowed` configurations to try next, leaving out those with no hope of winning.

        Each is chosen as if the times of the earlier ones were known, so that they differ.
        """
        errors = {i: np.log(t) - self.guesses[i] for i, t in self.results.items() if t}
        usual = float(np.median([*errors.values()])) if errors else 0.0
        mean, variance = np.zeros(len(self.places)), np.full(len(self.places), _SPREAD**2)
        factors = np.empty((0, len(self.places)))

        def learn(index: int, error: float) -> None:
            nonlocal mean, variance, factors
            distances = np.sqrt(((self.places - self.places[index]) ** 2).sum(1)) * 3**0.5 / _REACH
            alike = _SPREAD**2 * (1 + distances) * np.exp(-distances) - factors[:, index] @ factors
            scale = np.sqrt(variance[index] + _NOISE**2)
            mean = mean + alike * (error - mean[index]) / scale**2
            variance = np.maximum(variance - (alike / scale) ** 2, 0)
            factors = np.vstack([factors, alike / scale])

        for index in self.results:
            learn(index, min(errors.get(index, np.inf) - usual, _WORST_SURPRISE))
        chosen: list[int] = []
        limit = np.log(_HOPELESS * min(filter(None, self.results.values()), default=np.inf)) - usual
        while len(chosen) < count and self.open.any():
            hopes = self.guesses + mean - _HOPE * np.sqrt(variance)
            index = int(np.where(self.open, hopes, np.inf).argmin())
            if hopes[index] > limit:
                break
            self.open[index] = False
            if allowed(index):
                chosen.append(index)
                learn(index, mean[index])
        return chosen
