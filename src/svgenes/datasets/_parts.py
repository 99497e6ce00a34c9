"""A matrix of counts that is drawn part by part, in another order than that of its rows."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias
from uuid import uuid4

import numpy as np
from scipy import sparse

from svgenes._runtime.scratch import ScratchFolder
from svgenes._tools.saved_rows import Rows, SavedRows
from svgenes._types import IntArray

#: Some rows of the matrix, and counts to add to them.
Part: TypeAlias = tuple[IntArray, sparse.csr_matrix]

#: About how many values go into a scratch file, and into a chunk of the lazy matrix.
_VALUES_AT_ONCE = 2**22


def consecutive(chunks: Iterable[sparse.csr_matrix]) -> Iterator[Part]:
    """Chunks that follow one another from the first row."""
    end = 0
    for chunk in chunks:
        end += chunk.shape[0]
        yield np.arange(end - chunk.shape[0], end), chunk


def summed(parts: Iterable[Part], n_rows: int) -> sparse.csr_matrix:
    """The matrix, in memory. Rows that no part names are empty."""
    rows, counts = _stacked(list(parts))
    if np.bincount(rows, minlength=1).max() > 1:
        entries = counts.tocoo()
        return sparse.csr_matrix((entries.data, (rows[entries.row], entries.col)), (n_rows, counts.shape[1]))
    lengths = np.zeros(n_rows + 1, np.int64)
    lengths[rows + 1] = np.diff(counts.indptr)
    counts = counts[np.argsort(rows, kind="stable")]
    return sparse.csr_matrix((counts.data, counts.indices, np.cumsum(lengths)), (n_rows, counts.shape[1]))


def summed_on_disk(parts: Iterable[Part], n_rows: int) -> Any:
    """The matrix as a Dask array over scratch files."""
    import dask.array

    folder, saved, lengths = ScratchFolder(), [], np.zeros(n_rows, np.int64)
    for rows, counts in batched(parts):
        order = np.argsort(rows, kind="stable")
        saved.append((rows[order], SavedRows.of(counts[order], folder)))
        np.add.at(lengths, rows, np.diff(counts.indptr))
    bounds = np.r_[0, 1 + np.flatnonzero(np.diff(np.cumsum(lengths) // _VALUES_AT_ONCE)), n_rows].tolist()
    name = f"counts-{uuid4().hex}"
    tasks = {(name, n, 0): (partial(_band, saved, *band),) for n, band in enumerate(zip(bounds, bounds[1:]))}
    chunks = tuple(np.diff(bounds).tolist()), (counts.shape[1],)
    return dask.array.Array(tasks, name, chunks, meta=sparse.csr_matrix((0, 0), dtype=counts.dtype))


def _band(saved: Sequence[tuple[IntArray, Rows]], first: int, end: int) -> sparse.csr_matrix:
    spans = [(rows, counts, slice(*np.searchsorted(rows, [first, end]))) for rows, counts in saved]
    spans = [span for span in spans if span[2].stop > span[2].start] or spans[:1]
    return summed(((rows[span] - first, counts[span]) for rows, counts, span in spans), end - first)


def batched(parts: Iterable[Part]) -> Iterator[Part]:
    """Join consecutive parts into few that are worth a file."""
    waiting, n_values = [], 0
    for part in parts:
        waiting.append(part)
        if (n_values := n_values + part[1].nnz) >= _VALUES_AT_ONCE:
            yield _stacked(waiting)
            waiting, n_values = [], 0
    if waiting:
        yield _stacked(waiting)


def _stacked(parts: Sequence[Part]) -> Part:
    rows, counts = zip(*parts)
    return np.concatenate(rows), sparse.csr_matrix(sparse.vstack(counts, format="csr"))
