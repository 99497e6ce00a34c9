"""Labelled cells' counts as they would be if every cell of a type held the same share of foreign molecules.

Three things pass for a pattern, and are taken out in turn: the other types' profiles, the patterns and chance bursts of
neighbours of other types, and the bursts that a cell shares with neighbours of its own type.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from svgenes._space.graphs import keep_edges
from svgenes._stats.blocks import entry_owners
from svgenes._types import FloatArray, Graph, IntArray
from svgenes.methods import Genes, Section
from svgenes.methods.cell_type._census import Census, Pools, numbered_blocks
from svgenes.methods.cell_type._contamination import Contamination
from svgenes.methods.cell_type._leak import RINGS
from svgenes.methods.cell_type._spillover import Levels, Spillover, nearest
from svgenes.methods.cell_type._unmixing import Unmixing

#: Up to this many cells x genes, every cell is tested by itself.
_MOST_ENTRIES = 4e7
#: A type keeps this many pools, or all its cells.
LEAST_POOLS = 2500
_MOST_NEIGHBORS = 16
_CHUNK_CELLS = 125_000
#: The least size factor, as a share of the total count.
LEAST_SIZE = 0.2


def pools_for(section: Section, cells: list[IntArray]) -> Pools:
    """Pool a large section's cells by four, or until about half the values are non-zero: cost follows those."""
    n_entries, n_cells = section.n_spots * section.n_genes, np.array([len(own) for own in cells])
    size = min(np.ceil(n_entries / _MOST_ENTRIES), max(4, n_entries / 2 / max(section.n_detected.sum(), 1)))
    return Pools.of(cells, np.maximum(n_cells // size, np.minimum(n_cells, LEAST_POOLS)).astype(int))


@dataclass(frozen=True, eq=False)
class OwnCounts:
    """What cleaning a gene needs. Rows are pools, which are single cells unless the section is large."""

    pools: Pools
    totals: FloatArray
    #: The totals that the steady genes imply.
    size: FloatArray
    #: Per type that could be unmixed: sources x directions, and pools x (1 + directions).
    loadings: dict[int, FloatArray]
    amounts: dict[int, FloatArray]
    #: Pools x pools: the share of a neighbour's counts that arrives, from other types and at most from the same.
    from_others: Graph
    from_alike: Graph
    #: Pools x types: the molecules that neighbours are expected to have sent, per molecule of the pool.
    received: Graph
    #: The share of its molecules that a cell loses.
    rate: float

    @classmethod
    def of(
        cls, section: Section, genes: Genes, types: IntArray, census: Census, spillover: Spillover, pools: Pools
    ) -> tuple["OwnCounts", FloatArray]:
        """Also returns each cell's contamination, which takes the same pass over the genes."""
        spans, unmixings = pools.spans, spillover.unmixings
        contamination = Contamination(spillover.sources.levels_from(census.patch_counts), types, census.totals)

        amounts = {type_: _blank(spans[type_], unmixing) for type_, unmixing in unmixings.items()}
        for positions, block in numbered_blocks(genes, census.reference):
            counts = pools.sums(block).astype(np.float32)
            for type_, unmixing in unmixings.items():
                amounts[type_] += counts[spans[type_]] @ unmixing.estimator[positions].astype(np.float32)
            contamination.add(positions, block)

        totals = np.bincount(pools.of_cell, census.totals)
        size = totals.copy()
        for type_, own in amounts.items():
            size[spans[type_]] = np.maximum(own[:, 0], LEAST_SIZE * totals[spans[type_]])
        loadings = {type_: unmixing.loadings for type_, unmixing in unmixings.items()}
        chunks = np.array_split(np.arange(len(types)), -(-len(types) // _CHUNK_CELLS))
        found = section.map(partial(_arrivals, spillover, types, census.totals, pools), chunks)
        arrivals, sent = sum(graph for graph, _ in found), np.concatenate([sent for _, sent in found])
        graphs = _by_kind(arrivals, pools, totals, spillover.leak.mixing.diagonal())
        return cls(pools, totals, size, loadings, amounts, *graphs, spillover.leak.common_rate), contamination.by_cell(
            sent
        )

    def _residuals(self, counts: FloatArray, levels: Levels) -> FloatArray:
        """Pools x genes: what neither the types' profiles nor the neighbours of other types explain."""
        residuals = counts.astype(np.float32, order="C")
        for type_, span in enumerate(self.pools.spans):
            if type_ in self.amounts:
                basis = np.c_[levels.observed[:, type_], levels.departures(type_) @ self.loadings[type_]]
                residuals[span] -= self.amounts[type_] @ basis.T.astype(np.float32)
            else:
                residuals[span] -= np.outer(self.totals[span], levels.observed[:, type_])
        # A neighbour's residual holds its own neighbours' in turn.
        return residuals - self.from_others @ (residuals - self.from_others @ residuals)

    def of_all_types(self, counts: FloatArray, levels: Levels) -> FloatArray:
        """Pools x genes of cleaned counts, with the type's mean and about its variance. Some are negative."""
        residuals, types = self._residuals(counts, levels), self.pools.types
        if self.from_alike.nnz:
            echo, starts = self.from_alike @ residuals, self.pools.starts[:-1]
            # Two cells' likeness comes half from each one's molecules in the other.
            share = np.add.reduceat(echo * residuals, starts) / np.add.reduceat(echo * echo, starts) / 2
            # Taking molecules back also leaves two neighbours of one cell alike, by the square of the rate.
            echo *= (np.clip(np.nan_to_num(share), 0, 1) + self.rate / 3)[types]
            residuals -= echo
        observed = levels.observed.T.astype(np.float32)
        if self.received.nnz:
            # Foreign molecules add noise where they land, and the test expects the same noise everywhere.
            pure = levels.pure.T.astype(np.float32)
            own = np.maximum(pure * levels.sources.mixing.diagonal()[:, None].astype(np.float32), observed / 4)
            residuals *= np.sqrt(observed[types] / (own[types] + self.received @ pure + 1e-30))
        residuals += self.size.astype(np.float32)[:, None] * observed[types]
        return residuals


def _blank(span: slice, unmixing: Unmixing) -> FloatArray:
    return np.zeros((span.stop - span.start, unmixing.basis.shape[1]), np.float32)


def _arrivals(
    spillover: Spillover, types: IntArray, totals: FloatArray, pools: Pools, cells: IntArray
) -> tuple[Graph, FloatArray]:
    """Pools x pools: the summed shares that these cells get of their neighbours; and their molecules of other types."""
    reach, n_pools = spillover.leak.reach, pools.starts[-1]
    # The farthest neighbours are too many to follow, and the next nearer ones stand in for them.
    outer = RINGS[: min(len(reach), _MOST_NEIGHBORS)] == RINGS[_MOST_NEIGHBORS - 1]
    reach = np.trim_zeros(reach[:_MOST_NEIGHBORS] + outer * reach[_MOST_NEIGHBORS:].sum() / max(outer.sum(), 1), "b")
    near = nearest(spillover.tree, cells, len(reach), 1)
    shares = spillover.leak.rates[types[cells, None], types[near]] * reach
    ends = pools.of_cell[cells].repeat(len(reach)), pools.of_cell[near].ravel()
    graph = sparse.csr_array((shares.astype(np.float32).ravel(), ends), shape=(n_pools, n_pools))
    graph.eliminate_zeros()
    return graph, np.vecdot(shares * (types[near] != types[cells, None]), totals[near])


def _by_kind(graph: Graph, pools: Pools, totals: FloatArray, own_share: FloatArray) -> tuple[Graph, Graph, Graph]:
    """The three graphs of ``OwnCounts``."""
    n_cells, types = np.bincount(pools.of_cell), pools.types
    rows, columns = entry_owners(graph, np.int32), graph.indices
    graph.data /= n_cells[columns]
    is_alike = types[rows] == types[columns]
    others, alike = keep_edges(graph, ~is_alike), keep_edges(graph, is_alike & (rows != columns))
    molecules = sparse.csr_array((totals, types, np.arange(len(types) + 1)))
    received = sparse.diags_array(1 / (totals + totals.mean() / 10)) @ others @ molecules
    # A neighbour shows only what it kept of its pattern.
    others.data /= own_share[types[others.indices]]
    return others, alike, received.astype(np.float32)
