"""Count regressions in which the cell types of a spot add their expression: mean = depth x sum of weight x rate."""

import numpy as np

from svgenes._stats.design import Design, solve
from svgenes._types import FloatArray

#: Each type's rate gets this many counts at the gene's overall rate, which keeps it positive.
_PRIOR_COUNTS = 0.25
_MAX_STEPS = 50


def fit_rates(counts: FloatArray, exposure: Design) -> FloatArray:
    """Genes x types: the Poisson rates that are constant in space. ``exposure`` holds depth x weight."""
    overall = np.maximum(counts.sum(axis=1, keepdims=True), 1e-3) / exposure.matrix.sum()
    totals = exposure.matrix.sum(axis=0) + _PRIOR_COUNTS / overall
    identity = np.eye(totals.shape[1])
    rates = overall * np.ones_like(totals)
    active = np.arange(len(counts))
    for _ in range(_MAX_STEPS):
        current = rates[active]
        inverse = 1 / (current @ exposure.matrix.T)
        ratio = counts * inverse
        gradient = ratio @ exposure.matrix + _PRIOR_COUNTS / current - totals[active]
        # Taking a rate that wants to fall as stiffer keeps its step, and so the others', inside the positive range.
        stiffness = _PRIOR_COUNTS / current**2 + np.maximum(-gradient, 0) / current
        step = solve(exposure.gram(ratio * inverse) + stiffness[:, None] * identity, gradient) / current
        rates[active] = current * np.maximum(1 + step, 0.1)
        moving = np.abs(step).max(axis=1) > 1e-3
        if not moving.all():
            active, counts = active[moving], counts[moving]
        if not len(active):
            break
    return rates


def fit_log_linear_rates(
    counts: FloatArray, exposure: FloatArray, basis: FloatArray, rates: FloatArray, dispersion: FloatArray, ridge: float
) -> tuple[FloatArray, FloatArray]:
    """Genes x types x columns: the negative-binomial fit in which each type's rate is ``rates * exp(basis @ b)``.

    ``ridge`` is the precision of a normal prior on every coefficient. The coefficients come with their standard
    errors, for which each spot's variance is half the model's and half its squared residual.
    """
    (n_spots, n_types), n_columns = exposure.shape, basis.shape[1]
    coefficients, errors = np.zeros((2, len(counts), n_types, n_columns))
    penalty = ridge * np.eye(n_types * n_columns)
    batch = max(2**18 // (n_spots * n_types * n_columns), 1)
    exposure, basis = np.ascontiguousarray(exposure.T), np.ascontiguousarray(basis.T)
    for start in range(0, len(counts), batch):
        active = np.arange(start, min(start + batch, len(counts)))
        for steps_left in reversed(range(_MAX_STEPS)):
            current = coefficients[active]
            parts = np.exp(current @ basis) * exposure * rates[active, :, None]
            mean = parts.sum(axis=1)
            deviation = np.sqrt(mean + dispersion[active, None] * mean**2)
            jacobian = ((parts / deviation[:, None])[:, :, None] * basis).reshape(len(active), -1, n_spots)
            residuals = (counts[active] - mean) / deviation
            gradient = np.vecdot(jacobian, residuals[:, None])
            gradient -= ridge * current.reshape(gradient.shape)
            information = jacobian @ jacobian.mT + penalty
            step = solve(information, gradient).reshape(current.shape)
            largest = np.maximum(np.abs(step).sum(axis=2, keepdims=True), 1e-300)
            coefficients[active] += step * np.log1p(largest) / largest
            moving = (np.vecdot(gradient, step.reshape(gradient.shape)) > 1e-4) & (steps_left > 0)
            done = jacobian[~moving], residuals[~moving], information[~moving]
            errors[active[~moving]] = _standard_errors(*done, penalty).reshape(-1, n_types, n_columns)
            active = active[moving]
            if not len(active):
                break
    return coefficients, errors


def _standard_errors(
    jacobian: FloatArray, residuals: FloatArray, information: FloatArray, penalty: FloatArray
) -> FloatArray:
    squares = residuals**2
    variance = (squares + squares.mean(axis=1, keepdims=True)) / 2
    inverse = np.linalg.inv(information)
    return np.sqrt(np.vecdot(inverse @ ((jacobian * variance[:, None]) @ jacobian.mT + penalty), inverse))
