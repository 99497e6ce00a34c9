"""Whether genes follow an axis in one section more closely than patterns of their own smoothness would by chance.

A gene's score for a trial curve is their product over the spots. In a wavelet basis that is a sum over details, which
are nearly independent, so its variance is the sum over nodes of the curve's energy times the gene's variance there.
That variance is measured on what is left of the gene once any function of the axis is taken out.
See docs/gradient_test.md.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from svgenes._runtime.jit import kernel
from svgenes._space.samplets import Samplets
from svgenes._stats.blocks import kernel_arrays
from svgenes._tools.axis import N_BINS, Axis
from svgenes._tools.trial_curves import N_CURVES, TrialCurves, without
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods import Section, UntestableSectionError

# The details of real patterns are not quite independent. Where a node holds pattern and not just noise, its variance
# is raised by up to this share, and its degrees of freedom are cut by up to this factor. Both are empirical.
_INFLATION, _DEPENDENCE = 0.4, 2.0
#: No measure of depth is quite free of pattern, and enough counts would make every flat gene significant by that.
_DEPTH_ERROR = 0.04
_N_REGIONS = 32
_STRETCH = 1024
#: A function of the axis goes to the covariates if they leave less than this share of its length.
_LEAST_DISTINCT = 0.2
#: Up to this ratio of length to width, a node counts as round.
_ROUND = 1.3


class Trends(NamedTuple):
    """Some genes in one section."""

    #: Genes x curves: signed, and at most as spread as a standard normal under the null.
    z: FloatArray
    #: Genes x curves: the null variance of the sum of the values times the centred curve.
    chance: FloatArray
    #: Genes x bins: the sum of the values, less what covariates explain, and its variance.
    sums: FloatArray
    variances: FloatArray


class _PerSpot(NamedTuple):
    """What the kernel needs of each spot. Its values are divided by ``scale``, the root of its depth."""

    scale: FloatArray
    leaf: IntArray
    surfaces: FloatArray
    #: What a flat gene is proportional to, over the depth: 1, but for the noise of the reference genes' counts.
    expected: FloatArray
    #: Orthonormal columns for the covariates and for what is left of the functions of the axis. A last column holds
    #: that noise, and its coefficient is the gene's level.
    fitted: FloatArray
    curves: FloatArray
    #: Its region's number times the number of bins, plus its bin.
    cell: IntArray


@dataclass(frozen=True, kw_only=True, eq=False)
class TrendTest:
    """The geometry of one section and one axis, which all genes share."""

    tree: Samplets
    spots: _PerSpot
    curves: TrialCurves
    #: The fitted columns on the leaves; see ``Samplets.on_leaves``.
    fitted_gram: FloatArray
    fitted_surfaces: FloatArray
    #: Per node, the number of details that the fit leaves free.
    free: FloatArray
    #: Per node, how much more a pattern may vary along the axis than the free details show.
    hidden: FloatArray
    #: Regions x bins; and that x fitted columns, what the covariates add to each sum for a unit of each column.
    cell_depth: FloatArray
    cell_adjustment: FloatArray
    #: What a flat gene of level 1 adds to each coefficient, to each curve's score, and to the score's spread.
    flat_coefficients: FloatArray
    flat_scores: FloatArray
    flat_spread: FloatArray
    #: Per curve, the score that such a gene may get from an error in the depth that has the curve's shape.
    flat_bias: FloatArray

    @classmethod
    def of(cls, section: Section, covariates: FloatArray, axis: Axis, along: FloatArray) -> "TrendTest":
        """``along`` holds the axis at the section's spots. There may be no columns of ``covariates``."""
        scale, bins = np.sqrt(section.depth), axis.bins(along)
        flat, least = scale[:, None] / np.linalg.norm(scale), 1e-6 * section.depth.mean()
        known = _orthonormal(np.c_[np.ones(len(scale)), covariates] * scale[:, None], 0)
        splines = axis.splines(along) * scale[:, None]
        basis = _orthonormal(own := without(known, splines), least)
        if not basis.size:
            raise UntestableSectionError("the axis is constant, or the covariates explain all of it")
        tree = Samplets.of(section.coords, scale)
        curves = TrialCurves.of(tree, section.coords, scale, own, known)

        expected = np.ones(len(scale)) if section.reference is None else section.reference / section.depth
        expected = expected / np.average(expected, weights=section.depth)
        noise = (expected - 1) * scale
        fitted = np.c_[_orthonormal(without(flat, known), 1e-6), basis, noise]
        gram, surfaces = tree.on_leaves(fitted)
        leverage = np.r_[np.einsum("nkk->n", gram[:, :-1, :-1]), _squares(tree.details(surfaces[..., :-1])).sum(axis=1)]

        n_regions = min(_N_REGIONS, tree.n_leaves)
        cell = tree.leaf // (tree.n_leaves // n_regions) * N_BINS + bins
        by_cell = sparse.csr_array((scale, (cell, np.arange(len(cell)))), shape=(n_regions * N_BINS, len(cell)))
        # Fitted jointly with the axis, the covariates take only what the axis cannot.
        by_axis = _orthonormal(without(flat, splines), least)
        jointly = np.linalg.lstsq(basis.T @ by_axis, basis.T @ fitted[:, :-1], rcond=_LEAST_DISTINCT)[0]
        depth_error = _DEPTH_ERROR if section.is_counts and section.depth_source != "none" else 0
        return cls(
            tree=tree,
            spots=_PerSpot(scale, tree.leaf, tree.surfaces, expected, fitted, curves.values, cell),
            curves=curves,
            fitted_gram=gram,
            fitted_surfaces=surfaces,
            free=np.maximum(tree.n_details - leverage, 0.25),
            hidden=1 + np.minimum(leverage, 1) * _narrowness(tree, section.coords, bins),
            cell_depth=(by_cell @ scale).reshape(n_regions, N_BINS),
            cell_adjustment=by_cell @ fitted - np.pad(by_cell @ by_axis @ jointly, ((0, 0), (0, 1))),
            flat_coefficients=noise @ fitted,
            flat_scores=noise.astype(np.float32) @ curves.values,
            flat_spread=np.einsum("i,ij,ij->j", section.depth * expected**2, curves.values, curves.values),
            flat_bias=depth_error / np.where(curves.heights > 0, curves.heights, 1),
        )

    def trends(self, block: Block) -> Trends:
        """Test a block of genes with finite values."""
        n_genes, tree = block.shape[1], self.tree
        sums = _Sums(
            np.zeros((n_genes, self.spots.fitted.shape[1])),
            np.zeros((n_genes, N_CURVES)),
            np.zeros((n_genes, N_CURVES)),
            np.zeros((n_genes, tree.n_leaves, tree.surfaces.shape[1])),
            np.zeros((n_genes, tree.n_leaves)),
            np.zeros((n_genes, self.cell_depth.size)),
        )
        levels = block.sum(axis=0) / self.cell_depth.sum()
        _add_up(*kernel_arrays(block), levels, self.flat_coefficients, self.spots, sums)
        scores = sums.scores - np.outer(levels, self.flat_scores)
        variance, noise = self._node_variances(sums)
        with np.errstate(divide="ignore", invalid="ignore"):
            z, total = self._standardised(scores, variance, noise, levels)
            # Nor can a gene have more evidence than its spots would give if they were independent, which holds back
            # those whose few counts fall in one place.
            most = np.abs(scores) / np.sqrt(sums.spread + np.outer(levels**2, self.flat_spread))
        z = np.nan_to_num(np.sign(scores) * np.fmin(z, most), posinf=0, neginf=0)
        cells = (sums.cells - sums.coefficients @ self.cell_adjustment.T).reshape(n_genes, *self.cell_depth.shape)
        return Trends(z.astype(np.float32), total * self.curves.weights**2, *self._profile(cells, noise))

    def _node_variances(self, sums: "_Sums") -> tuple[FloatArray, FloatArray]:
        """Nodes x genes: the variance of a detail without the axis. And per gene, that of the finest details."""
        tree, beta = self.tree, sums.coefficients.T
        smooth = sums.surfaces.transpose(1, 2, 0)
        left = smooth - (self.fitted_surfaces.reshape(-1, len(beta)) @ beta).reshape(smooth.shape)
        fit = self.fitted_gram.reshape(tree.n_leaves, -1) @ (beta[:, None] * beta).reshape(-1, beta.shape[1])
        # The leaves' own details: |y - fit|², less the part that lies in their surfaces.
        on_leaves = sums.squares.T + fit + _squares(smooth - left) - _squares(left)
        energy = np.maximum(np.r_[on_leaves, _squares(tree.details(left))], 0)

        sizes = tree.level_sizes
        starts = np.cumsum(sizes) - sizes
        by_level = np.add.reduceat(energy, starts) / np.add.reduceat(self.free, starts)[:, None]
        # Coarse levels have few details, which may be small by chance; no pattern has less variance there than below.
        by_level = np.maximum.accumulate(by_level) + np.finfo(np.float32).tiny
        variance = np.maximum(energy / self.free[:, None], np.repeat(by_level, sizes, axis=0))
        # A straight axis takes most of the slope with it, so the rise towards coarse levels is carried on.
        rise = np.sqrt(by_level[-2] / by_level[max(len(sizes) - 4, 0)])
        variance[-1] = np.maximum(variance[-1], variance[-2] * rise)
        return variance, by_level[0]

    def _standardised(
        self, scores: FloatArray, variance: FloatArray, noise: FloatArray, levels: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Student's t with Satterthwaite's degrees of freedom as the size of a normal deviate; the score's variance."""
        pattern = np.maximum(1 - 2 * noise / variance, 0)
        variance = variance * (1 + _INFLATION * pattern) * self.hidden[:, None]
        doubt = (1 + (_DEPENDENCE - 1) * pattern) / self.free[:, None]
        total = variance.T @ self.curves.energy + np.outer(levels, self.flat_bias) ** 2
        unsure = (variance**2 * doubt)[:-2].T @ self.curves.energy[:-2] ** 2
        # The slope and the curvature of the whole section share one estimate.
        shared = doubt[-2] * self.free[-2] / self.free[-2:].sum()
        unsure += (variance[-2:].T @ self.curves.energy[-2:]) ** 2 * shared[:, None]
        df = total**2 / unsure
        # Wallace's (1959) approximation.
        return np.sqrt(df * np.log1p(scores**2 / total / df)) * (8 * df + 1) / (8 * df + 3), total

    def _profile(self, cells: FloatArray, noise: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Each bin's sum, and its variance from how the regions of the section disagree there."""
        sums, depth = cells.sum(axis=1), self.cell_depth.sum(axis=0)
        share = self.cell_depth / np.where(depth > 0, depth, 1)
        between = ((cells - sums[:, None] * share) ** 2 / np.maximum(1 - share, 0.1)).sum(axis=1)
        return sums, np.maximum(between, np.outer(noise, depth))


def _squares(details: FloatArray) -> FloatArray:
    return np.einsum("ntg,ntg->ng", details, details)


def _orthonormal(columns: FloatArray, least: float) -> FloatArray:
    """A basis of the directions whose squared length is over ``least``, and no rounding error."""
    squares, directions = np.linalg.eigh(columns.T @ columns)
    kept = squares > max(least, 1e-10 * squares[-1])
    return columns @ (directions[:, kept] / np.sqrt(squares[kept]))


def _narrowness(tree: Samplets, coords: FloatArray, along: IntArray) -> FloatArray:
    """Per node, the excess of its squared length over its squared width, as far as the axis runs along that length.

    The fit then leaves only the details across the node, where a smooth pattern has that much less room to vary.
    """
    covariances = tree.covariances(np.c_[coords / np.ptp(coords, axis=0).max(), along])
    squares, directions = np.linalg.eigh(covariances[:, :-1, :-1])
    length, width = np.maximum(squares[:, -1], 1e-14), np.maximum(squares[:, -2], 1e-14)
    together = (covariances[:, -1, :-1] * directions[:, :, -1]).sum(axis=1)
    alignment = np.minimum(together**2 / length / np.maximum(covariances[:, -1, -1], 1e-9), 1)
    return alignment * np.maximum(length / width / _ROUND**2 - 1, 0)


class _Sums(NamedTuple):
    """By gene, what one pass over its non-zeros gives."""

    coefficients: FloatArray
    scores: FloatArray
    #: The non-zeros' part of the scores' variance if spots were independent.
    spread: FloatArray
    surfaces: FloatArray
    #: By leaf, the sum of y * (y - 2 * fit).
    squares: FloatArray
    cells: FloatArray


@kernel
def _add_up(
    starts: IntArray,
    rows: IntArray,
    values: FloatArray,
    levels: FloatArray,
    flat: FloatArray,
    spots: _PerSpot,
    sums: _Sums,
) -> None:
    # All the genes take one stretch of spots in turn, which keeps those spots' rows in the cache.
    firsts = starts[:-1].astype(np.int64)
    for end in range(_STRETCH, len(spots.scale) + _STRETCH, _STRETCH):
        for gene in range(len(levels)):
            first, last = firsts[gene], np.int64(starts[gene + 1])
            firsts[gene] = last = first + np.searchsorted(rows[first:last], end)
            totals = sums.coefficients[gene], sums.scores[gene], sums.spread[gene]
            _add_products(rows[first:last], values[first:last], levels[gene], spots, *totals)
    for gene in range(len(levels)):
        beta, entries = sums.coefficients[gene], slice(starts[gene], starts[gene + 1])
        for column in range(len(beta)):
            beta[column] -= levels[gene] * flat[column]
        beta[-1] = levels[gene]
        _add_locally(
            rows[entries], values[entries], beta, spots, sums.surfaces[gene], sums.squares[gene], sums.cells[gene]
        )


@kernel
def _add_products(
    rows: IntArray,
    values: FloatArray,
    level: float,
    spots: _PerSpot,
    beta: FloatArray,
    scores: FloatArray,
    spread: FloatArray,
) -> None:
    scale, expected, fitted, curves = spots.scale, spots.expected, spots.fitted, spots.curves
    for entry in range(len(rows)):
        spot = rows[entry]
        y = values[entry] / scale[spot]
        square = y * y - 2 * level * expected[spot] * values[entry]
        for column in range(len(beta)):
            beta[column] += y * fitted[spot, column]
        for curve in range(N_CURVES):
            height = np.float64(curves[spot, curve])
            scores[curve] += y * height
            spread[curve] += square * height * height


@kernel
def _add_locally(
    rows: IntArray,
    values: FloatArray,
    beta: FloatArray,
    spots: _PerSpot,
    on_leaves: FloatArray,
    squares: FloatArray,
    cells: FloatArray,
) -> None:
    scale, leaves, fitted, surfaces, cell = spots.scale, spots.leaf, spots.fitted, spots.surfaces, spots.cell
    for entry in range(len(rows)):
        spot = rows[entry]
        y, leaf, fit = values[entry] / scale[spot], leaves[spot], 0.0
        for column in range(len(beta)):
            fit += beta[column] * fitted[spot, column]
        for term in range(surfaces.shape[1]):
            on_leaves[leaf, term] += y * surfaces[spot, term]
        squares[leaf] += y * (y - 2 * fit)
        cells[cell[spot]] += values[entry]
