"""Signs that labelled spots are several tissues drawn in one frame."""

import numpy as np
from scipy.spatial import KDTree

from svgenes._space.pieces import sampled
from svgenes._types import FloatArray, IntArray

_SAMPLE = 2**14
_WINDOW = 1200
_NEIGHBORS = 6


def overlap(coords: FloatArray, labels: IntArray) -> bool:
    """Whether most labels have other labels' spots in their midst, which tiles, rows and stripes have not."""
    rows = sampled(len(coords), _SAMPLE)
    points, labels = coords.take(rows, axis=0), labels[rows]
    sizes, is_mixed = np.bincount(labels), []
    for label in np.argsort(-sizes, kind="stable")[: min(9, np.count_nonzero(sizes > 3))]:
        own = points[labels == label]
        spread = np.cov(own.T)
        spread += (1e-9 * np.trace(spread) or 1e-30) * np.eye(len(spread))
        whitened = (points - own.mean(axis=0)) @ np.linalg.inv(np.linalg.cholesky(spread)).T
        # A filled square just holds the circle of this radius.
        in_midst = np.einsum("ij,ij->i", whitened, whitened) < 3
        is_mixed.append((labels[in_midst] != label).sum() > 0.1 * in_midst.sum())
    return 2 * sum(is_mixed) > len(is_mixed)


def share_between(coords: FloatArray, labels: IntArray) -> float:
    """The share of the positions' variance that lies between labels: 0 if they all have one centre."""
    rows = sampled(len(coords), _SAMPLE)
    centred, labels = [axis - axis.mean() for axis in coords.take(rows, axis=0).T], labels[rows]
    sizes = np.maximum(np.bincount(labels), 1)
    between = sum((np.bincount(labels, axis) ** 2 / sizes).sum() for axis in centred)
    return float(between / (sum(axis @ axis for axis in centred) or 1))


def are_heaped(coords: FloatArray, labels: IntArray) -> bool:
    """Whether the labels all cover much the same place, as fields of view do that each have their own origin."""
    if share_between(coords, labels) > 0.6 or not overlap(coords, labels):
        return False
    rows = sampled(len(coords), 4000)
    nearest = KDTree(coords[rows]).query(coords[rows], [3])[1][:, 0]
    return bool((labels[rows] != labels[rows[nearest]]).mean() > 0.25)


def are_even(coords: FloatArray, labels: IntArray) -> bool:
    """Whether each label covers its own ground evenly, as a section does, and not in clumps, as a cell type does."""
    for label in np.argsort(-np.bincount(labels))[:9]:
        if (n_spots := (labels == label).sum()) > 20:
            points = coords[labels == label][sampled(n_spots, 500)]
            reach = KDTree(points).query(points, [9])[0]
            if reach.std() > 0.28 * reach.mean():  # It is 0.2 for spots placed at random.
                return False
    return True


class ClosePairs:
    """The closest pairs of spots in the middle of the frame.

    The spots of one section keep their distance, as they lie on a lattice or are cells. Those of two sections need not.
    """

    def __init__(self, coords: FloatArray) -> None:
        if len(coords) <= _WINDOW:
            window = np.arange(len(coords))
        else:
            x, y = coords.take(sampled(len(coords), max(1000, len(coords) // 50)), axis=0).T[:2]
            middle = np.argmin(np.abs(x - np.median(x)) + np.abs(y - np.median(y)))
            reach = np.quantile(np.maximum(np.abs(x - x[middle]), np.abs(y - y[middle])), _WINDOW / len(coords))
            window = np.flatnonzero(np.abs(coords[:, 0] - x[middle]) <= reach)
            window = window[np.abs(coords[window, 1] - y[middle]) <= reach]
        points = coords[window]
        distances, found = KDTree(points, balanced_tree=False).query(points, _NEIGHBORS + 1)
        # A spot's twin at the same position may be listed before the spot itself.
        nearest = np.where(found[:, 0] == np.arange(len(window)), found[:, 1], found[:, 0])
        closeness = distances[:, 1] / np.maximum(distances[:, -1], 1e-300)
        is_close = (distances[:, 1] <= np.quantile(distances[:, 1], 0.2)) & (closeness < 0.5)
        self.window, self.first, self.second = window, window[is_close], window[nearest[is_close]]
        #: Whether all spots keep their distance. For spots placed at random, this quantile is 0.21.
        self.is_one_layer = bool(np.quantile(closeness, 0.2) > 0.33)

    def straddle(self, labels: IntArray) -> bool:
        """Whether close spots share a label far more rarely than by chance. Cell types share it more often."""
        shares = np.bincount(labels[self.window]) / len(self.window)
        by_chance = len(self.first) * (shares**2).sum()
        n_alike = (labels[self.first] == labels[self.second]).sum()
        return bool(by_chance > 10 and n_alike < 0.3 * by_chance and n_alike < by_chance - 3 * np.sqrt(by_chance))
