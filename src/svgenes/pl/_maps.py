"""Grids of maps: each of some quantities over each of some sections."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize
from matplotlib.ticker import MaxNLocator

from svgenes._checks import require_number
from svgenes._read.container import table_of
from svgenes._read.layout import Spots, read_layout
from svgenes._read.selection import Data, Selection
from svgenes._types import FloatArray
from svgenes.pl._panels import GREY, PLAIN, AxesArgument, chosen_names, count_columns, make_panels, set_title
from svgenes.pl._tissue import Tissue

Limit = float | str | None
_PANEL_INCHES = 2.7


@dataclass(frozen=True, eq=False)
class Quantity:
    """What one map shows."""

    title: str
    #: One per row of the table; NaN is drawn grey.
    values: FloatArray


def layout_like(data: Data, selection: Selection, params: Mapping[str, Any]) -> Spots:
    """Read the spots, taking from a run's parameters each argument that the user left out and that still applies."""
    table = table_of(data, selection.table_key)
    present = {
        "layer": table.layers,
        "spatial_key": table.obsm,
        "coordinate_system": getattr(data, "coordinate_systems", ()),
        "library_key": table.obs.columns,
        "mask_obs": table.obs.columns,
    }
    inherited = {
        name: params[name]
        for name, names in present.items()
        if params.get(name) is not None and params[name] in names and _is_default(selection, name)
    }
    if params.get("pooled") and selection.library_key is None:
        inherited["library_key"] = False
    return read_layout(data, replace(selection, **inherited))


def _is_default(selection: Selection, name: str) -> bool:
    value = getattr(selection, name)
    return isinstance(value, str | None) and value == getattr(Selection, name)


def read_tissues(layout: Spots, library: str | Sequence[str] | None, image: bool | str, size: float) -> list[Tissue]:
    """The sections named, or all of them."""
    require_number("size", size)
    parts = {part.library: part for part in layout.parts}
    names = list(parts) if library is None else chosen_names("library", library, parts)
    return [Tissue.of(layout, parts[name], image=image, size=size) for name in names]


def map_panels(
    tissues: Sequence[Tissue],
    n_panels: int,
    ax: AxesArgument,
    ncols: int,
    *,
    beside: float,
    together: int | None = None,
) -> list[Axes]:
    """Panels in the tissue's proportions, with ``beside`` inches each for a colour bar or legend."""
    width, height = np.max([tissue.bounds[1] - tissue.bounds[0] for tissue in tissues], axis=0)
    ratio = np.sqrt(np.clip(width / height, 0.25, 3))
    size = (_PANEL_INCHES * ratio + beside, _PANEL_INCHES / ratio + 0.35)
    return make_panels(n_panels, ax, ncols=ncols, size=size, together=together)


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
) -> list[Axes]:
    """Draw each quantity over every section, on one colour scale per quantity."""
    n_panels = len(tissues) * len(quantities)
    # By default each quantity's sections have rows of their own.
    together = len(tissues) if len(tissues) > 1 and ncols is None else None
    ncols = count_columns(together, None, at_most=6) if together else count_columns(n_panels, ncols)
    colours = colormaps.get_cmap(cmap).with_extremes(bad=GREY)
    rows = np.concatenate([tissue.rows for tissue in tissues])
    norms = [_norm(quantity.values[rows[:: len(rows) // 200_000 + 1]], vmin, vmax) for quantity in quantities]
    axes = map_panels(tissues, n_panels, ax, ncols, beside=0.75 / (ncols if together else 1), together=together)
    for number, (quantity, norm) in enumerate(zip(quantities, norms)):
        panels = axes[number * len(tissues) : (number + 1) * len(tissues)]
        for panel, tissue in zip(panels, tissues):
            artist = tissue.draw(panel, quantity.values, colours, norm, are_labels=False)
            title = quantity.title if len(tissues) == 1 else f"{quantity.title} · {tissue.name}"
            set_title(panel, title)
        panel = panels[ncols - 1 if together else -1]
        bar = panel.figure.colorbar(artist, cax=panel.inset_axes((1.03, 0.2, 0.035, 0.6)), ticks=MaxNLocator(4))
        bar.set_label(unit, fontsize="x-small", **PLAIN)
        bar.ax.tick_params(labelsize="x-small", length=2)
        bar.ax.set_frame_on(False)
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
