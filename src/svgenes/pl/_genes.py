"""Maps of genes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from anndata import AnnData
from matplotlib.colors import Colormap

from svgenes._checks import require_choice, require_number
from svgenes._read.annotations import gene_labels, read_proportions
from svgenes._read.container import table_of
from svgenes._read.named import named_positions
from svgenes._read.selection import Data, LibraryKey, Mask, Selection, ValueKind
from svgenes._results.located import LocatedMaps
from svgenes._results.run import Run
from svgenes._results.store import latest_key, ranking_keys, read_run
from svgenes._types import BoolArray
from svgenes.pl._expression import read_expression
from svgenes.pl._maps import Limit, Quantity, draw_quantities, layout_like, read_tissues
from svgenes.pl._panels import AxesArgument, Drawn, finish
from svgenes.pl._runs import Chosen, features_in, labels_in, varied_genes

#: A spot is drawn for a cell type that makes up at least this much of it.
_LEAST_SHARE = 0.25


def genes(
    data: Data,
    genes: str | Sequence[str] | None = None,
    *,
    key: str | None = None,
    n_genes: int | None = None,
    groups: str | Sequence[str] | None = None,
    cell_type_key: str | None = None,
    cell_type: str | None = None,
    outlines: bool = False,
    denoised: bool = False,
    gene_symbols: str | None = None,
    normalize: bool = True,
    layer: str | None = None,
    values: ValueKind = "auto",
    spatial_key: str | None = None,
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_obs: Mask = None,
    library_key: LibraryKey = None,
    library: str | Sequence[str] | None = None,
    image: bool | str = True,
    size: float = 1.0,
    scale_bar: bool = True,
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
        The genes to draw, or the features of a run with ``features``; by default those of :func:`svgenes.get.top`,
        best first.
    key
        The run; by default the latest.
    n_genes
        How many of the best genes to draw: by default 8, or 3 for up to six sections, or 1 for more.
    groups
        The cell types or domains whose best genes to draw; by default each in turn. A cell type's map shows the spots
        that are at least a quarter of that type.
    cell_type_key, cell_type
        Draw only the cells of this type. The best genes are then that type's, if a run has tested it.
    outlines
        Outline the high and low regions of :func:`svgenes.tl.locate`.
    denoised
        Draw the denoised maps of :func:`svgenes.tl.locate`. With this or ``outlines``, the genes default to the first
        that it located.
    gene_symbols
        A column of ``var`` with the names to show and to look up.
    normalize
        Draw counts as ln(1 + count per median depth), with the depth and the background that the tests use. Other
        values are always drawn as they are.
    library
        The sections to draw; by default all, or an even sample if there would be more than 150 panels.
    image
        Whether to draw the tissue image, or which.
    size
        A factor on the spots' diameter.
    scale_bar
        Whether to draw a scale bar under each section's first panel.
    cmap
        A matplotlib colour map.
    vmin, vmax
        The ends of the colour scale: numbers, or percentiles such as ``"p99"``. Without ``vmin``, spots in which the
        gene was not seen are grey.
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
    found = LocatedMaps.read(table, key) if outlines or denoised else None
    run = found.run if found else _run_to_draw(table, key, genes, gene_symbols, cell_type_key, cell_type)
    selection = Selection(
        layer=layer,
        values=values,
        table_key=table_key,
        coordinate_system=coordinate_system,
        mask_obs=mask_obs,
        library_key=library_key,
    )
    spots = layout_like(data, selection, run.params if run else {}, spatial_key=spatial_key)
    in_type = _spots_of_type(table, run, cell_type_key, cell_type)

    n_sections = len(spots.parts) if library is None else np.size(library)
    default = 8 if n_sections == 1 else 3 if n_sections <= 6 else 1
    chosen: list[Chosen]
    if genes is not None:
        chosen = [Chosen(position, None) for position in named_positions(table, features_in(run), genes, gene_symbols)]
    elif found and (groups is None or not found.run.info.of_genes):
        chosen = [Chosen(position, None) for position in found.positions()[: n_genes or default]]
    else:
        ranking = read_run(table) if found or run is None else run
        if groups is None and cell_type is not None and _has_group(ranking, cell_type):
            groups = cell_type
        chosen = varied_genes(data, ranking, groups, n_genes, default=default, table_key=table_key)
    positions = [gene.position for gene in chosen]
    tissues = read_tissues(spots, library, image, size, n_maps=len(chosen))

    if found and denoised:
        maps, unit = found.fitted(positions), "denoised counts" if found.is_counts else "denoised value"
        if found.is_counts and normalize:
            maps, unit = np.log1p(maps), "ln(1 + denoised count)"
    else:
        drawn = np.zeros(table.n_obs, bool)
        drawn[np.concatenate([tissue.rows for tissue in tissues])] = True
        maps, unit = read_expression(replace(spots, used=drawn), positions, normalize=normalize, run=run)
    calls = found.calls(positions).T if found and outlines else [None] * len(chosen)
    labels, in_group = labels_in(table, run, gene_symbols), spots_by_group(table, run if genes is None else None)
    quantities = []
    for (position, group), column, called in zip(chosen, maps.T, calls):
        title = " · ".join(name for name in (labels[position], group or cell_type) if name is not None)
        quantities.append(Quantity(title, np.where(in_type & in_group.get(group, True), column, np.nan), called))
    axes = draw_quantities(
        tissues,
        quantities,
        unit=unit,
        cmap=cmap,
        vmin=vmin,
        vmax=vmax,
        ncols=ncols,
        ax=ax,
        scale_bar=scale_bar,
        grey_zeros=not denoised and unit != "score" and bool((maps == 0).any() and not (maps < 0).any()),
    )
    return finish(axes, ax, show)


def _run_to_draw(
    table: AnnData,
    key: str | None,
    genes: str | Sequence[str] | None,
    gene_symbols: str | None,
    cell_type_key: str | None,
    cell_type: str | None,
) -> Run | None:
    """The run named, or the newest that has these genes or features; before others, one that tested this cell type."""
    if key is not None:
        return read_run(table, key)
    runs = [read_run(table, each) for each in ranking_keys(table)]
    if genes is not None:
        names = {str(name) for name in ([genes] if isinstance(genes, str) else genes)}
        are_genes = names <= {*gene_labels(table, gene_symbols)}
        of_features = [run for run in runs if not run.info.of_genes and names <= {*run.tables["genes"].index}]
        runs = of_features if of_features and not are_genes else [run for run in runs if run.info.of_genes]
        # Named genes are drawn in all cells, whichever type the last run happened to be about.
        runs = [run for run in runs if run.info.selection.cell_type in {None, cell_type}]
    elif not runs:
        return read_run(table, latest_key(table, having="regions"))  # Or an error that says what to do.
    if cell_type is not None:
        runs = [run for run in runs if _has_tested(run, cell_type_key, str(cell_type))] or runs
    return runs[-1] if runs else None


def _has_tested(run: Run, cell_type_key: str | None, cell_type: str) -> bool:
    selection = run.info.selection
    has_type = selection.cell_type == cell_type or _has_group(run, cell_type)
    return has_type and cell_type_key in {None, run.info.groups_from, selection.cell_type_key}


def _has_group(run: Run, group: str) -> bool:
    return "groups" in run.tables and bool((run.tables["groups"]["group"] == str(group)).any())


def _spots_of_type(table: AnnData, run: Run | None, cell_type_key: str | None, cell_type: str | None) -> BoolArray:
    """The spots of the cell type that the user names, or that the run was restricted to; else all."""
    if cell_type is None and cell_type_key is not None:
        raise ValueError("cell_type_key needs cell_type, the type whose cells are drawn.")
    own = Selection() if run is None else run.info.selection
    name, cell_type = (
        cell_type_key or own.cell_type_key or own.within,
        own.cell_type if cell_type is None else cell_type,
    )
    if cell_type is None:
        return np.ones(table.n_obs, bool)
    if name is None:
        raise ValueError(f"cell_type={cell_type!r} needs cell_type_key, which says where the types are.")
    proportions, types = read_proportions(table, name)
    require_choice("cell_type", str(cell_type), types)
    return proportions[:, types.index(str(cell_type))] >= _LEAST_SHARE


def spots_by_group(table: AnnData, run: Run | None) -> dict[str | None, BoolArray]:
    """The spots among which each group's genes were tested, where that was not all of them."""
    name = None if run is None else run.info.selection.cell_type_key or run.info.selection.within
    if name is None or not (name in table.obs.columns or name in table.obsm):
        return {}
    proportions, groups = read_proportions(table, name)
    return dict(zip(groups, (proportions >= _LEAST_SHARE).T))
