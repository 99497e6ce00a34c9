"""The test within each cell type when spots are mixtures of types.

A type's feature at a node is the tent times its proportion, less about half of what the other types' proportions
explain of it around that node, so that one type's pattern shows only faintly in another.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._types import Block, Columns, FloatArray, IntArray
from svgenes.methods import Section
from svgenes.methods.multiscale._noise import Depth, Noise, unshrunk, weights_and_variances
from svgenes.methods.multiscale._null import NullMoments, Statistics
from svgenes.methods.multiscale._pyramid import Pairs, Pyramid
from svgenes.methods.multiscale._pyramid_traces import LevelMoments, SpotWeights, level_traces
from svgenes.methods.multiscale._residuals import POWERS, weighted_basis
from svgenes.methods.multiscale._summary import evidence_by_level, summarise

_RIDGE = 0.01
# The noise level may follow the covariates and this many of the commonest types.
_NOISY_TYPES = 6


@dataclass(frozen=True, eq=False)
class _Class:
    """What genes of one dispersion share. Lists and first axes run over the tested types."""

    weights: FloatArray
    variance: FloatArray
    basis: FloatArray
    noise_basis: FloatArray
    leverage: FloatArray
    nulls: list[NullMoments]
    #: Per level, nodes x types.
    node_weights: list[FloatArray]
    #: Types x levels x spots.
    diagonals: FloatArray
    #: Types x spots: the typical size of a spot's features, by which its residual counts towards the moments.
    reach: FloatArray
    #: Per type, the sum of (reach * r)**2 that a pattern of unit variance gives.
    whole_response: FloatArray


@dataclass(frozen=True, eq=False)
class Mixtures:
    """Everything that scoring a gene needs."""

    noise: Noise
    #: (Nodes * types) x spots: the finest tents times each type's proportion; then the steps to coarser levels.
    spread: sparse.csc_array
    reductions: list[sparse.csr_array]
    #: Per level, nodes x tested types x types: what remains of a proportion once the others are regressed out.
    contrasts: list[FloatArray]
    classes: list[_Class]
    lengths: FloatArray

    @classmethod
    def of(cls, section: Section, pyramid: Pyramid, depth: Depth, tested: IntArray) -> "Mixtures":
        assert section.proportions is not None
        proportions, noise, numbers = section.proportions, Noise.of(depth), range(len(pyramid.levels))
        contrasts = section.map(partial(_contrasts, pyramid, proportions, depth.size, tested), numbers)
        shares = proportions[:, tested]
        samples = [pyramid.sample_pairs(np.sqrt(depth.size) * (share + share.mean() / 4)) for share in shares.T]
        build = partial(_class, pyramid, proportions, shares, contrasts, samples, depth)
        classes = section.map(build, range(noise.n_classes))

        tents, n_types = pyramid.levels[0].matrix(*pyramid.tents(0)), proportions.shape[1]
        rows = tents.indices[:, None].astype(np.int64) * n_types + np.arange(n_types)
        values = tents.data.reshape(len(shares), -1, 1) * proportions[:, None]
        layout = values.ravel(), rows.ravel(), tents.indptr.astype(np.int64) * n_types
        spread = sparse.csc_array(layout, shape=(tents.shape[1] * n_types, len(shares)))
        spread.eliminate_zeros()
        lengths = np.array([level.length for level in pyramid.levels])
        return cls(noise, spread, list(map(pyramid.reduction, numbers[1:])), contrasts, classes, lengths)

    def columns(self, block: Block, values: FloatArray) -> Columns:
        """Genes x tested types, for spots x genes of ``values`` that are as noisy as the block; and ``is_flat``."""
        shape = block.shape[1], self.contrasts[0].shape[1]
        statistics, powers = Statistics.blank(*shape, len(self.lengths)), np.zeros((*shape, len(POWERS)))
        is_flat = np.zeros(block.shape[1], bool)
        for number, genes in self.noise.classes(block):
            own = self.classes[number]
            residuals = values.take(genes, axis=1) * own.weights[:, None]
            before = np.einsum("ig,ig->g", residuals, residuals)
            residuals -= (own.basis * own.variance[:, None]) @ (own.basis.T @ residuals)
            raised = _raised(residuals)
            squares, fourths = raised[0], raised[2]
            powers[genes] = np.stack([power.T @ factor.T for power, factor in zip(raised, _raised(own.reach))], axis=-1)
            is_flat[genes] = squares.sum(axis=0) <= 1e-12 * before

            diagonals = own.diagonals.reshape(-1, len(squares)) @ squares.astype(np.float32)
            forms = self._energies(own, residuals) - diagonals.reshape(shape[1], -1, len(genes))
            slopes = squares.T @ unshrunk(own.noise_basis, own.leverage)
            own_pairs = np.stack([fourths.T @ (own.noise_basis * column[:, None]) for column in own.noise_basis.T], 1)
            distinct_pairs = slopes[:, :, None] * slopes[:, None] - own_pairs
            for index, null in enumerate(own.nulls):
                least = 2 * np.einsum("lkm,gkm->gl", null.noise_pairs, distinct_pairs)
                sums = powers[genes, index]
                statistics.put(
                    (genes, index),
                    null.standardise(forms[index].T, sums, least, sums[:, 0] / own.whole_response[index]),
                )
        return {
            **summarise(statistics, powers, self.lengths),
            "is_flat": is_flat,
            "finest_scale": np.full(shape, self.lengths[0]),
            **evidence_by_level(statistics.z),
        }

    def _energies(self, own: _Class, residuals: FloatArray) -> FloatArray:
        """Tested types x levels x genes."""
        sums, energies = self.spread @ residuals, []
        for number, (contrasts, weights) in enumerate(zip(self.contrasts, own.node_weights)):
            if number:
                sums = self.reductions[number - 1] @ sums.reshape(self.reductions[number - 1].shape[1], -1)
            by_type = contrasts @ sums.reshape(len(contrasts), contrasts.shape[2], -1)
            energies.append(np.einsum("bt,btg,btg->tg", weights, by_type, by_type))
        return np.stack(energies, axis=1)


def _raised(values: FloatArray) -> tuple[FloatArray, ...]:
    """To each of ``POWERS``, several times faster than numpy's power."""
    squares = values * values
    cubes = squares * values
    return squares, cubes, squares * squares, cubes * cubes


