"""BOOST-GP."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special

from svgenes._space.sites import Sites
from svgenes._stats.blocks import gene_sums
from svgenes._stats.gaussian_process import Profile
from svgenes._stats.kinds import Depths, Kinds, Sorting
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Array, Block, Columns, FloatArray
from svgenes.methods import Genes, Info, Section, register
from svgenes.methods.gaussian_process._scales import Scales, SiteMethod, centred, rate_status

_LEAST_PRIOR_SCALE = 0.05
_DISPERSION_BOUNDS = (0.01, 10)


@dataclass(frozen=True)
class _State:
    sites: Sites
    depths: Depths
    prior_scale: float
    scales: Scales
    #: Draws of normal noise x the grid of lengths and ratios: the likelihood ratios, which no gene's scale changes.
    #: None in a run whose p-values are not used.
    noise_ratios: FloatArray | None


@register
@dataclass(frozen=True, kw_only=True)
class BoostGp(SiteMethod):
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
    max_sites
        A larger section's spots are pooled, in equal numbers, into at most this many sites.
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
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_number("prior", at_most=0.999)

    def survey(self, section: Section, genes: Genes) -> tuple[Sites, float]:
        sites = self.sites_of(section)
        variances = np.concatenate([np.empty(0), *genes.map(partial(_log_variances, sites))])
        return sites, max(2 * variances.sum() / max(len(variances), 1), _LEAST_PRIOR_SCALE)

    def prepare(self, section: Section, survey: tuple[Sites, float]) -> _State:
        sites, prior_scale = survey
        depths = Depths.of(sites.amounts(section.depth))
        scales = Scales.of(section, sites.coords, depths.shapes)
        n_draws = int(np.clip(2**22 // len(sites), 128, 1024))
        noise = np.random.default_rng(0).standard_normal((n_draws // 32, 32, len(sites)))
        ratios = (
            np.vstack(section.map(partial(_noise_ratios, scales), noise)) if section.purpose != "statistic" else None
        )
        return _State(sites, depths, prior_scale, scales, ratios)

    def score_sites(self, state: _State, values: Block) -> Columns:
        sorting, scales = Sorting.of(values, state.depths), state.scales
        working = scales.examine(sorting.spread(_working_values(sorting.kinds, len(state.sites))), test=False)
        log_ratio, variance = _integrated(scales, working.profiles)
        log_prior = _log_prior(variance, state.prior_scale)
        log_mass, variance = log_ratio + log_prior, variance[..., :-1]
        log_factor = special.logsumexp(log_mass, axis=(0, 2))
        log_p = np.zeros(len(log_factor))
        if state.noise_ratios is not None:
            log_p = _log_factor_tail(log_factor, np.log(np.exp(_by_gene(log_prior)) @ state.noise_ratios.T))
            # Noise is far from normal in a sparse gene, and there the factor's own tail is too small.
            residuals = scales.examine(sorting.spread(_pearson_residuals(sorting.kinds)), fit=False)
            log_p = np.maximum(log_p, scales.score_test(residuals))
        probability = special.expit(log_factor + special.logit(self.prior))
        posterior = np.exp(log_mass - log_factor[:, None])
        gower = np.array([model.spectrum.gower for model in scales.models])
        return {
            "score": log_factor,
            "log_pval": log_p,
            "passes": probability > 0.5,
            "effect": gower @ np.vecdot(posterior, variance),
            "status": rate_status(values, state.depths.of_sites),
            "posterior_probability": probability,
            "length_scale": np.exp(np.log(scales.lengths) @ posterior.sum(axis=2)),
            "pval_published": np.exp(log_chi2_tail(2 * log_factor, 1)),
        }

    def describe(self, state: _State) -> dict[str, str | float | Array]:
        return {"prior_scale": state.prior_scale}


def _log_variances(sites: Sites, block: Block) -> FloatArray:
    """The variance of the logarithms of the non-zero counts, for genes that have two or more."""
    counts = sites.values(block)
    logs, n = np.log(np.maximum(counts.data, 1)), np.diff(counts.indptr)
    return ((gene_sums(counts, logs**2) - gene_sums(counts, logs) ** 2 / n) / (n - 1))[n > 1]


def _pearson_residuals(kinds: Kinds) -> FloatArray:
    """Their mean is zero at any depth and any share of extra zeros, which that of the model's own scores is not."""
    mean = kinds.even_means
    return kinds.centred((kinds.counts - mean) / np.sqrt(mean + kinds.each(kinds.moment_dispersion(mean)) * mean**2))


def _working_values(kinds: Kinds, n_sites: int) -> FloatArray:
    """Fit the non-spatial model; return the derivative in each site's log mean, over the mean information."""
    counts, is_zero = kinds.counts, kinds.counts == 0
    rate, dispersion = kinds.total(counts) / kinds.total(kinds.depth * (1 - is_zero / 2)), np.full(len(kinds), 0.3)
    for _ in range(12):
        mean, own = kinds.each(rate) * kinds.depth, kinds.each(dispersion)
        inflation = 1 + own * mean
        zero = np.exp(np.log(inflation) / -own)
        real = 1 - is_zero / (1 + zero)  # The chance that a count is no extra zero.
        weight = mean / inflation
        residual = (counts - mean) / inflation
        rate = rate * (1 + kinds.total(real * residual) / kinds.total(real * weight))
        excess = kinds.total(real * (residual**2 - weight / inflation)) / kinds.total(real * weight**2)
        dispersion = np.clip(np.sqrt(dispersion * np.clip(excess, *_DISPERSION_BOUNDS)), *_DISPERSION_BOUNDS)
    # The model makes most of the excess variance log-normal. Its derivative is a site's posterior mean effect over the
    # variance, here from the mode with a correction for skew.
    spread = kinds.each(np.log1p(dispersion))
    median = mean * np.exp(-spread / 2)
    effect = np.log((counts + 1 / spread) / (median + 1 / spread))
    for _ in range(3):
        fitted = median * np.exp(effect)
        variance = 1 / (fitted + 1 / spread)
        effect += (counts - fitted - effect / spread) * variance
    gradient = kinds.centred(real * (effect - fitted * variance**2 / 2) / spread)
    return gradient * kinds.each(n_sites / kinds.total(gradient**2))


def _noise_ratios(scales: Scales, noise: FloatArray) -> FloatArray:
    noise = centred(noise)
    profiles = [model.profile(model.spectrum.rotate(noise), np.vecdot(noise, noise)) for model in scales.models]
    return np.exp(_by_gene(_integrated(scales, profiles)[0]))


def _integrated(scales: Scales, profiles: list[Profile]) -> tuple[FloatArray, FloatArray]:
    """Lengths x genes x ratios: the log-likelihood ratio, and at one ratio more the process's variance."""
    # The gene's mean is integrated out, where the profile has maximised over it.
    log_ratio = [each.log_ratio - np.log(model.mean_information) / 2 for each, model in zip(profiles, scales.models)]
    return np.array(log_ratio)[..., :-1], np.array([each.ratio * each.noise for each in profiles])


def _by_gene(values: FloatArray) -> FloatArray:
    return values.transpose(1, 0, 2).reshape(values.shape[1], -1)


def _log_prior(variance: FloatArray, prior_scale: float) -> FloatArray:
    """The prior's mass between the midpoints of the variances; the ends of the range of lengths count half."""
    variance = np.maximum.accumulate(variance, axis=2)
    x = np.minimum(prior_scale / np.sqrt(variance[..., 1:] * variance[..., :-1]), 1e3)
    below = np.exp(-x) * (1 + x + x**2 / 2)  # For the published shape of three.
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
