"""Transposing a matrix that is not in memory, through scratch files.

The one pass over the user's file leaves a *tile* for each stripe: its entries by gene. *Bands* of consecutive genes are
then collected from the tiles and sorted by section and spot, so that a section's block of genes is a single read.
Files are read and not mapped, as mapped pages would count as this process's memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from svgenes._engine.executor import map_tasks
from svgenes._matrix import storage
from svgenes._matrix.stripe import Stripe, cuts, for_kernel
from svgenes._matrix.transpose import SpotOrder, as_block, compressed_rows, join_runs, offsets_of, transpose_rows
from svgenes._model.source import SharedSource
from svgenes._runtime.scratch import written
from svgenes._types import Array, Block, BoolArray, IntArray


@dataclass(frozen=True)
class Tile:
    """A file that holds each gene's offset, then the entries' rows, then their values."""

    path: Path
    first_gene: int
    n_genes: int
    n_entries: int
    dtype: np.dtype

    def read(self, first: int, end: int) -> tuple[IntArray, IntArray, Array]:
        """The offsets of the genes from ``first`` to ``end``, which may reach beyond the tile, and their entries."""
        inside = np.clip(np.arange(first, end + 1) - self.first_gene, 0, self.n_genes)
        with self.path.open("rb") as file:
            offsets = _read_into(file, 8 * inside[0], np.empty(inside[-1] - inside[0] + 1, np.int64))
            start, length, header = offsets[0], offsets[-1] - offsets[0], 8 * (self.n_genes + 1)
            rows, values = np.empty(length, np.int32), np.empty(length, self.dtype)
            _read_into(file, header + 4 * start, rows)
            _read_into(file, header + 4 * self.n_entries + self.dtype.itemsize * start, values)
        return offsets[inside - inside[0]] - start, rows, values


def write_tile(stripe: Stripe, used: BoolArray, dtype: np.dtype, folder: Path) -> tuple[Tile, IntArray]:
    """Save a stripe by gene; also return the number of entries of each of its genes."""
    if stripe.by_gene:
        first_gene, lengths = stripe.first, np.diff(stripe.indptr)
        rows, values = stripe.indices, stripe.with_dtype(dtype).data
    else:
        kept = np.flatnonzero(used[stripe.lines])
        read = compressed_rows(stripe.indptr, stripe.indices, stripe.data)
        genes = transpose_rows(read, kept, np.diff(stripe.indptr)[kept], stripe.width, dtype, 1)
        spots, values = genes.entries(slice(None), dtype)
        first_gene, lengths, rows = 0, genes.n_nonzero, (stripe.first + kept).astype(np.int32)[spots]
    tile = Tile(folder / f"tile-{stripe.first}", first_gene, len(lengths), len(rows), dtype)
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
        for band in np.unique(bands):
            inside = np.flatnonzero(bands == band)
            gaps = np.flatnonzero(starts[inside[1:]] != (starts + lengths)[inside[:-1]])
            with _band_path(self.stem, self.bounds[band]).open("rb") as file:
                for run in np.split(inside, gaps + 1):
                    start, target = starts[run[0]], slice(offsets[run[0]], offsets[run[-1] + 1])
                    _read_into(file, 4 * start, spots[target])
                    _read_into(file, 4 * self.band_sizes[band] + self.dtype.itemsize * start, values[target])
        return as_block(spots, values.astype(float, copy=False), lengths, self.n_spots)


def write_bands(
    tiles: Sequence[Tile], lengths: IntArray, order: SpotOrder, dtype: np.dtype, stem: Path, n_jobs: int
) -> list[GenesOnDisk]:
    """Sort the tiles, whose genes have these ``lengths`` in all, into bands; return each section's genes."""
    bounds = cuts(offsets_of(lengths), storage.DISK_STRIPE)
    write = partial(_write_band, tiles, order, dtype, stem)
    counts = list(map_tasks(write, zip(bounds.tolist(), bounds[1:].tolist()), n_jobs))
    starts = np.hstack([offsets_of(band.ravel())[:-1].reshape(band.shape) for band in counts])
    sizes = np.array([band.sum() for band in counts])
    return [
        GenesOnDisk(stem, bounds, sizes, dtype, own_starts, own_counts, int(n_spots))
        for own_starts, own_counts, n_spots in zip(starts, np.hstack(counts), np.diff(order.bounds))
    ]


def _write_band(
    tiles: Sequence[Tile], order: SpotOrder, dtype: np.dtype, stem: Path, genes: tuple[int, int]
) -> IntArray:
    """Return the number of entries, as sections x genes, which is also their order in the file."""
    stripe = _collect(tiles, *genes, len(order.places), dtype)
    spots, values = np.empty(len(stripe.data), np.int32), np.empty(len(stripe.data), dtype)
    runs = order.sort(stripe, spots, values).T
    del stripe
    _write(_band_path(stem, genes[0]), *join_runs(runs[:-1], runs[1:], spots, values, dtype))
    return np.diff(runs, axis=0)


def _collect(tiles: Sequence[Tile], first: int, end: int, n_rows: int, dtype: np.dtype) -> Stripe:
    overlapping = [tile for tile in tiles if tile.first_gene < end and first < tile.first_gene + tile.n_genes]
    offsets, rows, values = zip(*(tile.read(first, end) for tile in overlapping))
    runs = (np.array(offsets) + offsets_of(np.array([len(part) for part in rows]))[:-1, None]).T
    entries = join_runs(runs[:-1], runs[1:], np.concatenate(rows), np.concatenate(values, dtype=dtype), dtype)
    return Stripe(True, first, n_rows, np.sum(offsets, axis=0), *map(for_kernel, entries))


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
