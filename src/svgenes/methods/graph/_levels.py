"""Splitting one variable into a few levels."""

from typing import NamedTuple

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._stats.vector_math import exp_below_zero
from svgenes._types import FloatArray, IntArray

_MOST_VALUES = 2000
_LEAST_VARIANCE = 1e-6
#: A mixture with a level that holds less than this share of the spots gives way to one of two components.
_LEAST_LEVEL_SHARE = 0.1


class Mixture(NamedTuple):
    """Normal components, in ascending order of their means."""

    weights: FloatArray
    means: FloatArray
    sds: FloatArray


def best_mixture(ordered: FloatArray, sizes: range) -> Mixture:
    """Of the mixtures with these numbers of components, the one with the best BIC, for values in ascending order."""
    return Mixture(*_best_fit(ordered, sizes[0], sizes[-1]))


def mixture_levels(values: FloatArray, counts: IntArray) -> tuple[Mixture, IntArray]:
    """ScGCO's mixture of a gene's ascending distinct values, none of them negative; and each one's component."""
    fit, levels = _mixture_levels(values, counts)
    return Mixture(fit[0], fit[1], fit[2]), levels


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


@kernel
def _mixture_levels(values: FloatArray, counts: IntArray) -> tuple[FloatArray, IntArray]:
    first = int(values[0] == 0)
    # Sparse genes have too few distinct values to fit, and are padded with zeros.
    fitted, n_positive = np.zeros(max(len(values) - first, 3)), 0
    for entry in range(first, len(values)):
        fitted[len(fitted) - len(values) + entry] = values[entry]
        n_positive += counts[entry]
    least = _LEAST_LEVEL_SHARE * (n_positive + first * counts[0])
    most_levels, levels = 2 if n_positive < least else min(4, len(fitted) - 1), np.zeros(len(values), np.intp)
    while True:
        fit, occupancy = _best_fit(fitted, np.intp(2), most_levels), np.zeros(most_levels)
        best = np.full(len(values), -np.inf)
        for k in range(fit.shape[1]):
            height, mean, sd = np.log(fit[0, k] / fit[2, k]), fit[1, k], fit[2, k]
            for entry in range(len(values)):
                density = height - 0.5 * ((max(values[entry], values[first]) - mean) / sd) ** 2
                if density > best[entry]:
                    best[entry], levels[entry] = density, k
        for entry in range(len(values)):
            occupancy[levels[entry]] += counts[entry]
        for held in occupancy:
            if 0 < held < least:
                most_levels = 2
        if fit.shape[1] <= most_levels:
            return fit, levels


@kernel
def _best_fit(ordered: FloatArray, fewest: int, most: int) -> FloatArray:
    """Weights, means and standard deviations x components, in the order of the means."""
    n_values, sample = len(ordered), np.empty(min(len(ordered), _MOST_VALUES))
    for entry in range(len(sample)):
        sample[entry] = ordered[(2 * entry + 1) * n_values // (2 * len(sample))]
    best, lowest = np.ones((3, fewest)), np.inf
    for size in range(fewest, most + 1):
        fit = _k_means(sample, size)
        criterion = (3 * size - 1) * np.log(n_values) - 2 * n_values * _refine(sample, fit)
        if criterion < lowest:
            best = fit
        lowest = min(lowest, criterion)
    for _ in range(best.shape[1]):
        for k in range(1, best.shape[1]):
            if best[1, k] < best[1, k - 1]:
                for row in range(3):
                    best[row, k], best[row, k - 1] = best[row, k - 1], best[row, k]
    return best


@kernel(strict=True)
def _k_means(ordered: FloatArray, size: int) -> FloatArray:
    """From quantiles, with scikit-learn's stopping rule. A cluster is a run of values, so running sums describe it."""
    n_values, middle = len(ordered), ordered[len(ordered) // 2]
    fit, running, last = np.ones((3, size)), np.zeros((n_values + 1, 2)), np.inf
    for entry in range(n_values):
        shifted = ordered[entry] - middle
        running[entry + 1, 0], running[entry + 1, 1] = running[entry, 0] + shifted, running[entry, 1] + shifted**2
    for k in range(size):
        fit[1, k] = ordered[int((k + 0.5) * n_values / size)]
    for _ in range(50):
        inertia, stop = 0.0, 0
        for k in range(size):
            start, stop, beyond = stop, stop if k + 1 < size else n_values, n_values
            while stop < beyond:
                halfway = (stop + beyond) // 2
                is_past = 2 * ordered[halfway] > fit[1, k] + fit[1, k + 1]
                stop, beyond = (stop, halfway) if is_past else (halfway + 1, beyond)
            total, squares = running[stop, 0] - running[start, 0], running[stop, 1] - running[start, 1]
            centre = fit[1, k] - middle
            inertia += squares - 2 * centre * total + (stop - start) * centre**2
            _set_component(fit, k, float(stop - start), total, squares, middle, n_values)
        if last - inertia <= 1e-4 * abs(inertia):
            break
        last = inertia
    return fit


@kernel
def _refine(ordered: FloatArray, fit: FloatArray) -> float:
    """EM, with scikit-learn's stopping rule; return the mean log-likelihood. Vector lanes quintuple its speed."""
    n_values, size, middle = len(ordered), fit.shape[1], ordered[len(ordered) // 2]
    shares, largest, totals = np.empty((size, n_values)), np.empty(n_values), np.empty(n_values)
    last = likelihood = -np.inf
    for _ in range(100):
        for k in range(size):
            height, mean, sd, share = np.log(fit[0, k] / fit[2, k]), fit[1, k], fit[2, k], shares[k]
            for entry in range(n_values):
                share[entry] = height - 0.5 * ((ordered[entry] - mean) / sd) ** 2
                largest[entry] = max(largest[entry], share[entry]) if k else share[entry]
        for k in range(size):
            share = shares[k]
            for entry in range(n_values):
                share[entry] = exp_below_zero(share[entry] - largest[entry])
                totals[entry] = share[entry] + (totals[entry] if k else 0.0)
        likelihood = 0.0
        for start in range(0, n_values, 256):
            product, height = 1.0, 0.0
            for entry in range(np.uint64(start), np.uint64(min(start + 256, n_values))):
                product, height = product * totals[entry], height + largest[entry]
            likelihood += (height + np.log(product)) / n_values
        for k in range(size):
            weight, total, squares, share = 0.0, 0.0, 0.0, shares[k]
            for entry in range(n_values):
                part, shifted = share[entry] / totals[entry], ordered[entry] - middle
                weight, total, squares = weight + part, total + part * shifted, squares + part * shifted * shifted
            _set_component(fit, k, weight, total, squares, middle, n_values)
        if abs(likelihood - last) < 1e-3:
            break
        last = likelihood
    return likelihood


@kernel(strict=True)
def _set_component(fit: FloatArray, k: int, weight: float, total: float, squares: float, middle: float, n: int) -> None:
    weight += 1e-15
    mean = total / weight
    fit[0, k], fit[2, k] = weight / n, np.sqrt(max(squares / weight - mean**2, 0.0) + _LEAST_VARIANCE)
    if weight > 1e-9:
        fit[1, k] = middle + mean
