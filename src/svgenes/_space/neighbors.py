"""Nearest neighbours."""

import numpy as np
from scipy.spatial import KDTree

from svgenes._runtime.threads import thread_map
from svgenes._space.order import distinct_rows, snapped
from svgenes._space.representatives import thinned
from svgenes._types import FloatArray, IntArray

_FOUND_AT_A_TIME = 2**17


def nearest_neighbors(coords: FloatArray, k: int, n_jobs: int = 1) -> IntArray:
    """Spots x ``min(k, n - 1)``: each spot's nearest other spots, nearest first."""
    n_spots = len(coords)
    k = min(k, n_spots - 1)
    points = snapped(coords)
    tree, neighbors = KDTree(points, balanced_tree=False), np.empty((n_spots, k), np.int32)
    size = min(_FOUND_AT_A_TIME // (k + 1) + 1, max(-(-n_spots // n_jobs), 1024))

    def fill(first: int) -> None:
        spots = np.arange(first, min(first + size, n_spots))
        found = tree.query(points[first : first + size], k + 1)[1].reshape(len(spots), k + 1)
        # By index and not by place: a spot's coincident twin may come first, or crowd the spot out.
        is_self = found == spots[:, None]
        is_self[~is_self.any(axis=1), -1] = True
        neighbors[first : first + size] = found[~is_self].reshape(len(spots), k)

    list(thread_map(fill, range(0, n_spots, size), n_jobs if n_spots > size else 1))
    return neighbors


def neighbor_distances(coords: FloatArray, neighbors: IntArray) -> FloatArray:
    """The distance from each spot to each of its listed neighbours."""
    return np.sqrt(sum((axis[neighbors] - axis[:, None]) ** 2 for axis in coords.T))


def spot_spacing(coords: FloatArray, k: int = 1) -> float:
    """The median distance from a position to its k-th nearest distinct position; 0 if all coincide."""
    distinct = distinct_rows(coords)[0]
    if len(distinct) < 2:
        return 0.0
    sample = thinned(distinct, 2000)
    # Few points are looked up, so the tree is the one that is quickest to build.
    tree = KDTree(distinct, leafsize=128, balanced_tree=False, compact_nodes=False)
    distances = tree.query(sample, [min(k + 1, len(distinct))])[0]
    return float(np.median(distances))
