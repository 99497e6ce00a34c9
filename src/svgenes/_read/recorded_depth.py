"""The depth of all genes, for an object from which genes were dropped since."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._matrix.matrix import Matrix
from svgenes._read.annotations import column
from svgenes._types import FloatArray

# As scanpy, Seurat, scater and Giotto name a spot's total, and its number of detected genes.
_TOTALS = {
    "total_counts": "n_genes_by_counts",
    "n_counts": "n_genes",
    "nCount_Spatial": "nFeature_Spatial",
    "nCount_RNA": "nFeature_RNA",
    "sum": "detected",
    "sum_umi": "sum_gene",
    "total_expr": "nr_feats",
}


@dataclass(frozen=True, eq=False)
class RecordedDepth:
    """Per row of the table; NaN where it is not known."""

    reference: FloatArray
    #: The reference with less noise. If None, it is worked out from ``totals``.
    depth: FloatArray | None
    totals: FloatArray
    #: Where it was found, for the user, and the number of genes that it came from if that is known.
    origin: str
    n_genes: int = 0


def depth_of_dropped_genes(table: AnnData, matrix: Matrix) -> RecordedDepth | None:
    """From totals that quality control left in ``obs``, if they show that most of the genes are gone.

    The genes that were kept may have been chosen for their patterns, so the depth is that of the others.
    """
    summary, used = matrix.summary, matrix.used
    for name, detected_name in _TOTALS.items():
        if name not in table.obs.columns:
            continue
        totals = _numbers(table, name)
        dropped = totals - summary.totals
        if not (dropped[used] >= 0).all() or (totals[used] % 1).any():
            continue  # Not a total of these counts.
        # A few dropped genes, as the mitochondrial ones, can hold many counts and are no reference.
        if detected_name in table.obs.columns:
            is_most = summary.n_detected[used].sum() < 2 / 3 * _numbers(table, detected_name)[used].sum()
        else:
            is_most = summary.totals[used].sum() < totals[used].sum() / 3
        if is_most and dropped[used].any():
            return RecordedDepth(dropped, None, totals, f"obs[{name!r}]")
    return None


def _numbers(table: AnnData, name: str) -> FloatArray:
    return pd.to_numeric(column(table, name, name), errors="coerce").to_numpy(float, na_value=np.nan)
