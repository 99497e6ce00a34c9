import anndata as ad
import numpy as np
import pytest
from scipy import sparse, stats

import svgenes as svg
import tissues
from svgenes._space import kernels
from svgenes._stats import kernel_tests, spectrum
from svgenes.methods.gaussian_process import _other_genes, gpcounts, svca
from tissues import run, toy_reference

METHODS = ["spatialde", "nnsvg", "somde", "svca", "spark", "gpcounts", "boostgp"]
QUICK = {"spatialde": {"classify": False}, "svca": {"n_components": 12}}


def against_reference(toy, method, **options):
    theirs = toy_reference(method)
    return run(toy, method, mask_var=toy.var_names.isin(theirs.index), **options).loc[theirs.index], theirs


def test_spatialde_matches_the_authors_and_tells_patterns_apart(toy):
    ours, theirs = against_reference(toy, "spatialde")
    # Their optimiser stops short of the maximum now and then, but never passes it.
    assert (ours["llr"] - theirs["LLR"]).between(-0.02, 0.6).all()
    assert np.median(np.abs(ours["llr"] - theirs["LLR"])) < 0.01
    strong = theirs["LLR"] > 10
    np.testing.assert_allclose(ours["effect"][strong], theirs["FSV"][strong], atol=0.02)
    # A pure gradient fits two long lengths almost equally well.
    bounded = strong & ~theirs.index.str.startswith("gradient")
    np.testing.assert_allclose(ours["length_scale"][bounded], theirs["l"][bounded], rtol=1e-5)
    np.testing.assert_array_equal(ours["score"][strong], ours["llr"][strong])
    assert ours["pattern"][strong].filter(like="gradient").mode()[0] == "linear"
    assert ours["pattern"][strong].filter(like="gp").mode()[0] == "general"


def test_spatialde_recognises_a_wave_and_its_period():
    tissue = tissues.planted(side=15, n_genes=4, n_spatial=0)
    period = kernels.length_grid(tissue.obsm["spatial"])[5]
    tissue.X = np.random.default_rng(0).normal(size=tissue.shape)
    tissue.X[:, 0] += 2 * np.sin(2 * np.pi * tissue.obsm["spatial"][:, 0] / period)
    wave = run(tissue, "spatialde").iloc[0]
    assert wave["pattern"] == "periodic"
    assert wave["period"] == pytest.approx(period, rel=0.05)


def test_somde_matches_the_authors(toy):
    ours, theirs = against_reference(toy, "somde", spots_per_node=5)
    # One spot falls in another node, as the original works in single precision.
    np.testing.assert_allclose(ours["llr"], theirs["k5_LLR"], rtol=0.1, atol=0.5)


def test_nnsvg_matches_the_authors(toy):
    ours, theirs = against_reference(toy, "nnsvg")
    # The order of the spots is random in the original.
    np.testing.assert_allclose(ours["lr_stat"], theirs["LR_stat"], rtol=0.15, atol=6)
    assert stats.spearmanr(ours["score"], theirs["LR_stat"])[0] > 0.96


def test_spark_matches_the_authors(toy):
    ours, theirs = against_reference(toy, "spark")
    np.testing.assert_allclose(ours["tau"], theirs["tau"], rtol=2e-3)
    for name, column in {"gaus1": "GSP1", "gaus4": "GSP4", "cos1": "COS1", "cos4": "COS4"}.items():
        np.testing.assert_allclose(np.log(ours[f"pval_published_{name}"]), np.log(theirs[column]), rtol=2e-3, atol=2e-3)
    resolved = theirs["combined_pvalue"] > 1e-12
    np.testing.assert_allclose(ours["pval_published"][resolved], theirs["combined_pvalue"][resolved], rtol=0.02)


def test_gpcounts_comes_close_to_the_authors_full_bound(toy):
    ours, theirs = against_reference(toy, "gpcounts")
    np.testing.assert_allclose(ours["score"], theirs["log_likelihood_ratio"], rtol=0.05, atol=0.1)
    np.testing.assert_allclose(ours["dispersion"], theirs["alpha"], atol=0.015)


