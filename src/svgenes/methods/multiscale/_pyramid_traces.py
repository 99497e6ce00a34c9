"""The sums over pairs and triples of spots that fix the null distribution of one level's quadratic form.

Spot i has features f_i on the corners of its cell, a variance v_i and covariates Q_i, where Q' V Q = I. With the
covariates projected out the features are g_i = f_i - B Q_i, B = F' V Q, and K_ij = sum_b weight_b g_ib g_jb. Every
matrix sum_i a_i g_i g_i' is then a stencil plus a term of low rank, so no step is more than linear in the spots.
"""

from dataclasses import dataclass

import numpy as np

from svgenes._types import FloatArray, IntArray
from svgenes.methods.multiscale import _pyramid_kernels as kernels
from svgenes.methods.multiscale._pairs import Pairs
from svgenes.methods.multiscale._pyramid import Pyramid

_SMALL = 0.02
_MOST_EXACT_COLUMNS = 12


@dataclass(frozen=True, eq=False)
class SpotWeights:
    """What is known of the spots, in the pyramid's order, so that a cell's spots are one run in memory."""

    variance: FloatArray
    #: Q, whose first column is constant, and the noise basis W, which may have no columns.
    basis: FloatArray
    noise_basis: FloatArray

    @classmethod
    def of(cls, pyramid: Pyramid, variance: FloatArray, basis: FloatArray, noise_basis: FloatArray) -> "SpotWeights":
        if basis.shape[1] == 1 and not noise_basis.size:
            return cls(variance.take(pyramid.order), basis, noise_basis)
        return cls(*(values.take(pyramid.order, axis=0) for values in (variance, basis, noise_basis)))


@dataclass(frozen=True, eq=False)
class LevelMoments:
    """One level's kernel K."""

    #: Per node; a crowded region must not drown the rest.
    node_weights: FloatArray
    #: B, nodes x covariates.
    loadings: FloatArray
    #: B' diag(node_weights) B.
    overlap: FloatArray
    #: d_i = K_ii, listed in the pyramid's ``order``.
    listed_diagonal: FloatArray
    order: IntArray
    #: Likewise listed, at the finest level: each spot's sum over the other spots of v_j times the uncentred K_ij.
    neighbor_weight: FloatArray | None
    #: The sums of d v, (d v)**2 and d v h, h being the leverage.
    trace: float
    diagonal_squares: float
    null_mean_factor: float
    #: Over distinct spots, the sums of K_ij**2 v_i v_j, K_ij K_jk K_ki v_i v_j v_k and K_ij**3 v_i v_j.
    pairs: float
    triangles: float
    cubes: float
    #: ``cubes`` with |K_ij| in place of K_ij.
    absolute_cubes: float
    #: The form's mean when the residuals are v times a pattern of unit variance that is broader than the level.
    response: float
    #: ``pairs`` with v_i W_ik v_j W_jl in place of v_i v_j, for the columns k and l of the noise basis W.
    noise_pairs: FloatArray

    @property
    def diagonal(self) -> FloatArray:
        """In the spots' own order."""
        diagonal = np.empty_like(self.listed_diagonal)
        diagonal[self.order] = self.listed_diagonal
        return diagonal


