"""Sparse genes times a dense, block-diagonal matrix, in single precision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray, IntArray

#: A gene's sums for this many columns stay in the CPU's registers.
WIDTH = 64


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
    """Rows x ``WIDTH``, each row on whole cache lines, which are read twice as fast."""
    room = np.zeros((n_rows + 1) * WIDTH, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][: n_rows * WIDTH].reshape(n_rows, WIDTH)


@intrinsic
def _sum_rows(typing_context: Any, total: Any, rows: Any, shift: Any, spots: Any, values: Any, run: Any) -> Any:
    """``_plain_sum_rows`` in vector registers. A numba loop would keep its sums in memory."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, rows, spots, values = (
            context.make_array(signature.args[k])(context, builder, arguments[k]) for k in (0, 1, 3, 4)
        )
        vector = ir.VectorType(ir.FloatType(), WIDTH)
        sums, table = cgutils.alloca_once_value(builder, vector(None)), builder.bitcast(rows.data, vector.as_pointer())
        start, stop = cgutils.unpack_tuple(builder, arguments[5])
        with cgutils.for_range(builder, stop, start) as loop:
            spot, value = (builder.load(builder.gep(each.data, [loop.index])) for each in (spots, values))
            row = builder.gep(table, [builder.add(builder.zext(spot, cgutils.intp_t), arguments[2])])
            first = builder.insert_element(vector(None), builder.fptrunc(value, ir.FloatType()), cgutils.int32_t(0))
            factors = builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, WIDTH)(None))
            terms = builder.fmul(factors, builder.load(row, align=4), flags=["contract"])
            builder.store(builder.fadd(builder.load(sums), terms, flags=["contract"]), sums)
        builder.store(builder.load(sums), builder.bitcast(total.data, vector.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.none(total, rows, types.intp, spots, values, types.UniTuple(types.intp, 2)), generate


def _plain_sum_rows(
    total: FloatArray, rows: FloatArray, shift: int, spots: IntArray, values: FloatArray, run: tuple[int, int]
) -> None:
    total[:] = values[slice(*run)] @ rows[spots[slice(*run)].astype(int) + shift]


#: For rows of ``WIDTH`` single-precision numbers, and spots and values as in ``kernel_arrays``.
sum_rows: Any = _plain_sum_rows if config.DISABLE_JIT else _sum_rows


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
