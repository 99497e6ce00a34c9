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
from svgenes._stats.spectrum import Spectrum
from svgenes._stats.tally import Tally, tally_nonzeros
from svgenes._types import BoolArray, FloatArray, IntArray

#: Below this, the dispersion's gradient is lost to rounding.
LEAST_DISPERSION = 1e-4
_MAX_STEPS = 20


class ProcessFit(NamedTuple):
    """One value per gene."""

    #: Less the log-factorials of the counts and the sum of count times log scale.
    bound: FloatArray
    variance: FloatArray
    dispersion: FloatArray


@dataclass
class _Genes:
    """The genes that are still being fitted."""

    index: IntArray
    counts: FloatArray
    scale: FloatArray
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


def null_bound(counts: FloatArray, scale: FloatArray, dispersion: FloatArray) -> FloatArray:
    """The bound without a process, which is the log-likelihood."""
    zero = np.zeros(len(counts))
    return _expected(counts, tally_nonzeros(counts), scale, dispersion, np.zeros_like(counts), zero).log_likelihood


def fit_count_process(
    spectrum: Spectrum, counts: FloatArray, scale: FloatArray, variance: FloatArray, dispersion: FloatArray
) -> ProcessFit:
    """Maximise the bound for ``counts ~ NB(scale * exp(f), dispersion)``, ``f ~ N(0, variance * K)``, from a start."""
    n_genes, n_spots = counts.shape
    best = ProcessFit(np.full(n_genes, -np.inf), variance.copy(), dispersion.copy())
    information = (scale / (1 + dispersion[:, None] * scale)).mean(axis=1)
    rotated, direction, descent = np.zeros((3, n_genes, len(spectrum.values)))
    genes = _Genes(
        np.arange(n_genes), counts, scale, variance, dispersion, information,
        rotated, np.zeros_like(counts), direction, descent, np.full(n_genes, np.inf), best.bound.copy(),
    )  # fmt: skip
    values = tally_nonzeros(counts)
    for step in range(_MAX_STEPS):
        stop_if_interrupted()
        prior = np.outer(genes.variance, spectrum.values)
        kept = 1 / (1 + prior * genes.information[:, None])  # The posterior variance over the prior's.
        spread = np.vecdot(prior, kept) / n_spots
        expected = _expected(genes.counts, values, genes.scale, genes.dispersion, genes.effect, spread)
        bound = expected.log_likelihood - (genes.rotated**2 / prior + kept - 1 - np.log(kept)).sum(axis=1) / 2
        better = bound > best.bound[genes.index]
        for whole, part in zip(best, (bound, genes.variance, genes.dispersion)):
            whole[genes.index[better]] = part[better]
        if not step:
            first = bound
        moving = np.abs(bound - genes.bound) > 2e-3 + 5e-4 * np.abs(bound - first[genes.index])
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
    n_spots = genes.counts.shape[1]
    gradient = spectrum.rotate(expected.gradient)
    genes.information = expected.curvature.mean(axis=1)
    information = genes.information[:, None]
    if hyperparameters:
        gain = np.outer(genes.variance * genes.information, spectrum.values)
        kept, working = 1 / (1 + gain), genes.rotated + gradient / information
        slope = np.vecdot(gain * kept, working**2 * information * kept - 1)
        genes.variance = genes.variance * np.clip(1 + slope / np.vecdot(gain * kept, gain * kept), 0.4, 2)
        # The process takes up part of any change in the noise, which leaves this share of the information.
        share = 1 - (1 - kept**2).sum(axis=1) / n_spots
        change = 2 * expected.dispersion_gradient / (np.vecdot(expected.curvature, expected.curvature) * np.sqrt(share))
        change = np.clip(change, -0.7 * genes.dispersion - 0.01, genes.dispersion + 0.1)
        genes.dispersion = np.maximum(genes.dispersion + change, LEAST_DISPERSION)

    precision = 1 / np.outer(genes.variance, spectrum.values)
    gradient -= precision * genes.rotated
    descent = gradient / (information + precision)
    momentum = np.clip(np.vecdot(gradient, descent - genes.descent) / genes.norm, 0, 0.9)
    genes.direction = descent + momentum[:, None] * genes.direction
    genes.descent, genes.norm = descent, np.vecdot(gradient, descent)
    change = spectrum.expand(genes.direction)
    length = np.vecdot(gradient, genes.direction)
    length /= np.vecdot(expected.curvature, change**2) + np.vecdot(precision, genes.direction**2)
    length /= np.sqrt(1 + (length * np.abs(change).max(axis=1) / 2) ** 2)  # No log mean moves by more than two.
    genes.rotated = genes.rotated + length[:, None] * genes.direction
    genes.effect += length[:, None] * change


def _expected(
    counts: FloatArray, values: Tally, scale: FloatArray, dispersion: FloatArray, effect: FloatArray, spread: FloatArray
) -> _Expected:
    """Average over ``N(effect, spread)`` in every spot. ``values`` are the non-zero counts."""
    size = 1 / dispersion
    gradient, curvature, logs = _quadrature(counts, scale, np.exp(effect), dispersion, np.exp(np.sqrt(3 * spread)))
    np.log(logs, out=logs)
    total = logs.sum(axis=1) / 6
    own = size[values.gene]
    by_size = values.sum(special.digamma(values.value + own) - special.digamma(own)) - total
    log_likelihood = values.log_rising(dispersion) + np.vecdot(counts, effect) - np.vecdot(counts, logs) / 6
    return _Expected(
        log_likelihood - size * total, gradient, curvature, size * gradient.sum(axis=1) - size**2 * by_size
    )


@kernel
def _quadrature(
    counts: FloatArray, scale: FloatArray, level: FloatArray, dispersion: FloatArray, reach: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Gauss-Hermite quadrature on the mean ``scale * level``, and on that over and times ``reach``, weighted 4 : 1 : 1.

    Returns the gradient, the curvature, and a product whose logarithm is six times the mean of log(1 + odds). The
    caller takes it, as numpy's logarithm fills vector lanes and numba's does not.
    """
    gradient, curvature, product = np.empty(counts.shape), np.empty(counts.shape), np.empty(counts.shape)
    for gene in range(len(counts)):
        own, size, up, down = dispersion[gene], 1 / dispersion[gene], reach[gene], 1 / reach[gene]
        for spot in range(counts.shape[1]):
            odds = own * scale[gene, spot] * level[gene, spot]
            low, middle, high = 1 + odds * down, 1 + odds, 1 + odds * up
            product[gene, spot] = low * high * middle**4
            inverse = 1 / (low * middle * high)
            low, middle, high = inverse * middle * high, inverse * low * high, inverse * low * middle
            trials = (counts[gene, spot] + size) / 6
            gradient[gene, spot] = trials * (low + 4 * middle + high) - size
            curvature[gene, spot] = trials * odds * (down * low**2 + 4 * middle**2 + up * high**2)
    return gradient, curvature, product
