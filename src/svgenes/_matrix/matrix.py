"""The expression matrix, in whatever form it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Any
from uuid import uuid4

import numpy as np
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from numpy.typing import ArrayLike
from scipy import sparse

from svgenes._checks import suggest
from svgenes._matrix.loading import load
from svgenes._matrix.spill import Tile, write_bands, write_tile
from svgenes._matrix.storage import Dense, Storage, mapped_storage, storage_of, stripe_size
from svgenes._matrix.stripe import Stripe, dense_stripe, is_native
from svgenes._matrix.summary import RowSummary, StripeSummary, join_summaries, summarise_stripe
from svgenes._matrix.transpose import GenesInMemory, SpotOrder, compressed_rows, offsets_of, transpose_rows
from svgenes._model.source import GeneSource, Opener
from svgenes._runtime.cluster import active_client
from svgenes._runtime.scratch import ScratchFolder
from svgenes._runtime.threads import at_most_threads
from svgenes._types import Array, BoolArray, FloatArray, IntArray

#: Sections stay in memory by gene, for a second pass, while they have at most this many values in all.
_KEPT_VALUES = 2**28
#: A matrix on disk is loaded, at 4 bytes a count, if that takes less memory than the spots' geometry will, or little.
_LOADED_PER_SPOT = 128
_ALWAYS_LOADED_STRIPES = 4
_MOST_LOADED = 2**27


class Matrix(ABC):
    """Spots x genes, read stripe by stripe and summarised over the ``used`` spots and the ``counted`` genes."""

    def __init__(self, storage: Storage, used: BoolArray, counted: BoolArray, n_jobs: int) -> None:
        self.storage, self.used, self.counted, self.n_jobs = storage, used, counted, n_jobs
        #: Where the values are quickest to read: ``storage``, or a compact copy of it in memory.
        self.nearest, self._lock = storage, Lock()
        self.summary = self._first_pass()
        if not (finite := self.summary.finite_genes).all():  # That may show only in the last stripe.
            self.summary = _summarise(self.nearest, used, counted & finite, n_jobs)

    @abstractmethod
    def openers(self, sections: Sequence[IntArray]) -> list[Opener]:
        """For each section's rows, a function that opens them by gene. Work that sections share is done once."""

    def genes(self, rows: IntArray) -> AbstractContextManager[GeneSource]:
        """Open these rows, in this order, for reading by gene."""
        return self.openers([rows])[0]()

    def _for_all_sections(self, sort: Callable[[], Sequence[GeneSource]]) -> Callable[[], Sequence[GeneSource]]:
        """The first section to be opened sorts them all, on the threads of the others, which wait for it."""

        def alone() -> Sequence[GeneSource]:
            with self._lock, at_most_threads(self.n_jobs):
                return sort()

        return alone

    def _first_pass(self) -> RowSummary:
        if not self.storage.on_disk:
            return _summarise(self.storage, self.used, self.counted, self.n_jobs)
        self.nearest, summary = load(self.storage, self.used, self.counted, self.n_jobs)
        return summary

    def mapped(self, change: Callable[[Stripe], Stripe]) -> "Matrix":
        """With each stripe changed. A matrix on disk stays out of memory."""
        return _matrix_of(mapped_storage(self.storage, change, self.n_jobs), self.used, self.counted, self.n_jobs)


def stored_matrix(table: AnnData, layer: str | None) -> Any:
    """``X`` or a layer, as it is."""
    if layer is not None and layer not in table.layers:
        raise KeyError(f"There is no layer {layer!r}. {suggest(layer, table.layers)}")
    stored = table.X if layer is None else table.layers[layer]
    if stored is None:
        raise ValueError(f"X is empty; name a layer. {suggest('', table.layers)}")
    if np.dtype(stored.dtype).kind not in "biuf":
        raise ValueError(f"The matrix holds {stored.dtype}, not real numbers.")
    if len(stored.shape) != 2:
        raise ValueError(f"The matrix has {len(stored.shape)} axes, not spots and genes alone.")
    return stored


