"""Expression along an axis."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes

from svgenes._checks import require_choice, require_number, suggest
from svgenes._read.annotations import gene_labels
from svgenes._read.container import table_of
from svgenes._read.selection import Data
from svgenes._results.positions import positions_now
from svgenes._results.profiles import StoredProfiles, profiles_of
from svgenes._results.run import Run
from svgenes._results.store import latest_key, read_run
from svgenes._types import IntArray
from svgenes.get._top import shortlist
from svgenes.pl._panels import (
    GREY,
    PALETTE,
    PLAIN,
    AxesArgument,
    Drawn,
    count_columns,
    finish,
    make_panels,
    open_frame,
    plain_legend,
    set_title,
)

_MOST_NAMED_ROWS = 60


def profile(
    data: Data,
    genes: str | Sequence[str] | None = None,
    *,
    key: str | None = None,
    kind: Literal["curves", "heatmap"] = "curves",
    n_genes: int | None = None,
    gene_symbols: str | None = None,
    table_key: str | None = None,
    ncols: int | None = None,
    ax: AxesArgument = None,
    show: bool | None = None,
) -> Drawn:
    """Draw expression along the axis of a run of :func:`svgenes.tl.gradients`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    genes
        The genes to draw. By default those of :func:`svgenes.get.top`, whose curves differ.
    key
        The run; by default the latest of :func:`svgenes.tl.gradients`.
    kind
        ``"curves"`` gives each gene a panel, with its mean in each bin of the axis, a 95% interval for that mean, and
        the smoothed curve. ``"heatmap"`` gives each gene a row, ordered by where it is highest. Conditions get a curve
        or a heat map each.
    n_genes
        How many genes to choose: by default 8 curves, or up to 40 rows.
    gene_symbols
        A column of ``var`` with the names to use.
    table_key
        The table of a SpatialData that has several.
    ncols
        The number of panels in a row.
    ax
        Axes to draw into, one for each panel.
    show
        Show the figure. By default a new figure is shown, and your own axes are returned.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.distance(adata, "domain", to=adata.obs["domain"].iloc[0])
    >>> svg.tl.gradients(adata, along="distance")
    >>> len(svg.pl.profile(adata, n_genes=4, show=False))
    4
    """
    require_choice("kind", kind, ("curves", "heatmap"))
    if n_genes is not None:
        require_number("n_genes", n_genes, whole=True)
    table = table_of(data, table_key)
    if key is None and (key := latest_key(table, having="profiles")) is None:
        raise KeyError("There are no profiles yet; run svg.tl.gradients first.")
    run = read_run(table, key)
    if "profiles" not in run.tables:
        raise ValueError(f"The run {key!r} has no profiles; they come from svg.tl.gradients.")
    results, labels = run.tables["genes"], _labels(table, run, gene_symbols)
    if genes is not None:
        rows = _named(genes, labels, results)
    else:
        usual = 8 if kind == "curves" else results["significant"].sum() or 40
        chosen = shortlist(data, run, n_genes or min(usual, 40), table_key=table_key, fill=True)
        rows = chosen.sort_values("rank")["row"].to_numpy()

    curves, results = profiles_of(run, rows), results.iloc[rows].assign(label=labels[rows])
    if kind == "curves":
        axes = make_panels(len(rows), ax, ncols=count_columns(len(rows), ncols), size=(3, 2.4))
        _draw_curves(axes, curves, results, run.params["profile_unit"])
    else:
        n_panels, height = len(curves.conditions), 1.2 + 0.15 * min(len(rows), _MOST_NAMED_ROWS)
        axes = make_panels(n_panels, ax, ncols=count_columns(n_panels, ncols), size=(5, height))
        _draw_heatmaps(axes, curves, results)
    for panel in axes:
        panel.set_xlabel(run.params["axis_title"], fontsize="small", **PLAIN)
        if curves.positions[0] < 0 < curves.positions[-1]:
            panel.axvline(0, color="0.5", linewidth=0.7, linestyle=":")
    return finish(axes, ax, show)


def _labels(table: AnnData, run: Run, gene_symbols: str | None) -> np.ndarray:
    """What to call each of the run's genes."""
    names = run.tables["genes"].index
    if not run.info.of_genes:
        return np.asarray(names, object)
    positions = positions_now(table, names)
    return np.where(positions >= 0, np.asarray(gene_labels(table, gene_symbols), object)[positions], names)


