"""Where the spots are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read import elements
from svgenes._read.annotations import column, read_labels, read_obsm
from svgenes._read.container import is_spatialdata, table_of
from svgenes._read.fields import are_fields, declared_columns
from svgenes._read.platforms import UNIT_KEY, UNITS, UNKNOWN_UNIT, platform_of
from svgenes._read.selection import Data, Selection
from svgenes._read.vocabulary import kind_of, squeezed, words
from svgenes._space.overlay import share_between
from svgenes._types import BoolArray, FloatArray

#: What the positions are measured against, and so which images and polygons fit them.
#: "spatial": the images of ``uns["spatial"]``. "system": a coordinate system of the SpatialData.
#: "table": the vendor's own frame, which a fit relates to those systems. "other": nothing that is known.
Frame = Literal["spatial", "system", "table", "other"]

# Names without case and separators, best first. A column is named by its x; its y differs in that letter alone.
_SLIDE_ENTRIES = ("spatialfov", "global", "spatialglobal", "globalspatial", "xspatialglobal", "xglobal")
_SLIDE_COLUMNS = ("centerxglobalpx", "xglobalpx", "xglobal", "globalx", "xslidemm", "xstitched")
_ENTRIES: tuple[str, ...] = (
    "spatial",
    "xspatial",
    *_SLIDE_ENTRIES,
    "spatialcoords",
    "xspatialcoords",
    "spatial3d",
    "xspatial3d",
)
_ENTRIES += ("coords", "coordinates", "xy", "xxy", "xxyloc", "xyloc", "positions", "centroids")
_COLUMNS: tuple[str, ...] = (
    *_SLIDE_COLUMNS,
    "xcentroid",
    "centroidx",
    "centerx",
    "centrex",
    "xcenter",
    "pxlcolinfullres",
    "imagecol",
)
_COLUMNS += ("sdimx", "xcoord", "coordx", "spatialx", "xspatial", "xposition", "positionx", "xpos", "posx", "xlocation")
_COLUMNS += ("locationcenterx", "xum", "xµm", "xpixel", "pixelx", "spatial1", "x", "centerxlocalpx")


@dataclass(frozen=True, eq=False)
class Positions:
    """The coordinates, and what is known about them."""

    #: Spots x 2 or 3 axes; NaN where a spot has no position.
    coords: FloatArray
    frame: Frame
    unit: str
    notes: tuple[str, ...] = ()


def read_positions(data: Data, selection: Selection, wanted: BoolArray) -> Positions:
    """The positions that the call names, else the best that the object has."""
    table = table_of(data, selection.table_key)
    if is_spatialdata(data) and selection.spatial_key == "spatial" and elements.region_key_of(table):
        return _of_elements(data, table, selection.coordinate_system, wanted)
    if selection.coordinate_system is not None:
        raise ValueError(
            "coordinate_system applies only to a SpatialData whose table annotates an element, without spatial_key."
        )
    key = selection.spatial_key
    if key == "spatial" and key not in table.obsm:
        for origin, coords in _under_names(table, _ENTRIES, _COLUMNS):
            return Positions(
                _checked(coords, origin, wanted), "other", _unit(table, origin), (f"positions from {origin}",)
            )
        if elements.region_key_of(table):
            raise KeyError("This table has no obsm['spatial']. Pass the SpatialData that holds it.")
    coords = _checked(_entry(table, key), f"obsm[{key!r}]", wanted)
    if key != "spatial":
        return Positions(coords, "other", _unit(table, key) if squeezed(key) in _SLIDE_ENTRIES else UNKNOWN_UNIT)
    for origin, on_slide in _under_names(table, _SLIDE_ENTRIES, _SLIDE_COLUMNS):
        if _are_local(table, coords, on_slide, selection.library_key):
            note = f"positions from {origin}, as obsm['spatial'] starts again in each field of view"
            return Positions(_checked(on_slide, origin, wanted), "other", _unit(table, origin), (note,))
    return Positions(coords, "spatial", str(table.uns.get(UNIT_KEY, _unit(table, key))))


def _entry(table: AnnData, key: str) -> FloatArray:
    """An entry of ``obsm``. A data frame may have other columns beside x, y and z, as Seurat's has."""
    values = table.obsm.get(key)
    if isinstance(values, pd.DataFrame) and not all(map(pd.api.types.is_numeric_dtype, values.dtypes)):
        axes = [name for name in values.columns if squeezed(name) in {"x", "y", "z"}]
        if len(axes) > 1:
            return values[axes].to_numpy(float, na_value=np.nan)
    return read_obsm(table, key, "spatial_key")[0]


def _checked(coords: FloatArray, origin: str, wanted: BoolArray) -> FloatArray:
    if coords.shape[1] not in {2, 3}:
        raise ValueError(f"{origin} has {coords.shape[1]} columns; coordinates need 2 or 3.")
    if not np.isfinite(coords).all():
        # A spot with no position at all is left out later. Half a position means that the entry is damaged.
        is_damaged = ~np.isfinite(coords).all(axis=1) & ~np.isnan(coords[:, :2]).all(axis=1)
        if n_bad := (wanted & is_damaged).sum():
            raise ValueError(f"{origin}: {n_bad} spots have NaN or infinite coordinates. Leave them out with mask_obs.")
    return coords


