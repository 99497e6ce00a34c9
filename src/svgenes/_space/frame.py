"""A frame that turns with the tissue, and the spacing of its spots."""

import numpy as np

from svgenes._space.neighbors import spot_spacing
from svgenes._space.order import from_zero, spatial_order
from svgenes._types import FloatArray, IntArray

GOLDEN = (np.sqrt(5) - 1) / 2


def principal_frame(coords: FloatArray) -> FloatArray:
    """The coordinates along the tissue's principal axes, each pointing towards its longer tail, starting at 0."""
    centred = np.array([axis - axis.mean() for axis in coords.T])
    scatter = centred @ centred.T
    # A symmetric tissue has no such axes or tails. It keeps those of the slide, which rounding errors must not upset.
    bias = 1e-7 * np.trace(scatter) * np.diag(np.arange(len(scatter), 0, -1))
    directions = np.linalg.eigh(scatter + bias)[1].T[::-1]
    directions = directions * np.where(directions @ GOLDEN ** np.arange(len(scatter)) < 0, -1, 1)[:, None]
    turned = directions @ centred
    scale = 1e-7 * len(coords) * (np.trace(scatter) / len(coords)) ** 1.5
    turned *= np.array([[-1 if (axis * axis) @ axis < -scale else 1] for axis in turned])
    return from_zero(turned.T)


def typical_spacing(
    coords: FloatArray, order: IntArray | None = None, *, neighbor: int = 4, patch_size: int = 256
) -> float:
    """The median distance to the fourth, or another, nearest position, in a few runs of the spots' spatial order."""
    n_patches, size = 8, patch_size
    if len(coords) > n_patches * size:
        order = spatial_order(coords) if order is None else order
        centres = (2 * np.arange(n_patches) + 1) * len(coords) // (2 * n_patches)
        patches = coords[order[(centres[:, None] + np.arange(size) - size // 2).ravel()]]
        return spot_spacing(patches, neighbor) or spot_spacing(coords, neighbor)
    return spot_spacing(coords, neighbor)
