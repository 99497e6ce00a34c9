"""What a simulation takes from a real tissue."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from svgenes._engine.executor import map_blocks
from svgenes._model.source import SectionData
from svgenes._read.study import Inputs
from svgenes._space.graphs import neighbor_graph
from svgenes._space.neighbors import nearest_neighbors
from svgenes._stats.blocks import gene_sums, with_values
from svgenes._types import Block, BoolArray, FloatArray, Graph, IntArray
from svgenes.datasets._flat import blocks_of, sparse_dispersion
from svgenes.datasets._patterns import Patterns
from svgenes.datasets._tissue import Sites, sites_of

FITTED = "fitted"
_NEIGHBOURHOODS = (6, 18, 60)
_LEAST_FOLD = 0.05


@dataclass(frozen=True, eq=False)
class _Fit:
    mean: FloatArray
    dispersion: FloatArray
    #: The share of the variance that the neighbours predict.
    explained: FloatArray
    #: Sites x genes, against the gene's mean.
    fold: FloatArray


@dataclass(frozen=True, eq=False)
class _Smoother:
    """Predicts each site from its neighbours, with the neighbourhood and the shrinkage that do so best."""

    #: Sites x spots.
    pooling: Graph
    depth: FloatArray
    neighbourhoods: list[Graph]

    def fit(self, block: Block) -> _Fit:
        mean = gene_sums(block) / self.depth.sum()
        exposure = (self.pooling @ self.depth)[:, None]
        residuals = (self.pooling @ block).toarray(order="C") / mean - exposure
        best, held_out, fold = np.zeros(len(mean)), np.ones_like(residuals), np.ones_like(residuals)
        for near in self.neighbourhoods:
            around, reach = near @ residuals, near @ exposure
            predicted = around / reach
            cross, squares = (np.einsum("sg,sg->g", predicted, other) for other in (residuals, predicted * exposure))
            slope = np.clip(cross / np.maximum(squares, 1e-300), 0, 1)
            better = np.flatnonzero((gain := slope * cross) > best)
            best[better] = gain[better]
            held_out[:, better] = 1 + slope[better] * predicted[:, better]
            fold[:, better] = 1 + slope[better] * (around[:, better] + residuals[:, better]) / (reach + exposure)

        weighted = self.pooling @ with_values(block, block.data * self.depth[block.indices])
        cross = mean * weighted.multiply(held_out).sum(axis=0)
        dispersion = sparse_dispersion(block, cross, mean**2 * ((self.pooling @ self.depth**2) @ held_out**2))
        total = np.einsum("sg,sg->g", residuals, residuals / exposure)
        return _Fit(mean, dispersion, best / np.maximum(total, 1e-300), np.maximum(fold, _LEAST_FOLD))


@dataclass(frozen=True, eq=False)
class Template:
    """A real tissue, read; its spots are those that have counts, in the table's order."""

    study: Inputs
    n_jobs: int

    @cached_property
    def _pieces(self) -> list[SectionData]:
        return [piece for piece in self.study.pieces if piece.section.n_spots]

    @cached_property
    def rows(self) -> IntArray:
        """The rows of the table that are simulated."""
        return np.sort(np.concatenate([piece.section.rows for piece in self._pieces]))

    @cached_property
    def sites(self) -> Sites:
        """Where patterns are fitted."""
        section = np.empty(len(self.rows), np.int64)
        for number, piece in enumerate(self._pieces):
            section[np.searchsorted(self.rows, piece.section.rows)] = number
        return sites_of(self.study.layout.coords_of(self.rows), section)

    @property
    def depth(self) -> FloatArray:
        """The spots' total counts."""
        return self.study.matrix.summary.totals[self.rows]

    def describe(self, genes: IntArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Sections x genes of counts per unit of depth; and per gene its dispersion and how patterned it is."""
        means = np.zeros((len(self._pieces), len(genes)))
        dispersion, explained = np.zeros_like(means), np.zeros_like(means)
        for section, columns, fit in self._fits(genes):
            means[section, columns], dispersion[section, columns] = fit.mean, fit.dispersion
            explained[section, columns] = fit.explained
        counts = means * np.bincount(self.sites.section[self.sites.of_spot], self.depth)[:, None]
        return means, (dispersion * counts).sum(axis=0) / np.maximum(counts.sum(axis=0), 1), explained.mean(axis=0)

    def patterns(self, genes: IntArray) -> Patterns:
        """The fitted patterns of these genes."""
        log_fold = np.zeros((len(self.sites.places), len(genes)), np.float32)
        for section, columns, fit in self._fits(genes):
            log_fold[np.ix_(self.sites.section == section, columns)] = np.log(fit.fold)
        nobody = np.full(len(genes), -1)
        names, length = np.full(len(genes), FITTED, object), np.full(len(genes), np.nan)
        return Patterns(names=names, log_fold=log_fold, length=length, domain=nobody, cell_type=nobody)

    def _fits(self, genes: IntArray) -> Iterator[tuple[int, IntArray, _Fit]]:
        wanted: BoolArray = np.isin(np.arange(len(self.study.genes)), genes) & self.study.roles.finite
        for section, (piece, smoother) in enumerate(zip(self._pieces, self._smoothers)):
            with piece.open() as source:
                blocks = blocks_of(source, wanted, 8 * smoother.pooling.shape[0])
                for block, fit in zip(blocks, map_blocks(smoother.fit, source, blocks, self.n_jobs)):
                    yield section, np.searchsorted(genes, block), fit

    @cached_property
    def _smoothers(self) -> list[_Smoother]:
        smoothers = []
        for number, piece in enumerate(self._pieces):
            own = np.flatnonzero(self.sites.section == number)
            if len(own) < 2:
                raise ValueError(f"The template's section {piece.library!r} has a single spot; leave it out.")
            site = self.sites.of_spot[np.searchsorted(self.rows, piece.section.rows)] - own[0]
            nearest = nearest_neighbors(self.sites.places[own], max(_NEIGHBOURHOODS), self.n_jobs)
            neighbourhoods = [neighbor_graph(nearest[:, :size]) for size in _NEIGHBOURHOODS]
            pooling = sparse.csr_array((np.ones(len(site)), (site, np.arange(len(site)))), shape=(len(own), len(site)))
            smoothers.append(_Smoother(pooling, piece.section.depth, neighbourhoods))
        return smoothers
