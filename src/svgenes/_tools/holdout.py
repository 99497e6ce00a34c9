"""Splitting a section's counts by spot, so that one half can draw domains and the other test them."""

import numpy as np
from scipy.spatial import KDTree

from svgenes._space.order import snapped
from svgenes._types import BoolArray, FloatArray, IntArray

_N_VOTERS = 4


def held_out(coords: FloatArray) -> BoolArray:
    """Every other position along the section's order. Coincident spots may be copies, so they stay together."""
    return np.cumsum(np.r_[False, np.diff(coords, axis=0).any(axis=1)]) % 2 == 1


def labels_by_position(coords: FloatArray, labels: IntArray, n_jobs: int) -> IntArray:
    """Give each spot labelled -1 the label of the labelled spots around it; its own counts play no part."""
    known, points = labels >= 0, snapped(coords)
    if known.all() or not known.any():
        return labels
    voters = np.arange(1, min(_N_VOTERS, int(known.sum())) + 1)
    distances, nearest = KDTree(points[known]).query(points[~known], voters, workers=n_jobs)
    votes = np.zeros((len(nearest), labels.max() + 1))
    np.add.at(votes, (np.arange(len(nearest))[:, None], labels[known][nearest]), 1 / (distances + 1))
    filled = labels.copy()
    filled[~known] = votes.argmax(axis=1)
    return filled
