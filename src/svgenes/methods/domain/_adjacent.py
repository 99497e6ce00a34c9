"""SpaGCN's choice of the domains that each domain is compared with."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.graphs import SLACK
from svgenes._space.representatives import thinned
from svgenes._types import BoolArray, FloatArray, IntArray

#: The radius should hold this many spots on average, the central one included.
_FEWEST, _MOST = 10, 14
_MAX_NEIGHBORS = 3
_SAMPLE = 2000


def adjacent_domains(coords: FloatArray, domains: IntArray) -> BoolArray:
    """Domains x domains: the (at most three) that surround each; all the others, for one that touches none."""
    sizes = np.bincount(domains)
    members = [coords[domains == domain] for domain in range(len(sizes))]
    whole, trees = KDTree(coords), [KDTree(points) for points in members]
    smallest, largest = np.quantile(np.r_[_distances(thinned(coords, _SAMPLE)), coords.max()], [0.001, 0.1])
    adjacent = np.zeros((len(sizes),) * 2, bool)
    for domain, points in enumerate(members):
        stop_if_interrupted()
        nearest = whole.query(thinned(points, _SAMPLE), min(8 * _MOST, len(coords)))[0]
        radius = _radius(nearest, smallest, largest) * SLACK
        pairs = np.array(
            [0 if tree is trees[domain] else trees[domain].count_neighbors(tree, radius) for tree in trees]
        )
        ranked = np.argsort(-pairs, kind="stable")
        chosen = ranked[pairs[ranked] > sizes[ranked] / 2][:_MAX_NEIGHBORS]
        adjacent[domain, chosen if len(chosen) else ranked[:1] if pairs.any() else ranked[ranked != domain]] = True
    return adjacent


def _distances(points: FloatArray) -> FloatArray:
    distances = pdist(points)
    return distances[distances > 0]


def _radius(nearest: FloatArray, low: float, high: float) -> float:
    """Try both ends and then bisect, as the authors do; an end that is on the wrong side moves out."""

    def held(radius: float) -> float:
        return np.count_nonzero(nearest <= radius * SLACK) / len(nearest)

    for radius in (low, high):
        if _FEWEST <= held(radius) <= _MOST:
            return radius
    low, high = low if held(low) < _FEWEST else 0, high if held(high) > _MOST else nearest.max()
    for _ in range(50):
        radius = (low + high) / 2
        if _FEWEST <= held(radius) <= _MOST:
            return radius
        low, high = (radius, high) if held(radius) < _FEWEST else (low, radius)
    return high
