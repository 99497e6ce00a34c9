"""Whether a gene's pattern runs through all the cell types that express it, or belongs to some.

Each small patch of tissue gives two fold changes: of the gene's strongest type, and of its other types together. Their
noise is independent between patches, so products of different patches in one neighbourhood hold the patterns alone.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from svgenes._space.frame import principal_frame
from svgenes._space.order import spatial_order
from svgenes._stats.multiple import cauchy
from svgenes._stats.tails import log_normal_tail, log_skewed_tail
from svgenes._types import Array, BoolArray, Columns, FloatArray, IntArray

_SPOTS_PER_PATCH = 12
#: The patches in a neighbourhood.
_SCALES = (4, 16, 64, 256)
_RATE_STEPS = 2
_LOG_CLEAR = np.log(0.01)
#: A pattern counts as shared if the other types show it at this share of its strength.
_SHARED_STRENGTH = 0.5


@dataclass(frozen=True, eq=False)
class Sharing:
    """A section's patches."""

    #: Spots x types, dense or sparse: the molecules that each type is expected to contribute.
    exposure: FloatArray | sparse.csr_array
    patch: IntArray
    #: Patches x spots, along a space-filling curve.
    members: sparse.csr_array

    @classmethod
    def of(cls, coords: FloatArray, exposure: FloatArray | sparse.csr_array) -> "Sharing":
        patch = np.argsort(spatial_order(principal_frame(coords))) // _SPOTS_PER_PATCH
        members = sparse.csr_array((np.ones(len(patch), np.float32), (patch, np.arange(len(patch)))))
        return cls(exposure.astype(np.float32), patch, members)

    def columns(self, counts: FloatArray, rates: FloatArray, log_p: FloatArray, given: BoolArray) -> Columns:
        """From spots x ``given`` genes of counts, and genes x types of rates (0 to leave a type out) and p-values."""
        log_p = np.nan_to_num(log_p, nan=np.inf)
        has_pattern, has_others = log_p.min(axis=1) < _LOG_CLEAR, np.isfinite(log_p).sum(axis=1) > 1
        strength, log_agree, log_differ = np.full((3, len(rates)), np.nan)
        if len(genes := np.flatnonzero(has_pattern & has_others)):
            is_best = log_p[genes].argmin(axis=1) == np.arange(rates.shape[1])[:, None]
            own = counts.take(np.cumsum(given)[genes] - 1, axis=1).astype(np.float32)
            folds = self._folds(own, rates[genes].T.astype(np.float32), is_best)
            strength[genes], log_agree[genes], log_differ[genes] = _compare(*folds)
        differs = log_differ < np.log(0.05)
        is_shared = (log_agree < _LOG_CLEAR) & ((strength >= _SHARED_STRENGTH) | ~differs & (strength >= 0.25))
        conditions = [~has_pattern, is_shared, differs | ~has_others]
        verdict: Array = np.select(conditions, ["", "shared", "specific"], "unresolved")
        return {"sharing": verdict, "shared_strength": strength, "pval_difference": np.exp(log_differ)}

    def _folds(self, counts: FloatArray, rates: FloatArray, is_best: BoolArray) -> tuple[FloatArray, FloatArray]:
        """Patches x genes: the departures of the best type and of the others, times the precision of their gap."""
        exposure, members = self.exposure, self.members
        mean = exposure @ rates
        counts *= mean > 0
        for _ in range(_RATE_STEPS):
            # A type that lives where a shared pattern is high only seems to have a high rate.
            fold = (members @ counts) / (members @ mean + 1e-30)
            rates = (
                rates
                * (exposure.T @ (counts / (mean + 1e-30)))
                / (exposure.T @ np.maximum(fold, 0)[self.patch] + 1e-30)
            )
            mean = exposure @ np.maximum(rates, 0)
        share = exposure @ (np.maximum(rates, 0) * is_best) / (mean + 1e-30)
        best = share * mean
        whole, of_best, square, along, seen = (
            (members @ values).astype(float) for values in (mean, best, share * best, share * counts, counts)
        )
        # Poisson-weighted least squares of a patch's counts on the two parts of their mean.
        mixed, other_square, whole = of_best - square, whole - 2 * of_best + square, whole + 1e-30
        weight = np.maximum(square * other_square - mixed**2, 0) / whole
        first = (other_square * along - mixed * (seen - along)) / whole
        second = (square * (seen - along) - mixed * along) / whole
        return tuple(values * weight.sum(axis=0) / values.sum(axis=0) - weight for values in (first, second))


def _compare(best: FloatArray, others: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The others' slope on the best type's pattern, and the log p-values of any such slope and of any difference."""
    slopes, evidence, agree, differ = [], [], [], []
    for scale in [scale for scale in _SCALES if scale <= max(len(best) / 4, _SCALES[0])]:
        starts, gap = np.arange(0, len(best), scale), best - others
        around = np.add.reduceat(best, starts).repeat(scale, axis=0)[: len(best)] - best
        slopes.append((around * others).sum(axis=0) / (around * best).sum(axis=0))
        evidence.append(np.nan_to_num(_log_p_of_pattern(best, starts)))
        agree.append(_log_p_of_following(around, best, others, starts))
        # The gap may follow the best type's pattern, or be any other.
        differ += [_log_p_of_following(around, best, gap, starts), _log_p_of_pattern(gap, starts)]
    clearest = np.argmin(evidence, axis=0), np.arange(best.shape[1])
    slope = np.where(np.array(evidence)[clearest] < _LOG_CLEAR, np.array(slopes)[clearest], np.nan)
    return slope, cauchy(np.transpose(agree)), cauchy(np.transpose(differ))


def _log_p_of_pattern(values: FloatArray, starts: IntArray) -> FloatArray:
    """Against values that are noise, from the products of different patches in each neighbourhood."""
    sums, squares, fourths = (np.add.reduceat(power, starts) for power in (values, values**2, (values**2) ** 2))
    variance = 2 * np.maximum(squares**2 - fourths, 0)
    deviation = np.sqrt(variance.sum(axis=0))
    skewness = np.sqrt(8) * (variance * np.sqrt(variance)).sum(axis=0) / deviation**3
    return log_skewed_tail((sums**2 - squares).sum(axis=0) / deviation, skewness)


def _log_p_of_following(around: FloatArray, best: FloatArray, values: FloatArray, starts: IntArray) -> FloatArray:
    """Against values that are noise, from their products with the best type's departure in the patches ``around``."""
    terms, both = around * values, best * values
    # Within a patch the two are correlated, so a pair of patches gives two correlated terms.
    twins = (np.add.reduceat(both, starts) ** 2).sum(axis=0) - (both**2).sum(axis=0)
    return log_normal_tail(terms.sum(axis=0) / np.sqrt((terms**2).sum(axis=0) + np.maximum(twins, 0)))
