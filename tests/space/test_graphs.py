import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from svgenes._space import graphs


def lattice(*shape):
    return np.indices(shape).reshape(len(shape), -1).T.astype(float)


@given(st.integers(2, 3), st.integers(1, 6), st.integers(0, 1000))
def test_delaunay_joins_any_points_of_a_small_lattice(n_axes, side, seed):
    coords = np.random.default_rng(seed).integers(0, side, (12, n_axes)).astype(float)
    graph = graphs.delaunay_graph(coords).toarray()
    assert (graph == graph.T).all()
    assert not graph.diagonal().any()
    assert connected_components(graph)[0] == 1
    assert (graph + np.eye(12))[cdist(coords, coords) <= 1].all()


def test_delaunay_cuts_a_square_lattice_evenly_in_any_unit():
    coords = lattice(9, 7)
    graph = graphs.delaunay_graph(coords)
    assert (graph.sum(axis=1).reshape(9, 7)[1:-1, 1:-1] == 6).all()
    assert graphs.edge_lengths(coords, graph).max() == pytest.approx(np.sqrt(2))
    assert (graph != graphs.delaunay_graph(coords * 0.37e-6 + 0.01)).nnz == 0


def test_delaunay_chains_points_on_a_line():
    place = np.random.default_rng(0).permutation(15)
    graph = graphs.delaunay_graph(place[:, None] * [0.3, 0.7, -0.1])
    np.testing.assert_array_equal(graph.toarray(), np.abs(place[:, None] - place) == 1)


def test_delaunay_of_a_tilted_plane_is_that_of_the_plane():
    flat = np.random.default_rng(0).random((60, 2))
    tilted = flat @ [[0.6, 0, 0.8], [0, 1, 0]]
    assert (graphs.delaunay_graph(tilted) != graphs.delaunay_graph(flat)).nnz == 0


def test_delaunay_gives_twins_the_same_neighbours():
    coords = np.random.default_rng(0).random((30, 2))
    alone, graph = (graphs.delaunay_graph(points).toarray() for points in (coords, np.r_[coords, coords[:1]]))
    np.testing.assert_array_equal(graph[:30, :30], alone)
    np.testing.assert_array_equal(graph[30], [1, *alone[0, 1:], 0])


def test_radius_includes_its_limit_and_coincident_spots():
    coords = np.r_[lattice(6, 6), lattice(1, 2)]
    expected = (cdist(coords, coords) <= 1) - np.eye(38)
    np.testing.assert_array_equal(graphs.radius_graph(coords * 0.1, 0.1).toarray(), expected)


def test_shared_neighbours_are_jaccard_indices():
    coords = np.random.default_rng(0).random((40, 2))
    sets = [set(row) for row in cdist(coords, coords).argsort(axis=1)[:, :7]]
    jaccard = np.array([[len(a & b) / len(a | b) for b in sets] for a in sets]) - np.eye(40)
    np.testing.assert_allclose(
        graphs.shared_neighbor_graph(coords, 6, 0.1).toarray(), np.triu(jaccard * (jaccard >= 0.1))
    )


def test_graphs_that_would_fill_the_memory_are_refused():
    coords = np.random.default_rng(0).random((30_000, 2))
    with pytest.raises(ValueError, match="smaller radius"):
        graphs.radius_graph(coords, 5)
    with pytest.raises(ValueError, match="fewer neighbours"):
        graphs.knn_graph(coords, 20_000)
    with pytest.raises(ValueError, match="share their positions"):
        graphs.delaunay_graph(coords.round())
