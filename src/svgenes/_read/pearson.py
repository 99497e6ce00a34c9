"""Getting counts back from analytic Pearson residuals.

A residual is r = (y - m) / sqrt(m + m**2 / theta), where m is a spot's factor times a gene's. Two spots' factors can be
read off genes that are zero in both. Every other factor is then the one that makes its counts whole numbers.
"""

from functools import partial

import numpy as np
from anndata import AnnData

from svgenes._matrix.matrix import Matrix, read_gene_columns
from svgenes._matrix.stripe import Stripe, dense_stripe
from svgenes._space.representatives import thinned
from svgenes._types import FloatArray

_SAMPLED_SPOTS = 400
#: The number of spots, or genes, on which a factor is tried.
_WITNESSES = 24
_LARGEST_LEAST_COUNT = 2000
_TOLERANCE = 0.005
_AGREEING_SHARE = 0.95


def counts_from_residuals(table: AnnData, layer: str | None, matrix: Matrix) -> Matrix | None:
    """The matrix as counts, or None unless nearly every spot and gene proves to have had whole numbers."""
    genes = np.flatnonzero(matrix.summary.finite_genes)
    with matrix.genes(thinned(np.flatnonzero(matrix.used), _SAMPLED_SPOTS)) as source:
        sample = source.read(genes).toarray()
    stated = table.uns.get("pearson_residuals_normalization", {}).get("theta", 100)
    # A zero has the residual -sqrt(m), so the rarest genes have the mildest negative ones.
    sparsest = np.argsort((np.minimum(sample, 0) ** 4).mean(axis=0), kind="stable")[:_WITNESSES]
    with np.errstate(all="ignore"):
        for theta in dict.fromkeys([stated, np.inf, 10]):
            if (known := _first_spots(sample[:, sparsest[:2]], theta)) is None:
                continue
            of_genes = _factors(sample[known[0]], known[1], theta)
            if np.isnan(of_genes).mean() > 1 - _AGREEING_SHARE:
                continue
            columns = read_gene_columns(table, layer, genes[sparsest])[matrix.used]
            of_spots, all_genes = np.ones(table.n_obs), np.full(table.n_vars, np.nan)
            of_spots[matrix.used], all_genes[genes] = _factors(columns.T, of_genes[sparsest], theta), of_genes
            if np.isnan(of_spots).mean() <= 1 - _AGREEING_SHARE:
                of_spots[np.isnan(of_spots)] = np.nanmedian(of_spots[matrix.used])
                return matrix.mapped(partial(_as_counts, of_spots, all_genes, theta))
    return None


def _mean_given(count: float, residuals: FloatArray, theta: float) -> FloatArray:
    """The m at which this count gives each residual."""
    squares = residuals * residuals
    a, b = 1 - squares / theta, 2 * count + squares
    return (b - np.sign(residuals) * np.sqrt(b * b - 4 * a * count**2)) / (2 * a)


def _counts(residuals: FloatArray, mean: FloatArray, theta: float) -> FloatArray:
    return mean + residuals * np.sqrt(mean + mean * mean / theta)


def _first_spots(pair: FloatArray, theta: float) -> tuple[FloatArray, FloatArray] | None:
    """Some spots in which two genes are zero, as the ratio of their means is the same in all; and their factors."""
    means = _mean_given(0, pair, theta)
    ratios = np.log(means[:, 0] / means[:, 1])
    alike = np.abs(ratios[:, None] - ratios) < 1e-5
    spots = np.flatnonzero(alike[alike.sum(axis=1).argmax()])[:_WITNESSES]
    return (spots, means[spots, 0]) if len(spots) >= _WITNESSES // 3 else None


def _factors(residuals: FloatArray, known: FloatArray, theta: float) -> FloatArray:
    """The factor of each column, given those of the rows: the least count is tried as 0, 1, 2, ... NaN if none fits."""
    factors, waiting = np.full(residuals.shape[1], np.nan), np.arange(residuals.shape[1])
    pivots = (residuals / np.sqrt(known)[:, None]).argmin(axis=0)
    for count in range(_LARGEST_LEAST_COUNT):
        tried = _mean_given(count, residuals[pivots[waiting], waiting], theta) / known[pivots[waiting]]
        counts = _counts(residuals[:, waiting], np.outer(known, tried), theta)
        # A few residuals may have been clipped.
        fits = (tried > 1e-12) & ((np.abs(counts - counts.round()) < _TOLERANCE).mean(axis=0) > 0.85)
        factors[waiting[fits]], waiting = tried[fits], waiting[~fits]
        if not len(waiting) or (count == 20 and len(waiting) > 0.8 * len(factors)):
            break
    return factors


def _as_counts(of_spots: FloatArray, of_genes: FloatArray, theta: float, stripe: Stripe) -> Stripe:
    lines, others = (of_genes, of_spots) if stripe.by_gene else (of_spots, of_genes)
    counts = _counts(stripe.to_scipy().toarray(), np.outer(lines[stripe.lines], others), theta)
    return dense_stripe(stripe.by_gene, stripe.first, np.maximum(counts.round(), 0)).with_dtype(stripe.data.dtype)
