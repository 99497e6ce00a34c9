"""The parts that readers divide a table into, and whether they are only the fields of view of one slide."""

from collections.abc import Mapping

import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import Labels, column
from svgenes._read.elements import region_key_of
from svgenes._read.vocabulary import kind_of
from svgenes._space.overlay import are_heaped, overlap
from svgenes._space.pieces import Clumps, sampled
from svgenes._types import FloatArray, IntArray


def image_libraries(table: AnnData) -> list[str]:
    """The libraries of ``uns["spatial"]``."""
    spatial = table.uns.get("spatial")
    if not isinstance(spatial, Mapping):
        return []
    return [str(name) for name, entry in spatial.items() if isinstance(entry, Mapping)]


def declared_columns(table: AnnData) -> list[str]:
    """The region column, and the columns whose values are libraries of ``uns["spatial"]``."""
    declared = [key] if (key := region_key_of(table)) else []
    if len(libraries := set(image_libraries(table))) > 1:
        sample, are_numbered = sampled(table.n_obs, 200), all(map(str.isdigit, libraries))
        for name in table.obs.columns:
            # Libraries may be numbered, and then so many clusters or counts would match them.
            if are_numbered and kind_of(name) in {"anatomy", "cluster", "category", "other"}:
                continue
            if not isinstance(name, str) or name in declared:
                continue
            values = column(table, name, "library_key")
            if not pd.api.types.is_float_dtype(values) and all(
                (distinct := set(map(str, some.dropna().unique()))) <= libraries and (distinct or some is not values)
                for some in (values.iloc[sample], values)
            ):
                declared.append(name)
    # Of several columns that match numbered libraries, such as the fields and the cells in them, the name decides.
    telling = [name for name in declared if name == key or kind_of(name) != "unknown"]
    return telling or declared


def are_fields(labels: Labels, coords: FloatArray, rows: IntArray) -> bool:
    """Whether the labels lie side by side in these coordinates, and either are named as fields or form one tissue."""
    kind = kind_of(labels.key)
    is_named = kind == "field" or all(kind_of(name) == "field" for name in labels.names)
    if not is_named and (len(labels.names) < 4 or kind == "sample"):
        return False
    points, codes = coords.take(rows, axis=0), labels.codes[rows] + 1
    if is_named:
        return not are_heaped(points, codes)
    return not overlap(points, codes) and Clumps(points).share_touching(codes) > 0.5
