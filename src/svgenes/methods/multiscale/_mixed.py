"""The test within each cell type when spots are mixtures whose proportions were estimated."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from svgenes._stats.blocks import gene_sums
from svgenes._types import Array, Block, BoolArray, Columns, FloatArray, Graph, IntArray
from svgenes.methods import Genes, Section, UntestableSectionError
from svgenes.methods._base import OK
from svgenes.methods.cell_type._census import Pools, cells_by_type
from svgenes.methods.cell_type._ownership import NOT_OWN, MixedRates, can_unmix
from svgenes.methods.multiscale._echoes import without_crosstalk
from svgenes.methods.multiscale._labelled import MIN_SPOTS, NO_ROOM, TOO_RARE, as_spots
from svgenes.methods.multiscale._levels import lay_pyramid
from svgenes.methods.multiscale._mixtures import Mixtures
from svgenes.methods.multiscale._noise import Depth, gene_status
from svgenes.methods.multiscale._own_counts import LEAST_POOLS
from svgenes.methods.multiscale._proportion_errors import ProportionErrors
from svgenes.methods.multiscale._residuals import weighted_basis
from svgenes.methods.multiscale._sharing import Sharing

#: A section with more spots is pooled into about this many.
_MOST_SPOTS = 2**18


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
class Mixed:
    """The test of all types at once."""

    #: Per type, ``"ok"`` or why it has no test; and the types that ``tests`` covers.
    status: Array
    covered: IntArray
    tests: Mixtures
    fit: _Fit
    #: None unless the values are counts.
    rates: MixedRates | None
    sharing: Sharing | None
    #: Its amounts are those of the pools, if there are any.
    errors: ProportionErrors | None
    #: Pools x spots of zeros and ones; None if each spot is tested by itself.
    pooling: Graph | None

    @classmethod
    def of(cls, section: Section, genes: Genes, depth: Depth, finest_scale: float | None) -> "Mixed":
        proportions = section.proportions
        assert proportions is not None
        status = np.where(proportions.sum(axis=0) < MIN_SPOTS, TOO_RARE, NO_ROOM).astype(object)
        if not len(covered := np.flatnonzero(status == NO_ROOM)):
            raise UntestableSectionError(f"every {TOO_RARE}")
        errors = ProportionErrors.of(section, genes, proportions) if can_unmix(section, genes) else None
        if errors is not None and section.depth_source == "reference":
            # The section's depth follows the types' arrangement in a way that the proportions cannot undo.
            depth = replace(depth, size=errors.size / errors.size.mean(), totals=errors.totals / errors.totals.mean())
        rates = MixedRates.of(proportions, depth.size) if section.is_counts else None
        fit, pooling = _Fit.of(proportions, depth), None
        if section.n_spots > _MOST_SPOTS and finest_scale is None:
            section, depth, pooling = _pooled(section, proportions, depth)
            errors = errors and replace(errors, amounts=pooling @ errors.amounts)
        # A node needs more spots than it has types to tell apart.
        tests = Mixtures.of(section, lay_pyramid(section, finest_scale, least_doublings=1), depth, covered)
        status[covered[np.all([[null.kept.any() for null in own.nulls] for own in tests.classes], axis=0)]] = OK
        sharing = Sharing.of(section.coords, section.proportions * depth.size[:, None]) if section.is_counts else None
        return cls(status, covered, tests, fit, rates, sharing, errors, pooling)

    def columns(self, block: Block) -> tuple[Columns, Columns]:
        """The columns by gene and type, and those by gene."""
        if self.rates is None or self.sharing is None:
            return without_crosstalk(self._test(block, np.ones(block.shape[1], bool))[0]), self.fit.columns(block)

        rates = self.rates.rates(block)
        foreign_share, is_own = self.rates.judge(rates)
        # Most genes of a transcriptome are too rare to be any type's own, and need no test.
        wanted = (is_own & (self.status == OK)).any(axis=1)
        by_type, values = self._test(block, wanted)
        status = by_type["status"]
        status[(status == OK) & ~is_own] = NOT_OWN
        by_type["log_pval"][status != OK] = np.nan
        sharing = self.sharing.columns(values, rates, by_type["log_pval"], wanted)
        return without_crosstalk(by_type | {"foreign_share": foreign_share}), self.fit.columns(block) | sharing

    def _test(self, block: Block, wanted: BoolArray) -> tuple[Columns, FloatArray]:
        """Genes x types, blank unless a gene is ``wanted``; and spots x wanted genes of the values that were tested."""
        own = block[:, wanted]
        counts = own if self.pooling is None else sparse.csc_array(self.pooling @ own)
        values = counts.toarray(order="C")
        if self.errors is not None:
            values -= self.errors.amounts @ self.errors.along(own)
        found, is_flat = self.tests.columns(counts, values), np.zeros_like(wanted)
        is_flat[wanted] = found.pop("is_flat")
        status = np.where(self.status == OK, gene_status(block, is_flat)[:, None], self.status)
        by_type = {name: np.full(status.shape, np.nan) for name in found}
        for name, column in found.items():
            by_type[name][np.ix_(wanted, self.covered)] = column
        return by_type | {"status": status}, values


def _pooled(section: Section, proportions: FloatArray, depth: Depth) -> tuple[Section, Depth, Graph]:
    """Runs of neighbouring spots of like composition as spots. Sums of mixtures are mixtures again."""
    purity = proportions.max(axis=1)
    groups = cells_by_type(section, 2 * proportions.argmax(axis=1) + (purity > np.median(purity)))
    n_spots = np.array([len(own) for own in groups])
    n_pools = np.maximum(n_spots // -(-section.n_spots // _MOST_SPOTS), np.minimum(n_spots, LEAST_POOLS))
    pools = Pools.of(groups, n_pools)
    pooling, (pooled, summed) = pools.members.T.tocsr(), as_spots(section, depth, pools)
    pooled = replace(pooled, proportions=pooling @ (proportions * depth.size[:, None]) / summed.size[:, None])
    return pooled, summed.at(np.arange(len(summed.size))), pooling
