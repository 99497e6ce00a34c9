"""Negative-binomial models with one rate per group of spots, at a cost that grows only with the non-zero counts.

The likelihood is a smooth function of each spot's log depth. Interpolating it between a few Chebyshev nodes turns a
group's spots into a weight and a count at each node, exact to about seven digits.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev

from svgenes._stats.search import grid_maximum
from svgenes._stats.tally import Tally
from svgenes._types import FloatArray

#: edgeR's grid of dispersions.
_LOG_GRID = np.log(0.1) + np.log(2) * np.arange(-10, 11)


def depth_nodes(depth: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The nodes' depths, and spots x nodes of interpolation weights."""
    log_depth = np.log(depth)
    middle, reach = (log_depth.max() + log_depth.min()) / 2, np.ptp(log_depth) / 2 + 1e-3
    nodes, weights = interpolation((log_depth - middle) / reach, 8 + int(5 * reach))
    return np.exp(middle + reach * nodes), weights


def interpolation(points: FloatArray, n_nodes: int) -> tuple[FloatArray, FloatArray]:
    """Chebyshev nodes, and points x nodes of interpolation weights, for points from -1 to 1."""
    nodes = chebyshev.chebpts1(n_nodes)
    at_points, at_nodes = (chebyshev.chebvander(x, n_nodes - 1) for x in (points, nodes))
    return nodes, at_points @ np.linalg.inv(at_nodes)


@dataclass(frozen=True, eq=False)
class GroupedCounts:
    """Genes' counts and the numbers of spots, by group and node. A dispersion has one value per gene."""

    depth: FloatArray
    #: Groups x nodes.
    spots: FloatArray
    #: Genes x groups x nodes.
    counts: FloatArray

    def pooled(self) -> "GroupedCounts":
        """All spots as one group."""
        return GroupedCounts(self.depth, self.spots.sum(axis=0, keepdims=True), self.counts.sum(axis=1, keepdims=True))

    def others(self) -> "GroupedCounts":
        """In each group's place, all the other groups pooled."""
        whole = self.pooled()
        return GroupedCounts(self.depth, whole.spots - self.spots, whole.counts - self.counts)

    def fit(self, dispersion: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Genes x groups: the best rate, and the part of the log-likelihood that depends on it."""
        spread, total = dispersion[:, None, None], self.counts.sum(axis=2).round()
        weight = spread * self.counts + self.spots
        rate = total / (self.spots @ self.depth)
        for _ in range(40):
            mean = rate[..., None] * self.depth
            shrink = 1 / (1 + spread * mean)
            expected = weight * mean * shrink
            step = (total - expected.sum(axis=2)) / np.maximum(np.vecdot(expected, shrink), 1e-300)
            rate = rate * (1 + np.abs(step)) ** np.sign(step)
            if np.abs(step).max() < 1e-5:
                break
        penalty = np.vecdot(weight, np.log1p(spread * rate[..., None] * self.depth)) / spread[..., 0]
        return rate, total * np.log(np.maximum(rate, 1e-300)) - penalty

    def information(self, rate: FloatArray, dispersion: FloatArray) -> FloatArray:
        """Genes x groups: the expected information for the log rate."""
        mean = rate[..., None] * self.depth
        return np.vecdot(self.spots, mean / (1 + dispersion[:, None, None] * mean))

    def squared_scores(self, squares: FloatArray, rate: FloatArray, dispersion: FloatArray) -> FloatArray:
        """Genes x groups: the sum of the spots' squared scores, given the squared counts by group and node."""
        mean = rate[..., None] * self.depth
        residual_squares = squares - 2 * mean * self.counts + mean**2 * self.spots
        return np.vecdot(residual_squares, (1 + dispersion[:, None, None] * mean) ** -2)

    def cox_reid_dispersion(self, values: Tally) -> FloatArray:
        """Per gene, the dispersion that maximises the Cox-Reid likelihood; ``values`` are its non-zero counts."""

        def adjusted(log_dispersion: FloatArray) -> FloatArray:
            dispersion = np.exp(log_dispersion)
            rate, likelihood = self.fit(dispersion)
            log_information = np.log(np.where(rate > 0, self.information(rate, dispersion), 1))
            return (likelihood - log_information / 2).sum(axis=1) + values.log_rising(dispersion)

        profile = np.column_stack([adjusted(np.full(len(self.counts), point)) for point in _LOG_GRID])
        return np.exp(np.interp(grid_maximum(profile, _LOG_GRID)[1], np.arange(len(_LOG_GRID)), _LOG_GRID))
