"""The shortcuts that published methods take on large sections, with their limits lowered."""

import numpy as np
import pytest
from scipy import sparse

import svgenes as svg
from svgenes._space.graphs import knn_graph
from svgenes._stats.design import Design
from svgenes._stats.glm import fit_glm, moment_dispersion
from svgenes._stats.score_tests import one_step_on, spot_scores
from svgenes.methods.domain._lines import Lines, gram
from svgenes.methods.graph._pooled import _equal_pools
from tissues import run


@pytest.fixture(scope="module")
def cells():
    return svg.datasets.simulate(2400, 150, layout="scattered", mean_count=1, rng=0)


@pytest.mark.parametrize(
    ("method", "limit", "options", "least_correlation"),
    [
        ("haystack", "nonparametric.haystack._MOST_UNGROUPED", {}, 0.99),
        ("scgco", "graph.scgco._MOST_FOR_QHULL", {}, 0.9),
        ("spagft", "graph.spagft._MOST_NODES", {}, 0.8),
        ("spagene", "graph.spagene._MOST_SPARSE_NODES", {"variant": "sparse"}, 0.5),
    ],
)
def test_shortcut_is_near_the_exact_result_and_valid(cells, monkeypatch, method, limit, options, least_correlation):
    exact = run(cells.copy(), method, **options)
    monkeypatch.setattr(f"svgenes.methods.{limit}", 1200)
    found = run(cells.copy(), method, **options)
    assert not found["pval"].equals(exact["pval"])
    assert exact["score"].corr(found["score"], "spearman") > least_correlation
    assert (exact["significant"] == found["significant"]).mean() > 0.9
    null = cells.copy()
    null.obsm["spatial"] = np.random.default_rng(0).permutation(null.obsm["spatial"])
    assert (run(null, method, **options)["pval"] < 0.05).mean() < 0.1


@pytest.mark.parametrize(
    ("method", "limit", "options"),
    [("spagft", "_MOST_NODES", {"connectivity_key": "near"}), ("spagene", "_MOST_SPARSE_NODES", {"variant": "sparse"})],
)
def test_pools_take_permutations_and_a_stored_graph(cells, monkeypatch, method, limit, options):
    monkeypatch.setattr(f"svgenes.methods.graph.{method}.{limit}", 700)
    cells = cells.copy()
    cells.obsp["near"] = sparse.csr_matrix(knn_graph(cells.obsm["spatial"], 8))
    analytic = run(cells, method, **options)["pval"]
    chosen = cells.var_names.isin([analytic.idxmin(), analytic.idxmax()])
    counted = run(cells, method, n_perms=99, mask_var=chosen, **options)["pval"]
    assert counted[analytic.idxmin()] <= 0.01 < 0.1 < counted[analytic.idxmax()]


@pytest.mark.parametrize("n_axes", [2, 3])
def test_pools_are_equal_and_compact(n_axes):
    points = np.random.default_rng(0).random((2003, n_axes))
    pool = _equal_pools(points, 5)
    assert np.bincount(pool).tolist() == [5] * 399 + [8]
    assert np.mean([points[pool == number].var(axis=0).sum() for number in range(400)]) < 400 ** (-2 / n_axes) / 2


def test_lines_equal_the_regression_on_every_spot():
    rng = np.random.default_rng(0)
    layers, place, exposure = rng.integers(3, size=900), rng.uniform(-0.5, 0.5, 900), rng.lognormal(0, 1, 900)
    rates = np.array([[0.01], [1], [50], [0.1]]) * np.exp(np.array([[0], [1], [-3], [15]]) * place)
    counts = rng.poisson(rates * exposure * rng.gamma(2, 0.5, rates.shape)).astype(float)
    members = layers[:, None] == np.arange(3)
    design, block = Design(np.c_[members, members * place[:, None]]), sparse.csc_array(counts.T)
    lines, fit = Lines.of(layers, place, exposure), fit_glm(counts, design, exposure, ridge=0.01)

    coefficients, variances, effect = lines.fit(block, lines.moments(block, block.data))
    covariance = one_step_on(design, spot_scores(counts, fit.mean, np.zeros(4), 6), 0.01)[1]
    np.testing.assert_allclose(coefficients, fit.coefficients, atol=1e-6)
    np.testing.assert_allclose(variances, np.diagonal(covariance, axis1=1, axis2=2), rtol=1e-5)
    np.testing.assert_allclose(effect, (fit.mean / exposure).std(axis=1) / (fit.mean / exposure).mean(axis=1), 1e-6)

    mean = counts.sum(axis=1, keepdims=True) / exposure.sum() * exposure
    spots = spot_scores(counts, mean, moment_dispersion(counts, mean), 1)
    residual, _, variance = lines.scores_at_constant_rate(block)
    np.testing.assert_allclose(residual[:, :2].reshape(4, 6), spots.residual @ design.matrix, atol=1e-4)
    np.testing.assert_allclose(gram(variance), design.gram(spots.variance), rtol=1e-5, atol=1e-6)
