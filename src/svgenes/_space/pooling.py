"""Pooling the spots of a large section, so that work on each gene stops growing with their number."""

from dataclasses import dataclass

import numpy as np

from svgenes._space.order import snapped, z_curve_keys
from svgenes._types import FloatArray, IntArray

MOST_POOLS = 2**16
_BITS = 20


@dataclass(frozen=True, eq=False)
class Pools:
    """The spots themselves, or beyond ``MOST_POOLS`` the filled squares of about the finest grid that has no more."""

    #: Each spot's pool.
    index: IntArray
    #: Each pool's number of spots.
    sizes: IntArray

    @classmethod
    def of(cls, coords: FloatArray) -> "Pools":
        """Pool spots x axes."""
        index = np.arange(len(coords)) if len(coords) <= MOST_POOLS else _squares(coords)
        return cls(index, np.bincount(index))

    def centres(self, coords: FloatArray) -> FloatArray:
        """Each pool's mean position."""
        return np.column_stack([self.sums(axis) / self.sizes for axis in coords.T])

    def sums(self, values: FloatArray, spots: IntArray | None = None) -> FloatArray:
        """Each pool's sum of the values of all spots, or of ``spots``."""
        return np.bincount(self.index if spots is None else self.index[spots], values, len(self.sizes)).astype(float)


def _squares(coords: FloatArray) -> IntArray:
    points, n_axes = snapped(coords, _BITS), coords.shape[1]
    # Too fine at first. Quartiles are not moved by stray spots.
    spans = np.maximum(np.subtract(*np.quantile(points[::16], [0.75, 0.25], axis=0)), 1)
    side = max((1.8**n_axes * spans.prod() / MOST_POOLS) ** (1 / n_axes), 1)
    while True:
        squares, index = np.unique(z_curve_keys(np.floor(points / side), _BITS), return_inverse=True)
        if len(squares) <= MOST_POOLS:
            return index
        side *= 1.03 * (len(squares) / MOST_POOLS) ** (1 / n_axes)
