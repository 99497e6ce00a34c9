"""Design matrices, and the linear algebra of regressions on them."""

from functools import reduce

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray

#: The most products of two columns, over all spots, that a design keeps in memory.
_MAX_PRODUCTS = 2**25


def orthonormal_basis(columns: FloatArray, *, tolerance: float = 1e-8) -> FloatArray:
    """Orthonormal columns with the same span, without the directions that are zero or redundant."""
    norms = np.linalg.norm(columns, axis=0)
    if not norms.any():
        return columns[:, :0]
    basis, singular, _ = np.linalg.svd(columns[:, norms > 0] / norms[norms > 0], full_matrices=False)
    return basis[:, singular > tolerance * singular[0]]


class Design:
    """Spots x columns, with what makes its weighted cross-products one matrix product for all genes.

    ``n_products`` bounds the dimension that the products of two columns span, if that is well below their number.
    """

    def __init__(self, matrix: FloatArray, n_products: int | None = None) -> None:
        self.matrix = np.ascontiguousarray(matrix, float)
        used = (self.matrix != 0).astype(np.float32)
        rows, columns = np.nonzero(np.triu(used.T @ used))
        #: Columns x columns: each pair's place among the products. Pairs that share no spot point to a last, empty one.
        self._pair = np.full(2 * self.matrix.shape[1:], len(rows))
        self._pair[rows, columns] = self._pair[columns, rows] = np.arange(len(rows))
        #: Matrices whose product is spots x pairs; none if that is too large.
        self._factors: list[FloatArray] = []
        if len(rows) * len(matrix) <= _MAX_PRODUCTS:
            products, by_column = np.zeros((len(rows) + 1, len(matrix))), np.ascontiguousarray(self.matrix.T)
            for product, row, column in zip(products, rows, columns):
                np.multiply(by_column[row], by_column[column], out=product)
            self._factors = [products.T]
            if n_products is not None and 2 * n_products < min(products.shape):
                span = np.linalg.qr(products.T @ np.random.default_rng(0).normal(size=(len(products), n_products)))[0]
                self._factors = [span, span.T @ products.T]
        #: The coefficients that give the constant 1.
        self.constant = np.linalg.lstsq(self.matrix.T @ self.matrix, self.matrix.sum(axis=0), rcond=1e-12)[0]

    def gram(self, weights: FloatArray) -> FloatArray:
        """Genes x columns x columns: ``X' diag(w) X`` for each row of ``weights``."""
        if not self._factors:
            return np.stack([(self.matrix.T * row) @ self.matrix for row in weights])
        return reduce(np.matmul, self._factors, weights).take(self._pair, axis=1)


def solve(matrices: FloatArray, vectors: FloatArray) -> FloatArray:
    """Solve a stack of linear systems, each with one right-hand side."""
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]


def inverse_root(matrices: FloatArray) -> FloatArray:
    """For a stack of positive definite matrices, the lower triangular ``W`` for which ``W'W`` is the inverse.

    At 160 rows this takes a third of the time of ``np.linalg.inv``.
    """
    lower = np.ascontiguousarray(np.linalg.cholesky(matrices))
    found = np.zeros_like(lower)
    _invert_lower(lower, found)
    return found


@kernel
def _invert_lower(lowers: FloatArray, inverses: FloatArray) -> None:
    for number in range(len(lowers)):
        lower, inverse = lowers[number], inverses[number]
        for row in range(len(lower)):
            own, entries = inverse[row], lower[row]
            # Four earlier rows at a time, so that the sum is read and written less often.
            for k in range(0, row - 3, 4):
                a, b, c, d = entries[k], entries[k + 1], entries[k + 2], entries[k + 3]
                first, second, third, fourth = inverse[k], inverse[k + 1], inverse[k + 2], inverse[k + 3]
                for column in range(k + 4):
                    own[column] -= a * first[column] + b * second[column] + c * third[column] + d * fourth[column]
            for k in range(row - row % 4, row):
                a, first = entries[k], inverse[k]
                for column in range(k + 1):
                    own[column] -= a * first[column]
            own[row], scale = 1, 1 / entries[row]
            for column in range(row + 1):
                own[column] *= scale
