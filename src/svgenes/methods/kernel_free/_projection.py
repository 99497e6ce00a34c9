"""The share of a gene's variance that a few fixed columns explain, when the spots are shuffled."""

from dataclasses import dataclass

import numpy as np

from svgenes._stats import permutation_moments as moments
from svgenes._stats.centred import Centred
from svgenes._stats.tails import log_skewed_tail
from svgenes._types import BoolArray, FloatArray


@dataclass(frozen=True)
class ProjectionNull:
    """The exact first three moments of z'QQ'z for centred z, and centred orthonormal columns Q."""

    n_columns: int
    variance: moments.Polynomial
    third: moments.Polynomial

    @classmethod
    def of(cls, basis: FloatArray) -> "ProjectionNull":
        """The matrix of ``moments`` is A = QQ' - c (I - 11'/n), or UU' - cI with one more column."""
        n, q = basis.shape
        c = q / (n - 1)
        leverage = np.vecdot(basis, basis)
        diagonal = leverage - q / n
        wide = np.c_[basis, np.full(n, np.sqrt(c / n))]
        cubes = sum((((wide * column[:, None]).T @ wide) ** 2).sum() for column in wide.T)
        sums = {
            moments.DIAGONAL_SQUARES: diagonal @ diagonal,
            moments.SQUARES: q * (1 - c),
            moments.DIAGONAL_CUBES: diagonal**2 @ diagonal,
            moments.DIAGONAL_BY_SQUARES: (1 - 2 * c) * diagonal @ leverage,
            moments.LINKED_DIAGONALS: ((diagonal @ basis) ** 2).sum() - c * diagonal @ diagonal,
            moments.CUBES: cubes + (diagonal**3 - (diagonal + c) ** 3).sum(),
            moments.TRIANGLES: q * (1 - c) ** 3 - (n - 1 - q) * c**3,
        }
        return cls(q, moments.moment(2, n, sums), moments.moment(3, n, sums))

    def log_tail(self, share: FloatArray, genes: Centred) -> tuple[FloatArray, BoolArray]:
        """The logarithm of the chance of at least this share, and whether normal theory has about the same moments."""
        q, n = self.n_columns, genes.n_spots
        variance = np.maximum(moments.evaluate(self.variance, genes.power_sums) / genes.squares**2, 1e-6 / n**2)
        third = moments.evaluate(self.third, genes.power_sums) / genes.squares**3
        log_p = log_skewed_tail((share - q / (n - 1)) / np.sqrt(variance), third / variance**1.5)
        return log_p, (variance * n**2 <= 1.03 * 2 * q) & (third * float(n) ** 3 <= 1.06 * 8 * q)
