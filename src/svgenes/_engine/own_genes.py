"""Keeping a published cell-type method from calling a gene for a type that does not express it."""

import numpy as np

from svgenes._engine.executor import map_blocks
from svgenes._model.source import GeneSource
from svgenes._types import Columns, IntArray
from svgenes.methods import Genes, Info, Section
from svgenes.methods.cell_type._ownership import Ownership


def only_own_genes(
    info: Info, columns: Columns, section: Section, genes: Genes, source: GeneSource, blocks: list[IntArray]
) -> Columns:
    """Add each type's ``foreign_share`` to the columns of the genes in ``blocks``; it passes only with its own."""
    applies = info.category == "cell_type" and info.is_published and "group_log_pval" in columns
    if not applies or (ownership := Ownership.of(section, genes)) is None:
        return columns
    share, is_own = map(np.concatenate, zip(*map_blocks(ownership.judge, source, blocks, section.n_jobs)))
    n_types = len(section.groups)
    passes = is_own[:, :n_types] & columns.get("group_passes", True)
    return columns | {"group_foreign_share": share[:, :n_types], "group_passes": passes}
