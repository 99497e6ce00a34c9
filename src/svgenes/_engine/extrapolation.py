"""How far beyond a sample's maximum a value lies, as a probability."""

import numpy as np

from svgenes._types import FloatArray

_FEWEST_LEVELS = 5
#: Added to the estimated tail index, which a sample that happens to lack large values puts too low.
_MARGIN = 0.25
_LEAST_SCALE = 0.5


def log_tail_beyond(samples: FloatArray, values: FloatArray, rounding: float) -> FloatArray:
    """Per row, ln P(X >= value | X > the sample's maximum); NaN where the largest draws take too few levels to tell.

    The largest draws get a generalised Pareto tail that is never lighter than exponential. The result is predictive:
    it allows for the error of the fitted scale, and is exact for an exponential tail. Draws that differ by less than
    ``rounding`` times their size are one level.
    """
    n_draws = samples.shape[1]
    n_top = int(1.5 * np.sqrt(n_draws))
    ordered = np.sort(samples, axis=1)
    top, upper_half = ordered[:, -n_top - 1 :], ordered[:, n_draws // 2 :]
    gaps = np.diff(top, axis=1)
    is_step = gaps > rounding * np.abs(top).max(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        # On a lattice of values, each stands for an interval one step wide.
        step = np.where(is_step, gaps, np.inf).min(axis=1)
        excess = top[:, 1:] - top[:, :1] + step[:, None] / 2
        scale, bulk_scale = excess.mean(axis=1), upper_half.mean(axis=1) - upper_half[:, 0]
        # The mean excess falls with the threshold in a light tail, and rises in a heavy one.
        slope = (scale - bulk_scale) / (top[:, 0] - upper_half[:, 0] + step)
        # If it falls much faster than a normal's, the largest draws are a clump, and the next clump may lie beyond.
        stretch = np.maximum(_LEAST_SCALE * bulk_scale / scale, 1)
        curvature = (np.clip(slope + _MARGIN, 1e-9, 2) / (stretch * scale))[:, None]
        exponential = np.log1p(curvature * excess)
        reach = np.log1p(curvature[:, 0] * (values - top[:, 0] - step / 2)) - exponential[:, -1]
        log_tail = -n_top * np.log1p(np.fmax(reach, 0) / (stretch * exponential.sum(axis=1)))
    return np.where(is_step.sum(axis=1) + 1 >= _FEWEST_LEVELS, log_tail, np.nan)
