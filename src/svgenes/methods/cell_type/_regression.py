"""What the cell-type regressions share: the fit without space, its goodness, and the tables by gene and by type."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from svgenes._checks import require_number
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.blocks import dense_genes, gene_sums
from svgenes._stats.design import Design, orthonormal_basis
from svgenes._stats.glm import fit_glm, moment_dispersion
from svgenes._stats.multiple import simes
from svgenes._stats.score_tests import SpotScores, one_step, one_step_on, spot_scores, wald
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Array, Block, Columns, FloatArray, IntArray
from svgenes.methods import Method, Section, UntestableSectionError, status_where
from svgenes.methods._base import OK
from svgenes.methods.cell_type._additive import fit_rates
from svgenes.methods.cell_type._enough import FEW_COUNTS, MIN_COUNTS, scored_if
from svgenes.methods.cell_type._surfaces import Surfaces

#: The precision of a prior on log rates: weak, but it steadies a type that hardly expresses a gene.
RIDGE = 0.1
_MAX_MIXED_TYPES = 40


@dataclass(frozen=True, eq=False)
class Mixture:
    """Cell types that share spots, and so are fitted together: all of them for proportions, each alone for labels."""

    spots: IntArray
    types: IntArray
    depth: FloatArray
    #: Spots x types.
    weights: FloatArray
    #: The columns of the fit without space, and those followed by the terms that would show it to be wrong.
    constant: Design
    extended: Design
    #: Depth x weight, where the fit without space mixes types on the log scale but they might add their counts.
    exposure: Design | None
    surfaces: Surfaces


@dataclass(frozen=True, eq=False)
class Model:
    """A section's mixtures."""

    mixtures: list[Mixture]
    #: Per cell type, ``"ok"`` or why it is not tested.
    status: Array
    #: Spots x types.
    weights: FloatArray
    #: See ``Section.purpose``.
    purpose: str


