"""Robinson and Oshlack's trimmed mean of M-values."""

import numpy as np
import pandas as pd
from scipy import sparse

from svgenes._stats.blocks import entry_owners
from svgenes._types import FloatArray

_TRIM_RATIO, _TRIM_ABUNDANCE = 0.3, 0.05


def tmm_factors(counts: sparse.csr_array) -> FloatArray:
    """Each spot's factor on its total, with geometric mean 1. ``counts`` is spots x genes, and no spot is empty."""
    totals = counts.sum(axis=1)
    quartiles = _upper_quartiles(counts) / totals
    if np.median(quartiles) > 0:
        chosen = np.abs(quartiles - quartiles.mean()).argmin()
    else:
        chosen = counts.sqrt().sum(axis=1).argmax()
    reference = counts[[chosen]].toarray()[0]
    shared = counts[:, reference > 0].tocoo()
    spot, own, other = shared.row, shared.data, reference[reference > 0][shared.col]

    own_share, other_share = own / totals[spot], other / totals[chosen]
    ratio = np.log2(own_share / other_share)
    n_shared, kept = np.bincount(spot)[spot], np.ones(len(spot), bool)
    for values, trim in ((ratio, _TRIM_RATIO), (np.log2(own_share) + np.log2(other_share), _TRIM_ABUNDANCE)):
        rank, lowest = pd.Series(values).groupby(spot).rank().to_numpy(), np.floor(n_shared * trim) + 1
        kept &= (rank >= lowest) & (rank <= n_shared + 1 - lowest)
    weight = kept / np.maximum((1 - own_share) / own + (1 - other_share) / other, 1e-12)
    log_factors = np.bincount(spot, weight * ratio, len(totals)) / np.bincount(spot, weight, len(totals)).clip(1e-300)
    return 2 ** (log_factors - log_factors.mean())


def _upper_quartiles(counts: sparse.csr_array) -> FloatArray:
    """Of each spot's counts, zeros included."""
    n_nonzero, n_genes = np.diff(counts.indptr), counts.shape[1]
    descending = counts.data[np.lexsort((-counts.data, entry_owners(counts)))]
    place, fraction = divmod((n_genes - 1) / 4, 1)
    upper, lower = (
        np.where(rank < n_nonzero, descending.take(counts.indptr[:-1] + rank, mode="clip"), 0)
        for rank in (int(place), int(place) + 1)
    )
    return upper + fraction * (lower - upper)
