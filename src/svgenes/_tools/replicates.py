"""Testing whether an estimated variance differs between groups of replicates.

An estimate errs by its known sampling error, and by variation between replicates that grows with the variance itself.
The inverse hyperbolic sine evens the two out: it is linear where a gene is lost in noise, and logarithmic above.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from svgenes._stats.moderation import moderate_variances
from svgenes._stats.tails import log_f_tail
from svgenes._types import BoolArray, FloatArray, IntArray

# Where the scale turns logarithmic, in sampling errors. Lower, and its curvature would set a noisy group apart.
_BEND = 3.0
# Genes are moderated among those with a like ratio of signal to noise: flat genes say nothing of how patterns vary.
_STRATA = (1.0, 3.0, 10.0)
_LEAST_STRATUM = 20
# Some genes vary far more than a fitted prior allows.
_LARGEST_PRIOR_DF = 20.0
_GENES_AT_ONCE = 2000


@dataclass(frozen=True, eq=False)
class GroupTest:
    """Per gene; NaN where fewer than two groups have two replicates."""

    log_p: FloatArray
    f: FloatArray
    df: FloatArray
    #: Genes x groups: the fitted levels, whose differences are about natural-log ratios for strong patterns.
    levels: FloatArray


@dataclass(frozen=True, eq=False)
class Scaled:
    """Genes x replicates, on a scale on which a replicate's variance is ``noise`` plus a multiple of ``signal``."""

    values: FloatArray
    noise: FloatArray
    signal: FloatArray
    #: Per gene, the ratio of signal to noise.
    strength: FloatArray


def compare_groups(estimates: FloatArray, errors: FloatArray, groups: IntArray, blocks: IntArray | None) -> GroupTest:
    """A moderated F test on genes x replicates, NaN where missing. Replicates in one of the ``blocks`` are paired."""
    return compare_on_scale(_as_logarithms, estimates, errors, groups, blocks)


def compare_on_scale(
    scale: Callable[[FloatArray, FloatArray], Scaled],
    estimates: FloatArray,
    errors: FloatArray,
    groups: IntArray,
    blocks: IntArray | None,
) -> GroupTest:
    """The same test, on what ``scale`` makes of the estimates and their sampling variances, both NaN where missing."""
    members = np.eye(groups.max() + 1)[groups]
    present = np.isfinite(estimates) & (errors > 0)
    present &= (present @ members >= 2)[:, groups]
    tested = (present @ members > 0).sum(axis=1) >= 2
    log_p, f, df = np.full((3, len(estimates)), np.nan)
    levels = np.full((len(estimates), members.shape[1]), np.nan)
    if tested.any():
        shared = np.ones((len(groups), 1)) if blocks is None else np.eye(blocks.max() + 1)[blocks]
        estimates, noise = (np.where(present, each, np.nan)[tested] for each in (estimates, errors**2))
        result = _test(scale(estimates, _smoothed(noise, members)), present[tested], members, shared)
        log_p[tested], f[tested], df[tested], levels[tested] = result
    return GroupTest(log_p, f, df, levels)


