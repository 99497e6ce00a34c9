"""Quadratic forms with kernels of the distance between all pairs of spots."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from scipy import fft
from scipy.spatial.distance import cdist

from svgenes._runtime.jit import kernel as compiled
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.order import snapped
from svgenes._stats import permutation_moments as moments
from svgenes._stats.blocks import dense_genes, kernel_arrays
from svgenes._stats.quadratic import Null
from svgenes._types import Block, FloatArray, IntArray

#: A kernel as a function of distance, which is 1 at 0.
Profile: TypeAlias = Callable[[FloatArray], FloatArray]

MOST_EXACT_SPOTS = 1500
_SAMPLED_ROWS = 12
_AT_ONCE = 16
#: A transform takes as long as summing this many ordered pairs for each node of its grid.
_PAIRS_PER_NODE = 6


def kernel_bank(coords: FloatArray, profiles: Sequence[Profile]) -> "KernelBank":
    """Whole matrices for few spots; for more, transforms on a grid."""
    return (_Matrices if len(coords) <= MOST_EXACT_SPOTS else _Spectra)(coords, profiles)


class KernelBank(ABC):
    """Several kernel matrices K on the same spots."""

    points: FloatArray
    profiles: Sequence[Profile]

    @abstractmethod
    def forms(self, vectors: FloatArray, kernels: slice = slice(None)) -> FloatArray:
        """Vectors x kernels: v'Kv for each row v."""

    def centred_forms(self, block: Block, mean: FloatArray) -> FloatArray:
        """Genes x kernels: the forms of the genes less their means."""
        return self.forms(dense_genes(block) - mean[:, None])

    @abstractmethod
    def _sums(self, kernel: int) -> tuple[FloatArray, float]:
        """The row sums of K, and the sum of its squares."""

    def null(self, kernel: int) -> tuple[float, float, Null]:
        """The traces of K and of its square once it is centred, and the distribution of z'Kz under shuffling.

        That distribution's mean and variance are exact; its third moment is estimated from a few rows of K.
        """
        stop_if_interrupted()
        n = len(self.points)
        rows, squares = self._sums(kernel)
        trace, squares = n - rows.mean(), squares - 2 * rows @ rows / n + rows.mean() ** 2
        # The matrix whose rows, columns and diagonal sum to zero is K - centre I - shift 1' - 1 shift'.
        centre = trace / (n - 1)
        shift = (rows - (rows.mean() + centre) / 2) / n
        diagonal = 1 - centre - 2 * shift
        chosen = ((np.arange(_SAMPLED_ROWS) + 0.5) * n / _SAMPLED_ROWS).astype(int)
        sample = self.profiles[kernel](cdist(self.points[chosen], self.points)) - shift - shift[chosen, None]
        sample[np.arange(len(chosen)), chosen] -= centre
        vectors = np.vstack([sample, diagonal])
        norms = np.einsum("ij,ij->i", vectors, vectors)
        forms = self.forms(vectors, slice(kernel, kernel + 1))[:, 0] - centre * norms
        spread = max(squares - trace * centre, 0)
        to_all = spread / (norms[:-1].sum() or 1)
        cubes = to_all * np.einsum("ij,ij,ij->", sample, sample, sample)
        sums = {
            moments.DIAGONAL_SQUARES: norms[-1],
            moments.SQUARES: spread,
            moments.DIAGONAL_CUBES: diagonal**2 @ diagonal,
            moments.DIAGONAL_BY_SQUARES: to_all * (diagonal[chosen] - diagonal[chosen].mean()) @ norms[:-1],
            moments.LINKED_DIAGONALS: forms[-1],
            moments.CUBES: cubes,
            moments.TRIANGLES: to_all * forms[:-1].sum(),
        }
        sample[np.arange(len(chosen)), chosen] = 0
        squared = sample**2
        edge_powers = to_all / 2 * np.array([squared.sum(), np.vdot(squared, sample), np.vdot(squared, squared)])
        return trace, squares, Null.of(centre, diagonal, sums, edge_powers)


class _Matrices(KernelBank):
    def __init__(self, coords: FloatArray, profiles: Sequence[Profile]) -> None:
        self.points, self.profiles = coords, profiles
        distances = cdist(coords, coords)
        self.matrices = [profile(distances) for profile in profiles]

    def forms(self, vectors: FloatArray, kernels: slice = slice(None)) -> FloatArray:
        return np.stack([np.einsum("ij,ij->i", vectors @ matrix, vectors) for matrix in self.matrices[kernels]], axis=1)

    def _sums(self, kernel: int) -> tuple[FloatArray, float]:
        matrix = self.matrices[kernel]
        return matrix.sum(axis=1), float(np.vdot(matrix, matrix))


