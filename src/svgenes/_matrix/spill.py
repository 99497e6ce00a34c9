"""Transposing a matrix that is not in memory, through scratch files.

The one pass over the user's file leaves a *tile* for each stripe: its entries by gene. *Bands* of consecutive genes are
then collected from the tiles and sorted by section and spot, so that a section's block of genes is a single read.
Files are read and not mapped, as mapped pages would count as this process's memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from svgenes._engine.executor import map_tasks
from svgenes._matrix import storage
from svgenes._matrix.stripe import Stripe, cuts, for_kernel
from svgenes._matrix.transpose import SpotOrder, as_block, compressed_rows, offsets_of, transpose_rows
from svgenes._model.source import SharedSource
from svgenes._runtime.jit import kernel
from svgenes._runtime.scratch import written
from svgenes._types import Array, Block, BoolArray, IntArray

# A key holds an entry's place in the order of the spots, above its position in the band.
_PLACE_SHIFT = np.uint64(32)
_POSITION_BITS = np.uint64(2**32 - 1)


@dataclass(frozen=True)
class Tile:
    """A file that holds each gene's offset, then the entries' rows, then their values."""

    path: Path
    #: Rows are numbered from here: among all rows for a stripe of genes, else among those that are used.
    first_row: int
    first_gene: int
    n_genes: int
    n_entries: int
    dtype: np.dtype

    def read(self, first: int, end: int, rows: IntArray, values: Array) -> IntArray:
        """Read the genes from ``first`` to ``end``, which may reach beyond the tile; return their offsets."""
        inside = np.clip(np.arange(first, end + 1) - self.first_gene, 0, self.n_genes)
        with self.path.open("rb") as file:
            offsets = _read_into(file, 8 * inside[0], np.empty(inside[-1] - inside[0] + 1, np.int64))
            start, length, header = offsets[0], offsets[-1] - offsets[0], 8 * (self.n_genes + 1)
            _read_into(file, header + 4 * start, rows[:length])
            position = header + 4 * self.n_entries + self.dtype.itemsize * start
            values[:length] = _read_into(file, position, np.empty(length, self.dtype))
        return offsets[inside - inside[0]] - start


def write_tile(stripe: Stripe, used: BoolArray, dtype: np.dtype, folder: Path) -> tuple[Tile, IntArray]:
    """Save a stripe by gene; also return the number of entries of each of its genes."""
    if stripe.by_gene:
        first_row, first_gene, lengths = 0, stripe.first, np.diff(stripe.indptr)
        rows, values = stripe.indices, stripe.with_dtype(dtype).data
    else:
        kept = np.flatnonzero(used[stripe.lines])
        read = compressed_rows(stripe.indptr, stripe.indices, stripe.data)
        genes = transpose_rows(read, kept, np.diff(stripe.indptr)[kept], stripe.width, dtype, 1)
        rows, values = genes.entries(slice(None), dtype)
        first_row, first_gene, lengths = int(np.count_nonzero(used[: stripe.first])), 0, genes.n_nonzero
    tile = Tile(folder / f"tile-{stripe.first}", first_row, first_gene, len(lengths), len(rows), dtype)
    _write(tile.path, offsets_of(lengths), rows, values)
    return tile, lengths


@dataclass(frozen=True, eq=False)
class GenesOnDisk(SharedSource):
    """A section's part of the bands. A band's file holds the spots of all its entries, then their values."""

    stem: Path
    #: The first gene of each band, and the end.
    bounds: IntArray
    band_sizes: IntArray
    dtype: np.dtype
    #: Each gene's first entry in its band.
    starts: IntArray
    n_nonzero: IntArray
    n_spots: int

    def read(self, genes: IntArray) -> Block:
        """Return the genes at these ascending positions."""
        lengths, starts = self.n_nonzero[genes], self.starts[genes]
        bands = np.searchsorted(self.bounds, genes, side="right") - 1
        offsets = offsets_of(lengths)
        spots, values = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], self.dtype)
        # One read takes a run of genes that lie side by side in a band.
        is_first = np.ones(len(genes) + 1, bool)
        is_first[1:-1] = (bands[1:] != bands[:-1]) | (starts[1:] != (starts + lengths)[:-1])
        for band, runs in groupby(pairwise(np.flatnonzero(is_first).tolist()), lambda run: bands[run[0]]):
            with _band_path(self.stem, int(self.bounds[band])).open("rb") as file:
                for first, end in runs:
                    start, target = starts[first], slice(offsets[first], offsets[end])
                    _read_into(file, 4 * start, spots[target])
                    _read_into(file, 4 * self.band_sizes[band] + self.dtype.itemsize * start, values[target])
        return as_block(spots, values.astype(float, copy=False), lengths, self.n_spots)


def write_bands(
    tiles: Sequence[Tile], lengths: IntArray, order: SpotOrder, dtype: np.dtype, stem: Path, n_jobs: int
) -> list[GenesOnDisk]:
    """Sort the tiles, whose genes have these ``lengths`` in all, into bands; return each section's genes.

    ``order`` numbers the rows as the tiles do.
    """
    bounds = cuts(offsets_of(lengths), storage.DISK_STRIPE)
    write = partial(_write_band, tiles, lengths, order, dtype, stem)
    counts = list(map_tasks(write, pairwise(bounds.tolist()), n_jobs))
    starts = np.hstack([offsets_of(band.ravel())[:-1].reshape(band.shape) for band in counts])
    sizes = np.array([band.sum() for band in counts])
    return [
        GenesOnDisk(stem, bounds, sizes, dtype, own_starts, own_counts, int(n_spots))
        for own_starts, own_counts, n_spots in zip(starts, np.hstack(counts), np.diff(order.bounds))
    ]


def _write_band(
    tiles: Sequence[Tile], lengths: IntArray, order: SpotOrder, dtype: np.dtype, stem: Path, genes: tuple[int, int]
) -> IntArray:
    """Return the number of entries, as sections x genes, which is also their order in the file."""
    first, end = genes
    offsets = offsets_of(lengths[first:end])
    rows, data, keys = (np.empty(offsets[-1], kind) for kind in (np.int32, dtype, np.uint64))
    ends, places, n_read = offsets[:-1].copy(), for_kernel(order.places), 0
    for tile in tiles:
        if tile.first_gene < end and first < tile.first_gene + tile.n_genes:
            runs = n_read + tile.read(first, end, rows[n_read:], data[n_read:])
            _add_keys(runs, rows, data, places[tile.first_row :], ends, keys)
            n_read = runs[-1]
    # On ten million spots, SpotOrder.sort misses the cache three times for each entry, and is over twice as slow.
    for start, stop in zip(offsets.tolist(), ends.tolist()):
        keys[start:stop].sort()
    counts, values = np.empty((len(order.bounds) - 1, end - first), np.int64), np.empty_like(data)
    _unpack(keys, offsets[:-1], ends, for_kernel(order.bounds), data, counts, rows, values)
    _write(_band_path(stem, first), rows[: counts.sum()], values[: counts.sum()])
    return counts


@kernel
def _add_keys(runs: IntArray, rows: IntArray, data: Array, places: IntArray, ends: IntArray, keys: IntArray) -> None:
    """Append each gene's run of one tile to its keys, less zeros and the rows that are in no section."""
    for gene in range(len(ends)):
        slot = np.uint64(ends[gene])
        for entry in range(np.uint64(runs[gene]), np.uint64(runs[gene + 1])):
            place = places[np.uint32(rows[entry])]
            if place >= 0 and data[entry] != 0:
                keys[slot] = (np.uint64(place) << _PLACE_SHIFT) | np.uint64(entry)
                slot += np.uint64(1)
        ends[gene] = slot