def _under_names(
    table: AnnData, entries: tuple[str, ...], columns: tuple[str, ...]
) -> Iterator[tuple[str, FloatArray]]:
    """Each set of positions that has one of these names, with a description of where it is."""
    present = {squeezed(name): name for name in table.obsm}
    for key in (present[name] for name in entries if name in present):
        if len(table.obsm[key].shape) == 2 and table.obsm[key].shape[1] in {2, 3}:
            yield f"obsm[{key!r}]", _entry(table, key)
    for names in named_axes(table.obs.columns, columns):
        axes = [pd.to_numeric(np.asarray(column(table, name, name)), errors="coerce") for name in names]
        # A z with few values numbers the planes of one thin section.
        n_axes = 3 if len(axes) == 3 and len(pd.unique(axes[2])) > 50 else 2
        yield f"obs[{names[:n_axes]}]", np.column_stack(axes[:n_axes]).astype(float)


def named_axes(columns: Iterable[Any], known: tuple[str, ...] = _COLUMNS) -> Iterator[list[Any]]:
    """Each set of columns that holds x, y and perhaps z, going by their names, best first."""
    present = {squeezed(name): name for name in columns}
    for x in (name for name in known if name in present):
        others = [x.replace("col", "row")] if "col" in x else [_with_axis(x, axis) for axis in "yz"]
        if others[0] in present:
            yield [present[name] for name in (x, *others) if name in present]


def _with_axis(name: str, axis: str) -> str:
    if name == "spatial1":
        return f"spatial{'xyz'.index(axis) + 1}"
    return name[:-1] + axis if name == "pixelx" else name.replace("x", axis, 1)


def _unit(table: AnnData, origin: str) -> str:
    """The unit that the positions' name states, else the one that the platform uses."""
    stated = {"px": "pixels", "pxl": "pixels", "pixel": "pixels", "imagecol": "pixels", "um": "µm", "mm": "mm"}
    return next((stated[word] for word in words(origin) if word in stated), UNITS.get(platform_of(table), UNKNOWN_UNIT))


def _are_local(table: AnnData, coords: FloatArray, on_slide: FloatArray, library_key: object) -> bool:
    """Whether ``coords`` heap up the fields of view that ``on_slide`` lays side by side."""
    rows = np.flatnonzero(np.isfinite(coords).all(axis=1) & np.isfinite(on_slide).all(axis=1))
    named = [name for name in table.obs.columns if isinstance(name, str) and kind_of(name) == "field"]
    names = [*named, *declared_columns(table)]
    # Who asks for the fields as sections also wants their images, which fit the local positions.
    if len(rows) < table.n_obs / 2 or (isinstance(library_key, str) and library_key in names):
        return False
    for name in names:
        try:
            labels = read_labels(table, name, name)
        except ValueError:
            continue
        local, whole = (share_between(each[rows], labels.codes[rows] + 1) for each in (coords, on_slide))
        if whole > local + 0.2 and (name in named or are_fields(labels, on_slide, rows)):
            return True
    return False


def _of_elements(sdata: Data, table: AnnData, coordinate_system: str | None, wanted: BoolArray) -> Positions:
    reader = str(sdata.attrs.get("spatialdata_io_reader"))
    platform = platform_of(table) or ("Xenium" if reader == "xenium" else None)
    key = {"Xenium": "spatial", "MERSCOPE": "spatial", "CosMx": "global"}.get(str(platform), "")
    # These readers keep the vendor's centroids in the table: complete, in a known unit, and with no raster to read.
    stated = _checked(_entry(table, key), f"obsm[{key!r}]", wanted) if key in table.obsm else None
    if stated is not None and coordinate_system is None:
        return Positions(stated, "table", str(table.uns.get(UNIT_KEY, UNITS[platform])))

    coords = np.full((table.n_obs, 3), np.nan)
    for region, rows in elements.rows_by_region(table, np.arange(table.n_obs)).items():
        if not wanted[rows].any():
            continue
        system = elements.system_of(sdata, region, coordinate_system)
        if stated is not None and platform != "CosMx":
            to_system = elements.table_to_system(sdata, table, stated, region, rows, system)
            coords[rows] = elements.moved(stated[rows, :2], to_system)
            continue
        coords[rows], is_missing = elements.centroids(sdata, table, region, rows, system)
        is_lost = np.isnan(coords[rows, 0])
        if is_lost.any() and "spatial" in table.obsm:
            own = _entry(table, "spatial")[rows]
            if (fitted := elements.fit_affine(own, coords[rows])) is not None:
                coords[rows[is_lost]] = elements.moved(own[is_lost], fitted)
                continue
        if n_missing := (is_missing & wanted[rows]).sum():
            raise ValueError(
                f"{n_missing} rows of the table name instances that {region!r} does not have. "
                "Leave them out with mask_obs."
            )
    is_flat = not np.nanmax(coords[:, 2], initial=-np.inf) > np.nanmin(coords[:, 2], initial=np.inf)
    is_visium = reader.startswith("visium") and coordinate_system is None
    unit = "pixels" if is_visium else UNKNOWN_UNIT
    return Positions(np.ascontiguousarray(coords[:, : 2 if is_flat else 3]), "system", unit)
