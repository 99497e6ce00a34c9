"""Score residuals of sparse genes, and sums of their powers, without visiting the zeros.

A count has mean lambda s and variance lambda s (1 + c s). With w = 1 / (1 + c s), v = w s and covariates Q such that
Q' V Q = I, the residuals are r = w y - v Q beta, where beta = Q' (w y): a sparse part less a part of low rank.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from svgenes._runtime.intrinsics import add_scaled, prefetch, registers
from svgenes._runtime.jit import kernel
from svgenes._stats.blocks import dense_block, kernel_arrays, with_values
from svgenes._stats.design import orthonormal_basis
from svgenes._types import Block, BoolArray, FloatArray, IntArray

#: The powers of the residuals that are summed.
POWERS = (2, 3, 4, 6)
# With covariates, a sample of spots stands for a gene's zeros. The zeros of denser genes matter more, and are listed.
_DENSE_SHARE = 0.25
_SAMPLE_SIZE = 128
_LANES = 16
_AHEAD = 32
_ROWS_IN_CACHE = 512


def dispersions(block: Block, size: FloatArray, sum_of_squares: float) -> FloatArray:
    """Each gene's c by moments, given size factors with mean one and the sum of their squares."""
    sums = np.zeros((3, block.shape[1]))
    _count_moments(*kernel_arrays(block), size, sums)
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
    """Some genes' residuals: the weights times their columns of a block, less v Q ``coefficients`` everywhere."""

    block: Block
    genes: IntArray
    weights: FloatArray
    coefficients: FloatArray
    #: The weighted mean, sum(w y) / sum(v).
    mean: FloatArray
    #: Genes x ``POWERS``.
    powers: FloatArray
    #: Genes x the model's ``factors``: the sum of each times r**2.
    weighted_squares: FloatArray
    #: Whether nothing but rounding error is left.
    is_flat: BoolArray
    #: With covariates: r**2 at the block's entries, and at genes x the sampled spots where the block has none.
    squares: FloatArray | None = None
    sampled_squares: FloatArray | None = None

    def sparse_part(self) -> Block:
        """Spots x genes of w y."""
        own = self.block[:, self.genes]
        return with_values(own, own.data * self.weights[own.indices])


