"""The time of each step from a structure to its genes, beside the default test on the same data."""

import tempfile
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import shapely
from scipy import sparse

import svgenes as svg
from common import real, report, seconds


def many_cells(n_cells: int, n_genes: int = 300) -> ad.AnnData:
    """About 45 genes a cell, of which the first 30 are raised in a disc."""
    rng = np.random.default_rng(0)
    coords = rng.uniform(0, 10 * np.sqrt(n_cells), (n_cells, 2))
    inside = np.hypot(*(coords / coords.max() - 0.5).T) < 0.25
    cells = [np.unique(rng.integers(n_cells, size=n_cells // 6)) for _ in range(n_genes)]
    counts = [1 + 2 * (inside[own] & (gene < 30)) + (rng.random(len(own)) < 0.3) for gene, own in enumerate(cells)]
    starts = np.r_[0, np.cumsum([len(own) for own in cells])]
    parts = np.concatenate(counts, dtype=np.float32), np.concatenate(cells, dtype=np.int32), starts
    adata = ad.AnnData(sparse.csc_matrix(parts, shape=(n_cells, n_genes)).tocsr(), obsm={"spatial": coords})
    adata.obs["inside"] = inside
    return adata


def timed(name: str, adata: ad.AnnData) -> dict[str, object]:
    coords = np.asarray(adata.obsm["spatial"])
    disc = shapely.Point(coords.mean(axis=0)).buffer(np.ptp(coords) / 4, quad_segs=250)
    steps = {
        "detect (baseline)": lambda: svg.tl.detect(adata),
        "get.top": lambda: svg.get.top(adata),
        "distance to a polygon": lambda: svg.tl.distance(adata, to=disc),
        "distance to a mask": lambda: svg.tl.distance(adata, to="inside"),
        "gradients": lambda: svg.tl.gradients(adata, "distance"),
        "learn_axis": lambda: svg.tl.learn_axis(adata),
        "gradients on it": lambda: svg.tl.gradients(adata, "axis"),
    }
    if adata.isbacked:
        steps = {name: steps[name] for name in ("detect (baseline)", "get.top", "gradients")}
    row = {"data": name, "spots": adata.n_obs, "genes": adata.n_vars}
    return row | {f"{step}, s": seconds(call) for step, call in steps.items()}


def main() -> None:
    timed("compiling", many_cells(2000))
    cortex = real("dlpfc_151673")
    cortex.obs["inside"] = cortex.obs["layer"] == "WM"
    large = many_cells(1_000_000)
    rows = [timed("Visium cortex", cortex), timed("Simulated cells", large)]
    with tempfile.TemporaryDirectory() as folder:
        large.write_h5ad(Path(folder) / "large.h5ad")
        backed = ad.read_h5ad(Path(folder) / "large.h5ad", backed="r")
        rows.append(timed("The same, from disk", backed))
        backed.file.close()
    report("gradients_speed", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