class _Spectra(KernelBank):
    """Spots move to the nearest nodes of a fine grid, where a form is a power spectrum weighted by the kernel's."""

    def __init__(self, coords: FloatArray, profiles: Sequence[Profile]) -> None:
        n_spots = len(coords)
        whole = snapped(coords)
        sides, step = whole.max(axis=0), whole.max()
        while np.prod(sides / step + 1) < np.clip(9 * n_spots, 2**14, 2**18):
            step /= 1.02
        nodes = np.round(whole / step).astype(int)
        step *= np.ptp(coords, axis=0).max() / whole.max()
        self.points, self.profiles = nodes * step, profiles
        self.shape = tuple(nodes.max(axis=0) + 1)
        # Twice the size, so that no pair meets around the back.
        self.padded = tuple(fft.next_fast_len(2 * int(size), real=True) for size in self.shape)
        self.cells = np.ravel_multi_index(tuple(nodes.T), self.shape)

        lags = np.ix_(*(np.minimum(np.arange(size), np.arange(size, 0, -1)) for size in self.padded))
        squared, distance_of = np.unique(sum(lag**2 for lag in lags), return_inverse=True)
        distance_of = distance_of.reshape(self.padded)
        #: Kernels x the distinct distances between nodes.
        self.by_distance = np.array([profile(step * np.sqrt(squared)) for profile in profiles])
        occupancy = self._transform(np.ones(n_spots), float)
        n_pairs = np.round(fft.irfftn(np.abs(occupancy) ** 2, self.padded))
        # A real transform holds one of each mirrored pair of frequencies.
        frequency = np.arange(occupancy.shape[-1])
        weights = np.where(2 * frequency % self.padded[-1] == 0, 1, 2) / np.prod(self.padded)
        self.spectra, self.squares = np.empty((len(profiles), occupancy.size)), []
        self.rows = np.empty((n_spots, len(profiles)))
        for number, by_distance in enumerate(self.by_distance):
            stop_if_interrupted()
            values = by_distance[distance_of]
            spectrum = fft.rfftn(values).real
            self.spectra[number] = (spectrum * weights).ravel()
            self.rows[:, number] = fft.irfftn(spectrum * occupancy, self.padded)[tuple(nodes.T)]
            self.squares.append(float(np.vdot(n_pairs, values**2)))
        self.single_spectra = self.spectra.astype(np.float32)

        # In a table of all lags, with zero in the middle, the lag between two spots is the difference of their places.
        self.lag_distances = distance_of[np.ix_(*(np.arange(1 - size, size) for size in self.shape))].astype(np.uint32)
        self.places = np.ravel_multi_index(tuple(nodes.T), self.lag_distances.shape).astype(np.int32)

    def _transform(self, vector: FloatArray, precision: type) -> FloatArray:
        grid = np.bincount(self.cells, vector, np.prod(self.shape)).astype(precision).reshape(self.shape)
        # Axis by axis, which spares the first pass the rows that are only padding.
        rows = fft.rfft(grid, self.padded[-1])
        return fft.fftn(rows, self.padded[:-1], axes=range(len(self.shape) - 1), overwrite_x=True)

    def forms(self, vectors: FloatArray, kernels: slice = slice(None), precision: type = float) -> FloatArray:
        spectra = (self.spectra if precision is float else self.single_spectra)[kernels]
        forms, powers = [], np.empty((_AT_ONCE, self.spectra.shape[1]), spectra.dtype)
        for first in range(0, len(vectors), _AT_ONCE):
            some = vectors[first : first + _AT_ONCE]
            sizes = np.abs(some).max(axis=1, keepdims=True).clip(1e-100)  # Keeps the powers within single precision.
            for vector, power in zip(some / sizes, powers):
                _fill_power(self._transform(vector, precision).reshape(-1).view(precision), power)
            forms.append(sizes**2 * (powers[: len(some)] @ spectra.T))
        return np.vstack(forms)

    def centred_forms(self, block: Block, mean: FloatArray) -> FloatArray:
        """A gene with few non-zeros is summed pair by pair, which makes a Slide-seq puck ten times as fast."""
        forms = np.empty((len(mean), len(self.profiles)))
        is_sparse = np.diff(block.indptr) < np.sqrt(_PAIRS_PER_NODE * np.prod(self.padded))
        if not is_sparse.all():
            centred = dense_genes(block[:, ~is_sparse]) - mean[~is_sparse, None]
            forms[~is_sparse] = self.forms(centred, precision=np.float32)
        block, mean = block[:, is_sparse], mean[is_sparse, None]
        starts, spots, values = kernel_arrays(block)
        places = self.places[spots]
        pairs, sums = np.empty((len(mean), len(self.profiles))), np.empty((_AT_ONCE, self.by_distance.shape[1]))
        for first in range(0, len(mean), _AT_ONCE):
            some = sums[: len(mean) - first]
            _sum_pairs(starts[first:], places, values, self.lag_distances.ravel(), some)
            pairs[first : first + _AT_ONCE] = some @ self.by_distance.T
        forms[is_sparse] = pairs - 2 * mean * (block.T @ self.rows) + mean**2 * self.rows.sum(axis=0)
        return forms

    def _sums(self, kernel: int) -> tuple[FloatArray, float]:
        return self.rows[:, kernel], self.squares[kernel]


@compiled
def _fill_power(parts: FloatArray, power: FloatArray) -> None:
    """From real and imaginary parts in turn."""
    for k in range(len(power)):
        power[k] = parts[2 * k] * parts[2 * k] + parts[2 * k + 1] * parts[2 * k + 1]


@compiled
def _sum_pairs(starts: IntArray, places: IntArray, values: FloatArray, distances: IntArray, sums: FloatArray) -> None:
    """Fill genes x distances with the products of the genes' values in all ordered pairs of spots."""
    for gene in range(len(sums)):
        own = sums[gene]
        for distance in range(len(own)):
            own[distance] = 0
        for first in range(starts[gene], starts[gene + 1]):
            middle, twice = len(distances) // 2 - places[first], 2 * values[first]
            own[0] += values[first] * values[first]
            for second in range(starts[gene], first):
                own[distances[np.uint64(middle + places[second])]] += twice * values[second]
