"""BOOST-HMI."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse, special

from svgenes._runtime.intrinsics import WIDTH
from svgenes._runtime.jit import kernel
from svgenes._space.graphs import neighbor_graph
from svgenes._space.neighbors import nearest_neighbors, neighbor_distances
from svgenes._stats.blocks import dense_genes
from svgenes._stats.kinds import Depths, Sorting
from svgenes._stats.panels import zero_panel
from svgenes._stats.quadratic import GraphForm
from svgenes._types import Block, Columns, FloatArray, Graph, IntArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, register
from svgenes.methods._fits import Read, Rows, best_fits
from svgenes.methods.kernel_free._boost import posterior_columns, shuffled_agreement
from svgenes.methods.kernel_free._hidden_ising import HiddenIsing
from svgenes.methods.kernel_free._hidden_states import fit_hidden_states
from svgenes.methods.kernel_free._two_states import fit_genes

#: The candidates for ln(high mean / low mean).
_LOG_RATIOS = np.array([0.25, 0.5, 1, 2, 4])
#: Each spot's total weight: that of a square array under the published decay, e^-1 from one spot to the next.
_TOTAL_WEIGHT = 3.0
#: Where the likelihood is computed; most closely around -0.85, at which the states begin to freeze.
_THETAS = np.array([-2, -1.55, -1.25, -1.05, -0.9, -0.78, -0.66, -0.52, -0.36, -0.18, 0, 0.18, 0.45, 0.85, 1.4, 2])
#: With more genes x spots than this, a linear approximation comes first. Genes whose score by it is high enough are
#: then swept at the thetas up to -0.5, for one or two ratios. The second of two runs sweeps only those near a call.
_FEW_VALUES = 2**23
_LEAST_SWEPT, _NEAR_CALL, _N_SWEPT_THETAS = 0.7, (0.5, 2.5), 8


@dataclass(frozen=True, eq=False)
class _Prior:
    #: In single precision.
    graph: Graph
    model: HiddenIsing
    depths: Depths
    is_large: bool
    purpose: str
    n_jobs: int


class _States(NamedTuple):
    """Some genes without space."""

    sorting: Sorting
    #: Genes x ratios: the log posterior weight at theta = 0.
    log_weights: FloatArray
    #: Ratios x kinds: the log odds of the high state.
    log_odds: FloatArray


@register
@dataclass(frozen=True, kw_only=True)
class BoostHMI(Method):
    r"""BOOST-HMI: do hidden high and low states cluster, given counts that are zero-inflated negative binomial?

    The states :math:`z` have the prior :math:`P(z) \propto \exp(\theta \sum_{i<j} w_{ij} [z_i \ne z_j])` with
    weights that fall exponentially with distance, so that :math:`\theta < 0` means clustering. A count is an extra
    zero with probability one half, and otherwise negative binomial with its state's mean times the size factor. An
    adaptive mean-field approximation sums over the states; :math:`\theta` and the ratio of the two means are
    integrated numerically.

    ``score`` is :math:`\log_{10}` of the Bayes factor :math:`P(\theta < 0) / P(\theta > 0)`, and ``effect``
    :math:`\log_2` of that ratio, refitted with the share of high spots free.

    Parameters
    ----------
    n_neighbors
        The number of nearest spots that each one interacts with.
    prior_sd
        Of the normal prior on :math:`\theta`.
    min_bayes_factor
        A significant gene must exceed this. By default 150, or no limit with ``n_perms``.
    n_fits
        The spots' states are stored for this many of each section's best genes.
    """

    n_neighbors: int = 12
    prior_sd: float = 3.5
    min_bayes_factor: float | None = None
    n_fits: int = 6

    info: ClassVar[Info] = Info(
        key="boosthmi",
        name="BOOST-HMI",
        family="kernel-free",
        test="Bayesian",
        null="Hidden high and low states do not attract their own kind",
        citation="Yang et al. (2024), Frontiers in Genetics",
        effect="Log2 ratio of the high state's mean to the low state's",
        pvalues=False,
        needs_counts=True,
        rotation_invariant=False,
    )

    def __post_init__(self) -> None:
        self.require_number("n_neighbors", above=5, at_most=100, whole=True)
        self.require_number("prior_sd")
        self.require_number("min_bayes_factor")
        self.require_number("n_fits", above=-1, whole=True)

    def block_size(self, section: Section) -> int:
        if section.n_genes * section.n_spots <= _FEW_VALUES:
            return 4 * int(np.clip(2**16 // section.n_spots, 1, 16))
        # Twelve genes fill a panel, but two threads should have a block each.
        return min(int(np.clip(2**23 // section.n_spots, 12, 512)), -(-section.n_genes // 2))

    def prepare(self, section: Section, survey: None) -> _Prior:
        graph, model = section.once("model", partial(_model, section, self.n_neighbors))
        depths = Depths.of(section.depth / np.exp(np.log(section.depth).mean()))
        return _Prior(
            graph, model, depths, section.n_genes * section.n_spots > _FEW_VALUES, section.purpose, section.n_jobs
        )

    def score(self, state: _Prior, block: Block) -> Columns:
        states, model = _states(state, block), state.model
        leanings, cases = np.tanh(states.log_odds / 2), np.indices(states.log_weights.shape).reshape(2, -1)
        # Genes x ratios x thetas. Sweeps can stall in a patchwork where one label throughout would fit better.
        uniform = np.stack([model.uniform_gains(states.sorting.kinds, each) for each in leanings], axis=1)

        def columns_of(gains: FloatArray, genes: IntArray) -> Columns:
            joint = (states.log_weights[..., None] + np.maximum(gains, uniform))[genes]
            return posterior_columns(
                _interpolated(joint), len(joint), self.prior_sd, _THETAS[-1], self.min_bayes_factor
            )

        if not state.is_large:
            gains = _swept(state, states, cases[0], cases[1], len(_THETAS)).reshape(uniform.shape)
            columns = columns_of(gains, np.arange(len(gains)))
        else:
            moments = _moments(state, states.sorting, leanings, cases)
            gains = np.where(model.order > 0.5, -np.inf, model.linear_gains(moments)).reshape(uniform.shape)
            columns = columns_of(gains, np.arange(len(gains)))
            least, most = _LEAST_SWEPT, np.inf
            if state.purpose == "calls":
                least, most = np.multiply(_NEAR_CALL, np.log10(self.min_bayes_factor or 150))
            if len(genes := np.flatnonzero((columns["score"] > least) & (columns["score"] < most))):
                swept = _likely_ratios(genes, states.log_weights[genes], gains[genes].max(axis=2))
                gains[*swept, :_N_SWEPT_THETAS] = _swept(state, states, *swept, _N_SWEPT_THETAS)
                for name, values in columns_of(gains, genes).items():
                    columns[name][genes] = values

        # States that do not cluster only describe the gene's noise.
        effect = np.maximum(1 - 2 * columns["prob_theta_positive"], 0) * (state.purpose != "calls")
        for genes in _in_batches(np.flatnonzero(effect), max(2**17 // block.shape[0], 12)):
            effect[genes] *= _fit(state, block[:, genes], columns["theta_mean"][genes])[1]
        return columns | {"effect": effect}

    def explain(self, state: _Prior, results: Columns, read: Read) -> dict[str, list[Rows]]:
        def states(gene: tuple[Block, FloatArray]) -> list[Rows]:
            high = _fit(state, *gene)[0][0]
            return [{"spot": np.arange(len(high)), "quantity": "chance of the high state", "value": high}]

        return {
            "fits": best_fits(
                results, lambda gene: (read(gene), results["theta_mean"][gene]), self.n_fits, states, state.n_jobs
            )
        }

    def shuffled(self, state: _Prior, block: Block) -> ShuffledStatistic:
        sorting, log_weights, log_odds = _states(state, block)
        weights = np.repeat(special.softmax(log_weights, axis=1), sorting.kinds.widths, axis=0)
        chances = sorting.spread(np.vecdot(weights, special.expit(log_odds).T)).dense
        return shuffled_agreement(GraphForm.of(state.graph.astype(float)), sparse.csc_array(chances.T))


def _model(section: Section, n_neighbors: int) -> tuple[Graph, HiddenIsing]:
    graph = _balanced_graph(section, n_neighbors)
    return graph.astype(np.float32), HiddenIsing.of(graph, _THETAS)


def _in_batches(items: IntArray, size: int) -> list[IntArray]:
    """Along the last axis."""
    return [items[..., first : first + size] for first in range(0, items.shape[-1], size)]


def _fit(prior: _Prior, block: Block, theta: FloatArray) -> tuple[FloatArray, FloatArray]:
    return fit_hidden_states(dense_genes(block), prior.depths.of_sites, prior.graph, np.minimum(theta, 0))


def _states(prior: _Prior, block: Block) -> _States:
    sorting = Sorting.of(block, prior.depths)
    kinds = sorting.kinds
    heights, log_odds = fit_genes(kinds.widths, kinds.counts, kinds.depth, kinds.times, _LOG_RATIOS, prior.is_large)
    # The published priors are flat in the logarithms of the means, and each candidate stands for its own width.
    log_weights = heights + np.log(_LOG_RATIOS)
    return _States(sorting, log_weights - log_weights.max(axis=1, keepdims=True), log_odds)


def _moments(prior: _Prior, sorting: Sorting, leanings: FloatArray, cases: IntArray) -> FloatArray:
    """The ``graph_moments`` of each column of ``cases``, which is a gene and a ratio."""
    panel, spare, moments = zero_panel(sorting.block.shape[0]), zero_panel(sorting.block.shape[0]), []
    for genes, ratios in _in_batches(cases, WIDTH):
        panel[:, len(genes) :] = 0
        sorting.fill(panel, leanings, genes, ratios)
        moments.append(prior.model.graph_moments(panel, spare)[: len(genes)])
    return np.vstack(moments)


def _likely_ratios(genes: IntArray, log_weights: FloatArray, gains: FloatArray) -> tuple[IntArray, IntArray]:
    """Pairs of a gene and its best ratio, and its second best if that is within the approximation's error of it."""
    heights = log_weights + gains
    second, best = np.sort(heights, axis=1)[:, -2:].T
    margin = 3 + 0.1 * np.maximum(gains, 0)
    row, ratios = np.nonzero((heights >= second[:, None]) & (heights + margin >= best[:, None]))
    return genes[row], ratios


