"""Size factors that spatial genes cannot distort, and their stand-in for values that are not counts.

Strong spatial genes shift the spots' totals, against which every flat gene looks like their mirror image. The size
factors are therefore totals over the genes whose share of the counts is steadiest across the tissue.
"""

from functools import partial

import numpy as np
from scipy import sparse

from svgenes._model.section import LEAST_GENES_FOR_DEPTH
from svgenes._types import Block, BoolArray, FloatArray, IntArray
from svgenes.methods import Genes, Section
from svgenes.methods.multiscale._noise import Depth

_MAX_CANDIDATES = 2000
_STEADY_SHARE = 0.5
_COUNTS_PER_SPOT = 20
# Keeps a spot in which no reference gene was seen.
_SHARE_OF_TOTALS = 0.01
_SPLINE_COLUMNS = 4


def estimate_depth(section: Section, genes: Genes, order: IntArray) -> Depth:
    """Decide what to expect of each spot. ``order`` lists the spots so that every run of them is compact."""
    even = np.ones(section.n_spots)
    is_own_choice = section.depth_source == "auto"
    if section.depth_source == "none" or (is_own_choice and len(genes.n_nonzero) < LEAST_GENES_FOR_DEPTH):
        return Depth(even, even, section.covariates)
    if not section.is_counts:
        own = [] if section.covariates is None else [section.covariates]
        covariates = np.hstack([*own, *_traces_of_depth(section, genes)])
        return Depth(even, even, covariates if covariates.size else None)
    totals = section.depth / section.depth.mean()
    if not is_own_choice:
        return Depth(totals, totals, section.covariates)
    reference = _reference_genes(genes, order)
    sums = genes.totals(reference)
    size = (1 - _SHARE_OF_TOTALS) * sums / sums.mean() + _SHARE_OF_TOTALS * totals
    return Depth(size, totals, section.covariates, int(reference.sum()))


def _reference_genes(genes: Genes, order: IntArray) -> BoolArray:
    n_spots, n_nonzero = len(order), genes.n_nonzero
    candidates = n_nonzero >= np.sort(n_nonzero)[-_MAX_CANDIDATES:][0]
    n_patches = int(np.clip(min(n_spots / 6, max(np.median(n_nonzero[candidates]) / 4, 32)), 2, 1024))
    patch = np.empty(n_spots, np.int32)
    patch[order] = np.arange(n_spots) * n_patches // n_spots
    counts = np.vstack(list(genes.map(partial(label_sums, patch, n_patches), candidates)))
    reference = np.zeros(len(n_nonzero), bool)
    reference[candidates] = _steadiest(counts, n_spots)
    return reference


def _steadiest(counts: FloatArray, n_spots: int) -> BoolArray:
    """Choose among genes x patches of counts, by each gene's relative variance beyond counting noise."""
    totals, n_patches = counts.sum(axis=1), counts.shape[1]
    # The genes vote alike on each patch's depth, so that a few abundant ones cannot pass their pattern off as depth.
    share = np.minimum(np.median(totals) / totals, 1) @ counts + 0.5
    share /= share.sum()
    variance = ((counts * counts) @ (1 / share) / totals - totals - (n_patches - 1)) / totals
    error = np.sqrt(2 * n_patches) / totals
    ranked = np.argsort(variance + error, kind="stable")
    variance, error, totals = variance[ranked], error[ranked], totals[ranked]

    enough = _COUNTS_PER_SPOT * n_spots
    last = max(int(_STEADY_SHARE * len(totals)), np.searchsorted(np.cumsum(totals), min(enough, totals.sum() / 4)))
    is_core = variance + error <= variance[last] + error[last]
    # Shallow data also take the genes that are not clearly less steady.
    is_close = variance - 2 * error <= variance[last] + error[last]
    chosen = np.empty(len(totals), bool)
    chosen[ranked] = is_core | is_close & (np.cumsum(totals * is_close) - totals < enough)
    return chosen


def label_sums(labels: IntArray, n_labels: int, block: Block) -> FloatArray:
    """Genes x labels: the sum of the values in each label's spots."""
    return sparse.csr_array((block.data, labels[block.indices], block.indptr), (block.shape[1], n_labels)).toarray()


def _entries(block: Block) -> tuple[IntArray, FloatArray]:
    return block.indices, block.data


def _traces_of_depth(section: Section, genes: Genes) -> list[FloatArray]:
    """Splines of the two things through which normalised values still carry depth.

    One is the number of detected genes. The other is a spot's least non-zero value: what one count was scaled to.
    """
    n_columns = min(_SPLINE_COLUMNS, section.n_spots // 30)
    if section.n_detected.mean() > 0.95 * len(genes.n_nonzero):
        # Scaling has moved each gene's zeros to its least value.
        return [_natural_spline(np.log(sum(genes.map(_count_above_least)) + 0.5), n_columns)]
    splines = [_natural_spline(np.log(section.n_detected + 0.5), n_columns)]
    least = np.full(section.n_spots, np.inf)
    for spots, values in genes.map(_entries):
        np.minimum.at(least, spots, values)
    if (least > 0).all():
        least = np.minimum(least, least[np.isfinite(least)].max())
        # Rounded, so that values which differ only by rounding error give no column.
        splines.append(_natural_spline(np.log(least).round(4), n_columns))
    return splines


def _natural_spline(x: FloatArray, n_columns: int) -> FloatArray:
    """A natural cubic spline without its constant, with knots at quantiles."""
    knots = np.unique(np.quantile(x, np.linspace(0.005, 0.995, n_columns + 1)))
    if len(knots) < 2:
        return np.empty((len(x), 0))
    cubes = np.maximum(x[:, None] - knots, 0) ** 3
    slopes = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
    return np.c_[x, slopes[:, :-1] - slopes[:, -1:]]


def _count_above_least(block: Block) -> IntArray:
    values = block.toarray()
    is_least = values == values.min(axis=0)
    return (~is_least[:, is_least.sum(axis=0) > 1]).sum(axis=1)
