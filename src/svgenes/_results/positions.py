"""Finding a run's genes in a table that may have been subset, reordered or renamed since."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique

from svgenes._read.annotations import gene_labels
from svgenes._results.store import stored_runs
from svgenes._types import FloatArray, IntArray

ALL_GONE = "None of the run's tested genes is in the table. If they were renamed, run it again."


def positions_now(table: AnnData, names: pd.Index) -> IntArray:
    """For all of a run's genes in their order, where each is in the table; -1 if it is gone."""
    present = gene_labels(table, None)
    if names.equals(present) and names.is_unique:
        return np.arange(len(names))
    # Namesakes are matched in their order, under the names that var_names_make_unique gives them.
    found = _made_unique(present).get_indexer(_made_unique(names.astype(str)))
    for then, now in _scores(table, names):
        if np.array_equal(then, now, equal_nan=True):
            return np.arange(len(names))
        # A score travels with its gene through any renaming and subsetting, so it outranks the name.
        telling = np.flatnonzero(np.isfinite(then) & ~pd.Index(then).duplicated(keep=False))
        first = np.flatnonzero(~pd.Index(now).duplicated())
        by_score = np.r_[first, -1][pd.Index(now[first]).get_indexer(then[telling])]
        found[np.isin(found, by_score)] = -1
        found[telling] = by_score
        break
    return found


def _made_unique(names: pd.Index) -> pd.Index:
    with warnings.catch_warnings(action="ignore"):  # Of suffixes that make names harder to read.
        return make_index_unique(names)


def _scores(table: AnnData, names: pd.Index) -> Iterator[tuple[FloatArray, FloatArray]]:
    """The scores of a run on genes of these names, and the column of ``var`` that still holds some or all of them."""
    columns = [name for name in table.var.columns if str(name).startswith("svg_") and name.endswith("_score")]
    for entry in reversed(stored_runs(table).values()):
        if "score" in entry.get("genes", ()) and entry["genes"].index.equals(names):
            then = entry["genes"]["score"].to_numpy(float)
            for now in (np.asarray(table.var[name], float) for name in columns):
                if np.isfinite(now).any() and np.isin(now[np.isfinite(now)], then).all():
                    yield then, now
