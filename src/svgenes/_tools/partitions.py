"""Averaging over all the ways of cutting a tissue into pieces, each of which has one level.

A *tree* cuts the spots in two along a random line, and each part again, down to single spots. Under the prior, a node
is cut with probability ``_CUT``, and is otherwise one piece whose level is drawn from a short list. The posterior over
all partitions that a tree allows takes one pass up and one down. Averaging over trees removes their arbitrary lines.

Nodes are numbered with the spots first. Node ``n_spots + i`` has the children ``tree[i]``, which come before it.
"""

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import Array, FloatArray, IntArray

#: Fixed, so that the loops over levels become a few vector instructions.
N_LEVELS = 16
# An edge that crosses a node crosses each of its halves with about this probability.
_CUT = 0.7
# Smaller likelihood ratios cannot matter, and their products would be slow subnormal numbers.
_NEGLIGIBLE = np.float32(1e-15)


def random_trees(coords: FloatArray, n_trees: int, rng: np.random.Generator) -> IntArray:
    """Trees x (spots - 1) x 2 children."""
    n_spots, n_axes = coords.shape
    trees = np.empty((n_trees, n_spots - 1, 2), np.int32)
    for tree in trees:
        axes = np.linalg.qr(rng.normal(size=(n_axes, n_axes)))[0]
        _grow(coords @ axes, rng.uniform(0.3, 0.7, n_spots), tree)
    return trees


@kernel
def _grow(coords: FloatArray, places: FloatArray, tree: IntArray) -> None:
    """Cut each node across its longest side, at the share ``places`` of it."""
    n_spots, n_axes = coords.shape
    order = np.arange(n_spots)
    # Each node's spots are a stretch of ``order``.
    starts, stops = np.zeros(n_spots - 1, np.int64), np.full(n_spots - 1, n_spots)
    for node in range(n_spots - 2, -1, -1):
        start, stop = starts[node], stops[node]
        longest, axis, cut = 0.0, 0, 0.0
        for candidate in range(n_axes):
            low, high = np.inf, -np.inf
            for slot in range(start, stop):
                low, high = min(low, coords[order[slot], candidate]), max(high, coords[order[slot], candidate])
            if high - low > longest:
                longest, axis, cut = high - low, candidate, low + places[node] * (high - low)
        middle = start
        for slot in range(start, stop):
            if coords[order[slot], axis] < cut:
                order[slot], order[middle] = order[middle], order[slot]
                middle += 1
        if not start < middle < stop:  # The spots coincide.
            middle = (start + stop) // 2
        for side, (first, last, child) in enumerate(((start, middle, node - stop + middle), (middle, stop, node - 1))):
            if last - first == 1:
                tree[node, side] = order[first]
            else:
                tree[node, side], starts[child], stops[child] = n_spots + child, first, last


def posterior(trees: IntArray, logs: Array, prior: FloatArray, summaries: FloatArray) -> tuple[Array, FloatArray]:
    """Each spot's posterior means of three functions of its level, and the expected number of pieces at each level.

    Parameters
    ----------
    trees
        From :func:`random_trees`.
    logs
        Levels x spots of log likelihoods, in single precision, each spot's up to a constant. It is overwritten.
    prior
        Each level's probability.
    summaries
        3 x levels: the functions.
    """
    logs -= logs.max(axis=0)
    likelihood = np.exp(np.maximum(logs, -30, out=logs), out=logs)
    n_spots, weights = likelihood.shape[1], prior.astype(np.float32)
    ratios = np.empty((2 * n_spots - 1, N_LEVELS), np.float32)
    ratios[:n_spots] = (likelihood / (weights @ likelihood)).T
    means, pieces = np.zeros((3, n_spots)), np.zeros(N_LEVELS)
    _add_posteriors(trees, ratios, weights, (summaries * prior).astype(np.float32), means, pieces)
    return means / len(trees), prior * pieces / len(trees)


