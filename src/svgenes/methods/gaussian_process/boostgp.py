"""BOOST-GP."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special

from svgenes._space.sites import Sites
from svgenes._stats.glm import moment_dispersion
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Array, Block, Columns, FloatArray
from svgenes.methods import Genes, Info, Method, Section, register
from svgenes.methods.gaussian_process._scales import MAX_SPOTS, Scales, centred, piecewise, sites_of, status_of

_PRIOR_SHAPE = 3
_LEAST_PRIOR_SCALE = 0.05
_DISPERSION_BOUNDS = (0.01, 10)


@dataclass(frozen=True)
class _State:
    sites: Sites
    depth: FloatArray
    prior_scale: float
    scales: Scales
    #: Draws of normal noise x the grid of lengths and ratios: the likelihood ratios, which no gene's scale changes.
    noise_ratios: FloatArray


@register
@dataclass(frozen=True, kw_only=True)
class BoostGp(Method):
    r"""BOOST-GP: the posterior probability that a zero-inflated count's log mean is a Gaussian process.

    A count is an extra zero with probability 1/2, and else negative binomial. Its log mean has covariance
    :math:`\sigma^2 \exp(-d^2 / 2 l^2)` or, under the null, :math:`\sigma^2 I`, with an inverse-gamma prior on
    :math:`\sigma^2` and a log-uniform one on :math:`l`. The likelihood is made Gaussian around the non-spatial fit, and
    both are integrated out on a grid.

    ``score`` is the natural logarithm of the Bayes factor, and ``effect`` the posterior mean, in the spatial model, of
    the log mean's variance across the section. A significant gene must also have a posterior probability above 1/2.

    Parameters
    ----------
    prior
        The prior probability that a gene is spatial.
    """

    prior: float = 0.05

    info: ClassVar[Info] = Info(
        key="boostgp",
        name="BOOST-GP",
        family="Gaussian process",
        test="Bayesian",
        null="Counts, given depth, are independent and zero-inflated negative binomial",
        citation="Li, Zhang, Xie and Xiao (2021), Bioinformatics 37:4129",
        effect="Posterior spatial variance of the log mean",
        needs_counts=True,
        max_spots=MAX_SPOTS,
    )

    def __post_init__(self) -> None:
        self.require_number("prior", at_most=0.999)

    def block_size(self, section: Section) -> int:
        return int(np.clip(2**20 // section.n_spots, 16, 256))

    def survey(self, section: Section, genes: Genes) -> tuple[Sites, float]:
        sites = sites_of(section)
        variances = np.concatenate([np.empty(0), *genes.map(partial(_log_variances, sites))])
        return sites, max(2 * variances.sum() / max(len(variances), 1), _LEAST_PRIOR_SCALE)

    def prepare(self, section: Section, survey: tuple[Sites, float]) -> _State:
        sites, prior_scale = survey
        scales, rng = Scales.of(section, sites.coords), np.random.default_rng(0)
        n_draws = int(np.clip(2**22 // len(sites), 128, 1024))
        draws = (_profiles(scales, centred(rng.standard_normal((32, len(sites)))))[0] for _ in range(n_draws // 32))
        noise_ratios = np.exp(np.vstack([_by_gene(each) for each in draws]))
        return _State(sites, sites.averaging @ section.depth, prior_scale, scales, noise_ratios)

    def score(self, state: _State, block: Block) -> Columns:
        counts, scales = state.sites.values(block), state.scales
        working, residuals = piecewise(
            lambda some: (_working_values(some, state.depth), _pearson_residuals(some, state.depth)), counts
        )
        log_ratio, variance = _profiles(scales, working)
        log_prior = _log_prior(variance, state.prior_scale)
        log_mass, variance = log_ratio + log_prior, variance[..., :-1]
        log_factor = special.logsumexp(log_mass, axis=(0, 2))
        log_p = _log_factor_tail(log_factor, np.log(np.exp(_by_gene(log_prior)) @ state.noise_ratios.T))
        probability = special.expit(log_factor + special.logit(self.prior))
        posterior = np.exp(log_mass - log_factor[:, None])
        gower = np.array([model.spectrum.gower for model in scales.models])
        return {
            "score": log_factor,
            # Noise is far from normal in a sparse gene, and there the factor's own tail is too small.
            "log_pval": np.maximum(log_p, scales.score_test(residuals)),
            "passes": probability > 0.5,
            "effect": gower @ np.vecdot(posterior, variance),
            "status": status_of(counts / state.depth, counts / state.depth),
            "posterior_probability": probability,
            "length_scale": np.exp(np.log(scales.lengths) @ posterior.sum(axis=2)),
            "pval_published": np.exp(log_chi2_tail(2 * log_factor, 1)),
        }

    def describe(self, state: _State) -> dict[str, str | float | Array]:
        return {"prior_scale": state.prior_scale}


def _log_variances(sites: Sites, block: Block) -> FloatArray:
    """The variance of the logarithms of the non-zero counts, for genes that have two or more."""
    counts = sites.values(block)
    counts = counts[np.count_nonzero(counts, axis=1) > 1]
    return np.var(np.log(np.maximum(counts, 1)), axis=1, ddof=1, where=counts > 0)


def _pearson_residuals(counts: FloatArray, depth: FloatArray) -> FloatArray:
    """Their mean is zero at any depth and any share of extra zeros, which that of the model's own scores is not."""
    mean = np.outer(counts.sum(axis=1), depth / depth.sum())
    return (counts - mean) / np.sqrt(mean + moment_dispersion(counts, mean)[:, None] * mean**2)


