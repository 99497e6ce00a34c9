"""A frame and an order of spots that depend on neither the unit, the origin nor the order of the input."""

from functools import cache

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray, IntArray

# Keeps simple fractions of the extent away from the steps of the floor.
_ODD_OFFSET = 0.3183


def snapped(coords: FloatArray, bits: int = 30) -> FloatArray:
    """Coordinates as whole numbers below ``2**bits``, on one scale for all axes.

    Equal distances on a lattice are otherwise told apart by rounding errors, which change with the unit.
    """
    shifted = from_zero(coords)
    return np.floor(shifted * ((2.0**bits - 1) / (shifted.max() or 1)) + _ODD_OFFSET)


def lower_corner(coords: FloatArray) -> FloatArray:
    """The least value on each axis."""
    # Several times faster than numpy's reduction along the long axis of a narrow array.
    return np.array([axis.min() for axis in coords.T])


def from_zero(coords: FloatArray) -> FloatArray:
    """The coordinates less their least value on each axis."""
    shifted = np.empty(coords.shape)
    for axis, out in zip(coords.T, shifted.T):  # Likewise faster than broadcasting.
        np.subtract(axis, axis.min(), out=out)
    return shifted


def distinct_rows(points: FloatArray) -> tuple[FloatArray, IntArray]:
    """The distinct rows, and each row's index among them; several times faster than ``np.unique`` along an axis."""
    order = np.lexsort(points.T)
    is_new = np.r_[True, np.diff(points[order], axis=0).any(axis=1)]
    index = np.empty(len(points), np.int32)
    index[order] = np.cumsum(is_new) - 1
    return points[order[is_new]], index


def spatial_order(coords: FloatArray) -> IntArray:
    """The order of spots along a Z curve, so that neighbours in the tissue are neighbours in memory."""
    bits, corner = 20, lower_corner(coords)
    extent = max(axis.max() - least for axis, least in zip(coords.T, corner))
    return stable_order(z_curve_keys(coords, bits, corner, (2.0**bits - 1) / (extent or 1), _ODD_OFFSET))


def stable_order(keys: IntArray) -> IntArray:
    """Of whole numbers from 0 up. Sorting each with its place in its low bits takes a tenth of numpy's time."""
    place_bits = len(keys).bit_length()
    lost_bits = max(int(keys.max(initial=0)).bit_length() + place_bits - 63, 0)
    joined = keys.astype(np.int64, copy=False) >> lost_bits
    joined <<= place_bits
    joined |= np.arange(len(keys))
    joined.sort()
    order = joined & (1 << place_bits) - 1
    if lost_bits:
        joined >>= place_bits
        is_tied = np.r_[False, joined[1:] == joined[:-1]]
        is_tied[:-1] |= is_tied[1:]
        order[is_tied] = order[is_tied][np.argsort(keys[order[is_tied]], kind="stable")]
    return order


def z_curve_keys(
    points: FloatArray, bits: int, corner: FloatArray | None = None, scale: float = 1.0, offset: float = 0.0
) -> IntArray:
    """Interleave the bits of the whole parts of ``(points - corner) * scale + offset``."""
    points, half = np.require(points, float, ["C", "W"]), bits // 2
    corner = np.zeros(points.shape[1]) if corner is None else corner.astype(float)
    keys = np.zeros(len(points), np.int64)
    _interleave(points, corner, float(scale), offset, half, _spread_bits(half, points.shape[1]), keys)
    return keys


@cache
def _spread_bits(n_bits: int, n_axes: int) -> IntArray:
    """Each number of ``n_bits`` bits, with its bits ``n_axes`` apart."""
    return (np.arange(1 << n_bits)[:, None] >> np.arange(n_bits) & 1) @ (1 << n_axes * np.arange(n_bits))


@kernel(strict=True)
def _interleave(
    points: FloatArray, corner: FloatArray, scale: float, offset: float, half: int, spread: IntArray, keys: IntArray
) -> None:
    n_axes = len(corner)
    for axis in range(n_axes):
        for spot in range(len(keys)):
            cell = np.int64((points[spot, axis] - corner[axis]) * scale + offset)
            low, high = np.uint64(cell & (1 << half) - 1), np.uint64(cell >> half)
            keys[spot] |= (spread[low] | spread[high] << half * n_axes) << axis
