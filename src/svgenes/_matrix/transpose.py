"""Storing a matrix by gene, with the spots in a section's order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from scipy import sparse

from svgenes._matrix.stripe import Stripe, cuts, for_kernel
from svgenes._runtime.intrinsics import prefetch
from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import thread_map
from svgenes._types import Array, Block, FloatArray, IntArray

# Spots are transposed in tiles that fit the CPU's cache, yet hold several entries for the average gene.
TILE_SIZE = 2**15
_ENTRIES_PER_GENE = 24
_AHEAD = 8
_STEP = 32
# Numbering spots within their tile saves a third of the memory that counts take.
_TILE_SPOTS = 2**16

#: Gives, for some rows: where each starts and ends in the genes and values, and those two arrays.
RowReader = Callable[[IntArray], tuple[IntArray, IntArray, IntArray, Array]]


@dataclass(frozen=True, eq=False)
class GenesInMemory:
    """A section stored by gene. A gene's entries lie in one run for each tile of spots."""

    #: Tiles x genes.
    starts: IntArray
    ends: IntArray
    #: Per tile, the spot from which its ``spots`` are numbered.
    origins: IntArray
    spots: IntArray
    values: Array
    n_spots: int
    n_nonzero: IntArray

    def read(self, genes: IntArray) -> Block:
        """Return the genes at these ascending positions."""
        return as_block(*self.entries(genes, np.dtype(float)), self.n_nonzero[genes], self.n_spots)

    def entries(self, genes: IntArray | slice, dtype: np.dtype) -> tuple[IntArray, FloatArray]:
        """The spots and values of these genes, gene after gene."""
        return join_runs(self.starts[:, genes].T, self.ends[:, genes].T, self.spots, self.values, dtype, self.origins)


def as_block(spots: IntArray, values: FloatArray, lengths: IntArray, n_spots: int) -> Block:
    """The block of genes with these numbers of entries."""
    return sparse.csc_array((values, spots, offsets_of(lengths).astype(np.int32)), shape=(n_spots, len(lengths)))


def offsets_of(lengths: IntArray) -> IntArray:
    """Where each of some consecutive runs starts, and the end."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def join_runs(
    starts: IntArray, ends: IntArray, spots: IntArray, values: Array, dtype: np.dtype, origins: IntArray | int = 0
) -> tuple[IntArray, FloatArray]:
    """Put runs of entries one after another, adding each run's origin to its spots."""
    origins = np.full(starts.shape, origins, np.int32).ravel()
    starts, lengths = starts.flatten(), (ends - starts).ravel()
    length = lengths.sum()
    joined = np.empty(length + _STEP, np.int32), np.empty(length + _STEP, dtype)
    _join_runs(starts, lengths, origins, spots, values, *joined)
    return joined[0][:length], joined[1][:length]


def compressed_rows(indptr: IntArray, indices: IntArray, data: Array) -> RowReader:
    """Rows of a CSR matrix, read where they are."""
    indices, data = for_kernel(indices), for_kernel(data)
    return lambda rows: (indptr[rows].astype(np.int64), indptr[rows + 1].astype(np.int64), indices, data)


