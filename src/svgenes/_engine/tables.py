"""From a method's columns to the tables that are stored with a run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from svgenes._engine.combine import combine
from svgenes._engine.run import Outcome
from svgenes._engine.significance import SignificanceRule, rank_and_flag
from svgenes._types import Array, BoolArray, Columns
from svgenes.methods._base import OK

_GROUP_PREFIX = "group_"


@dataclass(frozen=True, eq=False)
class _Part:
    """One family of tests: all genes in one library, for one group or (None) as a whole."""

    library: str | None
    group: str | None
    n_spots: int
    columns: Columns


def build_tables(
    outcomes: Sequence[Outcome], genes: pd.Index, group_order: Sequence[str], control: BoolArray, rule: SignificanceRule
) -> dict[str, pd.DataFrame]:
    """Return ``genes``, and where they apply ``groups``, ``libraries`` and ``library_groups``, genes in order."""
    parts = [part for outcome in outcomes for part in _parts_of(outcome, rule)]
    by_group = [part for part in parts if part.group is not None]
    libraries = list(dict.fromkeys(part.library for part in parts))
    groups = [group for group in group_order if any(part.group == group for part in by_group)]

    per_library = [_whole([part for part in parts if part.library == library]) for library in libraries]
    per_group = [_joined([part for part in by_group if part.group == group], None, group) for group in groups]
    overall = _joined(per_library, None, None).columns
    if per_group:
        overall = overall | {"group": _best_group(per_group)}
    tables = {"genes": gene_table(rank_and_flag(overall, control, rule), genes)}

    long = {"groups": per_group}
    if libraries != [None]:
        long |= {"libraries": per_library, "library_groups": by_group}
    return tables | {name: _long_table(rows, genes, control, rule) for name, rows in long.items() if rows}


def gene_table(columns: Columns, genes: pd.Index) -> pd.DataFrame:
    """One row per gene, ready to be stored."""
    return _frame(columns, genes.rename("gene"))


def _parts_of(outcome: Outcome, rule: SignificanceRule) -> list[_Part]:
    piece, columns = outcome.piece, outcome.columns
    per_gene = {name: values for name, values in columns.items() if not name.startswith(_GROUP_PREFIX)}
    by_group = {name.removeprefix(_GROUP_PREFIX): values for name, values in columns.items() if name not in per_gene}
    if "passes" in by_group:
        # The filter must hold where the evidence is: in a group that is significant by itself.
        firm = by_group["log_pval"] < np.log(rule.fdr / len(piece.section.groups))
        per_gene["passes"] = (by_group["passes"] & firm).any(axis=1)
    parts = [_Part(piece.library, piece.group, piece.section.n_spots, per_gene)]
    if not by_group:
        return parts
    for index, group in enumerate(piece.section.groups):
        own = {name: values[:, index] for name, values in by_group.items()}
        own |= {name: per_gene[name] for name in ("mean", "follows_tiles") if name in per_gene and name not in own}
        status = np.where(columns["status"] == OK, own.get("status", OK), columns["status"]).astype(object)
        status[(status == OK) & ~np.isfinite(own["score"])] = "fit failed"
        for name in own.keys() & {"score", "adjusted_score", "log_pval", "effect"}:
            own[name] = np.where(status == OK, own[name], np.nan)
        parts.append(_Part(piece.library, group, piece.section.n_spots, own | {"status": status}))
    return parts


def _whole(parts: list[_Part]) -> _Part:
    """A library's per-gene result: the method's own, or under ``within`` that of its labels joined."""
    return _joined([part for part in parts if part.group is None] or parts, parts[0].library, None)


def _joined(parts: list[_Part], library: str | None, group: str | None) -> _Part:
    n_spots = [part.n_spots for part in parts]
    return _Part(library, group, sum(n_spots), combine([part.columns for part in parts], n_spots))


def _best_group(per_group: list[_Part]) -> Array:
    scores = [part.columns.get("adjusted_score", part.columns["score"]) for part in per_group]
    if any("mean_rank" in part.columns for part in per_group) and all("log_pval" in p.columns for p in per_group):
        scores = [-part.columns["log_pval"] for part in per_group]  # A joined score is not the method's own.
    stacked = np.nan_to_num(np.column_stack(scores), nan=-np.inf)
    if all("foreign_share" in part.columns and "passes" in part.columns for part in per_group):
        stacked[~np.column_stack([part.columns["passes"] for part in per_group])] = -np.inf
    names = np.array([part.group for part in per_group], dtype=object)
    return np.where(np.isfinite(stacked).any(axis=1), names[stacked.argmax(axis=1)], "")


def _long_table(parts: list[_Part], genes: pd.Index, control: BoolArray, rule: SignificanceRule) -> pd.DataFrame:
    tables = [rank_and_flag(part.columns, control, rule) for part in parts]
    columns: dict[str, object] = {}
    codes, names = pd.factorize(genes)
    columns["gene"] = pd.Categorical.from_codes(np.tile(codes, len(parts)), names)
    for name in ("library", "group"):
        codes, names = pd.factorize(pd.Index([getattr(part, name) for part in parts], dtype=object))
        if len(names):
            columns[name] = pd.Categorical.from_codes(np.repeat(codes, len(genes)), names)
    # A part that was skipped, or joined from fewer sections, lacks some columns.
    examples = {name: values for table in tables for name, values in table.items()}
    for name, example in examples.items():
        blank = np.full(len(genes), {"b": False, "O": "", "U": ""}.get(example.dtype.kind, np.nan))
        columns.setdefault(name, np.concatenate([table.get(name, blank) for table in tables]))
    return _frame(columns, pd.RangeIndex(len(genes) * len(parts)))


def _frame(columns: dict, index: pd.Index) -> pd.DataFrame:
    """Text becomes categorical, which every storage format keeps; blank text becomes missing."""
    data = {}
    for name, values in columns.items():
        if isinstance(values, np.ndarray) and values.dtype.kind in "OU":
            codes, labels = pd.factorize(values.astype(object))
            values = pd.Categorical.from_codes(codes, pd.Index(labels.astype(str)))
            values = values.remove_categories([""]) if "" in values.categories else values
        data[name] = values
    return pd.DataFrame(data, index=index)
