"""One run of one method, from the user's object to tables, without writing anything."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd

from svgenes import __version__
from svgenes._call.explained import explained_tables
from svgenes._call.fingerprint import fingerprint
from svgenes._call.request import Request
from svgenes._call.stored_depth import size_factors_of
from svgenes._engine.run import Outcome, run_method
from svgenes._engine.sections import unwatched
from svgenes._engine.tables import build_tables
from svgenes._read.selection import Selection
from svgenes._read.study import Inputs
from svgenes._results.run import NOT_STORED, Run

logger = logging.getLogger("svgenes")


def run_on_study(study: Inputs, request: Request, advance: Callable[[float], None]) -> Run:
    """Run the method on data that is already read."""
    method, info = request.method, request.method.info
    builds_graph = info.graph and "connectivity_key" not in study.choices
    if builds_graph:
        logger.info("%s builds its own published graph.", info.key)
    outcomes = run_method(method, study.pieces, study.roles, request.permutations, advance)
    for other in study.others:
        found = run_method(method, other.pieces, other.roles, request.permutations, unwatched)
        outcomes = [ours.with_genes_of(theirs, other.roles.wanted) for ours, theirs in zip(outcomes, found)]
    for outcome in outcomes:
        if outcome.skipped:
            labels = (outcome.piece.library, outcome.piece.group)
            logger.warning("Skipped %s: %s.", " / ".join(filter(None, labels)), outcome.skipped)

    tables = build_tables(outcomes, study.genes, study.layout.groups, study.roles.control, request.rule)
    params = {
        "function": "detect",
        "version": __version__,
        "method": info.key,
        "method_name": info.name,
        "category": request.question,
        "effect": info.effect,
        "options": method.options,
        "n_perms": request.permutations,
        "rng": study.pieces[0].section.seed,
        "fingerprint": fingerprint(study),
        "graph": "published" if builds_graph else study.choices.get("connectivity_key"),
        **asdict(request.rule),
        **recorded_selection(request.selection),
        **study.choices,
    }
    return Run(params, tables | _descriptions(outcomes, study) | explained_tables(outcomes, study))


def recorded_selection(selection: Selection) -> dict[str, Any]:
    """The data arguments as they are stored; one that was an array or another object is only noted."""
    recorded = {field.name: getattr(selection, field.name) for field in fields(selection)}
    objects: dict[str, Any] = {
        name: NOT_STORED for name, value in recorded.items() if not isinstance(value, str | int | None)
    }
    if isinstance(selection.features, list | tuple | pd.Index):
        objects["features"] = list(selection.features)
    recorded["values_stated"] = recorded.pop("values")  # "values" says what they were found to be.
    return recorded | objects | {"covariates": selection.covariate_names, "pooled": selection.library_key is False}


def _descriptions(outcomes: Sequence[Outcome], study: Inputs) -> dict[str, pd.DataFrame]:
    """The tables ``sections``, with a row per piece, ``spots``, and any other that the method describes."""
    rows, per_spot, others = [], {}, defaultdict(list)
    for outcome in outcomes:
        piece = outcome.piece
        row: dict[str, Any] = {"library": piece.library, "group": piece.group, "n_spots": piece.section.n_spots}
        row["status"] = outcome.skipped or "ok"
        for name, value in (size_factors_of(piece.section) | outcome.description).items():
            if isinstance(value, pd.DataFrame):
                others[name].append(value if piece.library is None else value.assign(library=piece.library))
            elif np.ndim(value):
                if name not in per_spot:
                    per_spot[name] = np.full(study.layout.table.n_obs, np.nan, np.float32)
                per_spot[name][piece.section.rows] = value
            else:
                row[name] = value
        rows.append({name: value for name, value in row.items() if value is not None})
    tables = {"sections": pd.DataFrame(rows)} | {
        name: pd.concat(found, ignore_index=True) for name, found in others.items()
    }
    tables = {name: _with_categories(table) for name, table in tables.items()}
    return tables | ({"spots": pd.DataFrame(per_spot, index=study.layout.table.obs_names)} if per_spot else {})


def _with_categories(table: pd.DataFrame) -> pd.DataFrame:
    text = [name for name, dtype in table.dtypes.items() if dtype.kind not in "biufc"]
    return table.assign(**{name: table[name].astype("category") for name in text})
