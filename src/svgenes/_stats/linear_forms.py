"""Weighted sums of a gene's values, and their distribution when the spots are shuffled."""

import numpy as np

from svgenes._stats.tails import log_skewed_tail
from svgenes._types import FloatArray


def linear_test(deviation: FloatArray, weights: FloatArray, squares: FloatArray, cubes: FloatArray) -> FloatArray:
    """Two-sided, of the sum of centred weights times shuffled values that have these centred power sums.

    Returns 3 x genes: the deviation, its standard deviation under shuffling, and ln p.
    """
    n = len(weights)
    spread = np.sqrt(weights @ weights * np.maximum(squares, 0) / (n - 1))
    skewness = weights**2 @ weights * cubes * n / ((n - 1) * (n - 2)) / spread**3
    log_p = np.log(2) + log_skewed_tail(np.abs(deviation) / spread, np.sign(deviation) * skewness)
    return np.array([deviation, spread, np.where(spread > 0, np.minimum(log_p, 0), np.nan)])
