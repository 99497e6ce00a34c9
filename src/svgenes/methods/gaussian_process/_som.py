"""A self-organising map of the spots' positions."""

import numpy as np
from scipy import fft
from scipy.spatial import KDTree

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.order import lower_corner, snapped
from svgenes._space.representatives import thinned
from svgenes._types import FloatArray, IntArray

#: An epoch takes a sample of the spots beyond this many, if that leaves a thousand or more within its radius of a node.
_LEAST_SAMPLE = 100_000


def self_organising_map(coords: FloatArray, side: int, n_jobs: int) -> tuple[FloatArray, IntArray]:
    """Train a square lattice of nodes on 2D positions, in ten batch epochs from an even grid.

    Returns the positions of the nodes that hold a spot, and each spot's node.
    """
    points = snapped(coords)
    axes = (np.linspace(0, extent, side) for extent in points.max(axis=0))
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
    # Padded to twice the side, so that the convolution does not wrap around.
    steps = np.minimum(np.arange(2 * side), np.arange(2 * side, 0, -1))
    apart, padded = np.hypot.outer(steps, steps), (2 * side, 2 * side)
    for radius in np.linspace(side / 2, 1, 10):
        stop_if_interrupted()
        sample = thinned(points, max(_LEAST_SAMPLE, int(2000 / np.pi * (side / radius) ** 2)))
        nearest = KDTree(nodes).query(sample, workers=n_jobs)[1]
        sums = np.reshape([np.bincount(nearest, axis, side**2) for axis in (None, *sample.T)], (3, side, side))
        stencil = np.exp(-2 * (apart / radius) ** 2) * (apart <= radius + 1e-9)
        pulled = fft.irfft2(fft.rfft2(sums, padded) * fft.rfft2(stencil), padded)[:, :side, :side].reshape(3, -1)
        moved = pulled[0] > 1e-3
        nodes[moved] = np.round(pulled[1:, moved] / pulled[0, moved]).T
    occupied, node = np.unique(KDTree(nodes).query(points, workers=n_jobs)[1], return_inverse=True)
    corner = lower_corner(coords)
    return corner + nodes[occupied] * (coords - corner).max() / points.max(), node
