"""Grids of maps: each of some quantities over each of some sections."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from svgenes._checks import require_number
from svgenes._read.container import table_of
from svgenes._read.layout import Spots, read_layout
from svgenes._read.selection import Data, Selection
from svgenes._types import FloatArray, IntArray
from svgenes.pl._panels import (
    FAINT,
    GREY,
    PLAIN,
    AxesArgument,
    chosen_names,
    count_columns,
    make_panels,
    sections_that_fit,
    set_title,
)
from svgenes.pl._tissue import Tissue

Limit = float | str | None
_PANEL_INCHES, _SMALL_PANEL_INCHES = 2.7, 1.9
_MOST_LARGE_PANELS = 24
_ABOVE_ZERO = 1e-12
_OUTLINES = {1: ("high", "#E8380D"), -1: ("low", "#35C4F0")}


@dataclass(frozen=True, eq=False)
class Quantity:
    """What one map shows."""

    title: str
    #: One per row of the table; NaN is drawn in a faint grey.
    values: FloatArray
    #: Likewise: 1 in the high regions and -1 in the low ones, which are then outlined.
    calls: IntArray | None = None


def layout_like(
    data: Data, selection: Selection, params: Mapping[str, Any], *, spatial_key: str | None = None
) -> Spots:
    """Read the spots, taking from a run's parameters each argument that the user left out and that still applies.

    ``spatial_key`` is the user's. It comes apart from the ``selection``, where "spatial" also means "not passed".
    """
    table = table_of(data, selection.table_key)
    present = {
        "layer": table.layers,
        "size_factors": ["total", *table.obs.columns],
        "spatial_key": table.obsm,
        "coordinate_system": getattr(data, "coordinate_systems", ()),
        "library_key": table.obs.columns,
        "mask_obs": table.obs.columns,
    }
    if spatial_key is not None or selection.coordinate_system is not None:
        del present["spatial_key"], present["coordinate_system"]
    if selection.layer is not None and selection.layer != params.get("layer"):
        params = {**params, "values_stated": None, "size_factors": None}
    inherited: dict[str, Any] = {
        name: params[name]
        for name, names in present.items()
        if isinstance(params.get(name), str) and params[name] in names and _is_default(selection, name)
    }
    if params.get("values_stated") and selection.values == "auto":
        inherited["values"] = params["values_stated"]
    if selection.library_key is None and (params.get("pooled") or _was_one_section(params, table.n_obs)):
        inherited["library_key"] = False
    if spatial_key is not None:
        inherited["spatial_key"] = spatial_key
    return read_layout(data, replace(selection, **inherited))


def _was_one_section(params: Mapping[str, Any], n_rows: int) -> bool:
    """Whether the run saw at least this many spots, and found them to be one section."""
    n_seen = sum(params.get(name) or 0 for name in ("n_spots", "n_empty_spots", "n_unlabelled_spots"))
    return "unit" in params and params.get("library_key") is None and n_rows <= n_seen


def _is_default(selection: Selection, name: str) -> bool:
    value = getattr(selection, name)
    return isinstance(value, str | None) and value == getattr(Selection, name)


def read_tissues(
    layout: Spots, library: str | Sequence[str] | None, image: bool | str, size: float, *, n_maps: int = 1
) -> list[Tissue]:
    """The sections named, or all that fit a figure with ``n_maps`` panels for each."""
    require_number("size", size)
    parts = {part.library: part for part in layout.parts}
    names = sections_that_fit(list(parts), n_maps) if library is None else chosen_names("library", library, parts)
    return [Tissue.of(layout, parts[name], image=image, size=size) for name in names]


def map_panels(
    tissues: Sequence[Tissue],
    n_panels: int,
    ax: AxesArgument,
    ncols: int,
    *,
    beside: float,
    together: int | None = None,
    scale_bar: bool = True,
) -> list[Axes]:
    """Panels in the tissue's proportions, with ``beside`` inches each for a colour bar or legend.

    The first panels, one for each tissue, get its scale bar.
    """
    width, height = np.max([tissue.bounds[1] - tissue.bounds[0] for tissue in tissues], axis=0)
    ratio = np.sqrt(np.clip(width / height, 0.25, 3))
    inches = _PANEL_INCHES if n_panels <= _MOST_LARGE_PANELS else _SMALL_PANEL_INCHES
    size = (inches * ratio + beside, inches / ratio + 0.45)
    axes = make_panels(n_panels, ax, ncols=ncols, size=size, together=together)
    for panel, tissue in zip(axes, tissues if scale_bar else ()):
        tissue.add_scale_bar(panel)
    return axes


def draw_quantities(
    tissues: Sequence[Tissue],
    quantities: Sequence[Quantity],
    *,
    unit: str,
    cmap: str | Colormap,
    vmin: Limit,
    vmax: Limit,
    ncols: int | None,
    ax: AxesArgument,
    scale_bar: bool = True,
    grey_zeros: bool = False,
) -> list[Axes]:
    """Draw each quantity over every section, on one colour scale per quantity."""
    n_panels = len(tissues) * len(quantities)
    # By default each quantity's sections have rows of their own.
    together = len(tissues) if len(tissues) > 1 and ncols is None else None
    at_most = max(6 if together else 4, int(np.sqrt(together or n_panels)) + 1)
    ncols = count_columns(together or n_panels, ncols, at_most=at_most)
    grey_zeros = grey_zeros and vmin is None
    colours = colormaps.get_cmap(cmap).with_extremes(bad=FAINT, under=GREY if grey_zeros else None)
    rows = np.concatenate([tissue.rows for tissue in tissues])
    rows = rows[:: len(rows) // 200_000 + 1]
    norms = [_norm(quantity.values[rows], _ABOVE_ZERO if grey_zeros else vmin, vmax) for quantity in quantities]
    beside = 0.75 / (ncols if together else 1)
    axes = map_panels(tissues, n_panels, ax, ncols, beside=beside, together=together, scale_bar=scale_bar)
    for number, (quantity, norm) in enumerate(zip(quantities, norms)):
        panels = axes[number * len(tissues) : (number + 1) * len(tissues)]
        for panel, tissue in zip(panels, tissues):
            artist = tissue.draw(panel, quantity.values, colours, norm, are_labels=False)
            if quantity.calls is not None:
                for call, (_, colour) in _OUTLINES.items():
                    tissue.outline(panel, quantity.calls == call, colour)
            title = quantity.title if len(tissues) == 1 else f"{quantity.title} · {tissue.name}"
            set_title(panel, title, 32 if n_panels <= _MOST_LARGE_PANELS else 24)
        panel = panels[ncols - 1 if together else -1]
        bar = panel.figure.colorbar(artist, cax=panel.inset_axes((1.03, 0.2, 0.035, 0.6)), ticks=MaxNLocator(4))
        bar.set_label(unit, fontsize="x-small", **PLAIN)
        bar.ax.tick_params(labelsize="x-small", length=2)
        bar.ax.set_frame_on(False)
    if quantities[0].calls is not None:
        keys = [Line2D([], [], color=colour, label=name) for name, colour in _OUTLINES.values()]
        style: dict[str, Any] = {"frameon": False, "fontsize": "x-small", "handlelength": 1, "columnspacing": 0.8}
        axes[0].legend(handles=keys, ncols=2, loc="upper right", bbox_to_anchor=(1, 0), borderaxespad=0, **style)
    return axes


def _norm(values: FloatArray, vmin: Limit, vmax: Limit) -> Normalize:
    finite = values[np.isfinite(values)]
    finite = finite if len(finite) else np.zeros(1)
    low, high = _limit("vmin", vmin, finite, finite.min()), _limit("vmax", vmax, finite, finite.max())
    if high <= low and not isinstance(vmin, str | None) and not isinstance(vmax, str | None):
        raise ValueError(f"vmin={vmin!r} must be below vmax={vmax!r}.")
    if high <= low:  # A gene so sparse that the percentile is still zero.
        high = finite.max() if finite.max() > low else low + 1
    return Normalize(low, high)


def _limit(name: str, limit: Limit, values: FloatArray, default: float) -> float:
    if limit is None:
        return default
    if not isinstance(limit, str):
        return float(limit)
    if not (limit.startswith("p") and limit[1:].replace(".", "", 1).isdigit() and float(limit[1:]) <= 100):
        raise ValueError(f"{name} must be a number or a percentile such as 'p99', not {limit!r}.")
    return float(np.percentile(values, float(limit[1:])))
