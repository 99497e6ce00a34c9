"""Whether a gene's profile along an axis differs between conditions."""

from collections.abc import Sequence

import numpy as np

from svgenes._stats.moderation import moderate_variances
from svgenes._stats.multiple import cauchy
from svgenes._stats.tails import log_f_tail
from svgenes._tools.axis import CURVES_BY_BIN
from svgenes._tools.profiles import Measured, Profiles, ratio
from svgenes._types import BoolArray, FloatArray, IntArray

# Some genes vary far more between replicates than a fitted prior allows.
_LARGEST_PRIOR_DF = 10.0


def compare_profiles(
    replicates: Sequence[Sequence[Measured]], condition: IntArray, pairing: IntArray | None
) -> FloatArray:
    """The log p-value that a gene's profile, relative to its level, is the same in all conditions; NaN if untestable.

    For each trial curve this is a moderated F test on the replicates, each of which is some sections.
    """
    estimates, noise, present = _contrasts([Profiles.of(sections) for sections in replicates])
    noise = np.maximum(noise, np.stack([_by_chance(sections) for sections in replicates], axis=1))
    shared = np.ones((len(condition), 1)) if pairing is None else np.eye(pairing.max() + 1)[pairing]
    full = np.c_[np.eye(condition.max() + 1)[condition], shared]
    n_genes, _, n_curves = estimates.shape
    squares, df, floor = np.zeros((2, n_genes, n_curves)), np.zeros((2, n_genes)), np.zeros((n_genes, n_curves))
    layouts, layout_of = np.unique(present, axis=0, return_inverse=True)
    for number, used in enumerate(layouts):
        genes, sizes = layout_of.ravel() == number, np.bincount(condition[used])[condition[used]]
        if used.any():
            for model, design in enumerate((shared[used], full[used])):
                to_residuals = np.eye(len(design)) - design @ np.linalg.pinv(design)
                squares[model, genes] = ((to_residuals @ estimates[genes][:, used]) ** 2).sum(axis=1)
                df[model, genes] = np.round(np.trace(to_residuals))
            # The replicates of a small condition carry most of the error of a difference.
            floor[genes] = np.average(noise[genes][:, used], axis=1, weights=sizes**-2.0)

    log_p = np.full((n_genes, n_curves), np.nan)
    for curve in range(n_curves):
        genes = np.flatnonzero((df[0] > df[1]) & (df[1] > 0) & (floor[:, curve] > 1e-20))
        if len(genes):
            own_df, n_contrasts, least = df[1, genes], (df[0] - df[1])[genes], floor[genes, curve]
            scatter = squares[1, genes, curve] / own_df / least
            prior = moderate_variances(scatter, own_df)
            prior_df = min(prior.prior_df, _LARGEST_PRIOR_DF)
            # However well the replicates happen to agree, none is more exact than its own error.
            scale = np.maximum((prior_df * prior.prior_variance + own_df * scatter) / (prior_df + own_df), 1)
            f = np.maximum(squares[0] - squares[1], 0)[genes, curve] / n_contrasts / (scale * least)
            log_p[genes, curve] = log_f_tail(f, n_contrasts, own_df + prior_df)
    return cauchy(log_p)


def _by_chance(sections: Sequence[Measured]) -> FloatArray:
    """Genes x curves: the variance that a replicate's contrasts get from patterns that are unrelated to the axis."""
    chance = np.sum([section.chance[:, : CURVES_BY_BIN.shape[1]] for section in sections], axis=0)
    totals = np.sum([section.sums if section.are_counts else section.depth for section in sections], axis=(0, 2))
    return ratio(chance, totals[:, None] ** 2, 0)


def _contrasts(replicates: Sequence[Profiles]) -> tuple[FloatArray, FloatArray, BoolArray]:
    """Genes x replicates x curves: how far a profile follows each curve, and the variance of that; and which exist.

    A bin has the same weight in all replicates, and none if one lacks it, so they may cover the axis differently.
    """
    means, errors, depth = (
        np.nan_to_num(np.stack([getattr(each, name) for each in replicates], axis=1))
        for name in ("means", "errors", "depth")
    )
    present = depth.any(axis=2)
    weights = ratio(np.ones(1), np.where(present[:, :, None], ratio(np.ones(1), depth, np.inf), 0).sum(axis=1), 0)
    weights = ratio(weights, weights.sum(axis=1, keepdims=True), 0)
    level = means @ weights[:, :, None] if replicates[0].are_counts else np.ones((*present.shape, 1))
    contrasts = weights[:, :, None] * (CURVES_BY_BIN - (weights @ CURVES_BY_BIN)[:, None])
    noise = ratio(errors**2 @ contrasts**2, level**2, 0)
    return ratio(means @ contrasts, level, 0), noise, present & (level[:, :, 0] > 0)


def largest_difference(conditions: Sequence[Profiles]) -> FloatArray:
    """The most that the gap between two conditions' smoothed curves changes along the axis; in log2 for counts."""
    curves = np.stack([each.log2_scale(each.smoothed[0]) for each in conditions])
    gaps = curves[:, None] - curves
    return np.fmax.reduce(np.fmax.reduce(gaps, axis=3) - np.fmin.reduce(gaps, axis=3), axis=(0, 1))
