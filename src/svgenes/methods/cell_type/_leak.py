"""How many molecules pass from each cell type to each other, from how cells resemble their neighbours.

A cell of type k gets ``rates[k, s] * reach[r]`` of the molecules of its r-th nearest neighbour, if that is of type s.
Only a resemblance that follows the neighbours counts, so two types that are merely alike exchange nothing.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from svgenes._types import FloatArray, IntArray

#: The ring of each of a cell's nearest neighbours. Those of one ring have the same reach. Where the table holds a
#: sample of the cells, the outer ones stand for the nearer cells that it lacks.
RINGS = np.repeat(np.arange(5), [1, 2, 4, 9, 24])
#: A cell with more foreign molecules than this would have got another label.
_MOST_CONTAMINATION = 0.45
_ROUNDS = 4
#: How far a pair of types may differ from the common rate, as a share of it.
_PAIR_SPREAD = 0.7
_LEAST_Z = 2.5
#: The most by which the slope on the neighbours is taken to understate a rate.
_MOST_MISSED = 3
_CELLS_PER_RUN = 6


@dataclass(frozen=True, eq=False)
class Sampled:
    """Some cells of one type."""

    #: Cells x genes: counts less the type's profile times the cell's total; and each gene's weight.
    excess: FloatArray
    weights: FloatArray
    totals: FloatArray
    #: Cells x neighbours.
    neighbor_types: IntArray
    #: How deeply each cell's neighbours are read, relative to their types. Single totals would not do: they hold the
    #: very molecules that moved.
    depth: FloatArray


@dataclass(frozen=True, eq=False)
class Leak:
    """A section's spill-over."""

    #: Per neighbour, summing to one.
    reach: FloatArray
    #: Receiving types x sources. The diagonal holds the common rate.
    rates: FloatArray
    #: Receiving types x sources: the share of a type's counts that each made. Rows sum to one.
    mixing: FloatArray

    @property
    def common_rate(self) -> float:
        """The share of its molecules that the average cell loses."""
        return float(self.rates.diagonal().max())

    @classmethod
    def none(cls, n_types: int) -> "Leak":
        """Every molecule is in its own cell."""
        return cls(np.ones(1), np.zeros((n_types, n_types)), np.eye(n_types))

    @classmethod
    def of(cls, samples: dict[int, Sampled], profiles: FloatArray, mean_totals: FloatArray) -> "Leak":
        """``profiles`` are genes x types, as observed."""
        n_types, rings = profiles.shape[1], RINGS[: max(own.neighbor_types.shape[1] for own in samples.values())]
        leak = cls.none(n_types)
        exposures = {type_: _Exposure.of(own, type_, rings, mean_totals) for type_, own in samples.items()}
        # The molecules that move have their source's pure profile, which is known only once the leak is.
        for _ in range(_ROUNDS):
            pure = profiles @ np.linalg.inv(leak.mixing).T
            fits = {type_: exposure.against(pure - profiles[:, [type_]]) for type_, exposure in exposures.items()}
            by_ring = _by_ring(list(fits.values()))
            if not (common := min(by_ring.sum(), 1)):
                break
            by_ring /= by_ring.sum()
            rates, shares = np.full((n_types, n_types), common), np.zeros((n_types, n_types))
            for type_, fit in fits.items():
                exposure = exposures[type_]
                found, around = fit.by_source(by_ring, common), by_ring @ exposure.mean + 1e-12
                # The slope is too flat where the table lacks many of the cells that a cell touched.
                found = np.clip(fit.least_shares(exposure.sampled.totals) / around, found, _MOST_MISSED * found)
                rates[type_, exposure.sources], shares[type_, exposure.sources] = found, found * around
            cut = _MOST_CONTAMINATION / np.maximum(shares.sum(axis=1, keepdims=True), _MOST_CONTAMINATION)
            mixing = shares * cut + np.diag(1 - (shares * cut).sum(axis=1))
            leak = cls((by_ring / np.bincount(rings))[rings], rates * cut, mixing)
        return leak


