"""The layout in which scanpy keeps marker genes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import as_labels, column, read_labels, read_proportions
from svgenes._results.run import Run, RunInfo

_FIELDS = {"scores": "score", "pvals": "pval", "pvals_adj": "padj", "logfoldchanges": "log2_fold_change"}


def marker_layout(run: Run, groupby: str) -> dict[str, Any]:
    """Record arrays with a field for each group that has a tested gene, and rows from the best gene to the worst.

    Labels are field names, which may hold any character. scanpy's optional ``pts`` would make them the names of
    datasets, which may not, and is left out.
    """
    long = run.tables["groups"].sort_values("rank", kind="stable")
    long = long.assign(**{name: np.nan for name in _FIELDS.values() if name not in long})
    groups = {str(name): rows for name, rows in long.groupby("group", observed=True) if rows["rank"].notna().any()}
    if not groups:
        raise ValueError("The run tested no gene in any group, so there are no markers to export.")
    # Genes that were tested nowhere are dropped; the others must fill every group's field.
    n_genes = max(rows["rank"].notna().sum() for rows in groups.values())

    def records(name: str, dtype: type) -> np.recarray:
        fields = [rows[name].to_numpy(dtype)[:n_genes] for rows in groups.values()]
        return np.rec.fromarrays(fields, dtype=[(group, dtype) for group in groups])

    params = {
        "groupby": groupby,
        "reference": "rest",
        "method": run.info.method or run.info.function,
        "use_raw": False,
        "corr_method": "benjamini-hochberg",
    }
    if (layer := run.info.selection.layer) is not None:
        params["layer"] = layer
    return {"params": params, "names": records("gene", object)} | {
        field: records(name, float) for field, name in _FIELDS.items()
    }


def plotting_labels(table: AnnData, info: RunInfo) -> tuple[str, pd.Categorical | None]:
    """The run's labels, and a copy if scanpy could not group by them: it takes categories of text that all occur.

    Proportions give each spot's commonest cell type.
    """
    # Borders are groups of their own, and scanpy shows their genes by domain.
    argument = info.question.argument or "domain_key"
    if (key := getattr(info.selection, argument)) is None:
        raise ValueError("This run's groups are no labels of spots, so scanpy could not show their genes.")
    if argument == "cell_type_key" and key not in table.obs.columns:
        weights, names = read_proportions(table, key)
        codes = np.where(np.isnan(weights[:, 0]), -1, weights.argmax(axis=1))
        return key, as_labels(codes, names).remove_unused_categories()
    labels, values = read_labels(table, key, argument), column(table, key, argument)
    usable = isinstance(values.dtype, pd.CategoricalDtype) and tuple(values.cat.categories) == labels.names
    return key, None if usable else as_labels(labels.codes, labels.names)


def check_marker_key(table: AnnData, key: str) -> None:
    """Refuse to replace anything in ``uns`` but markers."""
    if key in table.uns and not (isinstance(table.uns[key], Mapping) and {"names", "params"} <= set(table.uns[key])):
        raise ValueError(f"uns[{key!r}] holds something other than marker genes; choose another key_added.")
