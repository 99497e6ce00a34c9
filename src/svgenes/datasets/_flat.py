"""The model in which a gene has no pattern of its own: it follows depth, and the cell types if they are given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from svgenes._engine.executor import map_blocks
from svgenes._matrix.matrix import is_on_disk
from svgenes._model.source import GeneSource, SectionData
from svgenes._read.study import Inputs
from svgenes._stats.blocks import gene_sums
from svgenes._types import Block, BoolArray, FloatArray, IntArray
from svgenes.datasets._counts import LEAST_DISPERSION, counts_in_chunks
from svgenes.datasets._parts import Part, consecutive, summed, summed_on_disk

_GREATEST_DISPERSION = 100.0
_RATE_STEPS = 200
_DENSE_BLOCK = 2**21


def blocks_of(source: GeneSource, wanted: BoolArray, n_rows: int) -> list[IntArray]:
    """The wanted genes that a section detects, in blocks that are small when dense."""
    genes = np.flatnonzero(wanted & (source.n_nonzero > 0))
    size = int(np.clip(_DENSE_BLOCK // n_rows, 1, 1024))
    return [genes[start : start + size] for start in range(0, len(genes), size)]


def sparse_dispersion(block: Block, cross: FloatArray, mean_squares: FloatArray) -> FloatArray:
    """Per gene by moments, from the sums over spots of count x mean and of the squared mean."""
    excess = gene_sums(block, block.data * (block.data - 1)) - 2 * cross + mean_squares
    return np.clip(excess / np.maximum(mean_squares, 1e-300), LEAST_DISPERSION, _GREATEST_DISPERSION)


@dataclass(frozen=True, eq=False)
class FlatModel:
    """One piece's fit."""

    #: Spots x cell types, and cell types x genes; their product is the mean.
    exposure: FloatArray
    rates: FloatArray
    dispersion: FloatArray

    def draw(self, rng: np.random.Generator, n_jobs: int) -> Iterator[Part]:
        """Spots x genes of counts."""
        shape = len(self.exposure), self.dispersion
        return consecutive(counts_in_chunks(lambda spots: self.exposure[spots] @ self.rates, *shape, rng, n_jobs))


def redraw_flat(study: Inputs, proportions: FloatArray | None, rng: np.random.Generator, n_jobs: int) -> Any:
    """New counts for the whole table, each piece from its own fit."""
    return redraw_pieces(study, lambda piece: fit_flat(piece, study, proportions, n_jobs).draw(rng, n_jobs))


def redraw_pieces(study: Inputs, redraw: Callable[[SectionData], Iterator[Part]]) -> Any:
    """Put each piece's new counts in their rows of the table. They are on disk if the user's own are."""
    pieces, layout = [piece for piece in study.pieces if piece.section.n_spots], study.layout
    parts = ((piece.section.rows[spots], counts) for piece in pieces for spots, counts in redraw(piece))
    return (summed_on_disk if is_on_disk(layout.table, layout.selection.layer) else summed)(parts, len(layout.used))


def _depth_of(piece: SectionData, study: Inputs) -> FloatArray:
    """The spots' totals, unless the test is given another depth: the user's, or one from before genes were dropped."""
    section = piece.section
    if section.totals is not None and piece.gene_totals is not None:
        return section.totals
    return study.matrix.summary.totals[section.rows] if section.depth_source == "none" else section.depth


def fit_flat(piece: SectionData, study: Inputs, proportions: FloatArray | None, n_jobs: int) -> FlatModel:
    """Give each gene a rate in each cell type of the table's ``proportions``, or a single one without them."""
    depth, wanted = _depth_of(piece, study), study.roles.finite
    shares = np.ones((len(depth), 1)) if proportions is None else proportions[piece.section.rows]
    if (is_unlabelled := np.isnan(shares[:, 0])).any():
        shares = np.c_[np.nan_to_num(shares), is_unlabelled]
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
    return FlatModel(exposure.astype(np.float32), rates, dispersion)