def read_matrix(table: AnnData, layer: str | None, used: BoolArray, control: BoolArray, n_jobs: int) -> Matrix:
    """Take ``X`` or a layer, and summarise the rows that are ``used``."""
    stored = stored_matrix(table, layer)
    matrix = _matrix_of(_storage(stored), used, ~control, n_jobs)
    if sparse.issparse(stored) and (matrix.summary.has_duplicates or not is_native(stored.dtype)):
        stored = stored.astype(float, copy=True)
        stored.sum_duplicates()
        matrix.storage = matrix.nearest = storage_of(stored)
    return matrix


def read_gene_columns(table: AnnData, layer: str | None, positions: ArrayLike) -> FloatArray:
    """Spots x the few genes at these positions, in the order given, as they are stored."""
    stored = stored_matrix(table, layer)
    genes, order = np.unique(np.arange(table.n_vars)[np.asarray(positions, int)], return_inverse=True)
    if not len(genes):
        return np.empty((table.n_obs, 0))
    if _is_lazy(stored):
        from svgenes._matrix.lazy import lazy_columns
        from svgenes._matrix.lazy_files import file_behind

        rows = file_behind(stored) if sparse.issparse(stored._meta) else None
        columns = lazy_columns(stored, genes) if rows is None or rows.by_gene else _columns_in(rows, genes)
    elif isinstance(stored, CSRDataset):
        columns = _columns_in(storage_of(stored), genes)
    else:
        columns = _as_floats(stored[:, genes])
    return columns[:, order]


def is_on_disk(table: AnnData, layer: str | None) -> bool:
    """Whether ``X`` or a layer is backed or lazy."""
    stored = stored_matrix(table, layer)
    return not (sparse.issparse(stored) or isinstance(stored, np.ndarray))


def layers_with_counts(table: AnnData) -> list[str]:
    """The layers whose first rows, or genes if they are stored by gene, hold non-negative whole numbers."""
    heads = {name: _first_values(table.layers[name]) for name in table.layers if name is not None}
    return [name for name, values in heads.items() if ((values >= 0) & (values == np.floor(values))).all()]


def _storage(stored: Any) -> Storage:
    if not _is_lazy(stored):
        return storage_of(stored)
    from svgenes._matrix.lazy import lazy_storage

    return lazy_storage(stored)


def _matrix_of(storage: Storage, used: BoolArray, counted: BoolArray, n_jobs: int) -> Matrix:
    return (_OnDisk if _is_spilled(storage) else _ByGene if storage.by_gene else _BySpot)(
        storage, used, counted, n_jobs
    )


def _is_spilled(storage: Storage) -> bool:
    """A cluster's workers can read scratch files, but not this process's memory."""
    little = _ALWAYS_LOADED_STRIPES * stripe_size(storage.shape, by_gene=False, on_disk=True)
    fits = storage.n_values <= min(max(_LOADED_PER_SPOT * storage.shape[0], little), _MOST_LOADED)
    return storage.on_disk and not (fits and active_client() is None)


def _is_lazy(stored: Any) -> bool:
    return hasattr(stored, "__dask_graph__")


def _as_floats(part: Any) -> FloatArray:
    return part.astype(float).toarray() if sparse.issparse(part) else np.asarray(part, float)


def _columns_in(rows: Storage, genes: IntArray) -> FloatArray:
    return np.vstack(list(rows.map(partial(_columns_of, genes), 1)))


def _columns_of(genes: IntArray, stripe: Stripe) -> FloatArray:
    return _as_floats(stripe.to_scipy()[:, genes])


def _first_values(stored: Any) -> FloatArray:
    if _is_lazy(stored):
        head = stored.blocks[0, 0].compute()
    else:
        head = stored[:, :1000] if isinstance(stored, CSCDataset) else stored[:1000]
    return np.asarray(head.data if sparse.issparse(head) else head, float)


def _summarise(storage: Storage, used: BoolArray, counted: BoolArray, n_jobs: int) -> RowSummary:
    parts = storage.map(partial(_summary_of, used, counted), min(n_jobs, len(storage.bounds) - 1))
    return join_summaries(parts, used, len(counted))


def _summary_of(used: BoolArray, counted: BoolArray, stripe: Stripe) -> StripeSummary:
    return summarise_stripe(stripe, used, counted)[1]


