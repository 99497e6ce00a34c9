"""Finding a run's genes in a table that may have been subset, reordered or renamed since."""

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import gene_labels
from svgenes._results.store import genes_were_renamed
from svgenes._types import IntArray

ALL_GONE = "None of the run's tested genes is in the table. If they were renamed, run it again."


def positions_now(table: AnnData, names: pd.Index) -> IntArray:
    """For all of a run's genes in their order, where each is in the table; -1 if it is gone."""
    present = gene_labels(table, None)
    if names.equals(present) or genes_were_renamed(table, names):
        return np.arange(len(names))
    first = np.flatnonzero(~present.duplicated())
    return np.r_[first, -1][present[first].get_indexer(names)]
