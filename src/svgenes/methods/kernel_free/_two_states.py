"""BOOST-HMI's counts without space: an even mixture of a high and a low zero-inflated negative binomial."""

import math

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray, IntArray

_LARGEST_LOG_ODDS = 16.0


@kernel
def fit_genes(
    widths: IntArray, counts: FloatArray, depths: FloatArray, times: FloatArray, log_ratios: FloatArray, rough: bool
) -> tuple[FloatArray, FloatArray]:
    """:func:`fit_states` for the kinds of several genes, one after another: genes x ratios, and ratios x kinds."""
    heights, log_odds, first = np.empty((len(widths), len(log_ratios))), np.empty((len(log_ratios), len(counts))), 0
    for gene in range(len(widths)):
        own = slice(first, first + widths[gene])
        for ratio in range(len(log_ratios)):
            heights[gene, ratio], found = fit_states(counts[own], depths[own], times[own], log_ratios[ratio], rough)
            for kind in range(widths[gene]):
                log_odds[ratio, first + kind] = found[kind]
        first += widths[gene]
    return heights, log_odds


@kernel
def fit_states(
    counts: FloatArray, depths: FloatArray, times: FloatArray, log_ratio: float, rough: bool
) -> tuple[float, FloatArray]:
    """The log-likelihood at the best size, by golden section, and each kind of spot's log odds of the high state.

    A ``rough`` search takes half the time, and finds the size to within a factor of about 1.4.
    """
    tolerance = 1e-2 if rough else 1e-5
    odds, best_odds = np.empty(len(counts)), np.empty(len(counts))
    total = exposure = 0.0
    for kind in range(len(counts)):
        total, exposure = total + times[kind] * counts[kind], exposure + times[kind] * depths[kind]
    level, golden = np.log(total / exposure), (math.sqrt(5) - 1) / 2
    start, end = math.log(0.01), math.log(300)
    best = start + golden * (end - start)
    highest, level = _balance_states(counts, depths, times, log_ratio, math.exp(best), level, tolerance, best_odds)
    for _ in range(6 if rough else 11):
        other = start + end - best
        height, level = _balance_states(counts, depths, times, log_ratio, math.exp(other), level, tolerance, odds)
        if height > highest:
            best, other, highest, odds, best_odds = other, best, height, best_odds, odds
        start, end = (other, end) if other < best else (start, other)
    if rough:
        highest, level = _balance_states(counts, depths, times, log_ratio, math.exp(best), level, 1e-5, best_odds)
    for kind in range(len(counts)):
        odds[kind] = math.log(best_odds[kind])
    return highest, odds


@kernel
def _balance_states(
    counts: FloatArray,
    depths: FloatArray,
    times: FloatArray,
    log_ratio: float,
    size: float,
    level: float,
    tolerance: float,
    odds: FloatArray,
) -> tuple[float, float]:
    """Move the log mean until half the spots are expected to be high; return the log-likelihood and that mean.

    Any excess of one state would count as clustering.
    """
    # Each state's log probability, less count * level and terms without the mean; for a zero, twice the probability.
    lows, highs = np.empty(len(counts)), np.empty(len(counts))
    longest, step = 0.5, 0.0
    for _ in range(60):
        level += step
        excess = slope = 0.0
        low_mean, high_mean = math.exp(level - log_ratio / 2) / size, math.exp(level + log_ratio / 2) / size
        # Two passes, so that the CPU can overlap one kind's logarithms with the next's.
        for kind in range(len(counts)):
            count = counts[kind]
            lows[kind] = -(count + size) * math.log(1 + depths[kind] * low_mean) - count * log_ratio / 2
            highs[kind] = -(count + size) * math.log(1 + depths[kind] * high_mean) + count * log_ratio / 2
        for kind in range(len(counts)):
            low_slope = (counts[kind] + size) / (1 + depths[kind] * low_mean) - size
            high_slope = (counts[kind] + size) / (1 + depths[kind] * high_mean) - size
            if counts[kind] > 0:
                odds[kind] = math.exp(min(max(highs[kind] - lows[kind], -_LARGEST_LOG_ODDS), _LARGEST_LOG_ODDS))
            else:
                low, high = math.exp(lows[kind]), math.exp(highs[kind])
                lows[kind], highs[kind], odds[kind] = 1 + low, 1 + high, (1 + high) / (1 + low)
                low_slope, high_slope = low_slope * low / (1 + low), high_slope * high / (1 + high)
            chance = odds[kind] / (1 + odds[kind])
            excess += times[kind] * (chance - 0.5)
            slope += times[kind] * chance * (1 - chance) * (high_slope - low_slope)
        if excess * step < 0:
            longest /= 2
        step = min(max(excess / max(abs(slope), 1e-300), -longest), longest)
        if abs(step) < tolerance:
            break
    log_likelihood = rising = previous = 0.0
    for kind in range(len(counts)):
        if counts[kind] == 0:
            log_likelihood += times[kind] * math.log(lows[kind] + highs[kind])
            continue
        if counts[kind] != previous:
            previous = counts[kind]
            rising = math.lgamma(previous + size) - math.lgamma(size) + previous * (level - math.log(size))
        mixed = max(lows[kind], highs[kind]) + math.log(1 + min(odds[kind], 1 / odds[kind]))
        log_likelihood += times[kind] * (mixed + rising)
    return log_likelihood, level
