"""Looking up what the user names: genes, or in their place other features."""

from collections.abc import Sequence

import pandas as pd
from anndata import AnnData

from svgenes._checks import suggest
from svgenes._read.annotations import gene_positions
from svgenes._types import IntArray


def named_positions(
    table: AnnData, features: pd.Index | None, names: str | Sequence[str], gene_symbols: str | None
) -> IntArray:
    """Where the names are among the ``features``, or without these among the table's genes."""
    if features is None:
        return gene_positions(table, names, "genes", gene_symbols)
    wanted = [names] if isinstance(names, str) else list(map(str, names))
    if not wanted:
        raise ValueError("genes names no feature.")
    if missing := [name for name in wanted if name not in features]:
        raise KeyError(f"genes: there is no feature {missing[0]!r}. {suggest(missing[0], features)}")
    return features.get_indexer(wanted)
