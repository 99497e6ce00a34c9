"""Choosing what to show from a stored run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import gene_labels
from svgenes._read.selection import Data
from svgenes._results.positions import positions_now
from svgenes._results.run import Run
from svgenes.get._top import shortlist
from svgenes.pl._panels import chosen_names


class Chosen(NamedTuple):
    """A gene to draw, and the cell type or domain that it was chosen for."""

    position: int
    group: str | None


def located(table: AnnData, results: pd.DataFrame, gene_symbols: str | None, *, of_genes: bool = True) -> pd.DataFrame:
    """The tested genes, best first, with their ``label`` and their ``position`` in the table (-1 if gone since).

    Other features than genes have their position in the run.
    """
    names = pd.Index(np.asarray(results.get("gene", results.index), dtype=object))
    positions, labels = np.arange(len(names)), names.to_numpy()
    if of_genes:
        positions = positions_now(table, names)
        labels = np.where(positions >= 0, np.asarray(gene_labels(table, gene_symbols), dtype=object)[positions], names)
    return results.assign(position=positions, label=labels).dropna(subset="rank").sort_values("rank")


def features_in(run: Run | None) -> pd.Index | None:
    """The names of a run's features; None if it is one of genes."""
    return None if run is None or run.info.of_genes else run.tables["genes"].index


def labels_in(table: AnnData, run: Run | None, gene_symbols: str | None) -> pd.Index:
    """By position, what to call the table's genes or the run's features."""
    features = features_in(run)
    return gene_labels(table, gene_symbols) if features is None else features


def by_group(run: Run, groups: str | Sequence[str] | None) -> dict[str | None, pd.DataFrame]:
    """The tables of the groups named, or of all that were tested; the genes' own table if the run has no groups."""
    if "genes" not in run.tables:
        raise ValueError(f"This run of svg.tl.{run.info.function} has no table of genes.")
    if "groups" not in run.tables:
        if groups is not None:
            raise ValueError("This run has no groups; they come from cell_type_key, domain_key or within.")
        return {None: run.tables["genes"]}
    tables = {str(name): part for name, part in run.tables["groups"].groupby("group", observed=True)}
    if groups is None:
        return {name: part for name, part in tables.items() if part["rank"].notna().any()} or {
            None: run.tables["genes"]
        }
    return {name: tables[name] for name in chosen_names("groups", groups, tables)}


def without_controls(results: pd.DataFrame) -> pd.DataFrame:
    """The rows of real genes."""
    return results[~results["control"]] if "control" in results else results


def varied_genes(
    data: Data,
    run: Run,
    groups: str | Sequence[str] | None,
    n_genes: int | None,
    *,
    default: int,
    table_key: str | None,
) -> list[Chosen]:
    """The genes of ``get.top`` in the order of their ranks, filled up with the best of the others."""
    tables = by_group(run, groups)
    n_groups = sum(groups is not None or results["significant"].any() for results in tables.values())
    n_genes = n_genes or max(default, min(n_groups, 2 * default))
    names = None if groups is None else [str(group) for group in tables]
    listed = shortlist(data, run, n_genes, groups=names, table_key=table_key, fill=True)
    if listed.empty:
        raise ValueError("The run could test no gene here.")
    listed = listed.sort_values("rank", kind="stable")
    return [Chosen(int(row.position), None if pd.isna(row.group) else row.group) for row in listed.itertuples()]
