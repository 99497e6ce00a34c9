"""Genes that are sparse but for a few shapes that all of them share, such as their mean and the depth.

A product with such genes costs in proportion to their non-zeros, which are 3% of a Slide-seq puck.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from svgenes._runtime.jit import kernel
from svgenes._stats.blocks import dense_block, kernel_arrays
from svgenes._stats.centred import Centred
from svgenes._stats.panels import Panels
from svgenes._stats.spectrum import Spectrum
from svgenes._types import Array, Block, FloatArray, IntArray

_CACHED_VALUES = 2**17
_ROTATED_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class Split:
    """Genes x spots, as ``nonzero.T + coefficients @ shapes``."""

    #: Spots x genes, with ascending indices.
    nonzero: Block
    coefficients: FloatArray
    shapes: FloatArray

    @classmethod
    def of_dense(cls, values: FloatArray, shapes: FloatArray) -> "Split":
        """Genes x spots that have nothing to do with the shapes."""
        return cls(dense_block(values.T), np.zeros((len(values), len(shapes))), shapes)

    def __len__(self) -> int:
        return len(self.coefficients)

    def of_genes(self, genes: Array | slice) -> "Split":
        """Some of the genes."""
        return Split(self.nonzero[:, genes], self.coefficients[genes], self.shapes)

    @property
    def is_dense(self) -> bool:
        """Whether it has so many non-zeros that products with ``dense`` are the faster."""
        return self.nonzero.nnz > 0.35 * len(self) * self.shapes.shape[1]

    @cached_property
    def arrays(self) -> tuple[IntArray, IntArray, FloatArray]:
        """The non-zeros as kernels take them."""
        return kernel_arrays(self.nonzero)

    @cached_property
    def dense(self) -> FloatArray:
        """Genes x spots."""
        dense = self.coefficients @ self.shapes
        _add_entries(*self.arrays, dense)
        return dense

    def parts(self) -> "list[Split]":
        """Runs of genes whose rotations are small enough to be worked on at once."""
        n_parts = -(-len(self) * self.shapes.shape[1] // _ROTATED_VALUES)
        if n_parts == 1:
            return [self]
        size = -(-len(self) // n_parts)
        return [self.of_genes(slice(first, first + size)) for first in range(0, len(self), size)]

    def pieces(self) -> Iterator[FloatArray]:
        """The rows of ``dense``, as few at a time as stay in the cache."""
        starts, spots, values = self.arrays
        size = max(_CACHED_VALUES // self.shapes.shape[1], 8)
        for first in range(0, len(self), size):
            piece = self.coefficients[first : first + size] @ self.shapes
            _add_entries(starts[first:], spots, values, piece)
            yield piece

    def moments(self, weights: FloatArray) -> tuple[Centred, FloatArray]:
        """The genes' power sums, and the products of their squares with ``weights``, which is spots x columns."""
        parts = [(Centred.of_rows(piece), np.square(piece, out=piece) @ weights) for piece in self.pieces()]
        return Centred.joined([part[0] for part in parts]), np.vstack([part[1] for part in parts])

    def pooled(self, summing: sparse.csc_array) -> FloatArray:
        """Pools x genes: the product with a sparse matrix of pools x spots."""
        return (summing @ self.shapes.T) @ self.coefficients.T + (summing @ self.nonzero).toarray()


@dataclass(frozen=True, eq=False)
class Rotation:
    """A spectrum, ready for split genes with certain shapes."""

    spectrum: Spectrum
    rotated_shapes: FloatArray
    panels: Panels | None

    @classmethod
    def of(cls, spectrum: Spectrum, shapes: FloatArray) -> "Rotation":
        """Take shapes x spots."""
        return cls(spectrum, spectrum.rotate(shapes), None if spectrum.is_small else spectrum.panels)

    @classmethod
    def onto(cls, columns: FloatArray, shapes: FloatArray) -> "Rotation":
        """The product with any spots x columns."""
        return cls.of(Spectrum.of([(np.ones(columns.shape[1]), columns)]).compact(), shapes)

    def __call__(self, genes: Split) -> FloatArray:
        """Genes x eigenvectors, in the spectrum's precision."""
        if self.panels is None or genes.is_dense:
            return self.spectrum.rotate(genes.dense)
        rotated = self.spectrum.stored(genes.coefficients) @ self.rotated_shapes
        self.panels.add_product(genes.arrays, rotated)
        return rotated


@kernel
def _add_entries(starts: IntArray, spots: IntArray, values: FloatArray, dense: FloatArray) -> None:
    for gene in range(len(dense)):
        for entry in range(starts[gene], starts[gene + 1]):
            dense[gene, spots[entry]] += values[entry]
