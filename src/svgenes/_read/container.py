"""Finding, and copying, the table of an AnnData or a SpatialData."""

import sys
from collections.abc import Mapping
from copy import copy
from typing import Any

import pandas as pd
from anndata import AnnData

from svgenes._checks import suggest
from svgenes._read.selection import Data


def is_spatialdata(data: object) -> bool:
    """Whether this is a SpatialData, without importing that package for those who do not use it."""
    module = sys.modules.get("spatialdata")
    return module is not None and isinstance(data, module.SpatialData)


def table_name(sdata: Data, table_key: str | None) -> str:
    """The name of the SpatialData's table that a call is about."""
    names = list(sdata.tables)
    if table_key in names:
        return str(table_key)
    if table_key is not None:
        raise KeyError(f"The SpatialData has no table {table_key!r}. {suggest(table_key, names)}")
    if len(names) == 1:
        return names[0]
    if not names:
        raise ValueError("The SpatialData has no table.")
    raise ValueError(f"The SpatialData has several tables; choose one with table_key: {names}.")


def table_of(data: Data, table_key: str | None = None) -> AnnData:
    """The AnnData itself, or the SpatialData's table."""
    if is_spatialdata(data):
        return data.tables[table_name(data, table_key)]
    if not isinstance(data, AnnData):
        raise TypeError(f"Expected an AnnData or a SpatialData, not {type(data).__name__}.")
    if table_key is not None:
        raise ValueError("table_key applies to a SpatialData only, and this is an AnnData.")
    return data


def target_of(data: Data, table_key: str | None, *, copied: bool) -> tuple[Data, AnnData]:
    """The object that a tool returns under ``copy=True``, and the table that it writes to."""
    table = table_of(data, table_key)
    if not copied:
        if table.is_view:
            table._init_as_actual(table.copy())  # As scanpy does; writing would do the same, with a warning.
        return data, table
    table = table.to_memory(copy=True) if table.isbacked else table.copy()
    if not isinstance(table.obs, pd.DataFrame):
        # The matrices of a lazy table stay on disk. Its data frames could not be written from there.
        for name in ("obs", "var", "obsm", "varm", "uns"):
            setattr(table, name, _frames_in_memory(getattr(table, name)))
    if not is_spatialdata(data):
        return table, table
    # Images, shapes and other tables are shared, as no tool changes them.
    elements = {name: element for _, name, element in data.gen_elements()} | {table_name(data, table_key): table}
    return type(data).init_from_elements(elements, attrs=copy(data.attrs)), table


def _frames_in_memory(value: Any) -> Any:
    if hasattr(value, "to_memory"):
        return value.to_memory()
    return {name: _frames_in_memory(each) for name, each in value.items()} if isinstance(value, Mapping) else value
