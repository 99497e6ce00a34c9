"""Keeping what a method fitted to its best genes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from svgenes._runtime.threads import thread_map
from svgenes._stats.multiple import benjamini_hochberg
from svgenes._types import Block, Columns, IntArray

#: Reads the genes at some ascending positions.
Read = Callable[[IntArray], Block]
#: Some rows of a table: each column is an array, or one value for all of them.
Rows = Mapping[str, Any]
Gene = TypeVar("Gene")


def best_fits(
    results: Columns,
    read: Callable[[IntArray], Gene],
    n_genes: int,
    fit: Callable[[Gene], Iterable[Rows]],
    n_jobs: int = 1,
) -> list[Rows]:
    """Apply ``fit`` to each of the best genes alone: the significant ones first, and within those by score."""
    score = results["score"]
    is_called = benjamini_hochberg(results.get("log_pval", np.zeros(len(score)))) < 0.05
    order = np.lexsort((-score, ~(is_called & results.get("passes", True))))
    best = order[np.isfinite(score[order])][:n_genes]
    fits = thread_map(lambda gene: list(fit(gene)), (read(np.array([gene])) for gene in best), n_jobs)
    return [{"gene": gene, **rows} for gene, parts in zip(best, fits) for rows in parts]