def _working_values(counts: FloatArray, depth: FloatArray) -> FloatArray:
    """Fit the non-spatial model; return the derivative in each site's log mean, over the mean information."""
    is_zero = counts == 0
    rate, dispersion = counts.sum(axis=1) / (depth.sum() - is_zero @ depth / 2), np.full(len(counts), 0.3)
    for _ in range(12):
        mean = np.outer(rate, depth)
        inflation = 1 + dispersion[:, None] * mean
        zero = np.exp(np.log(inflation) / -dispersion[:, None])
        real = 1 - is_zero / (1 + zero)  # The chance that a count is no extra zero.
        weight = mean / inflation
        residual = (counts - mean) / inflation
        rate = rate * (1 + np.vecdot(real, residual) / np.vecdot(real, weight))
        excess = np.vecdot(real, residual**2 - weight / inflation) / np.vecdot(real, weight**2)
        dispersion = np.clip(np.sqrt(dispersion * np.clip(excess, *_DISPERSION_BOUNDS)), *_DISPERSION_BOUNDS)
    # The model makes most of the excess variance log-normal. Its derivative is a site's posterior mean effect over the
    # variance, here from the mode with a correction for skew.
    spread = np.log1p(dispersion)[:, None]
    median = mean * np.exp(-spread / 2)
    effect = np.log((counts + 1 / spread) / (median + 1 / spread))
    for _ in range(3):
        fitted = median * np.exp(effect)
        variance = 1 / (fitted + 1 / spread)
        effect += (counts - fitted - effect / spread) * variance
    gradient = centred(real * (effect - fitted * variance**2 / 2) / spread)
    return gradient / np.mean(gradient**2, axis=1, keepdims=True)


def _profiles(scales: Scales, values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Lengths x genes x ratios: the log-likelihood ratio, and at one ratio more the process's variance."""
    squares = np.vecdot(values, values)
    profiles = [model.profile(model.spectrum.rotate(values), squares) for model in scales.models]
    # The gene's mean is integrated out, where the profile has maximised over it.
    log_ratio = [each.log_ratio - np.log(model.mean_information) / 2 for each, model in zip(profiles, scales.models)]
    return np.array(log_ratio)[..., :-1], np.array([each.ratio * each.noise for each in profiles])


def _by_gene(values: FloatArray) -> FloatArray:
    return values.transpose(1, 0, 2).reshape(values.shape[1], -1)


def _log_prior(variance: FloatArray, prior_scale: float) -> FloatArray:
    """The prior's mass between the midpoints of the variances; the ends of the range of lengths count half."""
    variance = np.maximum.accumulate(variance, axis=2)
    below = special.gammaincc(_PRIOR_SHAPE, prior_scale / np.sqrt(variance[..., 1:] * variance[..., :-1]))
    mass = np.maximum(np.diff(below, axis=2, prepend=0), 1e-300)
    lengths = np.r_[0.5, np.ones(len(mass) - 2), 0.5] / (len(mass) - 1)
    return np.log(mass / mass.sum(axis=2, keepdims=True) * lengths[:, None, None])


def _log_factor_tail(log_factor: FloatArray, of_noise: FloatArray) -> FloatArray:
    """The log share of the noise's log Bayes factors, genes x draws, that are as high; the top 5% are extrapolated."""
    n_draws = of_noise.shape[1]
    top = np.sort(of_noise, axis=1)[:, -(n_draws // 20) - 1 :]
    counted = np.maximum((of_noise >= log_factor[:, None]).sum(axis=1), top.shape[1]) / n_draws
    # A Bayes factor has a mean of one under the null, so its tail ends up falling as its inverse.
    decay = np.maximum(top[:, 1:].mean(axis=1) - top[:, 0], 1)
    return np.minimum(np.log(counted) - np.maximum(log_factor - top[:, 0], 0) / decay, -log_factor)
