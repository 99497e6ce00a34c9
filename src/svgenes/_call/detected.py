"""The detected genes, for the tools that build on them."""

from dataclasses import dataclass

import numpy as np
from anndata import AnnData

from svgenes._call.compute import run_on_study
from svgenes._call.request import Request
from svgenes._read.annotations import column
from svgenes._read.study import Inputs
from svgenes._results.store import VAR_COLUMNS, Run, write_run
from svgenes._types import Block, BoolArray, FloatArray, IntArray
from svgenes.methods import Section
from svgenes.methods._registry import DEFAULT_METHOD, resolve


@dataclass(frozen=True, eq=False)
class Detected:
    """Positions of genes, and the run that chose them if it had to be made first."""

    genes: IntArray
    run: Run | None = None

    def write(self, table: AnnData) -> None:
        """Store that run, as ``detect`` would have."""
        if self.run is not None:
            write_run(table, DEFAULT_METHOD, self.run, var_category="overall")


def usable_genes(study: Inputs) -> IntArray:
    """The genes in ``mask_var`` that are finite and no control probes."""
    return np.flatnonzero(study.roles.wanted & study.roles.finite & ~study.roles.control)


def detected_genes(study: Inputs, *, least: int, most: int, afresh: bool = False) -> Detected:
    """The genes of ``mask_var`` if given; else the significant ones, filled up or cut down by rank.

    The default method runs first if ``var`` describes no run, or ``afresh`` asks for it.
    """
    table, selection = study.layout.table, study.layout.selection
    usable = usable_genes(study)
    if selection.mask_var is not None:
        return Detected(usable)
    flag, prefix = VAR_COLUMNS["overall"]
    run = None
    rank: FloatArray
    significant: BoolArray
    if afresh or not {flag, prefix + "rank"} <= set(table.var.columns):
        run = run_on_study(study, Request(resolve(DEFAULT_METHOD, "overall", {}), selection), lambda share: None)
        rank, significant = (run.tables["genes"][name].to_numpy() for name in ("rank", "significant"))
    else:
        rank, significant = (column(table, name, name, "var").to_numpy() for name in (prefix + "rank", flag))
    ranked = usable[~np.isnan(rank[usable])]
    ranked = ranked[np.lexsort((rank[ranked], ~significant[ranked].astype(bool)))]
    return Detected(np.sort(ranked[: np.clip(significant[ranked].sum(), least, most)]), run)


def read_sections(study: Inputs, genes: IntArray) -> tuple[list[Section], list[Block]]:
    """The sections that have spots, and these genes in each."""
    if not len(genes):
        raise ValueError("No gene can be used: all are masked, constant, control probes or not finite.")
    sections, blocks = [], []
    for piece in study.pieces:
        if piece.section.n_spots > 1:
            with piece.open() as source:
                sections.append(piece.section)
                blocks.append(source.read(genes))
    if not sections:
        raise ValueError("No section has more than one spot.")
    return sections, blocks
