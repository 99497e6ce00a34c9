"""Signed distances to the edge of a structure, negative inside."""

from typing import Any

import numpy as np
from scipy.spatial import KDTree

from svgenes._space.neighbors import spot_spacing
from svgenes._types import BoolArray, FloatArray

_N_NEIGHBORS = 6
_MOST_SEGMENTS = 10**6


def distance_to_spots(coords: FloatArray, inside: BoolArray, unlabelled: BoolArray, n_jobs: int) -> FloatArray:
    """The edge lies half the spots' spacing short of the nearest spot on the other side. Both sides must have spots."""
    outside = ~inside
    if unlabelled.any():
        # A spot that the annotation missed is no hole in the structure around it.
        near = KDTree(coords).query(
            coords[unlabelled], range(1, min(_N_NEIGHBORS + 1, len(coords)) + 1), workers=n_jobs
        )[1]
        outside[unlabelled] = inside[near].mean(axis=1) < 0.7
        outside = outside if outside.any() else ~inside
    gaps = np.empty(len(coords))
    for own, other in ((inside, outside), (~inside, inside)):
        gaps[own] = KDTree(coords[other], balanced_tree=False).query(coords[own], workers=n_jobs)[0]
    return np.where(inside, -1, 1) * (gaps - np.minimum(gaps, spot_spacing(coords)) / 2)


def distance_to_geometry(coords: FloatArray, geometry: Any, n_jobs: int) -> FloatArray:
    """To shapely's polygons, lines and points, in the plane of the first two axes. Only polygons have an inside."""
    import shapely

    points = coords[:, :2]
    parts = shapely.get_parts(shapely.get_parts(geometry))
    is_area = shapely.get_dimensions(parts) == 2
    outlines = np.r_[shapely.get_rings(parts[is_area]), parts[~is_area]]
    # Cut into pieces this short, those with the nearest middles hold the nearest point, or one within half a step.
    step = max(spot_spacing(points) / 2, shapely.length(outlines).sum() / _MOST_SEGMENTS) or 1
    vertices, outline = shapely.get_coordinates(shapely.segmentize(outlines, step), return_index=True)
    following = np.arange(len(vertices)) + np.r_[outline[1:] == outline[:-1], False]
    runs = vertices[following] - vertices
    # A far point sees many pieces at nearly one distance; large, loose leaves halve the search.
    tree = KDTree(vertices + runs / 2, balanced_tree=False, leafsize=48, compact_nodes=False)
    distances = np.full(len(points), np.inf)
    for piece in tree.query(points, range(1, min(2, tree.n) + 1), workers=n_jobs)[1].T:
        offsets, run = points - vertices[piece], runs[piece]
        share = np.clip((offsets * run).sum(axis=1) / np.maximum((run**2).sum(axis=1), 1e-300), 0, 1)
        distances = np.minimum(distances, np.linalg.norm(offsets - share[:, None] * run, axis=1))
    area = shapely.multipolygons(parts[is_area])
    shapely.prepare(area)
    return np.where(shapely.contains_xy(area, *points.T), -distances, distances)
