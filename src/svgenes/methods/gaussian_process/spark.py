"""SPARK."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import ClassVar

import numpy as np

from svgenes._space.kernels import COSINE, GAUSSIAN, Kernel, decompose, length_grid
from svgenes._space.sites import Sites
from svgenes._stats.centred import Centred
from svgenes._stats.design import Design
from svgenes._stats.kernel_tests import ScoreTest, WeightedMoments
from svgenes._stats.multiple import cauchy, simes
from svgenes._stats.spectrum import Spectrum
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Array, Block, Columns, FloatArray
from svgenes.methods import Info, Method, Section, register
from svgenes.methods.gaussian_process._pql import fit_poisson_mixed
from svgenes.methods.gaussian_process._scales import (
    MAX_SPOTS,
    centred,
    credible,
    design_of,
    piecewise,
    sites_of,
    status_of,
)

_NAMES = [f"{kind}{number}" for kind in ("gaus", "cos") for number in range(1, 6)]


@dataclass(frozen=True)
class _State:
    sites: Sites
    depth: FloatArray
    design: Design
    lengths: FloatArray
    kernels: list[tuple[Spectrum, ScoreTest, WeightedMoments]]


@register
@dataclass(frozen=True, kw_only=True)
class Spark(Method):
    r"""SPARK: score tests for a spatial random effect in an overdispersed Poisson regression.

    The null model, :math:`\log \mu = \log N + X\beta + e` with independent normal :math:`e`, is fitted by penalised
    quasi-likelihood. Its weighted residuals :math:`r` give :math:`Q = r^T K r` for five Gaussian and five cosine
    kernels. The published p-value is their Cauchy combination.

    ``score`` is :math:`-\log_{10}` of the published p-value, and ``effect`` the largest autocorrelation of :math:`r`
    under a Gaussian kernel.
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
        max_spots=MAX_SPOTS,
    )

    def block_size(self, section: Section) -> int:
        return int(np.clip(2**20 // section.n_spots, 16, 256))

    def prepare(self, section: Section, survey: None) -> _State:
        sites = sites_of(section)
        design, lengths = Design(design_of(section, sites)), length_grid(sites.coords)[2:7]
        shapes = product((GAUSSIAN, COSINE), lengths)
        kernels = section.once("kernels", lambda: section.map(partial(_kernel, sites.coords), shapes))
        return _State(sites, sites.averaging @ section.depth, design, lengths, kernels)

    def score(self, state: _State, block: Block) -> Columns:
        counts = state.sites.values(block)
        weights, residuals, variance = piecewise(
            lambda some: fit_poisson_mixed(some, state.design, state.depth), counts
        )
        residuals = centred(residuals)
        genes = Centred.of_rows(residuals)
        # The residuals' covariance is diag(weights) less the outer products of these columns x genes x sites.
        values, vectors = np.linalg.eigh(state.design.gram(weights))
        roots = vectors / np.sqrt(np.maximum(values, 1e-10 * values[:, -1:]))[:, None]
        fixed = weights * (roots.transpose(2, 0, 1) @ state.design.matrix.T)

        published, valid, correlation = [], [], []
        for spectrum, test, moments in state.kernels:
            rotated = spectrum.rotate(residuals)
            trace, square_trace, inflation = moments.of_genes(spectrum, weights, fixed)
            scale = square_trace / trace
            published.append(log_chi2_tail(rotated**2 @ spectrum.values / scale, trace / scale))
            statistic = test.statistic(residuals, rotated)
            valid.append(test.log_tail(statistic / np.sqrt(inflation), genes))
            correlation.append(statistic / (genes.squares * max(test.level, 1e-9)))

        by_kernel = np.transpose(published)
        combined = cauchy(np.where(by_kernel > np.log(0.999), np.log(0.99), by_kernel), largest_p=0.999)
        log_p = simes(np.transpose(valid))
        return {
            "score": credible(-combined, log_p) / np.log(10),
            "log_pval": log_p,
            "effect": np.max(correlation[:5], axis=0),
            "status": status_of(counts / state.depth, counts / state.depth),
            "tau": variance,
            "pval_published": np.exp(combined),
            **{f"pval_{name}": np.exp(each) for name, each in zip(_NAMES, valid)},
            **{f"pval_published_{name}": np.exp(each) for name, each in zip(_NAMES, published)},
        }

    def describe(self, state: _State) -> dict[str, str | float | Array]:
        return {f"length{number}": float(length) for number, length in enumerate(state.lengths, start=1)}


def _kernel(coords: FloatArray, choice: tuple[Kernel, float]) -> tuple[Spectrum, ScoreTest, WeightedMoments]:
    spectrum = decompose(coords, *choice)
    return spectrum.compact(), ScoreTest.of(spectrum), WeightedMoments.of(spectrum)
