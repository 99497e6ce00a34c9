"""BANKSY and GraphST on annotated sections. Run it on one thread, with pybanksy and GraphST installed.

Both follow their authors' tutorials up to the embedding. GraphST's mclust step (model EEE) is scikit-learn's mixture
with a shared covariance here, and BANKSY's resolution is bisected until it gives the annotated number of regions.
"""

import time

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

import svgenes as svg
from annotated import agreement, count_regions, tuning_sections
from common import report


def banksy(adata: ad.AnnData) -> np.ndarray:
    from banksy.embed_banksy import generate_banksy_matrix
    from banksy.initialize_banksy import initialize_banksy
    from banksy.main import LeidenPartition

    # The authors advise a weight of 0.8 for domains among single cells, and 0.2 for spots.
    has_spots = adata.n_vars > 2000
    if has_spots:
        sc.pp.highly_variable_genes(adata, n_top_genes=2000, flavor="seurat_v3", subset=True)
    sc.pp.normalize_total(adata)
    adata.X = adata.X.toarray()
    adata.obs[["x", "y"]] = adata.obsm["spatial"]
    plots = dict.fromkeys(["plt_edge_hist", "plt_nbr_weights", "plt_theta"], False)
    graphs = initialize_banksy(adata, ("x", "y", "spatial"), 18 if has_spots else 15, **plots)
    matrix = generate_banksy_matrix(adata, graphs, [0.2 if has_spots else 0.8], 1, verbose=False)[1].X
    leiden = LeidenPartition(PCA(20, random_state=0).fit_transform(np.nan_to_num(matrix)), num_nn=50, verbose=False)
    low, high = 0.0, 2.0
    for _ in range(10):
        labels = leiden.partition(resolution=(low + high) / 2, n_iterations=-1, seed=1234)[0].dense
        if (found := len(np.unique(labels))) == count_regions(adata):
            break
        low, high = ((low + high) / 2, high) if found < count_regions(adata) else (low, (low + high) / 2)
    return labels


def graphst(adata: ad.AnnData) -> np.ndarray:
    from GraphST.GraphST import GraphST

    embedded = PCA(20, random_state=42).fit_transform(GraphST(adata).train().obsm["emb"])
    return GaussianMixture(count_regions(adata), covariance_type="tied", n_init=5, random_state=0).fit_predict(embedded)


def ours(adata: ad.AnnData) -> np.ndarray:
    svg.tl.domains(adata, count_regions(adata), n_jobs=1)
    return adata.obs["spatial_domain"].to_numpy()


RUNS = {
    "svgenes": (ours, ["B1", "starmap_mpfc", "151673", "osmfish_cortex"]),
    "BANKSY": (banksy, ["B1", "starmap_mpfc", "151673", "osmfish_cortex"]),
    "GraphST": (graphst, ["starmap_mpfc", "B1"]),
}

if __name__ == "__main__":
    sections, rows = tuning_sections(), []
    for method in (ours, banksy):
        method(sections["olfactory_bulb"].copy())  # Imports and compilation are not timed.
    for name, (method, chosen) in RUNS.items():
        for section in chosen:
            adata, start = sections[section], time.process_time()
            adata.obs["spatial_domain"] = method(adata.copy())
            elapsed = time.process_time() - start
            rows.append({"method": name, "section": section, "ARI": agreement(adata), "CPU seconds": elapsed})
    report("domain_peers", pd.DataFrame(rows).round(2))
