"""Writing a tool's result to the user's object."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.container import is_spatialdata, table_of, target_of
from svgenes._read.selection import Data
from svgenes._results.outputs import drawn_digests, partition_digest, spots_digest
from svgenes._results.run import Result, Run
from svgenes._results.store import add_runs, stored_runs


def check_writable(data: Data, table_key: str | None, *, copy: bool) -> None:
    """Refuse, before any work, an object that could not take the result."""
    table = table_of(data, table_key)
    stored_runs(table)
    if table.is_view and table.isbacked and not copy:
        raise ValueError("A view of a backed AnnData cannot hold results. Use mask_obs or mask_var, or copy=True.")


def write_result(
    data: Data,
    table_key: str | None,
    result: Result,
    *,
    copy: bool,
    key: str | None = None,
    on_the_way: Mapping[str, Run] | None = None,
) -> "Data | None":
    """Write everything, and under ``key`` the run. Return what the public function returns."""
    shapes = {}
    if is_spatialdata(data):
        _check_names(data, table_of(data, table_key), result)
        shapes = result.shapes
    target, table = target_of(data, table_key, copied=copy)
    for name, element in shapes.items():
        if element is not None:
            target.shapes[name] = element
        elif name in target.shapes:
            del target.shapes[name]
    if key is not None:
        wrote = {"obs": result.obs, "var": result.var, "obsm": result.obsm}
        wrote["shapes"] = {name: element for name, element in shapes.items() if element is not None}
        params = result.params | {"wrote": {where: list(names) for where, names in wrote.items() if names}}
        if result.drawn is not None:
            params |= {"obs_key": result.drawn, "labels_digest": partition_digest(result.obs[result.drawn])}
            params |= {"spots_digest": spots_digest(table), "earlier_digests": drawn_digests(table)}
        add_runs(table, key, Run(params, result.tables), on_the_way or {})
    for frame, columns in ((table.obs, result.obs), (table.var, result.var)):
        for name, values in columns.items():
            colours = f"{name}_colors"
            if colours in table.uns and not (name in frame and _are_same_labels(frame[name], values)):
                del table.uns[colours]  # They were those of the labels that it replaces.
            frame[name] = values.copy()
    for name, values in result.obsm.items():
        table.obsm[name] = values.set_axis(table.obs_names) if isinstance(values, pd.DataFrame) else values
    table.uns.update(result.uns)
    return target if copy else None


def _are_same_labels(column: Any, values: Any) -> bool:
    old, new = pd.Categorical(column), pd.Categorical(values)
    return list(old.categories) == list(new.categories) and np.array_equal(old.codes, new.codes)


def _check_names(sdata: Data, table: AnnData, result: Result) -> None:
    """Refuse names that an AnnData takes, but with which ``SpatialData.write`` would fail."""
    elements = [name for _, name, _ in sdata.gen_elements()]
    present = {"obs": table.obs.columns, "var": table.var.columns, "obsm": table.obsm, "uns": table.uns}
    for where, taken in (present | {"shapes": elements}).items():
        for name in getattr(result, where):
            if not re.fullmatch(r"[\w.-]+", name):
                raise ValueError(f"A SpatialData cannot save {where}[{name!r}]; use letters, digits, '_', '.' and '-'.")
            is_another_kind = where == "shapes" and name in elements and name not in sdata.shapes
            twins = [other for other in taken if other.lower() == name.lower() and (other != name or is_another_kind)]
            if twins:
                raise ValueError(f"A SpatialData cannot save {where}[{name!r}] beside {twins[0]!r}; set key_added.")
