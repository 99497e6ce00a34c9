"""Spatial kernels and their spectra: exact on small sections, by tiles and landmarks on large ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist, pdist

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.neighbors import nearest_neighbors, neighbor_distances
from svgenes._space.order import lower_corner, snapped
from svgenes._space.representatives import group_centres
from svgenes._stats.spectrum import EXACT_SPOTS, Spectrum, rank_budget
from svgenes._types import FloatArray, IntArray

_NEGLIGIBLE = 1e-9


@dataclass(frozen=True)
class Kernel:
    """A correlation as a function of distance."""

    #: Of the squared distance, in lengths. It may overwrite its argument.
    function: Callable[[FloatArray], FloatArray]
    #: The spacing of landmarks, in lengths, that resolves it.
    resolution: float

    def between(self, first: FloatArray, second: FloatArray) -> FloatArray:
        """The kernel matrix, for coordinates in lengths."""
        return self.function(cdist(first, second, "sqeuclidean"))


def _gaussian(squared: FloatArray) -> FloatArray:
    # The cap keeps subnormal numbers, which are slow, out of the products.
    return np.exp(-0.5 * np.minimum(squared, 150, out=squared))


def _cosine(squared: FloatArray) -> FloatArray:
    return np.cos(2 * np.pi * np.sqrt(squared, out=squared))


GAUSSIAN = Kernel(_gaussian, 0.8)
#: Not a covariance in two or more dimensions; its spectrum is that of its positive part.
COSINE = Kernel(_cosine, 1 / 3)


def length_grid(coords: FloatArray, n_lengths: int = 10) -> FloatArray:
    """SpatialDE's geometric steps from half the smallest distance between distinct positions to twice the largest.

    The smallest counts as at least half the usual distance to the nearest spot, so that no close pair sets the grid.
    """
    nearest = neighbor_distances(coords, nearest_neighbors(coords, 1))
    outermost = np.argsort(np.linalg.norm(coords - coords.mean(axis=0), axis=1))[-2000:]
    return np.geomspace(max(nearest.min(), np.median(nearest) / 2) / 2, 2 * pdist(coords[outermost]).max(), n_lengths)


def tile_order(coords: FloatArray) -> IntArray:
    """An order in which the halves of the spots, the halves of those and so on are compact tiles."""
    points = snapped(coords)

    def arrange(spots: IntArray) -> IntArray:
        if len(spots) <= 16:
            return spots
        inside = points[spots].T
        spots = spots[np.argsort(inside[np.argmax([np.ptp(axis) for axis in inside])], kind="stable")]
        return np.concatenate([arrange(half) for half in np.split(spots, [len(spots) // 2])])

    return arrange(np.arange(len(coords)))


def decompose(coords: FloatArray, kernel: Kernel, length: float) -> Spectrum:
    """The spectrum of a kernel on distinct positions, which are in ``tile_order``.

    A long length needs few landmarks. For a short one the section is halved until each tile needs few, and spots in
    different tiles count as uncorrelated. The cost is linear in the number of spots either way.
    """
    if len(coords) <= EXACT_SPOTS:
        return Spectrum.of([_exact(coords / length, kernel)])
    return Spectrum.of(list(_tiles(coords / length, kernel, rank_budget(len(coords)))))


def linear_spectrum(coords: FloatArray) -> Spectrum:
    """Of the kernel ``x'x``, with the origin at the centre and a largest entry of one."""
    centred = coords - coords.mean(axis=0)
    vectors, singular, _ = np.linalg.svd(centred / np.linalg.norm(centred, axis=1).max(), full_matrices=False)
    return Spectrum.of([_positive(singular**2, vectors)])


def _tiles(points: FloatArray, kernel: Kernel, budget: int) -> Iterator[tuple[FloatArray, FloatArray]]:
    stop_if_interrupted()
    landmarks = _landmarks(points, kernel.resolution)
    if len(points) <= min(budget, 2 * len(landmarks)):
        yield _exact(points, kernel)
    elif len(landmarks) <= budget:
        yield _nystrom(points, landmarks, kernel)
    else:
        for half in np.split(points, [len(points) // 2]):
            yield from _tiles(half, kernel, budget)


def _landmarks(points: FloatArray, spacing: float) -> FloatArray:
    """The centre of the points in each occupied cell of a grid, which is never so coarse as to have few cells."""
    shifted = points - lower_corner(points)
    side = min(spacing, shifted.max() / 64 ** (1 / points.shape[1]))
    # The odd offset keeps the points of a lattice off the cells' borders.
    cells = np.floor(shifted / side + 0.3183) @ (2.0**17) ** np.arange(points.shape[1])
    return group_centres(points, np.unique(cells, return_inverse=True)[1])


def _positive(values: FloatArray, vectors: FloatArray) -> tuple[FloatArray, FloatArray]:
    kept = values > _NEGLIGIBLE * values.max()
    return values[kept], np.ascontiguousarray(vectors[:, kept])


def _exact(points: FloatArray, kernel: Kernel) -> tuple[FloatArray, FloatArray]:
    return _positive(*np.linalg.eigh(kernel.between(points, points)))


def _nystrom(points: FloatArray, landmarks: FloatArray, kernel: Kernel) -> tuple[FloatArray, FloatArray]:
    """Decompose ``C W^-1 C'``, where W is the kernel among landmarks and C that between points and landmarks."""
    inner, vectors = np.linalg.eigh(kernel.between(landmarks, landmarks))
    kept = np.abs(inner) > _NEGLIGIBLE * np.abs(inner).max()
    factor = kernel.between(points, landmarks) @ (vectors[:, kept] / np.sqrt(np.abs(inner[kept])))
    values, directions = _positive(*np.linalg.eigh(factor.T @ factor))
    to_basis = directions / np.sqrt(values)
    if (inner[kept] < 0).any():
        scaled = directions * np.sqrt(values)
        values, turn = _positive(*np.linalg.eigh((scaled.T * np.sign(inner[kept])) @ scaled))
        to_basis = to_basis @ turn
    return values, factor @ to_basis
