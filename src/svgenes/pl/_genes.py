"""Maps of genes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import Colormap

from svgenes._checks import require_number
from svgenes._matrix.matrix import read_gene_columns, read_summary
from svgenes._model.section import LEAST_GENES_FOR_DEPTH
from svgenes._read.annotations import gene_labels, gene_positions, read_proportions
from svgenes._read.container import table_of
from svgenes._read.controls import read_controls
from svgenes._read.layout import Spots
from svgenes._read.selection import Data, LibraryKey, Mask, Selection
from svgenes._results.store import latest_key, most_genes_seen, read_run, stored_size_factors
from svgenes._runtime.threads import count_threads
from svgenes._types import FloatArray
from svgenes.pl._maps import Limit, Quantity, draw_quantities, layout_like, read_tissues
from svgenes.pl._panels import AxesArgument, Drawn, finish
from svgenes.pl._runs import top_genes

#: A spot is drawn for a cell type that makes up at least this much of it.
_LEAST_SHARE = 0.25


def genes(
    data: Data,
    genes: str | Sequence[str] | None = None,
    *,
    key: str | None = None,
    n_genes: int | None = None,
    groups: str | Sequence[str] | None = None,
    gene_symbols: str | None = None,
    normalize: bool = True,
    layer: str | None = None,
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_obs: Mask = None,
    library_key: LibraryKey = None,
    library: str | Sequence[str] | None = None,
    image: bool | str = True,
    size: float = 1.0,
    cmap: str | Colormap = "viridis",
    vmin: Limit = None,
    vmax: Limit = "p99",
    ncols: int | None = None,
    ax: AxesArgument = None,
    show: bool | None = None,
) -> Drawn:
    """Map the best or the named genes, over the tissue image where there is one.

    The data arguments are those of :func:`svgenes.tl.detect`, and default to the run's. Sections of more than 50,000
    spots are averaged into pixels, and 3D coordinates are seen along their third axis.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    genes
        The genes to draw; by default the run's best.
    key
        The run; by default the latest.
    n_genes
        How many of the best genes to draw: by default 8, or 3 for up to six sections, or 1 for more.
    groups
        The cell types or domains whose best genes to draw; by default each in turn. A cell type's map shows the spots
        that are at least a quarter of that type.
    gene_symbols
        A column of ``var`` with the names to show and to look up.
    normalize
        Draw counts as ln(1 + count per median depth). Other values are always drawn as they are.
    library
        The sections to draw; by default all.
    image
        Whether to draw the tissue image, or which.
    size
        A factor on the spots' diameter.
    cmap
        A matplotlib colour map.
    vmin, vmax
        The ends of the colour scale: numbers, or percentiles such as ``"p99"``.
    ncols
        Panels in a row.
    ax
        Axes to draw in, one per panel.
    show
        Whether to show the figure; by default it is shown unless ``ax`` is given.

    Returns
    -------
    The axes, or a list of them, unless the figure is shown.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.detect(adata)
    >>> len(svg.pl.genes(adata, n_genes=4, show=False))
    4
    """
    if n_genes is not None:
        require_number("n_genes", n_genes, whole=True)
    if genes is not None and (n_genes is not None or groups is not None):
        raise ValueError("genes names what to draw, while n_genes and groups choose from a run; pass one or the other.")
    table = table_of(data, table_key)
    run = read_run(table, key) if genes is None or key or latest_key(table) else None
    params = {} if run is None else run.params
    selection = Selection.among(locals())
    layout = layout_like(data, selection, params)
    tissues = read_tissues(layout, library, image, size)
    chosen: list[tuple[int, str | None]]
    if genes is None:
        default = 8 if len(tissues) == 1 else 3 if len(tissues) <= 6 else 1
        chosen = top_genes(table, read_run(table, key), groups, n_genes, default=default)
    else:
        chosen = [(position, None) for position in gene_positions(table, genes, "genes", gene_symbols)]

    values, unit = _expression(layout, [position for position, _ in chosen], normalize)
    labels, shown = gene_labels(table, gene_symbols), _spots_by_group(layout, params if genes is None else {})
    quantities = [
        Quantity(
            labels[position] if group is None else f"{labels[position]} · {group}",
            np.where(shown[group], column, np.nan) if group in shown else column,
        )
        for (position, group), column in zip(chosen, values.T)
    ]
    axes = draw_quantities(tissues, quantities, unit=unit, cmap=cmap, vmin=vmin, vmax=vmax, ncols=ncols, ax=ax)
    return finish(axes, ax, show)


def _expression(layout: Spots, positions: list[int], normalize: bool) -> tuple[FloatArray, str]:
    """Spots x genes, and their unit."""
    table, layer = layout.table, layout.selection.layer
    values = np.asfortranarray(read_gene_columns(table, layer, positions), float)
    if not normalize or (values < 0).any() or (values != np.floor(values))[np.isfinite(values)].any():
        return values, "expression"
    summary = read_summary(table, layer, layout.used, read_controls(table), count_threads(None))
    if not summary.is_counts:
        return values, "expression"
    # The totals of a few genes, or of those that were kept for their pattern, would divide the pattern away.
    is_whole = table.n_vars >= max(LEAST_GENES_FOR_DEPTH, most_genes_seen(table))
    depth = summary.totals if is_whole else stored_size_factors(table, layout.used)
    if depth is None or not (filled := depth > 0).any():
        return np.log1p(values, out=values), "ln(1 + count)"
    values *= (np.median(depth[filled]) / np.where(filled, depth, np.nan))[:, None]
    return np.log1p(values, out=values), "log-normalised counts"


def _spots_by_group(layout: Spots, params: Mapping[str, Any]) -> dict[str | None, np.ndarray]:
    """The spots among which each group's genes were tested, where that was not all of them."""
    name = params.get("cell_type_key") or params.get("within")
    if name is None or not (name in layout.table.obs.columns or name in layout.table.obsm):
        return {}
    proportions, groups = read_proportions(layout.table, name)
    return dict(zip(groups, (proportions >= _LEAST_SHARE).T))
