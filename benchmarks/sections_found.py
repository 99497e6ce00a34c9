"""How often the sections of an object are found with no argument, and what the search costs."""

from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

import svgenes as svg
from common import DATA, real, report, seconds
from svgenes._read.layout import read_layout
from svgenes._read.selection import Selection


def outcome(adata: ad.AnnData, truth: np.ndarray) -> str:
    try:
        libraries = read_layout(adata, Selection()).libraries
    except ValueError:
        return "asked"
    if libraries is None:
        return "right" if len(set(truth)) == 1 else "pooled"
    # A crumb between two pieces may go to either.
    counts = pd.crosstab(truth, libraries.codes).to_numpy()
    return "right" if min(counts.max(axis=0).sum(), counts.max(axis=1).sum()) > 0.99 * len(truth) else "split wrongly"


def anonymous(adata: ad.AnnData, truth: np.ndarray) -> tuple[ad.AnnData, np.ndarray]:
    """With nothing to go by but the positions: no telling names of columns or spots, no images and no order of rows."""
    order = np.random.default_rng(0).permutation(adata.n_obs)
    columns = {f"column{number}": adata.obs[name].array[order] for number, name in enumerate(adata.obs)}
    obs = pd.DataFrame(columns, index=np.arange(adata.n_obs).astype(str))
    return ad.AnnData(np.ones((adata.n_obs, 1)), obs=obs, obsm={"spatial": adata.obsm["spatial"][order]}), truth[order]


def twice(one: ad.AnnData, shift: list[float], label: str | None) -> tuple[ad.AnnData, np.ndarray]:
    """A section and its copy, moved by shares of its extent."""
    other, coords = one.copy(), one.obsm["spatial"].astype(float)
    coords[:, :2] += np.ptp(coords[:, :2], axis=0) * shift
    other.obsm["spatial"] = coords
    return ad.concat([one, other], label=label, index_unique="-"), np.repeat([0, 1], one.n_obs)


def accuracy() -> pd.DataFrame:
    rows = []
    for path in sorted(DATA.glob("*.h5ad")):
        adata = real(path.stem)[:, :1].copy()
        truth = adata.obs["section"].cat.codes.to_numpy() if "section" in adata.obs else np.zeros(adata.n_obs, int)
        one = adata[truth == 0].copy()
        one.obs = one.obs.drop(columns="section", errors="ignore")
        cases = {
            "As published": (adata, truth),
            "Columns and spots renamed, rows shuffled": anonymous(adata, truth),
            "Two copies overlaid, column of unknown name": twice(one, [0.13, 0.13], "column"),
            "Two copies overlaid, no column": twice(one, [0.13, 0.13], None),
            "Two copies overlaid, renamed and shuffled": anonymous(*twice(one, [0.13, 0.13], "column")),
            "Two copies 15% of their width apart, no column": twice(one, [1.15, 0], None),
            "Two copies 5% of their width apart, no column": twice(one, [1.05, 0], None),
        }
        rows += [{"object": name, "outcome": outcome(*case)} for name, case in cases.items()]
    found = pd.DataFrame(rows)
    counts = pd.crosstab(found["object"], found["outcome"]).loc[found["object"].unique()]
    return counts.reindex(columns=["right", "asked", "pooled", "split wrongly"], fill_value=0).reset_index()


def cells(n_cells: int, n_cores_a_side: int = 1) -> ad.AnnData:
    rng = np.random.default_rng(0)
    coords = rng.uniform(size=(n_cells, 2)) + 1.4 * rng.integers(n_cores_a_side, size=(n_cells, 2))
    counts = sparse.random(n_cells, 300, 0.1, "csr", np.float32, rng, lambda size: 1 + rng.poisson(1, size))
    return ad.AnnData(counts, obsm={"spatial": coords})


def detect_afresh(adata: ad.AnnData) -> None:
    svg.tl.detect(adata)
    if "svg_section" in adata.obs:
        del adata.obs["svg_section"]


def cost() -> pd.DataFrame:
    objects = {name: real(name) for name in ("dlpfc_151673", "dlpfc_4sections", "xenium_mouse_brain")}
    objects |= {"250,000 cells": cells(250_000), "250,000 cells in 16 cores": cells(250_000, 4)}
    rows = []
    for name, adata in objects.items():
        reading = seconds(partial(read_layout, adata, Selection()), 5)
        whole = seconds(partial(detect_afresh, adata), 3)
        rows.append({"object": name, "detect_seconds": whole, "understanding_seconds": reading})
    return pd.DataFrame(rows)


if __name__ == "__main__":
    report("sections_found", accuracy())
    report("sections_found_cost", cost())
