"""Whether genes follow an axis in one section more closely than patterns of their own smoothness would by chance.

A gene's score for a trial curve is their product over the spots. In a wavelet basis that is a sum over details, which
are nearly independent, so its variance is the sum over nodes of the curve's energy times the gene's variance there.
That variance is measured on what is left of the gene once any function of the axis is taken out.
See docs/methods/gradients.md.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage, sparse

from svgenes._runtime.jit import kernel
from svgenes._space.neighbors import spot_spacing
from svgenes._space.samplets import Samplets
from svgenes._stats.blocks import kernel_arrays
from svgenes._tools.axis import N_BINS, TRIAL_CURVES, Axis
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods import Section, UntestableSectionError

#: Each trial curve is tested as it is, and against its surroundings.
N_CURVES = 2 * TRIAL_CURVES.shape[1]
# The details of real patterns are not quite independent. Where a node holds pattern and not just noise, its variance
# is raised by up to this share, and its degrees of freedom are cut by up to this factor. Both are empirical.
_INFLATION, _DEPENDENCE = 0.4, 2.0
#: The share of their energy that the curves keep, on average, when their surroundings are subtracted.
_LOCAL_SHARE = 0.35
_MOST_PIXELS = 2**18
_N_REGIONS = 32


class Trends(NamedTuple):
    """Some genes in one section."""

    #: Genes x curves: signed, and at most as spread as a standard normal under the null.
    z: FloatArray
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
    #: Spots x curves, each of length 1 or 0.
    curves: FloatArray
    #: Its region's number times the number of bins, plus its bin.
    cell: IntArray


@dataclass(frozen=True, eq=False)
class TrendTest:
    """The geometry of one section and one axis, which all genes share."""

    tree: Samplets
    spots: _PerSpot
    #: Per curve, its length before it was scaled: the weight of this section among several.
    weights: FloatArray
    #: Nodes x curves.
    energy: FloatArray
    #: Leaves x fitted columns x the same, and leaves x terms x fitted columns.
    fitted_gram: FloatArray
    fitted_surfaces: FloatArray
    #: Per node, the number of details that the fit leaves free.
    free: FloatArray
    #: Regions x bins; and that x fitted columns, what the covariates add to each sum for a unit of each column.
    cell_depth: FloatArray
    cell_adjustment: FloatArray
    #: What a flat gene of level 1 adds to each coefficient, to each curve's score, and to the score's spread.
    flat_coefficients: FloatArray
    flat_scores: FloatArray
    flat_spread: FloatArray

    @classmethod
    def of(cls, section: Section, covariates: FloatArray, axis: Axis, along: FloatArray) -> "TrendTest":
        """``along`` holds the axis at the section's spots. There may be no columns of ``covariates``."""
        scale = np.sqrt(section.depth)
        tree = Samplets.of(section.coords, scale)
        known = _orthonormal(np.c_[np.ones(len(scale)), covariates] * scale[:, None], 0)
        splines = axis.splines(along) * scale[:, None]
        own = _without(known, splines)
        basis = _orthonormal(own, 1e-6 * section.depth.sum() / len(scale))
        if not basis.size:
            raise UntestableSectionError("the axis is constant, or the covariates explain all of it")
        local = _without(known, _less_surroundings(section.coords, scale, own))
        fitted = np.c_[_orthonormal(_without(scale[:, None] / np.linalg.norm(scale), known), 1e-6), basis]

        # Curves are combinations of these few columns, so that their energies follow from small Gram matrices.
        energies, weights, curves = [], [], []
        for columns in (own, local):
            gram = _node_grams(tree, columns)[0]
            energies.append(((gram @ TRIAL_CURVES) * TRIAL_CURVES).sum(axis=1))
            weights.append(np.sqrt(np.maximum(energies[-1].sum(axis=0), 0)))
            curves.append(columns.astype(np.float32) @ TRIAL_CURVES.astype(np.float32))
        # A curve is dropped if it hardly varies here, or if little but artefacts is left of it locally.
        weights[0] *= weights[0] > 1e-3 * weights[0].max()
        weights[1] *= (weights[0] > 0) & (weights[1] ** 2 > _LOCAL_SHARE / 2 * weights[0] ** 2)
        weight = np.concatenate(weights)
        unit = (weight > 0) / np.where(weight > 0, weight, 1)
        scaled = np.hstack(curves) * unit.astype(np.float32)

        n_regions = min(_N_REGIONS, tree.n_leaves)
        cell = tree.leaf // (tree.n_leaves // n_regions) * N_BINS + axis.bins(along)
        by_cell = sparse.csr_array((scale, (cell, np.arange(len(cell)))), shape=(n_regions * N_BINS, len(cell)))
        # Fitted jointly with the axis, the covariates take only the part of a pattern that the axis cannot.
        by_axis = _without(scale[:, None] / np.linalg.norm(scale), splines)
        adjustment = by_cell @ fitted - by_cell @ by_axis @ np.linalg.lstsq(basis.T @ own, basis.T @ fitted)[0]
        expected = np.ones(len(scale)) if section.reference is None else section.reference / section.depth
        expected = expected / np.average(expected, weights=section.depth)
        noise = (expected - 1) * scale
        fitted = np.c_[fitted, noise]
        gram, on_leaves = _node_grams(tree, fitted)
        return cls(
            tree,
            _PerSpot(scale, tree.leaf, tree.surfaces, expected, fitted, scaled, cell),
            weight,
            np.hstack(energies) * unit**2,
            gram[: tree.n_leaves].copy(),
            on_leaves,
            np.maximum(tree.n_details - np.einsum("nkk->n", gram[:, :-1, :-1]), 0.25),
            (by_cell @ scale).reshape(n_regions, N_BINS),
            np.c_[adjustment * bool(covariates.size), by_cell @ noise],
            noise @ fitted,
            noise.astype(np.float32) @ scaled,
            np.einsum("i,ij,ij->j", section.depth * expected**2, scaled, scaled),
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
            z = self._standardised(scores, variance, noise)
            # Nor can a gene have more evidence than its spots would give if they were independent, which holds back
            # those whose few counts fall in one place.
            most = np.abs(scores) / np.sqrt(sums.spread + np.outer(levels**2, self.flat_spread))
        z = np.nan_to_num(np.sign(scores) * np.fmin(z, most), posinf=0, neginf=0)
        cells = (sums.cells - sums.coefficients @ self.cell_adjustment.T).reshape(n_genes, *self.cell_depth.shape)
        return Trends(z.astype(np.float32), *self._profile(cells, noise))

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

    def _standardised(self, scores: FloatArray, variance: FloatArray, noise: FloatArray) -> FloatArray:
        """Student's t with Satterthwaite's degrees of freedom, as the size of a normal deviate."""
        pattern = np.maximum(1 - 2 * noise / variance, 0)
        variance = variance * (1 + _INFLATION * pattern)
        doubt = (1 + (_DEPENDENCE - 1) * pattern) / self.free[:, None]
        total = variance.T @ self.energy
        unsure = (variance**2 * doubt)[:-2].T @ self.energy[:-2] ** 2
        # The slope and the curvature of the whole section share one estimate.
        shared = doubt[-2] * self.free[-2] / self.free[-2:].sum()
        unsure += (variance[-2:].T @ self.energy[-2:]) ** 2 * shared[:, None]
        df = total**2 / unsure
        # Wallace's (1959) approximation.
        return np.sqrt(df * np.log1p(scores**2 / total / df)) * (8 * df + 1) / (8 * df + 3)

    def _profile(self, cells: FloatArray, noise: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Each bin's sum, and its variance from how the regions of the section disagree there."""
        sums, depth = cells.sum(axis=1), self.cell_depth.sum(axis=0)
        share = self.cell_depth / np.where(depth > 0, depth, 1)
        between = ((cells - sums[:, None] * share) ** 2 / np.maximum(1 - share, 0.1)).sum(axis=1)
        return sums, np.maximum(between, np.outer(noise, depth))


def _squares(details: FloatArray) -> FloatArray:
    return np.einsum("ntg,ntg->ng", details, details)


def _without(basis: FloatArray, columns: FloatArray) -> FloatArray:
    return columns - basis @ (basis.T @ columns)


def _orthonormal(columns: FloatArray, least: float) -> FloatArray:
    """A basis of the directions whose squared length is over ``least``, and no rounding error."""
    squares, directions = np.linalg.eigh(columns.T @ columns)
    kept = squares > max(least, 1e-10 * squares[-1])
    return columns @ (directions[:, kept] / np.sqrt(squares[kept]))


def _node_grams(tree: Samplets, columns: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Nodes x columns x columns: the products of the columns' details. And their surfaces on the leaves."""
    by_leaf = tree.by_leaf(columns)
    smooth = tree.by_leaf(tree.surfaces).mT @ by_leaf
    details = tree.details(smooth)
    return np.r_[by_leaf.mT @ by_leaf - smooth.mT @ smooth, details.mT @ details], smooth


def _less_surroundings(coords: FloatArray, scale: FloatArray, splines: FloatArray) -> FloatArray:
    """The splines less their blurred selves, which a gene's broad patterns cannot disturb; zeros if no blur suits."""
    extent = np.ptp(coords, axis=0)
    lengths = np.maximum(np.einsum("kt,kj,jt->t", TRIAL_CURVES, splines.T @ splines, TRIAL_CURVES), 1e-300)
    trials = (TRIAL_CURVES / lengths) @ TRIAL_CURVES.T / len(lengths)
    found, pixel, finest = np.zeros_like(splines), extent.max() / 12, spot_spacing(coords) / 2
    weighted = np.c_[scale, splines]
    while pixel > finest and np.prod(shape := (extent // pixel).astype(int) + 1) <= _MOST_PIXELS:
        at = np.ravel_multi_index(tuple(((coords - coords.min(axis=0)) // pixel).astype(int).T), shape)
        image = sparse.csc_array((scale, at, np.arange(len(at) + 1)), shape=(shape.prod(), len(at))) @ weighted
        blurred = ndimage.gaussian_filter(image.reshape(*shape, -1), 2, mode="constant", axes=range(len(shape)))
        blurred = blurred.reshape(image.shape)
        means = blurred[:, 1:] / np.maximum(blurred[:, :1], 1e-300)
        products = image[:, 1:].T @ means
        gram = splines.T @ splines - products - products.T + (means.T * image[:, 0]) @ means
        if (gram * trials).sum() < _LOCAL_SHARE and found.any():
            break
        found, pixel = splines - scale[:, None] * means[at], pixel / 1.5
    return found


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
    fitted, curves, surfaces = spots.fitted, spots.curves, spots.surfaces
    for gene in range(len(levels)):
        beta, scores, spread = sums.coefficients[gene], sums.scores[gene], sums.spread[gene]
        on_leaves, squares, cells = sums.surfaces[gene], sums.squares[gene], sums.cells[gene]
        for entry in range(starts[gene], starts[gene + 1]):
            spot = rows[entry]
            y = values[entry] / spots.scale[spot]
            square = y * y - 2 * levels[gene] * spots.expected[spot] * values[entry]
            for column in range(fitted.shape[1]):
                beta[column] += y * fitted[spot, column]
            for curve in range(N_CURVES):
                height = np.float64(curves[spot, curve])
                scores[curve] += y * height
                spread[curve] += square * height * height
        for column in range(len(beta)):
            beta[column] -= levels[gene] * flat[column]
        beta[-1] = levels[gene]
        for entry in range(starts[gene], starts[gene + 1]):
            spot = rows[entry]
            y, leaf, fit = values[entry] / spots.scale[spot], spots.leaf[spot], 0.0
            for column in range(fitted.shape[1]):
                fit += beta[column] * fitted[spot, column]
            for term in range(surfaces.shape[1]):
                on_leaves[leaf, term] += y * surfaces[spot, term]
            squares[leaf] += y * (y - 2 * fit)
            cells[spots.cell[spot]] += values[entry]