class _BySpot(Matrix):
    """Any row is at hand, so each section is transposed when it is opened."""

    def openers(self, sections: Sequence[IntArray]) -> list[Opener]:
        is_kept = np.cumsum([self.summary.lengths[rows].sum() for rows in sections]) <= _KEPT_VALUES
        is_kept[:1] = True
        openers: list[Opener] = [partial(self._open, rows) for rows in sections]
        return [cache(opener) if kept else opener for opener, kept in zip(openers, is_kept)]

    def _open(self, rows: IntArray) -> AbstractContextManager[GeneSource]:
        storage, summary = self.nearest, self.summary
        read = self._dense_rows if isinstance(storage, Dense) else compressed_rows(**storage.node)
        return nullcontext(transpose_rows(read, rows, summary.lengths[rows], storage.width, summary.dtype, self.n_jobs))

    def _dense_rows(self, rows: IntArray) -> tuple[IntArray, IntArray, IntArray, Array]:
        tile = dense_stripe(False, 0, self.storage.node, rows)
        return tile.indptr[:-1], tile.indptr[1:], tile.indices, tile.data


class _ByGene(Matrix):
    """Finding one section's entries takes a pass over all of them, so all sections are sorted together."""

    def openers(self, sections: Sequence[IntArray]) -> list[Opener]:
        sources = self._for_all_sections(cache(partial(self._sort, sections)))
        return [partial(_open_one, sources, number) for number in range(len(sections))]

    def _sort(self, sections: Sequence[IntArray]) -> Sequence[GeneSource]:
        order, offsets = SpotOrder.of(sections, self.storage.shape[0]), offsets_of(self.summary.lengths)
        spots, values = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], self.summary.dtype)

        def sort(stripe: Stripe) -> IntArray:
            start = offsets[stripe.first]
            return start + order.sort(stripe, spots[start:], values[start:])

        runs = np.vstack(list(self.nearest.map(sort, self.n_jobs))).T
        return [
            GenesInMemory(starts[None], ends[None], np.zeros(1, int), spots, values, len(rows), ends - starts)
            for starts, ends, rows in zip(runs, runs[1:], sections)
        ]


def _open_one(sources: Callable[[], Sequence[GeneSource]], number: int) -> AbstractContextManager[GeneSource]:
    return nullcontext(sources()[number])


class _OnDisk(Matrix):
    """Read once, into scratch files that last until the tool's call ends and are made anew if a later call asks."""

    def openers(self, sections: Sequence[IntArray]) -> list[Opener]:
        @cache
        def bands_in(folder: Path) -> Sequence[GeneSource]:
            order, stem = SpotOrder.of(sections, self.storage.shape[0]), folder / f"band-{uuid4().hex}"
            if not self.storage.by_gene:
                order = replace(order, places=order.places[self.used])
            return write_bands(self.tiles, self.lengths, order, self.summary.dtype, stem, self.n_jobs)

        def sources() -> Sequence[GeneSource]:
            if not self.folder.exists:
                self._first_pass()
            return bands_in(self.folder.path)

        shared = self._for_all_sections(sources)
        return [partial(_open_one, shared, number) for number in range(len(sections))]

    def _first_pass(self) -> RowSummary:
        self.folder = ScratchFolder()
        self.tiles: list[Tile] = []
        self.lengths = np.zeros(len(self.counted), np.int64)

        def summaries() -> Iterator[StripeSummary]:
            spill = partial(_spill_stripe, self.used, self.counted, self.folder.path)
            for summary, tile, lengths in self.storage.map(spill, self.n_jobs):
                self.tiles.append(tile)
                self.lengths[tile.first_gene : tile.first_gene + tile.n_genes] += lengths
                yield summary

        try:
            return join_summaries(summaries(), self.used, len(self.counted))
        except BaseException:
            self.folder.remove()
            raise


def _spill_stripe(
    used: BoolArray, counted: BoolArray, folder: Path, stripe: Stripe
) -> tuple[StripeSummary, Tile, IntArray]:
    stripe, summary = summarise_stripe(stripe, used, counted)
    return summary, *write_tile(stripe, used, summary.dtype, folder)
