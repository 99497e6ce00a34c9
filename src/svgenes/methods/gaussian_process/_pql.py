"""Poisson regression with an independent normal effect in each spot, by penalised quasi-likelihood."""

from typing import NamedTuple

import numpy as np

from svgenes._stats.design import Design, solve
from svgenes._stats.glm import DISPERSION_BOUNDS, fit_glm
from svgenes._stats.kinds import Kinds
from svgenes._types import FloatArray

_MAX_STEPS = 100
_TOLERANCE = 1e-4


class MixedFit(NamedTuple):
    """The working linear model at convergence, by kind of site."""

    #: The inverse variance of each working value.
    weights: FloatArray
    #: The working residuals times their weights; they are orthogonal to the design.
    residuals: FloatArray
    #: Per gene, the variance of the spots' own effects.
    variance: FloatArray


class Regression(NamedTuple):
    """Regression on the constant alone or, where every site is a kind of its own, on a design."""

    kinds: Kinds
    design: Design | None

    def gram(self, weights: FloatArray) -> FloatArray:
        """Genes x columns x columns."""
        return (
            self.kinds.total(weights)[:, None, None] if self.design is None else self.design.gram(self._rows(weights))
        )

    def products(self, values: FloatArray) -> FloatArray:
        """Genes x columns."""
        return self.kinds.total(values)[:, None] if self.design is None else self._rows(values) @ self.design.matrix

    def fitted(self, coefficients: FloatArray) -> FloatArray:
        """By kind."""
        if self.design is None:
            return self.kinds.each(coefficients[:, 0])
        return (coefficients @ self.design.matrix.T).ravel()

    def poisson_means(self) -> FloatArray:
        """Roughly, by kind."""
        if self.design is None:
            return self.kinds.even_means
        counts, depth = self._rows(self.kinds.counts), self._rows(self.kinds.depth)
        return fit_glm(counts, self.design, depth, tolerance=0.03).mean.ravel()

    def _rows(self, values: FloatArray) -> FloatArray:
        return values.reshape(len(self.kinds), -1)


def fit_poisson_mixed(model: Regression) -> MixedFit:
    """Fit ``log(mean / depth) = design @ b + e``, with average-information steps on the variance of e."""
    kinds, mean = model.kinds, model.poisson_means()
    variance = np.minimum(np.log1p(kinds.moment_dispersion(mean) - DISPERSION_BOUNDS[0]), 0.9)
    fit = MixedFit(np.empty_like(mean), np.empty_like(mean), np.empty_like(variance))
    log_rate, rows = np.log(mean / kinds.depth), np.arange(len(mean))
    active, pace, previous = np.arange(len(kinds)), np.ones(len(kinds)), np.zeros(len(kinds))
    for remaining in range(_MAX_STEPS, 0, -1):
        inverse = 1 / mean
        working = log_rate + kinds.counts * inverse - 1
        weights = 1 / (inverse + kinds.each(variance))
        gram = model.gram(weights)
        # The ridge keeps the fit finite where a gene is absent from part of the design.
        gram += 1e-9 * np.trace(gram, axis1=1, axis2=2)[:, None, None] * np.eye(gram.shape[1])
        residuals = weights * (working - model.fitted(solve(gram, model.products(weights * working))))
        change = working - residuals * inverse - log_rate
        largest = kinds.largest(np.abs(change))

        trace = kinds.total(weights) - np.trace(np.linalg.solve(gram, model.gram(weights**2)), axis1=1, axis2=2)
        weighted = weights * residuals
        leak = model.products(weighted)
        step = kinds.total(residuals**2) - trace
        step /= kinds.total(weighted * residuals) - np.vecdot(leak, solve(gram, leak))
        # The step means little until the rates have caught up with the last one.
        step = np.clip(step, -variance, 1) / (1 + 4 * largest**2)

        done = ((largest < _TOLERANCE) & (np.abs(step) < _TOLERANCE * (0.01 + variance))) | (remaining == 1)
        fit.variance[active] = variance
        pace = np.where(step * previous < 0, 0.7 * pace, np.minimum(1.2 * pace, 1))
        variance, previous = variance + pace * step, step
        # Newton's step on a logarithm overshoots upwards; this one is exact for a lone count.
        log_rate += np.maximum(np.minimum(change, np.log1p(np.abs(change))), -1)
        if done.any():
            ended = kinds.each(done)
            fit.weights[rows[ended]], fit.residuals[rows[ended]] = weights[ended], residuals[ended]
            if done.all():
                break
            kinds, rows, log_rate = kinds.of_genes(~done), rows[~ended], log_rate[~ended]
            active, variance, pace, previous = (array[~done] for array in (active, variance, pace, previous))
            model = Regression(kinds, model.design)
        mean = kinds.depth * np.exp(np.maximum(log_rate, -60, out=log_rate))
    return fit