def _swept(prior: _Prior, states: _States, genes: IntArray, ratios: IntArray, n_thetas: int) -> FloatArray:
    """The gains of these pairs of a gene and a ratio, as pairs x the first thetas."""
    # Those of one ratio go together, as they take about as many sweeps.
    gains, n_cases = np.empty((len(genes), n_thetas)), WIDTH // n_thetas
    for some in _in_batches(np.argsort(ratios, kind="stable"), n_cases):
        log_odds = np.zeros((states.sorting.block.shape[0], n_cases), np.float32)
        states.sorting.fill(log_odds, states.log_odds, genes[some], ratios[some])
        gains[some] = prior.model.log_gains(log_odds, n_thetas, hurried=prior.is_large)[: len(some)]
    return gains


def _interpolated(joint: FloatArray) -> Callable[[FloatArray], FloatArray]:
    """The log-likelihood, summed over the ratios, at thetas that differ from gene to gene."""
    from scipy.interpolate import Akima1DInterpolator

    # Genes x intervals x ratios x powers.
    cubics = Akima1DInterpolator(_THETAS, joint, axis=2, method="makima").c.transpose(2, 1, 3, 0).copy()

    def log_likelihood(theta: FloatArray) -> FloatArray:
        curves = _cubics_at(cubics, theta)
        highest = curves.max(axis=0)
        return highest + np.log(np.exp(np.maximum(curves - highest, -50)).sum(axis=0))

    return log_likelihood