def test_svca_matches_the_authors_and_few_components_keep_the_ranking(toy):
    ours, theirs = against_reference(toy, "svca", n_components=81)
    np.testing.assert_allclose(ours["llr"], theirs["LLR"], atol=0.15)
    # At the shortest length the environment is almost the same as noise, and their shares are arbitrary.
    identified = ours["length_scale"] > 0.5
    np.testing.assert_allclose(ours["effect"][identified], theirs["spatial_fraction"][identified], atol=0.03)
    np.testing.assert_allclose(ours[["intrinsic", "environmental", "interactions", "noise"]].sum(axis=1), 1)
    assert stats.spearmanr(against_reference(toy, "svca")[0]["score"], theirs["LLR"])[0] > 0.98


def test_boostgp_finds_the_authors_firm_calls_and_no_flat_gene(toy):
    ours, theirs = against_reference(toy, "boostgp")
    assert (ours["posterior_probability"][theirs["PPI"] > 0.8] > 0.99).all()
    # The patterns shift the totals, so the null genes are flat only if these are not divided out.
    assert (run(toy, "boostgp", size_factors=None)["posterior_probability"].filter(like="null") < 0.5).all()


@pytest.mark.parametrize("method", ["spatialde", "svca", "spark", "gpcounts", "boostgp"])
def test_tiles_and_landmarks_stay_close_to_the_exact_kernels(method, monkeypatch):
    tissue = tissues.planted(side=20, n_genes=30, n_spatial=15, log_mean=(-0.5, 0.7))
    exact = run(tissue, method, **QUICK.get(method, {}))
    for module in (kernels, _other_genes):
        monkeypatch.setattr(module, "EXACT_SPOTS", 0)
    for module in (spectrum, kernel_tests):
        monkeypatch.setattr(module, "SMALL_SPOTS", 0)
    monkeypatch.setattr(kernels, "rank_budget", lambda n_spots: 199)
    approximate = run(tissue, method, **QUICK.get(method, {}))
    assert not np.allclose(approximate["score"], exact["score"], atol=1e-3)
    np.testing.assert_allclose(approximate["score"], exact["score"], rtol=0.15, atol=1.5)


@pytest.mark.parametrize("method", METHODS)
def test_repeated_cells_change_nothing(method):
    tissue = tissues.planted(side=12, n_genes=20)
    twins = tissue[:60].copy()
    twins.obs_names += "_twin"
    twins.obsm["spatial"] = twins.obsm["spatial"] + np.outer(np.arange(60) % 2, [1e-7, 0])
    doubled = run(ad.concat([tissue, twins]), method, **QUICK.get(method, {}))
    np.testing.assert_allclose(doubled["score"], run(tissue, method, **QUICK.get(method, {}))["score"], atol=1e-3)


def test_repeated_cells_of_the_cortex_make_no_null_gene_significant():
    cortex = tissues.reference_input("cortex")
    _, first, place = np.unique(cortex.obsm["spatial"], axis=0, return_index=True, return_inverse=True)
    # Positions swap their counts, so the repeated cells still repeat each other.
    cortex.X = cortex.X[np.random.default_rng(0).permutation(first)[place]]
    for method in ("spatialde", "nnsvg"):
        table = run(cortex, method, **QUICK.get(method, {}))
        assert (table["status"] == "ok").all()
        assert not table["significant"].any()


@pytest.mark.parametrize("method", ["spatialde", "somde", "nnsvg", "spark"])
def test_an_outlier_or_a_few_counts_disturb_no_other_gene(method):
    tissue = tissues.planted(side=14)
    options = QUICK.get(method, {}) | {"size_factors": "area"}
    before, counts = run(tissue, method, **options), tissue.X.toarray()
    counts[7, -1] = 1e6
    counts[:, -2] = np.arange(tissue.n_obs) == 5
    counts[:, -3] = np.isin(np.arange(tissue.n_obs), [11, 90])
    tissue.X = sparse.csr_matrix(counts)
    after = run(tissue, method, **options)
    assert after["status"].iloc[-2] == "detected at one position"
    assert (after["rank"][tissue.var["planted"]] <= 6).all()
    np.testing.assert_allclose(after["score"][:-3], before["score"][:-3], rtol=0.05, atol=0.2)


