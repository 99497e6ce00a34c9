"""Regions that were drawn as polygons: a SpatialData's shapes, GeoJSON from QuPath, a GeoDataFrame or a geometry."""

import json
import re
import zlib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read import elements
from svgenes._read.annotations import Labels
from svgenes._read.container import is_spatialdata
from svgenes._read.selection import Data
from svgenes._read.vocabulary import squeezed
from svgenes._space.overlay import overlap
from svgenes._types import FloatArray, IntArray

if TYPE_CHECKING:
    from svgenes._read.layout import Spots

#: The label of the other spots, where all polygons have one label.
OUTSIDE = "outside"
#: Where a polygon's label is looked for, best first. QuPath writes the first two.
_LABEL_COLUMNS = ("classification", "name", "label", "annotation", "class", "region", "domain", "celltype", "layer")


def is_regions(data: Data, table: AnnData, key: Any) -> bool:
    """Whether an argument gives polygons. A column or an entry of ``obsm`` wins over an element of the same name."""
    if isinstance(key, str):
        if key in table.obs.columns or key in table.obsm:
            return False
        return (is_spatialdata(data) and key in data.shapes) or key.lower().endswith((".geojson", ".json"))
    return isinstance(key, PathLike | Mapping) or hasattr(type(key), "geom_type")


def read_regions(spots: "Spots", key: Any, argument: str, library: str | None = None) -> dict[str, Any]:
    """By label, one shapely geometry in the frame of ``spots.coords``. Lines and points are kept.

    With ``library``, only what was drawn on that section, which may be nothing.
    """
    import shapely

    rows = _rows_by_section(spots)
    section = library if library in rows else next(iter(rows))
    names, shapes = _drawn_on(spots, _by_section(spots, key, argument, rows).get(section), rows[section])
    return {name: shapely.union_all(shapes[names == name]) for name in dict.fromkeys(names.tolist())}


def label_by_regions(spots: "Spots", key: Any, argument: str) -> Labels:
    """Each spot's polygon. Where polygons overlap, the smallest wins, so that one may be drawn inside another."""
    import shapely

    codes, numbers = np.full(len(spots.coords), -1, np.int32), dict[str, int]()
    rows_of, bounds = _rows_by_section(spots), []
    for section, drawing in _by_section(spots, key, argument, rows_of).items():
        names, shapes = _drawn_on(spots, drawing, rows_of[section])
        rows = rows_of[section][np.argsort(spots.coords[rows_of[section], 0])]
        x, y = spots.coords[rows, 0], spots.coords[rows, 1]
        shapely.prepare(shapes)
        for name in names.tolist():
            numbers.setdefault(name, len(numbers))
        for index in np.argsort(-shapely.area(shapes), kind="stable"):
            bounds.append(shapes[index].bounds)
            left, low, right, high = bounds[-1]
            near = np.arange(np.searchsorted(x, left), np.searchsorted(x, right, side="right"))
            near = near[(low <= y[near]) & (y[near] <= high)]
            codes[rows[near[shapely.intersects_xy(shapes[index], x[near], y[near])]]] = numbers[names[index]]
    if codes.max() < 0:
        if not bounds:
            raise ValueError(f"{argument} has no polygon in the coordinate system of the spots.")
        raise ValueError(
            f"No spot lies in a polygon of {argument}. The polygons span {_span(np.reshape(bounds, (-1, 2)))}, and the "
            f"spots {_span(spots.coords[spots.used])} ({spots.unit}). Give both in the same frame and unit."
        )
    return Labels(codes, tuple(numbers), _column_name(key, codes)).without_unused()


def with_outside(labels: Labels) -> Labels:
    """Give the other spots a label too, if there would be nothing to compare the polygons with."""
    if len(labels.names) > 1 or labels.names == (OUTSIDE,):
        return labels
    return Labels((labels.codes < 0).astype(np.int32), (*labels.names, OUTSIDE), labels.key).without_unused()


def _span(points: FloatArray) -> str:
    return " and ".join(f"{name} {axis.min():.6g} to {axis.max():.6g}" for name, axis in zip("xy", points.T))


def _column_name(key: Any, codes: IntArray) -> str:
    if isinstance(key, str | PathLike):
        return "svg_in_" + re.sub(r"[^A-Za-z0-9_.-]", "_", re.sub(r"(?i)\.(geo)?json$", "", Path(key).name))
    # Other polygons get another column, so that each run keeps its own.
    return f"svg_in_polygons_{zlib.crc32(codes.tobytes()):08x}"


def _rows_by_section(spots: "Spots") -> dict[str | None, IntArray]:
    rows = np.flatnonzero(spots.used)
    return {None: rows} if spots.libraries is None else spots.libraries.split(rows)


def _by_section(spots: "Spots", key: Any, argument: str, rows: Mapping[str | None, IntArray]) -> dict[str | None, Any]:
    """The table of polygons for each section that has one."""
    if isinstance(key, Mapping) and "type" not in key:
        known = () if spots.libraries is None else spots.libraries.names
        if unknown := [name for name in key if str(name) not in known]:
            raise KeyError(f"{argument} has polygons for {unknown}, but the sections are {list(known)}.")
        return {str(name): _table(spots.data, each, argument) for name, each in key.items() if str(name) in rows}
    drawing = _table(spots.data, key, argument)
    if len(rows) > 1 and not _has_systems(spots, drawing):
        codes = np.repeat(np.arange(len(rows)), [len(each) for each in rows.values()])
        if overlap(spots.coords[np.concatenate(list(rows.values())), :2], codes):
            raise ValueError(
                f"The sections overlap in one frame, so it is not clear which of them the polygons of {argument} were "
                f"drawn on. Pass a dict, such as {argument}={{{next(iter(rows))!r}: polygons}}."
            )
    return dict.fromkeys(rows, drawing)


