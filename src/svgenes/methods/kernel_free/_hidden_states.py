"""BOOST-HMI's states and their means, fitted to a gene at its own interaction."""

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray, Graph

_N_STEPS = 12
#: The spots whose values for a few genes fit in the cache.
_RUN = 4096


def fit_hidden_states(
    counts: FloatArray, depth: FloatArray, graph: Graph, theta: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """From counts as genes x spots: each spot's chance of the high state, and the states' log2 ratio of means.

    This is mean-field EM, in single precision. The share of high spots is free, as it is in the published model; held
    at one half, it would mix a small focus with much of the background.
    """
    single = np.float32
    counts, depth, theta = counts.astype(single), depth.astype(single), theta.astype(single)[:, None]
    smoothed = _times(graph, _times(graph, counts / depth))
    smoothed -= smoothed.mean(axis=1, keepdims=True)
    smoothed /= smoothed.std(axis=1, keepdims=True).clip(1e-30)
    # The rarer state starts on the side of the longer tail. A spin is twice the chance of the high state, less one.
    skewness = np.clip((smoothed**2 * smoothed).mean(axis=1, keepdims=True), -1, 1)
    spins, field = np.tanh(1.5 * (smoothed - skewness)), np.zeros_like(theta)
    prior = np.empty_like(spins)
    overall, excess = counts.sum(axis=1, dtype=float) / depth.sum(), np.vecdot(counts, counts - 1.0, dtype=float)

    def fitted(spins: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Each state's rate, as 2 x genes, and the size."""
        own, deep, own_deep, deep_squares = _state_sums(spins, counts, depth)
        # Half a count at the gene's overall rate keeps an empty state's mean positive.
        rates = (own + 0.5) / (deep + 0.5 / overall)
        mean_squares = (rates**2 * deep_squares).sum(axis=0)
        return rates, 1 / np.clip((excess - 2 * (rates * own_deep).sum(axis=0)) / mean_squares + 1, 0.01, 100)

    for _ in range(_N_STEPS):
        rates, size = fitted(spins)
        (lower, upper), size = rates[..., None].astype(single), size[:, None].astype(single)
        pull = _times(graph, spins)
        pull *= theta / -2
        pull += field
        np.tanh(pull, out=prior)
        slope = (len(depth) - np.vecdot(prior, prior)).clip(4e-9)
        step = np.clip((spins.sum(axis=1) - prior.sum(axis=1)) / slope, -0.5, 0.5)[:, None]
        field += step
        for first in range(0, len(depth), _RUN):
            run = np.s_[..., first : first + _RUN]
            evidence = counts[run] * np.log(upper / lower)
            evidence -= (counts[run] + size) * np.log((size + upper * depth[run]) / (size + lower * depth[run]))
            np.tanh(evidence / 2 + step + pull[run], out=spins[run])
    lower, upper = fitted(spins)[0]
    return (1 + np.where(upper >= lower, 1.0, -1.0)[:, None] * spins) / 2, np.abs(np.log2(upper / lower))


@kernel
def _state_sums(spins: FloatArray, counts: FloatArray, depth: FloatArray) -> FloatArray:
    """4 x states x genes: the sums of count, depth, their product and squared depth."""
    sums = np.empty((4, 2, len(spins)))
    for gene in range(len(spins)):
        for state in range(2):
            own = deep = own_deep = deep_squares = 0.0
            for spot in range(len(depth)):
                share = 0.5 + (state - 0.5) * spins[gene, spot]
                own += share * counts[gene, spot]
                deep += share * depth[spot]
                own_deep += share * depth[spot] * counts[gene, spot]
                deep_squares += share * depth[spot] * depth[spot]
            sums[0, state, gene], sums[1, state, gene] = own, deep
            sums[2, state, gene], sums[3, state, gene] = own_deep, deep_squares
    return sums


def _times(graph: Graph, rows: FloatArray) -> FloatArray:
    """The graph times each row."""
    return np.ascontiguousarray((graph @ rows.T).T)
