"""Which cell type's molecules end up in which."""

import numpy as np
import pandas as pd

from svgenes._read.container import table_of
from svgenes._read.selection import Data
from svgenes._results.store import latest_key, read_run
from svgenes.pl._panels import AxesArgument, Drawn, chosen_names, finish, labelled_grid, make_panels, set_title

_MOST_NUMBERED_TYPES = 40


def spillover(
    data: Data,
    key: str | None = None,
    *,
    library: str | None = None,
    table_key: str | None = None,
    ax: AxesArgument = None,
    show: bool | None = None,
) -> Drawn:
    """Draw the share of each cell type's molecules that came from cells of each other type.

    A row is a receiving type, and a column a source. The last column is their sum: the type's contamination.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which :func:`svgenes.tl.detect` has run with cell-type labels.
    key
        The run; by default the latest that estimated spill-over.
    library
        The section to draw; by default the mean over the sections that hold each type.
    table_key
        The table of a SpatialData that has several.
    ax
        The axes to draw in.
    show
        Whether to show the figure; by default it is shown unless ``ax`` is given.

    Returns
    -------
    The axes, unless the figure is shown. ``svg.get.results(data, by="spillover")`` gives the numbers.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate(category="cell_type", layout="scattered", spillover=0.2)
    >>> svg.tl.detect(adata, cell_type_key="cell_type")
    >>> ax = svg.pl.spillover(adata, show=False)
    """
    table = table_of(data, table_key)
    key = latest_key(table, having="spillover") if key is None else key
    if key is None or "spillover" not in (tables := read_run(table, key).tables):
        raise ValueError(
            "There is no estimate of spill-over. It comes from svg.tl.detect with the default method, counts of at "
            "least ten genes, and a cell_type_key that names labels in obs."
        )
    shares = _shares(tables["spillover"], library)
    values = np.c_[shares, 1 - shares.to_numpy().diagonal()]
    np.fill_diagonal(values, np.nan)
    text = np.where(values >= 0.005, np.char.mod("%.0f", 100 * values), "")
    shade = np.c_[values[:, :-1] / max(np.nanmax(values[:, :-1], initial=0), 0.05), values[:, -1] / 0.5]

    cell = min(0.32, 14 / values.shape[1])
    (axes,) = make_panels(1, ax, ncols=1, size=(cell * values.shape[1] + 2.6, cell * len(values) + 2.2))
    is_numbered = len(values) <= _MOST_NUMBERED_TYPES
    labelled_grid(axes, shade, text if is_numbered else None, list(shares.index), [*shares.columns, "all sources"])
    axes.axvline(values.shape[1] - 1.5, color="white", linewidth=4)
    axes.set(xlabel="Made by", ylabel="Counted in")
    set_title(axes, "Foreign molecules (% of counts)")
    return finish([axes], ax, show)


def _shares(long: pd.DataFrame, library: str | None) -> pd.DataFrame:
    """Receiving types x sources, the receiving types first."""
    if library is not None:
        if "library" not in long:
            raise ValueError("library applies to a run on several sections, and this one had one.")
        long = long[long["library"].isin(chosen_names("library", library, list(long["library"].unique())))]
    long = long.astype({"group": str, "source": str})
    n_sections = long[long["group"] == long["source"]].groupby("group", sort=False).size()
    sums = long.pivot_table("share", "group", "source", "sum", sort=False)
    others = [name for name in sums.columns if name not in n_sections.index and sums[name].max() >= 0.005]
    return sums.reindex(index=n_sections.index, columns=[*n_sections.index, *others]).div(n_sections, axis=0)
