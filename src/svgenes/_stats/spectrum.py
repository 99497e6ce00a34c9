"""A kernel matrix held as eigenvectors, which every gene shares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from svgenes._stats.panels import Panels
from svgenes._types import FloatArray

#: Up to this many spots, kernels are decomposed exactly.
EXACT_SPOTS = 1000
#: Up to this many, they are kept in double precision, and every spot is taken singly.
SMALL_SPOTS = 500


def rank_budget(n_spots: int) -> int:
    """The most eigenvectors that one tile may have. A spectrum holds at most this many numbers per spot."""
    return int(np.clip(4e6 / n_spots, 200, EXACT_SPOTS))


@dataclass(frozen=True, eq=False)
class Spectrum:
    """``K = U diag(values) U'``, block-diagonal over tiles of consecutive spots. The other eigenvalues are zero.

    Arguments and results are genes x spots or genes x eigenvectors.
    """

    #: For each tile, spots x eigenvectors.
    bases: tuple[FloatArray, ...]
    values: FloatArray
    #: The constant vector of length one, in the eigenvectors' coordinates.
    constant: FloatArray

    @classmethod
    def of(cls, tiles: list[tuple[FloatArray, FloatArray]]) -> "Spectrum":
        """Join each tile's eigenvalues and eigenvectors."""
        values, bases = zip(*tiles)
        sums = np.concatenate([basis.sum(axis=0) for basis in bases])
        return cls(bases, np.concatenate(values), sums / np.sqrt(sum(map(len, bases))))

    @cached_property
    def n_spots(self) -> int:
        """The size of K."""
        return sum(map(len, self.bases))

    @property
    def is_small(self) -> bool:
        """Whether speed is no reason for single precision."""
        return self.n_spots <= SMALL_SPOTS

    @cached_property
    def gower(self) -> float:
        """The expected sample variance of a draw with covariance K."""
        return float(self.values @ (1 - self.constant**2) / (self.n_spots - 1))

    @property
    def typical(self) -> float:
        """The mean eigenvalue, weighted by the variance that each carries."""
        return float(self.values @ self.values / self.values.sum())

    @cached_property
    def panels(self) -> Panels:
        """The eigenvectors, for products with sparse genes."""
        return Panels.of(self.bases)

    def tiles(self) -> Iterator[tuple[slice, slice, FloatArray]]:
        """Each tile's spots, its eigenvalues' positions, and its eigenvectors."""
        spot = column = 0
        for basis in self.bases:
            yield slice(spot, spot := spot + len(basis)), slice(column, column := column + basis.shape[1]), basis

    def rotate(self, values: FloatArray) -> FloatArray:
        """From spots to eigenvectors, in the precision of these."""
        values = values.astype(self.bases[0].dtype, copy=False)
        rotated = np.empty((len(values), len(self.values)), values.dtype)
        for spots, part, basis in self.tiles():
            np.matmul(values[:, spots], basis, out=rotated[:, part])
        return rotated

    def expand(self, rotated: FloatArray) -> FloatArray:
        """From eigenvectors to spots, likewise."""
        rotated = rotated.astype(self.bases[0].dtype, copy=False)
        values = np.empty((len(rotated), self.n_spots), rotated.dtype)
        for spots, part, basis in self.tiles():
            np.matmul(rotated[:, part], basis.T, out=values[:, spots])
        return values

    def times(self, values: FloatArray) -> FloatArray:
        """Multiply by K."""
        return self.expand(self.rotate(values) * self.values)

    def diagonal(self, power: int = 1) -> FloatArray:
        """The diagonal of a matrix power of K."""
        return np.concatenate([basis**2 @ self.values[part] ** power for _, part, basis in self.tiles()])

    def stored(self, array: FloatArray) -> FloatArray:
        """In single precision, which halves memory and time, unless the section is small."""
        return array if self.is_small else array.astype(np.float32, copy=False)

    def compact(self) -> "Spectrum":
        """With the eigenvectors in ``stored`` precision."""
        return replace(self, bases=tuple(map(self.stored, self.bases)))
