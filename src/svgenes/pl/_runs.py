"""Choosing what to show from a stored run."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import gene_labels
from svgenes._results.positions import ALL_GONE, positions_now
from svgenes._results.store import Run
from svgenes.pl._panels import chosen_names


def located(table: AnnData, results: pd.DataFrame, gene_symbols: str | None) -> pd.DataFrame:
    """The tested genes, best first, with their ``label`` and their ``position`` in the table (-1 if gone since)."""
    names = pd.Index(np.asarray(results.get("gene", results.index), dtype=object))
    positions = positions_now(table, names)
    labels = np.where(positions >= 0, np.asarray(gene_labels(table, gene_symbols), dtype=object)[positions], names)
    return results.assign(position=positions, label=labels).dropna(subset="rank").sort_values("rank")


def by_group(run: Run, groups: str | Sequence[str] | None) -> dict[str | None, pd.DataFrame]:
    """The tables of the groups named, or of all that were tested; the genes' own table if the run has no groups."""
    if "genes" not in run.tables:
        raise ValueError(f"This run of svg.tl.{run.params.get('function')} has no table of genes.")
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


def top_genes(
    table: AnnData, run: Run, groups: str | Sequence[str] | None, n_genes: int | None, *, default: int
) -> list[tuple[int, str | None]]:
    """Positions of the best genes still in the table, each with its group; the groups take turns."""
    tables = by_group(run, groups)
    if groups is None:
        tables = {group: results for group, results in tables.items() if results["significant"].any()} or tables
    n_genes = n_genes or max(default, min(len(tables), 2 * default))
    ranked = []
    for turn, (group, results) in enumerate(tables.items()):
        present = without_controls(located(table, results, None)).query("position >= 0")
        # A published statistic can be extreme for a gene with three counts, which is not worth a map.
        best = present.sort_values("significant", ascending=False, kind="stable")["position"][:n_genes]
        ranked += [(place, turn, int(position), group) for place, position in enumerate(best)]
    if not ranked:
        raise ValueError(ALL_GONE)
    return [(position, group) for _, _, position, group in sorted(ranked)[:n_genes]]
