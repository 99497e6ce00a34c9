"""Telling genes from the antibodies, peaks and other features that share their matrix."""

import re

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import column, genes_named
from svgenes._types import BoolArray

GENES = "genes"
_TYPE_COLUMNS = ("feature_types", "feature_type", "modality", "assay", "target_type", "analyte")
# Anything else in such a column, as CELLxGENE's "protein_coding" or Xenium's "predesigned_gene", is a kind of gene.
_OTHER_TYPES = {
    "antibodies": r"antibody.*|antigen.*|adt|ab|prot|proteins?|protein.expression|cite.*",
    "peaks": r"peaks?|atac|chromatin.*",
    "guides": r"crispr.*|guides?|gdo",
    "hashtags": r"multiplexing.*|hto|hashtags?",
}
_ANTIBODY_START, _ANTIBODY_END = r"\n(?:adt|prot|protein)[_:-].", r"[_.-](?:totalseq[a-d]?|adt|prot|protein)(?=\n)"


def read_modalities(table: AnnData, control: BoolArray) -> dict[str, BoolArray]:
    """The columns of each modality, genes first. Control probes go with the first."""
    found = {"antibodies": genes_named(table, _ANTIBODY_START) | genes_named(table, _ANTIBODY_END)}
    for name in table.var.columns:
        if str(name).lower() in _TYPE_COLUMNS:
            codes, types = pd.factorize(column(table, name, name, "var"))
            for modality, pattern in _OTHER_TYPES.items():
                matching = [code for code, kind in enumerate(types) if re.fullmatch(pattern, str(kind), re.IGNORECASE)]
                found[modality] = found.get(modality, False) | np.isin(codes, matching)
    modalities, taken = {}, control.copy()
    for modality, columns in found.items():
        modalities[modality] = columns & ~taken
        taken |= columns
    modalities = {name: columns for name, columns in ({GENES: ~taken} | modalities).items() if columns.any()}
    modalities[next(iter(modalities))] |= control
    return modalities
