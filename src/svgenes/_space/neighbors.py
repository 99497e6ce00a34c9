"""Nearest neighbours."""

import numpy as np
from scipy.spatial import KDTree

from svgenes._space.order import distinct_rows, snapped
from svgenes._space.representatives import thinned
from svgenes._types import FloatArray, IntArray


def nearest_neighbors(coords: FloatArray, k: int, n_jobs: int = 1) -> IntArray:
    """Spots x ``min(k, n - 1)``: each spot's nearest other spots, nearest first."""
    n_spots = len(coords)
    k = min(k, n_spots - 1)
    points = snapped(coords)
    found = KDTree(points, balanced_tree=False).query(points, k + 1, workers=n_jobs)[1].reshape(n_spots, k + 1)
    # By index and not by place: a spot's coincident twin may come first, or crowd the spot out.
    is_self = found == np.arange(n_spots)[:, None]
    is_self[~is_self.any(axis=1), -1] = True
    return found[~is_self].reshape(n_spots, k).astype(np.int32)


def neighbor_distances(coords: FloatArray, neighbors: IntArray) -> FloatArray:
    """The distance from each spot to each of its listed neighbours."""
    return np.sqrt(sum((axis[neighbors] - axis[:, None]) ** 2 for axis in coords.T))


def spot_spacing(coords: FloatArray, k: int = 1) -> float:
    """The median distance from a position to its k-th nearest distinct position; 0 if all coincide."""
    distinct = distinct_rows(coords)[0]
    if len(distinct) < 2:
        return 0.0
    sample = thinned(distinct, 2000)
    distances = KDTree(distinct, balanced_tree=False).query(sample, [min(k + 1, len(distinct))])[0]
    return float(np.median(distances))
