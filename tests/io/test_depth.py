"""One depth, which spatial genes cannot distort, for every method and after genes were dropped."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import svgenes as svg
from svgenes._call.reading import normalised_values
from svgenes._read.layout import read_layout
from svgenes._read.selection import Selection
from svgenes._tools.depth import denoised
from svgenes._tools.even_depth import at_even_depth
from tissues import real, run
from uneven import assert_right, counted, field, flat_means, params, with_markers, with_patterns


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.mark.parametrize("n_spatial", [400, 1300])
def test_abundant_spatial_genes_on_shallow_beads(n_spatial, rng):
    coords, depth = flat_means(rng, 8000, 1, spread=0)
    shares, is_east = 1 / np.arange(30, 4530) ** 0.8, coords[:, 0] > 0.7
    entries = []
    for side, fold in ((~is_east, 1), (is_east, 4)):
        of_spots, of_genes = depth[:, 0] / depth.mean() * side, shares / shares.sum()
        of_genes[:n_spatial] *= fold
        n_counts = rng.poisson(50 * of_spots.sum() * of_genes.sum())
        entries.append([rng.choice(len(p), n_counts, p=p / p.sum()) for p in (of_spots, of_genes)])
    spots, genes = np.hstack(entries)
    adata = ad.AnnData(sparse.csr_matrix((np.ones(len(spots)), (spots, genes))), obsm={"spatial": coords})
    assert_right(adata, n_spatial)


@pytest.mark.parametrize(("n_genes", "n_spatial"), [(12, 2), (50, 5), (50, 20)])
def test_a_panel_whose_spatial_genes_hold_most_counts(n_genes, n_spatial, rng):
    coords, means = flat_means(rng, n_genes=n_genes, level=0.3)
    means[:, :n_spatial] *= 50 * np.exp(0.8 * field(coords, 0.15, rng))[:, None]
    assert_right(counted(coords, means, rng), n_spatial)


def test_many_weak_genes_that_share_a_pattern_do_not_become_the_reference(rng):
    coords, means = flat_means(rng, n_genes=600, level=0.5, spread=1)
    means[coords[:, 0] > 0.7, :240] *= 1.5
    assert_right(counted(coords, means, rng), 240, power=0.5)


def test_flat_genes_are_found_when_most_genes_have_patterns_of_their_own(rng):
    assert_right(counted(*with_patterns(*flat_means(rng), rng, n_spatial=150), rng), 150)


def with_one_programme(rng):
    coords, means = flat_means(rng, n_genes=600)
    means[:, :60] *= np.exp(0.5 * field(coords, 0.15, rng))[:, None]
    return counted(coords, means, rng)


@pytest.mark.parametrize("method", ["multiscale", "moran"])
def test_depth_outlives_the_genes_that_it_came_from(method, rng):
    adata = with_one_programme(rng)
    svg.tl.detect(adata, method)
    for n_kept in (100, 70, 5):  # Each run replaces the one before.
        adata = adata[: len(adata) - 100, :n_kept].copy()
        assert_right(adata, min(60, n_kept), method=method)
        assert params(adata)["n_depth_genes"] == 600


def test_totals_from_quality_control_stand_in_for_dropped_genes(rng):
    adata = with_one_programme(rng)
    adata.obs["total_counts"], adata.obs["n_genes_by_counts"] = adata.X.sum(axis=1).A1, adata.X.getnnz(axis=1)
    assert_right(adata[:, :100].copy(), 60)


def test_raw_stands_in_for_dropped_genes(rng):
    adata = with_one_programme(rng)
    adata.X = adata.X.multiply(1e3 / adata.X.sum(axis=1)).tocsr().log1p()
    adata.raw = adata.copy()
    assert_right(adata[:, :100].copy(), 60)


def test_a_few_abundant_genes_that_were_dropped_are_no_reference(rng):
    adata = counted(*with_markers(*flat_means(rng), fold=40), rng)
    adata.obs["total_counts"], adata.obs["n_genes_by_counts"] = adata.X.sum(axis=1).A1, adata.X.getnnz(axis=1)
    assert_right(adata[:, 10:].copy(), 0)


@pytest.mark.parametrize("method", ["moran", "sparkx", "binspect", "haystack"])
def test_published_methods_keep_their_statistic_and_call_by_the_one_depth(method):
    rng = np.random.default_rng(0)
    coords, means = flat_means(rng, 600, 32)
    means[:, :3] *= 10
    adata = counted(*with_patterns(coords, means, rng, 3, strength=0.8), rng)
    published = run(adata, method, size_factors="published")
    assert published["significant"][3:].sum() > 3
    table = assert_right(adata, 3, method=method)
    np.testing.assert_allclose(table["score"], published["score"])
    assert table["rank"][table["significant"]].max() == table["significant"].sum()


def test_svca_does_not_explain_flat_genes_by_the_spatial_ones():
    rng = np.random.default_rng(0)
    coords = rng.uniform(size=(1500, 2))
    means = np.outer(rng.lognormal(0, 0.5, 1500), rng.uniform(10, 60, 32))
    means[:, :2] *= np.where(coords > 0.5, 4, 1)
    adata = ad.AnnData(rng.poisson(means), obsm={"spatial": coords})
    assert run(adata, "svca", size_factors="published")["significant"][2:].sum() > 5
    assert_right(adata, 2, method="svca")


def test_published_methods_see_through_normalised_values(rng):
    adata = counted(*with_markers(*flat_means(rng, n_genes=60, level=1)), rng)
    counts = adata.X.toarray()
    adata.X = np.log1p(100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    assert_right(adata, method="moran")


@pytest.mark.parametrize("method", ["multiscale", "hotspot"])
def test_antibodies_have_a_depth_of_their_own(method, rng):
    coords, means = with_patterns(*flat_means(rng, n_genes=120), rng)
    means[:, 100:] *= 200 * np.exp(field(coords, 0.15, rng))[:, None]
    adata = counted(coords, means, rng)
    adata.var["feature_types"] = ["Gene Expression"] * 100 + ["Antibody Capture"] * 20
    genes = run(adata[:, :100].copy(), method)
    table = assert_right(adata, method=method)
    alone = pd.concat([genes, run(adata[:, 100:].copy(), method)])
    np.testing.assert_allclose(table["pval"], alone["pval"], rtol=1e-6)


def test_panels_joined_with_nan_are_tested_where_they_were_measured(rng):
    parts = [counted(*with_patterns(*flat_means(rng, 800, 60), rng, strength=0.7), rng) for _ in range(2)]
    parts = [parts[0][:, 5:].to_df(), parts[1][:, :40].to_df()], [part.obsm["spatial"] for part in parts]
    joined = pd.concat(parts[0], ignore_index=True)[[f"g{number}" for number in range(60)]].rename(index=str)
    adata = ad.AnnData(joined, obsm={"spatial": np.vstack(parts[1])})
    adata.obs["section"] = np.repeat(["a", "b"], 800)
    table = assert_right(adata)
    assert list(table["n_tested"]) == [1] * 5 + [2] * 35 + [1] * 20
    svg.tl.detect(adata, features={"only in b": ["g0", "g1"]})
    assert svg.get.results(adata)["significant"].all()


def test_score_and_rank_agree_with_the_call_across_sections(rng):
    parts = [counted(*with_patterns(*flat_means(rng, 500, 80), rng, n_spatial=n), rng) for n in (10, 5, 5)]
    adata = ad.concat(parts, label="section", index_unique="-")
    svg.tl.detect(adata)
    table = svg.get.results(adata)
    assert table["score"].is_monotonic_decreasing
    assert table["significant"].is_monotonic_decreasing
    np.testing.assert_allclose(table["score"], -table["log10_pval"], atol=1e-6)


def test_maps_of_the_cortex_point_the_way_of_the_calls():
    adata = real("dlpfc_151673")
    markers = run(adata, domain_key="layer", by="group").query("group == 'WM' and significant")["gene"]
    values, _ = normalised_values(read_layout(adata, Selection()), adata.var_names.get_indexer(markers))
    inside, values = (adata.obs["layer"] == "WM").to_numpy(), np.expm1(values)
    assert (values[inside].mean(axis=0) > values[~inside].mean(axis=0)).mean() > 0.99


@given(st.integers(0, 2**32 - 1), st.floats(0.02, 0.9), st.floats(1, 300))
def test_denoised_depth_is_positive_and_nearer_the_truth(seed, share, level):
    rng = np.random.default_rng(seed)
    truth = level * rng.lognormal(0, 0.3, 2000)
    reference = rng.poisson(share * truth).astype(float)
    totals = reference + 1 + rng.poisson(truth * (1 - share) * np.repeat([1, 4], 1000))
    depth = denoised(reference, totals, np.arange(2000))
    assert depth.min() > 0
    assert np.std(depth / truth) <= 1.1 * np.std(reference / truth)


def test_counts_at_an_even_depth_are_poisson_in_deep_and_shallow_spots(rng):
    size = np.repeat([0.3, 1, 4], 20_000)
    block = sparse.csc_array(rng.poisson(np.outer(size, [0.2, 5])).astype(float))
    even = at_even_depth(size, np.arange(len(size)), 0, block, np.arange(2)).toarray().reshape(3, -1, 2)
    np.testing.assert_allclose(even.mean(axis=1), [[0.2, 5]] * 3, rtol=0.06)
    np.testing.assert_allclose(even.var(axis=1), [[0.2, 5]] * 3, rtol=0.08)
