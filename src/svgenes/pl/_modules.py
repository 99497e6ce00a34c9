"""Maps of gene modules."""

from collections.abc import Sequence

from matplotlib.colors import Colormap

from svgenes._read.annotations import read_obsm
from svgenes._read.container import table_of
from svgenes._read.selection import Data, LibraryKey, Mask, Selection
from svgenes._results.store import latest_key, read_run
from svgenes.pl._maps import Limit, Quantity, draw_quantities, layout_like, read_tissues
from svgenes.pl._panels import AxesArgument, Drawn, chosen_names, finish
from svgenes.pl._runs import located


def modules(
    data: Data,
    modules: str | Sequence[str] | None = None,
    *,
    key: str | None = None,
    gene_symbols: str | None = None,
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_obs: Mask = None,
    library_key: LibraryKey = None,
    library: str | Sequence[str] | None = None,
    image: bool | str = False,
    size: float = 1.0,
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
        The modules to draw; by default the 12 largest, or the 4 largest for several sections.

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
    run_key = key or latest_key(table, having="params", function="modules", ranks=False)
    if run_key is None or "var_key" not in (run := read_run(table, run_key)).params:
        raise KeyError("There are no modules yet; run svg.tl.modules first.")
    maps, names = read_obsm(table, f"{run.params['var_key']}s", "modules")
    if not names:
        raise ValueError("svg.tl.modules found no module to draw.")
    layout = layout_like(data, Selection.among(locals()), run.params)
    tissues = read_tissues(layout, library, image, size)
    if modules is None:
        modules = names[: 12 if len(tissues) == 1 else 4]
    genes = located(table, run.tables["genes"], gene_symbols)
    quantities = []
    for name in chosen_names("modules", modules, names):
        members = genes["label"][genes["module"] == name]
        title = f"{name} ({len(members)} genes)\n{', '.join(members[: 3 if len(tissues) == 1 else 2])}"
        quantities.append(Quantity(title, maps[:, names.index(name)]))
    axes = draw_quantities(
        tissues, quantities, unit="mean z-score", cmap=cmap, vmin=vmin, vmax=vmax, ncols=ncols, ax=ax
    )
    return finish(axes, ax, show)
