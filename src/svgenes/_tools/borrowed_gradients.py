"""Gradients within a cell type that molecules from neighbouring cells would explain."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from scipy import sparse

from svgenes._engine.all_genes import gene_blocks
from svgenes._engine.executor import map_blocks
from svgenes._model.source import SectionData
from svgenes._space.neighbors import nearest_neighbors
from svgenes._tools.axis import N_BINS
from svgenes._tools.profiles import Profiles, ratio
from svgenes._types import Block, BoolArray, FloatArray, IntArray

_N_NEIGHBORS = 6
#: A cell with more foreign molecules than this would have got another label.
_MOST_FOREIGN = 0.45
#: A curve is borrowed if less than this share of its variance is left without them.
_LEAST_LEFT = 0.4


def borrowed(profiles: Profiles, pieces: Iterable[SectionData], bins: IntArray, genes: IntArray) -> BoolArray:
    """For these genes, whether a plausible rate of spill-over accounts for most of the curve.

    ``pieces`` hold the cells of all types. ``bins`` has each row's bin on the axis, and -1 for other types.
    """
    # Per bin: the depth of the type's cells; and that times the other types' counts, or depth, per depth around them.
    depth, foreign_depth, foreign = np.zeros(N_BINS), np.zeros(N_BINS), np.zeros((len(genes), N_BINS))
    for piece in pieces:
        section, own = piece.section, bins[piece.section.rows]
        if section.n_spots < 2 or not len(cells := np.flatnonzero(own >= 0)):
            continue
        near = nearest_neighbors(section.coords, _N_NEIGHBORS, section.n_jobs)[cells]
        weights = (own[near] < 0) * (section.depth[cells] / section.depth[near].sum(axis=1))[:, None]
        places = near.ravel(), own[cells].repeat(near.shape[1])
        to_bins = sparse.csc_array((weights.ravel(), places), shape=(section.n_spots, N_BINS))
        depth += np.bincount(own[cells], section.depth[cells], N_BINS)
        foreign_depth += section.depth @ to_bins
        with piece.open() as source:
            sums = map_blocks(partial(_by_bin, to_bins), source, gene_blocks(genes, 64), section.n_jobs)
            foreign += np.nan_to_num(np.vstack(list(sums)))

    curves, shares = np.nan_to_num(profiles.smoothed[0][genes]), profiles.depth[genes]
    shares = ratio(shares, shares.sum(axis=1, keepdims=True), 0)

    def product(first: FloatArray, second: FloatArray | float = 1) -> FloatArray:
        return (shares * first * second).sum(axis=1, keepdims=True)

    # Foreign molecules bring their own genes, and dilute the cell's.
    change = ratio(foreign - product(curves) * foreign_depth, depth, 0)
    curves, change = curves - product(curves), change - product(change)
    left = curves - np.clip(ratio(product(curves, change), product(change, change), 0), 0, _MOST_FOREIGN) * change
    return (product(left, left) < _LEAST_LEFT * product(curves, curves))[:, 0]


def _by_bin(to_bins: sparse.csc_array, block: Block) -> FloatArray:
    return (block.T @ to_bins).toarray()
