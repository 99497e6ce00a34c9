"""The geometry that the Gaussian-process methods share: sites, and a kernel at a series of lengths."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from svgenes._runtime.messages import report
from svgenes._space.kernels import GAUSSIAN, decompose, length_grid
from svgenes._space.sites import Sites
from svgenes._stats.blocks import gene_sums, with_values
from svgenes._stats.centred import Centred
from svgenes._stats.design import orthonormal_basis
from svgenes._stats.gaussian_process import GaussianModel, Profile
from svgenes._stats.kernel_tests import LikelihoodRatioNull, ScoreTest
from svgenes._stats.multiple import simes
from svgenes._stats.split import Rotation, Split
from svgenes._types import Array, Block, Columns, FloatArray
from svgenes.methods import Method, Section, UntestableSectionError, status_where

MIN_SITES = 9
ONE_POSITION = "detected at one position"


@dataclass(frozen=True, kw_only=True)
class SiteMethod(Method):
    """A method that works on a section's sites. Its state must have ``sites``."""

    max_sites: int = 25_000

    def __post_init__(self) -> None:
        # Spectra take up to 10 kB per site.
        self.require_number("max_sites", above=99, at_most=500_000, whole=True)

    def block_size(self, section: Section) -> int:
        return int(np.clip(min(2**22 // min(section.n_spots, self.max_sites), 2**24 // section.n_spots), 8, 256))

    def sites_of(self, section: Section) -> Sites:
        """The section's sites, in tile order."""
        if section.n_spots > self.max_sites:
            report(
                f"svgenes: a section's spots are pooled into {self.max_sites:,} sites, which hides finer patterns; "
                "max_sites sets that number."
            )
        return section.once("sites", lambda: enough_sites(Sites.of(section.coords, self.max_sites)).in_tiles())

    def score(self, state: Any, block: Block) -> Columns:
        values = state.sites.values(block)
        kept = np.diff(values.indptr) > 1  # Or there are no two values to correlate.
        if not kept.any():
            return {"score": np.zeros(len(kept)), "status": np.full(len(kept), ONE_POSITION)}
        row = np.cumsum(kept) - 1
        columns = {name: each[row] for name, each in self.score_sites(state, values[:, kept]).items()}
        return columns | {"status": np.where(kept, columns["status"], ONE_POSITION)}

    @abstractmethod
    def score_sites(self, state: Any, values: Block) -> Columns:
        """Score sites x genes; the columns must include ``status``."""


def enough_sites(sites: Sites) -> Sites:
    """Refuse a section with too few."""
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


def status_of(squares: FloatArray, values: Block) -> Array:
    """Set aside genes of which, by their residuals' sum of squares, only rounding errors are left."""
    return status_where((squares <= 1e-20 * gene_sums(values, values.data**2), "no residual variance"))


def rate_status(counts: Block, depth: FloatArray) -> Array:
    """Set aside genes whose counts are in exact proportion to depth."""
    rates = with_values(counts, counts.data / depth[counts.indices])
    return status_of(Centred.of(rates).squares, rates)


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


class Examined(NamedTuple):
    """What one rotation at each length tells of centred genes."""

    genes: Centred
    #: For each length, the Gaussian model as genes x ratios.
    profiles: list[Profile]
    #: The score tests' statistics, as lengths x genes.
    statistics: FloatArray


@dataclass(frozen=True, eq=False)
class Scales:
    """The Gaussian kernel at ten lengths."""

    lengths: FloatArray
    models: tuple[GaussianModel, ...]
    tests: tuple[ScoreTest, ...]
    ratio_null: LikelihoodRatioNull
    #: Sites x lengths: the tests' ``own``.
    diagonals: FloatArray
    rotations: tuple[Rotation, ...] = ()

    @classmethod
    def of(cls, section: Section, coords: FloatArray, shapes: FloatArray) -> "Scales":
        """Decompose the kernels on distinct positions that are in tile order, for split genes with these shapes."""
        scales = section.once("scales", partial(cls._decomposed, section, coords))
        return replace(scales, rotations=tuple(Rotation.of(model.spectrum, shapes) for model in scales.models))

    @classmethod
    def _decomposed(cls, section: Section, coords: FloatArray) -> "Scales":
        lengths = length_grid(coords)
        models, tests, sketches = zip(*section.map(partial(_scale, coords), lengths))
        ratio_null = LikelihoodRatioNull.of([test.null for test in tests], [test.level for test in tests], sketches)
        return cls(lengths, models, tests, ratio_null, np.column_stack([test.own for test in tests]))

    def examine(self, residuals: Split, *, fit: bool = True, test: bool = True) -> Examined:
        """Take centred genes. The profiles are left empty without ``fit``, and the statistics without ``test``."""
        genes, own = residuals.moments(self.diagonals if test else self.diagonals[:, :0])
        parts, profiles, statistics = residuals.parts(), [], []
        squares = np.split(genes.squares, np.cumsum([len(part) for part in parts]))
        for number, (model, rotation) in enumerate(zip(self.models, self.rotations)):
            fits, forms = [], []
            for rotated, part_squares in zip(map(rotation, parts), squares):
                fits += [model.profile(rotated, part_squares)] if fit else []
                forms += [self.tests[number].form(rotated)] if test else []
            profiles += [Profile.joined(fits)] if fit else []
            statistics += [np.concatenate(forms) - own[:, number]] if test else []
        return Examined(genes, profiles, np.array(statistics))

    def best(self, profiles: list[Profile]) -> Profile:
        """The Gaussian model's best fit, as lengths x genes."""
        return Profile(*map(np.array, zip(*map(GaussianModel.best, self.models, profiles))))

    def score_test(self, examined: Examined) -> FloatArray:
        """The log p-value of Simes' combination of each length's score test."""
        log_p = [test.log_tail(each, examined.genes) for test, each in zip(self.tests, examined.statistics)]
        return simes(np.transpose(log_p))


def _scale(coords: FloatArray, length: float) -> tuple[GaussianModel, ScoreTest, FloatArray]:
    spectrum = decompose(coords, GAUSSIAN, length)
    test = ScoreTest.of(spectrum)
    return GaussianModel.of(spectrum.compact()), test, test.sketch(spectrum)
