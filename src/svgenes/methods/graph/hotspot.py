"""Hotspot."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from scipy import sparse, special

from svgenes._runtime.jit import kernel
from svgenes._space.graphs import edge_lengths, knn_graph, row_normalised
from svgenes._stats.blocks import gene_sums, kernel_arrays
from svgenes._stats.centred import Centred
from svgenes._stats.tails import log_normal_tail
from svgenes._types import Block, Columns, FloatArray, Graph, IntArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, UntestableSectionError, register, status_where
from svgenes.methods.graph._autocorrelation import Neighborhoods, form_of

_DEPTH_BINS = 30


@dataclass(frozen=True, eq=False)
class _Bins:
    """Spots in bins of equal size by the logarithm of their depth."""

    #: Bins x spots.
    members: sparse.csr_array
    #: Spots x 2 and 2 x bins: their product takes a value per bin to its least-squares line, at each spot.
    line: FloatArray
    fit: FloatArray


@dataclass(frozen=True, eq=False)
class _State(Neighborhoods):
    model: str
    bins: _Bins | None


@register
@dataclass(frozen=True, kw_only=True)
class Hotspot(Method):
    r"""Hotspot: are neighbours' residuals from a model of depth alike?

    With :math:`z_i = (x_i - \mu_i) / \sigma_i` under the model, and weights :math:`A`,

    .. math:: G = z^\top A z, \qquad Z = G \Big/ \sqrt{\tfrac12 \textstyle\sum_{ij} (A_{ij} + A_{ji})^2}.

    ``score`` is :math:`Z` and ``effect`` the published autocorrelation :math:`C`. The p-value is the upper tail, under
    shuffling, of :math:`G` for the centred residuals.

    Parameters
    ----------
    model
        ``"danb"`` is a negative binomial whose mean is proportional to depth, ``"bernoulli"`` a logistic model of
        detection, ``"normal"`` a line of the log-normalised values on depth, and ``"none"`` only standardises them.
        By default counts get ``"danb"`` and other values ``"none"``.
    n_neighbors
        Build the graph from each spot to this many nearest others. By default it is the stored graph, or else 30.
    weighted
        Build that graph with weights that fall with distance as a Gaussian and sum to one for each spot.
    """

    model: Literal["danb", "bernoulli", "normal", "none"] | None = None
    n_neighbors: int | None = None
    weighted: bool | None = None

    info: ClassVar[Info] = Info(
        key="hotspot",
        name="Hotspot",
        family="graph",
        test="dependence",
        null="Residuals from a model of depth are independent of position",
        citation="DeTomaso and Yosef (2021), Cell Systems",
        effect="Autocorrelation of the residuals",
        graph=True,
        graph_options=("n_neighbors", "weighted"),
    )

    def __post_init__(self) -> None:
        self.require_choice("model", ("danb", "bernoulli", "normal", "none", None))
        self.require_number("n_neighbors", whole=True)
        self.require_choice("weighted", (True, False, None))

    def prepare(self, section: Section, survey: None) -> _State:
        model = self.model or ("danb" if section.is_counts else "none")
        if model in ("danb", "bernoulli") and not section.is_counts:
            raise UntestableSectionError(f"model={model!r} needs raw counts; name a layer that holds them")
        graph = section.graph
        form = section.once("form", lambda: form_of(self._published_graph(section) if graph is None else graph))
        null = section.once("null", form.null)
        return _State(section, form, null, model, _depth_bins(section.depth) if model == "bernoulli" else None)

    def _published_graph(self, section: Section) -> Graph:
        graph = knn_graph(section.coords, self.n_neighbors or 30, section.n_jobs)
        if not self.weighted:
            return graph
        distances = edge_lengths(section.coords, graph).reshape(section.n_spots, -1)
        width = distances[:, [(distances.shape[1] - 1) // 3]]
        graph.data = np.where(distances > 0, np.exp(-((distances / width) ** 2)), 1).ravel()
        return row_normalised(graph)

    def describe(self, state: _State) -> dict[str, str | float | FloatArray]:
        return {"model": state.model}

    def block_size(self, section: Section) -> int:
        # The graph is read once per block, and its genes fill the vector lanes.
        return int(np.clip(2**24 // section.n_spots, 4, 128))

    def score(self, state: _State, block: Block) -> Columns:
        residuals = _residuals(state, block)
        genes = Centred.of_dense(residuals)
        centred = state.form.dense_sums(residuals, genes.mean)
        published = state.form.shifted(centred, genes.mean)
        z = published.cross / np.sqrt(state.form.edge_squares)
        everywhere = (state.model == "bernoulli") & (np.diff(block.indptr) == block.shape[0])
        return {
            "score": z,
            "log_pval": state.null.log_tail(centred.cross, genes),
            "effect": published.cross / published.squares,
            "pval_published": np.exp(log_normal_tail(z)),
            "status": status_where(
                (everywhere, "detected in every spot"),
                (genes.squares <= 1e-16 * genes.n_spots, "no residual variance"),
            ),
        }

    def shuffled(self, state: _State, block: Block) -> ShuffledStatistic:
        residuals = _residuals(state, block)
        mean = residuals.mean(axis=0)

        def statistic(genes: IntArray, orders: IntArray) -> FloatArray:
            chosen = residuals.take(genes, axis=1)
            moved, found = np.empty_like(chosen), np.empty((len(genes), len(orders)))
            for column, order in zip(found.T, orders):
                moved[order] = chosen
                column[:] = state.form.dense_sums(moved, mean[genes]).cross
            return found

        return statistic


def _residuals(state: _State, block: Block) -> FloatArray:
    """Spots x genes, standardised under the model."""
    section = state.section
    if state.model == "danb":
        return _negative_binomial_residuals(section.depth, block)
    if state.bins is not None:
        return _bernoulli_residuals(state.bins, block)
    values = section.normalised(block).toarray(order="C")
    scale = np.abs(values).max(axis=0)
    values -= values.mean(axis=0)
    depth = section.depth - section.depth.mean()
    if state.model == "normal" and np.ptp(depth) > 0:
        values -= np.outer(depth, depth @ values / (depth @ depth))
    deviation = np.sqrt(np.einsum("ij,ij->j", values, values) / len(values))
    values *= np.where(deviation > 1e-12 * scale, 1 / deviation, 0)
    return values


def _negative_binomial_residuals(depth: FloatArray, block: Block) -> FloatArray:
    totals = gene_sums(block)
    rate = totals / depth.sum()
    mean_squares = rate**2 * (depth @ depth)
    excess = gene_sums(block, block.data**2) - 2 * rate * (depth @ block) + mean_squares - totals
    dispersion = np.where(excess < 0, 1e-9, np.minimum(excess / mean_squares, 1e10))
    return _pearson_residuals(*kernel_arrays(block), np.array(depth, float), rate, dispersion)


@kernel
def _pearson_residuals(
    starts: IntArray, spots: IntArray, counts: FloatArray, depth: FloatArray, rate: FloatArray, dispersion: FloatArray
) -> FloatArray:
    residuals = np.empty((len(depth), len(rate)))
    for spot in range(len(depth)):
        for gene in range(len(rate)):
            mean = depth[spot] * rate[gene]
            residuals[spot, gene] = -np.sqrt(mean / (1 + mean * dispersion[gene]))
    for gene in range(len(rate)):
        for entry in range(starts[gene], starts[gene + 1]):
            residuals[spots[entry], gene] *= 1 - counts[entry] / (depth[spots[entry]] * rate[gene])
    return residuals


def _depth_bins(depth: FloatArray) -> _Bins:
    level = np.log10(depth / depth[0])
    edges = np.unique(np.quantile(level, np.linspace(0, 1, _DEPTH_BINS + 1)))
    middles = (edges[:-1] + edges[1:]) / 2 if len(edges) > 1 else edges
    bins, spots = np.maximum(np.searchsorted(edges, level) - 1, 0), np.arange(len(depth))
    members = sparse.csr_array((np.ones(len(depth)), (bins, spots)), shape=(len(middles), len(depth)))
    fit = np.linalg.pinv(np.c_[np.ones(len(middles)), middles - middles.mean()])
    return _Bins(members, np.c_[np.ones(len(depth)), level - middles.mean()], fit)


def _bernoulli_residuals(bins: _Bins, block: Block) -> FloatArray:
    detected = block.astype(bool)
    share = ((bins.members @ detected).toarray() + 1) / (bins.members.sum(axis=1)[:, None] + 2)
    root_odds = np.exp(bins.line @ (bins.fit @ special.logit(share)) / 2)
    return np.where(detected.toarray(order="C"), 1 / root_odds, -root_odds)
