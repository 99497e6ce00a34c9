"""The multiscale score test within each cell type."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from svgenes._stats.blocks import gene_sums
from svgenes._stats.multiple import simes
from svgenes._types import Array, Block, Columns, FloatArray, IntArray
from svgenes.methods import Genes, Info, Method, Section, UntestableSectionError, register
from svgenes.methods._base import OK
from svgenes.methods.multiscale._depth import estimate_depth
from svgenes.methods.multiscale._geometry import Grids, PreparedTest
from svgenes.methods.multiscale._levels import frame_and_order, lay_pyramid
from svgenes.methods.multiscale._mixtures import Mixtures
from svgenes.methods.multiscale._noise import Depth
from svgenes.methods.multiscale._residuals import weighted_basis

_MIN_SPOTS = 20
_TOO_RARE = f"cell type fills fewer than {_MIN_SPOTS} spots"
_NO_ROOM = "cell type's positions allow no test"


@dataclass(frozen=True, eq=False)
class _Labelled:
    """Single cells: the overall test on each tested type's own cells."""

    cells: list[IntArray]
    geometries: list[PreparedTest]

    def columns(self, block: Block) -> Columns:
        by_cell = block.tocsr()
        parts = [geometry.columns(by_cell[cells].tocsc()) for cells, geometry in zip(self.cells, self.geometries)]
        names = [name for name in max(parts, key=len) if not name.startswith("spatial_variance")]
        blank = np.full(block.shape[1], np.nan)  # A type in a smaller region has fewer levels.
        columns = {name: np.column_stack([part.get(name, blank) for part in parts]) for name in names}
        return columns | {"finest_scale": np.tile([own.lengths[0] for own in self.geometries], (len(blank), 1))}


@dataclass(frozen=True, eq=False)
class _Fit:
    """How well a mean for each type describes a gene, by least squares with weights 1 / size."""

    size: FloatArray
    basis: FloatArray
    #: Further orthonormal columns, for the squares of the proportions.
    curves: FloatArray

    @classmethod
    def of(cls, proportions: FloatArray, depth: Depth) -> "_Fit":
        design = proportions if depth.covariates is None else np.c_[proportions, depth.covariates]
        basis, wider = weighted_basis(depth.size, design), weighted_basis(depth.size, np.c_[design, proportions**2])
        directions = np.linalg.svd(wider.T @ (basis * depth.size[:, None]))[0]
        return cls(depth.size, basis, wider @ directions[:, basis.shape[1] :])

    def columns(self, block: Block) -> Columns:
        squares = gene_sums(block, block.data**2 / self.size[block.indices])
        fitted = (block.T @ self.basis) ** 2
        residual = squares - fitted.sum(axis=1)
        columns = {"explained_by_types": fitted[:, 1:].sum(axis=1) / (squares - fitted[:, 0])}
        if n_curves := self.curves.shape[1]:
            noise = residual / max(len(self.size) - self.basis.shape[1], 1)
            columns["lack_of_fit"] = ((block.T @ self.curves) ** 2).sum(axis=1) / n_curves / noise
        return columns


@dataclass(frozen=True, eq=False)
class _Types:
    tests: _Labelled | Mixtures
    #: The types that ``tests`` covers, and every type's status.
    covered: IntArray
    status: Array
    fit: _Fit


