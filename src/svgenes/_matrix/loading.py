"""Loading a matrix from disk in the smallest types that hold it, where that is cheaper than scratch files."""

import numpy as np

from svgenes._matrix.storage import Storage, compressed_storage
from svgenes._matrix.stripe import Stripe
from svgenes._matrix.summary import RowSummary, StripeSummary, join_summaries, summarise_stripe
from svgenes._matrix.transpose import offsets_of
from svgenes._runtime.threads import thread_map
from svgenes._types import Array, BoolArray, IntArray


def load(storage: Storage, used: BoolArray, counted: BoolArray, n_jobs: int) -> tuple[Storage, RowSummary]:
    """Return the copy, and the summary over the ``used`` spots and the ``counted`` genes, from one pass."""
    index_type = np.uint16 if storage.width <= 2**16 else np.int32
    by_first_line: dict[int, tuple[IntArray, Array]] = {}

    def keep(stripe: Stripe) -> StripeSummary:
        stripe, summary = summarise_stripe(stripe, used, counted)
        by_first_line[stripe.first] = stripe.indices.astype(index_type), stripe.data.astype(summary.dtype)
        return summary

    summary = join_summaries(storage.map(keep, n_jobs), used, len(counted))
    indptr = offsets_of(summary.lengths)
    indices, data = np.empty(indptr[-1], index_type), np.empty(indptr[-1], summary.dtype)

    def move(first: int) -> None:
        own_indices, own_data = by_first_line.pop(first)
        entries = slice(indptr[first], indptr[first] + len(own_data))
        indices[entries], data[entries] = own_indices, own_data

    list(thread_map(move, list(by_first_line), n_jobs))
    return compressed_storage(indptr, indices, data, storage.shape, storage.by_gene), summary
