"""Where the elements of a SpatialData put the rows of its table."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._checks import suggest
from svgenes._read.annotations import column
from svgenes._read.selection import Data
from svgenes._space.pieces import sampled
from svgenes._types import BoolArray, FloatArray, IntArray

_ANNOTATION = "spatialdata_attrs"
#: A raster is read in bands of about this many pixels.
_BAND = 2**22


def region_key_of(table: AnnData) -> str | None:
    """The column that says which element of a SpatialData each row describes."""
    key = table.uns.get(_ANNOTATION, {}).get("region_key")
    return key if key in table.obs.columns else None


def rows_by_region(table: AnnData, rows: IntArray) -> dict[str, IntArray]:
    """Some rows of a SpatialData's table, by the name of the element that they describe."""
    values = column(table, str(region_key_of(table)), "region_key").iloc[rows]
    return {str(name): rows[found] for name, found in values.groupby(values, observed=True).indices.items()}


def systems_of(element: Any) -> list[str]:
    """The coordinate systems that an element lies in."""
    from spatialdata.transformations import get_transformation

    return list(get_transformation(element, get_all=True))


def system_of(sdata: Data, region: str, coordinate_system: str | None) -> str:
    """The coordinate system in which an element's positions are taken."""
    if region not in sdata:
        raise ValueError(f"The table annotates {region!r}, which is not an element of the SpatialData.")
    systems = systems_of(sdata[region])
    if coordinate_system is None:
        # Visium readers add downscaled copies of one system, and name the full-resolution one more briefly.
        return "global" if "global" in systems else min(systems, key=lambda name: (len(name), name))
    if coordinate_system not in systems:
        hint = suggest(coordinate_system, systems)
        raise KeyError(f"{region!r} is not in the coordinate system {coordinate_system!r}. {hint}")
    return coordinate_system


def affine(element: Any, system: str, axes: str = "xy") -> FloatArray:
    """3 x (axes + 1): takes the element's own axes, and a 1, to the system's x, y and z."""
    from spatialdata.transformations import get_transformation

    return get_transformation(element, system).to_affine_matrix(tuple(axes), ("x", "y", "z"))[:3]


def plane_affine(element: Any, system: str) -> FloatArray:
    """3 x 3: takes the element's own (x, y, 1) to the system's (x, y, 1)."""
    return np.r_[affine(element, system)[:2], [[0, 0, 1]]]


def moved(points: FloatArray, matrix: FloatArray) -> FloatArray:
    """Points after an affine map, whose last column is the shift."""
    return points @ matrix[:, :-1].T + matrix[:, -1]


def centroids(sdata: Data, table: AnnData, region: str, rows: IntArray, system: str) -> tuple[FloatArray, BoolArray]:
    """Rows x (x, y, z), NaN for empty shapes and for instances that the element lacks; and which are the latter.

    Rows are looked up by instance: a table need not be ordered like its element, nor be complete.
    """
    return _look_up(sdata[region], region, _instances(table)[rows], system)


def table_to_system(
    sdata: Data, table: AnnData, coords: FloatArray, region: str, rows: IntArray, system: str
) -> FloatArray:
    """3 x 3: takes the (x, y, 1) that the table states for these rows to the system, by a fit to the element."""
    rows = rows[np.isfinite(coords[rows]).all(axis=1)]
    rows = rows[sampled(len(rows), 1000)]
    # Xenium's reader annotates a raster of gigabytes, and also keeps the same cells as outlines.
    outlines = region.replace("cell_labels", "cell_boundaries")
    found = None
    if outlines in sdata.shapes and "cell_id" in table.obs.columns and system in systems_of(sdata[outlines]):
        found = _look_up(sdata[outlines], outlines, np.asarray(column(table, "cell_id", "cell_id"))[rows], system)[0]
    if found is None or np.isnan(found[:, 0]).mean() > 0.5:
        found = centroids(sdata, table, region, rows, system)[0]
    if (fitted := fit_affine(coords[rows, :2], found[:, :2])) is None:
        raise ValueError(
            f"The table's positions do not match the element {region!r}, so images and polygons cannot be placed among "
            "them. Remove obsm['spatial'] from the table to use the element's own positions."
        )
    return np.r_[fitted, [[0, 0, 1]]]


