"""Separate pieces of tissue in one frame, such as the cores of a tissue microarray."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from svgenes._space.order import lower_corner
from svgenes._types import FloatArray, IntArray

#: Fewer spots than this are a crumb, and belong to the nearest piece.
LEAST_SPOTS = 25
#: With this many spots in an occupied square, squares of one tissue touch, and a gap of three spots parts them.
_SPOTS_PER_SQUARE = 2.3
#: A gap narrower than this share of the smaller piece's width is a tear or a fold.
_LEAST_GAP = 0.1
_ROW = 2**31


def sampled(n_spots: int, at_most: int) -> IntArray:
    """About so many random rows, in order. Evenly spaced rows of a lattice would form stripes."""
    if n_spots <= at_most:
        return np.arange(n_spots)
    rows = np.sort(np.random.default_rng(0).integers(n_spots, size=at_most))
    return rows[np.diff(rows, prepend=-1) > 0]


@dataclass(frozen=True, eq=False)
class Pieces:
    """Compact pieces with clear glass between them."""

    #: Each spot's piece, numbered in reading order.
    codes: IntArray
    #: Whether they are rectangles that lie closer than their width, as fields of view with a margin do.
    are_tiles: bool
    #: Whether they are of one size and evenly spaced, as the cores of a tissue microarray are.
    are_cores: bool


class Clumps:
    """The groups of spots that touch, judged from a sample on a grid that follows their spacing."""

    def __init__(self, coords: FloatArray, spots_per_square: float = _SPOTS_PER_SQUARE) -> None:
        self.coords, self.spots_per_square = coords, spots_per_square
        self.rows = sampled(len(coords), max(2**15, len(coords) // 8))
        self.points = coords.take(self.rows, axis=0)[:, :2]
        self.corner = lower_corner(self.points)
        extent = -lower_corner(-self.points) - self.corner
        self.side = (
            max(np.sqrt(extent.prod() * 0.9 * spots_per_square / len(self.rows)), extent.max() / len(self.rows)) or 1.0
        )
        for attempts_left in reversed(range(8)):
            squares = np.sort(self._squares_of(self.points))
            self.squares = squares[np.r_[True, squares[1:] > squares[:-1]]]
            crowding = len(squares) / len(self.squares) / spots_per_square
            if crowding < 1.15 or not attempts_left or extent.max() / self.side > 1e6:
                break
            self.side /= np.sqrt(crowding)
        beside = self.squares + np.array([[1], [_ROW - 1], [_ROW], [_ROW + 1]])
        found = self._find(beside)
        self.of_square = _joined(np.nonzero(found >= 0)[1], found[found >= 0], len(self.squares))

    @cached_property
    def codes(self) -> IntArray:
        """The clump of each sampled spot."""
        return self.of_square[self._find(self._squares_of(self.points))]

    @property
    def are_several(self) -> bool:
        """Whether two clumps or more could be pieces."""
        return bool((np.bincount(self.of_square) >= LEAST_SPOTS / 4).sum() > 1)

    def share_touching(self, labels: IntArray) -> float:
        """The share of labels that lie in a clump with others. There is a label for each of ``coords``."""
        labels = labels[self.rows]
        counts = sparse.coo_array((np.ones(len(labels)), (self.codes, labels))).tocsr()
        is_usual = labels == np.ravel(counts.argmax(axis=1))[self.codes]
        sizes = np.bincount(labels)
        return float((np.bincount(labels, is_usual)[sizes > 0] < 0.98 * sizes[sizes > 0]).mean())

    def separate(self, labels: IntArray) -> bool:
        """Whether each label has clumps of its own, which are no mere crumbs."""
        if not self.are_several:
            return False
        sizes = np.bincount(labels)
        are_large = bool(np.quantile(sizes[sizes > 0], 0.25, method="lower") >= LEAST_SPOTS)
        return are_large and not self.share_touching(labels)

    def pieces(self) -> Pieces | None:
        """The pieces; None for one tissue, whatever holes, tears, crumbs and stray spots it has."""
        if (pieces := self._pieces()) is not None or self.spots_per_square > _SPOTS_PER_SQUARE:
            return pieces
        # Beside a dense piece, a sparse one falls into crumbs, and needs larger squares.
        sizes = np.bincount(self.of_square)
        is_crumbly = sizes[sizes < LEAST_SPOTS].sum() > max(LEAST_SPOTS, 0.02 * len(self.points))
        return Clumps(self.coords, 6 * _SPOTS_PER_SQUARE).pieces() if is_crumbly else None

    def _pieces(self) -> Pieces | None:
        if not self.are_several:
            return None
        is_large = np.bincount(self.codes) >= LEAST_SPOTS
        if is_large.sum() < 2:
            return None
        import shapely

        inside = is_large[self.codes]
        labels, hulls = _merged(self.points[inside], np.cumsum(is_large)[self.codes[inside]] - 1)
        if len(hulls) < 2:
            return None
        sizes, areas = np.bincount(labels), shapely.area(hulls)
        widths, largest = np.sqrt(areas), areas.argmax()
        of_clump = np.full(len(is_large), -1)
        of_clump[self.codes[inside]] = labels
        of_square = of_clump[self.of_square]
        filled = np.bincount(of_square[of_square >= 0]) * self.side**2
        pairs, gaps = shapely.STRtree(hulls).query_nearest(
            hulls, return_distance=True, exclusive=True, all_matches=False
        )
        # Bands and arcs are layers of one tissue. A disc scores 1, and a rectangle of 1 by 5 scores 0.44.
        is_compact = (4 * np.pi * areas > 0.45 * shapely.length(hulls) ** 2) & (filled > 0.5 * areas)
        is_compact |= gaps > shapely.length(hulls) / 2  # Layers never lie further apart than they are long.
        stands_alone = (areas > 0.1 * areas[largest]) | (shapely.distance(hulls, hulls[largest]) > widths[largest])
        if (is_compact & stands_alone).sum() < 2 or sizes[is_compact].sum() < 0.7 * sizes.sum():
            return None
        both = shapely.convex_hull(shapely.geometrycollections(hulls[pairs.T]))
        tissue = shapely.union_all(shapely.buffer(hulls, self.side / 2))
        strays = self.points[~inside][~shapely.contains_xy(tissue, self.points[~inside])]
        glass = shapely.union_all(both) - tissue
        if_tissue = glass.area * sizes.sum() / filled.sum()
        if len(strays) > 0.05 * len(self.points) or shapely.contains_xy(glass, strays).sum() > max(3, 0.03 * if_tissue):
            return None  # Sparse tissue lies around or between the dense parts.

        codes = np.r_[of_square, -1][self._find(self._squares_of(self.coords))]
        codes[codes < 0] = labels[KDTree(self.points[inside]).query(self.coords[codes < 0, :2])[1]]
        squareness = areas / shapely.area(shapely.oriented_envelope(hulls))
        are_tiles = bool(np.median(squareness) > 0.86 and np.median(gaps / widths) < 1.2)
        centres = shapely.get_coordinates(shapely.centroid(hulls))
        pitches = KDTree(centres).query(centres, [2])[0]
        are_cores = len(hulls) > 3 and _are_alike(widths, 0.25) and _are_alike(pitches, 0.12)
        return Pieces(_reading_order(shapely.bounds(hulls))[codes], are_tiles, are_cores)

    def _squares_of(self, points: FloatArray) -> IntArray:
        column, row = (np.floor((points[:, axis] - self.corner[axis]) / self.side).astype(np.int64) for axis in (0, 1))
        return row * _ROW + column

    def _find(self, squares: IntArray) -> IntArray:
        """Where these are among the occupied squares; -1 for empty ones."""
        found = np.minimum(np.searchsorted(self.squares, squares), len(self.squares) - 1)
        return np.where(self.squares[found] == squares, found, -1)


def _are_alike(values: FloatArray, tolerance: float) -> bool:
    return bool((np.abs(values / np.median(values) - 1) < tolerance).mean() > 0.8)


def _joined(first: IntArray, second: IntArray, n_items: int) -> IntArray:
    """Number the groups that these pairs form."""
    links = sparse.coo_array((np.ones(len(first)), (first, second)), shape=(n_items, n_items))
    return sparse.csgraph.connected_components(links, directed=False)[1]


def _merged(points: FloatArray, labels: IntArray) -> tuple[IntArray, Any]:
    """Join clumps whose convex hulls overlap or nearly touch, as the sides of a tear do. Also give the hulls."""
    import shapely

    order = np.argsort(labels, kind="stable")
    hulls = shapely.convex_hull(shapely.linestrings(points[order], indices=labels[order]))
    while True:
        reach = _LEAST_GAP * np.sqrt(shapely.area(hulls))
        first, second = shapely.STRtree(hulls).query(hulls, "dwithin", distance=reach)
        from_smaller = reach[first] <= reach[second]
        groups = _joined(first[from_smaller], second[from_smaller], len(hulls))
        if groups.max() + 1 == len(hulls):
            return labels, hulls
        order, labels = np.argsort(groups, kind="stable"), groups[labels]
        hulls = shapely.convex_hull(shapely.geometrycollections(hulls[order], indices=groups[order]))


def _reading_order(bounds: FloatArray) -> IntArray:
    """Each box's rank, row by row and then along the row."""
    x, y = (bounds[:, :2] + bounds[:, 2:]).T / 2
    starts_row = np.diff(np.sort(y), prepend=-np.inf) > np.median(bounds[:, 3] - bounds[:, 1]) / 2
    rows = np.cumsum(starts_row)[np.argsort(np.argsort(y))]
    return np.argsort(np.lexsort((x, rows)))