@kernel
def _add_posteriors(
    trees: IntArray, ratios: Array, prior: Array, summaries: Array, means: FloatArray, pieces: FloatArray
) -> None:
    """``ratios`` holds each node's likelihood as one piece of each level, over its likelihood under the whole prior."""
    n_spots = means.shape[1]
    cut, kept = np.float32(_CUT), np.float32(1 - _CUT)
    p_cut = np.empty(len(ratios), np.float32)
    # Per node: what the pieces above it add to the three means, and the probability that it is in none of them.
    above = np.zeros((len(ratios), 4), np.float32)
    own = np.empty((n_spots, 3), np.float32)
    for spot in range(n_spots):
        own[spot, 0], own[spot, 1], own[spot, 2] = _summarise(summaries, ratios, spot)
    for tree in trees:
        for node in range(n_spots, len(ratios)):
            left, right = tree[node - n_spots, 0], tree[node - n_spots, 1]
            whole = np.float32(0)
            for level in range(N_LEVELS):
                whole += prior[level] * ratios[left, level] * ratios[right, level]
            scale = np.float32(1) / (kept * whole + cut)
            p_cut[node] = cut * scale
            for level in range(N_LEVELS):
                ratio = ratios[left, level] * ratios[right, level] * scale
                ratios[node, level] = ratio if ratio > _NEGLIGIBLE else np.float32(0)
        above[-1, 3] = 1
        for node in range(len(ratios) - 1, n_spots - 1, -1):
            first, second, third, reached = above[node, 0], above[node, 1], above[node, 2], above[node, 3]
            if reached > 0:
                a, b, c = _summarise(summaries, ratios, node)
                share = reached * kept
                first, second, third = first + share * a, second + share * b, third + share * c
                for level in range(N_LEVELS):
                    pieces[level] += share * ratios[node, level]
                reached = reached * p_cut[node] if reached * p_cut[node] > 1e-4 else np.float32(0)
            for side in range(2):
                child = tree[node - n_spots, side]
                above[child, 0], above[child, 1], above[child, 2], above[child, 3] = first, second, third, reached
        for spot in range(n_spots):
            for number in range(3):
                means[number, spot] += above[spot, number] + above[spot, 3] * own[spot, number]


@kernel(inline=True)
def _summarise(summaries: Array, ratios: Array, node: int) -> tuple[np.float32, np.float32, np.float32]:
    a = b = c = np.float32(0)
    for level in range(N_LEVELS):
        a += summaries[0, level] * ratios[node, level]
        b += summaries[1, level] * ratios[node, level]
        c += summaries[2, level] * ratios[node, level]
    return a, b, c


@kernel
def scan(trees: IntArray, log_ratios: Array) -> FloatArray:
    """Per spot, the best evidence of the nodes above it. A node that owes its evidence to one part is passed over.

    A node's evidence is its largest sum of a row of ``log_ratios``, less the price of the search. Under the null a
    likelihood ratio exceeds 1 / p with a probability of at most p. That probability is shared out among the rows, the
    trees and their nodes, these by size, so that no spot's evidence exceeds ``-log(p)`` but with probability p.
    """
    n_rows, n_spots = log_ratios.shape
    n_nodes = 2 * n_spots - 1
    sums, sizes = np.empty((n_nodes, n_rows)), np.ones(n_nodes)
    sums[:n_spots] = log_ratios.T
    best_below, own, evidence = np.zeros(n_nodes), np.empty(n_nodes), np.full(n_spots, -np.inf)
    for tree in trees:
        own[:] = -np.inf
        for node in range(n_spots, n_nodes):
            left, right, best = tree[node - n_spots, 0], tree[node - n_spots, 1], 0.0
            sizes[node] = sizes[left] + sizes[right]
            for row in range(n_rows):
                sums[node, row] = sums[left, row] + sums[right, row]
                best = max(best, sums[node, row])
            best_below[node] = max(best, best_below[left], best_below[right])
            if best > 1 and best >= best_below[node]:
                own[node] = best + np.log(sizes[node])
        price = np.log(n_rows * len(trees) * sizes[n_spots:].sum())
        for node in range(n_nodes - 1, n_spots - 1, -1):
            for side in range(2):
                own[tree[node - n_spots, side]] = max(own[tree[node - n_spots, side]], own[node])
        evidence = np.maximum(evidence, own[:n_spots] - price)
    return evidence
