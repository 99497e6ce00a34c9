"""Chosen genes of all sections as one normalised matrix, and its principal components."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.blocks import gene_sums, with_values
from svgenes._types import Block, FloatArray
from svgenes.methods import Section

_CLIP = 4.0
_OVERSAMPLING = 15
# With few spots the last components are close to the noise, and take more steps to settle.
_POWER_STEPS, _FEW_SPOTS, _POWER_STEPS_IF_FEW = 4, 20_000, 10


@dataclass(frozen=True, eq=False)
class Expression:
    """Spots x genes, section after section. Each gene is centred within each section, without becoming dense."""

    blocks: Sequence[Block]

    @classmethod
    def of(cls, sections: Sequence[Section], counts: Sequence[Block], *, scaled: bool) -> "Expression":
        """Log-normalise, and with ``scaled`` give each gene unit variance and clip its outliers."""
        logged = cls([section.normalised(block) for section, block in zip(sections, counts)])
        if not scaled:
            return logged
        n_spots = sum(section.n_spots for section in sections)
        squares = [gene_sums(block, block.data**2) for block in logged.blocks]
        offsets = [block.shape[0] * mean**2 for block, mean in zip(logged.blocks, logged.means)]
        variance = (np.sum(squares, axis=0) - np.sum(offsets, axis=0)) / n_spots
        varies = variance > 1e-12 * np.sum(squares, axis=0) / n_spots
        scale = np.where(varies, 1 / np.sqrt(np.where(varies, variance, 1)), 0)
        blocks = []
        for block, mean in zip(logged.blocks, logged.means):
            lengths = np.diff(block.indptr)
            values = np.minimum(block.data * np.repeat(scale, lengths), np.repeat(_CLIP + mean * scale, lengths))
            blocks.append(with_values(block, values))
        return cls(blocks)

    @cached_property
    def means(self) -> list[FloatArray]:
        """Each section's gene means."""
        return [gene_sums(block) / block.shape[0] for block in self.blocks]

    def times(self, weights: FloatArray) -> list[FloatArray]:
        """Each section's spots x columns, from genes x columns of weights."""
        return [block @ weights - mean @ weights for block, mean in zip(self._by_spot, self.means)]

    @cached_property
    def _by_spot(self) -> list[sparse.csr_array]:
        # Products then touch each spot's row once, and only the genes' small array at random.
        return [block.tocsr() for block in self.blocks]

    def components(self, n_components: int, seed: int) -> list[FloatArray]:
        """Each section's scores on the joint principal components, by randomised subspace iteration."""
        n_genes = self.blocks[0].shape[1]
        axes = np.random.default_rng(seed).normal(size=(n_genes, min(n_components + _OVERSAMPLING, n_genes)))
        is_small = sum(block.shape[0] for block in self.blocks) < _FEW_SPOTS
        for _ in range(_POWER_STEPS_IF_FEW if is_small else _POWER_STEPS):
            stop_if_interrupted()
            axes = np.linalg.qr(sum(block.T @ scores for block, scores in zip(self._by_spot, self.times(axes))))[0]
        scores = self.times(axes)
        variance, rotation = np.linalg.eigh(sum(part.T @ part for part in scores))
        kept = np.flatnonzero(variance > 1e-10 * variance[-1])[::-1][:n_components]
        return [part @ rotation[:, kept] for part in scores]


def principal_axes(centred: FloatArray, n_axes: int) -> FloatArray:
    """Genes x principal axes of a dense, centred matrix. Approximate ones would move domains with the seed."""
    is_tall = centred.shape[0] >= centred.shape[1]
    products = centred.T @ centred if is_tall else centred @ centred.T
    size = len(products)
    vectors = linalg.eigh(products, subset_by_index=(max(size - n_axes, 0), size - 1))[1][:, ::-1]
    if is_tall:
        return vectors
    axes = centred.T @ vectors
    return axes / np.maximum(np.linalg.norm(axes, axis=0), 1e-20)
