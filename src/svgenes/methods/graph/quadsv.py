"""The Q-test of quadsv."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import sparse

from svgenes._runtime.jit import kernel
from svgenes._space.graphs import knn_graph
from svgenes._stats.blocks import kernel_arrays
from svgenes._stats.centred import Centred
from svgenes._stats.probing import probed_null
from svgenes._stats.quadratic import Null
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Block, Columns, FloatArray, Graph, IntArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, register
from svgenes.methods._rescoring import by_rescoring
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods._status import varying
from svgenes.methods.graph._autocorrelation import form_of

#: The size of the first term that the kernel's series leaves out.
_PRECISION = 1e-5


@dataclass(frozen=True, eq=False)
class _Autoregression:
    """``(I - rho W)^-1`` as a series of Chebyshev polynomials T in W, which needs neither an inverse nor a factor."""

    weights: Graph
    #: Of an odd number of polynomials.
    coefficients: FloatArray

    @classmethod
    def of(cls, weights: Graph, rho: float) -> "_Autoregression":
        root = np.sqrt(1 - rho**2)
        decay = rho / (1 + root)
        degrees = np.arange(2 * np.ceil(np.log(_PRECISION) / np.log(decay) / 2) + 1)
        return cls(weights, np.where(degrees > 0, 2, 1) * decay**degrees / root)

    def times(self, columns: FloatArray) -> FloatArray:
        """By Clenshaw's recurrence, in the precision of the columns."""
        columns = np.ascontiguousarray(columns)
        step, current, other = self._step(columns), np.zeros_like(columns), np.zeros_like(columns)
        for degree in range(len(self.coefficients))[::-1]:
            step(2 if degree else 1, current, other, self.coefficients[degree], columns)
            current, other = other, current
        return current

    def form(self, columns: FloatArray, squares: FloatArray) -> FloatArray:
        """``z'Kz`` in half the steps, as ``2 T[i] T[j] = T[i + j] + T[i - j]``. The columns are overwritten."""
        step, current, other = self._step(columns), columns, np.zeros_like(columns)
        first = step(1, current, other, 0, current)
        sums = [first]
        for _ in range(len(self.coefficients) // 2 - 1):
            current, other = other, current
            sums.append(step(2, current, other, 0, current))
        moments = (2 * np.array(sums) - [first[0], squares]).reshape(-1, len(squares))
        return self.coefficients[0] * squares + (self.coefficients[1:, None] * moments).sum(axis=0)

    def _step(self, columns: FloatArray) -> Callable[..., FloatArray]:
        (starts, neighbors, weights), number = kernel_arrays(self.weights), columns.dtype.type
        weights = weights.astype(number, copy=False)
        return lambda factor, current, other, share, added: _next_polynomial(
            starts, neighbors, weights, number(factor), current, other, number(share), added
        )


@dataclass(frozen=True, eq=False)
class _State:
    section: Section
    covariance: _Autoregression
    null: Null
    square_trace: float


@register
@dataclass(frozen=True, kw_only=True)
class QuadSV(Method):
    r"""quadsv's Q-test: a quadratic form whose kernel is positive definite, so that no pattern cancels out.

    With :math:`z` the standardised, log-normalised gene and :math:`W` the graph's symmetrically normalised weights,

    .. math:: Q = z^\top (I - \rho W)^{-1} z.

    ``score`` is :math:`Q` in the standard deviations of its published null, and ``effect`` its excess over the null's
    mean, as a share of that mean. The p-value is its upper tail under shuffling.

    Parameters
    ----------
    n_neighbors
        Join spots that are among each other's this many nearest. By default it is the stored graph, or else 4.
    rho
        How far the kernel reaches along the graph, between 0 and 0.99.
    """

    n_neighbors: int | None = None
    rho: float = 0.9

    info: ClassVar[Info] = Info(
        key="quadsv",
        name="quadsv",
        aliases=("Q-test", "sonic-spatial"),
        family="graph",
        test="dependence",
        null="Normalised expression is independent of position",
        citation="Su et al. (2026), arXiv:2602.02825",
        effect="Q over its mean under the null, less one",
        graph=True,
        graph_options=("n_neighbors",),
    )

    def __post_init__(self) -> None:
        self.require_number("n_neighbors", whole=True)
        self.require_number("rho", at_most=0.99)

    def block_size(self, section: Section) -> int:
        # The series passes over the block a dozen times, so it should stay in the cache.
        return int(np.clip(2**18 // section.n_spots, 8, 256))

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> _State:
        graph = section.graph
        if graph is None:
            nearest = knn_graph(section.coords, self.n_neighbors or 4, section.n_jobs)
            graph = nearest.multiply(nearest.T).tocsr()
        form = form_of(graph)
        scale = sparse.diags_array(np.where(form.degrees > 0, form.degrees, 1) ** -0.5)
        covariance = _Autoregression.of((scale @ (form.upper + form.upper.T) @ scale).tocsr(), self.rho)
        return _State(section, covariance, *probed_null(covariance, section.n_spots, section.n_jobs))

    def score(self, state: _State, block: Block) -> Columns:
        values = state.section.normalised(block)
        genes, n = Centred.of(values), state.section.n_spots
        q, mean = _q(state, values, genes), state.null.centre * (n - 1)
        variance = 2 * ((n - 1) * state.square_trace - mean**2) / (n + 1)
        return {
            "score": (q - mean) / np.sqrt(variance),
            "log_pval": state.null.log_tail(q * genes.sd**2, genes),
            "effect": q / mean - 1,
            "status": varying(genes),
            "Q": q,
            "pval_published": np.exp(log_chi2_tail(2 * mean * q / variance, 2 * mean**2 / variance)),
        }

    def shuffled(self, state: _State, block: Block) -> ShuffledStatistic:
        return by_rescoring(lambda values: _q(state, values, Centred.of(values)), state.section.normalised(block))


def _q(state: _State, values: Block, genes: Centred) -> FloatArray:
    centred = values.toarray(order="C")
    centred -= genes.mean
    return state.covariance.form(centred, genes.squares) / genes.sd**2


@kernel
def _next_polynomial(
    starts: IntArray,
    neighbors: IntArray,
    weights: FloatArray,
    factor: float,
    current: FloatArray,
    other: FloatArray,
    share: float,
    added: FloatArray,
) -> FloatArray:
    """Set ``other`` to ``factor W current - other + share added``; return its products with ``current`` and itself."""
    n_spots, n_columns = current.shape
    sums = np.zeros((2, n_columns))
    cross, squares = sums[0], sums[1]
    for spot in range(n_spots):
        own, new, extra = current[spot], other[spot], added[spot]
        for column in range(n_columns):
            new[column] = share * extra[column] - new[column]
        for edge in range(starts[spot], starts[spot + 1]):
            weight, theirs = factor * weights[edge], current[neighbors[edge]]
            for column in range(n_columns):
                new[column] += weight * theirs[column]
        for column in range(n_columns):
            cross[column] += new[column] * own[column]
            squares[column] += new[column] * new[column]
    return sums
