import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import svgenes as svg
import tissues
from tissues import run
from uneven import field


def section(counts, coords, **obs):
    adata = ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32), obsm={"spatial": coords})
    adata.var_names = [f"g{number}" for number in range(adata.n_vars)]
    for name, values in obs.items():
        adata.obs[name] = values
    return adata


def assert_calibrated(pvalues, least=0.6):
    assert stats.binom.ppf(0.005, len(pvalues), 0.05 * least) <= (pvalues < 0.05).sum()
    assert (pvalues < 0.05).sum() <= stats.binom.ppf(0.995, len(pvalues), 0.055)
    assert (pvalues < 0.001).sum() <= stats.binom.ppf(0.995, len(pvalues), 0.0014)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def coords(rng):
    return rng.uniform(size=(1200, 2))


@pytest.mark.parametrize("values", ["counts", "log-normalised", "corrected", "scaled"])
def test_depth_that_varies_in_space_is_no_pattern(values, coords, rng):
    depth = np.exp(0.6 * field(coords, 0.2, rng) + rng.normal(0, 0.3, len(coords)))[:, None]
    counts = rng.poisson(depth * rng.lognormal(-1.5, 1.3, 1000) * rng.gamma(4, 0.25, (len(coords), 1000)))
    if values != "counts":
        counts = np.log1p(counts * 1000 / counts.sum(axis=1, keepdims=True))
    if values == "corrected":
        counts = counts**1.01  # No longer provably counts.
    if values == "scaled":
        counts = stats.zscore(counts[:, counts.any(axis=0)])
    assert_calibrated(run(section(counts, coords))["pval"].dropna())


