"""Consecutive spots, or consecutive genes, of a matrix in the one form that the kernels take."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from scipy import sparse

from svgenes._runtime.intrinsics import prefetch
from svgenes._runtime.jit import kernel
from svgenes._types import Array, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class Stripe:
    """Compressed lines: spots that list their genes or, ``by_gene``, genes that list their spots."""

    by_gene: bool
    #: The position of the first line in the whole matrix.
    first: int
    #: The length of a line, zeros included.
    width: int
    indptr: IntArray
    indices: IntArray
    data: FloatArray

    @property
    def lines(self) -> slice:
        """The positions of the lines in the whole matrix."""
        return slice(self.first, self.first + len(self.indptr) - 1)

    def by_entry(self, values: Array, *, of_genes: bool) -> Array:
        """A value for each gene, or each spot, laid out like the entries."""
        is_of_lines = of_genes == self.by_gene
        return np.repeat(values[self.lines], np.diff(self.indptr)) if is_of_lines else values[self.indices]

    def with_values(self, values: FloatArray) -> "Stripe":
        """With other values in the same places."""
        return replace(self, data=for_kernel(values, self.data.dtype))

    def to_scipy(self) -> sparse.csr_array:
        """Lines x width."""
        return sparse.csr_array((self.data, self.indices, self.indptr), shape=(len(self.indptr) - 1, self.width))

    def without_duplicates(self) -> "Stripe":
        """With the entries that a line lists twice added up, which is what they mean to scipy."""
        lines = self.to_scipy().astype(float, copy=True)
        lines.sum_duplicates()
        return sparse_stripe(self.by_gene, self.first, self.width, lines.indptr, lines.indices, lines.data)

    def with_dtype(self, dtype: np.dtype) -> "Stripe":
        """With values of another precision."""
        return replace(self, data=for_kernel(self.data, dtype))


def sparse_stripe(by_gene: bool, first: int, width: int, indptr: IntArray, indices: IntArray, data: Array) -> Stripe:
    """Share the arrays that are of the standard types already, and convert the others."""
    indptr = indptr.astype(np.int64) - indptr[0]
    if (indptr[1:] < indptr[:-1]).any() or not indptr[-1] == len(indices) == len(data):
        raise ValueError("The sparse matrix is damaged: its indptr does not fit its entries.")
    return Stripe(
        by_gene, first, width, indptr, for_kernel(indices, np.int32), for_kernel(data, float_type(data.dtype))
    )


def dense_stripe(by_gene: bool, first: int, dense: Array, lines: IntArray | None = None) -> Stripe:
    """The non-zeros of an array's rows, or of the ``lines`` among them."""
    lines = np.arange(len(dense)) if lines is None else lines
    if not is_native(dense.dtype):
        dense, lines = dense[lines].astype(float_type(dense.dtype)), np.arange(len(lines))
    dense = _read_only(dense)
    indptr = np.zeros(len(lines) + 1, np.int64)
    _count_nonzero(dense, lines, indptr)
    indices, data = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], float_type(dense.dtype))
    _compress(dense, lines, indices, data)
    return sparse_stripe(by_gene, first, dense.shape[1], indptr, indices, data)


def float_type(dtype: np.dtype) -> np.dtype:
    """The smaller of the two float types that holds these values."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def is_native(dtype: np.dtype) -> bool:
    """Whether a kernel can read this type."""
    return dtype.isnative and (dtype.kind in "biu" or dtype in (np.float32, np.float64))


def for_kernel(array: Array, dtype: Any = None) -> Array:
    """A contiguous read-only view: writable and read-only arrays would each be compiled for."""
    return _read_only(np.ascontiguousarray(array, dtype))


def _read_only(array: Array) -> Array:
    view = array.view(np.uint8 if array.dtype == bool else array.dtype)
    view.flags.writeable = False
    return view


def cuts(ends: IntArray, size: int) -> IntArray:
    """Bounds of runs of lines with about ``size`` entries each, from the lines' offsets, which start at zero."""
    inner = np.searchsorted(ends, np.arange(size, ends[-1], size).astype(ends.dtype))
    return np.unique(np.r_[0, inner, len(ends) - 1])


@kernel
def _count_nonzero(dense: Array, lines: IntArray, indptr: IntArray) -> None:
    for number in range(len(lines)):
        line, count = dense[lines[number]], 0
        ahead = dense[lines[min(number + 3, len(lines) - 1)]]
        for place in range(0, min(len(ahead), 512), 16):
            prefetch(ahead, place)
        for place in range(len(line)):
            count += line[place] != 0
        indptr[number + 1] = indptr[number] + count


@kernel
def _compress(dense: Array, lines: IntArray, indices: IntArray, data: FloatArray) -> None:
    slot, one = np.uint64(0), np.uint64(1)
    for number in lines:
        line = dense[number]
        for start in range(0, len(line), 64):
            # Comparing 64 values at once and walking the set bits avoids a mispredicted branch for every non-zero.
            part, bits = line[start : start + 64], np.uint64(0)
            for place in range(len(part)):
                bits |= np.uint64(part[place] != 0) << np.uint64(place)
            while bits:
                found = trailing_zeros(bits)
                indices[slot], data[slot] = start + np.int64(found), part[found]
                slot += one
                bits &= bits - one