@kernel
def _cubics_at(cubics: FloatArray, theta: FloatArray) -> FloatArray:
    """Ratios x genes x thetas, which must ascend."""
    curves = np.empty((cubics.shape[2], *theta.shape))
    for gene in range(len(theta)):
        interval = 0
        for node in range(theta.shape[1]):
            while interval < len(_THETAS) - 2 and theta[gene, node] >= _THETAS[interval + 1]:
                interval += 1
            offset = theta[gene, node] - _THETAS[interval]
            for ratio in range(len(curves)):
                value = 0.0
                for power in range(4):
                    value = value * offset + cubics[gene, interval, ratio, power]
                curves[ratio, gene, node] = value
    return curves


def _balanced_graph(section: Section, n_neighbors: int) -> Graph:
    """Weights that decay over the local spacing and have the same total everywhere, whatever the density."""
    neighbors = nearest_neighbors(section.coords, n_neighbors, section.n_jobs)
    distances = neighbor_distances(section.coords, neighbors)
    spacing = np.maximum(distances.mean(axis=1, keepdims=True) / 1.5, 1e-300)
    directed = neighbor_graph(neighbors, np.exp(-distances / spacing))
    graph, scales = (directed + directed.T).tocsr(), np.ones(section.n_spots)
    parts = [graph[first : first + 2**17] for first in range(0, section.n_spots, 2**17)]
    for _ in range(30):
        scales = np.sqrt(scales * _TOTAL_WEIGHT / np.concatenate(section.map(methodcaller("dot", scales), parts)))
    graph.data *= np.repeat(scales, np.diff(graph.indptr)) * scales[graph.indices]
    return graph
