"""SPARK."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import ClassVar

import numpy as np
from scipy import sparse

from svgenes._space.kernels import COSINE, GAUSSIAN, Kernel, decompose, length_grid
from svgenes._space.sites import Sites
from svgenes._stats.design import Design
from svgenes._stats.kernel_tests import RunWeights, ScoreTest, WeightedMoments, short_runs
from svgenes._stats.kinds import Depths, Sorting
from svgenes._stats.multiple import cauchy, simes
from svgenes._stats.spectrum import Spectrum
from svgenes._stats.split import Rotation
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Array, Block, Columns, FloatArray
from svgenes.methods import Info, Section, register
from svgenes.methods.gaussian_process._pql import Regression, fit_poisson_mixed
from svgenes.methods.gaussian_process._scales import SiteMethod, credible, design_of, rate_status

_NAMES = [f"{kind}{number}" for kind in ("gaus", "cos") for number in range(1, 6)]


@dataclass(frozen=True)
class _State:
    sites: Sites
    depths: Depths
    #: None without covariates.
    design: Design | None
    lengths: FloatArray
    runs: sparse.csc_array
    kernels: list[tuple[Rotation, ScoreTest, WeightedMoments]]


@register
@dataclass(frozen=True, kw_only=True)
class Spark(SiteMethod):
    r"""SPARK: score tests for a spatial random effect in an overdispersed Poisson regression.

    The null model, :math:`\log \mu = \log N + X\beta + e` with independent normal :math:`e`, is fitted by penalised
    quasi-likelihood. Its weighted residuals :math:`r` give :math:`Q = r^T K r` for five Gaussian and five cosine
    kernels. The published p-value is their Cauchy combination.

    ``score`` is :math:`-\log_{10}` of the published p-value, and ``effect`` the largest autocorrelation of :math:`r`
    under a Gaussian kernel.

    Parameters
    ----------
    max_sites
        A larger section's spots are pooled, in equal numbers, into at most this many sites.
    """

    info: ClassVar[Info] = Info(
        key="spark",
        name="SPARK",
        family="Gaussian process",
        test="random effect",
        null="Counts, given depth and covariates, are independent and overdispersed Poisson",
        citation="Sun, Zhu and Zhou (2020), Nature Methods 17:193",
        effect="Largest autocorrelation of the residuals under a Gaussian kernel",
        needs_counts=True,
        covariates=True,
    )

    def block_size(self, section: Section) -> int:
        # With covariates, the fit takes many arrays of genes x sites.
        return max(super().block_size(section) // (1 if section.covariates is None else 8), 8)

    def prepare(self, section: Section, survey: None) -> _State:
        sites = self.sites_of(section)
        design = None if section.covariates is None else Design(design_of(section, sites))
        lengths, depths = length_grid(sites.coords)[2:7], Depths.of(sites.amounts(section.depth))
        runs, shapes = short_runs(len(sites)), product((GAUSSIAN, COSINE), lengths)
        kernels = section.once("kernels", lambda: section.map(partial(_kernel, sites.coords, runs), shapes))
        rotating = [(Rotation.of(spectrum, depths.shapes), test, moments) for spectrum, test, moments in kernels]
        return _State(sites, depths, design, lengths, runs, rotating)

    def score_sites(self, state: _State, values: Block) -> Columns:
        sorting = (Sorting.of if state.design is None else Sorting.site_by_site)(values, state.depths)
        model = Regression(sorting.kinds, state.design)
        fit = fit_poisson_mixed(model)
        residuals = sorting.spread(model.kinds.centred(fit.residuals))
        genes, own = residuals.moments(np.column_stack([test.own for _, test, _ in state.kernels]))
        weights = _run_weights(state, sorting, model, fit.weights)

        published, valid, correlation = [], [], []
        for (rotate, test, moments), on_diagonal in zip(state.kernels, own.T):
            form = test.form(rotate(residuals))
            trace, square_trace, inflation = moments.of_genes(rotate.spectrum, weights)
            scale = square_trace / trace
            published.append(log_chi2_tail(form / scale, trace / scale))
            statistic = form - on_diagonal
            valid.append(test.log_tail(statistic / np.sqrt(inflation), genes))
            correlation.append(statistic / (genes.squares * max(test.level, 1e-9)))

        by_kernel = np.transpose(published)
        combined = cauchy(np.where(by_kernel > np.log(0.999), np.log(0.99), by_kernel), largest_p=0.999)
        log_p = simes(np.transpose(valid))
        return {
            "score": credible(-combined, log_p) / np.log(10),
            "log_pval": log_p,
            "effect": np.max(correlation[:5], axis=0),
            "status": rate_status(values, state.depths.of_sites),
            "tau": fit.variance,
            "pval_published": np.exp(combined),
            **{f"pval_{name}": np.exp(each) for name, each in zip(_NAMES, valid)},
            **{f"pval_published_{name}": np.exp(each) for name, each in zip(_NAMES, published)},
        }

    def describe(self, state: _State) -> dict[str, str | float | Array]:
        return {f"length{number}": float(length) for number, length in enumerate(state.lengths, start=1)}


def _kernel(
    coords: FloatArray, runs: sparse.csc_array, choice: tuple[Kernel, float]
) -> tuple[Spectrum, ScoreTest, WeightedMoments]:
    spectrum = decompose(coords, *choice)
    return spectrum.compact(), ScoreTest.of(spectrum), WeightedMoments.of(spectrum, runs)


def _run_weights(state: _State, sorting: Sorting, model: Regression, weights: FloatArray) -> RunWeights:
    """The residuals' covariance."""
    values, vectors = np.linalg.eigh(model.gram(weights))
    roots = vectors / np.sqrt(np.maximum(values, 1e-10 * values[:, -1:]))[:, None]
    uneven, stored = model.kinds.centred(weights), state.kernels[0][0].spectrum.stored
    terms = [uneven, uneven**2, *(weights * model.fitted(root) for root in roots.transpose(2, 0, 1))]
    uneven, squares, *fixed = (stored(sorting.spread(term).pooled(state.runs)) for term in terms)
    return RunWeights(model.kinds.total(weights) / len(state.sites), uneven, squares, np.array(fixed))
