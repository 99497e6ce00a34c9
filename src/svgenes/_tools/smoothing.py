"""Averaging values over neighbouring spots."""

import numpy as np
from scipy import sparse

from svgenes._space.graphs import neighbor_graph
from svgenes._space.neighbors import nearest_neighbors
from svgenes._types import FloatArray


def neighborhood_mean(coords: FloatArray, n_neighbors: int = 6, n_jobs: int = 1) -> sparse.csr_array:
    """The matrix that averages each spot with its nearest neighbours."""
    members = np.c_[np.arange(len(coords), dtype=np.int32), nearest_neighbors(coords, n_neighbors, n_jobs)]
    return neighbor_graph(members) / members.shape[1]


def smoothed(values: FloatArray, mean: sparse.csr_array, n_steps: float) -> FloatArray:
    """Apply a neighbourhood mean several times. A fraction goes that part of a step."""
    for _ in range(int(n_steps)):
        values = mean @ values
    share = float(n_steps % 1)
    return values + share * (mean @ values - values) if share else values
