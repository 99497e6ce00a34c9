"""SpatialDE."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special

from svgenes._space.kernels import COSINE, decompose, linear_spectrum
from svgenes._space.sites import Sites
from svgenes._stats.gaussian_process import GaussianModel
from svgenes._stats.multiple import benjamini_hochberg
from svgenes._stats.split import Rotation, Split
from svgenes._types import Block, Columns, FloatArray
from svgenes.methods import Genes, Info, Section, register
from svgenes.methods._fits import Read, Rows
from svgenes.methods.gaussian_process._histology import fit_patterns
from svgenes.methods.gaussian_process._naivede import Stabiliser, likelihood_ratio_test
from svgenes.methods.gaussian_process._periodogram import Periodogram
from svgenes.methods.gaussian_process._scales import Scales, SiteMethod, at_best

#: Each pattern's number of parameters.
_PATTERNS = {"general": 4, "periodic": 4, "linear": 3}
#: Of the genes that are grouped into patterns, at most this many values are held at once.
_MOST_VALUES = 2**23


@dataclass(frozen=True)
class _State:
    sites: Sites
    stabiliser: Stabiliser
    scales: Scales
    #: The periodic model at each length, then the linear one; none if patterns are not classified.
    rivals: list[tuple[GaussianModel, Rotation]]
    periodogram: Periodogram


@register
@dataclass(frozen=True, kw_only=True)
class SpatialDE(SiteMethod):
    r"""SpatialDE: is a Gaussian process a better model of a gene than independent noise?

    Stabilised counts, with log depth regressed out, follow :math:`N(\mu, \sigma^2 (K + \delta I))` with
    :math:`K = \exp(-d^2 / 2 l^2)`. The likelihood is maximised at each of ten lengths :math:`l`.

    ``score`` is the log-likelihood ratio (LLR), and ``effect`` the fraction of spatial variance (FSV).

    Parameters
    ----------
    classify
        Also fit periodic and linear kernels, and choose among the three kinds of pattern by BIC.
    n_patterns
        Group the significant genes into at most this many patterns (automatic expression histology); 0 skips that.
    max_sites
        A larger section's spots are pooled, in equal numbers, into at most this many sites.
    """

    classify: bool = True
    n_patterns: int = 5

    info: ClassVar[Info] = Info(
        key="spatialde",
        name="SpatialDE",
        family="Gaussian process",
        test="random effect",
        null="Stabilised expression, given depth, is independent noise",
        citation="Svensson, Teichmann and Stegle (2018), Nature Methods 15:343",
        effect="Fraction of spatial variance",
        covariates=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_choice("classify", (True, False))
        self.require_number("n_patterns", above=-1, at_most=100, whole=True)

    def survey(self, section: Section, genes: Genes) -> tuple[Sites, Stabiliser]:
        sites = self.sites_of(section)
        nuisance = np.log(sites.averaging @ section.depth)[:, None]
        if section.covariates is not None:
            nuisance = np.c_[nuisance, sites.averaging @ section.covariates]
        return sites, Stabiliser.of(section, genes, nuisance, sites.values)

    def prepare(self, section: Section, survey: tuple[Sites, Stabiliser]) -> _State:
        sites, stabiliser = survey
        scales, models = Scales.of(section, sites.coords, stabiliser.shapes), []
        if self.classify and section.purpose != "calls":
            decomposed = partial(section.map, partial(_periodic_model, sites.coords), scales.lengths)
            periodic = section.once("periodic", decomposed)
            models = [*periodic, GaussianModel.of(linear_spectrum(sites.coords).compact())]
        rivals = [(model, Rotation.of(model.spectrum, stabiliser.shapes)) for model in models]
        return _State(sites, stabiliser, scales, rivals, Periodogram.of(sites.coords))

    def score_sites(self, state: _State, values: Block) -> Columns:
        residuals = state.stabiliser.residuals(values)
        columns = likelihood_ratio_test(state.scales, residuals)
        return columns | _classify(state, residuals, columns) if state.rivals else columns

    def explain(self, state: _State, results: Columns, read: Read) -> dict[str, list[Rows]]:
        called = np.flatnonzero(benjamini_hochberg(results["log_pval"]) < 0.05)
        if not (self.n_patterns and len(called)):
            return {}
        best = called[np.argsort(-results["score"][called])][: max(_MOST_VALUES // len(state.sites), 50)]
        values = state.stabiliser.residuals(state.sites.values(read(np.sort(best)))).dense[np.argsort(np.argsort(best))]
        # Many genes can outweigh a length that is too short for them, but not one that is too long.
        length = np.quantile(np.nan_to_num(results["length_scale"][best]), 0.1, method="lower")
        number = np.abs(state.scales.lengths - length).argmin()
        patterns, shares = fit_patterns(state.scales.models[number].spectrum, values, self.n_patterns)
        site_of, names = state.sites.averaging.indices, np.array([f"P{k + 1}" for k in range(len(patterns))])
        maps = zip(names, patterns[:, site_of])
        return {
            "patterns": [{"pattern": name, "spot": np.arange(len(site_of)), "value": value} for name, value in maps],
            "memberships": [{"gene": best, "pattern": names[shares.argmax(axis=1)], "probability": shares.max(axis=1)}],
        }


def _periodic_model(coords: FloatArray, period: float) -> GaussianModel:
    return GaussianModel.of(decompose(coords, COSINE, period).compact())


def _classify(state: _State, residuals: Split, general: Columns) -> Columns:
    profiles = ((model, model.profile(rotate(residuals), general["_squares"])) for model, rotate in state.rivals)
    fits = np.array([model.best(profile).log_ratio for model, profile in profiles])
    periodic = at_best({"llr": fits[:-1], "period": state.scales.lengths}, fits[:-1])
    penalty = np.log(len(state.sites)) * np.array(list(_PATTERNS.values()))
    bic = penalty - 2 * np.c_[general["llr"], periodic["llr"], fits[-1]]
    # As published; the usual weights are exp(-BIC / 2).
    probability = special.softmax(-bic, axis=1)
    # The kernel's ten periods are too far apart to measure one by, and a gene without a pattern has none.
    period, patterned = np.full(len(residuals), np.nan), general["log_pval"] < np.log(0.01)
    if patterned.any():
        period[patterned] = np.concatenate(list(map(state.periodogram.periods, residuals.of_genes(patterned).pieces())))
    return {
        "pattern": np.array(list(_PATTERNS))[bic.argmin(axis=1)],
        "period": period,
        "period_published": np.where(periodic["llr"] > 0, periodic["period"], np.nan),
        **{f"prob_{name}": column for name, column in zip(_PATTERNS, probability.T)},
    }
