"""Counts as they would be if every spot had the same depth.

A method that asks only whether a gene is detected, or how a value ranks, sees depth in the zeros however the counts
are divided. A deep spot therefore loses counts at random, and a shallow one gains some at the gene's mean rate.
"""

# ruff: noqa: NPY002
import numpy as np
from scipy import sparse

from svgenes._runtime.jit import kernel
from svgenes._stats.blocks import kernel_arrays
from svgenes._types import Block, FloatArray, IntArray


def at_even_depth(size: FloatArray, order: IntArray, seed: int, block: Block, genes: IntArray) -> Block:
    """``size`` is each spot's depth over the depth aimed at. Spots are visited in ``order``, which fixes the draws."""
    n_spots, n_genes = block.shape
    layout = np.zeros(n_genes + 1, np.int32), np.empty(n_spots * n_genes, np.int32), np.empty(n_spots * n_genes)
    _redraw(*kernel_arrays(block), size, order, seed % 2**31, np.zeros(n_spots), *layout)
    indptr, spots, values = layout
    return sparse.csc_array((values[: indptr[-1]].copy(), spots[: indptr[-1]].copy(), indptr), shape=block.shape)


@kernel(strict=True)
def _redraw(
    indptr: IntArray,
    spots: IntArray,
    values: FloatArray,
    size: FloatArray,
    order: IntArray,
    seed: int,
    counts: FloatArray,
    new_indptr: IntArray,
    new_spots: IntArray,
    new_values: FloatArray,
) -> None:
    slot, all_sizes = 0, size.sum()
    for gene in range(len(indptr) - 1):
        total = 0.0
        for entry in range(indptr[gene], indptr[gene + 1]):
            counts[spots[entry]] = values[entry]
            total += values[entry]
        # Seeded by what the gene is and not by where it stands, so that other genes do not change its draws.
        key = seed + int(total + 0.5)
        for place in range(len(order)):
            key += (counts[order[place]] > 0) * place * 7919
        np.random.seed(key % 2**32)  # numba's own generator, of which each thread has one.
        wait = np.random.exponential()
        for spot in order:
            count = counts[spot]
            if count > 0:
                count = np.floor(count + np.random.random())
                count = np.random.binomial(int(count), 1 / size[spot]) if size[spot] > 1 else count
            wait -= total / all_sizes * max(1 - size[spot], 0)
            while wait < 0:
                count, wait = count + 1, wait + np.random.exponential()
            counts[spot] = count
        for spot in range(len(counts)):
            if counts[spot] > 0:
                new_spots[slot], new_values[slot], counts[spot] = spot, counts[spot], 0
                slot += 1
        new_indptr[gene + 1] = slot