def fit_affine(source: FloatArray, target: FloatArray) -> FloatArray | None:
    """The affine map between two lists of the same cells' positions; None if there is none. NaN rows are ignored."""
    known = np.isfinite(source).all(axis=1) & np.isfinite(target).all(axis=1)
    if known.sum() < 4:
        return None
    source, target = source[known], target[known]
    slopes = np.linalg.lstsq(source - source.mean(axis=0), target - target.mean(axis=0))[0].T
    matrix = np.c_[slopes, target.mean(axis=0) - slopes @ source.mean(axis=0)]
    return matrix if (moved(source, matrix) - target).var(axis=0).sum() <= 1e-3 * target.var(axis=0).sum() else None


def levels(raster: Any) -> list[Any]:
    """The resolutions of an image or of labels, finest first."""
    if hasattr(raster, "children"):
        return [next(iter(node.data_vars.values())) for node in raster.children.values()]
    return [raster]


def _instances(table: AnnData) -> np.ndarray:
    return np.asarray(column(table, table.uns[_ANNOTATION]["instance_key"], "instance_key"))


def _look_up(element: Any, name: str, instances: np.ndarray, system: str) -> tuple[FloatArray, BoolArray]:
    if hasattr(element, "geom_type"):
        centres = element.geometry
    elif hasattr(element, "npartitions"):
        centres = element[[axis for axis in "xyz" if axis in element.columns]].compute()
    else:
        centres = _raster_centroids(levels(element)[0])
    if not centres.index.is_unique:
        raise ValueError(f"The instances of {name!r} are not unique, so the table's rows cannot be placed.")
    found = centres.index.get_indexer(instances)
    centres = centres.iloc[found[found >= 0]]
    own = _shape_centroids(centres.to_numpy()) if centres.ndim == 1 else centres.to_numpy(float)
    placed = np.full((len(instances), 3), np.nan)
    placed[found >= 0] = moved(own, affine(element, system, "xyz"[: own.shape[1]]))
    return placed, found < 0


def _shape_centroids(shapes: np.ndarray) -> FloatArray:
    import shapely

    # The centroid of a point drops its z.
    centres = shapes if (shapely.get_type_id(shapes) == 0).all() else shapely.centroid(shapes)
    has_z = bool(shapely.has_z(centres).any())
    points, present = shapely.get_coordinates(centres, include_z=has_z, return_index=True)
    found = np.full((len(shapes), 2 + has_z), np.nan)
    found[present] = points
    return found


def _raster_centroids(raster: Any) -> pd.DataFrame:
    """The centre of each label, read block by block so that memory follows the cells and not the pixels."""
    pixels, axes, sums = raster.data, list(raster.dims), []
    if np.prod(pixels.chunksize) > _BAND:
        pixels = pixels.rechunk({-2: max(1, _BAND * pixels.chunksize[-2] // int(np.prod(pixels.chunksize)))})
    starts = [np.cumsum((0, *sizes)) for sizes in pixels.chunks]
    for place in np.ndindex(pixels.numblocks):
        block = np.asarray(pixels.blocks[place])
        where = np.nonzero(block)
        codes, labels = pd.factorize(block[where])
        totals = {"n": np.bincount(codes)}
        for axis, within, start, number in zip(axes, where, starts, place):
            totals[axis] = np.bincount(codes, raster[axis].to_numpy()[start[number] + within])
        sums.append(pd.DataFrame(totals, index=labels))
    whole = pd.concat(sums).groupby(level=0).sum()
    return whole[[axis for axis in "xyz" if axis in axes]].div(whole["n"], axis=0)
