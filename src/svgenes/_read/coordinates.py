"""Where the spots are."""

import warnings

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._checks import suggest
from svgenes._read.annotations import column, read_obsm
from svgenes._read.container import is_spatialdata, table_of
from svgenes._read.selection import Data, Selection
from svgenes._types import BoolArray, FloatArray, IntArray

_ANNOTATION = "spatialdata_attrs"


def region_key_of(table: AnnData) -> str | None:
    """The column that says which element of a SpatialData each row describes."""
    key = table.uns.get(_ANNOTATION, {}).get("region_key")
    return key if key in table.obs.columns else None


def read_coordinates(data: Data, selection: Selection, used: BoolArray) -> FloatArray:
    """Spots x 2 or 3 axes, finite for the spots that are ``used``."""
    table = table_of(data, selection.table_key)
    if uses_centroids(data, selection):
        coords, origin = _centroids(data, table, selection.coordinate_system, used), "The elements' centroids"
    elif selection.coordinate_system is not None:
        raise ValueError(
            "coordinate_system applies only to a SpatialData whose table annotates an element, without spatial_key."
        )
    elif selection.spatial_key not in table.obsm and region_key_of(table) and not is_spatialdata(data):
        raise KeyError(f"This table has no obsm[{selection.spatial_key!r}]. Pass the SpatialData that holds it.")
    else:
        coords, origin = read_obsm(table, selection.spatial_key, "spatial_key")[0], f"obsm[{selection.spatial_key!r}]"
    if coords.shape[1] not in {2, 3}:
        raise ValueError(f"{origin} has {coords.shape[1]} columns; coordinates need 2 or 3.")
    if not np.isfinite(coords).all() and (n_bad := (used & ~np.isfinite(coords).all(axis=1)).sum()):
        raise ValueError(f"{origin}: {n_bad} spots have NaN or infinite coordinates. Leave them out with mask_obs.")
    return coords


def uses_centroids(data: Data, selection: Selection) -> bool:
    """Whether the positions come from a SpatialData's elements, and not from ``obsm``."""
    if not is_spatialdata(data) or selection.spatial_key != "spatial":
        return False
    return region_key_of(table_of(data, selection.table_key)) is not None


def rows_by_region(table: AnnData, used: BoolArray) -> dict[str, IntArray]:
    """The used rows of a SpatialData's table, by the name of the element that they describe."""
    codes, regions = pd.factorize(column(table, str(region_key_of(table)), "region_key"))
    rows = {str(region): np.flatnonzero((codes == code) & used) for code, region in enumerate(regions)}
    return {region: found for region, found in rows.items() if len(found)}


def system_of(sdata: Data, region: str, coordinate_system: str | None) -> str:
    """The coordinate system in which an element's positions are taken."""
    from spatialdata.transformations import get_transformation

    if region not in sdata:
        raise ValueError(f"The table annotates {region!r}, which is not an element of the SpatialData.")
    systems = list(get_transformation(sdata[region], get_all=True))
    if coordinate_system is None:
        # Visium readers add downscaled copies of one system, and name the full-resolution one more briefly.
        return "global" if "global" in systems else min(systems, key=lambda name: (len(name), name))
    if coordinate_system not in systems:
        hint = suggest(coordinate_system, systems)
        raise KeyError(f"{region!r} is not in the coordinate system {coordinate_system!r}. {hint}")
    return coordinate_system


def _centroids(sdata: Data, table: AnnData, coordinate_system: str | None, used: BoolArray) -> FloatArray:
    """Look each row up by region and instance: a table need not be ordered like its element, nor be complete."""
    from spatialdata import get_centroids

    instances = np.asarray(column(table, table.uns[_ANNOTATION]["instance_key"], "instance_key"))
    coords = np.zeros((table.n_obs, 3))
    n_axes = 2
    for region, rows in rows_by_region(table, used).items():
        system = system_of(sdata, region, coordinate_system)
        with warnings.catch_warnings():
            # spatialdata's advice on the order of a frame that it builds itself.
            warnings.filterwarnings("ignore", "The index of the dataframe is not monotonic")
            centroids = get_centroids(sdata[region], coordinate_system=system).compute()
        if not centroids.index.is_unique:
            raise ValueError(f"The instances of {region!r} are not unique, so the table's rows cannot be placed.")
        found = centroids.index.get_indexer(instances[rows])
        if n_missing := (found < 0).sum():
            raise ValueError(f"{n_missing} rows of the table name instances that {region!r} does not have.")
        axes = [axis for axis in "xyz" if axis in centroids.columns]
        coords[rows, : len(axes)] = centroids[axes].to_numpy(float)[found]
        n_axes = max(n_axes, len(axes))
    return coords[:, :n_axes]
