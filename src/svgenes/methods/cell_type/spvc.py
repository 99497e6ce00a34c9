"""spVC."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from svgenes._space.splines import tensor_spline_basis
from svgenes._stats.blocks import dense_genes
from svgenes._stats.design import Design, solve
from svgenes._stats.glm import Fit, fit_glm, moment_dispersion
from svgenes._stats.multiple import benjamini_hochberg, cauchy
from svgenes._stats.score_tests import spot_scores
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Block, Columns, FloatArray
from svgenes.methods import Info, Section, UntestableSectionError, register
from svgenes.methods._base import OK
from svgenes.methods._fits import Read, Rows, best_fits
from svgenes.methods.cell_type._regression import RIDGE, CellTypeRegression, Model, NullFit
from svgenes.methods.cell_type._shared_surface import Directions, Terms
from svgenes.methods.cell_type._surface_maps import surface_rows

#: Smoothing parameters to try, relative to the largest eigenvalue of a term's information.
_PENALTIES = np.geomspace(1e-6, 1e4, 201)
#: The numbers of leading directions that the p-value looks at.
_RANKS = (2, 5, 12, 30)
#: A variance that leaves a term all but unpenalised.
_FREE = 100
_OWN, _SHARED = slice(-1), slice(-1, None)


@dataclass(frozen=True, eq=False)
class _Model(Model):
    #: The basis at the patches of all mixtures.
    shared: Design


@register
@dataclass(frozen=True, kw_only=True)
class SpVC(CellTypeRegression):
    r"""spVC: does a cell type have a spatial pattern that differs from the baseline type's?

    With weights :math:`w_k` of the cell types, depth :math:`N` and position :math:`s`,

    .. math:: \log \mu = \log N + \sum_k w_k \beta_k + \gamma_0(s) + \sum_{k \ne \text{baseline}} w_k \gamma_k(s).

    Each :math:`\gamma` is a quadratic spline with a penalty :math:`\lambda \int |\nabla \gamma|^2`. Wood's statistic
    sums a term's squared standardised scores over as many leading directions as it has effective degrees of freedom,
    with :math:`\lambda` chosen by cross-validation. That choice looks at the data, so the p-value instead joins the
    sums over 2, 5, 12 and 30 directions by Cauchy combination, with :math:`\gamma_0` left unpenalised. Its null
    also lets the types of a spot add their counts.

    ``score`` is :math:`-\log_{10}` of the smallest published p-value over types, and ``effect`` the standard deviation
    of :math:`\gamma_k` over the type's cells.

    Parameters
    ----------
    min_weight
        Cell types whose weights sum to less are not tested; with labels, this is a number of cells.
    baseline
        The type that the others are compared with; by default the last one that has ``min_weight``.
    n_splines
        The number of B-splines along each axis; by default 6, or 4 in 3D.
    two_step
        Call a type only if it passes the published screen: without the types' own surfaces, both the shared one and
        the type's difference from the baseline must be significant.
    n_fits
        The cell types' surfaces are stored for this many of each section's best genes.
    """

    baseline: str | None = None
    n_splines: int | None = None
    two_step: bool = False
    n_fits: int = 6

    info: ClassVar[Info] = Info(
        key="spvc",
        name="spVC",
        category="cell_type",
        family="regression",
        test="random effect",
        null="All cell types share one spatial pattern, or have none",
        citation="Yu and Li (2024), Genome Biology 25:103",
        effect="Standard deviation of a cell type's own pattern, in log expression",
        needs_counts=True,
        rotation_invariant=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_number("n_splines", above=2, at_most=10, whole=True)
        self.require_choice("two_step", (False, True))
        self.require_number("n_fits", above=-1, whole=True)

    def basis_of(self, section: Section) -> Callable[[FloatArray], FloatArray]:
        extent, n_splines = section.coords.max(axis=0), self._n_splines(section)
        if n_splines ** len(extent) > 125:
            raise UntestableSectionError("n_splines may be at most 5 in 3D")
        return lambda points: tensor_spline_basis(points / np.where(extent > 0, extent, 1), n_splines)

    def n_products(self, section: Section) -> int:
        # Along an axis, a spline overlaps only itself and two neighbours on each side.
        return (3 * self._n_splines(section) - 3) ** section.coords.shape[1]

    def _n_splines(self, section: Section) -> int:
        return self.n_splines or (6 if section.coords.shape[1] == 2 else 4)

    def prepare(self, section: Section, survey: None) -> _Model:
        model = super().prepare(section, survey)
        common = [name for name, status in zip(section.groups, model.status) if status == OK]
        if len(common) < 2:
            raise UntestableSectionError(f"fewer than two cell types have min_weight={self.min_weight:g}")
        baseline = common[-1] if self.baseline is None else str(self.baseline)
        if baseline not in common:
            raise UntestableSectionError(f"baseline={baseline!r} is none of the cell types with min_weight, {common}")
        status = np.where(np.array(section.groups) == baseline, "baseline", model.status)
        designs = [mixture.surfaces.design for mixture in model.mixtures]
        shared = designs[0]
        if len(designs) > 1:
            shared = Design(np.vstack([each.matrix for each in designs]), self.n_products(section))
        return _Model(model.mixtures, status, model.weights, model.purpose, shared)

    def test(self, model: _Model, fits: Sequence[NullFit]) -> list[Columns]:  # type: ignore[override]
        pilot, ridge = _pilot(model, fits)
        terms = _terms(model, fits, pilot.coefficients, len(ridge))
        variances = terms.choose_variances()
        has_term = np.concatenate([model.status[fit.mixture.types] == OK for fit in fits])
        spread = np.concatenate([fit.mixture.surfaces.spread for fit in fits])[has_term]
        columns = _published_test(terms.directions(variances, _OWN), spread)

        # The other types borrow a column, which their status discards.
        places = np.split(np.cumsum(has_term) - 1, np.cumsum([len(fit.mixture.types) for fit in fits])[:-1])
        if model.purpose == "statistic":
            columns["log_pval"] = -np.log(10) * columns["score"]
            return [{name: values[:, own] for name, values in columns.items()} for own in places]

        # The penalty leaves a sparse gene's residuals more degrees of freedom, which matters in a small section.
        covariance = np.linalg.inv(model.shared.gram(pilot.mean) + np.diag(ridge))
        n_fitted = len(ridge) - np.diagonal(covariance, axis1=1, axis2=2) @ ridge
        terms = _terms(model, [fit.for_pvalues for fit in fits], pilot.coefficients, n_fitted)
        shared = {"gene_pval_shared": np.exp(_fixed_rank_test(terms.directions(variances, _SHARED)))}
        # What a penalty holds back of the shared surface would pass for the types' own.
        variances[:, _SHARED] = _FREE
        columns["log_pval"] = _fixed_rank_test(terms.directions(variances, _OWN))
        if self.two_step:
            log_shared, log_constant = _first_step(model, fits, pilot.coefficients, terms)
            shared["gene_pval_first_step"], columns["pval_constant"] = (
                np.exp(log_shared),
                np.exp(log_constant[:, has_term]),
            )
        return [{name: values[:, own] for name, values in columns.items()} | shared for own in places]

    def finish(self, state: Model, columns: Columns) -> Columns:
        if not self.two_step or state.purpose == "statistic":
            return columns
        tests = np.log(np.c_[columns["pval_first_step"], columns["group_pval_constant"]])
        passed = np.transpose([benjamini_hochberg(term) < 0.05 for term in tests.T])
        return columns | {"group_passes": passed[:, :1] & passed[:, 1:] & columns.get("group_passes", True)}

    def explain(self, state: _Model, results: Columns, read: Read) -> dict[str, list[Rows]]:
        def surfaces(gene: Block) -> Iterator[Rows]:
            fits = [self._fit(mixture, dense_genes(gene)[:, mixture.spots]) for mixture in state.mixtures]
            pilot, ridge = _pilot(state, fits)
            terms = _terms(state, fits, pilot.coefficients, len(ridge))
            *own, shared = terms.estimate(terms.choose_variances())[0]
            for fit in fits:
                whole = [shared + (own.pop(0) if status == OK else 0) for status in state.status[fit.mixture.types]]
                yield from surface_rows(fit, np.array(whole), np.isin(state.status, [OK, "baseline"]))

        return {"fits": best_fits(results, read, self.n_fits, surfaces)}


def _pilot(model: _Model, fits: Sequence[NullFit]) -> tuple[Fit, FloatArray]:
    """The shared surface alone, and its light penalty. The full model is linearised around it."""
    counts = np.hstack([fit.mixture.surfaces.patch_sums(fit.counts) for fit in fits])
    expected = np.hstack([fit.mixture.surfaces.patch_sums(fit.mean) for fit in fits])
    ridge = np.r_[1e-6, np.ones(model.shared.matrix.shape[1] - 1)]
    return fit_glm(counts, model.shared, expected, ridge=ridge, tolerance=0.05), ridge


def _first_step(
    model: Model, fits: Sequence[NullFit], pilot: FloatArray, terms: Terms
) -> tuple[FloatArray, FloatArray]:
    """Without the types' own surfaces, the log p-values of the shared one and of each constant against the baseline."""
    types, size = np.concatenate([fit.mixture.types for fit in fits]), pilot.shape[1] - 1
    variances = np.full((len(pilot), terms.score.shape[1] // size), 1e-9)
    variances[:, _SHARED] = _FREE

    # The normal equations of the constants, then of the shared surface.
    score = np.c_[np.zeros((len(pilot), len(types))), -pilot[:, 1:]]
    information = np.tile(np.diag(np.r_[np.full(len(types), RIDGE), np.ones(size)]), (len(pilot), 1, 1))
    constants, start, shared = [], 0, slice(len(types), None)
    for fit in fits:
        own, (scores, gram) = slice(start, start := start + len(fit.mixture.types)), _around(fit, pilot, 0)
        score[:, own] = scores[..., 0]
        score[:, shared] += scores[..., 1:].sum(axis=1)
        information[:, own, own] += gram[:, :, 0, :, 0]
        information[:, own, shared] = gram[:, :, 0, :, 1:].sum(axis=2)
        information[:, shared, own] = information[:, own, shared].mT
        information[:, shared, shared] += gram[:, :, 1:, :, 1:].sum(axis=(1, 3))
        constants.append(np.log(fit.mean / fit.mixture.depth) @ np.linalg.pinv(fit.mixture.weights).T)
    contrasts = np.eye(len(types), score.shape[1])
    contrasts -= contrasts[model.status[types] == "baseline"]
    difference = (np.hstack([*constants, pilot[:, 1:]]) + solve(information, score)) @ contrasts.T
    variance = np.vecdot(contrasts @ np.linalg.inv(information), contrasts)
    return _fixed_rank_test(terms.directions(variances, _SHARED)), log_chi2_tail(difference**2 / variance, 1)


def _terms(model: Model, fits: Sequence[NullFit], pilot: FloatArray, n_fitted: FloatArray | float) -> Terms:
    """The full model's normal equations, around a shared surface that took ``n_fitted`` degrees of freedom."""
    used = np.minimum(n_fitted / sum(len(fit.mixture.spots) for fit in fits), 0.5)
    return Terms.of([(*_linearised(fit, pilot, used), model.status[fit.mixture.types] == OK) for fit in fits])


def _around(fit: NullFit, pilot: FloatArray, used: FloatArray | float) -> tuple[FloatArray, FloatArray]:
    """The score and information of a mixture's surfaces where each is the pilot's."""
    surfaces = fit.mixture.surfaces
    mean = fit.mean * np.exp(pilot @ surfaces.basis.T).take(surfaces.patch, axis=1)
    n_fitted = surfaces.n_types + used * len(surfaces.patch)
    spots = spot_scores(fit.counts, mean, moment_dispersion(fit.counts, mean), n_fitted)
    return surfaces.scores(spots.residual), surfaces.gram(spots.variance)


def _linearised(fit: NullFit, pilot: FloatArray, used: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The same where they are zero, with the types' constants allowed for."""
    score, gram = _around(fit, pilot, used)
    score += (gram.sum(axis=3) @ pilot[:, None, :, None])[..., 0]

    n_genes, n_types, _ = score.shape
    constants = gram[:, :, 0, :, 0] * (1 + 1e-10 * np.eye(n_types)) + 1e-12 * np.eye(n_types)
    cross = gram[:, :, 0, :, 1:].reshape(n_genes, n_types, -1)
    explained = np.linalg.solve(constants, cross)
    information = gram[:, :, 1:, :, 1:]
    information = information - (cross.mT @ explained).reshape(information.shape)
    return score[..., 1:] - (score[:, None, :, 0] @ explained).reshape(n_genes, n_types, -1), information


def _published_test(directions: Directions, spread: FloatArray) -> Columns:
    values, vectors, z = directions
    # With the scale known, generalised cross-validation is Mallows' criterion.
    relative = values / values[..., :1].clip(1e-300)
    shares = relative[..., None, :] / (relative[..., None, :] + _PENALTIES[:, None])
    best = (2 * shares.sum(axis=-1) - np.vecdot(shares * (2 - shares), z[..., None, :] ** 2)).argmin(axis=-1)
    share = relative / (relative + _PENALTIES[best, None])
    edf = share.sum(axis=-1)
    counted = np.clip(np.maximum(edf, 1)[..., None] - np.arange(values.shape[-1]), 0, 1)
    log_p = log_chi2_tail(np.vecdot(counted, z**2), np.maximum(edf, 1))
    coefficients = (vectors @ (share * z / np.sqrt(values.clip(1e-300)))[..., None])[..., 0]
    return {
        "score": -log_p / np.log(10),
        "effect": np.sqrt(np.vecdot(coefficients, (spread @ coefficients[..., None])[..., 0]).clip(0)),
        "pval_published": np.exp(log_p),
        "edf": edf,
    }


def _fixed_rank_test(directions: Directions) -> FloatArray:
    values, _, z = directions
    ranks = np.minimum(_RANKS, values.shape[-1]) - 1
    return cauchy(
        log_chi2_tail(np.cumsum(z**2, axis=-1)[..., ranks], np.cumsum(values > 0, axis=-1)[..., ranks].clip(1))
    )
