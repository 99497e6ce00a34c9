"""An axis in ``obs``, and its stand-ins if it was learned from these counts."""

from dataclasses import dataclass
from zlib import crc32

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import column, read_obsm
from svgenes._types import FloatArray, IntArray

#: ``learn_axis`` writes ``obsm[key + HELD_OUT]``, the axis and then a stand-in for each fold, and ``var[key + FOLD]``.
HELD_OUT, FOLD = "_held_out", "_fold"
N_FOLDS = 4


def read_axis(table: AnnData, name: str) -> FloatArray:
    """Numbers, or ordered categories as 0, 1, 2, ...; NaN where a spot has none."""
    values = column(table, name, "along")
    if isinstance(values.dtype, pd.CategoricalDtype) and values.cat.ordered:
        return np.where(values.isna(), np.nan, values.cat.codes)
    if not pd.api.types.is_numeric_dtype(values):
        raise ValueError(
            f"along={name!r} holds labels without an order. Measure a distance to one of them with svg.tl.distance, "
            "or make the column an ordered categorical."
        )
    numbers = values.to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def folds_of(genes: pd.Index) -> IntArray:
    """Each gene's fold, by its name alone."""
    return np.array([crc32(str(name).encode()) % N_FOLDS for name in genes], np.int8)


@dataclass(frozen=True, eq=False)
class StandIns:
    """For each fold of the genes, the axis as the other genes drew it, at the spots that had no part in that."""

    key: str
    #: Spots x folds, on the scale of the user's column; NaN at the spots that drew them.
    axes: FloatArray
    folds: IntArray

    @classmethod
    def of(cls, table: AnnData, along: FloatArray) -> "StandIns | None":
        """Recognises a learned axis by its order, so also if it was renamed, reversed or rescaled."""
        for key in (name.removesuffix(HELD_OUT) for name in table.obsm if name.endswith(HELD_OUT)):
            stored = read_obsm(table, key + HELD_OUT, "along")[0]
            known = np.flatnonzero(np.isfinite(stored[:, 0]) & np.isfinite(along))
            if stored.shape[1] != 1 + N_FOLDS or len(known) < 3:
                continue
            order = known[np.argsort(stored[known, 0])]
            if (steps := np.diff(along[order])).min() >= 0 or steps.max() <= 0:
                axes = np.interp(stored[:, 1:], stored[order, 0], along[order])
                has_folds = key + FOLD in table.var.columns
                folds = column(table, key + FOLD, "along", "var").to_numpy() if has_folds else folds_of(table.var_names)
                return cls(key, axes, folds)
        return None
