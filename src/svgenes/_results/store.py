"""The stored layout: ``uns["svg"]`` and the columns of ``var``."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._checks import suggest
from svgenes._results.run import Run

FORMAT_VERSION = 1
UNS_KEY = "svg"

_PUBLISHED_COLUMNS = ("score", "rank", "pval", "padj", "effect")
_RESERVED = ("format_version", "serial", "params")


_NONE = "set_to_none"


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
        _load(entry)
        if "genes" in entry and entry["genes"].index.name is None:
            entry["genes"].index.name = "gene"  # Older anndata loses the name there.
    return dict(sorted(entries.items(), key=lambda item: item[1]["serial"]))


def _load(stored: Any) -> None:
    """Read, once, the tables and lists that ``read_lazy`` left on disk."""
    for name, value in stored.items():
        if hasattr(type(value), "to_memory"):
            stored[name] = value.to_memory()
        elif hasattr(type(value), "compute"):
            # As a list, since copying an array of Zarr's type of text crashes older numpy.
            stored[name] = value.compute(scheduler="synchronous").tolist()
        elif isinstance(value, Mapping):
            _load(value)


def read_runs(table: AnnData) -> dict[str, Run]:
    """Every stored run, oldest first."""
    return {key: _run(key, entry) for key, entry in stored_runs(table).items()}


def add_runs(table: AnnData, key: str, run: Run, on_the_way: Mapping[str, Run]) -> None:
    """Store a run as the newest, and let ``var`` describe it.

    Runs made on the way count as the oldest, and fill only columns that ``var`` lacks: they displace nothing that the
    user asked for.
    """
    runs = stored_runs(table)
    serials = [int(entry["serial"]) for entry in runs.values()] or [len(on_the_way)]
    earlier = {
        name: _entry(other, serial)
        for serial, (name, other) in enumerate(on_the_way.items(), min(serials) - len(on_the_way))
    }
    runs = earlier | runs | {key: _entry(run, max(serials) + 1)}
    for other in on_the_way.values():
        if other.info.question.flag not in table.var.columns:
            _describe_in_var(table, other)
    _describe_in_var(table, run)
    table.uns[UNS_KEY] = runs


def _entry(run: Run, serial: int) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "serial": serial, "params": storable(run.params), **run.tables}


def _describe_in_var(table: AnnData, run: Run) -> None:
    info, question = run.info, run.info.question
    if not (question.flag and info.ranks_genes and info.of_genes and info.selection.cell_type is None):
        return
    genes = run.tables["genes"]
    table.var[question.flag] = genes["significant"].to_numpy(bool, copy=True)
    for name in _PUBLISHED_COLUMNS:
        table.var[question.prefix + name] = genes[name].to_numpy(float, copy=True)
    if question.argument is not None:
        table.var[question.prefix + "group"] = pd.Categorical(genes.get("group", [None] * len(genes))).copy()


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
    return _run(key, runs[key])


def _run(key: str, entry: Mapping[str, Any]) -> Run:
    if entry["format_version"] > FORMAT_VERSION:
        raise ValueError(f"The run {key!r} was stored by a newer svgenes (format {entry['format_version']}); upgrade.")
    return Run(_restored(entry["params"]), {name: value for name, value in entry.items() if name not in _RESERVED})


def is_plain(value: object) -> bool:
    """Whether a value is None, a number, text or a list of these, and so can be a run's parameter."""
    items = value if isinstance(value, list | tuple) else [value]
    return value is None or all(isinstance(item, str | int | float | np.generic) for item in items)


def storable(value: Any) -> Any:
    """Keep to what h5ad and Zarr write, and any anndata reads. Older ones have no None, so a dict only lists those."""
    if isinstance(value, Mapping):
        items = {str(name): storable(item) for name, item in value.items()}
        unset = [name for name, item in items.items() if item is None]
        return {name: item for name, item in items.items() if item is not None} | ({_NONE: unset} if unset else {})
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, list | tuple | np.ndarray | pd.Index):
        array = np.array(value)
        return None if not array.size else array if array.dtype.kind in "biuf" else [str(item) for item in value]
    return str(value)


def _restored(stored: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: _restored(value) if isinstance(value, Mapping) else value for name, value in stored.items()}
    return dict.fromkeys(map(str, values.pop(_NONE, ()))) | values
