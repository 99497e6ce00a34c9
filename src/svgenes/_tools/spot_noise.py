"""How one gene's values scatter around its local level: as counts do, or evenly."""

from dataclasses import dataclass

import numpy as np

from svgenes._types import Array, FloatArray

N_LEVELS = 16
# From -1 to 1, and closest around the typical level, where a spot's call is decided.
_STEPS = np.r_[-(np.linspace(1, 0, N_LEVELS // 2)[:-1] ** 1.5), np.linspace(0, 1, N_LEVELS // 2 + 1) ** 1.5]
# The Poisson limit, as nearly as single precision allows.
_LEAST_DISPERSION = 1e-3
_DEEPEST_FALL = 30


@dataclass(frozen=True, eq=False)
class CountNoise:
    """A mean m of level x exposure, and the variance ``quantum * m + dispersion * m**2`` of a negative binomial."""

    values: FloatArray
    exposure: FloatArray
    #: What one molecule adds to a value.
    quantum: float
    dispersion: float

    @classmethod
    def of(cls, values: FloatArray, exposure: FloatArray) -> "CountNoise":
        """Before any fit."""
        quantum = 1.0
        if (values != np.rint(values)).any():
            mean, seen = exposure * values.sum() / exposure.sum(), values[values > 0]
            # Values without zeros, such as intensities, are far from their single molecules.
            graininess = max(np.sqrt(1 - len(seen) / len(values)), 0.05)
            quantum = graininess * min(np.quantile(seen, 0.25), ((values - mean) ** 2).sum() / mean.sum())
        return cls(values, exposure, max(quantum, 1e-6 * values.mean()), 1.0)

    def around(self, level: FloatArray | float) -> "CountNoise":
        """With the dispersion that the values have around these levels."""
        mean, dispersion = level * self.exposure, self.dispersion
        squares, excess = mean * mean, (self.values - mean) ** 2 - self.quantum * mean
        for _ in range(3):
            weights = 1 / (self.quantum + dispersion * mean) ** 2
            dispersion = max(float(weights @ excess / (weights @ squares)), _LEAST_DISPERSION)
        return CountNoise(self.values, self.exposure, self.quantum, dispersion)

    def typical(self, level: float) -> float:
        """The level to compare with, which for a gene absent from most of the tissue is not quite zero."""
        return max(level, self.values.sum() / self.exposure.sum() / _DEEPEST_FALL)

    def levels(self, typical: float, low: float, high: float) -> FloatArray:
        """The levels that a piece may have."""
        fall, rise = np.clip(typical / max(low, 1e-300), 2, _DEEPEST_FALL), max(high / typical, 2)
        return typical * np.where(_STEPS < 0, fall, rise) ** _STEPS

    def shifted(self, level: float, fold: float, side: int) -> float:
        """The level that is ``fold`` times higher, or for ``side=-1`` lower."""
        return level * fold**side

    def log_likelihood(self, levels: FloatArray) -> Array:
        """Levels x spots, each spot's up to a constant."""
        counts, odds = (self.values / self.quantum).astype(np.float32), levels * self.dispersion / self.quantum
        means = np.multiply.outer(odds.astype(np.float32), self.exposure.astype(np.float32))
        # In this form large values lose no digits.
        logs = np.log1p(1 / means)
        logs *= -counts
        logs -= np.log1p(means, out=means) * np.float32(1 / self.dispersion)
        return logs

    def residuals(self, level: float) -> FloatArray:
        """Each spot's excess over a level, weighted by its precision."""
        mean = level * self.exposure
        return (self.values - mean) / (self.quantum + self.dispersion * mean)


@dataclass(frozen=True, eq=False)
class EvenNoise:
    """Normal noise of one variance. A value is the sum of ``exposure`` spots."""

    values: FloatArray
    exposure: FloatArray
    variance: float = 1.0

    def around(self, level: FloatArray | float) -> "EvenNoise":
        """With the variance that the values have around these levels."""
        means = self.values / self.exposure
        variance = max(np.mean(self.exposure * (means - level) ** 2), 1e-6 * means.var())
        return EvenNoise(self.values, self.exposure, float(variance))

    def typical(self, level: float) -> float:
        """The level to compare with."""
        return level

    def levels(self, typical: float, low: float, high: float) -> FloatArray:
        """The levels that a piece may have."""
        reach = np.where(_STEPS < 0, typical - low, high - typical)
        return typical + _STEPS * np.maximum(reach, np.sqrt(self.variance))

    def shifted(self, level: float, fold: float, side: int) -> float:
        """Such values have no fold change; ``fold - 1`` standard deviations of the noise stand for it."""
        return level + side * (fold - 1) * np.sqrt(self.variance)

    def log_likelihood(self, levels: FloatArray) -> Array:
        """Levels x spots, each spot's up to a constant."""
        gaps = np.subtract.outer(levels, self.values / self.exposure).astype(np.float32)
        return (gaps * np.sqrt(self.exposure / (2 * self.variance)).astype(np.float32)) ** 2 * np.float32(-1)

    def residuals(self, level: float) -> FloatArray:
        """Each spot's excess over a level."""
        return self.values - level * self.exposure


Noise = CountNoise | EvenNoise
