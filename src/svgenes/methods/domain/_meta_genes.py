"""SpaGCN's meta genes: sums and differences of a few genes that together outline a domain."""

import numpy as np

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._types import Block, BoolArray, FloatArray
from svgenes.methods.domain._rank_sums import rank_sums

_MIN_SPOTS = 5
_SIDES = np.eye(3, dtype=bool)


def meta_gene_weights(values: Block, inside: BoolArray, first: int, n_steps: int) -> FloatArray:
    """Each gene's whole-number weight.

    A step adds the gene that best tells the domain from the spots outside that the meta gene still takes for it, and
    subtracts the one that is highest in those spots.
    """
    weights = np.zeros(values.shape[1])
    weights[first] = 1
    meta_gene, contrast, n_confused = values @ weights, 0.0, len(inside)
    size = max(2**21 // len(inside), 1)
    for _ in range(n_steps):
        stop_if_interrupted()
        confused = ~inside & (meta_gene > meta_gene[inside].mean())
        if min(inside.sum(), confused.sum()) < _MIN_SPOTS or confused.sum() > n_confused:
            break
        sides = np.where(inside, 0, np.where(confused, 1, 2))
        blocks = (values[:, start : start + size] for start in range(0, len(weights), size))
        z = np.concatenate([rank_sums(block, sides, _SIDES[:1], _SIDES[1:2]).z[:, 0] for block in blocks])
        proposal = weights.copy()
        proposal[z.argmax()] += 1
        proposal[z.argmin()] -= 1
        meta_gene = values @ proposal
        new_contrast = meta_gene[inside].mean() - meta_gene[~inside].mean()
        if new_contrast < contrast:
            break
        weights, contrast, n_confused = proposal, new_contrast, confused.sum()
    return weights