def level_traces(
    pyramid: Pyramid,
    number: int,
    spots: SpotWeights,
    sample: Pairs,
    factors: FloatArray | None = None,
    diagonal: FloatArray | None = None,
) -> LevelMoments:
    """The features are the tents, times ``factors`` (corners x spots in the pyramid's order) if there are any.

    ``diagonal`` is room for the result's ``listed_diagonal``.
    """
    level, axes, n_spots = pyramid.levels[number], pyramid.axes, len(pyramid.order)
    variance, basis, noise_basis = spots.variance, spots.basis, spots.noise_basis
    constant, further = basis[0, 0], basis if basis.shape[1] > 1 else None
    features = pyramid.listed, 0.5**number, factors, axes, constant
    cells = level.starts.view(np.uint64), level.corners
    n_nodes, width = level.neighbors.shape

    def gram(weights: FloatArray, further: FloatArray | None = further) -> tuple[FloatArray, FloatArray]:
        stencil, mixed = np.zeros((n_nodes, width)), np.zeros((n_nodes, 1 if further is None else basis.shape[1]))
        kernels.gram(*cells, *features, further, weights, stencil, mixed)
        return stencil, mixed

    stencil, loadings = gram(variance)
    mass = stencil[:, width // 2].copy()
    node_weights = 1 / (1 + mass / mass[mass > 1e-12 * mass.max()].mean()) if mass.any() else np.ones(n_nodes)
    weighted_loadings = node_weights[:, None] * loadings
    overlap = loadings.T @ weighted_loadings
    listed, shift = np.empty(n_spots, np.float32) if diagonal is None else diagonal, np.empty(basis.shape[::-1])
    trace, squares, cubed, null_mean_factor, self_response = kernels.diagonal(
        *cells, *features, further, node_weights, weighted_loadings, overlap, variance, listed, shift
    )
    neighbor_weight = None
    if number == 0:
        around = (shift[0] + np.dot(basis, overlap[0] / 2)) / constant
        neighbor_weight = np.maximum(around - listed * variance, 0)

    # Each matrix is S - R B' - B R' in the weighted features, for the spot weights v, v W and d v**2.
    root = np.sqrt(node_weights)
    b = root[:, None] * loadings
    stencils, halves = [stencil], [b / 2]
    # Where many spots share a node, the triples that repeat a spot are a small correction, and need no pass.
    is_crowded = squares < _SMALL * trace**2 / n_nodes
    exact = noise_basis if noise_basis.shape[1] <= _MOST_EXACT_COLUMNS else noise_basis[:, :0]
    for weights in [*(variance * column for column in exact.T), *([] if is_crowded else [listed * variance**2])]:
        stencil, mixed = gram(weights)
        stencils.append(stencil)
        halves.append(root[:, None] * mixed - np.dot(b, basis.T @ (weights[:, None] * basis)) / 2)
    moved = np.zeros((len(stencils), *b.shape))
    for stencil, product in zip(stencils, moved):
        kernels.weigh_and_multiply(level.neighbors, root, b, axes, stencil, product)
    r = np.array(halves)
    folded = b.T @ r
    cross = _inner(moved, r)
    products = np.array([[np.vdot(one, other) for other in stencils] for one in stencils]) - 2 * (cross + cross.T)
    products += 2 * _inner(np.tensordot(r, overlap, 1), r) + 2 * _inner(folded, folded.transpose(0, 2, 1))

    cube = (
        kernels.trace_of_cube(level.neighbors, stencils[0], axes)
        - 3 * np.vdot(moved[0], moved[0])
        + np.vdot(overlap, 3 * b.T @ moved[0] - overlap @ overlap)
    )
    repeats = squares * cube / products[0, 0] if is_crowded else products[0, -1]
    noise_pairs, pairs = products[1:, 1:][: exact.shape[1], : exact.shape[1]], products[0, 0] - squares
    own = noise_basis * (listed * variance)[:, None] if noise_basis.size else noise_basis
    if exact.size:
        noise_pairs = noise_pairs - own.T @ own
    elif noise_basis.size:
        # Projecting the covariates out of every column's stencil takes memory in their square. It removes about the
        # same share of each, so the stencils are multiplied as they are and scaled to agree with ``pairs``.
        plain = np.array([gram(variance * column, None)[0] for column in noise_basis.T])
        plain *= root[:, None] * root[level.neighbors]
        noise_pairs = _inner(plain, plain)
        noise_pairs *= products[0, 0] * noise_basis[0, 0] ** 2 / noise_pairs[0, 0]
        noise_pairs -= own.T @ own
    drawn = sample.places, sample.cells, sample.weight
    cubes = kernels.sum_of_cubes(*drawn, level.corners, *features, further, variance, node_weights, shift)
    return LevelMoments(
        node_weights=node_weights,
        loadings=loadings,
        overlap=overlap,
        listed_diagonal=listed,
        order=pyramid.order,
        neighbor_weight=neighbor_weight,
        trace=trace,
        diagonal_squares=squares,
        null_mean_factor=null_mean_factor,
        # What is left when the covariates explain the features is rounding error.
        pairs=pairs if pairs > 1e-10 * np.vdot(stencils[0], stencils[0]) else 0.0,
        triangles=cube - 3 * repeats + 2 * cubed,
        cubes=cubes[0],
        absolute_cubes=cubes[1],
        response=overlap[0, 0] / constant**2 - self_response,
        noise_pairs=noise_pairs,
    )


def _inner(left: FloatArray, right: FloatArray) -> FloatArray:
    return left.reshape(len(left), -1) @ right.reshape(len(right), -1).T
