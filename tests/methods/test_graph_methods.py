import warnings

import anndata as ad
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.spatial.distance import cdist

import tissues
from svgenes.methods.graph.hrg import _knee
from tissues import run, toy_reference

KEYS = ("moran", "geary", "hotspot", "hrg", "sinfonia", "meringue", "spagene", "binspect", "rayleigh")


@pytest.mark.parametrize(
    ("key", "options", "columns", "tolerance"),
    [
        ("moran", {}, {"I": "I"}, 1e-7),
        ("moran", {}, {"pval_published": "pval_norm"}, 1e-4),
        ("geary", {}, {"C": "C"}, 1e-7),
        ("geary", {}, {"pval_published": "pval_norm"}, 1e-3),
        ("hotspot", {}, {"score": "Z", "effect": "C", "pval_published": "Pval"}, 1e-5),
        ("hotspot", {"model": "normal"}, {"score": "normal_Z"}, 1e-6),
        ("hrg", {}, {"score": "HRG.score"}, 1e-7),
        ("meringue", {}, {"I": "observed", "pval_published": "p.value", "driving_share": "minPercentCells"}, 1e-7),
        ("binspect", {"binarization": "rank"}, {"pval_published": "rank_p.value", "n_high": "rank_high_expr"}, 1e-7),
        ("binspect", {"binarization": "rank"}, {"odds_ratio": "rank_estimate", "score": "rank_score"}, 1e-3),
        ("rayleigh", {}, {"R0": "R0"}, 1e-7),
    ],
)
def test_matches_the_authors_values(toy, key, options, columns, tolerance):
    ours, theirs = run(toy, key, **options), toy_reference(key)
    for name, their_name in columns.items():
        assert_allclose(ours[name], theirs[their_name], rtol=tolerance, atol=1e-12, err_msg=name)


def test_hotspot_bernoulli_matches_and_skips_genes_detected_everywhere(toy):
    ours, everywhere = run(toy, "hotspot", model="bernoulli"), toy.X.getnnz(axis=0) == toy.n_obs
    assert_array_equal(ours["status"] == "detected in every spot", everywhere)
    assert_allclose(ours["score"][~everywhere], toy_reference("hotspot")["bernoulli_Z"][~everywhere], rtol=1e-6)


@pytest.mark.parametrize(
    ("key", "options", "variant", "name", "their_name"),
    [
        ("hotspot", {"weighted": True}, "weighted", "score", "Z"),
        ("meringue", {"max_distance": 2.5}, "filterdist", "I", "observed"),
    ],
)
def test_graph_variants_match_on_real_data(key, options, variant, name, their_name):
    ours = run(tissues.reference_input("bulb"), key, **options)
    assert_allclose(ours[name], tissues.reference_output(key, f"bulb.{variant}")[their_name], atol=1e-5)


def test_sinfonia_selects_the_authors_genes(toy):
    ours, theirs = run(toy, "sinfonia", size_factors="published"), toy_reference("sinfonia")
    assert_allclose(np.c_[ours["I"], 1 - ours["C"]], theirs[["moranI", "gearyC"]], atol=1e-5)
    assert_array_equal(ours["significant"], theirs["spatially_variable"])
    by_geary = run(toy, "sinfonia", mode="geary", n_leading=7, size_factors="published")
    assert set(by_geary.index[by_geary["significant"]]) == set(theirs["gearyC"].nlargest(7).index)


def test_meringue_filters_by_the_share_of_driving_spots(toy):
    published = {"size_factors": "published"}
    filtered, everything = run(toy, "meringue", **published), run(toy, "meringue", min_driving_share=None, **published)
    as_published = filtered["passes"] & (stats.false_discovery_control(filtered["pval_published"]) < 0.05)
    assert_array_equal(as_published, toy_reference("meringue")["selected"])
    assert_array_equal(everything["significant"], everything["padj"] < 0.05)
    strict = run(toy, "meringue", min_driving_share=0.15, **published)["significant"]
    assert_array_equal(strict, everything["significant"] & (everything["driving_share"] > 0.15))
    assert 0 < strict.sum() < filtered["significant"].sum()


def test_binspect_kmeans_matches_where_the_authors_found_the_best_split(toy):
    ours, theirs = run(toy, "binspect"), toy_reference("binspect")
    same = ours["n_high"] == theirs["high_expr"]
    assert same.mean() > 0.8
    assert_allclose(ours["score"][same], theirs["score"][same], rtol=1e-3, atol=1e-9)


def test_binspect_by_rank_finds_a_change_that_two_means_hides(tissue):
    score, planted = run(tissue, "binspect", binarization="rank")["score"], tissue.var["planted"]
    assert score[planted].min() > score[~planted].max()


def test_rayleigh_pvalue_is_close_to_the_published_permutations(toy):
    assert_allclose(run(toy, "rayleigh", size_factors="published")["pval"], toy_reference("rayleigh")["p0"], atol=0.05)


