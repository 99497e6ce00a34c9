"""Shuffled statistics for methods that have nothing to reuse from one shuffle to the next."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods._base import ShuffledStatistic


def by_rescoring(statistic: Callable[[Block], FloatArray], block: Block) -> ShuffledStatistic:
    """Apply ``statistic`` to shuffled copies of a normalised block's genes, as if they were further genes."""
    n_spots = block.shape[0]
    most_columns = max(block.shape[1], min(2**21 // n_spots, 1024))

    def shuffled(genes: IntArray, orders: IntArray) -> FloatArray:
        chosen, size, found = block[:, genes], most_columns // len(genes), []
        for start in range(0, len(orders), size):
            stop_if_interrupted()
            spots = orders[start : start + size, chosen.indices]
            starts = np.r_[0, np.tile(np.diff(chosen.indptr), len(spots)).cumsum()].astype(np.int32)
            values = np.tile(chosen.data, len(spots))
            copies = sparse.csc_array((values, spots.ravel(), starts), shape=(n_spots, len(starts) - 1))
            copies.sort_indices()
            found.append(statistic(copies))
        return np.concatenate(found).reshape(len(orders), len(genes)).T

    return shuffled
