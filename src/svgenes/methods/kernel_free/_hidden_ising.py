"""The Ising model's evidence when its two labels are hidden. An edge between unlike labels weighs exp(theta w)."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from svgenes._runtime.intrinsics import WIDTH, prefetch, sum_rows
from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.blocks import kernel_arrays
from svgenes._stats.kinds import Kinds
from svgenes._stats.panels import zero_panel
from svgenes._types import FloatArray, Graph, IntArray

_MOST_SWEEPS = 20
#: Steps that overshoot by this factor get about as far in half the sweeps.
_OVERSHOOT, _HURRIED_SWEEPS = 1.4, 10
#: Sweeps stop once no sum of squared means moves by this share of the sites, nor by a whole site.
_SETTLED = 3e-4
_LARGEST_EXACT_SPECTRUM = 400
#: The sites whose means fit in the cache.
_RUN = 512
#: Fetching the rows of this many sites ahead makes a sweep of a million sites nearly twice as fast.
_AHEAD = 1024
#: The linear approximation knows a gene by this many products with the graph.
_N_PRODUCTS = 3


@dataclass(frozen=True, eq=False)
class HiddenIsing:
    """The evidence for several thetas when each label, high or low with equal chance, is seen through noise.

    With spins of mean m, coupling J = -theta / 2 and fields h, log Z is the maximum over m of

        entropy(m) + h'm + J m'Wm / 2 + n F(J (1 - mean m^2)).

    This is the adaptive form of the Thouless-Anderson-Palmer approximation, in which F follows from the spectrum of W.
    Unlike belief propagation it allows for the many short loops of a spatial graph, which would pass for clustering.
    """

    #: The graph's row starts, neighbours and weights.
    edges: tuple[IntArray, IntArray, FloatArray]
    couplings: FloatArray
    #: Rows: arguments of F, F, and twice its derivative.
    table: FloatArray
    #: For each theta, without fields: log Z, and how far the labels lean to one side, from 0 to 1.
    log_partition: FloatArray
    order: FloatArray
    #: The graph's eigenvalues and their shares.
    values: FloatArray
    shares: FloatArray

    @classmethod
    def of(cls, graph: Graph, thetas: FloatArray) -> "HiddenIsing":
        """Take a symmetric graph in which all sites have about the same total weight."""
        n_sites, couplings, spectrum = graph.shape[0], -thetas / 2, _spectrum(graph)
        table = _reaction_table(*spectrum)
        means = np.tanh(np.linspace(0, 6, 6001))[:, None]
        entropy = special.entr((1 + means) / 2) + special.entr((1 - means) / 2)
        heights = n_sites * (entropy + np.interp(couplings * (1 - means**2), *table[:2]))
        heights += couplings * means**2 * graph.sum() / 2
        order = means[heights.argmax(axis=0), 0]
        # Ordered labels have a mirror image, which doubles Z.
        return cls(kernel_arrays(graph), couplings, table, heights.max(axis=0) + np.log1p(order**2), order, *spectrum)

    def log_gains(self, log_odds: FloatArray, n_thetas: int, *, hurried: bool) -> FloatArray:
        """Cases x the first thetas: the log-likelihood less its value at theta = 0.

        ``log_odds`` is sites x cases: the log-likelihood of a high label less that of a low one. Every pair of a case
        and a theta has a column of a panel, which they must fill, so that one pass over the edges serves them all.
        """
        (n_sites, n_cases), fields = log_odds.shape, log_odds.astype(float) / 2
        alone = np.tanh(fields)
        couplings = np.tile(self.couplings[:n_thetas], n_cases).astype(np.float32)
        squares = np.repeat(np.einsum("ij,ij->j", alone, alone), n_thetas)
        means, moving = zero_panel(n_sites), np.full(WIDTH, _OVERSHOOT if hurried else 1, np.float32)
        means.reshape(n_sites, n_cases, n_thetas)[:] = alone[..., None]
        # A product with these spreads a site's cases over their columns, which spares reading a second panel.
        spread = np.arange(n_cases, dtype=np.uint32), np.repeat(np.eye(n_cases, dtype=np.float32), n_thetas, axis=1)
        for _ in range(_HURRIED_SWEEPS if hurried else _MOST_SWEEPS):
            stop_if_interrupted()
            reaction = couplings * np.interp(couplings * (1 - squares / n_sites), self.table[0], self.table[2])
            before, squares = (
                squares,
                _sweep(means, alone, *spread, *self.edges, couplings, reaction.astype(np.float32), moving),
            )
            change = np.abs(squares - before).reshape(n_cases, -1).max(axis=1)
            moving *= np.repeat(change >= min(_SETTLED * n_sites, 1), n_thetas)
            if not moving.any():
                break

        heights = n_sites * np.interp(couplings * (1 - squares / n_sites), *self.table[:2])
        heights += _energy(means, fields, *spread, *self.edges, couplings) + _entropy(means)
        independent = np.ones(n_sites) @ np.log(np.cosh(fields))
        return heights.reshape(n_cases, -1) - independent[:, None] - self.log_partition[:n_thetas]

    def uniform_gains(self, kinds: Kinds, leanings: FloatArray) -> FloatArray:
        """Genes x thetas: the gain with one label throughout, where labels are ordered, and else minus infinity.

        The leanings are, by kind, the chance of a high label less that of a low one.
        """
        gains = np.full((len(kinds), len(self.order)), -np.inf)
        for theta in np.flatnonzero(self.order > 0.5):
            sides = (kinds.total(np.log1p(sign * self.order[theta] * leanings)) for sign in (1, -1))
            gains[:, theta] = np.logaddexp(*sides) - np.log(2)
        return gains

    def graph_moments(self, leanings: FloatArray, spare: FloatArray) -> FloatArray:
        """Columns x powers k: ``t' W^k t`` for each column t of a panel. It and a spare one are overwritten."""
        moments = []
        for _ in range(_N_PRODUCTS):
            squares, cross, last = _multiply(*self.edges, leanings, spare)
            moments += [squares, cross]
            leanings, spare = spare, leanings
        return np.transpose([*moments, last])

    def linear_gains(self, moments: FloatArray) -> FloatArray:
        """Cases x thetas, from the ``graph_moments`` of leanings that sum to zero; not for ordered labels.

        Leanings of mean square q have the covariance ``q (1 - q + q C)``, where C is the labels' correlation, a
        function of W. This is the gain if they are also normal.
        """
        n_sites, couplings = len(self.edges[0]) - 1, self.couplings[:, None]
        correlation = 1 / (1 + couplings * (np.interp(couplings, self.table[0], self.table[2]) - self.values))
        # The leanings' sum of squares by eigenvalue, as the graph's own shares times a polynomial.
        powers = np.vander(self.values, moments.shape[1], increasing=True)
        squares = moments @ np.linalg.pinv(powers * np.sqrt(self.shares)[:, None]) * np.sqrt(self.shares)
        q = np.clip(moments[:, :1] / n_sites, 1e-30, 1)
        excess = q[..., None] * (correlation - 1)
        return (np.vecdot(excess / (1 + excess), (squares / q)[:, None]) - n_sites * np.log1p(excess) @ self.shares) / 2


