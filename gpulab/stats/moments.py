"""The mean and the scatter of many values, in pieces that can be merged."""

import numpy as np

# A row of moments is a count, the largest size among the values, and then their mean and the sum of
# their squared distances from it. The last two are in units of that size, so that they neither
# overflow nor vanish. The mean is NaN if any value is NaN or infinite.
COUNT, PEAK, MEAN, SCATTER = range(4)


def of(values: np.ndarray) -> np.ndarray:
    """One row. The values are overwritten."""
    peak = max(-float(values.min()), float(values.max()))
    with np.errstate(all="ignore"):
        values /= peak or 1
        values -= (mean := float(values.sum()) / len(values))
        values *= values
    return np.array([len(values), peak, mean, values.sum()])


def merged(rows: np.ndarray) -> np.ndarray:
    """The row for all the values of these rows."""
    counts, peaks, means, scatters = rows.T
    count, peak = counts.sum(), peaks.max()
    with np.errstate(all="ignore"):
        scales = peaks / (peak or 1)
        means = means * scales
        mean = (counts * means).sum() / count
        scatter = (scatters * scales**2 + counts * (means - mean) ** 2).sum()
    return np.array([count, peak, mean, scatter])
