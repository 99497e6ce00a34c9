"""Sections whose regions were drawn by their authors, with those regions in ``obs["truth"]``."""

import os
from pathlib import Path

import anndata as ad
from sklearn.metrics import adjusted_rand_score

from common import real

#: File, column and kind of tissue. The default's constants were chosen on these.
_SOURCES = [
    ("dlpfc_4sections", "layer", "human cortex"),
    ("starmap_mpfc", "region", "STARmap"),
    ("osmfish_cortex", "region", "osmFISH"),
    ("st_her2_3patients", "region", "HER2"),
    ("st_her2_3sections", "region", "HER2"),
    ("olfactory_bulb", "layer", "olfactory bulb"),
]
#: Sections that played no part in that choice, as ``<name>.h5ad`` with ``obs["region"]`` in SVGENES_UNSEEN.
_UNSEEN = {"BZ9": "STARmap", "BZ14": "STARmap", "C1": "HER2", "E1": "HER2", "F1": "HER2", "G2": "HER2"}


def with_truth(adata: ad.AnnData, key: str, tissue: str) -> ad.AnnData:
    adata = adata[adata.obs[key] != "Excluded"].copy()
    adata.obs["truth"] = adata.obs[key].where(adata.obs[key] != "undetermined").cat.remove_unused_categories()
    adata.uns["tissue"] = tissue
    return adata


def tuning_sections() -> dict[str, ad.AnnData]:
    sections = {}
    for file, key, tissue in _SOURCES:
        adata = real(file)
        parts = adata.obs.groupby("section", observed=True).indices if "section" in adata.obs else {file: slice(None)}
        sections |= {name: with_truth(adata[rows], key, tissue) for name, rows in parts.items()}
    return {name: adata for name, adata in sections.items() if count_regions(adata)}


def unseen_sections() -> dict[str, ad.AnnData]:
    if not (folder := os.environ.get("SVGENES_UNSEEN")):
        return {}
    return {
        name: with_truth(ad.read_h5ad(Path(folder) / f"{name}.h5ad"), "region", tissue)
        for name, tissue in _UNSEEN.items()
    }


def count_regions(adata: ad.AnnData) -> int:
    return adata.obs["truth"].nunique()


def agreement(adata: ad.AnnData, key: str = "spatial_domain") -> float:
    """The adjusted Rand index, over the spots that have both labels."""
    labelled = adata.obs[["truth", key]].dropna()
    return adjusted_rand_score(labelled["truth"], labelled[key])
