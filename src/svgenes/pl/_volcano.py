"""Effect against significance."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from svgenes._checks import require_number
from svgenes._engine.significance import control_floor
from svgenes._read.annotations import gene_positions
from svgenes._read.container import table_of
from svgenes._read.selection import Data
from svgenes._results.store import read_run
from svgenes._types import FloatArray
from svgenes.pl._labels import label_points
from svgenes.pl._panels import (
    GREY,
    PALETTE,
    PLAIN,
    AxesArgument,
    Drawn,
    compress_heights,
    count_columns,
    finish,
    make_panels,
    open_frame,
    set_title,
)
from svgenes.pl._runs import by_group, located, without_controls


def volcano(
    data: Data,
    key: str | None = None,
    *,
    groups: str | Sequence[str] | None = None,
    genes: str | Sequence[str] | None = None,
    n_labels: int | None = None,
    gene_symbols: str | None = None,
    table_key: str | None = None,
    ncols: int | None = None,
    ax: AxesArgument = None,
    show: bool | None = None,
) -> Drawn:
    """Plot each gene's effect against its significance, with a panel for each cell type or domain.

    A method without p-values shows its score instead, and one with no effect apart from that score the genes' rank.
    Control probes are marked, with the effect that 95% of them stay below. Arguments not listed are those of
    :func:`genes`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    key
        The run; by default the latest.
    groups
        The cell types or domains to draw; by default all that were tested.
    genes
        The genes to name, in place of the best.
    n_labels
        How many of the best genes to name: by default 10, or 5 in each of several panels.

    Returns
    -------
    The axes, or a list of them, unless the figure is shown.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.detect(adata)
    >>> svg.pl.volcano(adata, show=False).get_ylabel()
    '−log₁₀ p'
    """
    table = table_of(data, table_key)
    if genes is not None and n_labels is not None:
        raise ValueError("genes names what to label, while n_labels chooses from the run; pass one or the other.")
    run = read_run(table, key)
    tables = {group: located(table, results, gene_symbols) for group, results in by_group(run, groups).items()}
    n_labels = (10 if len(tables) == 1 else 5) if n_labels is None else n_labels
    require_number("n_labels", n_labels, above=-1, whole=True)
    named = None if genes is None else gene_positions(table, genes, "genes", gene_symbols)

    size, letters = ((4.8, 4), 46) if len(tables) == 1 else ((3.3, 3), 30)
    effect = textwrap.fill(str(run.params.get("effect") or "Effect"), letters)
    axes = make_panels(len(tables), ax, ncols=count_columns(len(tables), ncols), size=size)
    for panel, (group, results) in zip(axes, tables.items()):
        _scatter(panel, results, effect, with_legend=panel is axes[0])
        title = group or run.params.get("method_name") or run.params.get("function")
        called = without_controls(results)["significant"]
        set_title(panel, f"{title}: {called.sum():,} of {len(called):,} genes", letters + 2)
    # Names are placed in points on the page, so the panels must have their final size first.
    for figure in {panel.get_figure(root=True) for panel in axes}:
        if figure is not None:
            figure.draw_without_rendering()
    for panel, results in zip(axes, tables.values()):
        points = _points(results)
        results = results.reset_index(drop=True)
        shown = without_controls(results)[:n_labels] if named is None else results[results["position"].isin(named)]
        shown = shown[np.isfinite(points[shown.index]).all(axis=1)]
        label_points(panel, points[shown.index], list(shown["label"]), points)
    return finish(axes, ax, show)


def _effect_is_the_score(results: pd.DataFrame) -> bool:
    """Whether, for want of p-values, the plot would be one number against itself."""
    return bool(results["pval"].isna().all() and results["effect"].equals(results["score"]))


def _points(results: pd.DataFrame) -> FloatArray:
    has_effect = results["effect"].notna().any() and not _effect_is_the_score(results)
    x = results["effect"] if has_effect else results["rank"]
    y = -results["log10_pval"] if results["pval"].notna().any() else results["score"]
    return np.c_[x, y]


def _scatter(ax: Axes, results: pd.DataFrame, effect: str, *, with_legend: bool) -> None:
    points, significant = _points(results), results["significant"].to_numpy(bool)
    control = np.asarray(results.get("control", np.zeros(len(results))), bool)
    is_score, has_pvalues = _effect_is_the_score(results), results["pval"].notna().any()
    has_effect = results["effect"].notna().any() and not is_score
    for label, chosen, colour, marker in (
        ("not significant" if has_pvalues else "not selected", ~significant & ~control, GREY, "o"),
        ("significant" if has_pvalues else "selected", significant, PALETTE[0], "o"),
        ("control probe", control, PALETTE[3], "^"),
    ):
        if chosen.any():
            style = {"s": 9 if len(points) > 1000 else 14, "linewidths": 0, "rasterized": len(points) > 1000}
            ax.scatter(*points[chosen].T, color=colour, marker=marker, label=label, **style)  # type: ignore[arg-type,misc]
    if np.isfinite(floor := control_floor(results["effect"].to_numpy(), control)):
        (ax.axhline if is_score else ax.axvline)(
            floor, color=PALETTE[3], linestyle="--", linewidth=0.8, label="control floor"
        )

    ax.set_xlabel(effect if has_effect else "Rank", **PLAIN)
    ax.set_ylabel("−log₁₀ p" if has_pvalues else effect if is_score else "Score", **PLAIN)
    if not has_effect:
        ax.set_xscale("log")
    if has_pvalues:
        compress_heights(ax, points[:, 1])
    ax.margins(x=0.1)
    open_frame(ax)
    if with_legend and len(results):
        rises = has_effect and has_pvalues and np.nanmin(points[:, 0]) > -0.2 * np.nanmax(points[:, 0])
        corner: Any = "lower right" if rises else "best"
        ax.legend(loc=corner, framealpha=0.9, edgecolor="0.85", fontsize="small", handletextpad=0.2, borderaxespad=0.2)
