"""The Gaussian-process solvers against plain dense formulas."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, optimize, sparse, stats
from scipy.spatial.distance import cdist

from svgenes._space import kernels
from svgenes._space.sites import Sites
from svgenes._stats.blocks import kernel_arrays
from svgenes._stats.centred import Centred
from svgenes._stats.gaussian_process import GaussianModel
from svgenes._stats.kernel_tests import ScoreTest
from svgenes._stats.kinds import Depths, Sorting
from svgenes._stats.panels import Panels
from svgenes._stats.search import grid_maximum
from svgenes.methods.gaussian_process._normal_scores import normal_scores
from svgenes.methods.gaussian_process._ordered_neighbors import earlier_neighbors
from svgenes.methods.gaussian_process._vecchia import NeighborModel, Whitening


def scattered(n_spots, n_axes=2):
    coords = np.random.default_rng(0).uniform(0, n_spots ** (1 / n_axes), (n_spots, n_axes))
    return coords[kernels.tile_order(coords)]


def dense_log_ratio(kernel, ratio, design, values):
    factor = linalg.cholesky(np.eye(len(values)) + ratio * kernel, lower=True)
    whitened = (linalg.solve_triangular(factor, each, lower=True) for each in (design, values))
    share = np.linalg.lstsq(*whitened)[1][0] / np.linalg.lstsq(design, values)[1][0]
    return -len(values) * np.log(share) / 2 - np.log(np.diag(factor)).sum()


@settings(max_examples=30, deadline=None)
@given(st.floats(0, 9), st.floats(0.1, 100))
def test_the_maximum_of_a_parabola_is_found_between_nodes(place, curvature):
    nodes = np.array([0, 0.5, 1.5, 3, 5, 7, 9])
    best, index = grid_maximum(3 - curvature * (nodes[None] - place) ** 2, nodes)
    assert best[0] == pytest.approx(3, abs=1e-3)
    assert np.interp(index[0], np.arange(7), nodes) == pytest.approx(place, abs=2e-3)


@pytest.mark.parametrize("length", [0.7, 2, 20])
def test_the_grid_search_reaches_the_dense_likelihoods_maximum(length):
    coords, rng = scattered(120), np.random.default_rng(1)
    kernel = np.exp(-cdist(coords, coords, "sqeuclidean") / (2 * length**2))
    values = np.sin(coords[:, 0] / 2) + 0.2 * coords[:, 1] + rng.normal(0, 0.7, 120)
    values -= values.mean()
    model = GaussianModel.of(kernels.decompose(coords, kernels.GAUSSIAN, length))
    fit = model.best(model.profile(model.spectrum.rotate(values[None]), np.array([values @ values])))
    search = optimize.minimize_scalar(
        lambda x: -dense_log_ratio(kernel, np.exp(x), np.ones((120, 1)), values), bounds=(-8, 10)
    )
    assert fit.log_ratio[0] == pytest.approx(-search.fun, abs=0.02)
    assert np.log(fit.ratio[0]) == pytest.approx(search.x, abs=0.05)


@pytest.mark.parametrize(("kernel", "length"), [(kernels.GAUSSIAN, 2.0), (kernels.COSINE, 7.0)], ids=["gauss", "cos"])
@pytest.mark.parametrize("n_axes", [2, 3])
def test_landmarks_reproduce_the_kernel(kernel, length, n_axes, monkeypatch):
    coords = scattered(400, n_axes)
    exact = kernels.decompose(coords, kernel, length).times(np.eye(400))
    monkeypatch.setattr(kernels, "EXACT_SPOTS", 0)
    monkeypatch.setattr(kernels, "rank_budget", lambda n_spots: 399)
    spectrum = kernels.decompose(coords, kernel, length)
    assert len(spectrum.bases) == 1
    assert np.linalg.norm(spectrum.times(np.eye(400)) - exact) < 0.02 * np.linalg.norm(exact)


def test_the_score_tests_moments_are_those_of_shuffling():
    coords, rng = scattered(60), np.random.default_rng(2)
    spectrum = kernels.decompose(coords, kernels.GAUSSIAN, 1.5)
    test, values = ScoreTest.of(spectrum), rng.poisson(0.3, 60) - 0.0
    values -= values.mean()
    shuffles = rng.permuted(np.tile(values, (50_000, 1)), axis=1)
    statistics = test.statistic(shuffles, spectrum.rotate(shuffles))
    genes = Centred.of_rows(values[None])
    z = test.null.standardised(statistics, genes)
    np.testing.assert_allclose([z.mean(), z.var()], [0, 1], atol=0.03)
    tails = np.exp(test.log_tail(np.quantile(statistics, [0.95, 0.998]), genes))
    np.testing.assert_allclose(tails, [0.05, 0.002], rtol=0.4)


def test_vecchias_likelihood_is_exact_with_all_neighbours_and_close_with_ten():
    coords, rng = scattered(80) / 2, np.random.default_rng(3)
    design = np.linalg.qr(np.c_[np.ones(80), rng.normal(size=80)])[0]
    values = np.sin(coords[:, :1]) + rng.normal(0, 0.5, (80, 1))
    squares = np.linalg.lstsq(design, values)[1]
    ratios = np.array([0.1, 1, 10])
    exact = [dense_log_ratio(np.exp(-cdist(coords, coords)), ratio, design, values[:, 0]) for ratio in ratios]
    for k, tolerance in ((79, 1e-9), (10, 0.1)):
        model = NeighborModel.of(Whitening.of(coords, earlier_neighbors(coords, k), ratios), design)
        found = model.log_likelihood_ratios(sparse.csc_array(values), squares)
        np.testing.assert_allclose(found[0], exact, rtol=tolerance)


def test_earlier_neighbours_are_the_nearest_among_predecessors():
    coords = scattered(150)
    everyone, nearest = earlier_neighbors(coords, 149), earlier_neighbors(coords, 6)
    position = (everyone >= 0).sum(axis=1)
    assert sorted(position) == list(range(150))
    distances = np.where(position < position[:, None], cdist(coords, coords), np.inf)
    expected = np.where(np.isfinite(np.sort(distances)[:, :6]), np.argsort(distances)[:, :6], -1)
    np.testing.assert_array_equal(nearest, expected)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 140)), min_size=1, max_size=4), st.floats(0, 1))
def test_panels_multiply_as_the_block_diagonal_matrix_does(shapes, density):
    rng = np.random.default_rng(0)
    blocks = [rng.normal(size=shape) for shape in shapes]
    whole = linalg.block_diag(*blocks)
    genes = rng.normal(size=(5, len(whole))) * (rng.random((5, len(whole))) < density)
    sums = np.ones((5, whole.shape[1]), np.float32)
    Panels.of(blocks).add_product(kernel_arrays(sparse.csc_array(genes.T)), sums)
    np.testing.assert_allclose(sums, 1 + genes @ whole, atol=1e-4)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.floats(0, 2), st.floats(-5, 3))
def test_kinds_of_site_give_what_the_sites_themselves_do(depth_sd, log_rate):
    rng = np.random.default_rng(0)
    depth = rng.lognormal(0, depth_sd, 500)
    counts = rng.poisson(np.exp(log_rate) * depth, (3, 500)) * [[1], [1], [0.5]]
    sorting = Sorting.of(sparse.csc_array(counts.T), Depths.of(depth))
    expected, kinds = (counts + 1) / (1 + depth), sorting.kinds
    by_kind = (kinds.counts + 1) / (1 + kinds.depth)
    np.testing.assert_allclose(sorting.spread(by_kind).dense, expected, rtol=1e-4)
    np.testing.assert_allclose(kinds.total(by_kind), expected.sum(axis=1), rtol=1e-4)


@pytest.mark.parametrize("n_axes", [2, 3])
def test_pools_are_compact_and_equal_and_keep_the_counts(n_axes):
    coords = scattered(1003, n_axes)
    sites = Sites.of(coords, 260)
    assert (len(sites), sites.pooled) == (251, 4)
    assert sorted(np.bincount(sites.averaging.indices))[:2] == [3, 4]
    assert np.linalg.norm(coords - sites.coords[sites.averaging.indices], axis=1).mean() < 1
    counts = np.random.default_rng(0).poisson(0.2, (1003, 3)) * 1.0
    np.testing.assert_allclose(sites.values(sparse.csc_array(counts)).toarray(), 4 * sites.averaging @ counts)


def test_normal_scores_follow_mean_ranks():
    values = np.random.default_rng(0).poisson(2, (6, 40)) * 1.0
    ranks = stats.rankdata(values, axis=1)
    np.testing.assert_allclose(normal_scores(values), stats.norm.ppf(ranks / (ranks.max(axis=1)[:, None] + 1)))
