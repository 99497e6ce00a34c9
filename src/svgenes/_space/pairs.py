"""Pairs of spots at a given distance, weighted as in the statistics of marked point patterns."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.gaps import close_gaps
from svgenes._space.graphs import SLACK, estimated_edges
from svgenes._space.order import snapped
from svgenes._types import FloatArray, Graph, IntArray

_SAMPLED_PAIRS = 2_000_000
#: The kernel is cut off at this many bandwidths, where it has fallen to 4e-6.
_CUT = 5
_LARGEST_EDGE_WEIGHT = 100


class Pairs(NamedTuple):
    """Unordered pairs of spots."""

    first: IntArray
    second: IntArray
    distance: FloatArray


@dataclass(frozen=True, eq=False)
class Pattern:
    """Spots in their bounding box, with spatstat's default range of distances and smoothing bandwidth.

    All lengths are in an internal unit, of which ``unit`` make one of the user's.
    """

    tree: KDTree
    unit: float
    #: The longest distance at which pairs count.
    reach: float
    bandwidth: float
    #: The distances of all pairs within reach, or of a random sample of them, in ascending order.
    distances: FloatArray
    seed: int

    @classmethod
    def of(cls, coords: FloatArray, seed: int) -> "Pattern | None":
        """Measure 2D positions; None if the pairs within reach are too few to set a bandwidth."""
        coords = close_gaps(coords)
        points = snapped(coords)
        width, height = points.max(axis=0)
        reach = min(min(width, height) / 4, np.sqrt(1000 * width * height / (np.pi * len(points))))
        tree = KDTree(points, balanced_tree=False)
        pairs, n_groups = _pairs_between(tree, 0, reach, _SAMPLED_PAIRS, seed)
        distances = np.sort(pairs.distance)
        if len(distances) < 2 or np.ptp(distances) <= 1e-6 * reach:
            return None
        # Silverman's rule, over ordered pairs.
        ordered = np.repeat(distances, 2)
        spread, quartile_spread = ordered.std(ddof=1), np.ptp(np.quantile(ordered, [0.25, 0.75])) / 1.34
        if quartile_spread > 1e-6 * reach:
            spread = min(spread, quartile_spread)
        bandwidth = 0.9 * spread * (len(ordered) * n_groups) ** -0.2
        return cls(tree, max(width, height) / np.ptp(coords, axis=0).max(), reach, bandwidth, distances, seed)

    @property
    def points(self) -> FloatArray:
        """The spots' positions, from 0."""
        return self.tree.data

    @cached_property
    def _margins(self) -> FloatArray:
        """Sides x spots: the distance to each side of the box, going round it."""
        return np.array([*self.points.T, *(self.tree.maxes - self.points).T])

    def nearest_distance(self, radius: float) -> float:
        """Of the distances that pairs have, the one nearest to ``radius``."""
        place = np.searchsorted(self.distances, radius)
        near = self.distances[max(place - 1, 0) : place + 1]
        return float(near[np.abs(near - radius).argmin()])

    def ring(self, radius: float, most_pairs: int) -> tuple[Pairs, FloatArray]:
        """The pairs about ``radius`` apart, and their Gaussian weights, relative to that of the nearest distance.

        If the disc out to the ring holds more than ``most_pairs``, a random sample of the pairs stands in for all.
        """
        gap = self.nearest_distance(radius) - radius
        half_width = np.hypot(gap, _CUT * self.bandwidth)
        pairs, _ = _pairs_between(
            self.tree, radius - half_width, min(radius + half_width, self.reach), most_pairs, self.seed
        )
        exponent = (gap**2 - (pairs.distance - radius) ** 2) / (2 * self.bandwidth**2)
        return pairs, np.exp(exponent - exponent.max(initial=0))

    def translation_weights(self, pairs: Pairs) -> FloatArray:
        """The box's area over its overlap with itself when moved from one spot to the other."""
        x, y = (1 - np.abs(axis[pairs.first] - axis[pairs.second]) / axis.max() for axis in self.points.T)
        return np.minimum(1 / (x * y), _LARGEST_EDGE_WEIGHT)

    def ripley_weights(self, centres: IntArray, radii: FloatArray) -> FloatArray:
        """One over the share of each circle, around a spot, that lies in the box."""
        crossing = np.flatnonzero(self._margins.min(axis=0)[centres] < radii)
        angles = np.arccos(np.minimum(self._margins[:, centres[crossing]] / radii[crossing], 1))
        # Arcs beyond two adjacent sides overlap if the corner is inside the circle.
        outside = (2 * angles - np.maximum(angles + np.roll(angles, 1, axis=0) - np.pi / 2, 0)).sum(axis=0)
        weights = np.ones(len(centres))
        weights[crossing] = 1 / np.maximum(1 - outside / (2 * np.pi), 1 / _LARGEST_EDGE_WEIGHT)
        return weights

    def graph(self, pairs: Pairs, weights: FloatArray) -> Graph:
        """One edge for each pair."""
        return sparse.csr_array((weights, (pairs.first, pairs.second)), shape=(len(self.points),) * 2)


def _pairs_between(tree: KDTree, least: float, most: float, most_pairs: int, seed: int) -> tuple[Pairs, int]:
    """The pairs from ``least`` to ``most`` apart, each kept with a chance of one over the returned number."""
    n_groups = int(estimated_edges(tree, most) / 2 // most_pairs) + 1 if tree.n**2 / 2 > most_pairs else 1
    # Spots are dealt into groups and paired within them, so the pairs left out are never visited.
    group_of = np.random.default_rng(seed).integers(n_groups, size=tree.n).astype(np.min_scalar_type(n_groups))
    groups = np.split(np.argsort(group_of, kind="stable").astype(np.int32), np.bincount(group_of).cumsum()[:-1])
    parts = []
    for spots in groups:
        stop_if_interrupted()
        own = tree if n_groups == 1 else KDTree(tree.data.take(spots, axis=0), balanced_tree=False)
        ends = own.query_pairs(most * SLACK, output_type="ndarray")
        places = own.data.view(complex).ravel()
        distance = np.abs(places[ends[:, 0]] - places[ends[:, 1]])
        kept = np.flatnonzero(distance >= least)
        parts.append((*spots[ends.take(kept, axis=0)].T, distance[kept]))
    return Pairs(*map(np.concatenate, zip(*parts))), n_groups
