"""Score residuals of sparse genes, and sums of their powers, without visiting the zeros.

A count has mean lambda s and variance lambda s (1 + c s). With w = 1 / (1 + c s), v = w s and covariates Q such that
Q' V Q = I, the residuals are r = w y - v Q beta, where beta = Q' (w y): a sparse part less a part of low rank.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from svgenes._runtime.intrinsics import prefetch
from svgenes._runtime.jit import kernel
from svgenes._stats.design import orthonormal_basis
from svgenes._types import Block, BoolArray, FloatArray, IntArray

#: The powers of the residuals that are summed.
POWERS = (2, 3, 4, 6)
# Denser genes get a residual at every spot: their zeros matter, and their two parts can cancel badly.
_DENSE_SHARE = 0.25
_SAMPLE_SIZE = 128
_LANES = 4
_RUN = 128
_ROWS_IN_CACHE = 8192


def dispersions(block: Block, size: FloatArray, sum_of_squares: float) -> FloatArray:
    """Each gene's c by moments, given size factors with mean one and the sum of their squares."""
    sums = np.zeros((3, block.shape[1]))
    _count_moments(block.indptr.astype(np.uint64), block.indices.view(np.uint32), block.data, size, sums)
    total, squares, along = sums
    mean = total / len(size)
    return (squares / mean - 2 * along - len(size)) / sum_of_squares + mean


def weighted_basis(variance: FloatArray, covariates: FloatArray | None) -> FloatArray:
    """Q: a constant column, then columns that span the covariates with it."""
    total = variance.sum()
    constant = np.full((len(variance), 1), total**-0.5)
    if covariates is None:
        return constant
    root = np.sqrt(variance)[:, None]
    centred = (covariates - variance @ covariates / total) * root
    varies = np.linalg.norm(centred, axis=0) > 1e-8 * np.linalg.norm(covariates * root, axis=0)
    return np.ascontiguousarray(np.hstack([constant, orthonormal_basis(centred[:, varies]) / root]))


@dataclass(frozen=True, eq=False)
class Residuals:
    """Some genes' residuals: ``values`` at ``spots``, less v Q ``coefficients`` everywhere."""

    indptr: IntArray
    spots: IntArray
    values: FloatArray
    coefficients: FloatArray
    #: The weighted mean, sum(w y) / sum(v).
    mean: FloatArray
    #: Genes x ``POWERS``.
    powers: FloatArray
    #: Genes x the model's ``factors``: the sum of each times r**2.
    weighted_squares: FloatArray
    #: r**2 at the listed spots.
    squares: FloatArray
    #: Genes x the model's sample: r**2 at the spots that are not listed, else 0.
    sampled_squares: FloatArray
    #: Whether nothing but rounding error is left.
    is_flat: BoolArray

    def listed(self, values: FloatArray, n_spots: int) -> Block:
        """A block of these values at the listed spots."""
        layout = self.spots.view(np.int32), self.indptr.astype(np.int32)
        return sparse.csc_array((values, *layout), shape=(n_spots, len(self.mean)))


