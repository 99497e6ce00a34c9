"""An axis through the tissue: its bins, and the curves that a gene may follow along it."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from svgenes._space.representatives import thinned
from svgenes._space.splines import quadratic_splines
from svgenes._types import FloatArray, IntArray

N_BINS, N_SPLINES = 24, 11
#: This share of the spots at either end counts as lying at the end, so that a stray value cannot stretch the axis.
_TAIL = 0.002


def _trial_curves() -> FloatArray:
    """Splines x curves: a line, decays from either end, steps, and broad and narrow peaks, either way up."""
    at = (np.arange(N_SPLINES) - 0.5) / (N_SPLINES - 2)
    decays = [np.exp(-distance / length) for distance in (at, 1 - at) for length in (0.08, 0.25)]
    steps = [special.expit((at - middle) / 0.06) for middle in (0.3, 0.5, 0.7)]
    peaks = [(top, 0.18) for top in (0.35, 0.5, 0.65)] + [(top, 0.07) for top in at[2:-2]]
    return np.column_stack([at, *decays, *steps, *(np.exp(-(((at - top) / width) ** 2) / 2) for top, width in peaks)])


TRIAL_CURVES = _trial_curves()
CURVES_BY_BIN = quadratic_splines((np.arange(N_BINS) + 0.5) / N_BINS, N_SPLINES)[0] @ TRIAL_CURVES


@dataclass(frozen=True, eq=False)
class Axis:
    """Maps the user's values onto 0 to 1, stretched where spots are many and near 0, where an edge would be."""

    values: FloatArray
    stretched: FloatArray

    @classmethod
    def of(cls, values: FloatArray) -> "Axis":
        """From the values in all sections, which must not be all the same."""
        ordered = np.sort(values)
        low, high = np.quantile(ordered, [_TAIL, 1 - _TAIL], method="nearest")
        if low == high:
            low, high = ordered[[0, -1]]
        inner = ordered[(low <= ordered) & (ordered <= high)]
        knots = np.unique(np.r_[thinned(inner, 2000), high])
        scales = [knots, np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, side="right")]
        if np.abs(np.clip(0, low, high)) < 0.02 * (high - low):
            scales.append(np.arcsinh(knots / max((high - low) / 100, 2 * np.quantile(np.abs(knots), 0.02))))
        return cls(knots, np.mean([(scale - scale[0]) / (scale[-1] - scale[0]) for scale in scales], axis=0))

    def bins(self, values: FloatArray) -> IntArray:
        """Each value's bin."""
        return np.minimum(np.interp(values, self.values, self.stretched) * N_BINS, N_BINS - 1).astype(np.int64)

    def splines(self, values: FloatArray) -> FloatArray:
        """Values x quadratic B-splines."""
        # In chunks that fit the CPU's cache, a million values take a third of the time.
        chunks = np.array_split(np.interp(values, self.values, self.stretched), len(values) // 2048 + 1)
        return np.vstack([quadratic_splines(chunk, N_SPLINES)[0] for chunk in chunks])
