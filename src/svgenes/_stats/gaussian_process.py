"""The Gaussian likelihood of many genes under one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from svgenes._stats.search import RatioGrid, value_at
from svgenes._stats.spectrum import Spectrum
from svgenes._types import FloatArray


class Profile(NamedTuple):
    """Per gene, or per gene and ratio."""

    #: The log-likelihood, less that of independent noise.
    log_ratio: FloatArray
    #: The kernel's variance over that of the noise.
    ratio: FloatArray
    noise: FloatArray

    @classmethod
    def joined(cls, parts: "Sequence[Profile]") -> "Profile":
        """Of profiles by gene and ratio: the genes of all parts, one after another."""
        log_ratio, ratio, noise = zip(*parts)
        return cls(np.vstack(log_ratio), ratio[0], np.vstack(noise))


@dataclass(frozen=True, eq=False)
class GaussianModel:
    """``y ~ N(mean, noise * (I + ratio * K))``, with the mean and the noise at their best for each ratio."""

    spectrum: Spectrum
    grid: RatioGrid
    #: For each ratio, the inverse covariance is this multiple of the identity, 1 or 0, less the projections on the
    #: eigenvectors times their ``shrinkage``, which is eigenvectors x ratios.
    identity: FloatArray
    shrinkage: FloatArray
    #: That times each eigenvector's part in the constant.
    mean_shrinkage: FloatArray
    log_determinant: FloatArray
    #: The information on the mean, relative to that under independence.
    mean_information: FloatArray

    @classmethod
    def of(cls, spectrum: Spectrum) -> "GaussianModel":
        """Cover the ratios from far too small to detect up to SpatialDE's limit, e^10."""
        values = spectrum.values
        most = min(np.exp(10), 1e7 / values.max())
        grid = RatioGrid.spanning(0.02 / np.linalg.norm(values), most, 32, spectrum.typical)
        gain = np.outer(values, grid.ratios)
        shrinkage = gain / (1 + gain)
        mean_information = 1 - spectrum.constant**2 @ shrinkage
        # Where the eigenvectors are complete and leave little of a gene, a difference would lose it to rounding.
        identity = 1.0 * ((grid.ratios < 1) | (len(values) < spectrum.n_spots))
        shrinkage += identity - 1
        stored = map(spectrum.stored, (shrinkage, spectrum.constant[:, None] * shrinkage))
        return cls(spectrum, grid, identity, next(stored), next(stored), np.log1p(gain).sum(axis=0), mean_information)

    def profile(self, rotated: FloatArray, squares: FloatArray) -> Profile:
        """At every ratio of the grid, from the rotation and the sum of squares of centred values."""
        n_spots = self.spectrum.n_spots
        residual = np.outer(squares, self.identity) - np.square(rotated) @ self.shrinkage
        residual -= (rotated @ self.mean_shrinkage) ** 2 / self.mean_information
        share = np.maximum(residual / squares[:, None], 1e-7)
        log_ratio = -(n_spots * np.log(share) + self.log_determinant) / 2
        return Profile(log_ratio, self.grid.ratios, share * squares[:, None] / n_spots)

    def best(self, profile: Profile) -> Profile:
        """At each gene's best ratio."""
        log_ratio, index = self.grid.maximise(profile.log_ratio)
        if not self.spectrum.is_small:  # Rounding errors must not pass for a fit.
            log_ratio, index = (each * (log_ratio > 1e-6 * self.spectrum.n_spots) for each in (log_ratio, index))
        return Profile(log_ratio, self.grid.ratio_at(index), value_at(profile.noise, index))