@dataclass(frozen=True, eq=False)
class ResidualModel:
    """What genes with the same c share.

    Sums of r**2 are exact. In higher powers the zeros of a sparse gene count for little, and a sample stands for them.
    """

    weights: FloatArray
    #: Spots x (v, factors), in single precision and side by side, so that a spot is one read from memory.
    table: FloatArray
    basis: FloatArray
    #: Q' V diag(factor) V Q for a factor of ones, then for each of the others.
    shared_squares: FloatArray
    sample: IntArray
    #: Each spot's place in ``sample``, or its length.
    slots: IntArray

    @classmethod
    def of(
        cls, weights: FloatArray, variance: FloatArray, basis: FloatArray, factors: list[FloatArray], order: IntArray
    ) -> "ResidualModel":
        """All but ``basis`` must be exact in single precision. The sample is spread evenly along ``order``."""
        size = min(_SAMPLE_SIZE, len(order))
        sample = order[(2 * np.arange(size) + 1) * len(order) // (2 * size)]
        fitted = basis * variance[:, None]
        shared = np.array([fitted.T @ fitted, *((fitted.T * factor) @ fitted for factor in factors)])
        slots = np.full(len(weights), len(sample), np.uint8)
        slots[sample] = np.arange(len(sample))
        columns = [variance, *factors]
        table = np.zeros((len(weights), len(columns) + -len(columns) % _LANES), np.float32)
        for start in range(0, len(table), _ROWS_IN_CACHE):
            rows = slice(start, start + _ROWS_IN_CACHE)
            for index, column in enumerate(columns):
                table[rows, index] = column[rows]
        return cls(weights.astype(np.float32), table, basis, shared, sample, slots)

    def residuals(self, block: Block, genes: IntArray) -> Residuals:
        """Fit these columns of a block."""
        n_spots, n_genes = block.shape[0], len(genes)
        starts, stops = block.indptr[genes].astype(np.uint64), block.indptr[genes + 1].astype(np.uint64)
        is_dense = stops - starts > _DENSE_SHARE * n_spots
        indptr = np.zeros(n_genes + 1, np.uint64)
        np.cumsum(np.where(is_dense, np.uint64(n_spots), stops - starts), out=indptr[1:])
        spots, values, squares = np.empty(indptr[-1], np.uint32), np.empty(indptr[-1]), np.empty(indptr[-1])
        coefficients, powers = np.zeros((n_genes, self.basis.shape[1])), np.zeros((n_genes, len(POWERS)))
        weighted, unlisted = np.zeros((n_genes, self.table.shape[1])), np.ones((n_genes, len(self.sample) + 1))
        _fit(
            starts, stops, block.indices.view(np.uint32), block.data, is_dense, self.weights, self.table, self.basis,
            self.slots, indptr, spots, values, squares, coefficients, powers, weighted, unlisted, np.empty(_RUN),
        )  # fmt: skip
        mean = coefficients[:, 0] * self.basis[0, 0]
        fitted = np.vecdot(coefficients @ self.shared_squares[0], coefficients)
        coefficients[is_dense] = 0
        shared = np.einsum("fgk,gk->gf", coefficients @ self.shared_squares, coefficients)
        sampled = -unlisted[:, :-1] * (coefficients @ (self.basis[self.sample].T * self.table[self.sample, 0]))
        second = sampled * sampled
        third, stands_for = second * sampled, n_spots / len(self.sample)
        powers[:, 0] += shared[:, 0]
        powers[:, 1] += stands_for * third.sum(axis=1)
        powers[:, 2] += stands_for * np.vecdot(second, second)
        powers[:, 3] += stands_for * np.vecdot(third, third)
        weighted = weighted[:, 1 : shared.shape[1]] + shared[:, 1:]
        is_flat = powers[:, 0] <= 1e-12 * fitted
        return Residuals(indptr, spots, values, coefficients, mean, powers, weighted, squares, second, is_flat)

    def sums(self, residuals: Residuals, columns: FloatArray, power: int) -> FloatArray:
        """Genes x columns: the sum over spots of each column times an even power of r."""
        listed = residuals.listed(residuals.squares ** (power // 2), len(columns)).T @ columns
        sampled = residuals.sampled_squares ** (power // 2) @ columns[self.sample]
        return listed + sampled * len(columns) / len(self.sample)


@kernel
def _count_moments(indptr: IntArray, indices: IntArray, data: FloatArray, size: FloatArray, sums: FloatArray) -> None:
    for gene in range(len(indptr) - 1):
        total = squares = along = 0.0
        for entry in range(indptr[gene], indptr[gene + 1]):
            total += data[entry]
            squares += data[entry] * data[entry]
            along += data[entry] * size[indices[entry]]
        sums[0, gene], sums[1, gene], sums[2, gene] = total, squares, along


@kernel(strict=True)  # Vector lanes only slow down these scattered reads.
def _fit(
    starts: IntArray,
    stops: IntArray,
    indices: IntArray,
    data: FloatArray,
    is_dense: BoolArray,
    weights: FloatArray,
    table: FloatArray,
    basis: FloatArray,
    slots: IntArray,
    indptr: IntArray,
    spots: IntArray,
    values: FloatArray,
    squares: FloatArray,
    coefficients: FloatArray,
    powers: FloatArray,
    weighted: FloatArray,
    unlisted: FloatArray,
    excesses: FloatArray,
) -> None:
    n_covariates, constant = basis.shape[1], basis[0, 0]
    for gene in range(len(starts)):
        first, last, dense, total = indptr[gene], indptr[gene + 1], is_dense[gene], 0.0
        if dense:
            for entry in range(first, last):
                spots[entry], values[entry] = entry - first, 0.0
        for entry in range(starts[gene], stops[gene]):
            spot = indices[entry]
            target, value = first + (np.uint64(spot) if dense else entry - starts[gene]), data[entry] * weights[spot]
            spots[target], values[target] = spot, value
            unlisted[gene, slots[spot]] = 0.0
            total += value
            for k in range(1, n_covariates):
                coefficients[gene, k] += value * basis[spot, k]
        coefficients[gene, 0] = total * constant

        mean, second, third, fourth, sixth = total * constant * constant, 0.0, 0.0, 0.0, 0.0
        for run in range(first, last, np.uint64(_RUN)):
            start = np.uint64(run)
            stop = min(start + np.uint64(_RUN), last)
            for entry in range(start, stop):
                # Asking for the next run's rows now halves the time on a large section.
                ahead = spots[min(entry + np.uint64(_RUN), last - np.uint64(1))] * table.shape[1]
                prefetch(table, ahead)
                prefetch(table, ahead + table.shape[1] - 1)
                spot, fitted = spots[entry], mean
                for k in range(1, n_covariates):
                    fitted += coefficients[gene, k] * basis[spot, k]
                fitted *= table[spot, 0]
                residual = values[entry] - fitted
                square = residual * residual
                if dense:
                    values[entry], fitted = residual, 0.0
                # The caller adds the square of the fitted part at every spot.
                excess = square - fitted * fitted
                squares[entry], excesses[entry - start] = square, excess
                second += excess
                third += square * residual
                fourth += square * square
                sixth += square * square * square
            # Four sums at a time stay in registers. That of the first column, v, is not used.
            for column in range(0, table.shape[1], _LANES):
                a = b = c = d = 0.0
                for entry in range(start, stop):
                    row, excess = table[spots[entry]], excesses[entry - start]
                    a += excess * row[column]
                    b += excess * row[column + 1]
                    c += excess * row[column + 2]
                    d += excess * row[column + 3]
                weighted[gene, column] += a
                weighted[gene, column + 1] += b
                weighted[gene, column + 2] += c
                weighted[gene, column + 3] += d
        powers[gene, 0], powers[gene, 1], powers[gene, 2], powers[gene, 3] = second, third, fourth, sixth