@dataclass(frozen=True, eq=False)
class NullFit:
    """One mixture's fit in which each type's expression is the same everywhere."""

    mixture: Mixture
    counts: FloatArray
    mean: FloatArray
    dispersion: FloatArray
    spots: SpotScores
    #: Genes x types: the factor that turns ``spots`` into scores of each type's log rate, and the type's own counts.
    scale: FloatArray
    type_counts: FloatArray
    #: The fit that lets types mix either way, if that is another.
    blend: "NullFit | None" = None

    @property
    def for_pvalues(self) -> "NullFit":
        """The fit that valid p-values refer to."""
        return self.blend or self

    def normal_equations(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The score of every surface coefficient, its information and its variance."""
        surfaces = self.mixture.surfaces
        both = self.scale[:, :, None, None, None] * self.scale[:, None, None, :, None]
        score = surfaces.scores(self.spots.residual) * self.scale[..., None]
        return score, surfaces.gram(self.spots.information) * both, surfaces.gram(self.spots.variance) * both


def surface_step(score: FloatArray, information: FloatArray, variance: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Each type's non-constant coefficients, and their covariance, after one step in all types' surfaces at once."""
    n_genes, n_types, n_functions = score.shape
    shape = (n_genes, n_types * n_functions, -1)
    ridge = np.tile(np.r_[1e-8, np.full(n_functions - 1, RIDGE)], n_types)
    step, covariance = one_step(score.reshape(shape[:2]), information.reshape(shape), variance.reshape(shape), ridge)
    return step.reshape(score.shape)[..., 1:], np.einsum("gkakb->gkab", covariance.reshape(variance.shape))[..., 1:, 1:]


def surface_deviation(coefficients: FloatArray, covariance: FloatArray, spread: FloatArray) -> FloatArray:
    """The standard deviation of each type's surface over its cells, less what noise would give."""
    excess = coefficients[..., None] * coefficients[..., None, :] - covariance
    return np.sqrt(np.maximum((excess * spread).sum(axis=(-2, -1)), 0))


@dataclass(frozen=True, kw_only=True)
class CellTypeRegression(Method):
    """A regression with a surface for each cell type. A subclass gives the basis and the test."""

    min_weight: float = 30

    #: Whether the types of a spot add their expression, and not its logarithm.
    additive: ClassVar[bool] = False
    #: The number of patches at whose centres the basis is evaluated.
    n_patches: ClassVar[int] = 1500

    def __post_init__(self) -> None:
        if self.min_weight != 0:
            require_number("min_weight", self.min_weight)

    @abstractmethod
    def basis_of(self, section: Section) -> Callable[[FloatArray], FloatArray]:
        """Return the function that evaluates the non-constant basis functions at some of the section's points."""

    @abstractmethod
    def test(self, model: Model, fits: Sequence[NullFit]) -> list[Columns]:
        """Return for each mixture its columns, genes x types: ``score``, ``log_pval``, ``effect`` and any others.

        One that starts with ``gene_`` is the same for all types, and goes to the table by gene.
        """

    def points_of(self, section: Section) -> tuple[FloatArray, int]:
        """Return what the surfaces are functions of, and the most patches to cut it into."""
        return section.coords, self.n_patches

    def n_products(self, section: Section) -> int | None:
        """Return the most dimensions that products of two basis functions span, if that is known."""
        return None

    def prepare(self, section: Section, survey: None) -> Model:
        weights = section.proportions
        assert weights is not None
        common = weights.sum(axis=0) >= self.min_weight
        if not common.any():
            raise UntestableSectionError(f"no cell type has a total weight of min_weight={self.min_weight:g}")
        if (np.count_nonzero(weights, axis=1) == 1).all():
            parts = [(np.flatnonzero(weights[:, type_]), np.array([type_])) for type_ in np.flatnonzero(common)]
        elif len(common) <= _MAX_MIXED_TYPES:
            parts = [(np.arange(len(weights)), np.arange(len(common)))]
        else:
            raise UntestableSectionError(f"proportions of more than {_MAX_MIXED_TYPES} cell types; merge some")
        (points, n_patches), basis_at = self.points_of(section), self.basis_of(section)

        def mixture(part: tuple[IntArray, IntArray]) -> Mixture:
            spots, types = part
            stop_if_interrupted()
            own, depth = weights[np.ix_(spots, types)], section.depth[spots]
            constant = Design(own * depth[:, None] if self.additive else own)
            own_patches = max(n_patches * len(spots) // section.n_spots, n_patches // 4)
            surfaces = Surfaces(own, points[spots], basis_at, own_patches, self.n_products(section))
            exposure = None if self.additive or len(types) == 1 else Design(own * depth[:, None])
            return Mixture(spots, types, depth, own, constant, _extended_design(own, depth), exposure, surfaces)

        mixtures, fixed = section.map(mixture, parts), np.zeros(len(common), bool)
        for each in mixtures:
            fixed[each.types] = np.trace(each.surfaces.spread, axis1=1, axis2=2) < 1e-12
        if (fixed | ~common).all():
            raise UntestableSectionError("no cell type varies in position or in the covariate")
        status = status_where((~common, "too rare"), (fixed, "constant position or covariate"))
        return Model(mixtures, status, weights, section.purpose)

    def block_size(self, section: Section) -> int:
        size = int(np.clip(2**19 // section.n_spots, 4, 64) // max(len(section.groups) // 8, 1) or 1)
        # Most genes of a transcriptome are set aside; fuller blocks save spVC a tenth of its time on two threads.
        return size * (2 if section.n_genes > 10_000 and section.n_spots < 2**17 else 1)

    def score(self, state: Model, block: Block) -> Columns:
        enough = gene_sums(block) >= MIN_COUNTS
        if not self.additive:  # A type's counts are then known before the fit.
            enough &= (block.T @ state.weights >= MIN_COUNTS)[:, state.status == OK].any(axis=1)
        return scored_if(enough, partial(self._score, state), block)

    def _score(self, model: Model, block: Block) -> Columns:
        counts = dense_genes(block)
        fits = [self._fit(mixture, counts.take(mixture.spots, axis=1)) for mixture in model.mixtures]
        return _tables(model, [fit.for_pvalues for fit in fits], self.test(model, fits))

    def _fit(self, mixture: Mixture, counts: FloatArray) -> NullFit:
        """Poisson weights will do here: the tests allow for the constants again, with negative-binomial weights."""
        if self.additive:
            scale = fit_rates(counts, mixture.constant)
            mean, type_counts = scale @ mixture.constant.matrix.T, scale * mixture.constant.matrix.sum(axis=0)
        else:
            mean = fit_glm(counts, mixture.constant, mixture.depth, ridge=RIDGE, tolerance=0.01).mean
            type_counts = counts @ mixture.weights
            scale = np.ones_like(type_counts)
        dispersion = moment_dispersion(counts, mean)
        spots = spot_scores(counts, mean, dispersion, len(mixture.types))
        spots = spots.scaled(mixture.depth / mean) if self.additive else spots
        fit = NullFit(mixture, counts, mean, dispersion, spots, scale, type_counts)
        return fit if mixture.exposure is None else replace(fit, blend=_blend(fit, mixture.exposure))


def _blend(fit: NullFit, exposure: Design) -> NullFit:
    """Move a log-scale fit towards the additive one, as far as the counts ask.

    Real cells add their counts. What the log scale misses of that follows the proportions, and passes for a pattern.
    """
    gap = fit_rates(fit.counts, exposure) @ exposure.matrix.T - fit.mean
    middle = fit.mean + gap / 2
    weighted = gap / (middle + fit.dispersion[:, None] * middle**2)
    share = np.clip(np.vecdot(weighted, fit.counts - fit.mean) / np.vecdot(weighted, gap).clip(1e-300), 0, 1)
    mean = fit.mean + share[:, None] * gap
    dispersion = moment_dispersion(fit.counts, mean)
    spots = spot_scores(fit.counts, mean, dispersion, len(fit.mixture.types))
    return replace(fit, mean=mean, dispersion=dispersion, spots=spots)


def _extended_design(weights: FloatArray, depth: FloatArray) -> Design:
    """The weights, then what is new in their squares and in the log of depth."""
    known, terms = orthonormal_basis(weights), np.c_[weights**2, np.log(depth)]
    new = terms - known @ (known.T @ terms)
    new = new[:, np.linalg.norm(new, axis=0) > 1e-6 * np.linalg.norm(terms, axis=0)]
    return Design(np.c_[weights, orthonormal_basis(new, tolerance=1e-5)])


def _goodness_of_fit(fits: Sequence[NullFit]) -> FloatArray:
    """The p-value of the terms that the fit without space leaves out."""
    statistic, df = np.zeros(len(fits[0].counts)), np.zeros(len(fits[0].counts))
    for fit in fits:
        step, covariance = one_step_on(fit.mixture.extended, fit.spots)
        extra, expressed = slice(len(fit.mixture.types), None), fit.counts.sum(axis=1) >= MIN_COUNTS
        statistic += np.where(expressed, wald(step[:, extra], covariance[:, extra, extra]), 0)
        df += expressed * step[:, extra].shape[1]
    return np.exp(log_chi2_tail(statistic, np.maximum(df, 1)))


def _tables(model: Model, fits: Sequence[NullFit], tests: Sequence[Columns]) -> Columns:
    n_genes = len(fits[0].counts)
    by_type: Columns = {}
    for fit, test in zip(fits, tests):
        for name, values in (test | {"counts": fit.type_counts, "dispersion": fit.dispersion[:, None]}).items():
            by_type.setdefault(name, np.full((n_genes, len(model.status)), np.nan))[:, fit.mixture.types] = values
    skipped, few = model.status != OK, by_type["counts"] < MIN_COUNTS
    failed = ~np.isfinite(by_type["score"] + by_type["log_pval"])
    tested = ~(skipped | few | failed)
    by_type = {name: np.where(tested | (name == "counts"), values, np.nan) for name, values in by_type.items()}
    best = np.arange(n_genes), np.where(tested, by_type["score"], -np.inf).argmax(axis=1)
    return {
        **{name: by_type[name][best] for name in ("score", "effect", "dispersion")},
        "log_pval": simes(by_type["log_pval"]),
        **{name.removeprefix("gene_"): by_type.pop(name)[best] for name in list(by_type) if name.startswith("gene_")},
        **({} if model.purpose == "calls" else {"pval_fit": _goodness_of_fit(fits)}),
        "status": status_where(((skipped | few).all(axis=1), FEW_COUNTS)),
        **{f"group_{name}": values for name, values in by_type.items()},
        "group_status": np.where(skipped, model.status, status_where((few, FEW_COUNTS), (failed, "fit failed"))),
    }