@pytest.mark.parametrize("orientation", ["position", "rows"])
def test_rayleigh_one_forms_follow_the_plain_definition(tissue, orientation):
    tissue = tissue[:150, :5].copy()
    tissue.X, coords = np.log1p(tissue.X.toarray().astype(float)), tissue.obsm["spatial"]
    ours = run(tissue, "rayleigh", radius=11, forms=1, orientation=orientation)
    order = np.argsort(coords[:, 0]) if orientation == "position" else np.arange(150)
    joined = np.triu(cdist(coords[order], coords[order]) <= 11, 1)
    degrees, (tails, heads) = (joined + joined.T).sum(axis=0), joined.nonzero()
    for f, found in zip(tissue.X[order].T, ours["R1"]):
        g = (f[:, None] + f) / 2
        g = joined * (g - g[joined].mean())
        down = ((g.sum(axis=0) - g.sum(axis=1)) ** 2 / np.maximum(degrees, 1)).sum()
        up = sum(((g[i, j] + g[j] - g[i])[joined[i] & joined[j]] ** 2).sum() for i, j in zip(tails, heads))
        assert found == pytest.approx((down + up) / (g**2).sum())


def test_rayleigh_one_forms_match_on_real_data():
    ours = run(tissues.reference_input("bulb"), "rayleigh", forms=1, orientation="rows", n_perms=19)
    assert_allclose(ours["R1"], tissues.reference_output("rayleigh", "bulb")["R1"], rtol=1e-7)


def test_rayleigh_one_forms_skip_a_gene_whose_edges_are_all_alike(tissue):
    tissue.obsm["spatial"] = np.c_[np.divmod(np.arange(tissue.n_obs), 18)]
    tissue.X = tissue.X.toarray() + 0.5
    tissue.X[:, 0] = tissue.obsm["spatial"].sum(axis=1) % 2
    assert run(tissue, "rayleigh", radius=1, forms=1, n_perms=19)["status"].iloc[0] == "all edges have one value"


VARIANTS = [
    pytest.param("rayleigh", {"forms": 1}, id="one forms"),
    pytest.param("spagene", {"degree_weights": "linear"}, id="weighted"),
    pytest.param("spagene", {"variant": "sparse", "high_share": 0.25}, id="sparse"),
    pytest.param("spagene", {"variant": "sparse", "high_share": 0.25, "degree_weights": "linear"}, id="both"),
]


@pytest.mark.parametrize(("key", "options"), VARIANTS)
def test_variants_find_planted_genes_whatever_the_order(key, options):
    # 1-forms have little power on scattered cells.
    tissue = tissues.planted(lattice=key == "rayleigh")
    table, rng = run(tissue, key, **options), np.random.default_rng(0)
    assert table["significant"][tissue.var["planted"]].all()
    assert (table["rank"][tissue.var["planted"]] <= 6).all()
    mixed = run(tissue[rng.permutation(tissue.n_obs), rng.permutation(tissue.n_vars)].copy(), key, **options)
    assert_allclose(mixed.loc[table.index, ["score", "log10_pval"]], table[["score", "log10_pval"]], atol=1e-6)


@pytest.mark.parametrize(("key", "options"), VARIANTS)
def test_variants_have_valid_pvalues(key, options):
    null = tissues.shuffled(tissues.planted(side=20, n_genes=1000, n_spatial=0, log_mean=(-1.5, 1.3)))
    pvalues = run(null, key, **options)["pval"].dropna()
    assert 20 < (pvalues < 0.05).sum() <= stats.binom.ppf(0.99, len(pvalues), 0.06)
    assert (pvalues < 0.001).sum() <= stats.binom.ppf(0.99, len(pvalues), 0.002)


def test_hrg_knee_is_the_authors(toy):
    # KneeArrower 1.0.0, findCutoff(1:80, sorted scores, "curvature"), gives 70.33.
    table = run(toy, "hrg", selection="knee", size_factors="published")
    assert_array_equal(table["significant"], table["rank"] <= 70)


def test_hrg_knee_is_the_vertex_of_a_hyperbola():
    # The curvature of c / x is greatest at the square root of c.
    assert _knee(400**2 / np.arange(1.0, 2001)[::-1]) == pytest.approx(400, abs=2000 / 49 / 2)


@pytest.mark.parametrize(("key", "options"), [("hrg", {"selection": "knee"}), ("sinfonia", {"n_leading": 3})])
def test_a_chosen_selection_holds_with_permutations(toy, key, options):
    selected, tested = run(toy, key, **options)["significant"], run(toy, key, n_perms=199, **options)
    assert_array_equal(tested["passes"], selected)
    assert_array_equal(tested["significant"], selected & (tested["padj"] < 0.05))


def test_hrg_caps_high_values_only(tissue):
    values = np.random.default_rng(0).normal(size=(tissue.n_obs, 2))
    values[5] = 100, -100
    weights = sparse.random(tissue.n_obs, tissue.n_obs, 0.05, random_state=0).toarray() * (1 - np.eye(tissue.n_obs))
    adata = ad.AnnData(values, obsm={"spatial": tissue.obsm["spatial"]}, obsp={"spatial_connectivities": weights})
    z = (values - values.mean(axis=0)) / values.std(axis=0, ddof=1)
    for cap, capped in ((10, np.minimum(z, 10)), (None, z)):
        assert_allclose(run(adata, "hrg", max_value=cap)["score"], np.diag(capped.T @ weights @ capped))


