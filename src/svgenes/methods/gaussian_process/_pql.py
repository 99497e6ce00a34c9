"""Poisson regression with an independent normal effect in each spot, by penalised quasi-likelihood."""

from typing import NamedTuple

import numpy as np

from svgenes._stats.design import Design, solve
from svgenes._stats.glm import DISPERSION_BOUNDS, fit_glm, moment_dispersion
from svgenes._types import FloatArray

_MAX_STEPS = 100
_TOLERANCE = 1e-4


class MixedFit(NamedTuple):
    """The working linear model at convergence, as genes x spots."""

    #: The inverse variance of each working value.
    weights: FloatArray
    #: The working residuals times their weights; they are orthogonal to the design.
    residuals: FloatArray
    #: Per gene, the variance of the spots' own effects.
    variance: FloatArray


def fit_poisson_mixed(counts: FloatArray, design: Design, exposure: FloatArray) -> MixedFit:
    """Fit ``log(mean / exposure) = design @ b + e``, with average-information steps on the variance of e."""
    mean = fit_glm(counts, design, exposure, tolerance=0.03).mean
    variance = np.minimum(np.log1p(moment_dispersion(counts, mean) - DISPERSION_BOUNDS[0]), 0.9)
    fit = MixedFit(np.empty_like(mean), np.empty_like(mean), np.empty_like(variance))
    log_rate = np.log(mean / exposure)
    active, pace, previous = np.arange(len(counts)), np.ones(len(counts)), np.zeros(len(counts))
    for remaining in range(_MAX_STEPS, 0, -1):
        inverse = 1 / mean
        working = log_rate + counts * inverse - 1
        weights = 1 / (inverse + variance[:, None])
        gram = design.gram(weights)
        # The ridge keeps the fit finite where a gene is absent from part of the design.
        gram += 1e-9 * np.trace(gram, axis1=1, axis2=2)[:, None, None] * np.eye(gram.shape[1])
        residuals = weights * (working - solve(gram, (weights * working) @ design.matrix) @ design.matrix.T)
        change = working - residuals * inverse - log_rate
        largest = np.abs(change).max(axis=1)

        trace = weights.sum(axis=1) - np.trace(np.linalg.solve(gram, design.gram(weights**2)), axis1=1, axis2=2)
        weighted = weights * residuals
        leak = weighted @ design.matrix
        step = np.vecdot(residuals, residuals) - trace
        step /= np.vecdot(weighted, residuals) - np.vecdot(leak, solve(gram, leak))
        # The step means little until the rates have caught up with the last one.
        step = np.clip(step, -variance, 1) / (1 + 4 * largest**2)

        done = ((largest < _TOLERANCE) & (np.abs(step) < _TOLERANCE * (0.01 + variance))) | (remaining == 1)
        for whole, part in zip(fit, (weights, residuals, variance)):
            whole[active[done]] = part[done]
        pace = np.where(step * previous < 0, 0.7 * pace, np.minimum(1.2 * pace, 1))
        variance, previous = variance + pace * step, step
        # Newton's step on a logarithm overshoots upwards; this one is exact for a lone count.
        log_rate += np.maximum(np.minimum(change, np.log1p(np.abs(change))), -1)
        if done.all():
            break
        if done.any():
            active, counts, log_rate, variance, pace, previous = (
                array[~done] for array in (active, counts, log_rate, variance, pace, previous)
            )
        mean = exposure * np.exp(np.maximum(log_rate, -60, out=log_rate))
    return fit