@register
@dataclass(frozen=True, kw_only=True)
class MultiscaleCellType(Method):
    r"""The multiscale score test by cell type: does a gene vary in space within a type, beyond the types' arrangement?

    With labels, this is the overall test on each type's cells. With proportions :math:`\pi`, a gene has a mean for each
    type, and a type's features are the tent weights times the part of its proportion that the other types do not
    explain nearby. A gene's p-value joins its types by Simes' rule.

    ``score`` is :math:`-\log_{10} p`. ``effect`` is the shrunk share of the residual variance, where the type is, that
    nearby spots have in common: for a gene, that of its best type.

    Parameters
    ----------
    finest_scale
        The spacing of the finest grid, in the coordinates' unit. By default it is that of a type's cells, or for
        mixtures twice that of the spots.
    """

    finest_scale: float | None = None

    info: ClassVar[Info] = Info(
        key="multiscale",
        name="Multiscale",
        category="cell_type",
        family="multiscale",
        test="random effect",
        null="Within each cell type, expression is independent of position, given depth and covariates",
        citation="This package",
        effect="Share of a cell type's residual variance that nearby spots have in common",
        prefers_counts=True,
        covariates=True,
    )

    def __post_init__(self) -> None:
        self.require_number("finest_scale")

    def block_size(self, section: Section) -> int:
        return max(super().block_size(section), 8)

    def survey(self, section: Section, genes: Genes) -> Depth:
        return estimate_depth(section, genes, frame_and_order(section)[1])

    def prepare(self, section: Section, survey: Depth) -> _Types:
        proportions = section.proportions
        assert proportions is not None
        covered = np.flatnonzero(proportions.sum(axis=0) >= _MIN_SPOTS)
        if not len(covered):
            raise UntestableSectionError(f"every {_TOO_RARE}")
        status = np.full(proportions.shape[1], _TOO_RARE, object)
        status[covered] = _NO_ROOM
        tests: _Labelled | Mixtures
        if (proportions.max(axis=1) == 1).all():
            cells = [np.flatnonzero(proportions[:, index]) for index in covered]
            found = [self._geometry(section, survey, own) for own in cells]
            works = np.array([geometry is not None for geometry in found])
            tests = _Labelled([own for own, ok in zip(cells, works) if ok], list(filter(None, found)))
            covered = covered[works]
            status[covered] = OK
        else:
            # A node needs more spots than it has types to tell apart.
            pyramid = lay_pyramid(section, self.finest_scale, least_doublings=1)
            tests = Mixtures.of(section, pyramid, survey, covered)
            works = np.all([[null.kept.any() for null in own.nulls] for own in tests.classes], axis=0)
            status[covered[works]] = OK
        if not works.any():
            raise UntestableSectionError("no cell type's positions allow a test")
        return _Types(tests, covered, status, _Fit.of(proportions, survey))

    def _geometry(self, section: Section, depth: Depth, cells: IntArray) -> PreparedTest | None:
        coords, own_depth = section.coords[cells], depth.at(cells)
        n_covariates = 0 if own_depth.covariates is None else own_depth.covariates.shape[1]
        if not np.ptp(coords, axis=0).any() or len(cells) <= 2 * (n_covariates + 1):
            return None
        own = replace(section, coords=coords, depth=section.depth[cells], n_detected=section.n_detected[cells])
        with suppress(UntestableSectionError):
            return PreparedTest.of(own, Grids.of(own, lay_pyramid(own, self.finest_scale)), own_depth)
        return None

    def score(self, state: _Types, block: Block) -> Columns:
        found, genes = state.tests.columns(block), np.arange(block.shape[1])
        status = np.tile(state.status, (len(genes), 1))
        status[:, state.covered] = np.where(state.status[state.covered] == OK, found.pop("status"), _NO_ROOM)
        by_type = {name: np.full(status.shape, np.nan) for name in found}
        for name, values in by_type.items():
            values[:, state.covered] = found[name]
            values[status != OK] = np.nan
        log_p, best = simes(by_type["log_pval"]), np.nan_to_num(by_type["log_pval"], nan=np.inf).argmin(axis=1)
        return {
            "score": -log_p / np.log(10),
            "log_pval": log_p,
            "effect": by_type["effect"][genes, best],
            "status": np.where((status == OK).any(axis=1), OK, status[:, np.argmax(state.status == OK)]),
            "length_scale": by_type["length_scale"][genes, best],
            **state.fit.columns(block),
            **{f"group_{name}": values for name, values in by_type.items()},
            "group_status": status,
        }

    def describe(self, state: _Types) -> dict[str, str | float | Array]:
        return {"size_factor": state.fit.size}
