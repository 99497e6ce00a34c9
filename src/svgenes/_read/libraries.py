"""Deciding which spots belong to which section."""

import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import Labels, column, read_array_positions, read_labels
from svgenes._read.coordinates import region_key_of
from svgenes._read.selection import LibraryKey
from svgenes._types import BoolArray, FloatArray

logger = logging.getLogger("svgenes")

_USUAL_NAMES = ("library", "section", "slice", "slide", "sample", "batch")
_HOW_TO_SETTLE = "Name the column of sections with library_key, or pass library_key=False if this is one section."


def image_libraries(table: AnnData) -> list[str]:
    """The libraries of ``uns["spatial"]``."""
    spatial = table.uns.get("spatial")
    if not isinstance(spatial, Mapping):
        return []
    return [str(name) for name, entry in spatial.items() if isinstance(entry, Mapping)]


def choose_library_key(table: AnnData, library_key: LibraryKey, coords: FloatArray, used: BoolArray) -> str | None:
    """The column of sections, or None where all spots are one section."""
    if library_key is not None:
        return None if library_key is False else library_key
    declared = _declared_columns(table)
    usual = [name for name in table.obs.columns if str(name).lower().removesuffix("_id") in _USUAL_NAMES]
    splits = {name: _codes(table, name, used) for name in dict.fromkeys([*declared, *usual])}
    splits = {name: codes for name, codes in splits.items() if codes.max() > 0}
    # The table's own declaration outranks a column that only has a telling name.
    candidates = [name for name in splits if name in declared] or list(splits)
    for name in candidates:
        if all(_refines(splits[name], splits[other]) for other in candidates):
            logger.info("Treating the values of obs[%r] as separate sections.", name)
            return name
    if candidates:
        raise ValueError(f"The obs columns {candidates} conflict on how to split the spots. {_HOW_TO_SETTLE}")
    if len(libraries := image_libraries(table)) > 1 and not declared and not usual:
        raise ValueError(f"uns['spatial'] has {len(libraries)} libraries but no obs column matches. {_HOW_TO_SETTLE}")
    if _array_is_reused(table, coords, used):
        raise ValueError(f"Array positions repeat at different coordinates, as in several sections. {_HOW_TO_SETTLE}")
    return None


def read_libraries(table: AnnData, key: str | None) -> Labels | None:
    """Each spot's section."""
    return None if key is None else read_labels(table, key, "library_key")


def _declared_columns(table: AnnData) -> list[str]:
    """The region column, and the columns whose values are libraries of ``uns["spatial"]``."""
    declared = [key] if (key := region_key_of(table)) else []
    if len(libraries := set(image_libraries(table))) > 1:
        for name in table.obs.columns:
            values = column(table, name, "library_key")
            if not pd.api.types.is_float_dtype(values):
                distinct = values.dropna().unique()
                if 0 < len(distinct) <= len(libraries) and set(map(str, distinct)) <= libraries:
                    declared.append(name)
    return declared


def _codes(table: AnnData, name: str, used: BoolArray) -> np.ndarray:
    return pd.factorize(column(table, name, "library_key")[used])[0]


def _refines(fine: np.ndarray, coarse: np.ndarray) -> bool:
    """Whether spots that share a ``fine`` label always share the ``coarse`` one, as sections within a batch do."""
    example = np.zeros(fine.max() + 2, coarse.dtype)
    example[fine] = coarse
    return bool((example[fine] == coarse).all())


def _array_is_reused(table: AnnData, coords: FloatArray, used: BoolArray) -> bool:
    if (positions := read_array_positions(table)) is None:
        return False
    repeated = pd.Index(positions[used, 0] * 2**31 + positions[used, 1]).duplicated()
    return bool(repeated.mean() > 0.1 and (repeated & ~pd.DataFrame(coords[used]).duplicated()).mean() > 0.1)