def test_log_normalised_panel_in_which_detection_saturates_is_calibrated(rng):
    coords = rng.uniform(size=(20_000, 2))
    depth = np.exp(np.sin(7 * coords[:, :1]) + rng.normal(0, 0.4, (len(coords), 1)))
    counts = rng.poisson(depth * rng.lognormal(0.7, 1, 60))
    values = np.log1p(counts * 100 / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    assert_calibrated(run(section(values**1.01, coords))["pval"])  # The power keeps the counts from being recovered.


@pytest.mark.parametrize("n_genes", [24, 300])
def test_flat_genes_do_not_mirror_strong_ones(n_genes, coords, rng):
    is_spatial = np.arange(n_genes) % 4 == 0
    level = np.where(is_spatial & (coords[:, :1] < 0.4), 8, 1)
    adata = section(rng.poisson(level * rng.lognormal(0.5, 0.5, n_genes)), coords)
    assert run(adata, size_factors="total")["significant"][~is_spatial].mean() > 0.9
    svg.tl.detect(adata)
    called = adata.var["spatially_variable"]
    assert called[is_spatial].all()
    assert called[~is_spatial].sum() <= 1 + 0.08 * called.sum()
    size = adata.uns["svg"]["multiscale"]["spots"]["size_factor"]
    assert size[coords[:, 0] < 0.4].mean() == pytest.approx(size[coords[:, 0] >= 0.4].mean(), rel=0.04)


@pytest.mark.parametrize("n_genes", [1, 2, 5])
def test_a_few_genes_are_not_divided_by_their_own_total(n_genes, coords, rng):
    level = np.where((np.arange(n_genes) == 0) & (coords[:, :1] < 0.4), 3, 0.5)
    table = run(section(rng.poisson(level), coords))
    assert table["pval"].iloc[0] < 1e-50
    assert (table["pval"][1:] > 0.005).all()


def test_spatial_variance_is_free_of_depth_and_cell_number(rng):
    for n_cells, depth in ((800, 4), (3200, 0.5)):
        coords = rng.uniform(size=(n_cells, 2))
        level = np.exp(0.5 * np.column_stack([field(coords, 0.08, rng) for _ in range(60)]))
        level = np.c_[level / level.mean(axis=0), np.ones((n_cells, 300))]
        table = run(section(rng.poisson(depth * level * rng.gamma(5, 0.2, level.shape)), coords))
        assert table["spatial_variance"][:60].mean() == pytest.approx(level[:, :60].var(axis=0).mean(), rel=0.08)
        standardised = (table["spatial_variance"] / table["spatial_variance_se"])[60:]
        assert abs(standardised.mean()) < 0.25
        assert standardised.std() == pytest.approx(1, abs=0.15)


def test_effect_and_length_scale_follow_the_planted_ones(coords, rng):
    lengths, strengths = np.geomspace(0.02, 0.25, 20), np.linspace(0.15, 0.8, 20)
    planted = [0.6 * field(coords, length, rng) for length in lengths]
    planted += list(strengths[:, None] * field(coords, 0.1, rng))
    sparse_genes = np.full((len(coords), 300), -6.5)
    adata = section(rng.poisson(3 * np.exp(np.c_[np.transpose(planted), np.zeros((1200, 80)), sparse_genes])), coords)
    adata.obsm["spatial"] = 500 * coords
    table = run(adata)
    assert stats.spearmanr(table["length_scale"][:20], lengths).statistic > 0.85
    assert 1 < np.median(table["length_scale"][:20] / (500 * lengths)) < 3
    assert stats.kendalltau(table["effect"][20:40], strengths).statistic > 0.9
    flat = table["effect"][40:].dropna()
    assert flat.is_unique
    assert flat.max() < 0.03
    assert table["effect"].max() < 1


def test_levels_are_reported_with_their_lengths(tissue):
    svg.tl.detect(tissue, finest_scale=12.0)
    lengths = tissue.uns["svg"]["multiscale"]["sections"].filter(like="length_level").iloc[0]
    np.testing.assert_allclose(lengths, 12 * 2 ** np.arange(len(lengths)))
    assert svg.get.results(tissue).filter(like="z_level").shape[1] == len(lengths) > 1
    assert run(tissue, finest_scale=1e-9)["significant"][tissue.var["planted"]].all()
    with pytest.raises(ValueError, match="finest_scale"):
        run(tissue, finest_scale=-1)


@pytest.mark.parametrize("n_distant", [1, 150])
def test_distant_spots_make_no_pattern(n_distant, rng):
    coords = rng.uniform(size=(400, 2))
    coords[:n_distant] += 3000
    assert_calibrated(run(section(rng.poisson(rng.lognormal(-1, 1, 1000), (400, 1000)), coords))["pval"].dropna())


def test_covariates_that_explain_a_pattern_remove_it(coords, rng):
    inside = coords[:, 0] < 0.3
    counts = rng.poisson(np.where(inside[:, None], rng.lognormal(0, 1, 600), rng.lognormal(-1, 1, 600)))
    adata = section(counts, coords, inside=inside)
    assert_calibrated(run(adata, covariates="inside", size_factors=None)["pval"].dropna(), least=0.4)


def neighbor_likeness(adata):
    return svg.tl.detect(adata, copy=True).uns["svg"]["multiscale"]["sections"]["neighbor_likeness"].item()


@pytest.mark.parametrize(("layout", "share"), [("hexagonal", 0.1), ("square", 0.3), ("scattered", 0.2)])
def test_bursts_that_spill_into_neighbours_are_no_pattern(layout, share):
    adata = svg.datasets.simulate(2500, 500, layout=layout, mean_count=3, spatial_fraction=0.2, spillover=share, rng=1)
    table, is_spatial = run(adata), adata.var["is_spatial"]
    assert (table["pval"][~is_spatial] < 0.05).mean() < 0.07
    assert (table["significant"] & ~is_spatial).sum() < 0.08 * table["significant"].sum()
    assert table["significant"][is_spatial].mean() > 0.9
    # A burst's variance is shared out in the squares of these weights, and the rest becomes covariance.
    kept = (1 - share) ** 2 + share**2 * 0.26
    assert neighbor_likeness(adata) == pytest.approx(1 / kept - 1, rel=0.3)


@pytest.mark.parametrize("n_spatial", [60, 300])
def test_fine_patterns_are_not_taken_for_spillover(n_spatial, coords, rng):
    level = np.zeros((len(coords), 300))
    level[:, :n_spatial] = 0.5 * np.column_stack([field(coords, 0.03, rng) for _ in range(n_spatial)])
    adata = section(rng.poisson(3 * np.exp(level) * rng.gamma(4, 0.25, level.shape)), coords)
    assert run(adata)["significant"][:n_spatial].all()
    assert neighbor_likeness(adata) == 0


def test_faint_fine_patterns_in_shallow_counts_keep_their_calls(rng):
    coords, found = rng.uniform(size=(3000, 2)), []
    for _ in range(4):
        level = np.zeros((len(coords), 120))
        level[:, :40] = field(coords, 0.02, rng)[:, None] * np.linspace(0.05, 0.55, 40)
        adata = section(rng.poisson(0.5 * np.exp(level) * rng.gamma(5, 0.2, level.shape)), coords)
        found.append(neighbor_likeness(adata))
    assert np.mean(found) < 0.1


def test_domain_pvalues_are_near_the_binomial_for_sparse_genes(rng):
    n_cells, n_counts = 2000, 12
    domain = np.where(np.arange(n_cells) < 40, "small", "rest")
    counts = np.zeros((n_cells, 4))
    for gene in range(4):
        counts[: gene + 1, gene], counts[100 : 100 + n_counts - gene - 1, gene] = 1, 1
    adata = section(counts, rng.uniform(size=(n_cells, 2)), domain=pd.Categorical(domain))
    table = run(adata, domain_key="domain", size_factors=None, by="group").query("group == 'small'")
    table = table.set_index("gene").loc[adata.var_names]
    ratio = table["pval"] / stats.binom.sf(np.arange(4), n_counts, 0.02)
    assert (ratio > 0.7).all()
    assert (ratio < [1.5, 2, 4, 15]).all()
    np.testing.assert_allclose(table["fraction_in"], np.arange(1, 5) / 40)
    np.testing.assert_allclose(table["fraction_out"], (n_counts - np.arange(1, 5)) / 1960)


def test_domain_markers_are_credited_with_their_fold_change(tissue):
    tissue.obs["domain"] = tissue.obs["domain"].cat.add_categories("speck")
    tissue.obs.loc[tissue.obs_names[:2], "domain"] = "speck"
    assert list(run(tissue, domain_key="domain")["group"][:4]) == ["L1", "white matter"] * 2
    table = run(tissue, domain_key="domain", by="group")
    markers = table[table["significant"] & table["gene"].isin(tissue.var_names[:6])]
    assert len(markers) == 6
    np.testing.assert_allclose(markers["log2_fold_change"], 2, atol=0.35)
    assert table.query("group == 'speck'")["status"].str.contains("fewer than 3 spots").all()


@pytest.mark.parametrize("key", ["label", "proportions"])
def test_variation_within_a_type_is_told_from_the_types_arrangement(key, coords, rng):
    weights = rng.gamma(np.exp(np.column_stack([field(coords, 0.2, rng) for _ in range(3)])))
    shares = np.c_[weights / weights.sum(axis=1, keepdims=True), np.zeros(len(coords))]
    shares[:5] = [0, 0, 0, 1]
    if key == "label":
        shares = np.eye(4)[shares.argmax(axis=1)]
    means = rng.lognormal(0.5, 0.8, (4, 400))
    means[0, :20] = 5
    rate = shares @ means
    rate[:, :20] += shares[:, :1] * 5 * np.expm1(0.6 * np.column_stack([field(coords, 0.1, rng) for _ in range(20)]))
    names = ["A", "B", "C", "rare"]
    adata = section(rng.poisson(rate), coords, label=pd.Categorical.from_codes(shares.argmax(axis=1), names))
    adata.obsm["proportions"] = pd.DataFrame(shares, adata.obs_names, names)
    assert run(adata)["significant"].mean() > 0.8

    svg.tl.detect(adata, cell_type_key=key)
    table, by_type = svg.get.results(adata).loc[adata.var_names], svg.get.results(adata, by="group")
    assert table["significant"][:20].all()
    assert (table["group"][:20] == "A").all()
    assert_calibrated(table["pval"][20:], least=0.4)
    assert by_type.query("group == 'rare'")["status"].str.contains("fewer than 20").all()


def test_lack_of_fit_flags_a_gene_that_is_not_linear_in_the_proportions(coords, rng):
    share = rng.uniform(size=(len(coords), 1))
    rate = np.c_[20 * share * (1 - share), 1 + share * rng.uniform(0, 3, 30)]
    adata = section(rng.poisson(rate), coords)
    adata.obsm["proportions"] = np.c_[share, 1 - share]
    misfit = run(adata, cell_type_key="proportions")["lack_of_fit"]
    assert misfit.iloc[0] > 50
    assert misfit[1:].mean() < 2


def test_layer_markers_lead_in_the_cortex():
    table = run(tissues.real("dlpfc_151673")).dropna(subset="score")
    is_marker = table.index.isin(tissues.published("dlpfc_layer_markers.csv.gz")["gene"])
    assert {"MBP", "PLP1", "MOBP"} <= set(table.nsmallest(10, "rank").index)
    assert table["rank"][is_marker].median() < 0.1 * len(table)


def test_genes_outrank_control_probes():
    table = run(tissues.real("xenium_mouse_brain"))
    assert (table["effect"][~table["control"]] > table["effect"][table["control"]].max()).mean() > 0.95
