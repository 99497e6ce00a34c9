"""Fisher's exact test of symmetric two-by-two tables, in log space."""

from math import exp, lgamma, log

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray


def symmetric_fisher_test(both: FloatArray, margin: FloatArray, total: float) -> tuple[FloatArray, FloatArray]:
    """The logarithm of the two-sided p-value, and the conditional maximum-likelihood odds ratio.

    Each table has ``both`` in its first cell, and ``margin`` as the sum of its first row and of its first column.
    Where the odds ratio would be infinite, it is that of a table with half a count less in the first cell.
    """
    log_p, odds = _test(np.rint(both), np.rint(margin), float(round(total)))
    return np.minimum(log_p, 0), odds


@kernel(strict=True)
def _log_chance(k: float, margin: float, total: float) -> float:
    fixed = 2 * lgamma(margin + 1) + 2 * lgamma(total - margin + 1) - lgamma(total + 1)
    return fixed - lgamma(k + 1) - 2 * lgamma(margin - k + 1) - lgamma(total - 2 * margin + k + 1)


@kernel
def _walk(start: float, step: float, odds: float, margin: float, total: float) -> tuple[float, float, float]:
    """Over the tables beyond ``start``, the sums of chance x distance^0, 1 and 2, relative to the chance there."""
    mass = first = second = 0.0
    k, term = start, 1.0
    while term > 1e-17 * (1 + mass):
        if step > 0:
            term *= odds * (margin - k) ** 2 / ((k + 1) * (total - 2 * margin + k + 1))
        else:
            term *= k * (total - 2 * margin + k) / (odds * (margin - k + 1) ** 2)
        k += step
        mass += term
        first += term * (k - start)
        second += term * (k - start) ** 2
    return mass, first, second


@kernel
def _test(boths: FloatArray, margins: FloatArray, total: float) -> tuple[FloatArray, FloatArray]:
    log_p, odds = np.zeros(len(boths)), np.zeros(len(boths))
    for table in range(len(boths)):
        both, margin = boths[table], margins[table]
        least = max(0.0, 2 * margin - total)
        if not least <= both <= margin or least == margin:
            odds[table] = np.nan
            continue

        mode = np.floor((margin + 1) ** 2 / (total + 2))
        if both != mode:
            step = 1.0 if both > mode else -1.0
            observed = _log_chance(both, margin, total)
            tails = 1 + _walk(both, step, 1.0, margin, total)[0]
            # Bisect for the first table on the other side of the mode that is no likelier.
            beyond = least - 1 if both > mode else margin + 1
            inner, outer = mode + step, beyond
            while abs(outer - inner) > 1:
                middle = np.floor((inner + outer) / 2)
                if _log_chance(middle, margin, total) <= observed + 1e-7:
                    outer = middle
                else:
                    inner = middle
            if outer != beyond:
                relative = exp(_log_chance(outer, margin, total) - observed)
                tails += relative * (1 + _walk(outer, -step, 1.0, margin, total)[0])
            log_p[table] = observed + log(tails)

        if both > least:
            # Newton's method on the log odds, from the plain ratio, until the mean table is the observed one.
            wanted = -0.5 if both == margin else 0.0
            ratio = (both + 0.25) * (total - 2 * margin + both + 0.25) / (margin - both + 0.5) ** 2
            for _ in range(50):
                up, down = _walk(both, 1.0, ratio, margin, total), _walk(both, -1.0, ratio, margin, total)
                mass = 1 + up[0] + down[0]
                mean = (up[1] + down[1]) / mass
                change = (wanted - mean) / ((up[2] + down[2]) / mass - mean * mean)
                ratio *= exp(min(max(change, -1.0), 1.0))
                if abs(change) < 1e-8:
                    break
            odds[table] = ratio
    return log_p, odds
