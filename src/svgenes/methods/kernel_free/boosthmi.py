"""BOOST-HMI."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy import sparse, special

from svgenes._space.graphs import neighbor_graph
from svgenes._space.neighbors import nearest_neighbors, neighbor_distances
from svgenes._stats.quadratic import GraphForm
from svgenes._types import Block, Columns, FloatArray, Graph, IntArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, register
from svgenes.methods._fits import Read, Rows, best_fits
from svgenes.methods.kernel_free._boost import posterior_columns, shuffled_agreement
from svgenes.methods.kernel_free._hidden_ising import HiddenIsing
from svgenes.methods.kernel_free._hidden_states import fit_hidden_states
from svgenes.methods.kernel_free._two_states import fit_states

#: The candidates for ln(high mean / low mean).
_LOG_RATIOS = np.array([0.25, 0.5, 1, 2, 4])
#: Each spot's total weight: that of a square array under the published decay, e^-1 from one spot to the next.
_TOTAL_WEIGHT = 3.0
#: Where the likelihood is computed; most closely around -0.85, at which the states begin to freeze.
_THETAS = np.array([-2, -1.55, -1.25, -1.05, -0.9, -0.78, -0.66, -0.52, -0.36, -0.18, 0, 0.18, 0.45, 0.85, 1.4, 2])
#: Size factors are rounded to steps of this much in the logarithm, so that spots share their likelihoods.
_DEPTH_STEP = 0.05


@dataclass(frozen=True, eq=False)
class _Prior:
    graph: Graph
    form: GraphForm
    model: HiddenIsing
    depths: FloatArray
    depth_of: IntArray


class _States(NamedTuple):
    """One gene without space. Spots of one kind have the same count and depth."""

    #: Each ratio's log posterior weight at theta = 0.
    log_weights: FloatArray
    #: Ratios x kinds: the log odds of the high state.
    log_odds: FloatArray
    kind_of: IntArray
    times: IntArray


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
        return int(np.clip(2**18 // section.n_spots, 1, 64))

    def prepare(self, section: Section, survey: None) -> _Prior:
        graph = _balanced_graph(section, self.n_neighbors)
        log_depth = np.log(section.depth)
        steps, depth_of = np.unique(np.round((log_depth - log_depth.mean()) / _DEPTH_STEP), return_inverse=True)
        return _Prior(graph, GraphForm.of(graph), HiddenIsing.of(graph, _THETAS), np.exp(steps * _DEPTH_STEP), depth_of)

    def score(self, state: _Prior, block: Block) -> Columns:
        # Genes x ratios x thetas.
        joint = np.array(
            [log_weights[:, None] + state.model.log_gains(*kinds) for log_weights, *kinds in _states(state, block)]
        )
        columns = posterior_columns(_interpolated(joint), len(joint), self.prior_sd, _THETAS[-1], self.min_bayes_factor)
        # States that do not cluster only describe the gene's noise.
        clustered = np.maximum(1 - 2 * columns["prob_theta_positive"], 0)
        return columns | {"effect": clustered * _fit(state, block, columns["theta_mean"])[1]}

    def explain(self, state: _Prior, results: Columns, read: Read) -> dict[str, list[Rows]]:
        def states(gene: Block) -> list[Rows]:
            high = _fit(state, gene, self.score(state, gene)["theta_mean"])[0][:, 0]
            return [{"spot": np.arange(len(high)), "quantity": "chance of the high state", "value": high}]

        return {"fits": best_fits(results, read, self.n_fits, states)}

    def shuffled(self, state: _Prior, block: Block) -> ShuffledStatistic:
        chances = [
            (special.softmax(gene.log_weights) @ special.expit(gene.log_odds))[gene.kind_of]
            for gene in _states(state, block)
        ]
        return shuffled_agreement(state.form, sparse.csc_array(np.transpose(chances)))


def _fit(prior: _Prior, block: Block, theta: FloatArray) -> tuple[FloatArray, FloatArray]:
    return fit_hidden_states(block.toarray(order="C"), prior.depths[prior.depth_of], prior.graph, np.minimum(theta, 0))


def _states(prior: _Prior, block: Block) -> Iterator[_States]:
    n_depths = len(prior.depths)
    for first, last in pairwise(block.indptr):
        spots = block.indices[first:last]
        keys, key_of = np.unique(block.data[first:last] * n_depths + prior.depth_of[spots], return_inverse=True)
        # The first kinds are the zeros at each depth.
        kinds, kind_of = np.r_[np.arange(n_depths), keys], prior.depth_of.copy()
        kind_of[spots] = n_depths + key_of
        times = np.bincount(kind_of)
        table = kinds // n_depths, prior.depths[(kinds % n_depths).astype(int)], times
        log_likelihoods, log_odds = zip(*(fit_states(*table, ratio) for ratio in _LOG_RATIOS))
        # The published priors are flat in the logarithms of the means, and each candidate stands for its own width.
        log_weights = log_likelihoods + np.log(_LOG_RATIOS)
        yield _States(log_weights - log_weights.max(), np.array(log_odds), kind_of, times)


def _interpolated(joint: FloatArray) -> Callable[[FloatArray], FloatArray]:
    """The log-likelihood, summed over the ratios, at thetas that differ from gene to gene."""
    from scipy.interpolate import Akima1DInterpolator

    # Powers x ratios x genes x intervals.
    cubics = Akima1DInterpolator(_THETAS, joint, axis=2, method="makima").c.transpose(0, 3, 2, 1)

    def log_likelihood(theta: FloatArray) -> FloatArray:
        interval = np.searchsorted(_THETAS[1:-1], theta, "right")
        terms, offset = cubics[:, :, np.arange(len(theta))[:, None], interval], theta - _THETAS[interval]
        curves = polyval(offset, terms[::-1], tensor=False)
        highest = curves.max(axis=0)
        return highest + np.log(np.exp(curves - highest).sum(axis=0))

    return log_likelihood


def _balanced_graph(section: Section, n_neighbors: int) -> Graph:
    """Weights that decay over the local spacing and have the same total everywhere, whatever the density."""
    neighbors = nearest_neighbors(section.coords, n_neighbors, section.n_jobs)
    distances = neighbor_distances(section.coords, neighbors)
    spacing = np.maximum(distances.mean(axis=1, keepdims=True) / 1.5, 1e-300)
    directed = neighbor_graph(neighbors, np.exp(-distances / spacing))
    graph, scales = (directed + directed.T).tocsr(), np.ones(section.n_spots)
    for _ in range(30):
        scales = np.sqrt(scales * _TOTAL_WEIGHT / (graph @ scales))
    graph.data *= np.repeat(scales, np.diff(graph.indptr)) * scales[graph.indices]
    return graph
