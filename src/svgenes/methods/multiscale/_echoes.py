"""Discounting the evidence in one cell type that could be the echo of a pattern in another.

No estimate of the foreign molecules or of the proportions is exact, and enough spots make any remainder significant.
In the tail, the logarithm of a p-value is about proportional to the pattern's variance, so it is cut by the share of
that variance which an echo could have.
"""

import numpy as np

from svgenes._types import Columns, FloatArray

#: The spill-over of a pattern that may have been missed, as a multiple of what was found.
_MISSED_SPILL = 1.0
#: In mixtures, the share of the strongest type's evidence that may show in another that has its spots to itself. It
#: rises to all of it as other types make more of the counts there.
_CROSSTALK = 0.5
#: The share of its evidence that a type loses if other types make all the counts around it.
_MINORITY = 0.4
_LOG_CLEAR = np.log(1e-3)


def without_spilled_echoes(by_type: Columns, variance: FloatArray, foreign: FloatArray) -> Columns:
    """Given genes x types of the patterns' relative variance, and genes x types x sources of shares of the counts."""
    variance = np.nan_to_num(variance).clip(0)
    echo = _MISSED_SPILL * np.vecdot(foreign, np.sqrt(variance * (by_type["log_pval"] < _LOG_CLEAR))[:, None])
    return _discounted(by_type, np.where(variance > 0, echo**2 / variance, 0))


def without_crosstalk(by_type: Columns) -> Columns:
    """For mixtures, whose types are told apart only as far as their proportions differ between nearby spots."""
    # Where other types make most of the counts, an error in their proportions outweighs the type's own pattern.
    foreign = np.nan_to_num(by_type.get("foreign_share", 0))
    by_type = _discounted(by_type, _MINORITY * foreign**2)
    log_p = by_type["log_pval"]
    best = np.fmin.reduce(log_p, axis=1, keepdims=True)
    echo = (_CROSSTALK + (1 - _CROSSTALK) * foreign) * best
    return _discounted(by_type, np.where((log_p > best) & (best < _LOG_CLEAR), echo / (log_p - 1e-300), 0))


def _discounted(by_type: Columns, share: FloatArray) -> Columns:
    return by_type | {name: by_type[name] * np.clip(1 - share, 0, 1) for name in ("score", "log_pval", "effect")}
