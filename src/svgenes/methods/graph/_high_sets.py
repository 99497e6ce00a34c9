"""SpaGene's two scores of a gene's high set, for one size of that set and one graph."""

from dataclasses import dataclass
from zlib import crc32

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.blocks import dense_genes, kernel_arrays
from svgenes._stats.centred import Centred
from svgenes._stats.quadratic import GraphForm, Null, Sums
from svgenes._types import Block, Columns, FloatArray, Graph, IntArray
from svgenes.methods import ShuffledStatistic, UntestableSectionError
from svgenes.methods._status import varying
from svgenes.methods.graph._autocorrelation import form_of
from svgenes.methods.graph._values import Values, distinct_values, mapped

_N_RANDOM_SETS = 500


@dataclass(frozen=True, eq=False)
class EdgeCount:
    """The number of edges within the high set. Tied spots share their places, and the null needs no shuffles."""

    n_high: int
    form: GraphForm
    null: Null

    @classmethod
    def of(cls, n_high: int, graph: Graph) -> "EdgeCount":
        """Edges count by their weights."""
        form = form_of(graph)
        return cls(n_high, form, form.null())

    def columns(self, block: Block) -> Columns:
        """The results for normalised genes."""
        form, values = self.form, _membership(block, self.n_high)
        genes, sums = Centred.of(*values), form.sums(values.block)
        _, two, three, four = np.cumprod((self.n_high - np.arange(4)) / (form.n_spots - np.arange(4)))
        s0, s1, s2 = form.total, form.edge_squares, form.degree_squares
        mean = s0 * two
        variance = s1 * two + (s2 - 2 * s1) * three + (s0**2 - s2 + s1) * four - mean**2
        edges = self._edges(sums, genes)
        return {
            "status": varying(genes),
            "score": edges / self.n_high,
            "log_pval": self.null.log_tail(sums.cross, genes),
            "effect": edges / mean - 1,
            "distance": 2 * (s0 / form.n_spots + 1) - edges / self.n_high,
            "z": (edges - mean) / np.sqrt(variance),
        }

    def shuffled(self, block: Block) -> ShuffledStatistic:
        """The number of edges under other orders of the spots."""
        values = _membership(block, self.n_high)
        centred = Centred.of(*values)
        return lambda genes, orders: self._edges(self.form.sums(values.block[:, genes], orders), centred.column(genes))

    def _edges(self, sums: Sums, genes: Centred) -> FloatArray:
        form, n = self.form, self.form.n_spots
        # Tied spots compete for their places, so two of them are high together less often than their shares imply.
        competition = (self.n_high - self.n_high**2 / n - genes.squares) * form.total / (n * (n - 1))
        return form.uncentred(sums, genes.mean) - competition


class WeightedDegrees:
    """The weighted distribution of degrees within the high set. Ties are broken at random, and edges count equally."""

    def __init__(self, n_high: int, graph: Graph, weights: FloatArray, seed: int) -> None:
        form_of(graph)  # Refuses a graph on which all sets are alike.
        self.n_high, self.seed = n_high, seed
        self.starts, self.neighbors, _ = kernel_arrays(graph)
        # A degree enters each cumulative sum from its own on; one past the last weight enters none.
        self.costs = np.append(weights * np.arange(len(weights), 0, -1), 0)
        rng, n = np.random.default_rng(seed), graph.shape[0]
        self.mean_edges = graph.nnz * n_high * (n_high - 1) / (n * (n - 1))
        self.unmoved = np.arange(n, dtype=np.int32)[None]
        draws = [self._measure(rng.choice(n, n_high, replace=False), self.unmoved)[0] for _ in range(_N_RANDOM_SETS)]
        self.mean, self.sd = np.mean(draws), np.std(draws, ddof=1)
        if self.sd <= 1e-12 * self.mean:
            raise UntestableSectionError(f"degree_weights gives random sets of {n_high} spots all the same score")

    def columns(self, block: Block) -> Columns:
        """The results for normalised genes, without p-values."""
        values = _membership(block, self.n_high)
        distance, edges = np.hstack([self._measure(high, self.unmoved) for high in self._high_sets(values)])
        return {
            "status": varying(Centred.of(*values)),
            "effect": edges / self.mean_edges - 1,
            "distance": distance,
            "z": (self.mean - distance) / self.sd,
        }

    def shuffled(self, block: Block) -> ShuffledStatistic:
        """Minus the distance under other orders of the spots."""
        sets = self._high_sets(_membership(block, self.n_high))
        return lambda genes, orders: -np.array([self._measure(sets[gene], orders)[0] for gene in genes])

    def _high_sets(self, values: Values) -> list[IntArray]:
        sets = []
        for shares in dense_genes(values.block) + np.reshape(values.offset, (-1, 1)):
            is_sure = shares > 1 - 1e-12
            sure, tied = np.flatnonzero(is_sure), np.flatnonzero((shares > 0) & ~is_sure)
            # Seeded by the tied spots: a gene's draw then depends on no other, nor do sparse genes all share one.
            rng = np.random.default_rng([self.seed, crc32(tied.tobytes())])
            sets.append(np.r_[sure, rng.choice(tied, self.n_high - len(sure), replace=False)])
        return sets

    def _measure(self, high: IntArray, orders: IntArray) -> FloatArray:
        stop_if_interrupted()
        return _distance_and_edges(np.sort(high), orders, self.starts, self.neighbors, self.costs)


def _membership(block: Block, n_high: int) -> Values:
    """Each spot's chance to be in the high set, if ties are broken at random."""
    n_low = block.shape[0] - n_high
    # Per gene: the value at which the high set ends, the next higher one, and each tied spot's share of a place.
    cuts = np.empty((block.shape[1], 3))
    for cut, (values, counts) in zip(cuts, distinct_values(block)):
        at_most = counts.cumsum()
        last = at_most.searchsorted(n_low, side="right")
        above = values[last + 1] if last + 1 < len(values) else np.inf
        cut[:] = values[last], above, (at_most[last] - n_low) / counts[last]
    return mapped(block, lambda y, tied, above, share: np.where(y >= above, 1, share * (y >= tied)), *cuts.T)


@kernel
def _distance_and_edges(
    high: IntArray, orders: IntArray, starts: IntArray, neighbors: IntArray, costs: FloatArray
) -> FloatArray:
    """2 x orders: the mean cost of the high spots' degrees among themselves, in plus out, and their edges."""
    n_spots = len(starts) - 1
    found, is_high, degrees = np.zeros((2, len(orders))), np.zeros(n_spots, np.uint8), np.zeros(n_spots, np.int32)
    for k in range(len(orders)):
        order = orders[k]
        for spot in high:
            is_high[order[spot]], degrees[order[spot]] = 1, 0
        for spot in high:
            place, outgoing = order[spot], 0
            for edge in range(starts[place], starts[place + 1]):
                outgoing += is_high[neighbors[edge]]
                degrees[neighbors[edge]] += is_high[neighbors[edge]]
            degrees[place] += outgoing
            found[1, k] += outgoing
        for spot in high:
            found[0, k] += costs[min(degrees[order[spot]], len(costs) - 1)]
            is_high[order[spot]] = 0
        found[0, k] /= len(high)
    return found
