"""The model in which a gene has no pattern of its own: it follows depth, and the cell types if they are given."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from svgenes._engine.executor import map_blocks
from svgenes._model.source import GeneSource, SectionData
from svgenes._read.study import Inputs
from svgenes._stats.blocks import gene_sums
from svgenes._types import Block, BoolArray, FloatArray, IntArray
from svgenes.datasets._counts import LEAST_DISPERSION, draw_counts

_GREATEST_DISPERSION = 100.0
_RATE_STEPS = 200


def blocks_of(source: GeneSource, wanted: BoolArray, n_rows: int) -> list[IntArray]:
    """The wanted genes that a section detects, in blocks that are small when dense."""
    genes = np.flatnonzero(wanted & (source.n_nonzero > 0))
    size = int(np.clip(2**21 // n_rows, 1, 1024))
    return [genes[start : start + size] for start in range(0, len(genes), size)]


def sparse_dispersion(block: Block, cross: FloatArray, mean_squares: FloatArray) -> FloatArray:
    """Per gene by moments, from the sums over spots of count x mean and of the squared mean."""
    excess = gene_sums(block, block.data * (block.data - 1)) - 2 * cross + mean_squares
    return np.clip(excess / np.maximum(mean_squares, 1e-300), LEAST_DISPERSION, _GREATEST_DISPERSION)


@dataclass(frozen=True, eq=False)
class _FlatModel:
    #: Spots x cell types, and cell types x genes; their product is the mean.
    exposure: FloatArray
    rates: FloatArray
    dispersion: FloatArray

    def means_of(self, spots: slice) -> FloatArray:
        return self.exposure[spots] @ self.rates


def redraw_flat(
    study: Inputs, proportions: FloatArray | None, rng: np.random.Generator, n_jobs: int
) -> sparse.csr_matrix:
    """New counts for the whole table, each piece from its own fit. Rows outside the pieces are empty."""
    drawn = []
    for piece in study.pieces:
        rows = piece.section.rows
        if len(rows):
            shares = np.ones((len(rows), 1)) if proportions is None else proportions[rows]
            is_named = piece.section.depth_source == "column"
            depth = piece.section.depth if is_named else study.matrix.summary.totals[rows]
            model = _fit_flat(piece, depth, shares, study.roles.finite, n_jobs)
            drawn.append(draw_counts(model.means_of, len(rows), model.dispersion, rng, n_jobs))
    rows = np.concatenate([piece.section.rows for piece in study.pieces])
    source = np.full(len(study.layout.used), len(rows))
    source[rows] = np.arange(len(rows))
    return sparse.vstack([*drawn, sparse.csr_matrix((1, len(study.genes)), dtype=np.float32)], format="csr")[source]


def _fit_flat(piece: SectionData, depth: FloatArray, shares: FloatArray, wanted: BoolArray, n_jobs: int) -> _FlatModel:
    exposure = depth[:, None] * shares
    gram, squares = shares.T @ exposure, exposure.T @ exposure
    is_mixed = np.count_nonzero(gram) > np.count_nonzero(gram.diagonal())

    def fit(block: Block) -> tuple[FloatArray, FloatArray]:
        # Non-negative least squares weighted by 1 / depth; with labels, the first step gives each type's mean.
        sums = (block.T @ shares).T
        rates = np.ones_like(sums)
        for _ in range(_RATE_STEPS if is_mixed else 1):
            rates *= sums / np.maximum(gram @ rates, 1e-300)
        cross = ((block.T @ exposure).T * rates).sum(axis=0)
        return rates, sparse_dispersion(block, cross, (squares @ rates * rates).sum(axis=0))

    rates, dispersion = np.zeros((shares.shape[1], len(wanted)), np.float32), np.zeros(len(wanted))
    with piece.open() as source:
        blocks = blocks_of(source, wanted, len(shares))
        for genes, fitted in zip(blocks, map_blocks(fit, source, blocks, n_jobs)):
            rates[:, genes], dispersion[genes] = fitted
    return _FlatModel(exposure.astype(np.float32), rates, dispersion)