@pytest.mark.parametrize("method", ["spark", "gpcounts", "boostgp"])
def test_count_models_take_a_gradient_in_depth_for_no_pattern(method):
    rng = np.random.default_rng(0)
    tissue = tissues.planted(side=14, n_genes=300)
    tissue.obs["area"] = np.exp(tissue.obsm["spatial"][:, 0] / 30 - 2)
    mean = np.outer(tissue.obs["area"], rng.lognormal(-1, 1.3, tissue.n_vars))
    tissue.X = sparse.csr_matrix(rng.poisson(mean * rng.gamma(5, 0.2, mean.shape)))
    pvalues = run(tissue, method, size_factors="area")["pval"].dropna()
    assert (pvalues < 0.05).sum() <= stats.binom.ppf(0.99, len(pvalues), 0.06)


def test_boostgp_and_gpcounts_call_by_their_own_quantities(toy):
    boost, counts = (tissues.run(toy, method, size_factors="total") for method in ("boostgp", "gpcounts"))
    assert (boost["posterior_probability"][boost["significant"]] > 0.5).all()
    sceptic = tissues.run(toy, "boostgp", size_factors="total", prior=1e-6)
    assert 0 < sceptic["significant"].sum() < boost["significant"].sum()
    assert (counts["pval"][counts["score"] == 0] == 1).all()
    assert counts["score"].corr(-counts["log10_pval"], method="spearman") > 0.98


@pytest.mark.parametrize("method", ["spatialde", "svca", "spark", "gpcounts", "boostgp"])
def test_sparse_products_in_single_precision_give_the_dense_results(method, monkeypatch):
    tissue = tissues.planted(side=24, n_genes=30, n_spatial=10, log_mean=(-2.2, 0.7))
    fast = run(tissue, method, **QUICK.get(method, {}))
    for module in (spectrum, kernel_tests):
        monkeypatch.setattr(module, "SMALL_SPOTS", 1000)
    # SPARK's moments take runs of spots as well.
    tolerance = 0.05 if method == "spark" else 0.01
    for name, values in run(tissue, method, **QUICK.get(method, {}))[["score", "log10_pval"]].items():
        np.testing.assert_allclose(fast[name], values, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("module", "limit"), [(svca, "_FEW_GENES"), (gpcounts, "_FEW_VALUES")])
def test_fitting_only_promising_genes_keeps_the_ranking(module, limit, monkeypatch):
    tissue, method = tissues.planted(side=16, n_genes=300, n_spatial=40), module.__name__.rpartition(".")[2]
    options = QUICK.get(method, {}) | {"size_factors": "area", "mask_var": np.arange(300) < 80}
    whole = run(tissue, method, **options)["score"].dropna()
    monkeypatch.setattr(module, limit, 0)
    screened = run(tissue, method, **options)["score"].dropna()
    assert not np.allclose(screened, whole, atol=1e-3)
    assert stats.spearmanr(screened, whole)[0] > 0.93
    assert np.median(np.abs(screened / whole - 1)[whole > 4]) < 0.03


@pytest.mark.parametrize("method", ["spatialde", "nnsvg", "spark", "gpcounts"])
def test_pooling_keeps_the_patterns_and_finds_none_in_noise(method):
    tissue = tissues.planted(side=31, n_genes=300, n_spatial=12)
    table, planted = run(tissue, method, max_sites=200, size_factors="area"), tissue.var["planted"]
    assert table["significant"][planted].all()
    assert (table["pval"][~planted] < 0.05).sum() <= stats.binom.ppf(0.99, 288, 0.06)


def test_pooling_is_told_and_advised_of(tissue, caplog):
    run(tissue, "nnsvg")
    assert "pooled" not in caplog.text
    run(tissue, "nnsvg", max_sites=100)
    assert "pooled into 100 sites" in caplog.text
    advice = svg.get.recommend(svg.datasets.simulate(26_000, 20, layout="scattered")).astype(str)
    assert "spots into 25,000, and so loses" in " ".join(advice.loc["nnsvg"])


def test_spark_with_an_unrelated_covariate_fits_site_by_site_what_it_fits_by_kinds():
    tissue = tissues.planted(side=14, n_genes=20)
    tissue.obs["noise"] = np.random.default_rng(0).normal(size=tissue.n_obs)
    plain, adjusted = (run(tissue, "spark", size_factors="area", covariates=name) for name in (None, "noise"))
    np.testing.assert_allclose(adjusted["tau"], plain["tau"], atol=0.03)
    np.testing.assert_allclose(adjusted["score"], plain["score"], rtol=0.15, atol=0.3)
