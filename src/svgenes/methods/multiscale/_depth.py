"""What the test expects of each spot: its depth, and for values that are not counts the traces that depth leaves."""

import numpy as np

from svgenes._space.neighbors import nearest_neighbors
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods import Genes, Section
from svgenes.methods.multiscale._noise import Depth

_SPLINE_COLUMNS = 4
_DENSE_SHARE = 0.95
_NEIGHBORS = 12
_RELIABLE = 0.7


def estimate_depth(section: Section, genes: Genes) -> Depth:
    """The section's depth in the form that the test takes."""
    size = section.depth if section.reference is None else section.reference
    totals, traces = size if section.totals is None else section.totals, []
    n_columns = min(_SPLINE_COLUMNS, section.n_spots // 30)
    if section.is_counts or section.totals is None:
        pass
    elif section.kind != "scores" and section.n_detected.mean() <= _DENSE_SHARE * len(genes.n_nonzero):
        traces = _traces_in_zeros(section, genes, n_columns)
    else:
        depth = np.log(totals if section.kind == "scores" else size)
        traces = [_mean_of_neighbors(section, depth)]
        if section.kind == "scores" or _share_a_factor(genes):
            # Each feature follows depth to a degree of its own, and depth is known well enough to regress it out.
            size = totals = np.ones(section.n_spots)
            traces.append(_natural_spline(depth, n_columns))
    columns = [*([] if section.covariates is None else [section.covariates]), *traces]
    covariates = np.hstack(columns) if any(part.size for part in columns) else None
    is_unitless = section.kind == "intensities"
    return Depth(size / size.mean(), totals / totals.mean(), covariates, section.controls, is_unitless)


def _entries(block: Block) -> tuple[IntArray, FloatArray]:
    return block.indices, block.data


def _share_a_factor(genes: Genes) -> bool:
    """Whether the spots' sums over one half of the genes agree with those over the other."""
    is_even = np.arange(len(genes.n_nonzero)) % 2 == 0
    return bool(np.corrcoef(genes.totals(is_even), genes.totals(~is_even))[0, 1] > _RELIABLE)


def _mean_of_neighbors(section: Section, values: FloatArray) -> FloatArray:
    """A spot's own depth is measured with noise, and regressing on it alone would leave a little of the depth's map."""
    return values[nearest_neighbors(section.turned[0], _NEIGHBORS)].mean(axis=1, keepdims=True)


def _traces_in_zeros(section: Section, genes: Genes, n_columns: int) -> list[FloatArray]:
    """Splines of the two things through which normalised values still carry depth.

    One is the number of detected genes. The other is a spot's least non-zero value: what one count was scaled to.
    """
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
