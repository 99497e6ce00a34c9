"""The period of a gene's strongest wave."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, sparse

from svgenes._space.neighbors import spot_spacing
from svgenes._types import BoolArray, FloatArray

_MOST_CELLS = 2**16
#: A gradient or a single patch peaks at less than this many waves across the section.
_FEWEST_WAVES = 1.25


@dataclass(frozen=True, eq=False)
class Periodogram:
    """Sites summed on a grid, which is padded to twice its size so that a peak spans several frequencies."""

    #: Sites x cells.
    binning: sparse.csr_array
    shape: tuple[int, ...]
    cell: float
    #: The frequencies that the sites are close enough to resolve.
    resolved: BoolArray

    @classmethod
    def of(cls, coords: FloatArray) -> "Periodogram":
        """Choose cells a little smaller than the sites' spacing, where that makes not too many."""
        shifted, spacing = coords - coords.min(axis=0), spot_spacing(coords, 2)
        cell = max(0.7 * spacing, shifted.max() / _MOST_CELLS ** (1 / coords.shape[1]))
        # The odd offset keeps the points of a lattice off the cells' borders.
        places = (shifted / cell + 0.3183).astype(int).T
        shape = tuple(fft.next_fast_len(2 * int(axis.max()) + 2, real=True) for axis in places)
        entries = np.ones(len(coords), np.float32), (np.arange(len(coords)), np.ravel_multi_index(tuple(places), shape))
        frequencies = np.meshgrid(*(fft.fftfreq(size, cell) for size in shape), indexing="ij", sparse=True)
        resolved = sum(axis**2 for axis in frequencies) <= (0.5 / spacing) ** 2
        return cls(sparse.csr_array(entries, shape=(len(coords), np.prod(shape))), shape, cell, np.asarray(resolved))

    def period(self, values: FloatArray) -> float:
        """Of one gene's centred values; NaN if the strongest wave does not repeat within the section."""
        height = np.abs(fft.fftn((values.astype(np.float32) @ self.binning).reshape(self.shape)))
        peak, shape = np.array(np.unravel_index(np.argmax(height * self.resolved), self.shape)), np.array(self.shape)
        steps = np.eye(len(shape), dtype=int)
        below, above = (height[tuple(((peak + sign * steps) % shape).T)] for sign in (-1, 1))
        # The top of the parabola through the peak and its neighbours, along each axis.
        bend = np.maximum(2 * height[tuple(peak)] - below - above, 1e-30)
        place = (peak + shape // 2) % shape - shape // 2 + np.clip((above - below) / (2 * bend), -0.5, 0.5)
        return self.cell / np.linalg.norm(place / shape) if np.linalg.norm(place) / 2 >= _FEWEST_WAVES else np.nan
