"""Clusters made from the same counts give no markers on noise, and keep the real ones."""

import numpy as np
import pytest
import scanpy as sc
from sklearn.cluster import KMeans

from tissues import real, run
from uneven import counted, flat_means, with_markers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def clustered(adata, key="leiden"):
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, 20)
    sc.pp.neighbors(adata, method="gauss")  # UMAP's weights take long to compile.
    sc.tl.leiden(adata, key_added=key, flavor="igraph", n_iterations=2)
    return adata


@pytest.mark.parametrize("seed", range(3))
def test_clusters_of_noise_have_no_markers_under_any_name(seed):
    rng = np.random.default_rng(seed)
    adata = clustered(counted(*flat_means(rng, 1000, 100), rng), "res_1")
    adata.obs["named"] = adata.obs["res_1"].astype(int) % 3
    adata.obs["groups"] = KMeans(4, random_state=0).fit_predict(adata.obsm["X_pca"])
    for key in ("res_1", "named", "groups"):
        assert run(adata, domain_key=key)["significant"].sum() <= 1
    assert run(adata, "spagcn", domain_key="res_1")["significant"].sum() <= 1
    del adata.obsm["X_pca"]
    assert run(adata, domain_key="groups")["significant"].sum() > 20  # What testing them plainly gives.


def test_drawn_regions_are_tested_on_all_spots(caplog):
    rng = np.random.default_rng(0)
    adata = clustered(counted(*with_markers(*flat_means(rng, 1000, 100), fold=1.3), rng))
    assert run(adata, domain_key="side")["significant"][:10].all()
    assert "clustering" not in caplog.text


def test_clusters_of_the_cortex_keep_the_layers_markers():
    adata = real("dlpfc_151673")
    table = run(clustered(adata[:, adata.X.getnnz(axis=0) > 300].copy()), domain_key="leiden")
    assert table.loc[["MBP", "MOBP", "PCP4", "KRT17", "HPCAL1", "NEFM"], "significant"].all()
