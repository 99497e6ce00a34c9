"""GPcounts."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from svgenes._space.sites import Sites
from svgenes._stats.gaussian_process import Profile
from svgenes._stats.kinds import Depths, Sorting
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Block, Columns, FloatArray
from svgenes.methods import Info, Section, register
from svgenes.methods.gaussian_process._count_process import fit_count_process, fit_null
from svgenes.methods.gaussian_process._scales import Scales, SiteMethod, at_best, rate_status

#: With more genes x sites than this, the bound is maximised only where its first approximation is at least
#: ``_LEAST_REFINED``; and at a further length only if that has the share ``_CLOSE`` of the best one's.
_FEW_VALUES = 2**23
_LEAST_REFINED, _CLOSE = 3, 0.95


@dataclass(frozen=True)
class _State:
    sites: Sites
    depths: Depths
    scales: Scales
    is_large: bool
    purpose: str


@register
@dataclass(frozen=True, kw_only=True)
class GpCounts(SiteMethod):
    r"""GPcounts: a Gaussian process on the log mean of negative-binomial counts.

    Counts have mean :math:`\beta L \exp(f)` for depth :math:`L`, and :math:`f` has covariance
    :math:`\sigma^2 \exp(-d^2 / 2 l^2)`. The model's evidence lower bound is compared with the likelihood without
    :math:`f`.

    ``score`` is that difference, and ``effect`` the variance of :math:`f` across the section.

    Parameters
    ----------
    n_refined
        Ten lengths are compared under a Gaussian model of the null's residuals; the bound is maximised at this many of
        the best.
    max_sites
        A larger section's spots are pooled, in equal numbers, into at most this many sites.
    """

    n_refined: int = 2

    info: ClassVar[Info] = Info(
        key="gpcounts",
        name="GPcounts",
        family="Gaussian process",
        test="random effect",
        null="Counts, given depth, are independent and negative binomial",
        citation="BinTayyash et al. (2021), Bioinformatics 37:3788",
        effect="Spatial variance of the log mean",
        needs_counts=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_number("n_refined", whole=True, at_most=10)

    def block_size(self, section: Section) -> int:
        # Few of a block's genes are refined at any one length, and their products are slow in small batches.
        is_large = section.n_genes * min(section.n_spots, self.max_sites) > _FEW_VALUES
        return 4 * super().block_size(section) if is_large else max(super().block_size(section) // 4, 8)

    def prepare(self, section: Section, survey: None) -> _State:
        sites = self.sites_of(section)
        depths = Depths.of(sites.amounts(section.depth))
        scales = Scales.of(section, sites.coords, depths.shapes)
        return _State(sites, depths, scales, section.n_genes * len(sites) > _FEW_VALUES, section.purpose)

    def score_sites(self, state: _State, values: Block) -> Columns:
        sorting, scales, n_sites = Sorting.of(values, state.depths), state.scales, len(state.sites)
        kinds, null = sorting.kinds, fit_null(values, sorting.kinds)
        mean = kinds.each(null.rate) * kinds.depth
        weights = mean / (1 + kinds.each(null.dispersion) * mean)
        gradient, information = weights * (kinds.counts / mean - 1), kinds.total(weights)
        working = sorting.spread(kinds.centred(gradient) * kinds.each(n_sites / information))
        profiles = scales.examine(working, test=False).profiles
        gower = np.array([[model.spectrum.gower] for model in scales.models])
        screen = gaussian = scales.best(profiles)
        if state.is_large:
            screen = scales.best(list(map(partial(_for_counts, information), profiles, gower)))
        place = np.argsort(np.argsort(-screen.log_ratio, axis=0), axis=0)
        promising = (place < self.n_refined) & (screen.log_ratio > 1e-6)
        gain, variance = screen.log_ratio * promising, np.minimum(screen.ratio * screen.noise, 1 / gower) * promising
        # What the process explains, the null's dispersion had to.
        dispersion = np.maximum((1 + null.dispersion) * np.exp(-variance * gower) - 1, 0.01)
        dispersion = np.where(promising, dispersion, null.dispersion)

        refined, tolerance = promising, 1e-2 if state.is_large else 5e-4
        if state.is_large:
            highest = gain.max(axis=0)
            refined = promising & (gain >= _CLOSE * highest) & (highest >= _LEAST_REFINED) & (state.purpose != "calls")
            gain *= ~refined.any(axis=0)
        for number, (model, genes) in enumerate(zip(scales.models, refined)):
            if genes.any():
                start = null.rate[genes], variance[number, genes], dispersion[number, genes]
                fit = fit_count_process(model.spectrum, values[:, genes], state.depths.of_sites, *start, tolerance)
                gain[number, genes] = fit.bound - null.bound[genes]
                variance[number, genes], dispersion[number, genes] = fit.variance, fit.dispersion

        found = {"gain": gain, "spatial": variance * gower, "variance": variance, "dispersion": dispersion}
        best = at_best(found | {"length": scales.lengths}, gain)
        log_p = np.zeros(len(kinds))
        if state.purpose != "statistic":
            residuals = scales.examine(sorting.spread(kinds.centred(gradient / np.sqrt(weights))), fit=False)
            # The tail is that of a Gaussian likelihood ratio, which a sparse gene's bound falls far short of.
            ratio = np.where(best["gain"] > 0, np.maximum(best["gain"], gaussian.log_ratio.max(axis=0)), 0)
            # One huge count can raise either with no help from its neighbours. It does not sway the score test.
            log_p = np.maximum(scales.ratio_null.log_tail(ratio, residuals.genes), scales.score_test(residuals))
        return {
            "score": best["gain"],
            "log_pval": log_p,
            "effect": best["spatial"],
            "status": rate_status(values, state.depths.of_sites),
            "length_scale": np.where(best["gain"] > 0, best["length"], np.nan),
            "variance": best["variance"],
            "dispersion": best["dispersion"],
            "pval_published": np.exp(log_chi2_tail(2 * best["gain"], 1)),
        }


def _for_counts(information: FloatArray, profile: Profile, gower: FloatArray) -> Profile:
    """The Gaussian model's ratio as an approximation to the bound.

    A log mean of variance v raises the mean by exp(v / 2), of which that model knows the first two terms. The rest is
    what keeps a few neighbouring counts from being much evidence. Its factor is the one that fits real genes best.
    """
    half = np.minimum(profile.ratio * profile.noise * gower, 50) / 2
    log_ratio = profile.log_ratio - 1.5 * information[:, None] * (np.expm1(half) - half)
    return profile._replace(log_ratio=np.maximum(log_ratio, -50))
