"""Keeping what a method fitted to its best genes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from svgenes._stats.multiple import benjamini_hochberg
from svgenes._types import Block, Columns, IntArray

#: Reads the genes at some ascending positions.
Read = Callable[[IntArray], Block]
#: Some rows of a table: each column is an array, or one value for all of them.
Rows = Mapping[str, Any]


def best_fits(results: Columns, read: Read, n_genes: int, fit: Callable[[Block], Iterable[Rows]]) -> list[Rows]:
    """Apply ``fit`` to each of the best genes alone: the significant ones first, and within those by score."""
    score = results["score"]
    is_called = benjamini_hochberg(results.get("log_pval", np.zeros(len(score)))) < 0.05
    order = np.lexsort((-score, ~(is_called & results.get("passes", True))))
    best = order[np.isfinite(score[order])][:n_genes]
    return [{"gene": gene, **rows} for gene in best for rows in fit(read(np.array([gene])))]
