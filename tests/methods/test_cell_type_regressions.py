import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import svgenes as svg
import tissues
from likelihoods import log_likelihood
from svgenes._space.splines import thin_plate_basis
from svgenes._stats.design import Design
from svgenes._stats.glm import fit_negative_binomial
from svgenes.methods._registry import classes_of
from svgenes.methods.cell_type._surfaces import Surfaces
from tissues import run, toy_reference

KEYS = ["ctsv", "cside", "spvc"]
TYPES = ["CD4+ T", "B", "L2/3"]


def mixed(*, labels=False, additive=True, n_null=10, n_spots=900, n_axes=2, amplitude=2.0, seed=0):
    """Types whose shares vary in space. Genes 0 and 1 rise along x in types 0 and 1; the rest only differ by type."""
    rng = np.random.default_rng(seed)
    coords, depth = rng.uniform(size=(n_spots, n_axes)), rng.lognormal(0, 0.3, n_spots)
    weights = rng.gamma(0.2 + np.c_[coords[:, 1], 1 - coords[:, 1], coords[:, 0]])
    weights = np.eye(3)[weights.argmax(axis=1)] if labels else weights / weights.sum(axis=1, keepdims=True)
    log_rates = np.c_[np.full((3, 2), 2.0), rng.normal(0, 1, n_null) + rng.normal(0, 0.7, (3, n_null))]
    log_rates = log_rates + amplitude * (coords[:, :1, None] - 0.5) * np.eye(3, n_null + 2) * [[1], [1], [0]]
    mean = (weights[..., None] * (np.exp(log_rates) if additive else log_rates)).sum(axis=1)
    mean = mean if additive else np.exp(mean)
    counts = rng.poisson(depth[:, None] * mean * rng.gamma(10, 0.1, mean.shape))
    adata = ad.AnnData(sparse.csr_matrix(counts.astype(float)), obsm={"spatial": coords})
    adata.obs["depth"], adata.obs["x"] = depth, coords[:, 0]
    if labels:
        adata.obs["types"] = pd.Categorical.from_codes(weights.argmax(axis=1), TYPES)
    else:
        adata.obsm["types"] = pd.DataFrame(weights, adata.obs_names, TYPES)
    return adata


def detect(adata, key, **arguments):
    """By gene in the order of ``var``, and by gene and type."""
    result = svg.tl.detect(adata, key, cell_type_key="types", size_factors="depth", copy=True, **arguments)
    by_type = svg.get.results(result, by="group").set_index(["gene", "group"]).sort_index()
    return svg.get.results(result).loc[adata.var_names], by_type


@pytest.mark.parametrize(
    ("key", "sign", "least"), [("ctsv", -1, 0.92), ("cside", 1, 0.75), ("spvc", 1, 0.76)], ids=KEYS
)
def test_orders_genes_like_the_authors(toy, key, sign, least):
    theirs = sign * toy_reference(key).iloc[:, 0].dropna()
    ours = run(toy, key, cell_type_key="proportions", mask_var=toy.var_names.isin(theirs.index))["score"]
    assert (1 + stats.kendalltau(ours[theirs.index], theirs).statistic) / 2 >= least


@pytest.mark.parametrize("n_patches", [500, 40])
def test_sums_by_patch_are_those_of_the_full_design(n_patches):
    rng = np.random.default_rng(0)
    weights, points, values = rng.dirichlet([1, 1, 1], 200), rng.random((200, 2)), rng.random((2, 200))
    surfaces = Surfaces(weights, points, np.sin, n_patches)
    design = weights[:, :, None] * surfaces.basis[surfaces.patch, None]
    np.testing.assert_allclose(surfaces.scores(values), np.einsum("gi,ika->gka", values, design))
    np.testing.assert_allclose(surfaces.gram(values), np.einsum("gi,ika,ilb->gkalb", values, design, design))


def test_score_statistic_is_near_the_likelihood_ratio_of_the_full_fit():
    adata = mixed(labels=True, amplitude=0.5, n_spots=1200)
    own = adata[adata.obs["types"] == "B"]
    counts, depth = own.X.toarray().T, own.obs["depth"].to_numpy()
    basis = np.c_[np.ones(own.n_obs), thin_plate_basis(np.array(own.obsm["spatial"]), 15)]
    fits = [fit_negative_binomial(counts, Design(columns), depth) for columns in (basis, basis[:, :1])]
    ratio = 2 * np.subtract(*(log_likelihood(counts, fit.mean, fit.dispersion) for fit in fits))
    ours = detect(adata, "cside")[1].xs("B", level="group").loc[adata.var_names, "statistic"]
    np.testing.assert_allclose(ours, ratio, rtol=0.2)


