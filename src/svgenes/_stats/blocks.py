"""Elementwise work and per-gene sums on a sparse block of genes, and the arrays behind a sparse matrix."""

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from svgenes._runtime.jit import kernel
from svgenes._types import Block, FloatArray, Graph, IntArray


def with_values(block: Block, values: FloatArray) -> Block:
    """The block with other values in place of its non-zeros."""
    return sparse.csc_array((values, block.indices, block.indptr), shape=block.shape)


def gene_sums(block: Block, values: FloatArray | None = None) -> FloatArray:
    """Per gene, the sum of its non-zeros, or of ``values`` that are laid out like them."""
    sums = np.zeros(block.shape[1])
    filled = np.flatnonzero(np.diff(block.indptr))
    sums[filled] = np.add.reduceat(block.data if values is None else values, block.indptr[filled])
    return sums


def add_by_spot(block: Block, sums: FloatArray) -> None:
    """Add each spot's values to its sum. Unlike ``np.add.at``, this lets other threads run."""
    _add_at(*kernel_arrays(block)[1:], sums)


@kernel
def _add_at(spots: IntArray, values: FloatArray, sums: FloatArray) -> None:
    for entry in range(len(spots)):
        sums[spots[entry]] += values[entry]


def capped_above(block: Block, limits: FloatArray) -> Block:
    """The block with each gene's non-zeros cut back to its limit."""
    return with_values(block, np.minimum(block.data, np.repeat(limits, np.diff(block.indptr))))


def entry_owners(matrix: Block | Graph, dtype: DTypeLike = np.intp) -> IntArray:
    """Laid out like the non-zeros: the gene of each in a block, or the row of each in a graph."""
    return np.repeat(np.arange(len(matrix.indptr) - 1, dtype=dtype), np.diff(matrix.indptr))


def dense_genes(block: Block) -> FloatArray:
    """Genes x spots, each gene contiguous."""
    return block.T.toarray(order="C")


def dense_block(values: FloatArray) -> Block:
    """Spots x genes as a block that lists every value."""
    n_spots, n_genes = values.shape
    layout = np.tile(np.arange(n_spots, dtype=np.int32), n_genes), np.arange(n_genes + 1, dtype=np.int32) * n_spots
    return sparse.csc_array((np.ascontiguousarray(values.T, float).ravel(), *layout), shape=values.shape)


def kernel_arrays(matrix: Block | Graph) -> tuple[IntArray, IntArray, FloatArray]:
    """A compressed matrix as the kernels take it. Unsigned indices spare them the check for negative ones."""
    indices = np.require(matrix.indices, np.int32, ["C", "W"]).view(np.uint32)
    return matrix.indptr.astype(np.uint64), indices, np.require(matrix.data, float, ["C", "W"])
