"""Testing whether the length scale of a gene's pattern differs between groups of replicates.

A grid blurs a pattern, so the variance that a level sees falls as the levels grow coarser, and falls sooner for a
finer pattern. The ratio of a coarse level's variance to a fine level's therefore follows the pattern's length, and
neither its strength nor the noise.
"""

from dataclasses import dataclass

import numpy as np

from svgenes._tools.replicates import GroupTest, Scaled, averaged, compare_on_scale
from svgenes._types import Block, Columns, FloatArray, IntArray
from svgenes.methods.multiscale._geometry import PreparedTest
from svgenes.methods.multiscale.overall import Multiscale

# The two levels are this many doublings apart, and their errors correlate about this much.
_GAP, _CORRELATION = 2, 0.5
# A group has a length only if its pattern lies this many standard errors above zero.
_LEAST_Z = 4.0


@dataclass(frozen=True, kw_only=True)
class MultiscaleByLevel(Multiscale):
    """The default method, which also gives the variance that each level sees, and its standard error."""

    def score(self, state: PreparedTest, block: Block) -> Columns:
        return state.columns(block, by_level=True)


def compare_scales(variance: FloatArray, error: FloatArray, groups: IntArray, blocks: IntArray | None) -> GroupTest:
    """Test genes x replicates x levels, NaN where missing. Genes are tested in the groups where they have a pattern."""
    if variance.shape[2] <= _GAP:
        variance, error = (
            np.pad(each, [(0, 0), (0, 0), (0, _GAP)], constant_values=np.nan) for each in (variance, error)
        )
    genes, level = np.arange(len(variance)), _fine_level(variance, error)
    fine, coarse = variance[genes, :, level], variance[genes, :, level + _GAP]
    fine_error, coarse_error = error[genes, :, level], error[genes, :, level + _GAP]

    # A replicate's own fine variance is too noisy to divide by: the ratio's bias would follow the noise, and set a
    # shallow group apart. What it departs from the common ratio by has mean zero, whatever it is divided by.
    mean, mean_error, _ = averaged(np.where(np.isnan(coarse), np.nan, fine), fine_error, groups)
    divisor = np.where(mean > _LEAST_Z * mean_error, mean, np.nan)[:, groups]
    ratio = averaged(coarse / divisor, fine_error, np.zeros_like(groups))[0]
    departure = (coarse - ratio * fine) / divisor
    fine_error = abs(ratio) * fine_error
    errors = np.sqrt(coarse_error**2 + fine_error**2 - 2 * _CORRELATION * coarse_error * fine_error) / divisor
    return compare_on_scale(_as_they_are, departure, errors, groups, blocks)


def doublings_to_half(variance: FloatArray) -> FloatArray:
    """The fractional level, along the last axis, at which half of a pattern's variance is blurred away."""
    # Blurring grows as the square of a level's length, which gives the variance without any, put one level earlier.
    whole = variance[..., :1] + np.nan_to_num(variance[..., :1] - variance[..., 1:2].sum(axis=-1, keepdims=True)) / 3
    whole = np.fmax(whole, np.fmax.reduce(variance, axis=-1)[..., None])
    left = np.nan_to_num(variance / np.where(whole > 0, whole, np.nan))
    left = np.concatenate([np.ones_like(whole), left, np.zeros_like(whole)], axis=-1)
    # Summing each step's part above a half, and not taking the first crossing, passes over a noisy level.
    high, low = np.maximum(left[..., :-1], left[..., 1:]), np.minimum(left[..., :-1], left[..., 1:])
    return np.clip((high - 0.5) / np.maximum(high - low, 1e-12), 0, 1).sum(axis=-1) - 1


def _fine_level(variance: FloatArray, error: FloatArray) -> IntArray:
    """Per gene, the level below that of the strongest evidence. All groups choose it together, so it favours none."""
    z = np.nansum(variance, axis=1) / np.sqrt(np.maximum(np.nansum(error**2, axis=1), np.finfo(float).tiny))
    # Only pairs of levels that the most replicates have: a small section lacks the coarse ones.
    n_replicates = np.isfinite(variance[..., :-_GAP] + variance[..., _GAP:]).sum(axis=1)
    return np.where(n_replicates == n_replicates.max(axis=1, keepdims=True), z[:, 1:-1], -np.inf).argmax(axis=1)


def _as_they_are(values: FloatArray, noise: FloatArray) -> Scaled:
    return Scaled(values, noise, np.ones((len(values), 1)), 1 / np.sqrt(np.nanmax(noise, axis=1)))
