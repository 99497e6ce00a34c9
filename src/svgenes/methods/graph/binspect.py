"""BinSpect, from Giotto."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from svgenes._space.graphs import SLACK, delaunay_graph, edge_lengths, keep_edges, undirected
from svgenes._stats.centred import Centred
from svgenes._stats.quadratic import GraphForm, Sums
from svgenes._types import Block, Columns, FloatArray, Graph, IntArray
from svgenes.methods import Info, Section, register, status_where
from svgenes.methods.graph._autocorrelation import Autocorrelation, Neighborhoods
from svgenes.methods.graph._fisher import symmetric_fisher_test
from svgenes.methods.graph._levels import best_split
from svgenes.methods.graph._values import Values, distinct_values, mapped


@register
@dataclass(frozen=True, kw_only=True)
class BinSpect(Autocorrelation):
    r"""BinSpect: with each spot labelled high or low, do edges join like with like?

    Every edge is counted in both directions into a two-by-two table of its ends' labels. ``score`` is the published
    :math:`-\ln p \times` odds ratio from Fisher's two-sided test of that table, and ``effect`` the correlation between
    the labels at the two ends of an edge. The p-value is the upper tail of the labels' autocorrelation under shuffling.

    Parameters
    ----------
    binarization
        ``"kmeans"`` splits a gene's log-normalised values into the two tightest groups; ``"rank"`` takes the highest.
    high_share
        The share of spots that ``"rank"`` labels high. Tied spots go together, by their mean rank.
    max_distance
        Build the Delaunay graph without edges longer than this, in the unit of the coordinates. By default it is the
        stored graph, or else the limit is the upper whisker of the edges' lengths.
    """

    binarization: Literal["kmeans", "rank"] = "kmeans"
    high_share: float = 0.3
    max_distance: float | None = None

    info: ClassVar[Info] = Info(
        key="binspect",
        name="BinSpect",
        family="graph",
        test="dependence",
        null="The spots of high normalised expression are placed at random",
        citation="Dries et al. (2021), Genome Biology",
        effect="Correlation between neighbours' labels",
        graph=True,
        graph_options=("max_distance",),
        depth_lingers=True,
    )

    def __post_init__(self) -> None:
        self.require_choice("binarization", ("kmeans", "rank"))
        self.require_number("high_share", at_most=0.9)
        self.require_number("max_distance")
        if self.binarization == "kmeans" and self.high_share != BinSpect.high_share:
            raise ValueError("high_share needs binarization='rank'.")

    def published_graph(self, section: Section) -> Graph:
        graph = delaunay_graph(section.coords)
        lengths = edge_lengths(section.coords, graph)
        return keep_edges(graph, lengths <= SLACK * (self.max_distance or _upper_whisker(lengths)))

    def weighted(self, graph: Graph) -> Graph:
        return undirected(graph)

    def values(self, section: Section, block: Block) -> Values:
        block = section.normalised(block, total=6000)
        split = _two_means if self.binarization == "kmeans" else self._top_ranks
        return mapped(block, np.greater_equal, np.array([split(*gene) for gene in distinct_values(block)]))

    def _top_ranks(self, values: FloatArray, counts: IntArray) -> float:
        at_most = counts.cumsum()
        mean_rank = at_most[-1] - at_most + (counts + 1) / 2
        return values.min(where=mean_rank <= self.high_share * at_most[-1] + 1e-9, initial=np.inf)

    def statistic(self, form: GraphForm, sums: Sums, genes: Centred) -> FloatArray:
        both, high, _ = np.rint(form.shifted(sums, genes.mean))
        return (both * form.total - high**2) / np.maximum(high * (form.total - high), 1)

    def columns(self, state: Neighborhoods, sums: Sums, genes: Centred) -> Columns:
        form = state.form
        both, high, _ = form.shifted(sums, genes.mean)
        log_p, odds_ratio = symmetric_fisher_test(both, high, form.total)
        return {
            "score": 0 - log_p * odds_ratio,
            "log_pval": state.null.log_tail(sums.cross, genes),
            "effect": self.statistic(form, sums, genes),
            "odds_ratio": odds_ratio,
            "n_high": np.rint(genes.mean * form.n_spots),
            "pval_published": np.exp(log_p),
            "status": status_where((np.isnan(odds_ratio), "all connected spots have one label")),
        }


def _upper_whisker(lengths: FloatArray) -> float:
    """Tukey's, from his hinges. Spots that share a position say nothing of the spacing."""
    lower, upper = (np.median(half) for half in np.split(np.sort(lengths[lengths > 0]), 2))
    return upper + 1.5 * (upper - lower)


def _two_means(values: FloatArray, counts: IntArray) -> float:
    """The least value of the upper group, in the split with the least sum of squares within the two groups."""
    return values[best_split(values, counts) + 1] if len(values) > 1 else np.inf
