import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import svgenes as svg
import tissues

N_NULL = 400


def bands(*, lattice=True, seed=0):
    """Three bands, with a step and a peak at the first border, and null genes that have gradients through both."""
    rng = np.random.default_rng(seed)
    coords = np.indices((36, 36)).reshape(2, -1).T + (0.5 if lattice else rng.random((36**2, 2)))
    x, depth = coords[:, :1], rng.lognormal(0, 0.4, (len(coords), 1))
    null = rng.normal(-1, 1.5, N_NULL) + rng.normal(0, 0.05, N_NULL) * (x - 18)
    log_mean = np.c_[
        1 + np.log(4) * (x > 12), 3 - np.log(8) * (x > 24), 1 + np.log(4) * np.exp(-((x - 12) ** 2) / 2), null
    ]
    counts = rng.poisson(depth * np.exp(log_mean) * rng.gamma(5, 0.2, log_mean.shape))
    adata = ad.AnnData(sparse.csr_matrix(counts.astype(float)), obsm={"spatial": coords})
    adata.var_names = ["up", "down", "peak", *(f"null{number}" for number in range(N_NULL))]
    adata.obs["domain"] = pd.Categorical.from_codes(np.digitize(x[:, 0], [12, 24]), ["L1", "L2/3", "L4"])
    adata.obs["depth"] = depth[:, 0]
    return adata


@pytest.mark.parametrize("lattice", [True, False], ids=["lattice", "scattered"])
def test_finds_steps_and_peaks_but_not_gradients(lattice):
    adata = bands(lattice=lattice)
    svg.tl.boundary_genes(adata, "domain", size_factors="depth")
    genes, borders = svg.get.results(adata), svg.get.results(adata, by="group").set_index(["gene", "group"])
    planted = genes.loc[["up", "down", "peak"]]
    assert planted["significant"].all()
    assert list(planted["group"]) == ["L1 | L2/3", "L2/3 | L4", "L1 | L2/3"]
    assert list(planted["kind"]) == ["step", "step", "peak"]
    assert borders.loc[("up", "L1 | L2/3"), "step"] == pytest.approx(2, abs=0.5)
    assert borders.loc[("down", "L2/3 | L4"), "step"] == pytest.approx(-3, abs=0.5)
    assert borders.loc[("peak", "L1 | L2/3"), "peak"] == pytest.approx(2, abs=0.5)
    assert not borders.loc[("up", "L2/3 | L4"), "significant"]
    null = genes["pval"].drop(planted.index).dropna()
    assert 2 <= (null < 0.05).sum() <= stats.binom.ppf(0.99, len(null), 0.06)
    assert (null < 0.001).sum() <= stats.binom.ppf(0.99, len(null), 0.002)
    assert adata.var.columns.empty


def test_unit_order_and_threads_do_not_matter():
    adata = tissues.planted(lattice=True)
    expected = svg.get.results(svg.tl.boundary_genes(adata, "domain", n_jobs=1, copy=True))
    moved = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    moved.obsm["spatial"] = moved.obsm["spatial"] * 1e-3 + 5
    svg.tl.boundary_genes(moved, "domain", n_jobs=2)
    pd.testing.assert_frame_equal(svg.get.results(moved), expected, rtol=1e-5)


def test_sections_with_different_borders_are_joined_and_saved(tmp_path):
    whole = tissues.planted()
    parts = {"a": whole, "b": whole[whole.obs["domain"] != "L1"], "c": whole[whole.obs["domain"] == "L1"]}
    both = ad.concat(parts, label="section", index_unique="-")
    svg.tl.boundary_genes(both, "domain", key_added="edges")
    both.write_h5ad(tmp_path / "both.h5ad")
    table = svg.get.results(ad.read_h5ad(tmp_path / "both.h5ad"), "edges", by="library_group")
    found = table[["library", "group"]].drop_duplicates().to_numpy().tolist()
    assert found == [["a", "L1 | L2/3"], ["a", "L2/3 | white matter"], ["b", "L2/3 | white matter"]]


def test_refuses_labels_drawn_from_the_same_counts(tissue):
    svg.tl.domains(tissue, n_domains=3)
    with pytest.raises(ValueError, match="same counts"):
        svg.tl.boundary_genes(tissue, "spatial_domain")


def test_bad_input_is_refused(tissue):
    tissue.obs["one"] = "all"
    with pytest.raises(ValueError, match="no two domains touch"):
        svg.tl.boundary_genes(tissue, "one")
    with pytest.raises(ValueError, match="width must be a number above 2"):
        svg.tl.boundary_genes(tissue, "domain", width=1)
    tissue.X = np.random.default_rng(0).normal(size=tissue.shape)
    with pytest.raises(ValueError, match="needs raw counts"):
        svg.tl.boundary_genes(tissue, "domain")
    assert not tissue.uns


def test_a_layer_marker_steps_and_a_ramp_is_no_peak():
    adata = tissues.real("dlpfc_151673")
    svg.tl.boundary_genes(adata, "layer", mask_var=adata.X.getnnz(axis=0) > 1500)
    borders = svg.get.results(adata, by="group").set_index(["gene", "group"])
    pcp4 = borders.loc["PCP4", "L4 | L5"]
    assert (pcp4["rank"], pcp4["kind"], pcp4["significant"]) == (1, "step", True)
    assert pcp4["step"] > 1
    # MBP climbs through layer 6 and levels off in the white matter.
    assert borders.loc[("MBP", "L6 | WM"), "pval_peak"] > 0.5


@pytest.mark.parametrize("factor", [0.3, 7.7])
def test_fractional_counts_are_calibrated(factor):
    adata = tissues.planted(side=30, n_genes=400, log_mean=(0, 1))
    adata.X = adata.X.multiply(factor * np.random.default_rng(0).uniform(0.9, 1.1, adata.shape)).tocsr()
    svg.tl.boundary_genes(adata, "domain")
    pval = svg.get.results(adata).loc[adata.var_names, "pval"]
    assert (pval[6:] < 0.05).mean() < 0.08
    assert (pval[:6] < 0.01).sum() >= 4