def _named(genes: str | Sequence[str], labels: np.ndarray, results: pd.DataFrame) -> IntArray:
    wanted = [genes] if isinstance(genes, str) else list(map(str, genes))
    if not wanted:
        raise ValueError("genes names no gene.")
    first = {name: row for names in (results.index, labels) for row, name in reversed(list(enumerate(names)))}
    for gene in wanted:
        if gene not in first:
            raise KeyError(f"genes: the run has no gene {gene!r}. {suggest(gene, labels)}")
        if pd.isna(results["shape"].iloc[first[gene]]):
            raise ValueError(
                f"The run has no profile of {gene!r}, whose status is {results['status'].iloc[first[gene]]!r}."
            )
    return np.array([first[gene] for gene in wanted])


def _draw_curves(axes: Sequence[Axes], curves: StoredProfiles, results: pd.DataFrame, unit: str) -> None:
    x, is_compared = curves.positions, len(curves.conditions) > 1
    for gene, (panel, label, shape, padj) in enumerate(zip(axes, results["label"], results["shape"], results["padj"])):
        lines = []
        for number, (mean, error) in enumerate(zip(curves.means[:, gene], 1.96 * curves.errors[:, gene])):
            colour, known = PALETTE[number % len(PALETTE)], ~np.isnan(mean)
            low = mean - error if (mean < 0).any() else np.maximum(mean - error, 0)
            panel.fill_between(x[known], low[known], (mean + error)[known], color=colour, alpha=0.2, linewidth=0)
            lines += panel.plot(x[known], curves.fitted[number, gene, known], color=colour)
            panel.plot(x, mean, ".", color=colour, markersize=3)
        evidence = "padj < 1e-300" if padj < 1e-300 else f"padj = {padj:.1g}"
        verdict = f"{'difference' if is_compared else shape}, {evidence}"
        set_title(panel, f"{label}\n{verdict}")
        open_frame(panel)
        place = panel.get_subplotspec()
        if gene == 0 or (place is not None and place.is_first_col()):
            panel.set_ylabel(unit, fontsize="small")
    if is_compared:
        plain_legend(axes[-1], lines, curves.conditions)


def _draw_heatmaps(axes: Sequence[Axes], curves: StoredProfiles, results: pd.DataFrame) -> None:
    order = np.lexsort((results["peak_at"], results["highest_at"]))
    fitted, x = curves.fitted[:, order], curves.positions
    low, high = (extreme.reduce(fitted, axis=(0, 2), keepdims=True) for extreme in (np.fmin, np.fmax))
    edges = np.r_[1.5 * x[0] - x[1] / 2, (x[1:] + x[:-1]) / 2, 1.5 * x[-1] - x[-2] / 2]
    colours = colormaps["viridis"].with_extremes(bad=GREY)
    for panel, condition, scaled in zip(axes, curves.conditions, (fitted - low) / np.where(high > low, high - low, 1)):
        mesh = panel.pcolormesh(edges, np.arange(len(order) + 1) - 0.5, scaled, cmap=colours, vmin=0, vmax=1)
        named = np.arange(0, len(order), -(-len(order) // _MOST_NAMED_ROWS))
        panel.set_yticks(named, results["label"].iloc[order[named]], fontsize="x-small", **PLAIN)
        panel.set_ylim(len(order) - 0.5, -0.5)
        panel.tick_params(axis="y", length=0)
        panel.grid(False)
        panel.set_frame_on(False)
        set_title(panel, condition)
    bar = axes[-1].figure.colorbar(mesh, cax=axes[-1].inset_axes((1.03, 0.3, 0.035, 0.4)))
    bar.set_ticks([0, 1], labels=["lowest", "highest"], fontsize="x-small")
    bar.ax.set_frame_on(False)
