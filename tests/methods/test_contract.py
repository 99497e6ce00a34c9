"""What every registered method promises. Registering a method enrols it here."""

import pickle
from dataclasses import fields
from functools import cache
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import svgenes as svg
import tissues
from contract import METHODS, inputs_of, name_of, run

_SPLITS_AT_ZERO = "Two-means on logarithms splits these genes at zero, which hides a fourfold change"
_SHARED = "spVC looks for patterns that differ between cell types, and the planted ones are shared by all"

#: (test, method) to the reason why the published method cannot keep that promise.
KNOWN_FAILURES = {
    ("test_finds_planted_patterns[scattered]", "binspect"): _SPLITS_AT_ZERO,
    ("test_graph_is_used_or_refused", "binspect"): _SPLITS_AT_ZERO,
    ("test_finds_planted_patterns", "spvc-cell_type"): _SHARED,
    ("test_third_axis_is_used_or_refused", "spvc-cell_type"): _SHARED,
}


@pytest.fixture(params=METHODS, ids=name_of)
def method(request):
    test, case, name = request.node.originalname, request.node.callspec.id.rpartition("-")[2], name_of(request.param)
    if reason := KNOWN_FAILURES.get((test, name)) or KNOWN_FAILURES.get((f"{test}[{case}]", name)):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    return request.param


@cache
def baseline(method):
    return run(method, tissues.planted())


