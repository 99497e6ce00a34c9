import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial import ConvexHull, Delaunay

from svgenes._space import graphs
from svgenes._space.order import snapped
from svgenes._space.triangles import delaunay_triangles


def test_triangles_are_those_of_qhull():
    rng = np.random.default_rng(0)
    places = snapped(np.r_[rng.random((700, 2)), rng.normal(2, 0.05, (300, 2))])
    ours, theirs = (
        np.unique(np.sort(each), axis=0) for each in (delaunay_triangles(places), Delaunay(places).simplices)
    )
    np.testing.assert_array_equal(ours, theirs)


@settings(deadline=None, derandomize=True, max_examples=150)
@given(st.integers(2, 12), st.integers(3, 150), st.sampled_from([0, 0.3, np.pi / 4]), st.integers(0, 1000))
def test_triangles_tile_the_hull_of_points_on_lines_and_circles(side, n_points, angle, seed):
    points = np.random.default_rng(seed).integers(side, size=(n_points, 2)) @ [1, 1j] * np.exp(1j * angle)
    places = np.unique(snapped(np.c_[points.real, points.imag]), axis=0)
    if np.linalg.matrix_rank(places - places[0], rtol=1e-6) < 2:
        return
    triangles = delaunay_triangles(places)
    first, second = (places[triangles[:, 1:]] - places[triangles[:, :1]]).astype(np.int64).transpose(1, 2, 0)
    areas = (first[0] * second[1] - first[1] * second[0]) / 2
    assert areas.min() > 0
    assert len(np.unique(triangles)) == len(places)
    np.testing.assert_allclose(areas.sum(), ConvexHull(places).volume)


def test_points_on_a_line_have_no_triangles():
    assert len(delaunay_triangles(np.arange(9.0)[:, None] * [3, 5])) == 0


def test_upper_product_in_several_parts(monkeypatch):
    monkeypatch.setattr(graphs, "_ROWS_AT_A_TIME", 7)
    left, right = (sparse.random_array((30, 30), density=0.2, format="csr", rng=seed) for seed in (0, 1))
    np.testing.assert_allclose(graphs.upper_product(left, right, 2).toarray(), np.triu((left @ right).toarray(), 1))
