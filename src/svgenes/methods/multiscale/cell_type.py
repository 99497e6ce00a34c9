"""The multiscale score test within each cell type."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from svgenes._stats.multiple import benjamini_hochberg, simes
from svgenes._types import Block, Columns
from svgenes.methods import Genes, Info, Method, Section, UntestableSectionError, register
from svgenes.methods._base import OK
from svgenes.methods.cell_type._census import labels_of
from svgenes.methods.multiscale._depth import estimate_depth
from svgenes.methods.multiscale._labelled import Labelled
from svgenes.methods.multiscale._mixed import Mixed


@register
@dataclass(frozen=True, kw_only=True)
class MultiscaleCellType(Method):
    r"""The multiscale score test by cell type: does a gene vary in space within a type, beyond the types' arrangement?

    With labels, this is the overall test on each type's cells, once the molecules that came from their neighbours are
    taken out. With proportions, their errors are taken out likewise; a gene then has a mean for each type, and a type's
    features are the tent weights times the part of its proportion that the other types do not explain nearby. A type is
    tested only for the genes that it expresses, and a gene's p-value joins its types by Simes' rule.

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
        reads_labels=True,
        covariates=True,
    )

    def __post_init__(self) -> None:
        self.require_number("finest_scale")

    def block_size(self, section: Section) -> int:
        return max(super().block_size(section), 16)

    def survey(self, section: Section, genes: Genes) -> Labelled | Mixed:
        depth = estimate_depth(section, genes)
        if (types := labels_of(section)) is None:
            return Mixed.of(section, genes, depth, self.finest_scale)
        return Labelled.of(section, genes, types, depth, self.finest_scale)

    def prepare(self, section: Section, survey: Labelled | Mixed) -> Labelled | Mixed:
        if not (survey.status == OK).any():
            raise UntestableSectionError("no cell type's positions allow a test")
        return survey

    def score(self, state: Labelled | Mixed, block: Block) -> Columns:
        by_type, by_gene = state.columns(block)
        status, genes = by_type["status"], np.arange(block.shape[1])
        for name in by_type.keys() - {"status", "foreign_share"}:
            by_type[name][status != OK] = np.nan
        log_p, best = simes(by_type["log_pval"]), np.nan_to_num(by_type["log_pval"], nan=np.inf).argmin(axis=1)
        return {
            "score": -log_p / np.log(10),
            "log_pval": log_p,
            "effect": by_type["effect"][genes, best],
            "status": np.where((status == OK).any(axis=1), OK, status[:, np.argmax(state.status == OK)]),
            "length_scale": by_type["length_scale"][genes, best],
            **by_gene,
            **{f"group_{name}": values for name, values in by_type.items()},
        }

    def finish(self, state: Labelled | Mixed, columns: Columns) -> Columns:
        # Adjusted type by type, each of many types would bring its own chance of a false call.
        log_p = columns["group_log_pval"]
        return columns | {"group_padj_all_types": benjamini_hochberg(log_p.ravel()).reshape(log_p.shape)}

    def describe(self, state: Labelled | Mixed) -> dict[str, Any]:
        return state.describe() if isinstance(state, Labelled) else {}