@kernel
def _unpack(
    keys: IntArray,
    starts: IntArray,
    ends: IntArray,
    bounds: IntArray,
    data: Array,
    counts: IntArray,
    spots: IntArray,
    values: Array,
) -> None:
    """Write the sorted keys' entries section by section, which uses up ``starts``."""
    slot = np.uint64(0)
    for section in range(len(counts)):
        origin, limit = bounds[section], np.uint64(bounds[section + 1]) << _PLACE_SHIFT
        for gene in range(len(ends)):
            entry, end = np.uint64(starts[gene]), np.uint64(ends[gene])
            while entry < end and keys[entry] < limit:
                spots[slot] = np.int64(keys[entry] >> _PLACE_SHIFT) - origin
                values[slot] = data[keys[entry] & _POSITION_BITS]
                slot, entry = slot + np.uint64(1), entry + np.uint64(1)
            counts[section, gene], starts[gene] = np.int64(entry) - starts[gene], entry


def _band_path(stem: Path, first_gene: int) -> Path:
    return stem.with_name(f"{stem.name}-{first_gene}")


def _write(path: Path, *arrays: Array) -> None:
    with written(path) as file:
        for array in arrays:
            file.write(array.data)


def _read_into(file: BinaryIO, position: int, array: Array) -> Array:
    file.seek(position)
    if file.readinto(array.data) != array.nbytes:  # type: ignore[attr-defined]
        raise OSError(f"The scratch file {file.name!r} is shorter than it was written.")
    return array
