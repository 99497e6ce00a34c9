"""Maps of labels."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import cast

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize, to_hex, to_rgba
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from svgenes._read.annotations import LabelKey, read_colours
from svgenes._read.container import table_of
from svgenes._read.selection import Data, LibraryKey, Mask, Selection
from svgenes._results.store import latest_params
from svgenes._types import IntArray
from svgenes.pl._maps import layout_like, map_panels, read_tissues
from svgenes.pl._panels import GREY, PALETTE, AxesArgument, Drawn, count_columns, finish, plain_legend, set_title
from svgenes.pl._tissue import Tissue

Palette = str | Sequence[ColorType] | Mapping[str, ColorType] | None
_LEGEND_ROWS, _MOST_IN_LEGEND = 16, 64


def domains(
    data: Data,
    domain_key: LabelKey = "spatial_domain",
    *,
    palette: Palette = None,
    borders: bool = False,
    spatial_key: str | None = None,
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_obs: Mask = None,
    library_key: LibraryKey = None,
    library: str | Sequence[str] | None = None,
    image: bool | str = True,
    size: float = 1.0,
    ncols: int | None = None,
    ax: AxesArgument = None,
    show: bool | None = None,
) -> Drawn:
    """Map domains, or any other labels, with a panel for each section.

    Arguments not listed are those of :func:`genes`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    domain_key
        The column of ``obs``, or polygons. More than 64 labels are drawn without a legend.
    palette
        A list of colours, a dict from label to colour, or a colour map's name. By default scanpy's
        ``uns["<domain_key>_colors"]``, else colours that stay apart under colour blindness.
    borders
        Draw each domain's outline over the image in its own colours, in place of the spots that would hide it.

    Returns
    -------
    The axes, or a list of them, unless the figure is shown.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.pl.domains(adata, "domain", show=False).get_title()
    'domain'
    """
    table = table_of(data, table_key)
    name = domain_key if isinstance(domain_key, str) else None
    if name == "spatial_domain" and name not in table.obs.columns:
        raise KeyError("There are no domains yet; run svg.tl.domains, or name a column of obs with domain_key.")
    selection = Selection(
        table_key=table_key,
        coordinate_system=coordinate_system,
        mask_obs=mask_obs,
        library_key=library_key,
    )
    # A run that did not draw these labels says where the spots are, but not which of them to show.
    params = (name and latest_params(table, obs_key=name)) or latest_params(table) | {"mask_obs": None}
    spots = layout_like(data, selection, params, spatial_key=spatial_key)
    labels = spots.labels(domain_key, "domain_key")
    if palette is None and labels.key in table.obs.columns:
        palette = read_colours(table, labels.key)
    colours = [to_rgba(colour) for colour in _colours(labels.names, palette)]
    tissues = read_tissues(spots, library, image, size)

    ncols = count_columns(len(tissues), ncols)
    n_columns = -(-len(colours) // _LEGEND_ROWS) if len(colours) <= _MOST_IN_LEGEND else 0
    legend_inches = n_columns * (0.5 + 0.07 * max(map(len, labels.names)))
    axes = map_panels(tissues, len(tissues), ax, ncols, beside=legend_inches / ncols)
    cmap, norm = ListedColormap(colours).with_extremes(bad=GREY), Normalize(-0.5, len(colours) - 0.5)
    values = np.where(labels.codes < 0, np.nan, labels.codes)
    for panel, tissue in zip(axes, tissues):
        # Under borders the image keeps its colours, as no labels cover it.
        drawn = tissue.draw(panel, values, cmap, norm, are_labels=not borders or tissue.image is None)
        if borders:
            _show_borders(panel, tissue, cast(Artist, drawn), labels.codes, colours)
        set_title(panel, labels.key if len(tissues) == 1 else str(tissue.name))
    if n_columns:
        handles = [Line2D([], [], marker="o", linestyle="none", color=colour) for colour in colours]
        plain_legend(axes[ncols - 1], handles, labels.names, ncols=n_columns)
    return finish(axes, ax, show)


def _show_borders(ax: Axes, tissue: Tissue, spots: Artist, codes: IntArray, colours: Sequence[ColorType]) -> None:
    """Outline the domains, and let the image show in place of the spots."""
    spots.set_alpha(0.25 if tissue.image is None else 0)
    if tissue.image is not None:
        ax.images[0].set_alpha(1)
    for code in np.setdiff1d(codes[tissue.rows], [-1]):
        tissue.outline(ax, codes == code, to_hex(colours[code]))


def _colours(names: Sequence[str], palette: Palette) -> list[ColorType]:
    if palette is None or not len(palette):
        palette = PALETTE if len(names) <= len(PALETTE) else import_module("scanpy.plotting.palettes").default_102
    if isinstance(palette, str):
        cmap = colormaps[palette]
        return [
            tuple(rgba)
            for rgba in cmap(np.arange(len(names)) % cmap.N if cmap.N <= 20 else np.linspace(0, 1, len(names)))
        ]
    if isinstance(palette, Mapping):
        by_name = {str(name): colour for name, colour in palette.items()}
        return [by_name.get(name, GREY) for name in names]
    return [palette[number % len(palette)] for number in range(len(names))]
