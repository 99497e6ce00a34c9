"""Wilcoxon's rank-sum test for many sparse genes and many comparisons, from one sort."""

from dataclasses import dataclass

import numpy as np

from svgenes._stats.blocks import entry_owners
from svgenes._stats.tails import log_skewed_tail
from svgenes._stats.tally import tally
from svgenes._types import Block, BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class RankSums:
    """Genes x comparisons."""

    #: The standardised sum of midranks, with no correction for ties.
    z: FloatArray
    #: That the target is higher.
    log_p: FloatArray


def rank_sums(block: Block, labels: IntArray, target: BoolArray, control: BoolArray) -> RankSums:
    """Compare two sets of labels for each row of ``target`` and ``control``, which are comparisons x labels.

    The p-value uses the sum's exact variance and skewness under permutation. A sparse gene's sum moves in large steps,
    so half of the largest step is taken off first.
    """
    n_genes, n_labels = block.shape[1], target.shape[1]
    genes, sizes = entry_owners(block), np.bincount(labels, minlength=n_labels)
    # A row for each gene and distinct value; one more entry per gene makes the row of its zeros.
    values, rows = tally(np.r_[genes, np.arange(n_genes)], np.r_[block.data, np.zeros(n_genes)], n_genes)
    starts = np.searchsorted(values.gene, np.arange(n_genes))
    cells = rows[: len(genes)] * n_labels + labels[block.indices]
    table = np.bincount(cells, minlength=len(values.gene) * n_labels).reshape(-1, n_labels).astype(float)
    table[rows[len(genes) :]] += sizes - np.add.reduceat(table, starts)

    n_target, n_control = (target @ sizes).astype(float), (control @ sizes).astype(float)
    n = n_target + n_control
    ties = table @ (target | control).T
    centred = np.cumsum(ties, axis=0) - values.gene[:, None] * n - ties / 2 - n / 2
    excess = np.add.reduceat(table @ target.T * centred, starts)
    second, third = (np.add.reduceat(ties * centred**2 * factor, starts) for factor in (1, centred))

    variance = n_target * n_control / (n * (n - 1)) * second
    deviation = np.sqrt(np.maximum(variance, 1e-100))
    skewness = n_target * n_control * (n_control - n_target) / (n * (n - 1) * np.maximum(n - 2, 1)) * third
    half_step = (np.maximum.reduceat(ties, starts) + 1) / 4
    log_p = log_skewed_tail((excess - half_step) / deviation, skewness / deviation**3)
    return RankSums(excess / np.sqrt(n_target * n_control * (n + 1) / 12), np.where(variance > 0, log_p, 0))
