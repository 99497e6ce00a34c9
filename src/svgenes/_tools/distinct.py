"""Choosing a few strong genes whose patterns differ."""

import numpy as np

from svgenes._types import FloatArray, IntArray

# Strength counts for little beside novelty: the gene ranked 300th weighs half as much as the first.
_RANK_POWER, _RANK_OFFSET = 0.2, 10
#: How much the variance of a pattern adds to its strength, for maps of counts and for curves.
MAP_POWER, CURVE_POWER = 0.15, 0.5
_NOISE_AFTER_SMOOTHING = 0.25
_STANDARD_ERRORS = 1.5


def curve_variance(curves: FloatArray, errors: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The covariance of smoothed curves (conditions x genes x bins) and its error, in units of their raw noise."""
    variances = np.nan_to_num(errors**2)
    # Bins that are noisy for all genes count for less.
    usual = (variances / np.maximum(variances.sum(axis=(0, 2), keepdims=True), 1e-300)).mean(axis=1, keepdims=True)
    weights = np.where(np.isnan(curves), 0, 1 / np.maximum(usual, 1e-6))
    curves = np.nan_to_num(curves)
    levels = (weights * curves).sum(axis=2, keepdims=True) / np.maximum(weights.sum(axis=2, keepdims=True), 1e-300)
    noise = np.maximum((weights * variances).sum(axis=(0, 2)), 1e-300)
    centred = np.hstack(list((curves - levels) * np.sqrt(weights / noise[:, None])))
    return centred @ centred.T, np.full(len(noise), _NOISE_AFTER_SMOOTHING)


def distinct_first(covariance: FloatArray, error: FloatArray, n_genes: int, variance_power: float) -> IntArray:
    """Of genes in order of rank, take the first, and then each time the strongest that is unlike all those taken."""
    variance = np.maximum(np.maximum(np.diag(covariance), error), np.finfo(float).tiny)
    doubt = np.where(error > 0, _STANDARD_ERRORS * error / variance, 1)
    strength = (np.arange(len(variance)) + _RANK_OFFSET) ** -_RANK_POWER * variance**variance_power
    taken, likeness = [0], np.zeros(len(variance))
    while len(taken) < min(n_genes, len(variance)):
        likeness = np.maximum(likeness, covariance[taken[-1]] / np.sqrt(variance) / np.sqrt(variance[taken[-1]]))
        # A weak gene looks new by its noise alone. Once no gene is surely new, the strong ones come back.
        gain = strength * (np.maximum(1 - likeness - doubt, 0) + 0.1 * np.maximum(1 - likeness, 0.2))
        gain[taken] = -1
        taken.append(int(gain.argmax()))
    return np.array(taken)
