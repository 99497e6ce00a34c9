"""BOOST-HMI's states and their means, fitted to a gene at its own interaction."""

import numpy as np
from scipy import special

from svgenes._types import FloatArray, Graph

_N_STEPS = 12


def fit_hidden_states(
    counts: FloatArray, depth: FloatArray, graph: Graph, theta: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """From counts as spots x genes: each spot's chance of the high state, and the states' log2 ratio of means.

    This is mean-field EM. The share of high spots is free, as it is in the published model; held at one half, it would
    mix a small focus with much of the background.
    """
    rates = counts / depth[:, None]
    smoothed = graph @ (graph @ rates)
    smoothed -= smoothed.mean(axis=0)
    smoothed /= smoothed.std(axis=0).clip(1e-300)
    # The rarer state starts on the side of the longer tail.
    skewness = np.clip((smoothed**2 * smoothed).mean(axis=0), -1, 1)
    high, field = special.expit(3 * (smoothed - skewness)), np.zeros(len(theta))
    overall = counts.sum(axis=0) / depth.sum()

    def means_of(high: FloatArray) -> list[FloatArray]:
        # Half a count at the gene's overall rate keeps an empty state's mean positive.
        return [((share * counts).sum(axis=0) + 0.5) / (depth @ share + 0.5 / overall) for share in (1 - high, high)]

    for _ in range(_N_STEPS):
        lower, upper = (np.outer(depth, rate) for rate in means_of(high))
        squares = (1 - high) * (counts - lower) ** 2 + high * (counts - upper) ** 2 - counts
        size = 1 / np.clip(squares.sum(axis=0) / (lower**2 + high * (upper**2 - lower**2)).sum(axis=0), 0.01, 100)
        evidence = counts * np.log(upper[0] / lower[0]) - (counts + size) * np.log((size + upper) / (size + lower))
        pull = -theta * (graph @ (2 * high - 1))
        prior = special.expit(field + pull)
        field += np.clip((high - prior).sum(axis=0) / (prior * (1 - prior)).sum(axis=0).clip(1e-9), -1, 1)
        high = special.expit(evidence + field + pull)
    lower, upper = means_of(high)
    return np.where(upper >= lower, high, 1 - high), np.abs(np.log2(upper / lower))