@pytest.mark.parametrize("key", KEYS)
def test_patches_hardly_change_the_result(key, monkeypatch):
    adata, method = mixed(n_null=2, n_spots=1500), classes_of(key)["cell_type"]
    exact = detect(adata, key)[0]["log10_pval"]
    monkeypatch.setattr(method, "n_patches", method.n_patches // 4)
    np.testing.assert_allclose(detect(adata, key)[0]["log10_pval"], exact, rtol=0.1, atol=0.2)


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize(("labels", "n_axes"), [(False, 2), (True, 2), (False, 3)], ids=["mixed", "labels", "3D"])
def test_credits_a_pattern_to_its_type(key, labels, n_axes):
    adata = mixed(labels=labels, additive=key == "cside", n_null=3, n_spots=2500, n_axes=n_axes)
    genes, by_type = detect(adata, key)
    assert list(genes["significant"][:2]) == [True, True]
    assert list(genes["group"][:2]) == TYPES[:2]
    assert by_type.loc[[("0", "B"), ("1", "CD4+ T")], "pval"].min() > 0.005
    # A slope of 2 over a uniform axis.
    np.testing.assert_allclose(genes["effect"][:2], 2 / np.sqrt(12), rtol=0.3)


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("labels", [False, True], ids=["mixed", "labels"])
def test_the_arrangement_of_types_is_no_pattern(key, labels):
    adata = mixed(labels=labels, additive=key == "cside", n_null=100 if key == "spvc" else 500, n_spots=500)
    null = detect(adata, key)[0][2:].dropna(subset="pval")
    for name in ("pval", "pval_fit"):
        assert (null[name] < 0.05).sum() <= stats.binom.ppf(0.99, len(null), 0.06)
        assert (null[name] < 0.001).sum() <= stats.binom.ppf(0.99, len(null), 0.002)


def markers(*, additive):
    """Genes that are 15 to 30 times higher in the first type, and have no pattern."""
    adata = mixed(n_null=6, n_spots=3000)
    weights, rates = adata.obsm["types"].to_numpy(), np.array([30, 1, 2])
    mean = (weights @ rates if additive else np.exp(weights @ np.log(rates))) * adata.obs["depth"].to_numpy()
    adata.X = np.random.default_rng(0).poisson(mean[:, None], adata.shape)
    return adata


@pytest.mark.parametrize("key", ["ctsv", "spvc"])
@pytest.mark.parametrize("additive", [True, False], ids=["added", "log scale"])
def test_a_marker_has_no_pattern_however_types_mix(key, additive):
    genes, by_type = detect(markers(additive=additive), key)
    assert genes[["pval", "pval_fit"]].min(axis=None) > 0.001
    assert (by_type["pval_published"].min() < 1e-5) == additive


def test_goodness_of_fit_tells_the_wrong_way_of_mixing():
    assert detect(markers(additive=False), "cside")[0]["pval_fit"].max() < 1e-10
    assert detect(markers(additive=True), "cside")[0]["pval_fit"].min() > 0.001


def test_cside_is_not_needlessly_conservative_in_a_small_section():
    by_type = detect(mixed(n_null=400, n_spots=250), "cside")[1].drop(["0", "1"])
    assert 0.4 < (by_type["pval"].dropna() < 0.5).mean() < 0.6


def test_spvc_leaves_a_shared_pattern_to_the_shared_surface(tissue):
    table = run(tissue, "spvc", cell_type_key="proportions")[tissue.var["planted"]]
    assert table["pval_shared"].max() < 1e-10
    assert not table["significant"].any()


def test_spvc_compares_with_the_chosen_baseline():
    adata = mixed(additive=False, n_null=1)
    assert (detect(adata, "spvc")[1].xs("L2/3", level="group")["status"] == "baseline").all()
    assert (detect(adata, "spvc", baseline="B")[1].xs("B", level="group")["status"] == "baseline").all()
    with pytest.raises(ValueError, match="baseline='b' is none of the cell types"):
        detect(adata, "spvc", baseline="b")


@pytest.mark.parametrize("key", KEYS)
def test_rare_types_and_scarce_counts_are_skipped_while_the_rest_finish(key):
    adata = mixed(labels=True, n_null=3)
    adata.obs["types"] = adata.obs["types"].cat.add_categories("rare").where(np.arange(adata.n_obs) >= 5, "rare")
    counts = adata.X.toarray()
    counts[adata.obs["types"] == "B", 0], counts[3:, 2], counts[:3, 2] = 0, 0, 1
    adata.X = sparse.csr_matrix(counts)
    genes, by_type = detect(adata, key)
    assert list(by_type.loc["0", "status"][["CD4+ T", "B", "rare"]]) == ["ok", "too few counts", "too rare"]
    assert list(genes["status"]) == ["ok", "ok", "too few counts", "ok", "ok"]
    assert genes["significant"].iloc[0]
    with pytest.raises(ValueError, match="no cell type has a total weight of min_weight=1000"):
        detect(adata, key, min_weight=1000)


@pytest.mark.parametrize("labels", [False, True], ids=["mixed", "labels"])
def test_cside_estimates_the_effect_of_a_covariate(labels):
    adata = mixed(labels=labels, n_null=1, n_spots=3000)
    by_type = detect(adata, "cside", covariate_key="x")[1].loc["0"].loc[TYPES]
    np.testing.assert_allclose(by_type["log2_fold_change"], [2 / np.log(2), 0, 0], atol=0.3)
    assert list(by_type["pval"] < 1e-3) == [True, False, False]
    adata.obs["side"] = pd.Categorical(np.where(adata.obs["x"] > 0.5, "right", "left"))
    change = detect(adata, "cside", covariate_key="side")[1].loc[("0", "CD4+ T"), "log2_fold_change"]
    assert change == pytest.approx(1 / np.log(2), abs=0.25)


def test_cside_skips_or_refuses_a_covariate_that_does_not_vary():
    adata = mixed(labels=True, n_null=1)
    adata.obs["to_b"], adata.obs["one"] = adata.obs["x"].where(adata.obs["types"] != "B", 0), 1.0
    statuses = detect(adata, "cside", covariate_key="to_b")[1].loc["0", "status"]
    assert list(statuses[TYPES]) == ["ok", "constant position or covariate", "ok"]
    with pytest.raises(ValueError, match="covariate_key='one' is constant"):
        detect(adata, "cside", covariate_key="one")


def test_follicles_differ_in_their_granulosa_cells():
    ovary = tissues.real("slideseq_ovary")
    table = run(ovary, "cside", cell_type_key="proportions", mask_var=ovary.X.getnnz(axis=0) > 6000)
    assert table.loc["Inha", "significant"]
    assert table.loc["Inha", "group"] == "Granulosa"


@pytest.mark.parametrize("labels", [False, True])
def test_cside_standard_errors_match_the_spread_of_the_estimates(labels):
    adata = mixed(labels=labels, n_null=150)
    table = run(adata, "cside", by="group", cell_type_key="types", size_factors="depth", covariate_key="x")
    z = (table["log2_fold_change"] / table["log2_fold_change_se"])[~table["gene"].isin(["0", "1"])]
    assert z.std() == pytest.approx(1, abs=0.12)


def test_cside_population_test_needs_the_samples_to_agree():
    samples = [mixed(amplitude=1.5, seed=seed, n_spots=500) for seed in range(5)]
    for sample in samples[1:]:
        sample.X = sparse.hstack([sample.X[:, [0, 2]], sample.X[:, 2:]]).tocsr()
    adata = ad.concat(samples, label="sample", index_unique="-")
    arguments = {"cell_type_key": "types", "size_factors": "depth", "covariate_key": "x", "library_key": "sample"}
    table = run(adata, "cside", by="group", **arguments).set_index(["gene", "group"])
    everywhere, once = table.loc[("0", TYPES[0])], table.loc[("1", TYPES[1])]
    assert everywhere["log2_fold_change_padj"] < 0.05
    assert once["padj"] < 0.05 < once["log2_fold_change_pval"]


@pytest.mark.parametrize("labels", [False, True])
def test_spvc_two_steps_screen_by_the_types_constants(labels):
    adata = mixed(labels=labels, additive=False, n_null=100, n_spots=1500)
    weights = np.eye(3)[adata.obs["types"].cat.codes] if labels else adata.obsm["types"].to_numpy()
    x, rng = adata.obs["x"].to_numpy(), np.random.default_rng(0)
    # Gene 0 has a pattern in the first type and is higher there; the null genes differ in nothing.
    log_means = np.c_[1.5 + weights[:, 0] * (1 + 2 * (x - 0.5)), np.ones((1500, 101))]
    adata.X = sparse.csr_matrix(rng.poisson(np.exp(log_means)).astype(float))
    table = run(adata, "spvc", by="group", cell_type_key="types", size_factors=None, two_step=True)
    assert table.loc[table["significant"], ["gene", "group"]].to_numpy().tolist() == [["0", TYPES[0]]]
    null = table[table["gene"] != "0"].dropna(subset="pval_constant")
    assert stats.kstest(null["pval_constant"][null["group"] == TYPES[0]], "uniform").pvalue > 0.01
    assert not null["passes"].any()