def _contrasts(
    pyramid: Pyramid, proportions: FloatArray, size: FloatArray, tested: IntArray, number: int
) -> FloatArray:
    tents = pyramid.levels[number].matrix(*pyramid.tents(number)).T
    gram = np.stack([tents @ (proportions * (size * share)[:, None]) for share in proportions.T], axis=1)
    diagonal = np.einsum("gii->gi", gram)
    diagonal += _RIDGE * diagonal.sum(axis=1, keepdims=True) + 1e-12
    # Regressing the others out in full discards much of a weak pattern. A ridge as large as each type's unexplained
    # square keeps more of it, and lets through no more of the others' than is later discounted as crosstalk.
    diagonal += 1 / np.einsum("gii->gi", np.linalg.inv(gram))
    # A row of the inverse, scaled to 1 on the diagonal, is minus that type's regression on the others.
    inverse = np.linalg.inv(gram)
    return inverse[:, tested] / inverse[:, tested, tested][:, :, None]


def _class(
    pyramid: Pyramid,
    proportions: FloatArray,
    shares: FloatArray,
    contrasts: list[FloatArray],
    samples: list[list[Pairs]],
    depth: Depth,
    noise_class: int,
) -> _Class:
    weights, variance = weights_and_variances(depth, noise_class)
    covariates = proportions[:, :0] if depth.covariates is None else depth.covariates
    commonest = proportions[:, np.argsort(-proportions.sum(axis=0))[:_NOISY_TYPES]]
    basis, noise_basis = (weighted_basis(variance, np.c_[types, covariates]) for types in (proportions, commonest))
    leverage = variance * np.vecdot(basis, basis)
    spots, listed = SpotWeights.of(pyramid, variance, basis, noise_basis), proportions[pyramid.order]

    def traces(index: int, number: int) -> LevelMoments:
        stop_if_interrupted()
        level, own = pyramid.levels[number], contrasts[number][:, index]
        factors = [np.vecdot(own[nodes].repeat(np.diff(level.starts), axis=0), listed) for nodes in level.corners.T]
        found = level_traces(pyramid, number, spots, samples[index][number], np.array(factors))
        # A pattern within the type reaches a spot in proportion to the type's share.
        signal = variance * shares[:, index]
        response = found.node_weights @ (found.loadings @ (signal @ basis)) ** 2 - found.diagonal @ signal**2
        # These features have both signs, so their cubes cancel although single pairs of spots make the tail heavy.
        return replace(found, response=response, cubes=found.absolute_cubes)

    nulls, node_weights, reach = [], [], np.empty(shares.shape[::-1])
    diagonals = np.empty((shares.shape[1], len(pyramid.levels), len(shares)), np.float32)
    for index, own in enumerate(reach):
        levels = [traces(index, number) for number in range(len(pyramid.levels))]
        node_weights.append([level.node_weights for level in levels])
        diagonals[index] = [level.diagonal for level in levels]
        shares_of_trace = (np.abs(row) / max(level.trace, 1e-9) for row, level in zip(diagonals[index], levels))
        own[:] = np.sqrt(sum(shares_of_trace) * len(own))
        nulls.append(NullMoments.of(levels, own**2 * variance, leverage, own**3 @ variance))
    by_level = [np.column_stack(parts) for parts in zip(*node_weights)]
    whole_response = (reach * shares.T) ** 2 @ variance**2
    return _Class(weights, variance, basis, noise_basis, leverage, nulls, by_level, diagonals, reach, whole_response)
