"""A first approximation to SVCA's likelihood ratio: each spatial term alone, on what the intrinsic term leaves.

It takes a small part of the time of the whole model, and so tells at which genes and lengths that is worth fitting.
"""

from dataclasses import dataclass

import numpy as np

from svgenes._stats.gaussian_process import GaussianModel, Profile
from svgenes._stats.search import RatioGrid
from svgenes._stats.split import Rotation, Split
from svgenes._types import FloatArray, IntArray
from svgenes.methods.gaussian_process._variance_components import Components

#: The two terms explain much the same, so the weaker adds only this share of its own ratio; it fits real genes best.
_SECOND_SHARE = 0.3


@dataclass(frozen=True, eq=False)
class SingleTerms:
    """At one length. Arrays run over the grid of the intrinsic ratio a first."""

    environment: GaussianModel
    #: For each of that model's ratios, what the intrinsic term takes from its log-determinant.
    overlap: FloatArray
    interaction_grid: RatioGrid
    interaction_size: float
    #: The product with ZF.
    neighbors: Rotation
    #: The spectrum of its Gram matrix, once the intrinsic term has joined the covariance.
    values: FloatArray
    vectors: FloatArray

    @classmethod
    def of(cls, environment: GaussianModel, whole: Components, shapes: FloatArray) -> "SingleTerms":
        """Take the two models of one kernel, and the shapes of the split genes."""
        spectrum, intrinsic, rotated = whole.spectrum, whole.intrinsic, whole.rotated_features
        a, sizes = intrinsic.grid.ratios[:, None], intrinsic.sizes
        # At the whole model's ratios b, with the intrinsic variance held as the noise shrinks; then interpolated.
        grams, grid = np.tensordot(whole.mixing, whole.grams, 1), whole.environment_grid
        shared = np.linalg.eigvalsh(grams[:, 0]).clip(0) * (1 + grid.ratios * spectrum.gower)[:, None]
        joint, nodes = np.log1p(a[..., None] * shared).sum(axis=2), np.log1p(environment.grid.ratios * grid.typical)
        overlap = np.array([np.interp(nodes, grid.nodes, row[0] - row) for row in joint])
        _, cross, gram = grams[0]
        values, vectors = np.linalg.eigh(gram - cross @ ((a / (1 + a * sizes))[..., None] * cross))
        neighbors = Rotation.onto(spectrum.expand(rotated.T * spectrum.values).T - intrinsic.features, shapes)
        size = whole.interaction_size / (spectrum.n_spots - 1)
        return cls(environment, overlap, whole.interaction_grid, size, neighbors, np.maximum(values, 0), vectors)

    def fit(
        self, profile: Profile, residuals: Split, on_own: FloatArray, squares: FloatArray, a_index: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        """The log-likelihood ratio, and the two terms' variances over that of the noise, as genes x 2.

        The arguments are the residuals' profile under ``environment``, the residuals, their products with the
        gene's own part of F, their sums of squares, and the ratio a that is nearest to each gene's.
        """
        spectrum, c = self.environment.spectrum, self.interaction_grid.ratios
        first = self.environment.best(profile._replace(log_ratio=profile.log_ratio + self.overlap[a_index] / 2))
        # At a long length Z is close to minus the identity, and the gene's own part would explain the gene.
        on_neighbors = self.neighbors(residuals) + (1 - spectrum.gower) * on_own
        gain = self.values[..., None] * c
        explained = ((on_neighbors @ self.vectors) ** 2 @ (c / (1 + gain)))[a_index, np.arange(len(a_index))]
        deviance = spectrum.n_spots * np.log(np.maximum(1 - explained / squares[:, None], 1e-7))
        second, index = self.interaction_grid.maximise((deviance + np.log1p(gain).sum(axis=1)[a_index]) / -2)
        variances = np.c_[first.ratio * spectrum.gower, self.interaction_grid.ratio_at(index) * self.interaction_size]
        shares = np.where((first.log_ratio >= second)[:, None], [1, _SECOND_SHARE], [_SECOND_SHARE, 1])
        return np.vecdot(shares, np.c_[first.log_ratio, second]), np.maximum(shares * variances, 0)
