"""The page's searchable tables of genes, and the workbook's sheets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from svgenes._results.run import Run
from svgenes._types import IntArray
from svgenes.pl._page import wording

#: The columns to show, where a run has them.
_COLUMNS = {
    "rank": "Rank",
    "effect": "Effect",
    "padj": "Adjusted p",
    "significant": "Significant",
    "length_scale": "Scale",
    "group": "Group",
    "shape": "Shape",
    "module": "Module",
    "status": "Note",
}
#: Of runs other than the main one, the page lists the significant genes and at least this many.
_LEAST_ROWS = 500
#: Of a longer table by group or section, the workbook keeps the significant rows.
_MOST_ROWS = 100_000


def gene_table(run: Run, title: str, positions: IntArray | None, modules: pd.Series | None, *, whole: bool) -> Any:
    """A run's genes for the page's script, best first. ``positions`` are their columns in the main run's matrix."""
    genes = run.tables["genes"].assign(position=-1 if positions is None else positions)
    if modules is not None and modules.index.equals(genes.index) and modules.notna().any():
        genes["module"] = modules.array
    genes = genes.sort_values("rank", kind="stable")
    if not whole:
        genes = genes[: max(_LEAST_ROWS, int(genes["significant"].sum()))]
    status = genes["status"].astype(object).replace("ok", None)
    for flag, text in (("follows_tiles", "follows the imaging tiles"), ("control", "control probe")):
        status = status.mask(genes[flag].eq(True), text) if flag in genes else status
    genes = genes.assign(status=status)
    columns = [{"title": "Gene" if run.info.of_genes else "Feature", "values": list(map(str, genes.index))}]
    for name, heading in _COLUMNS.items():
        if name in genes and genes[name].notna().any():
            unit = f" ({run.info.unit.removeprefix('coordinate ')})" if name == "length_scale" else ""
            columns.append({"title": heading + unit, "values": _json_values(genes[name], exact=name == "rank")})
    return {"title": title, "columns": columns, "positions": genes["position"].tolist()}


def _json_values(column: pd.Series, *, exact: bool) -> list[Any]:
    if pd.api.types.is_bool_dtype(column):
        return np.where(column, "yes", "no").tolist()
    if not pd.api.types.is_numeric_dtype(column):
        return [None if missing else str(value) for value, missing in zip(column, column.isna())]
    values = column.to_numpy(float, na_value=np.nan)
    return [
        (int(value) if exact else float(f"{value:.3g}")) if is_finite else None
        for value, is_finite in zip(values.tolist(), np.isfinite(values).tolist())
    ]


def sheets(runs: Mapping[str, Run], main: str) -> dict[str, pd.DataFrame]:
    """Every table about genes or sections, best genes first, followed by a list of them."""
    tables, contents = {}, []
    for key in dict.fromkeys([main, *runs]):
        for name, table in runs[key].tables.items():
            # Rows for each spot belong to the object, and those of null copies are summed up in another table.
            if name in ("spots", "null") or not isinstance(table, pd.DataFrame) or not table.shape[1]:
                continue
            table = table.reset_index(drop=table.index.name is None or table.index.name in table)
            if is_cut := name != "genes" and len(table) > _MOST_ROWS and "significant" in table:
                table = table[table["significant"]]
            if "rank" in table:
                groups = [] if name == "genes" else table.columns.intersection(["library", "group", "condition"])
                table = table.sort_values([*groups, "rank"], kind="stable")
            tables[key if name == "genes" else f"{key} {name}"] = table
            rows = f"{len(table):,}" + " significant ones only" * is_cut
            contents.append((key, name, rows, wording.title(runs[key]), runs[key].info.effect))
    return tables | {"Contents": pd.DataFrame(contents, columns=["run", "table", "rows", "subject", "effect"])}
