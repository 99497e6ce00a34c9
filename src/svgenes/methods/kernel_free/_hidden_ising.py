"""The Ising model's evidence when its two labels are hidden. An edge between unlike labels weighs exp(theta w)."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._types import FloatArray, Graph, IntArray

_MOST_SWEEPS = 20
#: Sweeps stop once no sum of squared means moves by this share of the sites, nor by a whole site.
_SETTLED = 3e-4
_LARGEST_EXACT_SPECTRUM = 400
#: The sites whose means fit in the cache.
_RUN = 512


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

    @classmethod
    def of(cls, graph: Graph, thetas: FloatArray) -> "HiddenIsing":
        """Take a symmetric graph in which all sites have about the same total weight."""
        n_sites, couplings, table = graph.shape[0], -thetas / 2, _reaction_table(*_spectrum(graph))
        means = np.tanh(np.linspace(0, 6, 6001))[:, None]
        entropy = special.entr((1 + means) / 2) + special.entr((1 - means) / 2)
        heights = n_sites * (entropy + np.interp(couplings * (1 - means**2), *table[:2]))
        heights += couplings * means**2 * graph.sum() / 2
        order = means[heights.argmax(axis=0), 0]
        edges = graph.indptr.astype(np.uint64), graph.indices.astype(np.uint32), graph.data.astype(np.float32)
        # Ordered labels have a mirror image, which doubles Z.
        return cls(edges, couplings, table, heights.max(axis=0) + np.log1p(order**2), order)

    def log_gains(self, log_odds: FloatArray, kind_of: IntArray, times: IntArray) -> FloatArray:
        """Cases x thetas: the log-likelihood less its value at theta = 0.

        ``log_odds`` is cases x kinds of site: the log-likelihood of a high label less that of a low one. ``times`` is
        the number of sites of each kind.
        """
        n_sites, n_cases, leanings = len(kind_of), len(log_odds), np.tanh(log_odds / 2)
        # Every pair of a case and a theta has a column, so that one pass over the edges serves them all.
        fields, alone = (
            np.repeat(part.T.astype(np.float32, order="C"), len(self.couplings), axis=1)
            for part in (log_odds / 2, leanings)
        )
        means, couplings = alone[kind_of], np.tile(self.couplings, n_cases).astype(np.float32)
        squares = times @ alone**2
        for _ in range(_MOST_SWEEPS):
            stop_if_interrupted()
            reaction = couplings * np.interp(couplings * (1 - squares / n_sites), self.table[0], self.table[2])
            before, squares = (
                squares,
                _sweep(means, alone, kind_of, *self.edges, couplings, reaction.astype(np.float32)),
            )
            if np.abs(squares - before).max() < min(_SETTLED * n_sites, 1):
                break

        heights = n_sites * np.interp(couplings * (1 - squares / n_sites), *self.table[:2])
        heights += _energy(means, fields, kind_of, *self.edges, couplings) + _entropy(means)
        independent = (np.logaddexp(log_odds / 2, -log_odds / 2) - np.log(2)) @ times
        gains = heights.reshape(n_cases, -1) - independent[:, None] - self.log_partition
        # The sweeps can stall in a patchwork where one label throughout would fit better.
        shifts = self.order[:, None] * leanings[:, None]
        uniform = np.logaddexp(np.log1p(shifts) @ times, np.log1p(-shifts) @ times) - np.log(2)
        return np.where(self.order > 0.5, np.maximum(gains, uniform), gains)


def _spectrum(graph: Graph) -> tuple[FloatArray, FloatArray]:
    """Eigenvalues and their shares; for a large graph, the nodes and weights of Lanczos quadrature."""
    n_sites, n_steps, n_probes = graph.shape[0], 30, 16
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
    kind_of: IntArray,
    starts: IntArray,
    neighbors: IntArray,
    weights: FloatArray,
    couplings: FloatArray,
    reaction: FloatArray,
) -> FloatArray:
    """Move each site's means towards tanh(h + J Wm - reaction m), in place; return their sums of squares."""
    n_columns, single = means.shape[1], np.float32
    squares, pull = np.zeros(n_columns), np.empty(n_columns, single)
    for site in range(len(means)):
        _pull(means, site, starts, neighbors, weights, pull)
        own, here = alone[kind_of[site]], means[site]
        for k in range(n_columns):
            x = couplings[k] * pull[k] - reaction[k] * here[k]
            # Pade's tanh(x) is above / below; the maximum is flat, so its error does not reach log Z.
            square = x * x
            above = x * (single(945) + square * (single(105) + square))
            below = single(945) + square * (single(420) + single(15) * square)
            above = max(min(above, single(0.99999) * below), single(-0.99999) * below)
            # Now the ratio is tanh(h + x). The step towards it is Newton's, with one division in all.
            above, below = above + own[k] * below, below + own[k] * above
            damping = below * below + reaction[k] * (below - above) * (below + above)
            here[k] += (above - here[k] * below) * below / damping
            squares[k] += here[k] * here[k]
    return squares


@kernel
def _energy(
    means: FloatArray,
    fields: FloatArray,
    kind_of: IntArray,
    starts: IntArray,
    neighbors: IntArray,
    weights: FloatArray,
    couplings: FloatArray,
) -> FloatArray:
    """Per column, h'm + J m'Wm / 2."""
    energy, pull = np.zeros(means.shape[1]), np.empty(means.shape[1], np.float32)
    for site in range(len(means)):
        _pull(means, site, starts, neighbors, weights, pull)
        own, here = fields[kind_of[site]], means[site]
        for k in range(len(pull)):
            energy[k] += here[k] * (own[k] + np.float32(0.5) * couplings[k] * pull[k])
    return energy


@kernel(inline=True)
def _pull(
    means: FloatArray, site: int, starts: IntArray, neighbors: IntArray, weights: FloatArray, pull: FloatArray
) -> None:
    """Fill ``pull`` with one site's row of Wm."""
    for k in range(len(pull)):
        pull[k] = 0
    for edge in range(starts[site], starts[site + 1]):
        weight, neighbor = weights[edge], neighbors[edge]
        for k in range(len(pull)):
            pull[k] += weight * means[neighbor, k]


def _entropy(means: FloatArray) -> FloatArray:
    """Per column. numpy's logarithm fills vector lanes, and numba's does not."""
    total = np.full(means.shape[1], len(means) * np.log(2))
    for start in range(0, len(means), _RUN):
        high, low = (np.maximum(1 + sign * means[start : start + _RUN], np.float32(1e-30)) for sign in (1, -1))
        total -= (high * np.log(high) + low * np.log(low)).sum(axis=0, dtype=float) / 2
    return total
