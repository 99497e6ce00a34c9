"""Averaging over all the ways of cutting a tissue into pieces, each of which has one level.

A *tree* cuts the spots in two along a random line, and each part again, down to single spots. Under the prior, a node
is cut with probability ``_CUT``, and is otherwise one piece whose level is drawn from a short list. The posterior over
all partitions that a tree allows takes one pass up and one down. Averaging over trees removes their arbitrary lines.

Nodes are numbered with the spots first. Node ``n_spots + i`` has the children ``tree[i]``, which come before it.
"""

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import Array, FloatArray, IntArray

# An edge that crosses a node crosses each of its halves with about this probability.
_CUT = 0.7
# Smaller likelihood ratios cannot matter, and their products would be slow subnormal numbers.
_NEGLIGIBLE = np.float32(1e-15)
# A node that is this unlikely to be cut counts as one piece.
_UNLIKELY = 1e-3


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
    ratios = np.empty((2 * n_spots - 1, len(prior)), np.float32)
    ratios[:n_spots] = (likelihood / (weights @ likelihood)).T
    weighted = (summaries * prior).astype(np.float32)
    sums, pieces = np.zeros((n_spots, 4), np.float32), np.zeros(len(prior), np.float32)
    for tree in trees:
        _descend(tree, ratios, _ascend(tree, ratios, weights), weighted, sums, pieces)
    means = sums[:, :3].T + sums[:, 3] * (weighted @ ratios[:n_spots].T)
    return means.astype(float) / len(trees), prior * pieces / len(trees)


@kernel
def _ascend(tree: IntArray, ratios: Array, prior: Array) -> Array:
    """Return each node's probability of being cut, given that it is in no larger piece.

    Fill in ``ratios``: each node's likelihood as one piece of each level, over its likelihood under the whole prior.
    """
    cut, kept = np.float32(_CUT), np.float32(1 - _CUT)
    p_cut, joint = np.empty(len(tree), np.float32), np.empty_like(prior)
    for node in range(len(tree)):
        left, right, whole = tree[node, 0], tree[node, 1], np.float32(0)
        for level in range(len(prior)):
            joint[level] = ratios[left, level] * ratios[right, level]
            whole += prior[level] * joint[level]
        scale, own = np.float32(1) / (kept * whole + cut), len(tree) + 1 + node
        p_cut[node] = cut * scale
        for level in range(len(prior)):
            ratio = joint[level] * scale
            ratios[own, level] = ratio if ratio > _NEGLIGIBLE else np.float32(0)
    return p_cut


@kernel
def _descend(tree: IntArray, ratios: Array, p_cut: Array, weighted: Array, sums: Array, pieces: Array) -> None:
    """Add, for each spot, what the pieces above it give to the three means, and its probability of being in none."""
    n_spots = len(sums)
    above = np.empty((len(tree), 4), np.float32)
    above[-1, 0] = above[-1, 1] = above[-1, 2] = 0
    above[-1, 3] = 1
    for node in range(len(tree) - 1, -1, -1):
        first, second, third, reached = above[node, 0], above[node, 1], above[node, 2], above[node, 3]
        if reached > 0:
            is_last = p_cut[node] < 0.5 and reached * p_cut[node] < _UNLIKELY
            share = reached * np.float32(1 - _CUT) / (np.float32(1) - p_cut[node] if is_last else np.float32(1))
            a = b = c = np.float32(0)
            for level in range(len(pieces)):
                ratio = share * ratios[n_spots + node, level]
                a += weighted[0, level] * ratio
                b += weighted[1, level] * ratio
                c += weighted[2, level] * ratio
                pieces[level] += ratio
            first, second, third = first + a, second + b, third + c
            reached = np.float32(0) if is_last else reached * p_cut[node]
        for side in range(2):
            child = tree[node, side]
            for slot, value in enumerate((first, second, third, reached)):
                if child < n_spots:
                    sums[child, slot] += value
                else:
                    above[child - n_spots, slot] = value


def scan(trees: IntArray, log_ratios: Array) -> FloatArray:
    """Per spot, the best evidence of the nodes above it. A node that owes its evidence to one part is passed over.

    A node's evidence is its largest sum of a row of ``log_ratios``, less the price of the search. Under the null a
    likelihood ratio exceeds 1 / p with a probability of at most p. That probability is shared out among the rows, the
    trees and their nodes, these by size, so that no spot's evidence exceeds ``-log(p)`` but with probability p.
    """
    n_rows, n_spots = log_ratios.shape
    sums, sizes = np.empty((2 * n_spots - 1, n_rows)), np.ones(2 * n_spots - 1)
    sums[:n_spots] = log_ratios.T
    evidence = np.full(n_spots, -np.inf)
    for tree in trees:
        own = np.full(len(sizes), -np.inf)
        _scan_tree(tree, sums, sizes, own)
        np.maximum(evidence, own[:n_spots] - np.log(n_rows * len(trees) * sizes[n_spots:].sum()), out=evidence)
    return evidence


@kernel
def _scan_tree(tree: IntArray, sums: FloatArray, sizes: FloatArray, evidence: FloatArray) -> None:
    n_spots, best_below = len(tree) + 1, np.zeros(len(sizes))
    for node in range(n_spots, len(sizes)):
        left, right, best = tree[node - n_spots, 0], tree[node - n_spots, 1], 0.0
        sizes[node] = sizes[left] + sizes[right]
        for row in range(sums.shape[1]):
            sums[node, row] = sums[left, row] + sums[right, row]
            best = max(best, sums[node, row])
        best_below[node] = max(best, best_below[left], best_below[right])
        if best > 1 and best >= best_below[node]:
            evidence[node] = best + np.log(sizes[node])
    for node in range(len(sizes) - 1, n_spots - 1, -1):
        for side in range(2):
            child = tree[node - n_spots, side]
            evidence[child] = max(evidence[child], evidence[node])
