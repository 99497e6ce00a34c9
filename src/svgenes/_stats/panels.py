"""Sparse genes times a dense, block-diagonal matrix, in single precision."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from svgenes._runtime.intrinsics import WIDTH, sum_rows
from svgenes._runtime.jit import kernel
from svgenes._runtime.memory import aligned_zeros
from svgenes._types import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class Panels:
    """The matrix cut into panels of ``WIDTH`` columns, each of which stays in the cache while all genes read it."""

    #: The panels' rows, one panel after another.
    rows: FloatArray
    #: Where each block's spots and columns start, and where the last one's end.
    spots: IntArray
    columns: IntArray

    @classmethod
    def of(cls, blocks: Sequence[FloatArray]) -> "Panels":
        """Take the blocks along the diagonal, each as spots x columns."""
        panels = [block[:, first : first + WIDTH] for block in blocks for first in range(0, block.shape[1], WIDTH)]
        ends = np.cumsum([len(panel) for panel in panels])
        rows = zero_panel(ends[-1])
        for panel, end in zip(panels, ends):
            rows[end - len(panel) : end, : panel.shape[1]] = panel
        return cls(rows, *np.cumsum([(0, 0), *(block.shape for block in blocks)], axis=0).T.copy())

    def add_product(self, genes: tuple[IntArray, IntArray, FloatArray], sums: FloatArray) -> None:
        """Add to genes x columns. The genes are the ``kernel_arrays`` of a block with ascending indices."""
        _add_product(*genes, self.rows, self.spots, self.columns, sums)


def zero_panel(n_rows: int) -> FloatArray:
    """Rows x ``WIDTH``."""
    return aligned_zeros((n_rows, WIDTH), np.float32)


@kernel
def _add_product(
    starts: IntArray,
    spots: IntArray,
    values: FloatArray,
    rows: FloatArray,
    first_spots: IntArray,
    first_columns: IntArray,
    sums: FloatArray,
) -> None:
    firsts, ends = np.empty(len(sums), np.int64), np.empty(len(sums), np.int64)
    total, row = np.empty(WIDTH, np.float32), 0
    for gene in range(len(sums)):
        ends[gene] = starts[gene]
    for block in range(len(first_spots) - 1):
        for gene in range(len(sums)):
            firsts[gene] = end = ends[gene]
            while end < np.int64(starts[gene + 1]) and spots[end] < first_spots[block + 1]:
                end += 1
            ends[gene] = end
        for column in range(first_columns[block], first_columns[block + 1], WIDTH):
            width = min(WIDTH, first_columns[block + 1] - column)
            for gene in range(len(sums)):
                first, end = firsts[gene], ends[gene]
                if first < end:
                    sum_rows(total, rows, row - first_spots[block], spots, values, (first, end))
                    for k in range(width):
                        sums[gene, np.uint64(column + k)] += total[k]
            row += first_spots[block + 1] - first_spots[block]