def averaged(values: FloatArray, errors: FloatArray, labels: IntArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Per gene and label: the mean of the columns that have a value, its standard error, and their number."""
    members, present = np.eye(labels.max() + 1)[labels], np.isfinite(values) & np.isfinite(errors)
    counts = present @ members
    divisor = np.where(counts > 0, counts, np.nan)
    means = np.where(present, values, 0) @ members / divisor
    return means, np.sqrt(np.where(present, errors**2, 0) @ members) / divisor, counts.astype(int)


def _as_logarithms(estimates: FloatArray, noise: FloatArray) -> Scaled:
    noisiest = np.sqrt(np.nanmax(noise, axis=1, keepdims=True))
    mean = np.maximum(np.nanmean(estimates, axis=1, keepdims=True), 0)
    bend = _BEND * noisiest
    slope = 1 / np.hypot(mean, bend)
    # The second term offsets the curvature, which lowers the mean of a noisier replicate.
    values = np.arcsinh(estimates / bend) + 0.5 * mean * slope**3 * noise
    return Scaled(values, noise * slope**2, (mean * slope) ** 2, (mean / noisiest)[:, 0])


def _test(
    scaled: Scaled, present: BoolArray, members: FloatArray, shared: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    values, noise, signal = np.where(present, scaled.values, 0), np.where(present, scaled.noise, np.inf), scaled.signal
    design = np.c_[members, shared]
    expected = noise + _squared_variation(values, noise, signal, design) * signal
    fit = _Fit.of(values, 1 / expected, design)
    scale, df = _moderated(fit, scaled.strength)

    # However well the replicates happen to agree, none is more exact than its own sampling error.
    weights = 1 / np.maximum(np.nan_to_num(scale, nan=1)[:, None] * expected, noise)
    full, null = _Fit.of(values, weights, design), _Fit.of(values, weights, shared)
    n_contrasts = null.df - full.df
    valid = (n_contrasts > 0) & (fit.df > 0)
    f, log_p = np.full((2, len(values)), np.nan)
    f[valid] = np.maximum(null.squares - full.squares, 0)[valid] / n_contrasts[valid]
    log_p[valid] = log_f_tail(f[valid], n_contrasts[valid], df[valid])
    has_level = valid[:, None] & (present @ members > 0)
    return log_p, f, np.where(valid, df, np.nan), np.where(has_level, full.coefficients[:, : members.shape[1]], np.nan)


def _smoothed(noise: FloatArray, members: FloatArray) -> FloatArray:
    """A factor for the replicate times one for the gene in the group.

    An estimate and its own error move together, so weighting by the error would bias the mean.
    """
    present = ~np.isnan(noise)
    logs = np.log(noise)
    deviations = np.nan_to_num(logs - np.nanmean(logs, axis=1, keepdims=True))
    factors = np.exp(deviations.sum(axis=0) / np.maximum(present.sum(axis=0), 1))
    by_group = np.nan_to_num(noise / factors) @ members / np.maximum(present @ members, 1)
    return np.where(present, by_group @ members.T * factors, np.nan)


@dataclass(frozen=True, eq=False)
class _Fit:
    """Weighted least squares for each gene. A missing replicate has no weight, and the design may lack full rank."""

    coefficients: FloatArray
    #: Times the weights' roots.
    residuals: FloatArray
    df: IntArray

    @property
    def squares(self) -> FloatArray:
        return (self.residuals**2).sum(axis=1)

    @classmethod
    def of(cls, values: FloatArray, weights: FloatArray, design: FloatArray) -> "_Fit":
        coefficients, rank = np.empty((len(values), design.shape[1])), np.empty(len(values), int)
        for start in range(0, len(values), _GENES_AT_ONCE):
            genes = slice(start, start + _GENES_AT_ONCE)
            sizes, axes = np.linalg.eigh((design.T * weights[genes, None]) @ design)
            kept = sizes > 1e-12 * sizes[:, -1:]
            along = np.einsum("gc,gca->ga", (weights[genes] * values[genes]) @ design, axes)
            coefficients[genes] = np.einsum("gca,ga->gc", axes, along / np.where(kept, sizes, np.inf))
            rank[genes] = kept.sum(axis=1)
        return cls(
            coefficients, (values - coefficients @ design.T) * np.sqrt(weights), (weights > 0).sum(axis=1) - rank
        )


def _squared_variation(values: FloatArray, noise: FloatArray, signal: FloatArray, design: FloatArray) -> float:
    """The squared coefficient of variation between replicates, typical of the genes that have a pattern."""
    variation, strong = 0.1, np.argsort(-signal[:, 0], kind="stable")[: max((signal > 0.5).sum(), _LEAST_STRATUM)]
    values, noise, signal = values[strong], noise[strong], signal[strong]
    for _ in range(4):
        fit = _Fit.of(values, 1 / (noise + variation * signal), design)
        variation = float(np.clip(variation * fit.squares.sum() / max(fit.df.sum(), 1), 1e-3, 10))
    return variation


def _moderated(fit: _Fit, strength: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Each gene's residual variance, shrunk towards that of genes of like ``strength``, and its degrees of freedom."""
    scale, df = np.full((2, len(strength)), np.nan)
    genes = np.flatnonzero(fit.df > 0)
    genes = genes[np.argsort(-strength[genes], kind="stable")]
    ends = [0]
    for least in _STRATA[::-1]:
        end = int((strength[genes] >= least).sum())
        if min(end - ends[-1], len(genes) - end) >= _LEAST_STRATUM:
            ends.append(end)
    for stratum in filter(len, np.split(genes, ends[1:])):
        own_df = fit.df[stratum]
        variances = fit.squares[stratum] / own_df
        prior = moderate_variances(variances, own_df)
        prior_df = min(prior.prior_df, _LARGEST_PRIOR_DF, own_df.sum() - own_df.max())
        scale[stratum] = (prior_df * prior.prior_variance + own_df * variances) / (prior_df + own_df)
        # Genes that rise and fall together from one replicate to the next cannot vouch for each other.
        overlap = _overlap(fit.residuals[stratum], own_df.max())
        df[stratum] = 1 / (overlap / own_df + (1 - overlap) / (own_df + prior_df))
    return scale, df


def _overlap(residuals: FloatArray, df: int) -> float:
    """The mean squared correlation between two genes' residuals, beyond what chance gives."""
    n_genes = len(residuals)
    if n_genes < 2 or df < 2:
        return 1.0
    directions = residuals / np.maximum(np.linalg.norm(residuals, axis=1, keepdims=True), 1e-300)
    mean_square = (((directions.T @ directions) ** 2).sum() - n_genes) / (n_genes * (n_genes - 1))
    return float(np.clip((mean_square - 1 / df) / (1 - 1 / df), 0, 1))