def _spectrum(graph: Graph) -> tuple[FloatArray, FloatArray]:
    """Eigenvalues and their shares; for a large graph, the nodes and weights of Lanczos quadrature."""
    n_sites, n_steps, n_probes = graph.shape[0], 30, int(np.clip(2**20 // graph.shape[0], 1, 16))
    if n_sites <= _LARGEST_EXACT_SPECTRUM:
        return np.linalg.eigvalsh(graph.toarray()), np.full(n_sites, 1 / n_sites)
    # Fixed probes, run as one long vector.
    now, before = np.random.default_rng(0).choice([-1.0, 1.0], (n_sites, n_probes)) / np.sqrt(n_sites * n_probes), 0.0
    diagonal, beside = np.zeros(n_steps), np.zeros(n_steps)
    for step in range(n_steps):
        stop_if_interrupted()
        after = graph @ now - beside[step - 1] * before
        diagonal[step] = np.vdot(after, now)
        after -= diagonal[step] * now
        beside[step] = np.linalg.norm(after)
        now, before = after / beside[step], now
    values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside[:-1], -1))
    shares = vectors[0] ** 2
    # The first two moments are known exactly, and an error in them would grow with the number of sites.
    values -= shares @ values
    return values * np.sqrt(graph.data @ graph.data / n_sites / (shares @ values**2)), shares


def _reaction_table(values: FloatArray, shares: FloatArray) -> FloatArray:
    """At x, the mean of 1 / (z - value) for z outside the spectrum, 2 F' is z - 1 / x."""
    gaps = np.geomspace(1e-9, 1e4, 3000)
    z = np.r_[values.min() - gaps, values.max() + gaps[::-1]]
    x = (1 / (z[:, None] - values)) @ shares
    return np.array([x, (z * x - 1 - np.log(x[:, None] * (z[:, None] - values)) @ shares) / 2, z - 1 / x])


