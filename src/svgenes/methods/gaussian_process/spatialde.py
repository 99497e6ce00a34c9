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
from svgenes._types import Block, Columns, FloatArray
from svgenes.methods import Genes, Info, Method, Section, register
from svgenes.methods._fits import Read, Rows
from svgenes.methods.gaussian_process._histology import fit_patterns
from svgenes.methods.gaussian_process._naivede import Stabiliser, likelihood_ratio_test
from svgenes.methods.gaussian_process._periodogram import Periodogram
from svgenes.methods.gaussian_process._scales import MAX_SPOTS, Scales, at_best, sites_of

#: Each pattern's number of parameters.
_PATTERNS = {"general": 4, "periodic": 4, "linear": 3}
#: Of the genes that are grouped into patterns, at most this many values are held at once.
_MOST_VALUES = 2**23


@dataclass(frozen=True)
class _State:
    sites: Sites
    stabiliser: Stabiliser
    scales: Scales
    #: The periodic model at each length, then the linear one.
    rivals: list[GaussianModel]
    periodogram: Periodogram


@register
@dataclass(frozen=True, kw_only=True)
class SpatialDE(Method):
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
        max_spots=MAX_SPOTS,
    )

    def __post_init__(self) -> None:
        self.require_choice("classify", (True, False))
        self.require_number("n_patterns", above=-1, at_most=100, whole=True)

    def survey(self, section: Section, genes: Genes) -> tuple[Sites, Stabiliser]:
        sites = sites_of(section)
        nuisance = np.log(sites.averaging @ section.depth)[:, None]
        if section.covariates is not None:
            nuisance = np.c_[nuisance, sites.averaging @ section.covariates]
        return sites, Stabiliser.of(section, genes, sites.values, nuisance)

    def prepare(self, section: Section, survey: tuple[Sites, Stabiliser]) -> _State:
        sites, stabiliser = survey
        scales, rivals = Scales.of(section, sites.coords), []
        if self.classify:
            periodic = section.once(
                "periodic", lambda: section.map(partial(_periodic_model, sites.coords), scales.lengths)
            )
            rivals = [*periodic, GaussianModel.of(linear_spectrum(sites.coords))]
        return _State(sites, stabiliser, scales, rivals, Periodogram.of(sites.coords))

    def score(self, state: _State, block: Block) -> Columns:
        values = state.sites.values(block)
        residuals = state.stabiliser.residuals(values)
        columns = likelihood_ratio_test(state.scales, residuals, values)
        return columns | _classify(state, residuals, columns["llr"], columns["log_pval"]) if self.classify else columns

    def explain(self, state: _State, results: Columns, read: Read) -> dict[str, list[Rows]]:
        called = np.flatnonzero(benjamini_hochberg(results["log_pval"]) < 0.05)
        if not (self.n_patterns and len(called)):
            return {}
        best = called[np.argsort(-results["score"][called])][: max(_MOST_VALUES // len(state.sites), 50)]
        values = state.stabiliser.residuals(state.sites.values(read(np.sort(best))))[np.argsort(np.argsort(best))]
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


def _classify(state: _State, residuals: FloatArray, general: FloatArray, log_p: FloatArray) -> Columns:
    squares = np.vecdot(residuals, residuals)
    fits = np.array([model.fit(model.spectrum.rotate(residuals), squares).log_ratio for model in state.rivals])
    periodic = at_best({"llr": fits[:-1], "period": state.scales.lengths}, fits[:-1])
    penalty = np.log(len(state.sites)) * np.array(list(_PATTERNS.values()))
    bic = penalty - 2 * np.c_[general, periodic["llr"], fits[-1]]
    # As published; the usual weights are exp(-BIC / 2).
    probability = special.softmax(-bic, axis=1)
    # The kernel's ten periods are too far apart to measure one by, and a gene without a pattern has none.
    period = [state.periodogram.period(own) if p < np.log(0.01) else np.nan for own, p in zip(residuals, log_p)]
    return {
        "pattern": np.array(list(_PATTERNS))[bic.argmin(axis=1)],
        "period": np.array(period),
        "period_published": np.where(periodic["llr"] > 0, periodic["period"], np.nan),
        **{f"prob_{name}": column for name, column in zip(_PATTERNS, probability.T)},
    }
