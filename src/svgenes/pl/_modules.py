"""Maps of gene modules."""

from collections.abc import Sequence

from matplotlib.colors import Colormap

from svgenes._read.annotations import read_obsm
from svgenes._read.container import table_of
from svgenes._read.selection import Data, LibraryKey, Mask, Selection
from svgenes._results.run import Run
from svgenes._results.store import read_run, read_runs
from svgenes.pl._maps import Limit, Quantity, draw_quantities, layout_like, read_tissues
from svgenes.pl._panels import MOST_PANELS, AxesArgument, Drawn, chosen_names, finish
from svgenes.pl._runs import located


def modules(
    data: Data,
    modules: str | Sequence[str] | None = None,
    *,
    key: str | None = None,
    gene_symbols: str | None = None,
    spatial_key: str | None = None,
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_obs: Mask = None,
    library_key: LibraryKey = None,
    library: str | Sequence[str] | None = None,
    image: bool | str = False,
    size: float = 1.0,
    scale_bar: bool = True,
    cmap: str | Colormap = "viridis",
    vmin: Limit = "p1",
    vmax: Limit = "p99",
    ncols: int | None = None,
    ax: AxesArgument = None,
    show: bool | None = None,
) -> Drawn:
    """Map the modules of :func:`svgenes.tl.modules`, each titled with its size and most typical genes.

    Arguments not listed are those of :func:`genes`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    modules
        The modules to draw; by default all, largest first.

    Returns
    -------
    The axes, or a list of them, unless the figure is shown.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.modules(adata)
    >>> svg.pl.modules(adata, "M1", show=False).get_title()[:2]
    'M1'
    """
    table = table_of(data, table_key)
    runs = [run for run in read_runs(table).values() if _has_modules(run)] if key is None else [read_run(table, key)]
    if not runs or not _has_modules(run := runs[-1]):
        raise KeyError("There are no modules yet; run svg.tl.modules first.")
    maps, names = read_obsm(table, run.info.wrote["obsm"][0], "modules")
    if not names:
        raise ValueError("svg.tl.modules found no module to draw.")
    chosen = chosen_names("modules", names[:MOST_PANELS] if modules is None else modules, names)
    selection = Selection(
        table_key=table_key, coordinate_system=coordinate_system, mask_obs=mask_obs, library_key=library_key
    )
    layout = layout_like(data, selection, run.params, spatial_key=spatial_key)
    tissues = read_tissues(layout, library, image, size, n_maps=len(chosen))
    genes = located(table, run.tables["genes"], gene_symbols)
    quantities = []
    for name in chosen:
        members = genes["label"][genes["module"] == name]
        title = f"{name} ({len(members)} genes)\n{', '.join(members[: 3 if len(tissues) == 1 else 2])}"
        quantities.append(Quantity(title, maps[:, names.index(name)]))
    axes = draw_quantities(
        tissues,
        quantities,
        unit="mean z-score",
        cmap=cmap,
        vmin=vmin,
        vmax=vmax,
        ncols=ncols,
        ax=ax,
        scale_bar=scale_bar,
    )
    return finish(axes, ax, show)


def _has_modules(run: Run) -> bool:
    return "module" in run.tables.get("genes", ()) and bool(run.info.wrote["obsm"])
