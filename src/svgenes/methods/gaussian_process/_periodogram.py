"""The period of a gene's strongest wave."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, sparse

from svgenes._space.neighbors import spot_spacing
from svgenes._types import BoolArray, FloatArray, IntArray

_MOST_CELLS = 2**16
#: A gradient or a single patch peaks at less than this many waves across the section.
_FEWEST_WAVES = 1.25


@dataclass(frozen=True, eq=False)
class Periodogram:
    """Sites summed on a grid, which is padded to twice its size so that a peak spans several frequencies."""

    #: Cells x sites, for the cells that are not padding.
    binning: sparse.csr_array
    filled: tuple[int, ...]
    shape: tuple[int, ...]
    cell: float
    #: The frequencies that the sites are close enough to resolve. Along the last axis, they run from zero to just
    #: past the highest of these.
    resolved: BoolArray

    @classmethod
    def of(cls, coords: FloatArray) -> "Periodogram":
        """Choose cells a little smaller than the sites' spacing, where that makes not too many."""
        shifted, spacing = coords - coords.min(axis=0), spot_spacing(coords, 2)
        cell = max(0.7 * spacing, shifted.max() / _MOST_CELLS ** (1 / coords.shape[1]))
        # The odd offset keeps the points of a lattice off the cells' borders.
        places = (shifted / cell + 0.3183).astype(int).T
        filled = tuple(int(axis.max()) + 1 for axis in places)
        shape = tuple(fft.next_fast_len(2 * size, real=True) for size in filled)
        entries = (
            np.ones(len(coords), np.float32),
            (np.ravel_multi_index(tuple(places), filled), np.arange(len(coords))),
        )
        axes = [fft.fftfreq(size, cell) for size in shape[:-1]]
        axes.append(fft.rfftfreq(shape[-1], cell)[: int(0.5 / spacing * cell * shape[-1]) + 2])
        resolved = np.asarray(sum(axis**2 for axis in np.ix_(*axes)) <= (0.5 / spacing) ** 2)
        return cls(sparse.csr_array(entries, shape=(np.prod(filled), len(coords))), filled, shape, cell, resolved)

    def periods(self, values: FloatArray) -> FloatArray:
        """Of centred genes x sites; NaN if the strongest wave does not repeat within the section."""
        grids = (self.binning @ values.astype(np.float32).T).T.reshape(-1, *self.filled)
        waves = fft.rfft(grids, self.shape[-1])[..., : self.resolved.shape[-1]]
        height = np.abs(fft.fftn(waves, self.shape[:-1], axes=range(1, len(self.shape))))
        highest = (height * self.resolved).reshape(len(height), -1).argmax(axis=1)
        peak, shape = np.array(np.unravel_index(highest, self.resolved.shape)).T, np.array(self.shape)

        def height_at(place: IntArray) -> FloatArray:
            # A real transform holds one of each mirrored pair of frequencies.
            place = np.where(place[:, -1:] % shape[-1] > shape[-1] // 2, -place, place) % shape
            return height[np.arange(len(place)), *place.T]

        steps = np.eye(len(shape), dtype=int)
        below, above = (np.transpose([height_at(peak + sign * step) for step in steps]) for sign in (-1, 1))
        # The top of the parabola through the peak and its neighbours, along each axis.
        bend = np.maximum(2 * height_at(peak)[:, None] - below - above, 1e-30)
        place = (peak + shape // 2) % shape - shape // 2 + np.clip((above - below) / (2 * bend), -0.5, 0.5)
        repeats = np.linalg.norm(place, axis=1) / 2 >= _FEWEST_WAVES
        return np.where(repeats, self.cell / np.linalg.norm(place / shape, axis=1), np.nan)
