"""The quantiles of a normal distribution in the order of a gene's values."""

import numpy as np
from scipy import special

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray, IntArray


def normal_scores(values: FloatArray) -> FloatArray:
    """Of genes x sites, at each rank over one more than the highest."""
    # Rounded, so that equal counts at equal depths stay tied.
    rounded = np.rint(values * (1e12 / np.ptp(values, axis=1, keepdims=True)))
    doubled = _doubled_ranks(rounded, np.argsort(rounded, axis=1))
    highest, untied = doubled.max(axis=1, keepdims=True), 2 * values.shape[1]
    scores = special.ndtri(np.arange(untied + 1) / (untied + 2))[doubled]
    others = highest[:, 0] != untied
    scores[others] = special.ndtri(doubled[others] / (highest[others] + 2))
    return scores


@kernel
def _doubled_ranks(values: FloatArray, order: IntArray) -> IntArray:
    """Twice the ranks along each row, from one; tied values share their mean rank."""
    doubled, n = np.empty_like(order), values.shape[1]
    for row in range(len(values)):
        first = 0
        for end in range(1, n + 1):
            if end == n or values[row, order[row, end]] != values[row, order[row, first]]:
                for place in range(first, end):
                    doubled[row, order[row, place]] = first + end + 1
                first = end
    return doubled