@kernel
def _sweep(
    means: FloatArray,
    alone: FloatArray,
    cases: IntArray,
    case_columns: FloatArray,
    starts: IntArray,
    neighbors: IntArray,
    weights: FloatArray,
    couplings: FloatArray,
    reaction: FloatArray,
    moving: FloatArray,
) -> FloatArray:
    """Move each site's means towards tanh(h + J Wm - reaction m), in place; return their sums of squares."""
    n_columns, single = means.shape[1], np.float32
    squares, recent, pull = np.zeros(n_columns), np.zeros(n_columns, single), np.empty(n_columns, single)
    leanings = np.empty(n_columns, single)
    for site in range(len(means)):
        for line in range(0, WIDTH, 16):
            prefetch(means, (site + _AHEAD) * WIDTH + line)
        sum_rows(leanings, case_columns, 0, cases, alone[site], (0, len(cases)))
        sum_rows(pull, means, 0, neighbors, weights, (np.int64(starts[site]), np.int64(starts[site + 1])))
        for k in range(n_columns):
            own, here = leanings[k], means[site, k]
            x = couplings[k] * pull[k] - reaction[k] * here
            # Pade's tanh(x) is above / below; the maximum is flat, so its error does not reach log Z.
            square = x * x
            above = x * (single(945) + square * (single(105) + square))
            below = single(945) + square * (single(420) + single(15) * square)
            above = max(min(above, single(0.99999) * below), single(-0.99999) * below)
            # Now the ratio is tanh(h + x). The step towards it is Newton's, with one division in all.
            above, below = above + own * below, below + own * above
            damping = below * below + reaction[k] * (below - above) * (below + above)
            here += moving[k] * (above - here * below) * below / damping
            means[site, k] = here = max(min(here, single(1)), single(-1))
            recent[k] += here * here
        if site % 64 == 63 or site == len(means) - 1:  # Single precision is good for a few terms only.
            for k in range(n_columns):
                squares[k], recent[k] = squares[k] + recent[k], 0
    return squares


@kernel
def _energy(
    means: FloatArray,
    fields: FloatArray,
    cases: IntArray,
    case_columns: FloatArray,
    starts: IntArray,
    neighbors: IntArray,
    weights: FloatArray,
    couplings: FloatArray,
) -> FloatArray:
    """Per column, h'm + J m'Wm / 2."""
    energy, pull, own = np.zeros(means.shape[1]), np.empty(WIDTH, np.float32), np.empty(WIDTH, np.float32)
    for site in range(len(means)):
        sum_rows(own, case_columns, 0, cases, fields[site], (0, len(cases)))
        sum_rows(pull, means, 0, neighbors, weights, (np.int64(starts[site]), np.int64(starts[site + 1])))
        for k in range(len(energy)):
            energy[k] += means[site, k] * (own[k] + np.float32(0.5) * couplings[k] * pull[k])
    return energy


@kernel
def _multiply(
    starts: IntArray, neighbors: IntArray, weights: FloatArray, before: FloatArray, after: FloatArray
) -> FloatArray:
    """Set ``after`` to W times ``before``; return each column's sums of before², before x after and after²."""
    n_columns = before.shape[1]
    sums, recent, pull = np.zeros((3, n_columns)), np.zeros((3, n_columns), np.float32), np.empty(n_columns, np.float32)
    for site in range(len(before)):
        for line in range(0, WIDTH, 16):
            prefetch(before, (site + _AHEAD) * WIDTH + line)
        sum_rows(pull, before, 0, neighbors, weights, (np.int64(starts[site]), np.int64(starts[site + 1])))
        for k in range(n_columns):
            own, after[site, k] = before[site, k], pull[k]
            recent[0, k] += own * own
            recent[1, k] += own * pull[k]
            recent[2, k] += pull[k] * pull[k]
        if site % 64 == 63 or site == len(before) - 1:
            for row in range(3):
                for k in range(n_columns):
                    sums[row, k], recent[row, k] = sums[row, k] + recent[row, k], 0
    return sums


def _entropy(means: FloatArray) -> FloatArray:
    """Per column. numpy's logarithm fills vector lanes, and numba's does not."""
    total = np.full(means.shape[1], len(means) * np.log(2))
    for start in range(0, len(means), _RUN):
        high, low = (np.maximum(1 + sign * means[start : start + _RUN], np.float32(1e-30)) for sign in (1, -1))
        total -= np.ones(len(high)) @ (high * np.log(high) + low * np.log(low)).astype(float) / 2
    return total
