"""What a simulation takes from a real tissue."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from svgenes._engine.executor import map_blocks
from svgenes._model.source import SectionData
from svgenes._read.study import Inputs
from svgenes._runtime.jit import kernel
from svgenes._space.graphs import neighbor_graph
from svgenes._space.neighbors import nearest_neighbors
from svgenes._stats.blocks import dense_genes, entry_owners, gene_sums, kernel_arrays, with_values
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
    #: The neighbourhood that predicts best, and how far the prediction goes from the gene's mean towards its level.
    neighbourhood: IntArray
    slope: FloatArray


@dataclass(frozen=True, eq=False)
class _Smoother:
    """Predicts each site from its neighbours, with the neighbourhood and the shrinkage that do so best."""

    #: Sites x spots.
    pooling: sparse.csc_array
    depth: FloatArray
    #: For each neighbourhood, a row for each site lists the sites that have it as a neighbour.
    reached: list[Graph]

    @cached_property
    def _exposure(self) -> FloatArray:
        return self.pooling @ self.depth

    @cached_property
    def _reach(self) -> list[FloatArray]:
        return [self._exposure @ graph for graph in self.reached]

    def fit(self, block: Block) -> _Fit:
        """A site's level is the counts around it over those that a flat gene would have. All sums are of the levels."""
        exposure, mean = self._exposure, gene_sums(block) / self.depth.sum()
        weights = np.c_[exposure, self.pooling @ self.depth**2]
        (total, total_squares), pooled = weights.sum(axis=0), self.pooling @ block
        weighted = self.pooling @ with_values(block, block.data * self.depth[block.indices])
        candidates = []
        for graph, reach in zip(self.reached, self._reach):
            levels = _sums_around(pooled, graph)
            levels /= reach
            by_counts, by_weighted = (
                gene_sums(each, each.data * levels[entry_owners(each), each.indices]) / mean
                for each in (pooled, weighted)
            )
            first, second = (levels @ weights).T / mean, (np.square(levels, out=levels) @ weights).T / mean**2
            cross = by_counts / mean - first[0]
            slope = np.clip(cross / np.maximum(second[0] - 2 * first[0] + total, 1e-300), 0, 1)
            products = (1 - slope) * gene_sums(weighted) + slope * by_weighted
            squares = (1 - slope) ** 2 * total_squares + 2 * slope * (1 - slope) * first[1] + slope**2 * second[1]
            candidates.append([slope * cross, slope, products, squares])
        best = np.argmax([gain for gain, *_ in candidates], axis=0)
        gain, slope, products, squares = np.array(candidates)[best, :, np.arange(len(mean))].T
        variance = gene_sums(pooled, pooled.data**2 / exposure[pooled.indices]) / mean**2 - total
        dispersion = sparse_dispersion(block, mean * products, mean**2 * squares)
        return _Fit(mean, dispersion, gain / np.maximum(variance, 1e-12 * total), best, slope)

    def log_fold(self, block: Block) -> FloatArray:
        """Genes x sites, against the gene's mean. Here a site's own counts take part."""
        fit, pooled = self.fit(block), self.pooling @ block
        fold = dense_genes(pooled)
        for number, (graph, reach) in enumerate(zip(self.reached, self._reach)):
            own = np.flatnonzero(fit.neighbourhood == number)
            fold[own] = (fold[own] + _sums_around(pooled[:, own], graph)) / (reach + self._exposure)
        fold = 1 + fit.slope[:, None] * (fold / fit.mean[:, None] - 1)
        return np.log(np.maximum(fold, _LEAST_FOLD))


def _sums_around(block: Block, reached: Graph) -> FloatArray:
    """Genes x sites: the sum over each site's neighbours."""
    sums = np.zeros(block.shape[::-1])
    _hand_out(*kernel_arrays(block), reached.indptr, reached.indices, sums)
    return sums


@kernel
def _hand_out(
    starts: IntArray, sites: IntArray, values: FloatArray, firsts: IntArray, takers: IntArray, sums: FloatArray
) -> None:
    """From the non-zeros alone, which on Slide-seq takes a tenth of the time of a dense product."""
    for gene in range(len(sums)):
        row = sums[gene]
        for entry in range(starts[gene], starts[gene + 1]):
            for edge in range(firsts[sites[entry]], firsts[sites[entry] + 1]):
                row[takers[edge]] += values[entry]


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
        for section, columns, fit in self._map(_Smoother.fit, genes):
            means[section, columns], dispersion[section, columns] = fit.mean, fit.dispersion
            explained[section, columns] = fit.explained
        counts = means * np.bincount(self.sites.section[self.sites.of_spot], self.depth)[:, None]
        return means, (dispersion * counts).sum(axis=0) / np.maximum(counts.sum(axis=0), 1), explained.mean(axis=0)

    def patterns(self, genes: IntArray) -> Patterns:
        """The fitted patterns of these genes."""
        log_fold = np.zeros((len(self.sites.places), len(genes)), np.float32)
        for section, columns, values in self._map(_Smoother.log_fold, genes):
            log_fold[slice(*np.searchsorted(self.sites.section, [section, section + 1])), columns] = values.T
        nobody = np.full(len(genes), -1)
        names, length = np.full(len(genes), FITTED, object), np.full(len(genes), np.nan)
        return Patterns(names=names, log_fold=log_fold, length=length, domain=nobody, cell_type=nobody)

    def _map(self, step: Callable[[_Smoother, Block], Any], genes: IntArray) -> Iterator[tuple[int, IntArray, Any]]:
        wanted: BoolArray = np.isin(np.arange(len(self.study.genes)), genes) & self.study.roles.finite
        for section, (piece, smoother) in enumerate(zip(self._pieces, self._smoothers)):
            with piece.open() as source:
                blocks = blocks_of(source, wanted, 4 * smoother.pooling.shape[0])
                for block, fit in zip(blocks, map_blocks(partial(step, smoother), source, blocks, self.n_jobs)):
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
            reached = [neighbor_graph(nearest[:, :size]).T.tocsr() for size in _NEIGHBOURHOODS]
            pooling = sparse.csc_array((np.ones(len(site)), (site, np.arange(len(site)))), shape=(len(own), len(site)))
            smoothers.append(_Smoother(pooling, piece.section.depth, reached))
        return smoothers