@dataclass(frozen=True, eq=False)
class ResidualModel:
    """What genes with the same c share.

    Sums of r**2 are exact. So are the higher powers, unless there are covariates and a sample stands for the zeros.
    """

    weights: FloatArray
    #: Spots x (v, factors), in single precision and side by side, so that a spot is one read from memory. Further rows
    #: let ``_LANES`` numbers be read from anywhere.
    table: FloatArray
    #: Q's constant, and the whole of Q if it has further columns.
    constant: float
    basis: FloatArray | None
    #: Q' V diag(factor) V Q for a factor of ones, then for each of the others.
    shared_squares: FloatArray
    #: The sums of v to each of ``POWERS``.
    variance_powers: FloatArray
    sample: IntArray

    @classmethod
    def of(cls, weights: FloatArray, basis: FloatArray, columns: FloatArray, order: IntArray) -> "ResidualModel":
        """``columns`` holds v and then the factors, in single precision and listed in ``order``.

        The sample is spread evenly along that order. The weights must be exact in single precision too.
        """
        size = min(_SAMPLE_SIZE, len(order))
        sample = order[(2 * np.arange(size) + 1) * len(order) // (2 * size)]
        table, sums = np.empty((len(order) + _LANES, len(columns)), np.float32), np.zeros(len(columns))
        table[len(order) :] = 0
        powers = np.array(_fill_table(columns, order.astype(np.int64, copy=False).view(np.uint64), table, sums))
        constant, weights = float(basis[0, 0]), weights.astype(np.float32, copy=False)
        if basis.shape[1] == 1:
            shared = np.r_[powers[0], sums[1:]][:, None, None] * constant**2
            return cls(weights, table, constant, None, shared, powers, sample)
        fitted = basis.take(order, axis=0) * columns[0][:, None]
        shared = np.array([fitted.T @ fitted, *((fitted.T * factor) @ fitted for factor in columns[1:])])
        return cls(weights, table, constant, basis, shared, powers, sample)

    def residuals(self, block: Block, genes: IntArray) -> Residuals:
        """Fit these columns of a block."""
        (n_spots, _), n_genes, squares, sampled_squares = block.shape, len(genes), None, None
        if self.basis is not None:
            block, genes = _with_zeros_of_dense_genes(block[:, genes]), np.arange(n_genes)
            squares = np.empty(block.nnz)
        coefficients = np.zeros((n_genes, self.shared_squares.shape[1]))
        powers, listed_fit = np.zeros((2, n_genes, len(POWERS)))
        weighted = np.zeros((n_genes, self.table.shape[1] + _LANES))
        model = self.weights, self.table, self.constant, self.basis
        _fit(*kernel_arrays(block), genes, *model, coefficients, powers, listed_fit, weighted, squares)

        mean, has_zeros = coefficients[:, 0] * self.constant, np.diff(block.indptr)[genes] < n_spots
        shared = np.einsum("fgk,gk->gf", coefficients @ self.shared_squares, coefficients)
        if self.basis is None:
            squared, cubed = mean * mean, -mean * mean * mean
            at_zeros = np.column_stack([squared, cubed, squared**2, cubed**2]) * self.variance_powers - listed_fit
        else:
            sampled = -coefficients @ (self.basis[self.sample].T * self.table[self.sample, 0])
            sampled *= with_values(block, np.ones(block.nnz))[self.sample].T.toarray() == 0
            sampled_squares = sampled * sampled
            cubes = sampled_squares * sampled
            higher = [cubes.sum(axis=1), np.vecdot(sampled_squares, sampled_squares), np.vecdot(cubes, cubes)]
            at_zeros = np.c_[shared[:, 0] - listed_fit[:, 0], np.transpose(higher) * n_spots / len(self.sample)]
        powers += at_zeros * has_zeros[:, None]
        weighted = weighted[:, 1 : shared.shape[1]] + shared[:, 1:] * has_zeros[:, None]
        is_flat = powers[:, 0] <= 1e-12 * shared[:, 0]
        return Residuals(
            block, genes, self.weights, coefficients, mean, powers, weighted, is_flat, squares, sampled_squares
        )

    def sums(self, residuals: Residuals, columns: FloatArray, power: int) -> FloatArray:
        """Genes x columns: the sum over spots of each column times an even power of r. Only with covariates."""
        assert residuals.squares is not None and residuals.sampled_squares is not None
        listed = with_values(residuals.block, residuals.squares ** (power // 2)).T @ columns
        sampled = residuals.sampled_squares ** (power // 2) @ columns[self.sample]
        return listed + sampled * len(columns) / len(self.sample)


def _with_zeros_of_dense_genes(block: Block) -> Block:
    n_spots, lengths = block.shape[0], np.diff(block.indptr)
    is_dense = (lengths > _DENSE_SHARE * n_spots) & (lengths < n_spots)
    if not is_dense.any():
        return block
    joined = sparse.hstack([block[:, ~is_dense], dense_block(block[:, is_dense].toarray())], format="csc")
    return joined[:, np.argsort(np.argsort(is_dense, kind="stable"))]


@kernel(strict=True)  # Vector lanes only slow down these scattered reads.
def _count_moments(indptr: IntArray, indices: IntArray, data: FloatArray, size: FloatArray, sums: FloatArray) -> None:
    for gene in range(len(indptr) - 1):
        total = squares = along = 0.0
        for entry in range(indptr[gene], indptr[gene + 1]):
            total += data[entry]
            squares += data[entry] * data[entry]
            along += data[entry] * size[indices[entry]]
        sums[0, gene], sums[1, gene], sums[2, gene] = total, squares, along


@kernel
def _fill_table(columns: FloatArray, order: IntArray, table: FloatArray, sums: FloatArray) -> tuple[float, ...]:
    """Also sum each column times v**2, and return the sums of v to each of ``POWERS``."""
    v2 = v3 = v4 = v6 = 0.0
    for start in range(0, len(order), _ROWS_IN_CACHE):
        stop = start + _ROWS_IN_CACHE if start + _ROWS_IN_CACHE < len(order) else len(order)
        for place in range(np.uint64(start), np.uint64(stop)):
            if place + _AHEAD < len(order):
                prefetch(table, np.int64(order[place + np.uint64(_AHEAD)]) * len(columns))
            for column in range(len(columns)):
                table[order[place], column] = columns[column, place]
            v = np.float64(columns[0, place])
            v2, v3, v4, v6 = v2 + v * v, v3 + v * v * v, v4 + v * v * v * v, v6 + v * v * v * v * v * v
        for column in range(len(columns)):
            total = 0.0
            for place in range(np.uint64(start), np.uint64(stop)):
                total += np.float64(columns[0, place]) * columns[0, place] * columns[column, place]
            sums[column] += total
    return v2, v3, v4, v6


@kernel(strict=True)
def _fit(
    indptr: IntArray,
    spots: IntArray,
    data: FloatArray,
    genes: IntArray,
    weights: FloatArray,
    table: FloatArray,
    constant: float,
    basis: FloatArray | None,
    coefficients: FloatArray,
    powers: FloatArray,
    listed_fit: FloatArray,
    weighted: FloatArray,
    squares: FloatArray | None,
) -> None:
    """Over a gene's entries, sum the powers of r, those of r at a zero, and the table times the squares' difference."""
    width, sums = table.shape[1], registers(_LANES)
    for row in range(len(genes)):
        start, stop, total = indptr[genes[row]], indptr[genes[row] + 1], 0.0
        for entry in range(start, stop):
            value = data[entry] * weights[spots[entry]]
            total += value
            if basis is not None:
                for k in range(1, basis.shape[1]):
                    coefficients[row, k] += value * basis[spots[entry], k]
        coefficients[row, 0] = total * constant
        # The caller adds the fitted part at every spot, unless the gene has no zeros and the two would only cancel.
        mean, has_zeros = total * constant * constant, 1.0 if stop - start < len(weights) else 0.0
        for column in range(0, width, _LANES):
            r2 = r3 = r4 = r6 = f2 = f3 = f4 = f6 = 0.0
            for lane in range(_LANES):
                sums[lane] = 0.0
            for entry in range(start, stop):
                # Asking for the rows early halves the time on a large section.
                ahead = spots[entry + np.uint64(_AHEAD) if entry + np.uint64(_AHEAD) < stop else entry] * width
                prefetch(table, ahead)
                prefetch(table, ahead + _LANES - 1)
                spot, fitted = spots[entry], mean
                if basis is not None:
                    for k in range(1, basis.shape[1]):
                        fitted += coefficients[row, k] * basis[spot, k]
                fitted *= table[spot, 0]
                residual = data[entry] * weights[spot] - fitted
                square, fit_square = residual * residual, fitted * fitted
                cube, fit_cube = square * residual, fit_square * fitted
                r2, r3, r4, r6 = r2 + square, r3 + cube, r4 + square * square, r6 + cube * cube
                f2, f3, f4, f6 = f2 + fit_square, f3 - fit_cube, f4 + fit_square * fit_square, f6 + fit_cube * fit_cube
                add_scaled(sums, 0, square - has_zeros * fit_square, table, spot * width + column, _LANES)
                if squares is not None:
                    squares[entry] = square
            add_scaled(weighted, row * weighted.shape[1] + column, 1.0, sums, 0, _LANES)
            powers[row, 0], powers[row, 1], powers[row, 2], powers[row, 3] = r2, r3, r4, r6
            listed_fit[row, 0], listed_fit[row, 1], listed_fit[row, 2], listed_fit[row, 3] = f2, f3, f4, f6
