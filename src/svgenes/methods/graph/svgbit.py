"""SVGbit."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.graphs import knn_graph
from svgenes._stats.blocks import dense_genes
from svgenes._stats.centred import Centred
from svgenes._types import Block, Columns, FloatArray, IntArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, register
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods._status import varying

_N_DRAWS = 999
_LEVEL = 0.05


@dataclass(frozen=True)
class _Neighborhoods:
    section: Section
    starts: IntArray
    neighbors: IntArray
    #: The numbers of values whose sums need a null distribution: every degree, and one less.
    sizes: IntArray
    #: Each spot's degree as an index into ``sizes``.
    size_of: IntArray
    #: Largest degree x draws: ranks of values, without repeats in a column.
    draws: IntArray


@register
@dataclass(frozen=True, kw_only=True)
class SVGbit(Method):
    r"""SVGbit: do a gene's hotspots lie next to each other?

    A hotspot (:math:`h_i = 1`) is a spot above the mean whose neighbours are too, with a local Moran p-value below
    0.05. With :math:`u = -\ln p`, the aggregation index is the mean over hotspots of

    .. math:: \sum_{j \in N(i)} h_j u_j \Big/ \sum_{j \in N(i)} u_j,

    or 0 without any. ``score`` is that index, and ``effect`` the share of spots that are hotspots. There is no test
    unless ``n_perms`` is given.

    Parameters
    ----------
    n_neighbors
        The number of nearest neighbours; 6 by default. Setting it overrides a stored graph, whose edges otherwise
        count equally, whatever their weights.
    """

    n_neighbors: int | None = None

    info: ClassVar[Info] = Info(
        key="svgbit",
        name="SVGbit",
        family="graph",
        test="ranking only",
        null="Normalised values are independent of position (with n_perms)",
        citation="Hong et al. (2023), Cell Death Discovery",
        effect="Share of spots that are hotspots",
        pvalues=False,
        graph=True,
        graph_options=("n_neighbors",),
    )

    def __post_init__(self) -> None:
        self.require_number("n_neighbors", whole=True)

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> _Neighborhoods:
        graph = section.graph
        if graph is None:
            graph = knn_graph(section.coords, self.n_neighbors or 6, section.n_jobs)
        degrees = np.diff(graph.indptr)
        sizes = np.union1d(degrees, np.maximum(degrees - 1, 0))
        rng = np.random.default_rng(section.seed)
        draws = np.stack([rng.choice(section.n_spots, sizes[-1], replace=False) for _ in range(_N_DRAWS)], axis=1)
        starts, neighbors = graph.indptr.astype(np.int64), graph.indices.astype(np.uint32)
        return _Neighborhoods(section, starts, neighbors, sizes, np.searchsorted(sizes, degrees), draws)

    def score(self, state: _Neighborhoods, block: Block) -> Columns:
        unmoved = np.arange(state.section.n_spots, dtype=np.int32)[None]
        block = state.section.normalised(block, total=1e4)
        index, n_hotspots = np.hstack([_aggregation(state, gene, unmoved) for gene in _centred(block)])
        return {
            "score": index,
            "effect": n_hotspots / state.section.n_spots,
            "n_hotspots": n_hotspots,
            "status": varying(Centred.of(block)),
        }

    def shuffled(self, state: _Neighborhoods, block: Block) -> ShuffledStatistic:
        values = _centred(state.section.normalised(block, total=1e4))
        return lambda genes, orders: np.array([_aggregation(state, values[gene], orders)[0] for gene in genes])


def _centred(block: Block) -> FloatArray:
    values = dense_genes(block)
    return values - values.mean(axis=1, keepdims=True)


def _aggregation(state: _Neighborhoods, values: FloatArray, orders: IntArray) -> FloatArray:
    """2 x orders: the index and the number of hotspots of one gene."""
    stop_if_interrupted()
    # Drawing by rank gives every order of the spots the same null sums.
    ranked = np.sort(values)
    sums = np.sort(np.vstack([np.zeros(_N_DRAWS), ranked[state.draws].cumsum(axis=0)])[state.sizes], axis=1)
    rounding = 1e-10 * (ranked[-1] - ranked[0])
    return _aggregate(values, orders, state.starts, state.neighbors, state.size_of, sums, rounding)


@kernel
def _aggregate(
    values: FloatArray,
    orders: IntArray,
    starts: IntArray,
    neighbors: IntArray,
    size_of: IntArray,
    sums: FloatArray,
    rounding: float,
) -> FloatArray:
    n_spots = len(values)
    found = np.zeros((2, len(orders)))
    z, lag, weight, is_hot = np.empty(n_spots), np.empty(n_spots), np.empty(n_spots), np.empty(n_spots, np.bool_)
    for k in range(len(orders)):
        for spot in range(n_spots):
            z[orders[k, spot]] = values[spot]
        for spot in range(n_spots):
            total = 0.0
            for edge in range(starts[spot], starts[spot + 1]):
                total += z[neighbors[edge]]
            lag[spot], weight[spot], is_hot[spot] = total, 0.0, False
            own = (starts[spot + 1] - starts[spot]) / n_spots
            # No sum further down the null can come out below the level.
            least = sums[size_of[spot], max(int(_N_DRAWS * (1 - _LEVEL - own)) - 1, 0)] - rounding
            if (min(z[spot], total) > rounding) & (total >= least):
                p = _local_p(sums, size_of[spot], own, z[spot], total, rounding)
                weight[spot], is_hot[spot] = -np.log(p), p < _LEVEL
        for spot in range(n_spots):
            if is_hot[spot]:
                hot = total = 0.0
                for edge in range(starts[spot], starts[spot + 1]):
                    other = neighbors[edge]
                    if weight[other] == 0:
                        own = (starts[other + 1] - starts[other]) / n_spots
                        weight[other] = -np.log(_local_p(sums, size_of[other], own, z[other], lag[other], rounding))
                    hot += weight[other] * is_hot[other]
                    total += weight[other]
                found[0, k] += hot / total
                found[1, k] += 1
        found[0, k] /= max(found[1, k], 1.0)
    return found


@kernel
def _local_p(sums: FloatArray, size: int, own: float, value: float, lag: float, rounding: float) -> float:
    """The folded p-value of a spot's lag. A share ``own`` of the draws hold the spot itself, and are taken out."""
    if own == 0:
        return 0.5
    lag += -rounding if value > 0 else rounding
    below = (_count_below(sums[size], lag) - own * _count_below(sums[size - 1], lag - value)) / (1 - own)
    return (max(min(below, _N_DRAWS - below), 0.0) + 1) / (_N_DRAWS + 1)


@kernel(inline=True)
def _count_below(ordered: FloatArray, value: float) -> int:
    first, length = 0, len(ordered)
    while length > 1:
        half = length // 2
        first += half * (ordered[first + half - 1] < value)
        length -= half
    return first + (ordered[first] < value)
