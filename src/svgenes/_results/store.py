"""The stored layout: ``uns["svg"]`` and the columns of ``var``."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._checks import suggest
from svgenes._types import BoolArray, FloatArray

FORMAT_VERSION = 1
UNS_KEY = "svg"

#: By the question that a run answers: the flag that it sets in ``var``, and the prefix of its other columns there.
VAR_COLUMNS = {
    "overall": ("spatially_variable", "svg_"),
    "cell_type": ("cell_type_variable", "svg_cell_type_"),
    "domain": ("domain_marker", "svg_domain_"),
    "within": ("variable_within", "svg_within_"),
}
_PUBLISHED_COLUMNS = ("score", "rank", "pval", "padj", "effect")
_RESERVED = ("format_version", "serial", "params")


@dataclass(frozen=True, eq=False)
class Run:
    """What one call of a tool stores."""

    #: Scalars, lists of text and nested dicts of them. ``function`` names the tool, ``category`` the question.
    params: dict[str, Any]
    #: ``genes``, if present, is indexed by gene in the order of ``var`` and has the standard columns.
    tables: dict[str, pd.DataFrame]


def check_key(key: object) -> str:
    """Refuse a name that could not be saved."""
    if not isinstance(key, str) or not re.fullmatch(r"(?!__)\w[\w.+ -]*", key) or key == "zarr.json":
        raise ValueError(f"key_added={key!r} cannot be saved; use letters, digits, '_', '.' and '-'.")
    return key


def stored_runs(table: AnnData) -> dict[str, Mapping[str, Any]]:
    """The raw entries of ``uns["svg"]``, oldest first."""
    entries = table.uns.get(UNS_KEY, {})
    if not isinstance(entries, Mapping) or not all(
        isinstance(entry, Mapping) and "format_version" in entry for entry in entries.values()
    ):
        raise ValueError(f"uns[{UNS_KEY!r}] holds something that svgenes did not write; rename it first.")
    for entry in entries.values():
        # read_lazy leaves the tables on disk; they are read once.
        entry.update({name: value.to_memory() for name, value in entry.items() if hasattr(value, "to_memory")})
    return dict(sorted(entries.items(), key=lambda item: item[1]["serial"]))


def write_run(table: AnnData, key: str, run: Run, *, var_category: str | None = None) -> None:
    """Store a run, and with ``var_category`` (a key of ``VAR_COLUMNS``) let ``var`` describe it."""
    runs = stored_runs(table)
    serial = 1 + max((int(entry["serial"]) for entry in runs.values()), default=0)
    entry = {"format_version": FORMAT_VERSION, "serial": serial, "params": _storable(run.params), **run.tables}
    if var_category is not None:
        flag, prefix = VAR_COLUMNS[var_category]
        genes = run.tables["genes"]
        table.var[flag] = genes["significant"].to_numpy(bool, copy=True)
        for name in _PUBLISHED_COLUMNS:
            table.var[prefix + name] = genes[name].to_numpy(float, copy=True)
        if var_category != "overall":
            table.var[prefix + "group"] = pd.Categorical(genes.get("group", [None] * len(genes))).copy()
    table.uns[UNS_KEY] = runs | {key: entry}


def ranking_keys(table: AnnData) -> list[str]:
    """The runs that rank genes, oldest first. A table that only annotates them, as with modules, is not among them."""
    runs = stored_runs(table)
    return [key for key, entry in runs.items() if "genes" in entry and entry["params"].get("ranks", True)]


def latest_key(table: AnnData, *, having: str = "genes", **params: object) -> str | None:
    """The newest run that has this entry and these parameters."""
    runs = stored_runs(table)
    for key in reversed(ranking_keys(table) if having == "genes" else runs):
        if having in runs[key] and all(runs[key]["params"].get(name) == value for name, value in params.items()):
            return key
    return None


def latest_params(table: AnnData, **params: object) -> dict[str, Any]:
    """All parameters of the newest run that has these; empty if there is none."""
    key = latest_key(table, having="params", **params)
    return {} if key is None else read_run(table, key).params


def read_run(table: AnnData, key: str | None = None) -> Run:
    """A stored run; by default the newest that has a table of genes."""
    runs = stored_runs(table)
    key = latest_key(table) if key is None else key
    if key is None:
        raise KeyError("There are no results yet; run svg.tl.detect first.")
    if key not in runs:
        # Published spellings: "SPARK-X" finds the run "sparkx".
        matches = [name for name, entry in runs.items() if entry["params"].get("method_name") == key]
        if not matches:
            raise KeyError(f"There is no run {key!r}. {suggest(key, runs)}")
        key = matches[-1]
    entry = runs[key]
    if entry["format_version"] > FORMAT_VERSION:
        raise ValueError(f"The run {key!r} was stored by a newer svgenes (format {entry['format_version']}); upgrade.")
    return Run(dict(entry["params"]), {name: value for name, value in entry.items() if name not in _RESERVED})


def most_genes_seen(table: AnnData) -> int:
    """The most genes that any stored run had; more than the table has if it was subset since."""
    return max((len(entry["genes"]) for entry in stored_runs(table).values() if "genes" in entry), default=0)


def stored_size_factors(table: AnnData, used: BoolArray) -> FloatArray | None:
    """The spots' size factors from the newest run that records them, and had all genes and the ``used`` spots."""
    n_genes = most_genes_seen(table)
    for entry in reversed(stored_runs(table).values()):
        if "size_factor" in entry.get("spots", ()) and len(entry["genes"]) == n_genes:
            factors = entry["spots"]["size_factor"]
            if factors.index.is_unique:
                factors = factors.reindex(table.obs_names)
            if factors.index.equals(table.obs_names) and factors[used].isna().sum() <= entry["params"]["n_empty_spots"]:
                return factors.to_numpy(float)
    return None


def genes_were_renamed(table: AnnData, names: pd.Index) -> bool:
    """Whether ``var`` holds the genes that a run knew by these names, in their order, as its scores show."""
    scores = [table.var[name] for _, prefix in VAR_COLUMNS.values() if (name := prefix + "score") in table.var.columns]
    runs = [entry["genes"] for entry in stored_runs(table).values() if "genes" in entry]
    return any(
        np.array_equal(np.asarray(score), genes["score"], equal_nan=True)
        for genes in runs
        if genes.index.equals(names)
        for score in scores
    )


def _storable(value: Any) -> Any:
    """Keep to what both h5ad and Zarr write and read back."""
    if isinstance(value, Mapping):
        return {str(name): _storable(item) for name, item in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, list | tuple | np.ndarray | pd.Index):
        items = np.array(value)
        return None if not items.size else items if items.dtype.kind in "biuf" else [str(item) for item in value]
    return str(value)
