"""The tissue image under a section, from ``uns["spatial"]`` or from a SpatialData."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from svgenes._checks import suggest
from svgenes._model.section import Histology
from svgenes._read import elements
from svgenes._read.annotations import column
from svgenes._read.fields import image_libraries
from svgenes._read.layout import Spots
from svgenes._read.vocabulary import words
from svgenes._space.overlay import overlap
from svgenes._space.representatives import thinned
from svgenes._types import FloatArray, IntArray

_MAX_SIDE = 2048
_HISTOLOGY_SIDE = 4096


@dataclass(frozen=True, eq=False)
class Image:
    """Pixels, and where they lie among the spots."""

    #: Rows x columns x (red, green, blue), from 0 to 1.
    pixels: FloatArray
    #: 3 x 3: takes (column, row, 1), measured from the image's corner, to the spots' (x, y, 1).
    to_coords: FloatArray


def read_image(
    layout: Spots, library: str | None, rows: IntArray, *, key: str | None = None, max_side: int = _MAX_SIDE
) -> Image | None:
    """The image named by ``key``, else the best one under these rows; None if there is none."""
    if layout.frame in {"system", "table"}:
        return _element_image(layout, rows, key, max_side)
    entry = _library_entry(layout, library, rows)
    factors = entry.get("scalefactors", {})
    scales = {name: factors.get(f"tissue_{name}_scalef") for name in entry.get("images", {})}
    names = [name for name, scale in scales.items() if scale is not None]
    if key is not None and key not in names:
        raise KeyError(f"uns['spatial'] has no image {key!r} for this section. {suggest(key, names)}")
    if not names:
        return None
    name = key or max(names, key=lambda name: scales[name])
    pixels = np.asarray(entry["images"][name])
    step = -(-max(pixels.shape[:2]) // max_side)
    return Image(_rgb(pixels[::step, ::step]), np.diag([step / scales[name], step / scales[name], 1]))


def read_histology(layout: Spots, library: str | None, rows: IntArray) -> Histology:
    """The image, with each spot's pixel in it."""
    image = read_image(layout, library, rows, max_side=_HISTOLOGY_SIDE)
    if image is None:
        which = "" if library is None else f" for section {library!r}"
        raise ValueError(f"This needs a tissue image, and there is none{which} in uns['spatial'] or the SpatialData.")
    column_row = np.c_[layout.coords[rows, :2], np.ones(len(rows))] @ np.linalg.inv(image.to_coords).T
    return Histology(image.pixels, column_row[:, [1, 0]])


def read_spot_diameter(layout: Spots, library: str | None, rows: IntArray) -> float | None:
    """The spots' true diameter in the coordinates' unit, where the data state one."""
    if (found := layout.region_under(rows)) is None:
        diameter = _library_entry(layout, library, rows).get("scalefactors", {}).get("spot_diameter_fullres")
        return None if diameter is None else float(diameter)
    element = layout.data[found[0]]
    if not hasattr(element, "geom_type") or "radius" not in element.columns or not (under := layout.system_under(rows)):
        return None
    scale = np.sqrt(abs(np.linalg.det(under[1] @ elements.plane_affine(element, under[0]))))
    return float(2 * scale * np.median(element["radius"]))


def _library_entry(layout: Spots, library: str | None, rows: IntArray) -> Mapping[str, Any]:
    """This section's part of ``uns["spatial"]``, which describes ``obsm["spatial"]`` and no other coordinates."""
    table, names = layout.table, image_libraries(layout.table)
    if layout.frame != "spatial" or not names:
        return {}
    if library in names:
        return table.uns["spatial"][library]
    if len(names) == 1:
        return table.uns["spatial"][names[0]] if _is_one_slide(layout) else {}
    # A subset of a larger study keeps every library's image, and some column says which one is its own.
    for name in table.obs.columns:
        values = np.asarray(column(table, name, name).iloc[rows])
        if str(values[0]) in names and (values == values[0]).all():
            return table.uns["spatial"][str(values[0])]
    return {}


def _is_one_slide(layout: Spots) -> bool:
    """Whether the sections, if there are several, lie side by side, so that one image can show them all."""
    if layout.libraries is None or len({part.library for part in layout.parts}) == 1:
        return True
    return not overlap(layout.coords[layout.used, :2], layout.libraries.codes[layout.used])


def _element_image(layout: Spots, rows: IntArray, key: str | None, max_side: int) -> Image | None:
    sdata, region = layout.data, layout.region_under(rows)
    assert region is not None
    system = elements.system_of(sdata, region[0], layout.selection.coordinate_system)
    levels = {
        name: elements.levels(image) for name, image in sdata.images.items() if system in elements.systems_of(image)
    }
    if key is not None and key not in levels:
        raise KeyError(f"There is no image {key!r} in the coordinate system {system!r}. {suggest(key, levels)}")
    if not levels or (under := layout.system_under(rows)) is None:
        return None
    to_coords = {name: under[1] @ elements.plane_affine(sdata.images[name], system) for name in levels}
    sample = layout.coords[thinned(rows, 1000), :2]

    def fit(name: str) -> tuple[float, int, int, int]:
        """Prefer the image that covers these spots, then their own sample's, then a stain, then the most detailed."""
        full, pixel = levels[name][0], elements.moved(sample, np.linalg.inv(to_coords[name])[:2])
        covered = ((pixel >= 0) & (pixel <= [full.sizes["x"], full.sizes["y"]])).all(axis=1).mean()
        shared = set(name.split("_")) & set(region[0].split("_")) - {"cell", "cells", "nucleus"}
        return min(round(covered, 1), 0.8), len(shared), _likeness_to_stain(name, full), full.sizes["x"]

    name = key or max(levels, key=fit)
    if key is None and fit(name)[0] < 0.3:
        return None  # The image of one field of view would pass for the slide's.
    full = levels[name][0]
    level = next((level for level in levels[name] if max(level.shape[-2:]) <= max_side), levels[name][-1])
    step = -(-max(level.shape[-2:]) // max_side)
    reduced = level.isel(x=slice(None, None, step), y=slice(None, None, step))
    pixels = np.asarray((reduced.max("z") if "z" in level.dims else reduced).transpose("y", "x", "c"))
    stretch = np.diag([*(step * full.sizes[axis] / level.sizes[axis] for axis in "xy"), 1])
    return Image(_rgb(pixels), to_coords[name] @ stretch)


def _likeness_to_stain(name: str, image: Any) -> int:
    """2 for an image that is named as H&E, 1 for any other in colour, and 0 for fluorescence."""
    if {"he", "hne", "hande", "histology"} & set(words(name)):
        return 2
    channels = [str(channel).lower() for channel in image["c"].to_numpy()]
    return int(image.dtype == np.uint8 and channels[:3] in (["r", "g", "b"], ["0", "1", "2"]))


def _rgb(pixels: np.ndarray) -> FloatArray:
    pixels = np.atleast_3d(pixels)
    is_colour = pixels.shape[2] in {3, 4}
    rgb = np.nan_to_num((pixels[..., :3] if is_colour else pixels[..., :1].repeat(3, axis=2)).astype(np.float32))
    if is_colour and rgb.max() <= 255:
        return np.clip(rgb / 255 if pixels.dtype == np.uint8 or rgb.max() > 1 else rgb, 0, 1)
    # Fluorescence fills a small part of its range.
    return np.clip(rgb / np.float32(np.quantile(rgb[::4, ::4], 0.999) or rgb.max() or 1), 0, 1)
