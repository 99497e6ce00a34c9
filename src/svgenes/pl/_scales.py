"""The length scales at which genes vary."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle, product

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from svgenes._checks import require_number
from svgenes._read.container import table_of
from svgenes._read.named import named_positions
from svgenes._read.selection import Data
from svgenes._results.run import Run
from svgenes._results.store import latest_key, read_run, read_runs
from svgenes._types import FloatArray
from svgenes.pl._panels import (
    PALETTE,
    AxesArgument,
    Drawn,
    chosen_names,
    compress_heights,
    count_columns,
    finish,
    make_panels,
    open_frame,
    plain_legend,
    sections_that_fit,
    set_title,
)
from svgenes.pl._runs import by_group, features_in, labels_in, located, varied_genes


def scales(
    data: Data,
    genes: str | Sequence[str] | None = None,
    *,
    key: str | None = None,
    n_genes: int | None = None,
    groups: str | Sequence[str] | None = None,
    gene_symbols: str | None = None,
    table_key: str | None = None,
    library: str | Sequence[str] | None = None,
    ncols: int | None = None,
    ax: AxesArgument = None,
    show: bool | None = None,
) -> Drawn:
    """Plot each gene's evidence at each length scale of the default method, by section and cell type.

    A curve peaks at about the size of the gene's pattern. Arguments not listed are those of :func:`genes`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    genes
        The genes to draw; by default those of :func:`svgenes.get.top`.
    key
        The run; by default the latest. Other methods and domain markers have no evidence by scale, so their genes are
        drawn from the latest overall run of ``multiscale``.
    n_genes
        How many of the best genes to draw in a panel; by default 6.
    groups
        The cell types, domains or ``within`` labels to draw; by default all.

    Returns
    -------
    The axes, or a list of them, unless the figure is shown.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.detect(adata)
    >>> svg.pl.scales(adata, show=False).get_xscale()
    'log'
    """
    if n_genes is not None:
        require_number("n_genes", n_genes, whole=True)
        if genes is not None:
            raise ValueError("genes names what to draw, while n_genes chooses from a run; pass one or the other.")
    table = table_of(data, table_key)
    chosen_from = read_run(table, key) if key or latest_key(table) else _overall_run(table)
    if not (chosen_from.info.of_genes or _has_scales(chosen_from)):
        raise ValueError("Length scales of features come from the default method, without domain_key.")
    run = chosen_from if _has_scales(chosen_from) else _overall_run(table)
    if run is not chosen_from and genes is not None and groups is not None:
        raise ValueError("genes names what to draw, while groups chooses from this run; pass one or the other.")
    positions = () if genes is None else named_positions(table, features_in(run), genes, gene_symbols)
    named: list[tuple[int, str | None]] = [(position, None) for position in positions]
    best = partial(varied_genes, data, default=6, table_key=table_key)
    if run is chosen_from:
        shown = {
            group: named or [(position, None) for position, _ in best(run, group, n_genes)]
            for group in by_group(run, groups)
        }
    else:
        shown = {None: named or list(best(chosen_from, groups, n_genes))}

    libraries: Sequence[str | None]
    libraries = list(run.tables["libraries"]["library"].unique()) if "libraries" in run.tables else [None]
    libraries = (
        sections_that_fit(libraries, len(shown)) if library is None else chosen_names("library", library, libraries)
    )
    n_panels, labels = len(libraries) * len(shown), labels_in(table, run, gene_symbols)
    has_own_legends = len(shown) > 1 and not named
    if len(libraries) > 1:
        ncols = count_columns(len(libraries), ncols)
        axes = make_panels(n_panels, ax, ncols=ncols, size=(3.4, 3), together=len(libraries))
    else:
        ncols = count_columns(n_panels, ncols, at_most=3)
        axes = make_panels(n_panels, ax, ncols=ncols, size=(5.2, 3.5) if n_panels == 1 else (4.2, 3))
    for number, (panel, (group, section)) in enumerate(zip(axes, product(shown, libraries))):
        lengths, evidence = _evidence(table, run, section, group, [position for position, _ in shown[group]])
        lines = _draw_curves(panel, lengths, evidence, run.info.unit)
        if title := " · ".join(str(name) for name in (group, section) if name is not None):
            set_title(panel, title)
        ends_row = number % len(libraries) == min(ncols, len(libraries)) - 1
        if (has_own_legends and ends_row) or number == ncols - 1:
            names = [labels[position] + ("" if own is None else f" · {own}") for position, own in shown[group]]
            plain_legend(panel, lines, names)
    return finish(axes, ax, show)


def _has_scales(run: Run) -> bool:
    return "sections" in run.tables and any("z_level0" in results for results in run.tables.values())


def _overall_run(table: AnnData) -> Run:
    for run in reversed(read_runs(table).values()):
        if run.info.question.key == "overall" and run.info.of_genes and _has_scales(run):
            return run
    raise ValueError("Length scales come from the default method; run svg.tl.detect(data) first.")


def _evidence(
    table: AnnData, run: Run, library: str | None, group: str | None, positions: list[int]
) -> tuple[FloatArray, FloatArray]:
    """The levels' lengths in one panel, and genes x levels of z."""
    tables = [["genes", "groups"], ["libraries", "library_groups"]]
    results, sections = run.tables[tables[library is not None][group is not None]], run.tables["sections"]
    for name, label in (("library", library), ("group", group)):
        if label is not None:
            results = results[results[name] == label]
            sections = sections[sections[name] == label] if name in sections else sections
    finest = results["finest_scale"] if "finest_scale" in results else sections["length_level0"]
    results = (
        located(table, results, None, of_genes=run.info.of_genes).drop_duplicates("position").set_index("position")
    )
    levels = [f"z_level{number}" for number in range(results.columns.str.startswith("z_level").sum())]
    return finest.max() * 2.0 ** np.arange(len(levels)), results.reindex(positions)[levels].to_numpy(float)


def _draw_curves(panel: Axes, lengths: FloatArray, evidence: FloatArray, unit: str) -> list[Line2D]:
    lines = []
    for curve, colour in zip(evidence, cycle(PALETTE)):
        kept = ~np.isnan(curve)
        lines += panel.plot(lengths[kept], curve[kept], "o-", color=colour, markersize=3.5)
    if np.isnan(evidence).all():
        panel.text(0.5, 0.5, "Not tested", ha="center", transform=panel.transAxes)
        panel.set_axis_off()
        return lines
    panel.set(xscale="log", xlabel=f"Length scale ({unit})", ylabel="Evidence (z)")
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 3) if len(lengths) < 9 else (1,)))
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    panel.xaxis.set_minor_formatter(NullFormatter())
    compress_heights(panel, evidence)
    open_frame(panel)
    return lines
