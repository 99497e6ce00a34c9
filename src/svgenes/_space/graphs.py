"""Neighbour graphs on positions, which may repeat, form an exact lattice or lie on a line."""

import numpy as np
from scipy import sparse
from scipy.spatial import Delaunay, KDTree

from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import thread_map
from svgenes._space.neighbors import nearest_neighbors
from svgenes._space.order import distinct_rows, snapped
from svgenes._space.representatives import thinned
from svgenes._space.triangles import SHEAR, delaunay_triangles
from svgenes._stats.blocks import entry_owners, kernel_arrays
from svgenes._types import BoolArray, FloatArray, Graph, IntArray

#: The most edges that a graph may have, counting both directions.
MAX_EDGES = 200_000_000
#: Distances that are equal on a lattice differ by rounding errors; a limit on length is stretched by this factor.
SLACK = 1 + 1e-7
_ROWS_AT_A_TIME = 2**14


def neighbor_graph(neighbors: IntArray, weights: FloatArray | None = None) -> Graph:
    """Edges from each spot to those in its row of ``neighbors``, with ``weights`` of that shape or else ones."""
    n_spots, k = neighbors.shape
    values = np.ones(neighbors.size) if weights is None else weights.flatten()
    starts = np.arange(n_spots + 1, dtype=sparse.get_index_dtype(maxval=neighbors.size)) * k
    return sparse.csr_array((values, neighbors.flatten(), starts), shape=(n_spots, n_spots))


def knn_graph(coords: FloatArray, k: int, n_jobs: int = 1) -> Graph:
    """Directed edges of weight one from each spot to its ``k`` nearest other spots."""
    require_few_edges(len(coords) * min(k, len(coords) - 1), "ask for fewer neighbours")
    return neighbor_graph(nearest_neighbors(coords, k, n_jobs))


def radius_graph(coords: FloatArray, radius: float) -> Graph:
    """Symmetric edges of weight one between spots that are at most ``radius`` apart, coincident ones included."""
    tree = KDTree(coords, balanced_tree=False)
    require_few_edges(estimated_edges(tree, radius * SLACK), "choose a smaller radius")
    first, second = tree.query_pairs(radius * SLACK, output_type="ndarray").astype(np.int32).T
    return undirected(sparse.csr_array((np.ones(len(first), bool), (first, second)), shape=(len(coords), len(coords))))


def estimated_edges(tree: KDTree, radius: float) -> float:
    """About how many ordered pairs of the tree's points are at most ``radius`` apart."""
    degrees = tree.query_ball_point(thinned(tree.data, 200), radius, return_length=True) - 1
    return float(degrees.mean() * tree.n)


def delaunay_graph(coords: FloatArray) -> Graph:
    """Symmetric edges of weight one along the Delaunay triangulation; a chain where the spots lie on a line.

    Spots at one position are neighbours of each other, and each has all the neighbours of that position.
    """
    places, place_of = distinct_rows(snapped(coords))
    between, stand_in = _triangulate(places)
    place_of = stand_in[place_of]
    crowds = np.bincount(place_of, minlength=len(places))
    if crowds.max() == 1:
        return between[place_of][:, place_of].sorted_indices()
    between = between + sparse.eye_array(len(places), format="csr")
    require_few_edges(crowds @ (between @ crowds), "too many spots share their positions")
    graph = between[place_of][:, place_of].sorted_indices()
    return keep_edges(graph, graph.indices != entry_owners(graph))


def _triangulate(places: FloatArray) -> tuple[Graph, IntArray]:
    """The graph between distinct places, and for each place itself or a vertex that Qhull cannot tell from it."""
    n_places = len(places)
    stand_in = np.arange(n_places, dtype=np.int32)
    centred = (places - np.round(places.mean(axis=0))) / 2**30
    _, extents, axes = np.linalg.svd(centred, full_matrices=False)
    axes = axes[extents > 1e-7 * extents[0]]
    if len(axes) < 2:
        chain = np.argsort(centred @ axes.sum(axis=0)).astype(np.int32)
        links = sparse.csr_array((np.ones(n_places - 1), (chain[:-1], chain[1:])), shape=(n_places, n_places))
        return undirected(links), stand_in
    if places.shape[1] == 2:
        corners = delaunay_triangles(places)
        ends = corners.ravel(), np.roll(corners, 1, axis=1).ravel()
        return undirected(sparse.csr_array((np.ones(corners.size, bool), ends), shape=(n_places, n_places))), stand_in
    points = centred if len(axes) == places.shape[1] else centred @ axes.T
    mesh = Delaunay(points @ (np.eye(len(axes)) + SHEAR * np.tri(len(axes), k=-1)))
    stand_in[mesh.coplanar[:, 0]] = mesh.coplanar[:, 2]
    starts, neighbors = mesh.vertex_neighbor_vertices
    return sparse.csr_array((np.ones(len(neighbors)), neighbors, starts), shape=(n_places, n_places)), stand_in


