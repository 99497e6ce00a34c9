"""From the levels' quadratic forms to a gene's p-value, effect and length scale."""

import numpy as np

from svgenes._stats.multiple import cauchy
from svgenes._types import Columns, FloatArray
from svgenes.methods.multiscale._controls import ControlPatterns, log_tail
from svgenes.methods.multiscale._null import ADJACENT_CORRELATION, Statistics

# Both are empirical: a level's far tail is heavier than three moments say, and adjacent levels are correlated.
_SKEWNESS_FACTOR = 1.1
_JOIN_EXPONENT = 1.15

_HALF_CREDIT_Z = 8
_HALF_CREDIT_P = 0.01
_HALF_CREDIT_SPOTS = 20


def summarise(
    statistics: Statistics, powers: FloatArray, lengths: FloatArray, controls: ControlPatterns | None = None
) -> Columns:
    """Join the levels, which lie along the last axis."""
    z = statistics.z
    by_level = log_tail(z, _SKEWNESS_FACTOR * statistics.skewness, statistics.error, controls)
    joined = cauchy(by_level)
    is_tiny = joined < -30
    log_p = np.where(
        is_tiny, joined + np.log(_JOIN_EXPONENT), np.log(-np.expm1(_JOIN_EXPONENT * np.log1p(-np.exp(joined))))
    )

    # A level counts as far as it stands out from the noise, and a gene as far as many spots carry it.
    credibility = z**2 / (z**2 + _HALF_CREDIT_Z**2) / (1 + np.exp(by_level) / _HALF_CREDIT_P)
    n_effective = powers[..., 0] ** 2 / powers[..., 2]
    effect = (
        np.fmax.reduce(z * statistics.share_error * credibility, axis=-1)
        * n_effective
        / (n_effective + _HALF_CREDIT_SPOTS)
    )

    best = np.fmax.reduce(z, axis=-1)[..., None]
    closeness = np.nan_to_num(np.exp(10 * (z - best) / np.maximum(best, 1)))
    length = np.exp(closeness @ np.log(lengths) / closeness.sum(axis=-1))
    return {"score": -log_p / np.log(10), "log_pval": log_p, "effect": effect, "length_scale": length}


def evidence_by_level(z: FloatArray) -> Columns:
    """A column for each level, which lie along the last axis."""
    return {f"z_level{number}": z[..., number] for number in range(z.shape[-1])}


def variance_at_no_distance(statistics: Statistics) -> tuple[FloatArray, FloatArray]:
    """A pattern's variance and its null standard error, from the two finest levels that are kept.

    A level blurs the pattern, at first as the square of its length, so extrapolating removes the spots' spacing.
    """
    genes = np.arange(len(statistics.z))[:, None]
    finest = np.argsort(np.isnan(statistics.z), axis=1, kind="stable")[:, :2]
    z, error = statistics.z[genes, finest], statistics.error[genes, finest]
    lean = np.where(np.isnan(z[:, 1]), 0, 1 / (4.0 ** (finest[:, 1] - finest[:, 0]) - 1))
    fine, coarse = (1 + lean) * error[:, 0], lean * np.nan_to_num(error[:, 1])
    estimate = fine * z[:, 0] - coarse * np.nan_to_num(z[:, 1])
    return estimate, np.sqrt(fine**2 + coarse**2 - 2 * ADJACENT_CORRELATION * fine * coarse)
