"""How much of each cell type's profile a spot holds, judged by the genes that have no pattern of their own.

This is a size factor with one number for each type. The estimate is linear in the counts and all but unbiased, so what
it leaves has a mean of zero however the foreign molecules got there.
"""

from dataclasses import dataclass

import numpy as np

from svgenes._types import FloatArray

_ROUNDS = 4
_MAX_DIRECTIONS = 48
#: A direction is followed once its expected chi-square, over all the spots, exceeds this.
_NOTICEABLE = 30
#: Keeps a gene that was hardly seen from getting all the weight; a share of the mean gene's level.
_LEAST_LEVEL = 0.01


def most_directions(n_genes: int) -> int:
    """How many sources a panel can tell apart. A small one must keep most of its freedom for the patterns."""
    return min(n_genes // 4, _MAX_DIRECTIONS)


@dataclass(frozen=True, eq=False)
class Unmixing:
    """Fits counts as a size times the ``own`` profile, plus amounts of a few directions that lead away from it."""

    #: Per reference gene, one over its variance per molecule.
    weights: FloatArray
    #: Genes x (1 + directions): counts times this are a spot's size and its amounts.
    estimator: FloatArray
    #: Sources x directions: a gene's departures from ``own`` in the sources, times this, are its directions.
    loadings: FloatArray
    #: Genes x (1 + directions): ``own``, then the directions.
    basis: FloatArray

    @classmethod
    def of(cls, patches: FloatArray, own: FloatArray, departures: FloatArray, spread: FloatArray) -> "Unmixing":
        """From patches x genes of counts, genes x sources of ``departures``, and how far each source's share varies."""
        sizes = patches.sum(axis=1) / own.sum()
        level = own + _LEAST_LEVEL * own.mean()
        noise, is_common = np.maximum(sizes, sizes.mean() / 10)[:, None] * level, own >= np.median(own[own > 0])
        weights = 1 / level
        for _ in range(_ROUNDS):
            fit = cls._weighted(weights, own, departures, spread, _NOTICEABLE / sizes.sum())
            free = 1 - np.minimum(np.vecdot(fit.estimator, fit.basis), 0.8)
            scatter = (fit.residuals(patches) ** 2 / noise).mean(axis=0) / free
            least, typical = np.quantile(scatter[is_common], [0.25, 0.5]) + 1e-12
            # A gene that steers the fit hides part of its own pattern. One that stands out is all but ignored.
            scatter = least + np.maximum(scatter - least, 0) / free
            weights = 1 / (level * scatter * np.maximum(scatter / typical, 1))
        return cls._weighted(weights, own, departures, spread, _NOTICEABLE / sizes.sum())

    @classmethod
    def _weighted(
        cls, weights: FloatArray, own: FloatArray, departures: FloatArray, spread: FloatArray, ridge: float
    ) -> "Unmixing":
        sizing = weights * own / (weights @ own**2)
        apart = (departures - np.outer(own, sizing @ departures)) * spread
        strength, turn = np.linalg.eigh(apart.T @ (apart * weights[:, None]))
        kept = np.flatnonzero(strength > ridge / 4)[::-1][: most_directions(len(own))]
        amounts = weights[:, None] * apart @ turn[:, kept] / (strength[kept] + ridge)
        loadings = spread[:, None] * turn[:, kept]
        directions = departures @ loadings
        return cls(weights, np.c_[sizing - amounts @ (sizing @ directions), amounts], loadings, np.c_[own, directions])

    def residuals(self, counts: FloatArray) -> FloatArray:
        """What the fit leaves of spots x genes."""
        return counts - counts @ self.estimator @ self.basis.T