def assert_same(found, expected, tolerance=1e-6):
    assert list(found["status"]) == list(expected["status"])
    for name in ("score", "log10_pval", "effect"):
        np.testing.assert_allclose(found[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


def test_table_has_the_standard_columns(method):
    table, info = baseline(method), method.info
    assert list(table.columns[:8]) == ["score", "rank", "pval", "padj", "log10_pval", "effect", "significant", "status"]
    assert (table["status"] == "ok").all()
    assert np.isfinite(table["score"]).all()
    ranked = table.sort_values("rank")
    assert ranked["significant"].is_monotonic_decreasing
    assert ranked.groupby("significant")["score"].is_monotonic_decreasing.all()
    assert table["significant"].dtype == bool
    assert table["effect"].notna().all() if info.effect else table["effect"].isna().all()
    if info.pvalues or info.default_perms:
        np.testing.assert_allclose(table["padj"], stats.false_discovery_control(table["pval"]))
    else:
        assert table["pval"].isna().all()


def test_storage_of_the_matrix_does_not_matter(method, tissue):
    tissue.X = tissue.X.toarray().astype(np.uint16)
    tissue.X.flags.writeable = False
    pd.testing.assert_frame_equal(run(method, tissue), baseline(method))


def test_threads_and_blocks_do_not_matter(method, tissue, monkeypatch):
    monkeypatch.setattr(method, "block_size", lambda self, section: 7)
    serial, threaded = run(method, tissue, n_jobs=1), run(method, tissue, n_jobs=3)
    pd.testing.assert_frame_equal(serial, threaded, check_exact=True)
    assert_same(serial, baseline(method), 1e-4)


def test_state_can_be_sent_to_workers(method, tissue, monkeypatch):
    prepare = method.prepare
    monkeypatch.setattr(method, "prepare", lambda *arguments: pickle.loads(pickle.dumps(prepare(*arguments))))
    assert_same(run(method, tissue), baseline(method))


def test_order_of_spots_and_genes_does_not_matter(method, tissue):
    rng = np.random.default_rng(1)
    mixed = tissue[rng.permutation(tissue.n_obs), rng.permutation(tissue.n_vars)].copy()
    assert_same(run(method, mixed).loc[tissue.var_names], baseline(method), 1e-4)


@pytest.mark.parametrize("lattice", [False, True], ids=["scattered", "lattice"])
def test_unit_and_origin_do_not_matter(method, lattice):
    tissue = tissues.planted(lattice=lattice)
    expected = run(method, tissue) if lattice else baseline(method)
    tissue.obsm["spatial"] = tissue.obsm["spatial"] * 1e-6 + [0.003, -0.002]
    assert_same(run(method, tissue), expected, 1e-3)


def test_rotation_does_not_matter_where_declared(method, tissue):
    tissue.obsm["spatial"] = tissue.obsm["spatial"] @ np.array([[0.8, 0.6], [-0.6, 0.8]])
    turned, upright = run(method, tissue), baseline(method)
    if method.info.rotation_invariant:
        np.testing.assert_allclose(turned["score"], upright["score"], rtol=1e-3, atol=1e-3)
    else:
        assert (turned["status"] == "ok").all()


def test_mask_var_tests_a_subset_alike(method, tissue):
    mask = np.arange(tissue.n_vars) % 3 == 0
    table = run(method, tissue, mask_var=mask)
    assert (table["status"][~mask] == "masked").all()
    assert table["score"][~mask].isna().all()
    if not method.info.pools_genes:
        assert_same(table[mask], baseline(method)[mask], 1e-4)
    assert run(method, tissue, mask_var=np.arange(tissue.n_vars) == 0)["status"].iloc[0] == "ok"


def test_odd_genes_and_spots_spoil_nothing(method, tissue):
    counts = tissue.X.toarray()
    counts[:, -1], counts[:, -2], counts[3, -3] = 0, 2, np.nan
    counts[:, -4] = np.arange(tissue.n_obs) == 50
    counts[7, -5] = 50_000
    tissue.X = sparse.csr_matrix(counts)
    tissue.obsm["spatial"][10:13] = tissue.obsm["spatial"][9]
    table = run(method, tissue)
    assert list(table["status"][-3:]) == ["NaN or infinite values", "constant", "all zero"]
    assert (table["status"][:-5] == "ok").all()
    assert (np.isfinite(table["score"]) == (table["status"] == "ok")).all()
    assert not table["significant"][table["status"] != "ok"].any()


def test_empty_spots_are_left_out(method, tissue):
    empty = tissue[:15].copy()
    empty.obs_names += "_empty"
    empty.X = sparse.csr_matrix(empty.shape, dtype=np.float32)
    empty.obsm["spatial"] = empty.obsm["spatial"] + 1
    assert_same(run(method, ad.concat([tissue, empty])), baseline(method))


@pytest.mark.parametrize("shape", ["five spots", "twelve spots", "line", "two places", "distant spot"])
def test_degenerate_tissue_gives_a_result_or_a_refusal(method, tissue, shape):
    tissue = tissue[: {"five spots": 5, "twelve spots": 12}.get(shape, 120), :12].copy()
    coords = tissue.obsm["spatial"]
    if shape == "line":
        coords[:, 1] = 2 * coords[:, 0]
    elif shape == "two places":
        coords[:] = (coords[:, :1] > 50) * [1.0, 2.0]
    elif shape == "distant spot":
        coords[0] = [1e7, -1e7]
    try:
        table = run(method, tissue)
    except ValueError as error:
        assert str(error).startswith(f"{method.info.key} cannot test")
    else:
        assert (np.isfinite(table["score"]) == (table["status"] == "ok")).all()


def separation(table, planted):
    """The chance that a planted gene outranks a flat one."""
    return (table["score"][planted].to_numpy()[:, None] > table["score"][~planted].to_numpy()).mean()


@pytest.mark.parametrize("lattice", [False, True], ids=["scattered", "lattice"])
def test_finds_planted_patterns(method, lattice):
    tissue = tissues.planted(lattice=lattice)
    assert separation(run(method, tissue) if lattice else baseline(method), tissue.var["planted"]) >= 0.9


def test_third_axis_is_used_or_refused(method, tissue):
    tissue.obsm["spatial"] = np.c_[tissue.obsm["spatial"], np.full(tissue.n_obs, 7.0)]
    assert_same(run(method, tissue), baseline(method))
    solid = tissues.planted(n_axes=3)
    solid.obsm["spatial"] = solid.obsm["spatial"][:, ::-1]
    if method.info.three_d:
        assert separation(run(method, solid), solid.var["planted"]) >= 0.85
    else:
        with pytest.raises(ValueError, match=r"cannot take 3D coordinates.*multiscale"):
            run(method, solid)


def test_normalised_values_are_used_or_refused(method, tissue):
    tissue.layers["counts"] = tissue.X.copy()
    tissue.X = np.log1p(tissue.X.toarray() / tissue.obs[["area"]].to_numpy())
    if method.info.needs_counts and not method.info.prefers_counts:
        with pytest.raises(ValueError, match=r"needs raw counts.*\['counts'\]"):
            run(method, tissue)
    else:
        assert separation(run(method, tissue), tissue.var["planted"]) >= 0.85


def test_a_named_size_factor_is_honoured(method, tissue):
    tissue.obs["slope"] = np.exp(tissue.obsm["spatial"][:, 1] / 40)
    assert not np.allclose(run(method, tissue, size_factors="slope")["score"], baseline(method)["score"])


def test_covariates_are_used_or_refused(method, tissue):
    if method.info.covariates:
        planted = tissue.var["planted"]
        adjusted = run(method, tissue, covariates="features")
        assert adjusted["score"][planted].median() < baseline(method)["score"][planted].median()
    else:
        with pytest.raises(ValueError, match="cannot take covariates"):
            run(method, tissue, covariates="features")


def test_graph_is_used_or_refused(method, tissue):
    rng = np.random.default_rng(0)
    distance = np.linalg.norm(tissue.obsm["spatial"][:, None] - tissue.obsm["spatial"], axis=2)
    weights = (distance < 10) * rng.uniform(0.5, 1.5, distance.shape) * (rng.random(distance.shape) < 0.8)
    weights[:5], weights[:, :5] = 0, 0
    tissue.obsp["near"] = sparse.csr_matrix(weights)
    if method.info.graph:
        table = run(method, tissue, connectivity_key="near")
        assert separation(table, tissue.var["planted"]) >= 0.85
        assert not np.allclose(table["score"], baseline(method)["score"])
    else:
        with pytest.raises(ValueError, match="cannot take connectivity_key"):
            run(method, tissue, connectivity_key="near")


def test_sections_equal_separate_runs_and_survive_saving(method, tissue, tmp_path):
    both = ad.concat({"a/1": tissue, "b": tissues.planted(side=14, seed=1)}, label="section", index_unique="-")
    both = both[np.random.default_rng(0).permutation(both.n_obs)].copy()
    before = both.X.copy()
    svg.tl.detect(both, method.info.key, **inputs_of(method))
    assert (before != both.X).nnz == 0
    both.write_h5ad(tmp_path / "both.h5ad")
    reloaded = ad.read_h5ad(tmp_path / "both.h5ad")
    assert_same(svg.get.results(reloaded), svg.get.results(both), 0)
    first = svg.get.results(reloaded, by="library").query("library == 'a/1'").set_index("gene")
    assert_same(first.loc[tissue.var_names], baseline(method))


def test_pvalues_are_valid_under_shuffling(method):
    info = method.info
    has_pvalues = info.pvalues or info.default_perms
    if not has_pvalues and not method.can_shuffle():
        with pytest.raises(ValueError, match="cannot take n_perms"):
            run(method, tissues.planted(), n_perms=99)
        return
    null = tissues.shuffled(tissues.planted(side=15, n_genes=600, n_spatial=30, log_mean=(-0.5, 1.3)))
    pvalues = run(method, null, **({} if has_pvalues else {"n_perms": 199}))["pval"].dropna()
    assert len(pvalues) > 400
    # The promised rates, 6% and 0.2%, with the sampling error of this many genes.
    assert (pvalues < 0.05).sum() <= stats.binom.ppf(0.99, len(pvalues), 0.06)
    assert (pvalues < 0.001).sum() <= stats.binom.ppf(0.99, len(pvalues), 0.002)


def test_is_documented(method):
    page = (Path(__file__).parents[2] / "docs" / "methods" / f"{method.info.key}.md").read_text()
    for option in fields(method):
        assert option.name in method.__doc__
        assert option.name in page
