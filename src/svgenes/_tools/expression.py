"""Chosen genes of all sections on one scale, and their principal components."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import linalg, sparse

from svgenes._runtime.threads import thread_map
from svgenes._stats.blocks import capped_above, gene_sums, with_values
from svgenes._tools.chosen import ChosenGenes
from svgenes._tools.saved_rows import Rows
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods import Section

_CLIP = 4.0
_OVERSAMPLING = 15
# With few spots the last components are close to the noise, and take more steps to settle.
_POWER_STEPS, _FEW_SPOTS, _POWER_STEPS_IF_FEW = 4, 20_000, 10
_CHUNK_SPOTS = 2**13


def logged(sections: Sequence[ChosenGenes]) -> list[ChosenGenes]:
    """Log-normalised."""
    return [each.changed(partial(_normalised, each.section)) for each in sections]


def _normalised(section: Section, block: Block, genes: IntArray) -> Block:
    return section.normalised(block)


def standardised(sections: Sequence[ChosenGenes]) -> list[ChosenGenes]:
    """Log-normalised, with unit variance within the sections and with outliers clipped. Zeros stay zero."""
    sections, sizes = logged(sections), np.array([each.section.n_spots for each in sections])
    moments = np.array([np.hstack(list(each.map(_sums_and_squares))) for each in sections])
    means, squares = moments[:, 0] / sizes[:, None], moments[:, 1].sum(axis=0) / sizes.sum()
    variance = squares - sizes @ means**2 / sizes.sum()
    varies = variance > 1e-12 * squares
    scale = np.where(varies, 1 / np.sqrt(np.where(varies, variance, 1)), 0)
    return [each.changed(partial(_scaled, each.genes, scale, mean)) for each, mean in zip(sections, means)]


def _sums_and_squares(block: Block) -> FloatArray:
    return np.array([gene_sums(block), gene_sums(block, block.data**2)])


def _scaled(chosen: IntArray, scale: FloatArray, mean: FloatArray, block: Block, genes: IntArray) -> Block:
    own = np.searchsorted(chosen, genes)
    block = with_values(block, block.data * np.repeat(scale[own], np.diff(block.indptr)))
    return capped_above(block, _CLIP + mean[own] * scale[own])


def components(sections: Sequence[ChosenGenes], n_components: int) -> list[FloatArray]:
    """Each section's scores on the joint principal components, by randomised subspace iteration."""
    n_genes, matrices = len(sections[0].genes), [_Centred(each.by_row(), each.section.n_jobs) for each in sections]
    axes = np.random.default_rng(sections[0].section.seed).normal(
        size=(n_genes, min(n_components + _OVERSAMPLING, n_genes))
    )
    is_small = sum(each.section.n_spots for each in sections) < _FEW_SPOTS
    # Axes that span all genes are exact from the start.
    n_steps = 0 if axes.shape[1] == n_genes else _POWER_STEPS_IF_FEW if is_small else _POWER_STEPS
    for _ in range(n_steps):
        axes = linalg.lu(sum(each.scatter_times(axes) for each in matrices), permute_l=True)[0]
    axes = np.linalg.qr(axes)[0]
    variance, rotation = np.linalg.eigh(axes.T @ sum(each.scatter_times(axes) for each in matrices))
    axes = axes @ rotation[:, np.flatnonzero(variance > 1e-10 * variance[-1])[::-1][:n_components]]
    # Left to itself an axis's sign follows rounding, and so would the domains of a method with random weights.
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])])
    return [each.times(axes) for each in matrices]


@dataclass(frozen=True, eq=False)
class _Centred:
    """A section's spots x genes, less each gene's mean, without becoming dense."""

    #: By spot, products touch each spot's row once, and only the genes' small array at random.
    values: Rows
    n_jobs: int

    def _map(self, function: Callable[[sparse.csr_array], FloatArray]) -> Iterator[FloatArray]:
        starts = range(0, self.values.shape[0], _CHUNK_SPOTS)
        return thread_map(lambda start: function(self.values[start : start + _CHUNK_SPOTS]), starts, self.n_jobs)

    @cached_property
    def _mean(self) -> FloatArray:
        return sum(self._map(lambda rows: rows.sum(axis=0)), np.zeros(())) / self.values.shape[0]

    def times(self, axes: FloatArray) -> FloatArray:
        centre = self._mean @ axes
        return np.vstack(list(self._map(lambda rows: rows @ axes - centre)))

    def scatter_times(self, axes: FloatArray) -> FloatArray:
        centre, axes = self._mean @ axes, np.ascontiguousarray(axes)
        return sum(self._map(lambda rows: rows.T @ (rows @ axes - centre)), np.zeros(()))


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
