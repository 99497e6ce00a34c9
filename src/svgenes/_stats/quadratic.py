"""Quadratic forms of genes on a graph, and their distribution when the spots are shuffled.

With z a gene less its mean and W the graph's weights, a test of z'Wz (Moran's I, join counts) reads::

    form = GraphForm.of(graph)                       # once per section
    null = form.null()
    genes = Centred.of(block)                        # per block
    log_p = null.log_tail(form.sums(block).cross, genes)
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from svgenes._runtime.threads import thread_map
from svgenes._stats import permutation_moments as moments
from svgenes._stats.blocks import entry_owners, kernel_arrays
from svgenes._stats.centred import Centred
from svgenes._stats.graph_sums import dense_graph_sums, sparse_graph_sums, triangle_sum
from svgenes._stats.tails import log_skewed_tail
from svgenes._types import Block, FloatArray, Graph, IntArray


class Sums(NamedTuple):
    """Sums of centred genes z over a graph with degrees d: one per gene, or genes x orders."""

    #: z'Wz.
    cross: FloatArray
    #: The sum of d z.
    linear: FloatArray
    #: The sum of d z^2.
    squares: FloatArray

    @property
    def differences(self) -> FloatArray:
        """Half the sum of W_ij (z_i - z_j)^2."""
        return self.squares - self.cross


@dataclass(frozen=True)
class Null:
    """The exact first three moments of a quadratic form over all orders of the spots."""

    #: The mean, over z'z.
    centre: float
    variance: moments.Polynomial
    third: moments.Polynomial
    #: The sums of the squares, cubes and fourth powers of the edges' weights.
    edge_powers: FloatArray
    #: The fourth cumulant of a spot's weight on itself, from its upper side; it is large if a few degrees stand out.
    own_kurtosis: float

    @classmethod
    def of(cls, centre: float, diagonal: FloatArray, sums: dict[Any, float], edge_powers: FloatArray) -> "Null":
        """From the centred matrix's diagonal, and the sums over it that ``permutation_moments`` names."""
        n = len(diagonal)
        own_kurtosis = max(2 * np.mean(np.square(np.maximum(diagonal, 0) ** 2)) - 3 * np.mean(diagonal**2) ** 2, 0)
        return cls(centre, moments.moment(2, n, sums), moments.moment(3, n, sums), edge_powers, own_kurtosis)

    def standardised(self, observed: FloatArray, genes: Centred) -> FloatArray:
        """The form's distance from its mean, in standard deviations."""
        return (observed - self.centre * genes.squares) / np.sqrt(moments.evaluate(self.variance, genes.power_sums))

    @np.errstate(divide="ignore", invalid="ignore")
    def log_tail(self, observed: FloatArray, genes: Centred) -> FloatArray:
        """The logarithm of the chance that shuffling gives a value at least as high.

        It is the heaviest of three tails with the form's mean and variance. Each of the last two guards against a way
        in which the first, which suits most genes, fails on sparse ones.
        """
        n, sums = genes.n_spots, genes.power_sums
        z = self.standardised(observed, genes)
        variance = moments.evaluate(self.variance, sums)
        skewness = np.maximum(moments.evaluate(self.third, sums) / variance**1.5, 1e-3)
        smooth = log_skewed_tail(z, skewness)

        # Spots with few or many neighbours make both tails heavy, and cancel in the skewness. The factor lets the
        # kurtosis that they cause count half as much as an inverse Gaussian's own, which is 5/3 of skewness squared.
        kurtosis = self.own_kurtosis * sums[6] ** 2 / sums[4] / variance**2
        heavy = log_skewed_tail(z, np.sqrt(skewness**2 + 0.3 * kurtosis))

        # A sparse gene's form counts the edges that join two of its spots. If these all add the same, it is a Poisson
        # count, and the whole chance of the observed step belongs to the tail; if they differ, half of it.
        squares, cubes, fourths = self.edge_powers
        unevenness = squares * fourths / cubes**2 * ((sums[2] * sums[4] - sums[2] ** 3 / n) / sums[3] ** 2) ** 2
        edge_share = 8 * cubes * (sums[3] / n) ** 2 / variance**1.5 / skewness
        stepped = np.minimum(edge_share, 1) * np.fmax(np.minimum(3 - 2 * unevenness, 1), 0)
        rate = skewness**-2
        counted = np.log(special.gammainc(np.maximum(rate + z / skewness + (1 - stepped) / 2, 1e-12), rate))

        # Degrees come in steps too, and for a gene in k spots one step can add about 1 / k to the tail.
        degree_share = np.clip(self.variance[4,] * sums[4] / variance, 0, 1)
        log_p = np.maximum.reduce([smooth, heavy, counted]) + np.log1p(degree_share * sums[4] / sums[2] ** 2)

        # What is high in one spot alone has no pair of spots to be alike: its form tells only that spot's degree.
        in_one_spot = sums[3] ** 2 >= (1 - 1e-9) * (n - 2) ** 2 / (n * (n - 1)) * sums[2] ** 3
        return np.where(in_one_spot, 0, np.minimum(log_p, 0))


