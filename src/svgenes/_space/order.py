"""A frame and an order of spots that depend on neither the unit, the origin nor the order of the input."""

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray, IntArray


def snapped(coords: FloatArray, bits: int = 30) -> FloatArray:
    """Coordinates as whole numbers below ``2**bits``, on one scale for all axes.

    Equal distances on a lattice are otherwise told apart by rounding errors, which change with the unit.
    """
    shifted = coords - lower_corner(coords)
    # The odd offset keeps simple fractions of the extent away from the steps of the floor.
    return np.floor(shifted * ((2.0**bits - 1) / (shifted.max() or 1)) + 0.3183)


def lower_corner(coords: FloatArray) -> FloatArray:
    """The least value on each axis."""
    # Several times faster than numpy's reduction along the long axis of a narrow array.
    return np.array([axis.min() for axis in coords.T])


def distinct_rows(points: FloatArray) -> tuple[FloatArray, IntArray]:
    """The distinct rows, and each row's index among them; several times faster than ``np.unique`` along an axis."""
    order = np.lexsort(points.T)
    is_new = np.r_[True, np.diff(points[order], axis=0).any(axis=1)]
    index = np.empty(len(points), np.int32)
    index[order] = np.cumsum(is_new) - 1
    return points[order[is_new]], index


def spatial_order(coords: FloatArray) -> IntArray:
    """The order of spots along a Z curve, so that neighbours in the tissue are neighbours in memory."""
    bits = 20
    keys = z_curve_keys(snapped(coords, bits), bits)
    order = np.argsort(keys)
    _order_ties_by_position(order, keys)
    return order


@kernel
def z_curve_keys(cells: FloatArray, bits: int) -> IntArray:
    """Interleave the bits of whole-numbered coordinates."""
    n_spots, n_axes = cells.shape
    half = bits // 2
    spread = np.zeros(1 << half, np.int64)
    for value in range(1 << half):
        for bit in range(half):
            spread[value] |= ((value >> bit) & 1) << (bit * n_axes)
    keys = np.zeros(n_spots, np.int64)
    for spot in range(n_spots):
        for axis in range(n_axes):
            cell = np.int64(cells[spot, axis])
            keys[spot] |= (spread[cell & ((1 << half) - 1)] | spread[cell >> half] << (half * n_axes)) << axis
    return keys


def _order_ties_by_position(order: IntArray, keys: IntArray) -> None:
    """Give the result of a stable sort, which is several times slower when run on everything."""
    ordered = keys[order]
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1])
    tied = np.union1d(repeats, repeats + 1)
    order[tied] = order[tied][np.lexsort((order[tied], ordered[tied]))]
