"""What one pass over a matrix shows: the spots' totals, and what kind of values it holds."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from svgenes._matrix.stripe import Stripe, for_kernel
from svgenes._runtime.jit import kernel
from svgenes._types import BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class RowSummary:
    """Of the rows that are used. Totals leave out control probes and genes that are not finite."""

    totals: FloatArray
    n_detected: IntArray
    finite_genes: BoolArray
    is_counts: bool
    #: The smallest of uint16, float32 and float64 that holds every value exactly.
    dtype: np.dtype
    #: Whether a line lists an entry twice, which scipy allows and takes for a sum.
    has_duplicates: bool
    #: The number of stored entries in each line.
    lengths: IntArray


@dataclass(frozen=True, eq=False)
class StripeSummary:
    """A stripe's part of a :class:`RowSummary`."""

    rows: slice
    totals: FloatArray
    n_detected: IntArray
    genes_not_finite: IntArray
    is_counts: bool
    dtype: np.dtype
    has_duplicates: bool
    lengths: IntArray


def summarise_stripe(stripe: Stripe, used: BoolArray, counted: BoolArray) -> tuple[Stripe, StripeSummary]:
    """Return the stripe, free of duplicates, and its summary over the ``used`` spots and the ``counted`` genes."""
    lowest, highest, is_sorted = _inspect_indices(stripe.indptr, stripe.indices)
    if lowest < 0 or highest >= stripe.width:
        raise ValueError("The sparse matrix is damaged: it has entries outside its shape.")
    has_duplicates = not is_sorted and _has_duplicates(stripe.indptr, stripe.indices, np.full(stripe.width, -1))
    if has_duplicates:
        stripe = stripe.without_duplicates()
    rows = slice(0, stripe.width) if stripe.by_gene else stripe.lines
    lengths = np.diff(stripe.indptr)

    is_counts, is_finite, is_short, is_single, has_zeros = _inspect_values(stripe.data)
    dtype = np.dtype(np.uint16 if is_counts and is_short else np.float32 if is_single else stripe.data.dtype)
    genes_not_finite = np.empty(0, int)
    if not is_finite or not (is_counts or (used[rows].all() and counted.all())):
        # Only the values that will be tested decide.
        in_use, finite = stripe.by_entry(used, of_genes=False), np.isfinite(stripe.data)
        deciding = in_use & finite & stripe.by_entry(counted, of_genes=True)
        is_counts = _inspect_values(for_kernel(stripe.data[deciding]))[0]
        entries = np.flatnonzero(in_use & ~finite)
        lines = stripe.first + np.searchsorted(stripe.indptr, entries, side="right") - 1
        genes_not_finite = np.unique(lines if stripe.by_gene else stripe.indices[entries])

    totals, n_detected = np.zeros(rows.stop - rows.start), np.zeros(rows.stop - rows.start, np.int32)
    arrays = stripe.indptr, stripe.indices, stripe.data
    if stripe.by_gene:
        _add_genes(*arrays, for_kernel(counted[stripe.lines]), totals, n_detected)
    else:
        _add_spots(*arrays, for_kernel(counted), bool(counted.all()) and not has_zeros, totals, n_detected)
    return stripe, StripeSummary(rows, totals, n_detected, genes_not_finite, is_counts, dtype, has_duplicates, lengths)


def join_summaries(parts: Iterable[StripeSummary], used: BoolArray, n_genes: int) -> RowSummary:
    """Add up the stripes as they come; rows that are not ``used`` get totals of zero."""
    totals, n_detected, finite = np.zeros(len(used)), np.zeros(len(used), np.int32), np.ones(n_genes, bool)
    is_counts, has_duplicates, dtype, lengths = True, False, np.dtype(np.uint16), []
    for part in parts:
        with np.errstate(invalid="ignore"):  # Infinities of both signs, whose genes are left out in a second pass.
            totals[part.rows] += part.totals
        n_detected[part.rows] += part.n_detected
        finite[part.genes_not_finite] = False
        is_counts &= part.is_counts
        has_duplicates |= part.has_duplicates
        dtype = np.promote_types(dtype, part.dtype)
        lengths.append(part.lengths)
    if not used.all():
        totals[~used], n_detected[~used] = 0, 0
    return RowSummary(totals, n_detected, finite, is_counts, dtype, has_duplicates, np.concatenate(lengths))


# The two inspections run over all entries at once, and not line by line, so that they fill the vector lanes.
@kernel
def _inspect_values(data: FloatArray) -> tuple[bool, bool, bool, bool, bool]:
    is_counts, is_finite, is_short, is_single, has_zeros = True, True, True, True, False
    for entry in range(len(data)):
        value = data[entry]
        is_counts &= (value >= 0) & (value == np.floor(value))
        is_finite &= abs(value) < np.float32(np.inf)
        is_short &= value < np.float32(2**16)
        is_single &= np.float32(value) == value
        has_zeros |= value == 0
    return is_counts, is_finite, is_short, is_single, has_zeros


@kernel
def _inspect_indices(indptr: IntArray, indices: IntArray) -> tuple[int, int, bool]:
    if len(indices) == 0:
        return 0, 0, True
    lowest, highest, n_falls = indices[0], indices[0], 0
    following = indices[1:]
    for entry in range(len(following)):
        lowest, highest = min(lowest, following[entry]), max(highest, following[entry])
        n_falls += following[entry] <= indices[entry]
    for line in range(len(indptr) - 1):
        start = indptr[line]
        if 0 < start < indptr[line + 1]:
            n_falls -= indices[start] <= indices[start - 1]
    return int(lowest), int(highest), n_falls == 0


@kernel
def _has_duplicates(indptr: IntArray, indices: IntArray, last_line: IntArray) -> bool:
    found = False
    for line in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[line]), np.uint64(indptr[line + 1])):
            found |= last_line[np.uint32(indices[entry])] == line
            last_line[np.uint32(indices[entry])] = line
    return found


@kernel
def _add_spots(
    indptr: IntArray,
    indices: IntArray,
    data: FloatArray,
    counted: BoolArray,
    count_all: bool,
    totals: FloatArray,
    n_detected: IntArray,
) -> None:
    for spot in range(len(totals)):
        start, end = np.uint64(indptr[spot]), np.uint64(indptr[spot + 1])
        total, detected = 0.0, 0
        if count_all:
            detected = indptr[spot + 1] - indptr[spot]
            for entry in range(start, end):
                total += data[entry]
        else:
            for entry in range(start, end):
                value = data[entry] if counted[np.uint32(indices[entry])] else 0.0
                total += value
                detected += value != 0
        totals[spot], n_detected[spot] = total, detected


@kernel
def _add_genes(
    indptr: IntArray, indices: IntArray, data: FloatArray, counted: BoolArray, totals: FloatArray, n_detected: IntArray
) -> None:
    for gene in range(len(counted)):
        if counted[gene]:
            for entry in range(np.uint64(indptr[gene]), np.uint64(indptr[gene + 1])):
                spot = np.uint32(indices[entry])
                totals[spot] += data[entry]
                n_detected[spot] += data[entry] != 0
