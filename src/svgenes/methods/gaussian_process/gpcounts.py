"""GPcounts."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from svgenes._space.sites import Sites
from svgenes._stats.centred import Centred
from svgenes._stats.design import Design
from svgenes._stats.glm import fit_negative_binomial
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Block, Columns, FloatArray
from svgenes.methods import Info, Method, Section, register
from svgenes.methods.gaussian_process._count_process import LEAST_DISPERSION, fit_count_process, null_bound
from svgenes.methods.gaussian_process._scales import MAX_SPOTS, Scales, at_best, centred, sites_of, status_of


@dataclass(frozen=True)
class _State:
    sites: Sites
    depth: FloatArray
    scales: Scales


@register
@dataclass(frozen=True, kw_only=True)
class GpCounts(Method):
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
        max_spots=MAX_SPOTS,
    )

    def __post_init__(self) -> None:
        self.require_number("n_refined", whole=True, at_most=10)

    def block_size(self, section: Section) -> int:
        return int(np.clip(2**20 // section.n_spots, 16, 256))

    def prepare(self, section: Section, survey: None) -> _State:
        sites = sites_of(section)
        return _State(sites, sites.averaging @ section.depth, Scales.of(section, sites.coords))

    def score(self, state: _State, block: Block) -> Columns:
        counts, scales = state.sites.values(block), state.scales
        null = fit_negative_binomial(counts, Design(np.ones((len(state.sites), 1))), state.depth)
        dispersion = np.maximum(null.dispersion, LEAST_DISPERSION)
        weights = null.mean / (1 + dispersion[:, None] * null.mean)
        gradient = weights * (counts / null.mean - 1)
        screen = scales.fit(centred(gradient) / weights.mean(axis=1, keepdims=True))
        place = np.argsort(np.argsort(-screen.log_ratio, axis=0), axis=0)
        promising = (place < self.n_refined) & (screen.log_ratio > 1e-6)

        baseline = null_bound(counts, null.mean, dispersion)
        gain, variance, spatial = np.zeros((3, *promising.shape))
        dispersions = np.tile(dispersion, (len(promising), 1))
        for number, (model, genes) in enumerate(zip(scales.models, promising)):
            if genes.any():
                start = np.minimum((screen.ratio * screen.noise)[number, genes], 1 / model.spectrum.gower)
                # What the process explains, the null's dispersion had to.
                left = np.maximum((1 + dispersion[genes]) * np.exp(-start * model.spectrum.gower) - 1, 0.01)
                fit = fit_count_process(model.spectrum, counts[genes], null.mean[genes], start, left)
                gain[number, genes], variance[number, genes] = fit.bound - baseline[genes], fit.variance
                spatial[number, genes], dispersions[number, genes] = fit.variance * model.spectrum.gower, fit.dispersion

        found = {"gain": gain, "spatial": spatial, "variance": variance, "dispersion": dispersions}
        best = at_best(found | {"length": scales.lengths}, gain)
        residuals = centred(gradient / np.sqrt(weights))
        log_p = scales.ratio_null.log_tail(best["gain"], Centred.of_rows(residuals))
        return {
            "score": best["gain"],
            # One huge count can raise the bound with no help from its neighbours. It does not sway the score test.
            "log_pval": np.maximum(log_p, scales.score_test(residuals)),
            "effect": best["spatial"],
            "status": status_of(counts / state.depth, counts / state.depth),
            "length_scale": np.where(best["gain"] > 0, best["length"], np.nan),
            "variance": best["variance"],
            "dispersion": best["dispersion"],
            "pval_published": np.exp(log_chi2_tail(2 * best["gain"], 1)),
        }
