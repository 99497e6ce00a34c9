"""Reading what ``features`` names: scores in ``obs`` or ``obsm``, or sets of genes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from svgenes._checks import suggest
from svgenes._read.annotations import column, indicators, read_labels, read_obsm
from svgenes._read.selection import FeatureKey
from svgenes._types import FloatArray


@dataclass(frozen=True, eq=False)
class Scores:
    """Values that the user computed."""

    names: pd.Index
    #: Spots x scores.
    values: FloatArray


@dataclass(frozen=True, eq=False)
class GeneSets:
    """Sets of the table's genes."""

    names: pd.Index
    #: Genes x sets.
    weights: sparse.csr_array
    #: The members that the table has, in decoupler's columns.
    members: pd.DataFrame


def read_features(table: AnnData, features: FeatureKey) -> Scores | GeneSets:
    """Tell the kinds of ``features`` apart, and check them."""
    if isinstance(features, str | PathLike) and str(features).lower().endswith(".gmt"):
        features = _read_gmt(Path(features).expanduser())
    if isinstance(features, Mapping):
        pairs = [(name, gene) for name, genes in features.items() for gene in _listed(genes)]
        return _gene_sets(table, pd.DataFrame(pairs, columns=["source", "target"]))
    if isinstance(features, pd.DataFrame):
        return _gene_sets(table, features.rename(columns={"geneset": "source", "genesymbol": "target"}))
    if not isinstance(features, Iterable):
        raise TypeError(f"features must name scores or give gene sets, not be a {type(features).__name__}.")
    if not (parts := [_scores(table, name) for name in _listed(features)]):
        raise ValueError("features names nothing.")
    names = pd.Index([name for _, own in parts for name in own], dtype=object)
    if not names.is_unique:
        raise ValueError(f"features has {names[names.duplicated()][0]!r} twice.")
    return Scores(names, np.hstack([values for values, _ in parts]))


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _scores(table: AnnData, name: str) -> tuple[FloatArray, tuple[str, ...]]:
    if name in table.obs.columns:
        if pd.api.types.is_numeric_dtype(values := column(table, name, "features")):
            return values.to_numpy(float, na_value=np.nan)[:, None], (name,)
        labels = read_labels(table, name, "features")
        return indicators(labels, f"features={name!r}"), tuple(f"{name}: {label}" for label in labels.names)
    if name in table.obsm:
        values, names = read_obsm(table, name, "features")
        return values, names if hasattr(table.obsm[name], "columns") else tuple(f"{name}_{each}" for each in names)
    hint = "To test single genes, use mask_var." if name in table.var_names else ""
    raise KeyError(
        f"features: {name!r} is in neither obs nor obsm. {hint or suggest(name, [*table.obs.columns, *table.obsm])}"
    )


def _read_gmt(path: Path) -> dict[str, list[str]]:
    """Each line has a set's name, a description and its genes, between tabs."""
    sets: dict[str, list[str]] = {}
    for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        name, *rest = (field.strip().strip('"') for field in line.split("\t"))
        if (name or any(rest)) and not (name and any(rest[1:])):
            raise ValueError(f"Line {number} of {path} is not a name, a description and genes, separated by tabs.")
        if name:
            sets.setdefault(name, []).extend(filter(None, rest[1:]))
    return sets


def _gene_sets(table: AnnData, members: pd.DataFrame) -> GeneSets:
    if not {"source", "target"} <= set(members.columns):
        raise ValueError("A table of gene sets needs the columns 'source' (the set) and 'target' (the gene).")
    if members.empty:
        raise ValueError("features has no gene set.")
    members = members.assign(weight=members.get("weight", 1.0))[["source", "target", "weight"]]
    members = members.astype({"source": str, "target": str, "weight": float}).drop_duplicates(["source", "target"])
    if not np.isfinite(members["weight"]).all():
        raise ValueError("The gene sets have missing or infinite weights.")
    names = pd.Index(members["source"].unique(), dtype=object)
    genes = pd.DataFrame({"target": table.var_names.astype(str), "position": np.arange(table.n_vars)})
    found = members.merge(genes, on="target")
    if found.empty:
        raise ValueError(
            f"No gene of the sets is in var_names: the sets have {members['target'].iloc[0]!r}, and the table has "
            f"{table.var_names[0]!r}. Are they of one species, and both symbols or both identifiers?"
        )
    entries = found["weight"].to_numpy(), (found["position"].to_numpy(), names.get_indexer(found["source"]))
    weights = sparse.csr_array(entries, shape=(table.n_vars, len(names)))
    return GeneSets(names, weights, found.drop(columns="position"))
