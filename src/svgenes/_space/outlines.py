"""The area that each spot stands for, and the outlines of sets of spots."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from scipy.spatial import KDTree, Voronoi

from svgenes._space.order import distinct_rows
from svgenes._space.representatives import thinned
from svgenes._types import BoolArray, FloatArray, IntArray

_AROUND = np.array(list(product(range(-2, 3), repeat=2)))


@dataclass(frozen=True, eq=False)
class Mosaic:
    """The Voronoi tiles of spots in a plane, cut off a little beyond the tissue's edges and holes."""

    #: Per side of a tile: the two spots that it parts, of which ``len(areas)`` stands for the outside, and its ends.
    between: IntArray
    ends: FloatArray
    areas: FloatArray

    @classmethod
    def of(cls, coords: FloatArray) -> "Mosaic":
        """Tile spots x 2 axes."""
        centre = np.median(coords, axis=0)
        places = distinct_rows(coords - centre)[0]
        tree = KDTree(places, balanced_tree=False)
        reach = 1.25 * np.quantile(tree.query(thinned(places, 2000), [min(4, len(places))])[0], 0.9) or 1.0
        # Points in the empty space around the spots close their tiles. The nearer ones follow the tissue's edge.
        filled = distinct_rows(np.rint(places / reach))[0]
        around = reach * distinct_rows((filled[:, None] + _AROUND).reshape(-1, 2))[0]
        gaps, nearest = tree.query(around)
        around, gaps, nearest = around[gaps > reach], gaps[gaps > reach], places[nearest[gaps > reach]]
        drawn_in = nearest + (around - nearest) * (reach / gaps)[:, None]
        points = np.r_[coords - centre, around, drawn_in[gaps < 2.5 * reach]]
        # A slight shake parts the spots that coincide.
        points += np.random.default_rng(0).normal(0, 1e-3 * reach, points.shape)
        tiles = Voronoi(points)
        is_side = tiles.ridge_points.min(axis=1) < len(coords)
        pairs, ends = tiles.ridge_points[is_side], tiles.vertices[np.array(tiles.ridge_vertices)[is_side]]
        # A side and either of its spots span a triangle.
        triangles = (
            np.hypot(*(ends[:, 0] - ends[:, 1]).T) * np.hypot(*(points[pairs[:, 0]] - points[pairs[:, 1]]).T) / 4
        )
        areas = np.bincount(pairs.ravel(), triangles.repeat(2), len(coords))[: len(coords)]
        return cls(np.minimum(pairs, len(coords)), ends + centre, areas)

    def outline(self, inside: BoolArray) -> FloatArray:
        """Segments x 2 ends x 2 axes, around the spots that are ``inside``."""
        first, second = np.r_[inside, False][self.between.T]
        return self.ends[first != second]

    def polygons(self, labels: IntArray) -> list[Any]:
        """A shapely geometry for each label from 0 up; -1 is no label."""
        import shapely

        owners = np.r_[labels, -1][self.between]
        sides, which = np.nonzero((owners[:, :1] != owners[:, 1:]) & (owners >= 0))
        order = np.argsort(owners[sides, which], kind="stable")
        lines = shapely.multilinestrings(
            shapely.linestrings(self.ends[sides[order]]), indices=owners[sides, which][order]
        )
        return list(shapely.build_area(lines))
