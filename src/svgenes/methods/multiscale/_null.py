"""The null distribution of the levels' quadratic forms."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from svgenes._types import BoolArray, FloatArray
from svgenes.methods.multiscale._pyramid_traces import LevelMoments

#: Between the null statistics of two levels that follow each other; empirical.
ADJACENT_CORRELATION = 0.7


@dataclass(frozen=True, eq=False)
class Statistics:
    """Genes x levels, NaN where a level is dropped."""

    #: The quadratic form less its null mean, in null standard deviations.
    z: FloatArray
    skewness: FloatArray
    #: The variance of a pattern that would give z = 1 on average: in the values' squared unit, and as a share of the
    #: gene's whole residual variance.
    error: FloatArray
    share_error: FloatArray
    #: What the spots' products with themselves would add to z, had they been left in.
    diagonal: FloatArray

    @classmethod
    def blank(cls, *shape: int) -> "Statistics":
        return cls(*(np.full(shape, np.nan) for _ in fields(cls)))

    def put(self, where: object, part: "Statistics") -> None:
        for name, values in vars(part).items():
            getattr(self, name)[where] = values


@dataclass(frozen=True, eq=False)
class NullMoments:
    """The null distribution of each level's form, up to a gene's own sums of powers."""

    kept: BoolArray
    null_mean_factor: FloatArray
    pairs: FloatArray
    triangles: FloatArray
    cubes: FloatArray
    response: FloatArray
    trace: FloatArray
    #: Levels x W x W; see ``LevelMoments.noise_pairs``.
    noise_pairs: FloatArray
    #: The sums of v, v (1 - h) and v**2, and of what third powers are in proportion to.
    total: float
    free_total: float
    squares: float
    third_total: float

    @classmethod
    def of(
        cls, levels: Sequence[LevelMoments], variance: FloatArray, leverage: FloatArray, third_total: float
    ) -> "NullMoments":
        total, squares = variance.sum(), float(variance @ variance)
        names = ("null_mean_factor", "pairs", "triangles", "cubes", "response", "trace", "noise_pairs")
        stacked = {name: np.array([getattr(level, name) for level in levels]) for name in names}
        kept = _useful(levels, total**2 / squares)
        free_total = total - variance @ leverage
        return cls(kept, **stacked, total=total, free_total=free_total, squares=squares, third_total=third_total)

    def standardise(
        self, forms: FloatArray, powers: FloatArray, least_variance: FloatArray | float, whole_variance: FloatArray
    ) -> Statistics:
        """``forms`` are genes x levels, without their diagonal, and ``powers`` the sums of r**2, r**3, r**4, r**6."""
        m2, m3, m4, m6 = powers.T[:, :, None]
        variance = 2 * self.pairs * (m2**2 - m4) / (self.total**2 - self.squares) * (self.total / self.free_total) ** 2
        third = 8 * self.triangles * (m2 * m2 * m2 - 3 * m2 * m4 + 2 * m6) / self.total**3
        third += 4 * self.cubes * np.maximum(m3**2 - m6, 0) / self.third_total**2
        deviation = np.sqrt(np.where(self.kept & (variance > 0), np.maximum(variance, least_variance), np.nan))
        error = deviation / self.response
        z = (forms - self.null_mean_factor * m2 / self.free_total) / deviation
        skewness, diagonal = third / (variance * np.sqrt(variance)), self.trace / self.total * m2 / deviation
        return Statistics(z, skewness, error, error / whole_variance[:, None], diagonal)


def _useful(levels: Sequence[LevelMoments], n_effective: float) -> BoolArray:
    """Keep a level if enough spots carry it, and it is really coarser than the last one kept."""
    is_defined = np.array([level.pairs > 0 and level.response > 0 for level in levels])
    kept, last_rank = np.zeros(len(levels), bool), np.inf
    for number in np.flatnonzero(is_defined).tolist():
        level = levels[number]
        rank = level.trace**2 / level.pairs
        if level.trace**2 / level.diagonal_squares >= min(30, n_effective / 4) and rank < 0.8 * last_rank:
            kept[number], last_rank = True, rank
    return kept if kept.any() else is_defined & (np.cumsum(is_defined) == 1)
