"""P-values of tests for a spatial variance component, from what happens when the spots are shuffled.

The moments are those of each gene's own values, so they hold for a gene with a handful of counts as well.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from svgenes._runtime.jit import kernel
from svgenes._stats import permutation_moments as moments
from svgenes._stats.centred import Centred
from svgenes._stats.quadratic import Null
from svgenes._stats.spectrum import SMALL_SPOTS, Spectrum
from svgenes._stats.tails import log_skewed_tail
from svgenes._types import FloatArray

_MOST_RUNS = 256


def probes(n_spots: int) -> FloatArray:
    """Fixed centred noise. Two matrices' products with it are as correlated as their quadratic forms."""
    noise = np.random.default_rng(0).standard_normal((int(np.clip(2**15 // n_spots, 8, 64)), n_spots))
    return noise - noise.mean(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class ScoreTest:
    """The test of ``y'Ay`` for centred y, where A is a kernel made to have zero row sums and a zero diagonal."""

    eigenvalues: FloatArray
    #: A is the kernel less this diagonal, with rows and columns centred.
    own: FloatArray
    null: Null
    #: The kernel's mean row sum, off the diagonal.
    level: float

    @classmethod
    def of(cls, spectrum: Spectrum) -> "ScoreTest":
        """Sum A's squares, cubes and triangles without forming it."""
        n, values, diagonal = spectrum.n_spots, spectrum.values, spectrum.diagonal()
        kernel_rows = spectrum.times(np.ones((1, n)))[0]
        centred = diagonal - 2 * kernel_rows / n + kernel_rows.mean() / n
        own = (centred - centred.mean() / (n - 1)) * n / (n - 2)
        rows = kernel_rows - own
        onward = spectrum.times(rows[None])[0] - own * rows
        squares = values @ values - 2 * own @ diagonal + own @ own - 2 * rows @ rows / n + rows.mean() ** 2
        triangles = (values**3).sum() - 3 * own @ spectrum.diagonal(2) + 3 * own**2 @ diagonal - (own**3).sum()
        triangles += 3 * (rows.mean() * (rows @ rows) - rows @ onward) / n - rows.mean() ** 3

        shift, cubes, fourths = rows / n - rows.mean() / (2 * n), 0.0, 0.0
        for spots, part, basis in spectrum.tiles():  # Between tiles A is too small to count.
            sample = np.arange(0, len(basis), max(min(len(basis) ** 2 // 2**20, len(basis) // 32), 1))
            entries = (basis[sample] * values[part]) @ basis.T - shift[spots][sample, None] - shift[spots]
            entries[np.arange(len(sample)), sample] = 0
            squared = entries * entries
            cubes += np.vdot(squared, entries) * len(basis) / len(sample)
            fourths += np.vdot(squared, squared) * len(basis) / len(sample)
        sums = {moments.SQUARES: squares, moments.CUBES: cubes, moments.TRIANGLES: triangles}
        edge_powers = np.array([squares, max(cubes, 0), fourths]) / 2
        null = Null(0.0, moments.moment(2, n, sums), moments.moment(3, n, sums), edge_powers, 0.0)
        return cls(values, own, null, float((kernel_rows - diagonal).mean()))

    def statistic(self, centred: FloatArray, rotated: FloatArray) -> FloatArray:
        """Per gene, from its centred values and their rotation by the spectrum."""
        return self.form(rotated) - centred**2 @ self.own

    def form(self, rotated: FloatArray) -> FloatArray:
        """The statistic before the diagonal ``own`` is taken out."""
        return _weighted_squares(np.ascontiguousarray(rotated), self.eigenvalues)

    def log_tail(self, statistic: FloatArray, genes: Centred) -> FloatArray:
        """The logarithm of the chance that shuffling gives a statistic at least as high."""
        # Entries of both signs, as in a cosine kernel, give a sparse gene heavy tails that cancel in the skewness. The
        # second tail has the kurtosis that single pairs of spots cause; an inverse Gaussian's is 5/3 skewness squared.
        variance = moments.evaluate(self.null.variance, genes.power_sums)
        kurtosis = 16 * self.null.edge_powers[2] * (genes.power_sums[4] / genes.n_spots / variance) ** 2
        heavy = log_skewed_tail(statistic / np.sqrt(variance), np.sqrt(0.6 * kurtosis))
        return np.maximum(self.null.log_tail(statistic, genes), heavy)

    def sketch(self, spectrum: Spectrum) -> FloatArray:
        """A times the ``probes``."""
        noise = probes(spectrum.n_spots)
        product = spectrum.times(noise) - self.own * noise
        return product - product.mean(axis=1, keepdims=True)


@kernel
def _weighted_squares(rows: FloatArray, weights: FloatArray) -> FloatArray:
    """In double precision, as at a short length the statistic is a small difference of two such sums."""
    sums = np.empty(len(rows))
    for row in range(len(rows)):
        total = 0.0
        for column in range(len(weights)):
            total += weights[column] * rows[row, column] * rows[row, column]
        sums[row] = total
    return sums


def short_runs(n_spots: int) -> sparse.csc_array:
    """Runs x spots: the matrix that sums runs of four to eight spots, which no tile's border cuts, or single spots."""
    bounds = np.arange(n_spots + 1) if n_spots <= SMALL_SPOTS else np.array([0, n_spots])
    while np.diff(bounds).min() >= 8:
        bounds = np.union1d(bounds, bounds[:-1] + np.diff(bounds) // 2)
    return sparse.csr_array((np.ones(n_spots), np.arange(n_spots), bounds)).tocsc()


class RunWeights(NamedTuple):
    """``P = diag(weights) - sum(f f')`` for each gene, by sums over ``short_runs``, as runs x genes."""

    mean: FloatArray
    #: The sums of the weights less their mean, and of the squares of that.
    uneven: FloatArray
    squares: FloatArray
    #: Those of each f, along a first axis.
    fixed: FloatArray


@dataclass(frozen=True, eq=False)
class WeightedMoments:
    """The moments of ``r'Kr`` where r has covariance P: a diagonal of weights, less what a regression removes.

    They are exact if each spot is a run of its own. A large tile joins its short runs into at most 256 longer ones.
    """

    #: By short run, the means of K's diagonal and of its rows' squares; and the sums of these over all spots.
    means: FloatArray
    totals: FloatArray
    #: By short run, the mean square on the diagonal less that between the spots of its longer run.
    own: FloatArray
    #: For each tile: its short runs, its longer runs' sizes, and between those the mean of K and, off the diagonal, of
    #: its square.
    tiles: tuple[tuple[slice, FloatArray, FloatArray, FloatArray], ...]

    @classmethod
    def of(cls, spectrum: Spectrum, runs: sparse.csc_array) -> "WeightedMoments":
        """Take the section's ``short_runs``. Four spots of a run stand for it in the kernel's square."""
        diagonals, run_of = np.c_[spectrum.diagonal(), spectrum.diagonal(2)], runs.indices
        sizes, n_sampled = np.bincount(run_of), 1 if spectrum.is_small else 4
        own, tiles = runs @ diagonals[:, 0] ** 2 / sizes, []
        for spots, part, basis in spectrum.tiles():
            short = slice(run_of[spots][0], run_of[spots][-1] + 1)
            n_runs = len(sizes[short]) if spectrum.is_small else min(len(sizes[short]), _MOST_RUNS)
            lengths = sizes[short].reshape(n_runs, -1).sum(axis=1)
            starts, scaled = np.cumsum(lengths) - lengths, basis * np.sqrt(spectrum.values[part])
            middles = np.add.reduceat(scaled, starts) / lengths[:, None]
            places = starts[:, None] + np.outer(lengths, np.arange(n_sampled) + 0.5) // n_sampled
            sample = scaled[places.ravel().astype(int)]
            squared = (sample @ sample.T) ** 2
            np.fill_diagonal(squared, 0)
            squared = squared.reshape(2 * (n_runs, n_sampled)).mean(axis=(1, 3))
            squared[np.diag_indices(n_runs)] *= n_sampled / max(n_sampled - 1, 1)
            own[short] -= np.repeat(squared.diagonal(), len(sizes[short]) // n_runs)
            stored = spectrum.stored
            tiles.append((short, stored(1.0 * lengths), stored(middles @ middles.T), stored(squared)))
        means = spectrum.stored((runs @ diagonals).T / sizes)
        return cls(means, diagonals.sum(axis=0), spectrum.stored(own), tuple(tiles))

    def of_genes(self, spectrum: Spectrum, weights: RunWeights) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return tr(PK), tr(PKPK), and the factor by which weights that vary in space inflate the form's variance."""
        mean, (diagonal, row_squares), n = weights.mean, self.totals, spectrum.n_spots
        on_diagonal, on_rows = self.means @ weights.uneven
        square_trace = mean**2 * row_squares + 2 * mean * on_rows + self.own @ weights.squares
        between = np.zeros((len(weights.fixed), *weights.fixed.shape[::2]))
        for short, lengths, level, squared in self.tiles:
            uneven, fixed = (_joined(each[..., short, :], len(lengths)) for each in (weights.uneven, weights.fixed))
            smoothed = level @ fixed
            between += np.einsum("aig,big->abg", smoothed, fixed)
            square_trace += np.einsum("ig,ig->g", squared @ uneven, uneven)
            smoothed = np.einsum("aig,aig->ig", smoothed, smoothed)
            square_trace -= 2 * (np.einsum("ig,ig->g", smoothed, uneven) + mean * (lengths @ smoothed))
        square_trace += (between**2).sum(axis=(0, 1))

        along = spectrum.values * spectrum.constant**2
        even = row_squares - 2 * along @ spectrum.values + along.sum() ** 2
        # Each spot's own term varies with its weight too, but is no part of the shuffled test.
        own = weights.squares.sum(axis=0) * ((diagonal - along.sum()) / n) ** 2
        inflation = np.maximum((square_trace - own) / (mean**2 * even), 1)
        return mean * diagonal + on_diagonal - np.trace(between), square_trace, inflation


def _joined(sums: FloatArray, n_runs: int) -> FloatArray:
    """Sum along the last axis but one, to this many runs."""
    return sums if sums.shape[-2] == n_runs else sums.reshape(*sums.shape[:-2], n_runs, -1, sums.shape[-1]).sum(axis=-2)


@dataclass(frozen=True, eq=False)
class LikelihoodRatioNull:
    """The null distribution of a Gaussian log-likelihood ratio that is maximised over a series of kernels.

    For one kernel, the ratio passes a level about when the kernel's quadratic form passes a threshold. The chances of
    these events are joined by Hunter's bound, which allows for the likeness of consecutive kernels.
    """

    n_spots: int
    nulls: Sequence[Null]
    levels: Sequence[float]
    #: Between each kernel's form and the one before.
    correlations: FloatArray

    @classmethod
    def of(
        cls, nulls: Sequence[Null], levels: Sequence[float], sketches: Sequence[FloatArray]
    ) -> "LikelihoodRatioNull":
        """Take each kernel's null, mean row sum off the diagonal, and centred product with the ``probes``."""
        norms = np.array([np.linalg.norm(sketch) for sketch in sketches])
        products = np.array([np.vdot(*pair) for pair in zip(sketches, sketches[1:])])
        correlations = np.clip(np.nan_to_num(products / (norms[1:] * norms[:-1])), 0, 1 - 1e-6)
        return cls(sketches[0].shape[1], nulls, levels, correlations)

    def log_tail(self, log_ratio: FloatArray, genes: Centred) -> FloatArray:
        """The logarithm of the chance that shuffling gives a log-likelihood ratio at least as high."""
        thresholds = (self._threshold(log_ratio, null, level) for null, level in zip(self.nulls, self.levels))
        log_p = np.array([null.log_tail(t * genes.squares, genes) for null, t in zip(self.nulls, thresholds)])
        log_p = np.nan_to_num(log_p, nan=-np.inf)  # A kernel that is flat on these spots cannot raise the ratio.
        # The share of each event that the one before does not cover, as for normal variables.
        height = np.clip(-special.ndtri_exp(log_p[1:]), 0, 30)
        half_angle = np.sqrt((1 - self.correlations) / (1 + self.correlations))[:, None]
        log_p[1:] += np.log(2 * special.owens_t(height, half_angle) / special.ndtr(-height))
        # Larger chances are blurred by the bound's slack, and all fits that end at zero variance are alike.
        return np.where(log_ratio > 1e-8, np.minimum(special.logsumexp(log_p, axis=0), 0), 0)

    def _threshold(self, log_ratio: FloatArray, null: Null, level: float) -> FloatArray:
        """The least ``y'Ay / y'y`` that gives this ratio, for a kernel of equal eigenvalues with A's moments."""
        n = self.n_spots
        variance = moments.evaluate_normal(null.variance, n)
        skewness = max(moments.evaluate_normal(null.third, n) / variance**1.5, 0.02)
        rank = 8 / skewness**2
        gain = np.geomspace(1e-4, 1e5, 400)
        penalty = rank * np.log1p(gain) + np.log1p(gain * max(level, 0) * np.sqrt(2 * rank / variance))
        # The least, over the gains, of lines in the ratio; each line is the lowest up to where the next crosses it.
        slope = (1 + gain) / (rank * gain)
        crossings = np.maximum.accumulate(-np.diff(penalty * slope) / np.diff(slope))
        lowest = np.searchsorted(crossings, 2 * log_ratio)
        mean_square = (2 * log_ratio + penalty[lowest]) * slope[lowest]
        return null.centre + (mean_square - 1) * np.sqrt(rank * variance / 2) / n
