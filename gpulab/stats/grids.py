"""A mixture of Lepage's VEGAS grids, and how it changes to follow a round of weighted draws.

In a grid each axis has equally likely bins, narrow where the function is large. One grid is a
product of its axes, so for two peaks in d dimensions it has 2**d, and most draws are wasted.
Where the axes prove correlated, a grid is split in two, which then follow a part each.
"""

from dataclasses import dataclass

import numpy as np

_MOST_GRIDS = 8
_EQUAL_SHARE = 0.3  # of the draws go to the grids alike, so that a small part isn't starved
_KEPT_SHARE = 0.2  # of a grid's bins stay as they were, so that one round can't drop a peak
_SPREAD_SHARE = 0.2  # of the bins, divided among the axes, go to wide gaps, so no weight is huge
_LEAST_CORRELATION = 0.5  # by which the largest eigenvalue must exceed that of chance


@dataclass(frozen=True)
class Mixture:
    """`edges[grid, axis]` bound the bins. `chances[grid]` is the share of the draws that it makes."""

    edges: np.ndarray
    chances: np.ndarray

    @classmethod
    def even(cls, box: np.ndarray, bins: int) -> "Mixture":
        return cls(np.linspace(box[0], box[1], bins + 1, axis=1)[None].copy(), np.ones(1))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of grids, axes and bins."""
        grids, dims, edges = self.edges.shape
        return grids, dims, edges - 1

    @property
    def can_split(self) -> bool:
        """Whether there is room for another grid, and more than one axis to be correlated."""
        return self.shape[0] < _MOST_GRIDS and self.shape[1] > 1

    def refined(
        self, totals: np.ndarray, power: float, count: float, picks: np.ndarray | None
    ) -> "Mixture":
        """The mixture for the next round.

        `totals` is this round's tally of the weights, raised to `power`, and is worth `count` draws
        of equal weight. Each column of `picks` has the uniform numbers of a draw that was chosen by
        weight. Without them no grid is split.
        """
        masses = totals[:, 0, :, 0].sum(axis=1) / totals[:, 0, :, 0].sum()
        parts, room = [], _MOST_GRIDS - len(masses)
        for grid, (edges, mass) in enumerate(zip(self.edges, masses, strict=True)):
            halves = []
            if picks is not None and room:
                own = np.searchsorted(np.cumsum(self.chances)[:-1], picks[-1]) == grid
                halves = _halves(picks[: len(edges)].compress(own, axis=1), count * mass)
            room -= bool(halves)
            for half in halves:
                share = mass * half.shape[1] / own.sum()
                parts.append(
                    (_refined(edges, _tally(half, self.shape[2]), 1, count * share), share)
                )
            if not halves:
                parts.append((_refined(edges, totals[grid], power, count * mass), mass))
        grids, shares = map(np.array, zip(*parts, strict=True))
        return Mixture(grids, (1 - _EQUAL_SHARE) * shares + _EQUAL_SHARE / len(shares))


def _halves(places: np.ndarray, count: float) -> list[np.ndarray]:
    """The two sides of the main axis of these points, if it stands out from chance. Else none.

    A point is a column: NumPy is several times slower along rows as short as a point.
    """
    dims, size = places.shape
    if min(count, size) < 20 + 2 * dims:
        return []
    offsets = places - places.mean(axis=1, keepdims=True)
    # At this size, waking BLAS's threads for `@` would cost more than the whole round.
    products = np.einsum("in,jn->ij", offsets, offsets)
    lengths = np.sqrt(products.diagonal())
    spreads, axes = np.linalg.eigh(products / lengths / lengths[:, None])
    if spreads[-1] < (1 + np.sqrt(dims / min(count, size))) ** 2 + _LEAST_CORRELATION:
        return []
    side = np.einsum("in,i->n", offsets, axes[:, -1] / lengths) > 0
    return [places[:, side], places[:, ~side]]


def _tally(places: np.ndarray, bins: int) -> np.ndarray:
    found = np.array([np.bincount(axis, minlength=bins) for axis in (places * bins).astype(int)])
    return np.stack([found, np.ones_like(found)], axis=-1)


def _refined(edges: np.ndarray, totals: np.ndarray, power: float, count: float) -> np.ndarray:
    """One grid's new edges, which give each bin an equal share of the smoothed tally."""
    if count < 1:
        return edges
    dims, bins = totals.shape[:2]
    # The noise of all the axes multiplies, so more of them need a wider blur.
    sums, counts = _blurred(totals, max(min(dims / count / 2, 0.15), 0.7 / bins))
    means = (sums / np.maximum(counts, 1e-3)) ** (1 / power)
    wanted = _KEPT_SHARE + (1 - _KEPT_SHARE) * _unit(means)
    wanted += min(0.05, _SPREAD_SHARE / dims) * _unit(np.diff(edges) ** 0.7)
    reached = np.zeros(edges.shape)
    np.cumsum(_unit(wanted), axis=1, out=reached[:, 1:])
    places = np.arange(bins + 1.0)
    found = np.array([np.interp(places, *each) for each in zip(reached, edges, strict=True)])
    found[:, -1] = edges[:, -1]
    return found


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / rows.mean(axis=1, keepdims=True)


def _blurred(totals: np.ndarray, width: float) -> np.ndarray:
    """The sums and the counts, each blurred along the bins by a Gaussian.

    Its width is a share of all the bins, and the ends reflect.
    """
    bins, rows = totals.shape[1], np.ascontiguousarray(totals.transpose(2, 0, 1), np.float64)
    spectrum = np.fft.rfft(np.concatenate([rows, rows[..., ::-1]], axis=2))
    spectrum *= np.exp(-0.5 * (np.pi * width * np.arange(bins + 1)) ** 2)
    return np.maximum(np.fft.irfft(spectrum)[..., :bins], 0)
