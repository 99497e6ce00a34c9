"""Every level's quadratic form in the residuals of one class of genes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from svgenes._types import FloatArray
from svgenes.methods import Section
from svgenes.methods.multiscale._levels import finest_length
from svgenes.methods.multiscale._noise import Depth, unshrunk, weights_and_variances
from svgenes.methods.multiscale._null import NullMoments, Statistics
from svgenes.methods.multiscale._pairs import Pairs
from svgenes.methods.multiscale._pyramid import Pyramid, build_pyramid
from svgenes.methods.multiscale._pyramid_sums import FlatPyramid, NodeMetric
from svgenes.methods.multiscale._pyramid_traces import SpotWeights, level_traces
from svgenes.methods.multiscale._residuals import ResidualModel, Residuals, weighted_basis


@dataclass(frozen=True, eq=False)
class Grids:
    """The part that does not depend on the size factors."""

    pyramid: Pyramid
    samples: list[Pairs]
    flat: FlatPyramid

    @classmethod
    def of(cls, section: Section, finest_scale: float | None) -> "Grids":
        """With what an earlier run on the same positions has made."""
        length = finest_length(section, finest_scale)
        pyramid = section.once(f"pyramid {length}", partial(build_pyramid, section.turned[0], length))
        flat = partial(section.once, f"flat pyramid {length}", partial(FlatPyramid.of, pyramid))
        jobs: list[Callable[[], Any]] = [partial(pyramid.sample_pairs, np.sqrt(section.depth)), flat]
        return cls(pyramid, *section.map(lambda job: job(), jobs))


@dataclass(frozen=True, eq=False)
class UnevenNoise:
    """The forms' variance when the noise follows the covariates, as it does in normalised sparse values."""

    pairs: FloatArray
    #: Spots x columns that regress r**2 on the noise basis, and spots x levels that take out each spot with itself.
    regressors: FloatArray
    own_pairs: FloatArray

    @classmethod
    def of(cls, null: NullMoments, noise_basis: FloatArray, leverage: FloatArray) -> "UnevenNoise":
        own = np.column_stack([np.vecdot(noise_basis @ pairs, noise_basis) for pairs in null.noise_pairs])
        return cls(null.noise_pairs, unshrunk(noise_basis, leverage), own)

    def variance(self, slopes: FloatArray, own: FloatArray) -> FloatArray:
        """Genes x levels, given the sums of r**2 times ``regressors`` and of r**4 times ``own_pairs``."""
        return 2 * (np.einsum("lgk,gk->gl", slopes @ self.pairs, slopes) - own)


@dataclass(frozen=True, eq=False)
class DispersionClass:
    """The geometry that one class of genes shares."""

    model: ResidualModel
    metric: NodeMetric
    null: NullMoments
    uneven: UnevenNoise | None
    #: The sum of r**2 that counting alone gives a gene of mean 1.
    counting_noise: float

    @classmethod
    def of(cls, section: Section, grids: Grids, depth: Depth, noise_class: int) -> "DispersionClass":
        weights, variance = weights_and_variances(depth, noise_class)
        basis = weighted_basis(variance, depth.covariates)
        counting_noise, weights = float(weights @ variance), weights.astype(np.float32)
        columns, metric, null, uneven = _geometry(section, grids, variance, basis)
        del variance  # The model's table is the largest array of all, and needs only one number of a constant basis.
        basis = basis if basis.shape[1] > 1 else basis[:1].copy()
        return cls(ResidualModel.of(weights, basis, columns, grids.pyramid.order), metric, null, uneven, counting_noise)

    def statistics(self, pyramid: FlatPyramid, residuals: Residuals) -> Statistics:
        """Standardise the forms of some genes."""
        diagonals, whole_variance = residuals.weighted_squares[:, :-1], residuals.weighted_squares[:, -1]
        forms = pyramid.energies(residuals, self.metric) - diagonals
        least_variance: FloatArray | float = 0.0
        if self.uneven is not None:
            slopes = self.model.sums(residuals, self.uneven.regressors, 2)
            least_variance = self.uneven.variance(slopes, self.model.sums(residuals, self.uneven.own_pairs, 4))
        return self.null.standardise(forms, residuals.powers, least_variance, whole_variance)


def _geometry(
    section: Section, grids: Grids, variance: FloatArray, basis: FloatArray
) -> tuple[FloatArray, NodeMetric, NullMoments, UnevenNoise | None]:
    """First come the columns of a :class:`ResidualModel`: v, each level's diagonal, and one for the whole variance."""
    noise_basis = basis if basis.shape[1] > 1 else basis[:, :0]
    pyramid, spots = grids.pyramid, SpotWeights.of(grids.pyramid, variance, basis, noise_basis)
    columns = np.empty((len(pyramid.levels) + 2, len(variance)), np.float32)
    levels = section.map(
        lambda number: level_traces(pyramid, number, spots, grids.samples[number], diagonal=columns[number + 1]),
        range(len(pyramid.levels)),
    )
    # Times r**2, these sum to the most variance that the finest level could find: it makes a share of it.
    near = levels[0].neighbor_weight
    assert near is not None
    columns[0] = spots.variance
    np.divide(near / (near @ spots.variance), np.maximum(spots.variance, variance.mean() / 20), out=columns[-1])
    leverage = variance * np.einsum("ik,ik->i", basis, basis)
    null = NullMoments.of(levels, variance, leverage, variance.sum())
    uneven = UnevenNoise.of(null, noise_basis, leverage) if noise_basis.size else None
    return columns, grids.flat.metric(levels), null, uneven