@dataclass(frozen=True, eq=False)
class GraphForm:
    """A graph's weights W, made symmetric, which changes no quadratic form, and with each edge stored once."""

    #: The part of (W + W') / 2 above the diagonal.
    upper: Graph
    #: The mean of each spot's row sum and column sum.
    degrees: FloatArray

    @classmethod
    def of(cls, graph: Graph) -> "GraphForm":
        """Take any weights without a diagonal."""
        rows = entry_owners(graph, np.int32)
        columns = graph.indices.astype(np.int32, copy=False)
        ends = np.minimum(rows, columns), np.maximum(rows, columns)
        upper = sparse.csr_array((graph.data / 2, ends), shape=graph.shape)
        return cls(upper, upper.sum(axis=0) + upper.sum(axis=1))

    @property
    def n_spots(self) -> int:
        """The number of spots, isolated ones included."""
        return len(self.degrees)

    @property
    def total(self) -> float:
        """The sum of all weights, Cliff and Ord's S0."""
        return float(self.degrees.sum())

    @property
    def edge_squares(self) -> float:
        """Half the sum of (W_ij + W_ji)^2, their S1."""
        return float(4 * self.upper.data @ self.upper.data)

    @property
    def degree_squares(self) -> float:
        """The sum over spots of (row sum + column sum)^2, their S2."""
        return float(4 * self.degrees @ self.degrees)

    def sums(self, block: Block, orders: IntArray | None = None) -> Sums:
        """Visit only the edges of the block's non-zeros. Under ``orders[k]``, spot i moves to ``orders[k, i]``."""
        places = np.arange(self.n_spots)[None] if orders is None else orders
        found = sparse_graph_sums(
            *kernel_arrays(block), *kernel_arrays(self.upper), self.degrees, np.require(places, np.int32, ["C", "W"])
        )
        return Sums(*(found[..., 0] if orders is None else found))

    def dense_sums(self, values: FloatArray, mean: FloatArray) -> Sums:
        """The sums for a C-ordered array of spots x genes with these means, which must be small beside the spread."""
        return self.shifted(Sums(*dense_graph_sums(values, *kernel_arrays(self.upper), self.degrees)), -mean)

    def shifted(self, sums: Sums, by: FloatArray) -> Sums:
        """The sums for z + ``by``; with the genes' means, for the values as they were before centring."""
        gain = by * (2 * sums.linear + by * self.total)
        return Sums(sums.cross + gain, sums.linear + by * self.total, sums.squares + gain)

    def uncentred(self, sums: Sums, mean: FloatArray) -> FloatArray:
        """Return y'Wy for y = z + mean."""
        return self.shifted(sums, mean if sums.cross.ndim == 1 else mean.reshape(-1, 1)).cross

    def null(self, *, differences: bool = False, n_jobs: int = 1) -> Null:
        """The null distribution of ``Sums.cross``, or of minus ``Sums.differences``."""
        n, upper = self.n_spots, self.upper
        own = -self.degrees if differences else np.zeros(n)
        centre = (own.sum() - (own.sum() + self.total) / n) / (n - 1)
        # S is W with this diagonal. Taking ``shift`` from its rows and columns gives the matrix of ``moments``.
        own = own - centre
        rows = self.degrees + own
        shift = rows / n - rows.sum() / (2 * n**2)

        def times(vector: FloatArray) -> FloatArray:
            return upper @ vector + vector @ upper + own * vector

        squared = sparse.csr_array((upper.data**2, upper.indices, upper.indptr), shape=upper.shape)
        edge_squares = squared.sum(axis=0) + squared.sum(axis=1)
        diagonal = own - 2 * shift
        row_squares = edge_squares + own**2 - 2 * (shift * rows + times(shift))
        row_squares += n * shift**2 + 2 * shift * shift.sum() + shift @ shift
        edge_powers = np.array([squared.data.sum(), squared.data @ upper.data, squared.data @ squared.data])
        cubes = 2 * edge_powers[1] + own**2 @ own + 6 * shift @ (shift * rows + times(shift) - edge_squares - own**2)
        cubes -= 2 * n * shift**2 @ shift + 6 * shift.sum() * (shift @ shift)
        triangles = 6 * self._triangles(n_jobs) + 3 * own @ edge_squares + own**2 @ own
        triangles += -3 * rows @ times(rows) / n + 3 * rows.sum() * (rows @ rows) / n**2 - rows.mean() ** 3
        sums = {
            moments.DIAGONAL_SQUARES: diagonal @ diagonal,
            moments.SQUARES: row_squares.sum(),
            moments.DIAGONAL_CUBES: diagonal**2 @ diagonal,
            moments.DIAGONAL_BY_SQUARES: diagonal @ row_squares,
            moments.LINKED_DIAGONALS: diagonal @ times(diagonal),
            moments.CUBES: cubes,
            moments.TRIANGLES: triangles,
        }
        return Null.of(centre, diagonal, sums, edge_powers)

    def _triangles(self, n_jobs: int) -> float:
        """The sum over triangles of the product of their weights."""
        arrays, n = kernel_arrays(self.upper), self.n_spots
        step = max(int(1e8 / (1 + self.upper.nnz / n) ** 2), 1)
        return sum(
            thread_map(lambda start: triangle_sum(*arrays, start, min(start + step, n)), range(0, n, step), n_jobs)
        )
