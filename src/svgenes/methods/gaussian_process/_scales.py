"""The geometry that the Gaussian-process methods share: sites, and a kernel at a series of lengths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from svgenes._space.kernels import GAUSSIAN, decompose, length_grid
from svgenes._space.sites import Sites
from svgenes._stats.centred import Centred
from svgenes._stats.design import orthonormal_basis
from svgenes._stats.gaussian_process import GaussianModel, Profile
from svgenes._stats.kernel_tests import LikelihoodRatioNull, ScoreTest
from svgenes._stats.multiple import simes
from svgenes._types import Array, Columns, FloatArray
from svgenes.methods import Section, UntestableSectionError, status_where

MIN_SITES = 9
#: Spectra take up to 10 kB per spot.
MAX_SPOTS = 500_000
_CACHED_VALUES = 2**17


def sites_of(section: Section) -> Sites:
    """The section's sites, if there are enough of them."""
    sites = Sites.of(section.coords)
    if len(sites) < MIN_SITES:
        raise UntestableSectionError(f"fewer than {MIN_SITES} distinct positions")
    return sites


def design_of(section: Section, sites: Sites) -> FloatArray:
    """Sites x orthonormal columns that span the intercept and the covariates."""
    ones = np.ones((len(sites), 1))
    design = orthonormal_basis(
        ones if section.covariates is None else np.c_[ones, sites.averaging @ section.covariates]
    )
    if len(sites) <= 2 * design.shape[1]:
        raise UntestableSectionError("too many covariate columns for the number of distinct positions")
    return design


def centred(values: FloatArray) -> FloatArray:
    """Genes x sites, less each gene's mean."""
    return values - values.mean(axis=1, keepdims=True)


def piecewise(fit: Callable[[FloatArray], Sequence[FloatArray]], counts: FloatArray) -> list[FloatArray]:
    """Run an elementwise fit on as few genes at a time as stay in the cache; the kernels' products want many more."""
    size = max(_CACHED_VALUES // counts.shape[1], 1)
    fits = (fit(counts[start : start + size]) for start in range(0, len(counts), size))
    return [np.concatenate(parts) for parts in zip(*fits)]


def status_of(residuals: FloatArray, values: FloatArray) -> Array:
    """Set aside genes without two values to correlate, and those of which only rounding errors are left."""
    return status_where(
        (np.count_nonzero(values, axis=1) < 2, "detected at one position"),
        (np.ptp(residuals, axis=1) <= 1e-10 * np.abs(values).max(axis=1), "no residual variance"),
    )


def credible(log_ratio: FloatArray, log_p: FloatArray, *, slack: float = 2) -> FloatArray:
    """A log-likelihood ratio or the like, cut back where it is out of all proportion to the gene's valid p-value.

    The ratio of an ordinary gene is about ``-log_p``, far below the limit. One with a few counts can reach hundreds by
    chance, and would top the ranking.
    """
    return np.minimum(log_ratio, slack + log_p**2 / 2)


def at_best(columns: Columns, by: FloatArray) -> Columns:
    """From arrays of lengths x genes, or lengths alone, take each gene's entry where ``by`` is highest."""
    # Fits that end at zero variance tie up to rounding; the first of them is taken.
    best = np.argmax(by >= by.max(axis=0) - 1e-9, axis=0)
    genes = np.arange(by.shape[1])
    return {name: values[best, genes] if values.ndim == 2 else values[best] for name, values in columns.items()}


@dataclass(frozen=True, eq=False)
class Scales:
    """The Gaussian kernel at ten lengths."""

    lengths: FloatArray
    models: tuple[GaussianModel, ...]
    tests: tuple[ScoreTest, ...]
    ratio_null: LikelihoodRatioNull

    @classmethod
    def of(cls, section: Section, coords: FloatArray) -> "Scales":
        """Decompose the kernels on distinct positions that are in tile order."""
        return section.once("scales", partial(cls._decomposed, section, coords))

    @classmethod
    def _decomposed(cls, section: Section, coords: FloatArray) -> "Scales":
        lengths = length_grid(coords)
        models, tests, sketches = zip(*section.map(partial(_scale, coords), lengths))
        ratio_null = LikelihoodRatioNull.of([test.null for test in tests], [test.level for test in tests], sketches)
        return cls(lengths, models, tests, ratio_null)

    def fit(self, values: FloatArray) -> Profile:
        """The Gaussian model's best fit to centred values, as lengths x genes."""
        squares = np.vecdot(values, values)
        fits = [model.fit(model.spectrum.rotate(values), squares) for model in self.models]
        return Profile(*map(np.array, zip(*fits)))

    def score_test(self, residuals: FloatArray) -> FloatArray:
        """The log p-value of Simes' combination of each length's score test."""
        residuals = centred(residuals)
        genes = Centred.of_rows(residuals)
        log_p = [
            test.log_tail(test.statistic(residuals, model.spectrum.rotate(residuals)), genes)
            for model, test in zip(self.models, self.tests)
        ]
        return simes(np.transpose(log_p))


def _scale(coords: FloatArray, length: float) -> tuple[GaussianModel, ScoreTest, FloatArray]:
    spectrum = decompose(coords, GAUSSIAN, length)
    test = ScoreTest.of(spectrum)
    return GaussianModel.of(spectrum.compact()), test, test.sketch(spectrum)
