"""A null that allows for the patterns which control probes have of their own.

A probe can be misread from an abundant gene, or bind off its target, and any gene's probe can do the same. Under the
null a gene therefore carries the pattern of a control drawn at random, at the same size in counts. That is a large
part of a rare gene's variance, and nothing to an abundant gene.
"""

from dataclasses import dataclass

import numpy as np

from svgenes._stats.tails import log_skewed_tail
from svgenes._types import FloatArray

#: A control has a pattern below this p-value, and is believed in full far below it.
_CLEAR_P = 0.01


@dataclass(frozen=True, eq=False)
class ControlPatterns:
    """The controls in a few groups, the strongest one alone and then twice as many in each."""

    #: Tests x groups: the mean size of the controls' patterns. Then each group's share of the controls.
    sizes: FloatArray
    shares: FloatArray

    @classmethod
    def of(cls, z: FloatArray, skewness: FloatArray, error: FloatArray, n_controls: int) -> "ControlPatterns | None":
        """From controls x tests (levels, or domains); ``error`` is the size that gives z = 1. None if all are flat."""
        chance = np.minimum(np.exp(log_skewed_tail(z, skewness)) / _CLEAR_P, 1)
        sizes = np.nan_to_num(z * error * (1 - np.sqrt(chance)))
        if not (n_patterned := np.count_nonzero(sizes, axis=0).max(initial=0)):
            return None
        starts = 2 ** np.arange(int(n_patterned).bit_length()) - 1
        numbers = np.diff(np.r_[starts, n_patterned])
        strongest_first = -np.sort(-sizes, axis=0)[:n_patterned]
        return cls(np.add.reduceat(strongest_first, starts).T / numbers, numbers / n_controls)


def log_tail(z: FloatArray, skewness: FloatArray, error: FloatArray, controls: ControlPatterns | None) -> FloatArray:
    """The upper tail of genes x tests of standardised statistics."""
    plain = log_skewed_tail(z, skewness)
    if controls is None:
        return plain
    shift = controls.sizes / error[..., None]
    # A pattern adds to the statistic's variance too, by this much for a chi-square and for a count alike.
    spread = np.sqrt(1 + shift * np.maximum(skewness, 0)[..., None])
    tails = log_skewed_tail((z[..., None] - shift) / spread, skewness[..., None] / spread) + np.log(controls.shares)
    flat = plain + np.log(max(1 - controls.shares.sum(), 1e-300))
    return np.minimum(np.logaddexp(flat, np.logaddexp.reduce(tails, axis=-1)), 0)
