"""The curves that a gene may follow along an axis, at the spots of one section."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse

from svgenes._space.neighbors import spot_spacing
from svgenes._space.samplets import Samplets
from svgenes._tools.axis import TRIAL_CURVES
from svgenes._types import FloatArray

#: Each curve is tested as it is, and against its surroundings.
N_CURVES = 2 * TRIAL_CURVES.shape[1]
#: The share of their energy that the curves keep, on average, when their surroundings are subtracted.
_LOCAL_SHARE = 0.35
_MOST_PIXELS = 2**18


@dataclass(frozen=True, eq=False)
class TrialCurves:
    """Multiplied by the root of the depth, clear of the covariates, and of length 1; or 0 if they are not tested."""

    #: Spots x curves, and nodes x curves.
    values: FloatArray
    energy: FloatArray
    #: Each curve's length before it was scaled: the weight of this section among several.
    weights: FloatArray
    #: Its range without the root of the depth.
    heights: FloatArray

    @classmethod
    def of(
        cls, tree: Samplets, coords: FloatArray, scale: FloatArray, splines: FloatArray, known: FloatArray
    ) -> "TrialCurves":
        """``splines`` are those of the axis, times ``scale`` and without the orthonormal columns ``known``."""
        energies, values = [], []
        for columns in (splines, without(known, _less_surroundings(coords, scale, splines))):
            gram, surfaces = tree.on_leaves(columns)
            on_leaves, above = (gram @ TRIAL_CURVES) * TRIAL_CURVES, (tree.details(surfaces) @ TRIAL_CURVES) ** 2
            energies.append(np.r_[on_leaves.sum(axis=1), above.sum(axis=1)])
            values.append(columns.astype(np.float32) @ TRIAL_CURVES.astype(np.float32))
        plain, local = (np.maximum(energy.sum(axis=0), 0) for energy in energies)
        # A curve is dropped if it hardly varies here, or if little but artefacts is left of it locally.
        varies = plain > 1e-6 * plain.max()
        weights = np.sqrt(np.r_[plain * varies, local * (varies & (local > _LOCAL_SHARE / 2 * plain))])
        unit = (weights > 0) / np.where(weights > 0, weights, 1)
        scaled = np.hstack(values) * unit.astype(np.float32)
        heights = np.ptp(scaled / scale[:, None].astype(np.float32), axis=0)
        return cls(scaled, np.hstack(energies) * unit**2, weights, heights)


def without(basis: FloatArray, columns: FloatArray) -> FloatArray:
    """What is left of the columns outside the span of an orthonormal basis."""
    return columns - basis @ (basis.T @ columns)


def _less_surroundings(coords: FloatArray, scale: FloatArray, splines: FloatArray) -> FloatArray:
    """The splines less their blurred selves, which a gene's broad patterns cannot disturb; zeros if no blur suits."""
    extent = np.ptp(coords, axis=0)
    scatter, offsets = splines.T @ splines, np.ascontiguousarray((coords - coords.min(axis=0)).T)
    lengths = np.maximum(np.einsum("kt,kj,jt->t", TRIAL_CURVES, scatter, TRIAL_CURVES), 1e-300)
    trials = (TRIAL_CURVES / lengths) @ TRIAL_CURVES.T / len(lengths)
    found, pixel, finest = None, extent.max() / 12, spot_spacing(coords) / 2
    weighted = np.c_[scale, splines]
    while pixel > finest and np.prod(shape := (extent // pixel).astype(int) + 1) <= _MOST_PIXELS:
        at = np.ravel_multi_index(tuple((offsets // pixel).astype(int)), shape)
        image = sparse.csc_array((scale, at, np.arange(len(at) + 1)), shape=(shape.prod(), len(at))) @ weighted
        blurred = ndimage.gaussian_filter(image.reshape(*shape, -1), 2, mode="constant", axes=range(len(shape)))
        blurred = blurred.reshape(image.shape)
        means = blurred[:, 1:] / np.maximum(blurred[:, :1], 1e-300)
        products = image[:, 1:].T @ means
        gram = scatter - products - products.T + (means.T * image[:, 0]) @ means
        if (gram * trials).sum() < _LOCAL_SHARE and found is not None:
            break
        found, pixel = (means, at), pixel / 1.5
    return np.zeros_like(splines) if found is None else splines - scale[:, None] * found[0].take(found[1], axis=0)
