"""Recognising the negative probes and blanks of imaging platforms."""

import re

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from svgenes._read.annotations import column, genes_named, read_obsm
from svgenes._types import Block, BoolArray, IntArray

_TYPE_COLUMNS = ("feature_types", "feature_type", "codeword_category", "CodeClass")
_CONTROL_TYPE = re.compile(r"negative|blank|unassigned|deprecated|control|false.?code", re.IGNORECASE)
# Xenium, MERFISH and CosMx. Each needs its separator or number, so that genes such as Blnk or Negr1 never match.
_CONTROL_NAME = (
    r"\n(?:(?:NegControl(?:Probe|Codeword)?|(?:Unassigned|Deprecated)Codeword|Intergenic_Region|antisense)[_-]"
    r"|(?:Blank|NegPrb|NegProbe|Negative|FalseCode|SystemControl)[ _-]?\d)"
)
# Where squidpy's and spatialdata-io's readers, and people, keep controls beside the matrix.
_CONTROL_ENTRY = re.compile(r"blanks?(_genes)?|neg(ative)?_?(probes?|prb|controls?)|control_?probes", re.IGNORECASE)
_FIELD_COLUMN = re.compile(r"(fov|field|field.?of.?view|tile)([ _.]?(id|name|labels?))?", re.IGNORECASE)


def read_controls(table: AnnData) -> BoolArray:
    """Which columns of the matrix measure no gene. A boolean ``var["control_probe"]`` overrides the vendors' marks."""
    if "control_probe" in table.var.columns:
        return column(table, "control_probe", "control_probe", "var").to_numpy(bool, na_value=False, copy=True)
    control = genes_named(table, _CONTROL_NAME)
    for name in set(_TYPE_COLUMNS) & set(table.var.columns):
        types = column(table, name, name, "var")
        control |= types.isin([kind for kind in types.unique() if _CONTROL_TYPE.search(str(kind))]).to_numpy()
    return control


def read_other_controls(table: AnnData) -> Block | None:
    """Spots x the control probes that are kept in ``obsm``."""
    found = [read_obsm(table, name, name)[0] for name in table.obsm if _CONTROL_ENTRY.fullmatch(name)]
    found = [np.nan_to_num(counts) for counts in found if counts.size and not (counts < 0).any()]
    return sparse.csc_array(np.hstack(found)) if found else None


def read_fields(table: AnnData) -> IntArray | None:
    """Each spot's field of view, numbered from 0, if the table says."""
    names = [name for name in table.obs.columns if _FIELD_COLUMN.fullmatch(str(name))]
    return pd.factorize(column(table, names[0], names[0]), use_na_sentinel=False)[0] if names else None
