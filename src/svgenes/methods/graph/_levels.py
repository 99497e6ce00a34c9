"""Splitting one variable into a few levels."""

from typing import NamedTuple

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray, IntArray

_MOST_VALUES = 2000
_LEAST_VARIANCE = 1e-6


class Mixture(NamedTuple):
    """Normal components, in ascending order of their means."""

    weights: FloatArray
    means: FloatArray
    sds: FloatArray

    def classify(self, values: FloatArray) -> IntArray:
        """Each value's most probable component."""
        z = (values - self.means[:, None]) / self.sds[:, None]
        return (np.log(self.weights / self.sds)[:, None] - z**2 / 2).argmax(axis=0)


def best_mixture(ordered: FloatArray, sizes: range) -> Mixture:
    """Of the mixtures with these numbers of components, the one with the best BIC, for values in ascending order."""
    n_values = len(ordered)
    if n_values > _MOST_VALUES:
        ordered = ordered[((np.arange(_MOST_VALUES) + 0.5) * n_values / _MOST_VALUES).astype(int)]
    fits = [_fit_mixture(ordered, size) for size in sizes]
    criteria = [(3 * size - 1) * np.log(n_values) - 2 * n_values * fit[1] for size, fit in zip(sizes, fits)]
    best = fits[criteria.index(min(criteria))][0]
    return Mixture(*best[:, best[1].argsort()])


def best_split(values: FloatArray, counts: IntArray) -> int:
    """Of ascending values with their counts, the last below the split that leaves most variance between the sides."""
    below = counts.cumsum()
    excess = (counts * (values - counts @ values / below[-1])).cumsum()[:-1]
    return int(np.argmax(excess**2 / (below[:-1] * (below[-1] - below[:-1]))))


def otsu(values: FloatArray, counts: IntArray) -> tuple[Mixture, IntArray]:
    """The two sides of the threshold, among 256, that leaves most variance between them; and each value's side."""
    binned, edges = np.histogram(values, 256, weights=counts)
    centres = (edges[1:] + edges[:-1]) / 2
    side = (values > centres[best_split(centres, binned)]).astype(np.intp)
    sizes = np.bincount(side, counts)
    means = np.bincount(side, counts * values) / sizes
    variances = np.bincount(side, counts * (values - means[side]) ** 2) / sizes
    return Mixture(sizes / sizes.sum(), means, np.sqrt(variances)), side


@kernel(strict=True)
def _fit_mixture(ordered: FloatArray, size: int) -> tuple[FloatArray, float]:
    """EM from k-means, with scikit-learn's stopping rule but no random start. Also the mean log-likelihood."""
    n_values = len(ordered)
    fit, sums, share = np.ones((3, size)), np.zeros((3, size)), np.empty(size)
    weights, means, sds = fit[0], fit[1], fit[2]
    middle = ordered[n_values // 2]
    for k in range(size):
        means[k] = ordered[int((k + 0.5) * n_values / size)]
    is_hard, last, likelihood = True, -np.inf, 0.0
    for step in range(150):
        likelihood = 0.0
        for k in range(size):
            sums[0, k], sums[1, k], sums[2, k] = 1e-15, 0.0, 0.0
            weights[k] = np.log(weights[k] / sds[k])
        nearest = 0
        for value in ordered:
            shifted = value - middle
            if is_hard:
                while nearest + 1 < size and 2 * value > means[nearest] + means[nearest + 1]:
                    nearest += 1
                sums[0, nearest] += 1
                sums[1, nearest] += shifted
                sums[2, nearest] += shifted * shifted
                likelihood -= (value - means[nearest]) ** 2
                continue
            largest, total = -np.inf, 0.0
            for k in range(size):
                share[k] = weights[k] - 0.5 * ((value - means[k]) / sds[k]) ** 2
                largest = max(largest, share[k])
            for k in range(size):
                share[k] = np.exp(max(share[k] - largest, -100.0))
                total += share[k]
            likelihood += (largest + np.log(total)) / n_values
            for k in range(size):
                part = share[k] / total
                sums[0, k] += part
                sums[1, k] += part * shifted
                sums[2, k] += part * shifted * shifted
        for k in range(size):
            mean = sums[1, k] / sums[0, k]
            weights[k], sds[k] = (
                sums[0, k] / n_values,
                np.sqrt(max(sums[2, k] / sums[0, k] - mean**2, 0.0) + _LEAST_VARIANCE),
            )
            if sums[0, k] > 1e-9:
                means[k] = middle + mean
        if is_hard and (likelihood - last <= -1e-4 * likelihood or step == 49):
            is_hard, likelihood = False, -np.inf
        elif not is_hard and abs(likelihood - last) < 1e-3:
            break
        last = likelihood
    return fit, likelihood
