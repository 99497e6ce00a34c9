"""Recognising the negative probes and blanks of imaging platforms."""

import re

import numpy as np
from anndata import AnnData

from svgenes._read.annotations import column
from svgenes._types import BoolArray

_TYPE_COLUMNS = ("feature_types", "feature_type", "codeword_category", "CodeClass")
_CONTROL_TYPE = re.compile(r"negative|blank|unassigned|deprecated|control|false.?code", re.IGNORECASE)
# Xenium, MERFISH and CosMx. Each needs its separator or number, so that genes such as Blnk or Negr1 never match.
_CONTROL_NAME = re.compile(
    r"(NegControl(Probe|Codeword)?|(Unassigned|Deprecated)Codeword|Intergenic_Region|antisense)[_-]"
    r"|(Blank|NegPrb|NegProbe|Negative|FalseCode|SystemControl)[ _-]?\d",
    re.IGNORECASE,
)


def read_controls(table: AnnData) -> BoolArray:
    """Which columns of the matrix measure no gene. A boolean ``var["control_probe"]`` overrides the vendors' marks."""
    if "control_probe" in table.var.columns:
        return column(table, "control_probe", "control_probe", "var").to_numpy(bool, na_value=False, copy=True)
    control = np.array([_CONTROL_NAME.match(name) is not None for name in table.var_names.astype(str).tolist()], bool)
    for name in set(_TYPE_COLUMNS) & set(table.var.columns):
        types = column(table, name, name, "var")
        control |= types.isin([kind for kind in types.unique() if _CONTROL_TYPE.search(str(kind))]).to_numpy()
    return control
