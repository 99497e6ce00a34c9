"""A few points that stand for many."""

import numpy as np

from svgenes._types import FloatArray, IntArray


def thinned(points: FloatArray, at_most: int) -> FloatArray:
    """Evenly spaced rows, which cover the tissue if the spots are in a spatial order."""
    return points[:: -(-len(points) // at_most)]


def group_centres(points: FloatArray, groups: IntArray) -> FloatArray:
    """The mean of each group's points. Groups are numbered from 0, and none is empty."""
    return np.column_stack([np.bincount(groups, axis) for axis in points.T]) / np.bincount(groups)[:, None]
