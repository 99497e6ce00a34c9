"""Bandwidths for the density of a gene's values, from which STANCE takes the width of its kernel."""

import numpy as np
from scipy import fft

from svgenes._types import FloatArray

_N_BINS = 1000


def silverman(values: FloatArray) -> FloatArray:
    """Silverman's rule of thumb, for each row."""
    return 0.9 * _spread(values) * values.shape[1] ** -0.2


def sheather_jones(values: FloatArray) -> FloatArray:
    """Sheather and Jones' (1991) solve-the-equation rule, for each row, from binned distances between its values."""
    n, spread, width = values.shape[1], _spread(values), 1.01 * np.ptp(values, axis=1) / _N_BINS
    bins = (values / width[:, None]).astype(int)
    counts = np.array([np.bincount(row - row.min(), minlength=_N_BINS) for row in bins])
    # Ordered pairs of values by their distance in bins, each value's pair with itself included.
    pairs = fft.irfft(np.abs(fft.rfft(counts, 2 * _N_BINS)) ** 2)[:, :_N_BINS]
    pairs[:, 1:] *= 2

    def roughness(bandwidth: FloatArray, hermite: list[int]) -> FloatArray:
        squares = np.minimum(np.outer(width / bandwidth, np.arange(_N_BINS)) ** 2, 200)
        total = np.vecdot(pairs, np.exp(-squares / 2) * np.polyval(hermite, squares))
        return np.abs(total) / (n * (n - 1) * bandwidth ** (2 * len(hermite) - 1) * np.sqrt(2 * np.pi))

    second, third = [1, -6, 3], [1, -15, 45, -15]
    ratio = roughness(1.24 * spread * n ** (-1 / 7), second) / roughness(1.23 * spread * n ** (-1 / 9), third)
    bandwidth = spread * n**-0.2
    for _ in range(12):
        pilot = 1.357 * ratio ** (1 / 7) * bandwidth ** (5 / 7)
        bandwidth = (2 * np.sqrt(np.pi) * n * roughness(pilot, second)) ** -0.2
    return bandwidth


def _spread(values: FloatArray) -> FloatArray:
    deviation, (lower, upper) = values.std(axis=1, ddof=1), np.quantile(values, [0.25, 0.75], axis=1)
    return np.where(upper > lower, np.minimum(deviation, (upper - lower) / 1.349), deviation)
