"""SpaGene."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from svgenes._space.graphs import knn_graph, require_few_edges
from svgenes._stats.tails import log_normal_tail
from svgenes._types import Block, Columns, FloatArray, Graph, IntArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, UntestableSectionError, register
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods.graph._high_sets import EdgeCount, WeightedDegrees
from svgenes.methods.graph._pooled import Pooled

_SMALLEST_SET = 50
#: The sparse variant's graphs have about a thousand edges for each of this many spots, so more spots are pooled.
_MOST_SPARSE_NODES = 50_000


@dataclass(frozen=True, eq=False)
class _Tests:
    section: Section
    nodes: Pooled
    #: One for each size of the high set, smallest first.
    by_size: list[EdgeCount | WeightedDegrees]

    def assign(self, block: Block) -> Iterator[tuple[EdgeCount | WeightedDegrees, IntArray, Block]]:
        """Each test that is needed, with its genes and their normalised values."""
        block = self.nodes.means(self.section.normalised(block, log=False))
        chosen = np.searchsorted([test.n_high for test in self.by_size[1:]], np.diff(block.indptr))
        for number in np.unique(chosen):
            genes = np.flatnonzero(chosen == number)
            yield self.by_size[number], genes, block if len(genes) == block.shape[1] else block[:, genes]


@register
@dataclass(frozen=True, kw_only=True)
class SpaGene(Method):
    r"""SpaGene: are the spots of highest expression each other's neighbours?

    The high set is the :math:`m` spots with the highest normalised values, and :math:`E` the number of edges within it.
    Spots that tie for the last places share them, which gives the mean of :math:`E` over the published random choice.
    ``score`` is :math:`E / m`, the high neighbours of a high spot; the published distance is :math:`2k - E / m`, with
    :math:`k` one more than the number of neighbours. ``effect`` is :math:`E` over its null mean, less one.

    With ``variant`` or ``degree_weights``, ``score`` is the standard score of minus the distance.

    Parameters
    ----------
    n_neighbors
        Build the graph from each spot to this many nearest others. By default it is the stored graph, or else 7.
    high_share
        The share of spots in the high set; 0.2 by default. For the sparse variant, roughly that of the largest set; 0.1
        by default.
    variant
        ``"sparse"`` has high sets of 50, 100, 200, ... spots, on graphs of its own with 1, 3, 6, 10, ... times
        :math:`k` from the largest set down. A gene takes the largest set that is smaller than its number of non-zeros,
        or else the smallest. Beyond 50,000 spots, small pools of equally many stand in for them.
    degree_weights
        Weights :math:`w_0, \ldots, w_{2k}`, or ``"linear"`` for :math:`w_j = 1/2 + j / 4k`. If a share :math:`f_j` of
        the high spots have :math:`j` edges to or from others, the distance is :math:`\sum_i \sum_{j \le i} w_j f_j`.
        Ties are then broken at random, and the p-value comes from permutations.
    """

    n_neighbors: int | None = None
    high_share: float | None = None
    variant: Literal["sparse"] | None = None
    degree_weights: Literal["linear"] | Sequence[float] | None = None

    info: ClassVar[Info] = Info(
        key="spagene",
        name="SpaGene",
        family="graph",
        test="dependence",
        null="The spots of highest normalised expression are placed at random",
        citation="Liu, Hsu and Shyr (2022), Genome Research",
        effect="Relative excess of edges among the high spots",
        graph=True,
        graph_options=("n_neighbors", "variant"),
        depth_lingers=True,
    )

    def __post_init__(self) -> None:
        self.require_number("n_neighbors", whole=True)
        self.require_number("high_share", at_most=0.9)
        self.require_choice("variant", ("sparse", None))
        if self.degree_weights is None or isinstance(self.degree_weights, str):
            self.require_choice("degree_weights", ("linear", None))
            return
        weights = np.asarray(self.degree_weights)
        if weights.ndim != 1 or weights.dtype.kind not in "iuf" or not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError("degree_weights must be 'linear' or a list of finite numbers, none of them negative.")
        if self.variant == "sparse":
            raise ValueError("variant='sparse' has several graphs, so degree_weights can only be 'linear'.")
        object.__setattr__(self, "degree_weights", tuple(weights.tolist()))

    @property
    def default_perms(self) -> int | None:
        return None if self.degree_weights is None else 9999

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> _Tests:
        nodes = Pooled.of(section, _MOST_SPARSE_NODES if self.variant else section.n_spots)
        sizes = self._sizes(nodes, section.n_jobs)
        return _Tests(section, nodes, [self._test(size, graph, section.seed) for size, graph in sizes])

    def _sizes(self, nodes: Pooled, n_jobs: int) -> Iterator[tuple[int, Graph]]:
        """Each size of the high set, with its graph."""
        n, k = len(nodes.coords), (self.n_neighbors or 7) + 1
        n_high = max(int((self.high_share or (0.1 if self.variant else 0.2)) * n + 1e-9), 2)
        if self.variant is None:
            yield n_high, knn_graph(nodes.coords, k - 1, n_jobs) if nodes.graph is None else nodes.graph
            return
        sizes = _SMALLEST_SET * 2 ** np.arange(round(np.log2(n_high / _SMALLEST_SET)) + 1)
        if not len(sizes) or sizes[-1] > n - 2:
            raise UntestableSectionError(f"variant='sparse' needs more spots for its high set of {_SMALLEST_SET}")
        counts = k * np.arange(1, len(sizes) + 1).cumsum()[::-1] - 1
        require_few_edges(n * int(counts.sum()), "ask for fewer neighbours, or leave out variant='sparse'")
        for size, count in zip(sizes.tolist(), counts.tolist()):
            yield size, knn_graph(nodes.coords, count, n_jobs)

    def _test(self, n_high: int, graph: Graph, seed: int) -> EdgeCount | WeightedDegrees:
        if self.degree_weights is None:
            return EdgeCount.of(n_high, graph)
        k = round(graph.nnz / graph.shape[0]) + 1
        weights = np.linspace(0.5, 1, 2 * k + 1) if self.degree_weights == "linear" else np.array(self.degree_weights)
        if len(weights) != 2 * k + 1:
            raise UntestableSectionError(f"degree_weights needs {2 * k + 1} values for {k - 1} neighbours")
        return WeightedDegrees(n_high, graph, weights.astype(float), seed)

    def score(self, state: _Tests, block: Block) -> Columns:
        parts, genes = [], []
        for test, own, values in state.assign(block):
            parts.append(test.columns(values) | {"n_high": np.full(len(own), test.n_high)})
            genes.append(own)
        order = np.argsort(np.concatenate(genes))
        columns = {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
        if self.variant or self.degree_weights is not None:
            columns["score"] = columns["z"]
        return columns | {"pval_published": np.exp(log_normal_tail(columns["z"]))}

    def shuffled(self, state: _Tests, block: Block) -> ShuffledStatistic:
        parts = [(own, test.shuffled(values)) for test, own, values in state.assign(block)]

        def statistic(genes: IntArray, orders: IntArray) -> FloatArray:
            found, n_nodes = np.empty((len(genes), len(orders))), len(state.nodes.coords)
            if n_nodes < orders.shape[1]:  # The pools move as wholes.
                orders = orders[orders < n_nodes].reshape(-1, n_nodes)
            for own, of_part in parts:
                if (is_own := np.isin(genes, own)).any():
                    found[is_own] = of_part(np.searchsorted(own, genes[is_own]), orders)
            return found

        return statistic