@pytest.mark.parametrize("key", [key for key in KEYS if key not in ("hrg", "sinfonia")])
def test_permutations_agree_with_the_closed_form(toy, key):
    closed, counted = run(toy, key)["pval"], run(toy, key, n_perms=999)["pval"]
    assert np.median(np.abs(np.log(closed / counted)[closed > 0.02])) < 0.3
    assert (counted[closed < 1e-5] < 0.01).all()


@pytest.fixture(scope="module")
def squidpy():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("squidpy")


@pytest.mark.parametrize(
    ("builder", "options"),
    [
        ("knn", {"n_neighs": 5}),
        ("knn", {"transform": "spectral"}),
        ("radius", {"radius": 6.0}),
        ("delaunay", {}),
        ("grid", {"n_rings": 2}),
    ],
)
def test_takes_the_graph_of_each_squidpy_builder(squidpy, builder, options):
    tissue = tissues.planted(lattice=builder == "grid")
    tissue.X = np.log1p(tissue.X.toarray() / tissue.obs[["area"]].to_numpy())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        getattr(squidpy.gr, f"spatial_neighbors_{builder}")(tissue, key_added="mine", **options)
        theirs = {
            (key, scaled): squidpy.gr.spatial_autocorr(
                tissue, connectivity_key="mine_connectivities", mode=key, transformation=scaled, copy=True
            ).loc[tissue.var_names]
            for key in ("moran", "geary")
            for scaled in (True, False)
        }
    for (key, scaled), table in theirs.items():
        ours, name = run(tissue, key, connectivity_key="mine", row_normalize=scaled), table.columns[0]
        assert_allclose(ours[name], table[name], atol=1e-6)
        assert_allclose(ours["pval_published"], table["pval_norm"], atol=1e-4)
    for key in KEYS:
        table = run(tissue, key, connectivity_key="mine")
        assert (table["status"] == "ok").all()
        assert (table["rank"][tissue.var["planted"]] <= 6).all()


@pytest.mark.parametrize("key", [*KEYS, "svgbit", "scgco", "haystack", "smash", "sparkx"])
def test_a_gene_in_proportion_to_depth_is_not_tested(tissue, key):
    counts = tissue.X.toarray()
    counts[:, 0] = np.arange(tissue.n_obs) % 37 + 1
    tissue.obs["size"] = counts[:, 0].astype(float) / 7
    tissue.X = counts
    assert run(tissue, key, size_factors="size")["status"].iloc[0] != "ok"


def test_rayleigh_skips_a_gene_of_isolated_spots(tissue):
    tissue.obsm["spatial"][:2] = [[122, 40], [50, 102]]
    counts = tissue.X.toarray()
    counts[:, 0] = np.arange(tissue.n_obs) < 2
    tissue.X = counts
    assert run(tissue, "rayleigh", size_factors="published")["status"].iloc[0] == "varies in isolated spots only"


@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        ("moran", {"n_neighbors": 400}, "every spot is a neighbour of every other"),
        ("moran", {"n_neighbors": 2.5}, "whole number"),
        ("rayleigh", {"radius": 1e-9}, "no edges"),
        ("meringue", {"max_distance": 1e-9}, "no edges"),
        ("meringue", {"min_driving_share": 5}, "at most 1"),
        ("binspect", {"high_share": 0.1}, "needs binarization='rank'"),
        ("hotspot", {"model": "nb"}, "danb"),
        ("hrg", {"selection": "knee", "mask_var": np.arange(40) < 3}, "at least 4 tested genes"),
        ("rayleigh", {"orientation": "rows"}, "needs forms=1"),
        ("rayleigh", {"forms": 2}, "forms=2 is not valid"),
        ("spagene", {"variant": "sparse"}, "needs more spots"),
        ("spagene", {"degree_weights": "square"}, "linear"),
        ("spagene", {"degree_weights": [1, np.nan]}, "finite numbers"),
        ("spagene", {"degree_weights": [1, 2]}, "needs 17 values for 7 neighbours"),
        ("spagene", {"degree_weights": [0] * 17}, "all the same score"),
        ("spagene", {"degree_weights": [1] * 17, "variant": "sparse"}, "can only be 'linear'"),
    ],
)
def test_bad_options_are_refused(tissue, key, options, message):
    with pytest.raises(ValueError, match=message):
        run(tissue, key, **options)


@pytest.mark.parametrize(("key", "options"), [("hotspot", {"model": "danb"}), ("meringue", {"log": True})])
def test_options_for_counts_refuse_other_values(tissue, key, options):
    tissue.X = tissue.X.log1p()
    with pytest.raises(ValueError, match="needs raw counts"):
        run(tissue, key, **options)