@dataclass(frozen=True, eq=False)
class _Exposure:
    sampled: Sampled
    sources: IntArray
    #: Rings x sources: neighbours' molecules per molecule of the type; and by cell, the excess over that.
    mean: FloatArray
    excess: FloatArray

    @classmethod
    def of(cls, sampled: Sampled, type_: int, rings: IntArray, mean_totals: FloatArray) -> "_Exposure":
        sources, n_cells = np.setdiff1d(sampled.neighbor_types, type_), len(sampled.depth)
        amounts = np.zeros((n_cells, rings[-1] + 1, len(mean_totals)))
        where = np.arange(n_cells)[:, None], rings, sampled.neighbor_types
        np.add.at(amounts, where, 1 / np.bincount(rings)[rings])
        amounts = (amounts * mean_totals)[:, :, sources]
        mean = np.average(amounts, axis=0, weights=sampled.depth)
        return cls(sampled, sources, mean / mean_totals[type_], (amounts - mean) * sampled.depth[:, None, None])

    def against(self, departures: FloatArray) -> "_Regression":
        departures, sampled = departures[:, self.sources], self.sampled
        weighted = departures * sampled.weights[:, None]
        gram, along = departures.T @ weighted, sampled.excess @ weighted.astype(np.float32)
        # The weights allow for counting noise alone; cells also differ in how much they pick up.
        precision = 1 / sampled.depth
        noise = precision @ along**2 / np.maximum(len(along) * gram.diagonal(), 1e-300)
        return _Regression(self.excess, gram, along, precision / (noise.mean() + 1e-12 if noise.size else 1))


@dataclass(frozen=True, eq=False)
class _Regression:
    """One type's counts on its neighbours' molecules, by weighted least squares over cells and genes."""

    exposure: FloatArray
    #: The weighted products of the sources' departures from the type: with each other, and with each cell's counts.
    gram: FloatArray
    along: FloatArray
    precision: FloatArray

    def by_source(self, by_ring: FloatArray, common: float) -> FloatArray:
        exposure = by_ring @ self.exposure
        weighted = exposure * self.precision[:, None]
        information, prior = self.gram * (exposure.T @ weighted), (_PAIR_SPREAD * common) ** -2
        score = (weighted * self.along).sum(axis=0) + prior * common
        return np.clip(np.linalg.solve(information + prior * np.eye(len(score)), score), 0, 1)

    def least_shares(self, totals: FloatArray) -> FloatArray:
        """Per source, how much less than the average the cleanest runs of cells hold, beyond noise."""
        starts = np.arange(0, len(totals) - _CELLS_PER_RUN + 1, _CELLS_PER_RUN)
        inverse, molecules = np.linalg.pinv(self.gram, hermitian=True), np.add.reduceat(totals, starts) + 1e-12
        amounts = np.add.reduceat(self.along, starts) @ inverse / molecules[:, None]
        noise = inverse.diagonal() * np.mean(1 / molecules)
        return np.sqrt(np.maximum(np.quantile(amounts, 0.05, axis=0).clip(max=0) ** 2 - 2**2 * noise, 0))


def _by_ring(fits: list[_Regression]) -> FloatArray:
    """The rate from each ring, for all types together; zeros if that is within chance."""
    information = sum(
        np.tensordot(fit.exposure * fit.precision[:, None, None], fit.exposure @ fit.gram, ([0, 2], [0, 2]))
        for fit in fits
    )
    score = np.sum([np.einsum("i,irs,is->r", fit.precision, fit.exposure, fit.along) for fit in fits], axis=0)
    # Rates lie below one, which settles those that the data leave open.
    root = np.linalg.cholesky(information + 4 * np.eye(len(score)))
    rates = optimize.nnls(root.T, np.linalg.solve(root, score))[0]
    # A ring that brings next to nothing is not worth following.
    return rates * (rates @ score > _LEAST_Z**2) * (rates > 0.03 * rates.sum())
