"""MERINGUE."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import sparse

from svgenes._runtime.jit import kernel
from svgenes._space.graphs import SLACK, delaunay_graph, edge_lengths, keep_edges, row_normalised
from svgenes._stats.blocks import kernel_arrays
from svgenes._stats.centred import Centred
from svgenes._stats.quadratic import GraphForm, Sums
from svgenes._stats.tails import log_normal_tail
from svgenes._types import Block, Columns, FloatArray, Graph, IntArray
from svgenes.methods import Info, Section, UntestableSectionError, register
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods.graph._autocorrelation import Autocorrelation, Neighborhoods, form_of, morans_i
from svgenes.methods.graph._values import Values

#: The normal quantile above which a spot's local test has p < 0.05.
_LOCAL_Z = 1.6448536269514722


@dataclass(frozen=True, eq=False)
class _Local(Neighborhoods):
    #: W by columns: the spots that have each spot as their neighbour.
    incoming: sparse.csc_array
    row_sums: FloatArray
    row_squares: FloatArray


@register
@dataclass(frozen=True, kw_only=True)
class Meringue(Autocorrelation):
    r"""MERINGUE: Moran's I on the Delaunay graph, kept only if enough spots drive it.

    With :math:`z` the counts per million less their mean, and :math:`W` the graph with rows that sum to one, ``score``
    and ``effect`` are Moran's :math:`I`. A spot drives the pattern if its local index,
    :math:`I_i = n z_i (Wz)_i / z^\top z`, has a normal p-value below 0.05 under Anselin's moments.

    Parameters
    ----------
    max_distance
        Build the Delaunay graph without edges longer than this, in the unit of the coordinates. By default it is the
        stored graph, or else the whole Delaunay graph.
    min_driving_share
        A gene is significant only if more than this share of the spots drive it. None turns the filter off.
    log
        Take the logarithm of one plus the counts per million. It needs raw counts.
    """

    max_distance: float | None = None
    min_driving_share: float | None = 0.05
    log: bool = False

    info: ClassVar[Info] = Info(
        key="meringue",
        name="MERINGUE",
        family="graph",
        test="dependence",
        null="Normalised expression is independent of position",
        citation="Miller et al. (2021), Genome Research",
        effect="Moran's I",
        graph=True,
        graph_options=("max_distance",),
    )

    def __post_init__(self) -> None:
        self.require_number("max_distance")
        if self.min_driving_share != 0:
            self.require_number("min_driving_share", at_most=1)
        self.require_choice("log", (True, False))

    def published_graph(self, section: Section) -> Graph:
        graph = delaunay_graph(section.coords)
        if self.max_distance is None:
            return graph
        return keep_edges(graph, edge_lengths(section.coords, graph) <= SLACK * self.max_distance)

    def weighted(self, graph: Graph) -> Graph:
        return row_normalised(graph)

    def prepare(self, section: Section, survey: None) -> _Local:
        if self.log and not section.is_counts:
            raise UntestableSectionError("log=True needs raw counts, as other values are used as given")
        return self._geometry(section, survey)

    @shared_by_both_runs
    def _geometry(self, section: Section, survey: None) -> _Local:
        graph = self.graph(section)
        form = form_of(graph)
        return _Local(section, form, form.null(), graph.tocsc(), graph.sum(axis=1), graph.power(2).sum(axis=1))

    def values(self, section: Section, block: Block) -> Values:
        return Values(section.normalised(block, total=1e6, log=self.log))

    def statistic(self, form: GraphForm, sums: Sums, genes: Centred) -> FloatArray:
        return morans_i(form, sums, genes)

    def columns(self, state: Neighborhoods, sums: Sums, genes: Centred) -> Columns:
        index, z = morans_i(state.form, sums, genes), state.null.standardised(sums.cross, genes)
        return {
            "score": index,
            "log_pval": state.null.log_tail(sums.cross, genes),
            "effect": index,
            "I": index,
            "z": z,
            "pval_published": np.exp(log_normal_tail(z)),
        }

    def score(self, state: _Local, block: Block) -> Columns:
        values = self.values(state.section, block).block
        genes = Centred.of(values)
        summaries = genes.mean, genes.squares, genes.kurtosis
        arrays = *kernel_arrays(values), *kernel_arrays(state.incoming)
        share = _driving_share(*arrays, state.row_sums, state.row_squares, *summaries)
        passes = {} if self.min_driving_share is None else {"passes": share > self.min_driving_share}
        return super().score(state, block) | {"driving_share": share} | passes


@kernel
def _driving_share(
    starts: IntArray,
    spots: IntArray,
    values: FloatArray,
    edge_starts: IntArray,
    sources: IntArray,
    weights: FloatArray,
    row_sums: FloatArray,
    row_squares: FloatArray,
    means: FloatArray,
    squares: FloatArray,
    kurtoses: FloatArray,
) -> FloatArray:
    n = len(row_sums)
    shares, own, lag = np.empty(len(means)), np.zeros(n), np.zeros(n)
    for gene in range(len(means)):
        for entry in range(starts[gene], starts[gene + 1]):
            spot = spots[entry]
            own[spot] = values[entry]
            for edge in range(edge_starts[spot], edge_starts[spot + 1]):
                lag[sources[edge]] += weights[edge] * values[entry]
        mean, scale = means[gene], n / squares[gene]
        by_edge, by_pair = (n - kurtoses[gene]) / (n - 1), (2 * kurtoses[gene] - n) / ((n - 1) * (n - 2))
        n_driving = 0
        for i in range(n):
            expected = -row_sums[i] / (n - 1)
            excess = scale * (own[i] - mean) * (lag[i] - mean * row_sums[i]) - expected
            variance = by_edge * row_squares[i] + by_pair * (row_sums[i] ** 2 - row_squares[i]) - expected**2
            n_driving += (excess > 0) & (variance > 0) & (excess**2 > _LOCAL_Z**2 * variance)
            own[i] = lag[i] = 0.0
        shares[gene] = n_driving / n
    return shares
