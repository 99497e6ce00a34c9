"""What the test expects of each spot: its depth, and for values that are not counts the traces that depth leaves."""

import numpy as np

from svgenes._stats.by_label import label_sums  # noqa: F401
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods import Genes, Section
from svgenes.methods.multiscale._noise import Depth

_SPLINE_COLUMNS = 4


def estimate_depth(section: Section, genes: Genes, order: object = None) -> Depth:
    """The section's depth in the form that the test takes."""
    size = section.depth if section.reference is None else section.reference
    totals = size if section.totals is None or section.kind == "scores" else section.totals
    columns = [*([] if section.covariates is None else [section.covariates]), *_traces_of_depth(section, genes)]
    covariates = np.hstack(columns) if any(part.size for part in columns) else None
    is_unitless = section.kind == "intensities"
    return Depth(size / size.mean(), totals / totals.mean(), covariates, section.controls, is_unitless)


def _entries(block: Block) -> tuple[IntArray, FloatArray]:
    return block.indices, block.data


def _traces_of_depth(section: Section, genes: Genes) -> list[FloatArray]:
    """Splines of the two things through which normalised values still carry depth.

    One is the number of detected genes. The other is a spot's least non-zero value: what one count was scaled to.
    """
    n_columns = min(_SPLINE_COLUMNS, section.n_spots // 30)
    if section.is_counts or section.totals is None:
        return []
    if section.kind == "scores":
        return [_natural_spline(np.log(section.totals), n_columns)]
    if section.n_detected.mean() > 0.95 * len(genes.n_nonzero):
        return []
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