def shared_neighbor_graph(coords: FloatArray, k: int, least: float, n_jobs: int = 1) -> Graph:
    """The Jaccard index, where it is at least ``least``, of two spots' sets of themselves and ``k`` nearest others.

    Each pair is stored once, above the diagonal.
    """
    require_few_edges(3 * len(coords) * min(k, len(coords) // 3), "ask for fewer neighbours")
    members = knn_graph(coords, k, n_jobs) + sparse.eye_array(len(coords), format="csr")
    shared = upper_product(members, members.T.tocsr(), n_jobs)
    shared.data /= 2 * members.indptr[1] - shared.data
    return keep_edges(shared, shared.data >= least)


def upper_product(left: Graph, right: Graph, n_jobs: int) -> Graph:
    """The part of ``left @ right`` above the diagonal, for positive weights; twice as fast as through scipy."""
    n_spots = left.shape[0]
    arrays = *kernel_arrays(left), *kernel_arrays(right if right.has_sorted_indices else right.sorted_indices())
    starts = np.zeros(n_spots + 1, np.int64)

    def fill(size: int) -> tuple[FloatArray, IntArray]:
        sums, columns = np.empty(size), np.empty(size, np.int32)

        def rows_from(first: int) -> None:
            _upper_rows(*arrays, first, min(first + _ROWS_AT_A_TIME, n_spots), starts, columns, sums)

        list(thread_map(rows_from, range(0, n_spots, _ROWS_AT_A_TIME), n_jobs))
        return sums, columns

    fill(0)
    np.cumsum(starts, out=starts)
    narrow = starts.astype(sparse.get_index_dtype(maxval=starts[-1]))
    return sparse.csr_array((*fill(starts[-1]), narrow) if starts[-1] else left.shape, shape=left.shape)


@kernel
def _upper_rows(
    left_starts: IntArray,
    middles: IntArray,
    left_weights: FloatArray,
    right_starts: IntArray,
    ends: IntArray,
    right_weights: FloatArray,
    first: int,
    last: int,
    starts: IntArray,
    columns: IntArray,
    sums: FloatArray,
) -> None:
    """Without room for the sums, only count each row's into ``starts``."""
    row, reached = np.zeros(len(starts)), np.empty(len(starts), np.uint32)
    for spot in range(first, last):
        size = 0
        for edge in range(left_starts[spot], left_starts[spot + 1]):
            middle, weight = middles[edge], left_weights[edge]
            for onward in range(np.int64(right_starts[middle + 1]) - 1, np.int64(right_starts[middle]) - 1, -1):
                end = ends[onward]
                if end <= spot:
                    break
                reached[size] = end
                size += row[end] == 0
                row[end] += weight * right_weights[onward]
        for entry in range(size):
            if len(sums):
                columns[starts[spot] + entry], sums[starts[spot] + entry] = reached[entry], row[reached[entry]]
            row[reached[entry]] = 0.0
        if not len(sums):
            starts[spot + 1] = size


def require_few_edges(n_edges: float, remedy: str) -> None:
    """Refuse a graph that would fill the memory, before it is built."""
    if n_edges > MAX_EDGES:
        raise ValueError(f"The graph would have about {n_edges:,.0f} edges and the limit is {MAX_EDGES:,}: {remedy}.")


def edge_lengths(coords: FloatArray, graph: Graph) -> FloatArray:
    """The length of each edge, laid out like ``graph.data``."""
    degrees = np.diff(graph.indptr)
    return np.sqrt(sum((axis[graph.indices] - np.repeat(axis, degrees)) ** 2 for axis in coords.T))


def keep_edges(graph: Graph, keep: BoolArray) -> Graph:
    """The graph with only those edges for which ``keep``, laid out like ``graph.data``, is true."""
    kept_before = np.zeros(len(keep) + 1, graph.indptr.dtype)
    np.cumsum(keep, out=kept_before[1:])
    return sparse.csr_array((graph.data[keep], graph.indices[keep], kept_before[graph.indptr]), shape=graph.shape)


def undirected(graph: Graph) -> Graph:
    """Symmetric edges of weight one wherever there is an edge in either direction."""
    edges = sparse.csr_array((graph.data != 0, graph.indices, graph.indptr), shape=graph.shape)
    both = edges + edges.T
    return sparse.csr_array((np.ones(both.nnz), both.indices, both.indptr), shape=graph.shape)


def row_normalised(graph: Graph) -> Graph:
    """The graph with each spot's outgoing weights summing to one; an isolated spot keeps none."""
    totals = np.repeat(graph.sum(axis=1), np.diff(graph.indptr))
    return sparse.csr_array((graph.data / totals, graph.indices, graph.indptr), shape=graph.shape)
