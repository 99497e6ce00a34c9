"""C-SIDE."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from svgenes._checks import require_number
from svgenes._space.splines import thin_plate_basis
from svgenes._stats.blocks import dense_genes
from svgenes._stats.design import orthonormal_basis
from svgenes._stats.score_tests import wald, wald_shortfall
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Block, Columns, FloatArray
from svgenes.methods import Info, Section, UntestableSectionError, register
from svgenes.methods._base import OK
from svgenes.methods._fits import Read, Rows, best_fits
from svgenes.methods.cell_type._additive import fit_log_linear_rates
from svgenes.methods.cell_type._regression import (
    RIDGE,
    CellTypeRegression,
    Model,
    NullFit,
    surface_deviation,
    surface_step,
)
from svgenes.methods.cell_type._surface_maps import surface_rows

_MAX_COVARIATES = 20
#: The precision of a prior that keeps a stored surface in bounds where its type has few counts.
_SURFACE_RIDGE = 1


@register
@dataclass(frozen=True, kw_only=True)
class CSIDE(CellTypeRegression):
    r"""C-SIDE: does a cell type's expression follow a smooth surface, or a covariate that you give?

    The cell types of a spot add their expression. With their weights :math:`w_k` and depth :math:`N`,

    .. math:: \mu = N \sum_k w_k \exp(\beta_{k0} + X \beta_k),

    where :math:`X` is a thin-plate spline basis or the covariate. Each type's :math:`\beta_k` gets a joint score test
    that allows for the other types' and for overdispersion.

    ``score`` is :math:`-\log_{10}` of the smallest p-value over types, and ``effect`` the standard deviation of
    :math:`X \beta_k` over the type's cells.

    Parameters
    ----------
    min_weight
        Cell types whose weights sum to less are not tested; with labels, this is a number of cells.
    n_basis
        The number of thin-plate functions, the constant included.
    covariate_key
        An ``obs`` column or ``obsm`` entry to test in place of the spline, such as the distance to a tumour. Labels are
        compared with the first of them.
    n_fits
        The cell types' surfaces are stored for this many of each section's best genes.
    """

    n_basis: int = 15
    covariate_key: str | None = None
    n_fits: int = 6

    additive: ClassVar[bool] = True

    info: ClassVar[Info] = Info(
        key="cside",
        name="C-SIDE",
        category="cell_type",
        family="regression",
        test="fixed effect",
        null="Expression per unit of depth is a weighted sum of one constant per cell type",
        citation="Cable et al. (2022), Nature Methods 19:1076",
        effect="Standard deviation of log expression within a cell type",
        needs_counts=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("n_basis", self.n_basis, above=3, at_most=50, whole=True)
        self.require_number("n_fits", above=-1, whole=True)
        if self.covariate_key is not None and self.n_basis != CSIDE.n_basis:
            raise ValueError("covariate_key takes the place of the spline that n_basis sets; pass one of them.")

    def points_of(self, section: Section) -> tuple[FloatArray, int]:
        if self.covariate_key is None:
            return super().points_of(section)
        values = section.inputs["covariate_key"]
        if values.shape[1] > 1 and np.allclose(values.sum(axis=1), 1):
            values = values[:, 1:]
        if not np.ptp(values, axis=0).any():
            raise UntestableSectionError(f"covariate_key={self.covariate_key!r} is constant")
        if values.shape[1] > _MAX_COVARIATES:
            raise UntestableSectionError(f"covariate_key has more than {_MAX_COVARIATES} columns or labels")
        ranges = np.ptp(values, axis=0)
        return values / np.where(ranges > 0, ranges, 1), section.n_spots

    def basis_of(self, section: Section) -> Callable[[FloatArray], FloatArray]:
        def spline(points: FloatArray) -> FloatArray:
            basis = thin_plate_basis(points, self.n_basis)
            basis -= basis.mean(axis=0)
            varies = basis.std(axis=0) > 1e-8
            return orthonormal_basis(basis[:, varies], tolerance=1e-6) * np.sqrt(len(points))

        def covariate(points: FloatArray) -> FloatArray:
            return (points - points.mean(axis=0)) * (np.ptp(points, axis=0) > 0)

        return spline if self.covariate_key is None else covariate

    def test(self, model: Model, fits: Sequence[NullFit]) -> list[Columns]:
        return [self._test_types(fit) for fit in fits]

    def explain(self, state: Model, results: Columns, read: Read) -> dict[str, list[Rows]]:
        def surfaces(gene: Block) -> Iterator[Rows]:
            for mixture in state.mixtures:
                fit, patches = self._fit(mixture, dense_genes(gene)[:, mixture.spots]), mixture.surfaces
                # The spots of a patch have the same rates, so they are fitted as one.
                sums = patches.patch_sums(fit.counts), patches.by_type(mixture.depth)
                dispersion = fit.dispersion * len(patches.basis) / len(mixture.spots)
                found = fit_log_linear_rates(*sums, patches.basis, fit.scale, dispersion, _SURFACE_RIDGE)[0]
                yield from surface_rows(fit, found[0, :, 1:], state.status == OK)

        return {"fits": best_fits(results, read, self.n_fits, surfaces)}

    def _test_types(self, fit: NullFit) -> Columns:
        surfaces = fit.mixture.surfaces
        score, information, variance = fit.normal_equations()
        coefficients, covariance = surface_step(score, information, variance)
        statistic = wald(coefficients, covariance)
        df = np.linalg.matrix_rank(surfaces.spread, tol=1e-10) if coefficients.size else np.zeros(1)
        shortfall = np.ones_like(statistic)
        # A covariate may single out a few spots, whose zeros the correction would make too much of.
        if self.covariate_key is None:
            model_half = surface_step(score, information, information)[1] * fit.spots.model_half[:, None, None, None]
            shortfall = wald_shortfall(covariance, model_half, np.maximum(df, 1))
        log_p = np.where(df > 0, log_chi2_tail(statistic / shortfall, np.maximum(df, 1)), np.nan)
        columns = {"score": -log_p / np.log(10), "log_pval": log_p, "statistic": statistic}
        if self.covariate_key is not None:
            full = fit_log_linear_rates(
                fit.counts, fit.mixture.constant.matrix, surfaces.basis, fit.scale, fit.dispersion, RIDGE
            )
            coefficients, errors = (part[..., 1:] for part in full)
            for number in range(coefficients.shape[2]):
                name = "log2_fold_change" + f"_{number + 1}" * (coefficients.shape[2] > 1)
                columns[name], columns[f"{name}_se"] = (
                    part[..., number] / np.log(2) for part in (coefficients, errors)
                )
        return columns | {"effect": surface_deviation(coefficients, covariance, surfaces.spread)}
