"""Quadratic forms with kernels of the distance between all pairs of spots."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from scipy import fft, sparse
from scipy.spatial.distance import cdist

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.order import snapped
from svgenes._stats import permutation_moments as moments
from svgenes._stats.quadratic import Null
from svgenes._types import FloatArray

#: A kernel as a function of distance, which is 1 at 0.
Profile: TypeAlias = Callable[[FloatArray], FloatArray]

MOST_EXACT_SPOTS = 1500
_SAMPLED_ROWS = 12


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
        self.nodes = tuple(nodes.T)
        flat = np.ravel_multi_index(self.nodes, self.shape)
        self.to_grid = sparse.csc_array(
            (np.ones(n_spots), flat, np.arange(n_spots + 1)), (np.prod(self.shape), n_spots)
        )

        lags = np.ix_(*(np.minimum(np.arange(size), np.arange(size, 0, -1)) * step for size in self.padded))
        distances = np.sqrt(sum(lag**2 for lag in lags))
        self.occupancy = self._transform(np.ones(n_spots))
        n_pairs = np.round(fft.irfftn(np.abs(self.occupancy) ** 2, self.padded))
        # A real transform holds one of each mirrored pair of frequencies.
        frequency = np.arange(self.occupancy.shape[-1])
        self.weights = np.where(2 * frequency % self.padded[-1] == 0, 1, 2) / np.prod(self.padded)
        self.spectra, self.squares = np.empty((len(profiles), self.occupancy.size)), []
        for spectrum, profile in zip(self.spectra, profiles):
            stop_if_interrupted()
            values = profile(distances)
            spectrum[:] = (fft.rfftn(values).real * self.weights).ravel()
            self.squares.append(float(np.vdot(n_pairs, values**2)))

    def _transform(self, vector: FloatArray) -> FloatArray:
        # Axis by axis, which spares the first pass the rows that are only padding.
        rows = fft.rfft((self.to_grid @ vector).reshape(self.shape), self.padded[-1])
        return fft.fftn(rows, self.padded[:-1], axes=range(len(self.shape) - 1), overwrite_x=True)

    def forms(self, vectors: FloatArray, kernels: slice = slice(None)) -> FloatArray:
        powers = (np.abs(self._transform(vector).ravel()) ** 2 for vector in vectors)
        return np.array([self.spectra[kernels] @ power for power in powers])

    def _sums(self, kernel: int) -> tuple[FloatArray, float]:
        spectrum = self.spectra[kernel].reshape(self.occupancy.shape) / self.weights
        return fft.irfftn(spectrum * self.occupancy, self.padded)[self.nodes], self.squares[kernel]
