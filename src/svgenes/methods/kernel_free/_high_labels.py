"""BOOST-MI's split of one gene's values into high and low."""

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._stats.vector_math import exp_below_zero
from svgenes._types import BoolArray, FloatArray


def high_labels(values: FloatArray, n_spots: int) -> BoolArray:
    """Label a gene's non-zeros; its zeros are low."""
    is_high, ordered = np.zeros(len(values), bool), np.sort(values)
    if 4 * len(values) >= n_spots:  # Otherwise both quartiles are zero.
        ranks = np.arange(n_spots - len(values) - 1, n_spots)
        lower, upper = np.interp(np.array([0.25, 0.75]) * (n_spots - 1), ranks, np.append(0, ordered))
        is_high = (values > upper + 3 * (upper - lower)) & (upper > lower)
    rest = values[~is_high]
    start = rest >= ordered[len(rest) // 2] if len(rest) > 2 else np.ones(len(rest), bool)
    if not start.all():
        (equal, by_equal), (unequal, by_unequal) = (_two_normals(rest, start, shared) for shared in (True, False))
        start = by_unequal if 2 * (unequal - equal) > np.log(len(rest)) else by_equal
    # Where the mixture finds no two groups, detection tells high from low.
    is_high[~is_high] = start if start.any() else True
    return is_high


@kernel
def _two_normals(values: FloatArray, start: BoolArray, shares_variance: bool) -> tuple[float, BoolArray]:
    """Fit a mixture by EM; return its log-likelihood and who belongs to the component with the larger mean."""
    n, centre, spread = len(values), 0.0, 0.0
    upper = np.empty(n)
    for spot in range(n):
        upper[spot] = start[spot]
        centre += values[spot] / n
    for spot in range(n):
        spread += (values[spot] - centre) ** 2
    before = now = -np.inf
    for _ in range(1000):
        size = first = second = 0.0
        for spot in range(n):
            size += upper[spot]
            first += upper[spot] * (values[spot] - centre)
            second += upper[spot] * (values[spot] - centre) ** 2
        high_mean, low_mean = first / size, -first / (n - size)
        high_var, low_var = second / size - high_mean**2, (spread - second) / (n - size) - low_mean**2
        if shares_variance:
            high_var = low_var = (size * high_var + (n - size) * low_var) / n
        if not min(high_var, low_var) > 1e-12 * spread / n:
            return -np.inf, start  # A component has shrunk to one value.
        high_base, low_base = np.log(size / n / np.sqrt(high_var)), np.log((1 - size / n) / np.sqrt(low_var))
        now = -n * np.log(2 * np.pi) / 2
        for run in range(0, n, 512):
            product = 1.0
            for place in range(np.uint64(run), np.uint64(min(run + 512, n))):
                high = high_base - (values[place] - centre - high_mean) ** 2 / (2 * high_var)
                low = low_base - (values[place] - centre - low_mean) ** 2 / (2 * low_var)
                ratio = exp_below_zero(-abs(high - low))
                upper[place] = (1.0 if high > low else ratio) / (1 + ratio)
                now, product = now + max(high, low), product * (1 + ratio)
            now += np.log(product)
        if abs(now - before) < 1e-5 * (1 + abs(now)):
            break
        before = now
    is_high = np.empty(n, np.bool_)
    for spot in range(n):
        is_high[spot] = (upper[spot] > 0.5) == (high_mean > low_mean)
    return now, is_high
