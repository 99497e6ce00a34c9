"""Each spot's nearest neighbours among those that come before it in a coarse-to-fine order."""

import numpy as np
from scipy.spatial import KDTree

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.order import snapped
from svgenes._types import FloatArray, IntArray


def earlier_neighbors(coords: FloatArray, k: int) -> IntArray:
    """Spots x k, nearest first, with -1 where a spot has fewer predecessors. The spots must be in tile order.

    Spots are visited by the reversed bits of their number, so that those visited always cover the section evenly.
    """
    n_spots = len(coords)
    numbers = np.arange(n_spots)
    order = np.argsort(sum(((numbers >> bit) & 1) / 2.0**bit for bit in range(n_spots.bit_length())))
    points = snapped(coords)[order]
    neighbors = np.full((n_spots, k), -1, np.int32)
    stop = n_spots
    while stop > 1:
        # At least two thirds of this tree precede each of the spots that are looked up in it.
        tree, pending, n_candidates = KDTree(points[:stop]), np.arange(2 * stop // 3, stop), 2 * k
        while len(pending):
            stop_if_interrupted()
            found = tree.query(points[pending], min(n_candidates, stop))[1]
            place = np.cumsum(found < pending[:, None], axis=1) * (found < pending[:, None])
            row, column = np.nonzero((place > 0) & (place <= k))
            neighbors[order[pending[row]], place[row, column] - 1] = order[found[row, column]]
            pending, n_candidates = pending[place.max(axis=1) < np.minimum(pending, k)], 2 * n_candidates
        stop = 2 * stop // 3
    return neighbors