def _table(data: Data, key: Any, argument: str) -> pd.DataFrame:
    """Any form of polygons as a table with a column ``geometry``."""
    from shapely.errors import ShapelyError

    if isinstance(key, str) and is_spatialdata(data) and key in data.shapes:
        return data.shapes[key]
    if isinstance(key, pd.DataFrame):
        return key
    if hasattr(type(key), "geom_type"):
        return pd.DataFrame({"geometry": key if isinstance(key, pd.Series) else pd.Series([key], ["inside"])})
    try:
        return _from_geojson(key if isinstance(key, Mapping) else json.loads(Path(key).expanduser().read_bytes()))
    except (ValueError, KeyError, TypeError, AttributeError, ShapelyError) as error:
        raise ValueError(f"{argument} cannot be read as GeoJSON: {error}") from error


def _from_geojson(content: Any) -> pd.DataFrame:
    from shapely.geometry import shape

    # QuPath writes a collection, a bare list or a single feature, as the user chooses.
    features = content if isinstance(content, list) else content.get("features", [content])
    features = [each if "geometry" in each else {"geometry": each} for each in features]
    records = [
        {**(each.get("properties") or {}), "geometry": shape(each["geometry"])} for each in features if each["geometry"]
    ]
    if not records:
        raise ValueError("it holds no geometry.")
    return pd.DataFrame(records)


def _has_systems(spots: "Spots", drawing: pd.DataFrame) -> bool:
    return is_spatialdata(spots.data) and bool(drawing.attrs.get("transform"))


def _placement(spots: "Spots", drawing: Any, rows: IntArray) -> FloatArray | None:
    """3 x 3: takes the polygons to the frame of these rows; None if they were drawn on another section."""
    systems = elements.systems_of(drawing) if _has_systems(spots, drawing) else None
    if spots.region_under(rows) is None:
        # A table that annotates no element is taken to lie in the usual system.
        return elements.plane_affine(drawing, "global" if "global" in systems else systems[0]) if systems else np.eye(3)
    if (found := spots.system_under(rows, systems)) is None:
        return None
    return found[1] @ elements.plane_affine(drawing, found[0]) if systems else found[1]


def _drawn_on(spots: "Spots", drawing: Any, rows: IntArray) -> tuple[np.ndarray, np.ndarray]:
    """The label and the geometry of each polygon, in the frame of these rows."""
    import shapely

    nothing = np.array([], object), np.array([], object)
    if drawing is None:
        return nothing
    if (to_coords := _placement(spots, drawing, rows)) is None:
        return nothing
    kinds = next((drawing[name] for name in ("objectType", "object_type") if name in drawing.columns), None)
    if kinds is not None and (is_drawn := kinds.isin(["annotation", "tmaCore"])).any():
        drawing = drawing[is_drawn]  # QuPath exports the cells that it detected along with what was drawn.
    shapes = np.array(drawing.geometry, object)
    if "radius" in drawing.columns:
        is_circle = (shapely.get_type_id(shapes) == 0) & drawing["radius"].notna().to_numpy()
        shapes[is_circle] = shapely.buffer(shapes[is_circle], drawing["radius"].to_numpy(float)[is_circle])
    if not np.isfinite(shapely.get_coordinates(shapes)).all():
        raise ValueError("A polygon has a corner whose position is NaN or infinite.")
    present = ~(shapely.is_empty(shapes) | shapely.is_missing(shapes))
    shapes = shapely.transform(shapes[present], lambda points: elements.moved(points, to_coords[:2]))
    # Outlines drawn by hand often cross themselves.
    return _labels_of(drawing)[present], shapely.make_valid(shapes)


def _labels_of(drawing: pd.DataFrame) -> np.ndarray:
    by_name = {squeezed(name): name for name in drawing.columns}
    columns = [by_name[name] for name in _LABEL_COLUMNS if name in by_name]
    if not columns:
        others = [name for plain, name in by_name.items() if plain not in {"geometry", "id", "objecttype"}]
        columns = [name for name in others if pd.api.types.infer_dtype(drawing[name]) in {"string", "categorical"}][:1]
    texts = [[_text(value) for value in drawing[name].tolist()] for name in columns]
    if not any(map(any, texts)):
        return np.array([str(name) for name in drawing.index], object)
    return np.array([next(filter(None, choices), "unclassified") for choices in zip(*texts)], object)


def _text(value: Any) -> str:
    """A label as text; empty if it is missing. QuPath's classes are objects, which GeoPandas may leave as JSON."""
    if isinstance(value, str) and re.match(r'\{\s*"', value):
        value = json.loads(value)
    if isinstance(value, Mapping):
        return str(value.get("name") or ": ".join(value.get("names", ())))
    return "" if pd.isna(value) else str(value)
