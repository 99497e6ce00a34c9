"""Polygons that a tool drew, as elements of a SpatialData."""

import re
from typing import Any

import pandas as pd

from svgenes._read.layout import Spots
from svgenes._types import IntArray


def element_names(stem: str, libraries: list[str | None]) -> list[str]:
    """A valid and distinct name for each section's element."""
    names = [stem] if len(libraries) == 1 else [f"{stem}_{library}" for library in libraries]
    names = [re.sub(r"[^\w.-]", "_", name) for name in names]
    are_distinct = len({name.lower() for name in names}) == len(names)
    return names if are_distinct else [f"{name}_{number}" for number, name in enumerate(names)]


def as_shapes(spots: Spots, rows: IntArray, polygons: pd.DataFrame) -> Any:
    """An element from a table whose ``geometry`` is in the frame of these rows' coordinates."""
    from geopandas import GeoDataFrame
    from spatialdata.models import ShapesModel
    from spatialdata.transformations import Identity

    system = "global"
    return ShapesModel.parse(GeoDataFrame(polygons), transformations={system: Identity()})
