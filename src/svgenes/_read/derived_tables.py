"""Tables that describe the user's spots and hold other counts."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from svgenes._model.source import SectionData
from svgenes._read.layout import Spots
from svgenes._read.platforms import UNIT_KEY
from svgenes._read.study import Inputs
from svgenes._types import IntArray


def with_counts(layout: Spots, counts: Any, var: pd.DataFrame | None = None) -> Spots:
    """The layout of a table that has these counts and genes, and shares all else with the user's, for reading only."""
    table = layout.table
    replica = AnnData(counts)
    # Set afterwards, as the constructor warns of duplicate names.
    replica.obs, replica.var = _in_memory(table.obs), _in_memory(table.var if var is None else var)
    replica.obsm, replica.obsp, replica.uns = dict(table.obsm), dict(table.obsp), dict(table.uns)
    return replace(layout, table=replica, selection=replace(layout.selection, layer=None))


def spots_only(layout: Spots, rows: IntArray, genes: IntArray) -> AnnData:
    """An independent table with these spots' annotations, positions and images, these genes' names, and no matrix."""
    table = layout.table
    replica = AnnData(shape=(len(rows), len(genes)))
    replica.obs = _in_memory(table.obs).iloc[rows].copy()
    replica.var = pd.DataFrame(index=table.var_names[genes])
    replica.obsm["spatial"] = layout.coords[rows]
    replica.uns[UNIT_KEY] = layout.unit
    if layout.libraries is not None:
        replica.obs["section"] = pd.Categorical(np.array(layout.libraries.names, object)[layout.libraries.codes[rows]])
    if "spatial" in table.uns and layout.frame == "spatial":
        replica.uns["spatial"] = deepcopy(table.uns["spatial"])
    return replica


def _in_memory(frame: Any) -> pd.DataFrame:
    return frame.copy(deep=False) if isinstance(frame, pd.DataFrame) else frame.to_memory()


def section_table(study: Inputs, piece: SectionData) -> AnnData:
    """One section as an independent table in memory, whose ``var`` says nothing but which columns are controls."""
    layout, rows, genes = study.layout, piece.section.rows, np.arange(len(study.genes))
    replica = spots_only(layout, rows, genes)
    with piece.open() as source:
        replica.X = sparse.csr_matrix(source.read(genes), dtype=np.float32)
    for name, values in layout.table.obsm.items():
        if name == "spatial":
            continue
        if hasattr(values, "iloc"):
            replica.obsm[name] = _in_memory(values).iloc[rows].set_axis(replica.obs_names)
        else:
            replica.obsm[name] = values[rows]
    replica.var["control_probe"] = study.roles.control
    return replica
