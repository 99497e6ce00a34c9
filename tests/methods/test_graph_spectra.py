"""quadsv and SpaGFT."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import tissues
from svgenes._space.graphs import knn_graph, undirected
from svgenes._space.order import spatial_order
from svgenes._stats import permutation_moments as moments
from svgenes._stats.probing import probed_null
from svgenes._stats.quadratic import GraphForm
from svgenes.methods.graph._outer_modes import outer_modes
from svgenes.methods.graph.spagft import above_knee
from tissues import run, toy_reference


def test_quadsv_gives_the_originals_numbers(toy):
    theirs = toy_reference("quadsv")
    ours = run(toy, "quadsv", size_factors="total").loc[theirs.index]
    np.testing.assert_allclose(ours["Q"], theirs["Q"], rtol=1e-4)
    np.testing.assert_allclose(ours["score"], theirs["Z_score"], atol=1e-3)
    np.testing.assert_allclose(np.log(ours["pval_published"]), np.log(theirs["P_value"]), rtol=1e-3, atol=1e-3)


@given(rho=st.floats(0.01, 0.99))
def test_q_is_the_form_of_the_inverse(rho):
    tissue = tissues.planted(side=8, n_genes=4, n_spatial=2)
    tissue.X = np.random.default_rng(0).normal(size=tissue.shape)
    weights = undirected(knn_graph(tissue.obsm["spatial"], 3)).toarray()
    tissue.obsp["near"] = sparse.csr_matrix(weights)
    kernel = np.linalg.inv(np.eye(64) - rho * weights / np.sqrt(np.outer(*2 * [weights.sum(axis=0)])))
    z = (tissue.X - tissue.X.mean(axis=0)) / tissue.X.std(axis=0, ddof=1)
    found = run(tissue, "quadsv", rho=rho, connectivity_key="near")["Q"]
    np.testing.assert_allclose(found, (z * (kernel @ z)).sum(axis=0), rtol=1e-3)


@pytest.mark.parametrize(("n_spots", "tolerance"), [(300, 1e-9), (3000, 0.02)])
def test_probes_find_the_moments_of_a_known_graph(n_spots, tolerance):
    coords = np.random.default_rng(0).uniform(size=(n_spots, 2))
    graph = undirected(knn_graph(coords[spatial_order(coords)], 6))
    kernel = SimpleNamespace(times=graph.dot, form=lambda columns, _: (columns * (graph @ columns)).sum(axis=0))
    found, exact = probed_null(kernel, n_spots)[0], GraphForm.of(graph).null()
    spread = np.sqrt(moments.evaluate_normal(exact.variance, n_spots))
    assert abs(found.centre - exact.centre) * n_spots < 5 * tolerance * spread
    assert moments.evaluate_normal(found.variance, n_spots) == pytest.approx(spread**2, rel=tolerance)
    third = moments.evaluate_normal(exact.third, n_spots)
    assert moments.evaluate_normal(found.third, n_spots) == pytest.approx(third, rel=0.05)


def test_spagft_gives_the_originals_numbers(toy):
    theirs = toy_reference("spagft")
    ours = run(toy, "spagft", size_factors="total").loc[theirs.index]
    np.testing.assert_allclose(ours["score"], theirs["gft_score"], rtol=1e-5)
    np.testing.assert_allclose(ours["pval_published"], theirs["pvalue"], rtol=1e-5)
    assert list(ours["passes"]) == [True] * 49 + [False] * 31


@pytest.mark.parametrize("layout", ["scattered", "islands", "hub"])
def test_outer_modes_of_a_large_graph_are_those_of_the_dense_matrix(layout):
    coords = np.random.default_rng(0).uniform(size=(600, 2))
    coords[:, 0] += 10 * (np.arange(600) % 3) * (layout == "islands")
    graph = knn_graph(coords[spatial_order(coords)], 12).toarray()
    graph[0, 1:] += layout == "hub"
    graph = undirected(sparse.csr_array(graph))
    laplacian = (sparse.diags_array(graph.sum(axis=0)) - graph).tocsr()
    values, vectors = outer_modes(laplacian, 20)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(laplacian.toarray())[np.r_[:20, -20:0]], atol=1e-3)
    np.testing.assert_allclose(laplacian @ vectors, vectors * values, atol=1e-3)


def test_knee_parts_the_steep_scores_from_the_flat_ones():
    assert above_knee(np.r_[np.linspace(10, 1, 10), np.linspace(0.999, 0.9, 190)], 6).sum() == 11
    assert above_knee(np.linspace(2, 1, 50), 6).all()
