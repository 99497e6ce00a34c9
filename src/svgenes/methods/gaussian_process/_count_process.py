"""The evidence lower bound of negative-binomial counts whose log mean is a Gaussian process.

The approximate posterior is independent along the kernel's eigenvectors, with every spot given the mean of their
variances. A step for all genes then costs two matrix products, where the full posterior needs a factorisation each.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from scipy import special

from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.blocks import dense_genes, entry_owners
from svgenes._stats.glm import DISPERSION_BOUNDS
from svgenes._stats.kinds import Kinds
from svgenes._stats.spectrum import Spectrum
from svgenes._stats.tally import Tally, tally
from svgenes._types import Block, BoolArray, FloatArray, IntArray

#: Below this, the dispersion's gradient is lost to rounding.
_LEAST_DISPERSION = 1e-4
_MAX_STEPS = 20


class ProcessFit(NamedTuple):
    """One value per gene."""

    #: Less the log-factorials of the counts and the sum of count times log mean without the process.
    bound: FloatArray
    variance: FloatArray
    dispersion: FloatArray


@dataclass
class _Genes:
    """The genes that are still being fitted."""

    index: IntArray
    counts: FloatArray
    rate: FloatArray
    variance: FloatArray
    dispersion: FloatArray
    #: The mean information that a spot holds on the process.
    information: FloatArray
    #: The posterior mean, by eigenvector and by spot.
    rotated: FloatArray
    effect: FloatArray
    #: The last search direction, and the preconditioned gradient and its norm that gave it.
    direction: FloatArray
    descent: FloatArray
    norm: FloatArray
    bound: FloatArray

    def keep(self, rows: BoolArray) -> "_Genes":
        return _Genes(*(getattr(self, field.name)[rows] for field in fields(self)))


class _Expected(NamedTuple):
    log_likelihood: FloatArray
    #: Genes x spots: the first derivative in the log mean, and minus the second.
    gradient: FloatArray
    curvature: FloatArray
    dispersion_gradient: FloatArray


class NullFit(NamedTuple):
    """The negative-binomial fit without a process, one value per gene."""

    #: The log-likelihood, on the scale of :attr:`ProcessFit.bound`.
    bound: FloatArray
    #: The mean over the depth.
    rate: FloatArray
    dispersion: FloatArray


def fit_null(counts: Block, kinds: Kinds) -> NullFit:
    """Halve the range of the log dispersion, by the sign of the slope. The rate is orthogonal to it, and keeps up."""
    values, rate = _tally(counts), kinds.total(kinds.counts) / kinds.total(kinds.depth)
    ends = np.log([_LEAST_DISPERSION, DISPERSION_BOUNDS[1]])
    log_dispersion = np.full(len(kinds), ends.mean())
    for step in np.ptp(ends) / 2.0 ** np.arange(2, 16):
        size = np.exp(-log_dispersion)
        sizes, own = kinds.each(size), size[values.gene]
        for _ in range(2):
            mean = kinds.each(rate) * kinds.depth
            residual, weight = (kinds.counts - mean) / (sizes + mean), mean / (sizes + mean)
            change = kinds.total(residual) / kinds.total(weight * (1 + residual))
            rate = rate * np.exp(np.sign(change) * np.log1p(np.abs(change)))
        slope = kinds.total(np.log1p(kinds.each(rate) * kinds.depth / sizes))
        log_dispersion += step * np.sign(slope - values.sum(special.digamma(values.value + own) - special.digamma(own)))
    dispersion = np.exp(log_dispersion)
    sizes = kinds.each(1 / dispersion)
    logs = kinds.total((kinds.counts + sizes) * np.log1p(kinds.each(rate) * kinds.depth / sizes))
    return NullFit(values.log_rising(dispersion) - logs, rate, dispersion)


def _tally(counts: Block) -> Tally:
    return tally(entry_owners(counts), counts.data, counts.shape[1])[0]


def fit_count_process(
    spectrum: Spectrum,
    counts: Block,
    depth: FloatArray,
    rate: FloatArray,
    variance: FloatArray,
    dispersion: FloatArray,
    tolerance: float,
) -> ProcessFit:
    """Maximise the bound for ``counts ~ NB(rate * depth * exp(f), dispersion)``, ``f ~ N(0, variance * K)``.

    The variance and the dispersion are starting values. A gene's fit ends when a step gains less than the share
    ``tolerance`` of all its gain plus four. Arrays over spots or eigenvectors have the spectrum's precision.
    """
    (n_spots, n_genes), stored = counts.shape, spectrum.stored
    best = ProcessFit(np.full(n_genes, -np.inf), variance.copy(), dispersion.copy())
    values, dense, depth = _tally(counts), dense_genes(counts.astype(spectrum.bases[0].dtype)), stored(depth)
    information = rate * (depth / (1 + np.outer(stored(dispersion * rate), depth))).mean(axis=1)
    rotated, direction, descent = np.zeros((3, n_genes, len(spectrum.values)), dense.dtype)
    genes = _Genes(
        np.arange(n_genes), dense, rate, variance, dispersion, information,
        rotated, np.zeros_like(dense), direction, descent, np.full(n_genes, np.inf), best.bound.copy(),
    )  # fmt: skip
    for step in range(_MAX_STEPS):
        stop_if_interrupted()
        prior = np.outer(stored(genes.variance), stored(spectrum.values))
        gain = prior * stored(genes.information)[:, None]  # The prior's variance over the posterior's, less one.
        spread = (prior / (1 + gain)).sum(axis=1, dtype=float) / n_spots
        expected = _expected(genes, values, depth, spread)
        divergence = genes.rotated**2 / prior - gain / (1 + gain) + np.log1p(gain)
        bound = expected.log_likelihood - divergence.sum(axis=1) / 2
        better = bound > best.bound[genes.index]
        for whole, part in zip(best, (bound, genes.variance, genes.dispersion)):
            whole[genes.index[better]] = part[better]
        if not step:
            first = bound
        moving = np.abs(bound - genes.bound) > tolerance * (4 + np.abs(bound - first[genes.index]))
        genes.bound = bound
        if not moving.any():
            break
        if not moving.all():
            genes, expected = genes.keep(moving), _Expected(*(part[moving] for part in expected))
            values = values.of_genes(moving)
        _improve(spectrum, genes, expected, hyperparameters=step > 0)
    return best


def _improve(spectrum: Spectrum, genes: _Genes, expected: _Expected, *, hyperparameters: bool) -> None:
    """One scoring step on the variance and the dispersion, then one conjugate-gradient step on the posterior mean."""
    n_spots, stored, eigenvalues = genes.counts.shape[1], spectrum.stored, spectrum.stored(spectrum.values)
    gradient = spectrum.rotate(expected.gradient)
    genes.information = expected.curvature.mean(axis=1)
    information = genes.information[:, None]
    if hyperparameters:
        gain = np.outer(stored(genes.variance) * genes.information, eigenvalues)
        kept, working = 1 / (1 + gain), genes.rotated + gradient / information
        gain *= kept
        slope = np.vecdot(gain, working**2 * information * kept - 1)
        genes.variance = genes.variance * np.clip(1 + slope / np.vecdot(gain, gain), 0.4, 2)
        # The process takes up part of any change in the noise, which leaves this share of the information.
        share = (n_spots - len(eigenvalues) + np.vecdot(kept, kept)) / n_spots
        change = 2 * expected.dispersion_gradient / (np.vecdot(expected.curvature, expected.curvature) * np.sqrt(share))
        change = np.clip(change, -0.7 * genes.dispersion - 0.01, genes.dispersion + 0.1)
        genes.dispersion = np.maximum(genes.dispersion + change, _LEAST_DISPERSION)

    precision = np.outer(stored(1 / genes.variance), 1 / eigenvalues)
    gradient -= precision * genes.rotated
    descent = gradient / (information + precision)
    momentum = np.clip(np.vecdot(gradient, descent - genes.descent) / genes.norm, 0, 0.9)
    genes.direction = descent + stored(momentum)[:, None] * genes.direction
    genes.descent, genes.norm = descent, np.vecdot(gradient, descent)
    change = spectrum.expand(genes.direction)
    length = np.vecdot(gradient, genes.direction)
    length /= np.vecdot(expected.curvature, change**2) + np.vecdot(precision, genes.direction**2)
    length /= np.sqrt(1 + (length * np.abs(change).max(axis=1) / 2) ** 2)  # No log mean moves by more than two.
    genes.rotated = genes.rotated + length[:, None] * genes.direction
    genes.effect += length[:, None] * change


def _expected(genes: _Genes, values: Tally, depth: FloatArray, spread: FloatArray) -> _Expected:
    """Average over ``N(effect, spread)`` in every spot. ``values`` are the non-zero counts."""
    size, odds = 1 / genes.dispersion, np.exp(genes.effect)
    constants = np.c_[
        genes.dispersion * genes.rate, size, np.exp(np.sqrt(3 * spread)), 2 * np.cosh(np.sqrt(3 * spread)) - 2
    ]
    gradient, curvature, bend = _quadrature(genes.counts, depth, odds, constants.astype(depth.dtype))
    # numpy's logarithm fills vector lanes, and numba's does not.
    logs = np.log1p(odds, out=odds) + np.log1p(bend, out=bend) / 6
    total, own = logs.sum(axis=1).astype(float), size[values.gene]
    by_size = values.sum(special.digamma(values.value + own) - special.digamma(own)) - total
    log_likelihood = values.log_rising(genes.dispersion) + np.vecdot(genes.counts, genes.effect - logs) - size * total
    return _Expected(log_likelihood, gradient, curvature, size * gradient.sum(axis=1) - size**2 * by_size)


@kernel
def _quadrature(
    counts: FloatArray, depth: FloatArray, odds: FloatArray, constants: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Gauss-Hermite quadrature on the odds, dispersion times mean, and on those over and times a reach, 4 : 1 : 1.

    ``odds`` comes as exp(effect), and is made into them. Returns the gradient, the curvature, and the bend: the mean of
    log(1 + odds) exceeds its middle value by log(1 + bend) / 6.
    """
    gradient, curvature, bend = np.empty_like(counts), np.empty_like(counts), np.empty_like(counts)
    one, four, sixth = counts.dtype.type(1), counts.dtype.type(4), counts.dtype.type(1 / 6)
    for gene in range(len(counts)):
        scale, size, up, width = constants[gene, 0], constants[gene, 1], constants[gene, 2], constants[gene, 3]
        down = one / up
        for spot in range(counts.shape[1]):
            own, count = scale * depth[spot] * odds[gene, spot], counts[gene, spot]
            low, middle, high = one / (one + own * down), one / (one + own), one / (one + own * up)
            odds[gene, spot], bend[gene, spot] = own, own * middle * middle * width
            below, between, above = own * down * low, own * four * middle, own * up * high
            gradient[gene, spot] = sixth * (count * (low + four * middle + high) - size * (below + between + above))
            curvature[gene, spot] = sixth * (count + size) * (below * low + between * middle + above * high)
    return gradient, curvature, bend
