"""The tables of a method's ``explain`` step, with genes and spots by name."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from svgenes._engine.run import Outcome
from svgenes._read.study import Inputs


def explained_tables(outcomes: Sequence[Outcome], inputs: Inputs) -> dict[str, pd.DataFrame]:
    """Join each table's rows over the sections. Names, unlike positions, still hold once the object is subset."""
    frames: dict[str, list[pd.DataFrame]] = {}
    for outcome in outcomes:
        piece = outcome.piece
        where = {name: label for name, label in (("library", piece.library), ("group", piece.group)) if label}
        for name, parts in outcome.explained.items():
            for part in parts:
                rows: dict[str, object] = {"spot": piece.section.rows[part["spot"]]} if "spot" in part else {}
                rows |= {"group": piece.section.groups[part["group"]]} if "group" in part else {}
                frames.setdefault(name, []).append(pd.DataFrame(where | dict(part) | rows))
    names = {"gene": inputs.genes, "spot": inputs.layout.table.obs_names}
    return {name: _storable(pd.concat(parts, ignore_index=True), names) for name, parts in frames.items()}


def _storable(table: pd.DataFrame, names: dict[str, pd.Index]) -> pd.DataFrame:
    for column, values in table.items():
        if column in names:
            codes, positions = pd.factorize(values)
            # Two genes or spots may share a name.
            merged, labels = pd.factorize(names[str(column)][positions].astype(str))
        elif not pd.api.types.is_numeric_dtype(values):
            codes, labels = pd.factorize(values)
            merged = np.arange(len(labels))
        else:
            continue
        table[column] = pd.Categorical.from_codes(merged[codes], pd.Index(list(labels)))
    return table
