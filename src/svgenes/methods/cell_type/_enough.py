"""Sparing the work on genes that have too few counts for any cell type, which are most of a transcriptome."""

from collections.abc import Callable

import numpy as np

from svgenes._types import Block, BoolArray, Columns

#: With fewer counts in a type, no pattern could be told from chance.
MIN_COUNTS = 10
FEW_COUNTS = "too few counts"


def scored_if(enough: BoolArray, score: Callable[[Block], Columns], block: Block) -> Columns:
    """Score only the genes that have ``enough`` counts."""
    if not enough.any():
        return {"score": np.full(len(enough), np.nan), "status": np.full(len(enough), FEW_COUNTS)}
    if enough.all():
        return score(block)
    # The other genes borrow a row, which their status discards.
    columns = {name: values[np.cumsum(enough) - 1] for name, values in score(block[:, enough]).items()}
    return columns | {"status": np.where(enough, columns["status"], FEW_COUNTS)}