def transpose_rows(
    read: RowReader, rows: IntArray, lengths: IntArray, n_genes: int, dtype: np.dtype, n_jobs: int
) -> GenesInMemory:
    """Store these rows, which have at most ``lengths`` entries, by gene and renumbered in the order given."""
    offsets = offsets_of(lengths)
    bounds = cuts(offsets, max(TILE_SIZE, _ENTRIES_PER_GENE * n_genes))
    bounds = np.union1d(bounds, np.arange(0, len(rows), _TILE_SPOTS))
    runs = np.empty((len(bounds) - 1, n_genes + 1), np.int64)
    spots, values = np.empty(offsets[-1], np.uint16), np.empty(offsets[-1], dtype)

    def transpose(tiles: IntArray) -> None:
        for tile in tiles:
            first, end = bounds[tile], bounds[tile + 1]
            _transpose_tile(*read(rows[first:end]), offsets[first], runs[tile], spots, values)

    n_jobs = max(min(n_jobs, len(runs) // 2), 1)
    list(thread_map(transpose, np.array_split(np.arange(len(runs)), max(2 * n_jobs, len(runs) // 64)), n_jobs))
    return GenesInMemory(runs[:, :-1], runs[:, 1:], bounds[:-1], spots, values, len(rows), np.diff(runs.sum(axis=0)))


@dataclass(frozen=True, eq=False)
class SpotOrder:
    """Several sections' spots, one section after another."""

    #: Each row's place in that order; -1 if it has none.
    places: IntArray
    #: The place at which each section starts, and the end.
    bounds: IntArray

    @classmethod
    def of(cls, sections: Sequence[IntArray], n_rows: int) -> "SpotOrder":
        """From each section's rows; no row is in two."""
        bounds = offsets_of(np.array([len(rows) for rows in sections]))
        places = np.full(n_rows, -1, np.int32)
        for rows, start in zip(sections, bounds):
            places[rows] = np.arange(start, start + len(rows), dtype=np.int32)
        return cls(places, bounds)

    def sort(self, stripe: Stripe, spots: IntArray, values: FloatArray) -> IntArray:
        """Write a stripe of genes, each sorted by section and spot; return the runs' bounds, genes x (sections + 1)."""
        n_places = self.bounds[-1]
        marks = np.zeros(n_places // 64 + 1, np.uint64), np.zeros(n_places // 64**2 + 1, np.uint64)
        runs = np.empty((len(stripe.indptr) - 1, len(self.bounds)), np.int64)
        entries = stripe.indptr, stripe.indices, stripe.with_dtype(values.dtype).data
        order = for_kernel(self.places), for_kernel(self.bounds)
        _sort_genes(*entries, *order, *marks, np.empty(n_places, values.dtype), runs, spots, values)
        return runs


@kernel
def _transpose_tile(
    starts: IntArray,
    ends: IntArray,
    genes: IntArray,
    data: Array,
    first_slot: int,
    runs: IntArray,
    spots: IntArray,
    values: FloatArray,
) -> None:
    # While the tile is filled, cursors[gene] is the gene's next free slot; it ends as the start of the next gene.
    cursors = runs[1:]
    for gene in range(len(cursors)):
        cursors[gene] = 0
    for row in range(len(starts)):
        # Neighbours in the tissue lie anywhere in the matrix, and waiting for each row would take most of the time.
        ahead = min(row + _AHEAD, len(starts) - 1)
        prefetch(genes, starts[ahead])
        prefetch(genes, (starts[ahead] + ends[ahead]) >> 1)
        prefetch(genes, ends[ahead] - 1)
        prefetch(data, starts[ahead])
        prefetch(data, (starts[ahead] + ends[ahead]) >> 1)
        prefetch(data, ends[ahead] - 1)
        for entry in range(np.uint64(starts[row]), np.uint64(ends[row])):
            cursors[np.uint32(genes[entry])] += data[entry] != 0
    runs[0] = free = first_slot
    for gene in range(len(cursors)):
        cursors[gene], free = free, free + cursors[gene]
    for row in range(len(starts)):
        for entry in range(np.uint64(starts[row]), np.uint64(ends[row])):
            value, found = data[entry], np.uint32(genes[entry])
            if value != 0:
                slot = cursors[found]
                cursors[found] = slot + 1
                spots[np.uint64(slot)], values[np.uint64(slot)] = row, value


@kernel
def _sort_genes(
    indptr: IntArray,
    rows: IntArray,
    data: FloatArray,
    places: IntArray,
    bounds: IntArray,
    marks: IntArray,
    marked_words: IntArray,
    by_place: FloatArray,
    runs: IntArray,
    spots: IntArray,
    values: FloatArray,
) -> None:
    """Sort without comparisons: mark each entry's place in a bitmap, then walk its set bits."""
    one, six, low, slot = np.uint64(1), np.uint64(6), np.uint64(63), np.uint64(0)
    for gene in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[gene]), np.uint64(indptr[gene + 1])):
            signed_place = places[np.uint32(rows[entry])]
            if signed_place >= 0 and data[entry] != 0:
                place = np.uint64(signed_place)
                word = place >> six
                by_place[place] = data[entry]
                marks[word] |= one << (place & low)
                marked_words[word >> six] |= one << (word & low)
        n_started, start, end = 0, 0, 0
        for group in range(len(marked_words)):
            words, marked_words[group] = marked_words[group], 0
            while words:
                word = (np.uint64(group) << six) + trailing_zeros(words)
                words &= words - one
                bits, marks[word] = marks[word], 0
                while bits:
                    place = (word << six) + trailing_zeros(bits)
                    bits &= bits - one
                    while np.int64(place) >= end:
                        runs[gene, n_started] = slot
                        start, end = bounds[n_started], bounds[n_started + 1]
                        n_started += 1
                    spots[slot], values[slot] = np.int64(place) - start, by_place[place]
                    slot += one
        for section in range(n_started, len(bounds)):
            runs[gene, section] = slot


@kernel
def _join_runs(
    starts: IntArray,
    lengths: IntArray,
    origins: IntArray,
    spots: IntArray,
    values: Array,
    out_spots: IntArray,
    out_values: Array,
) -> None:
    target = np.uint64(0)
    for run in range(len(starts)):
        ahead = starts[min(run + _AHEAD, len(starts) - 1)]
        for step in range(0, 64, 32):  # Runs are short, and end before the CPU would notice them.
            prefetch(spots, ahead + step)
            prefetch(values, ahead + step)
        source, length, origin = np.uint64(starts[run]), np.uint64(lengths[run]), origins[run]
        # Whole vectors are copied faster than a run's exact length. The next run overwrites what is too much.
        whole = np.uint64((lengths[run] + _STEP - 1) & -_STEP)
        for entry in range(whole if source + whole <= np.uint64(len(spots)) else length):
            out_spots[target + entry] = origin + spots[source + entry]
            out_values[target + entry] = values[source + entry]
        target += length
