"""Each gene's effect, against its expression or its significance."""

import textwrap
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, NullFormatter

from svgenes._checks import require_choice, require_number
from svgenes._read.container import table_of
from svgenes._read.named import named_positions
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
from svgenes.pl._runs import by_group, features_in, located, without_controls

_FLOOR: dict[str, Any] = {"color": PALETTE[3], "linestyle": "--", "linewidth": 0.8, "label": "control floor"}


def volcano(
    data: Data,
    key: str | None = None,
    *,
    against: Literal["expression", "significance"] | None = None,
    groups: str | Sequence[str] | None = None,
    genes: str | Sequence[str] | None = None,
    n_labels: int | None = None,
    gene_symbols: str | None = None,
    table_key: str | None = None,
    ncols: int | None = None,
    ax: AxesArgument = None,
    show: bool | None = None,
) -> Drawn:
    """Plot each gene's effect against its expression or its significance, with a panel for each cell type or domain.

    A method without p-values shows its score instead, and one with no effect apart from that score the genes' rank.
    Control probes are marked, with a line for the effect that their patterns would give. Arguments not listed are
    those of :func:`genes`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    key
        The run; by default the latest.
    against
        ``"expression"`` puts the mean expression on the x axis and the effect on the y axis, which tells strong
        patterns from abundant genes. ``"significance"`` is the classical volcano. By default it is the first where the
        run has means and p-values, and its effects have no sign.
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
    >>> svg.pl.volcano(adata, show=False, against="significance").get_ylabel()
    '−log₁₀ p'
    """
    table = table_of(data, table_key)
    if genes is not None and n_labels is not None:
        raise ValueError("genes names what to label, while n_labels chooses from the run; pass one or the other.")
    run = read_run(table, key)
    tables = {
        group: located(table, results, gene_symbols, of_genes=run.info.of_genes)
        for group, results in by_group(run, groups).items()
    }
    n_labels = (10 if len(tables) == 1 else 5) if n_labels is None else n_labels
    require_number("n_labels", n_labels, above=-1, whole=True)
    named = None if genes is None else named_positions(table, features_in(run), genes, gene_symbols)

    tested = "genes" if run.info.of_genes else "features"
    by_mean = _is_by_mean(pd.concat(tables.values()), against)
    size, letters = ((4.8, 4), 46) if len(tables) == 1 else ((3.3, 3), 30)
    effect = textwrap.fill(run.info.effect or "Effect", letters)
    axes = make_panels(len(tables), ax, ncols=count_columns(len(tables), ncols), size=size)
    for panel, (group, results) in zip(axes, tables.items()):
        _scatter(panel, results, effect, by_mean=by_mean, with_legend=panel is axes[0])
        title = group or run.info.title
        called = without_controls(results)["significant"]
        set_title(
            panel,
            f"{title}: {called.sum():,} of {len(called):,} {tested}",
            letters + 2,
        )
    # Names are placed in points on the page, so the panels must have their final size first.
    for figure in {panel.get_figure(root=True) for panel in axes}:
        if figure is not None:
            figure.draw_without_rendering()
    for panel, results in zip(axes, tables.values()):
        points = _points(results, by_mean)
        results = results.reset_index(drop=True)
        shown = without_controls(results)[:n_labels] if named is None else results[results["position"].isin(named)]
        shown = shown[np.isfinite(points[shown.index]).all(axis=1)]
        label_points(panel, points[shown.index], list(shown["label"]), points)
    return finish(axes, ax, show)


def _is_by_mean(results: pd.DataFrame, against: str | None) -> bool:
    require_choice("against", against, ("expression", "significance", None))
    is_possible = "mean" in results and (results["mean"] > 0).all() and results["effect"].notna().any()
    if against == "expression" and not is_possible:
        raise ValueError("This run has no effects or no positive mean expression; pass against='significance'.")
    if against is None:
        return (
            is_possible and results["pval"].notna().any() and results["effect"].min() > -0.2 * results["effect"].max()
        )
    return against == "expression"


def _effect_is_the_score(results: pd.DataFrame) -> bool:
    """Whether, for want of p-values, the plot would be one number against itself."""
    return bool(results["pval"].isna().all() and results["effect"].equals(results["score"]))


def _points(results: pd.DataFrame, by_mean: bool) -> FloatArray:
    if by_mean:
        return np.c_[results["mean"], results["effect"]]
    has_effect = results["effect"].notna().any() and not _effect_is_the_score(results)
    x = results["effect"] if has_effect else results["rank"]
    y = -results["log10_pval"] if results["pval"].notna().any() else results["score"]
    return np.c_[x, y]


def _scatter(ax: Axes, results: pd.DataFrame, effect: str, *, by_mean: bool, with_legend: bool) -> None:
    points, significant = _points(results, by_mean), results["significant"].to_numpy(bool)
    control, tiled = (
        np.asarray(results.get(name, np.zeros(len(results)))) == 1 for name in ("control", "follows_tiles")
    )
    has_pvalues = results["pval"].notna().any()
    for label, chosen, colour, marker in (
        ("not significant" if has_pvalues else "not selected", ~(significant | control | tiled), GREY, "o"),
        ("significant" if has_pvalues else "selected", significant, PALETTE[0], "o"),
        ("control probe", control, PALETTE[3], "^"),
        ("follows the imaging tiles", tiled & ~control, PALETTE[5], "s"),
    ):
        if chosen.any():
            style: dict[str, Any] = {"s": 7 if len(points) > 1000 else 14, "rasterized": len(points) > 1000}
            ax.scatter(points[chosen, 0], points[chosen, 1], color=colour, marker=marker, label=label, lw=0, **style)
    ax.margins(x=0.1)
    corner = _against_expression(ax, results, effect) if by_mean else _against_significance(ax, results, effect)
    open_frame(ax)
    if with_legend and len(results):
        ax.legend(
            loc=corner, framealpha=0.9, edgecolor="0.85", fontsize="x-small", handletextpad=0.2, borderaxespad=0.2
        )


def _floors(results: pd.DataFrame) -> pd.Series:
    """Each gene's effect that the control probes' patterns could explain; empty without controls."""
    return (results["effect"] - results.get("effect_above_controls", np.nan)).dropna()


def _against_expression(ax: Axes, results: pd.DataFrame, effect: str) -> Any:
    """Label the axes and draw the floor. Return the legend's place."""
    by_mean = results.sort_values("mean", ignore_index=True)
    if len(floors := _floors(by_mean)):
        ax.plot(by_mean["mean"][floors.index], floors, **_FLOOR)
    ax.set_xscale("log")
    plain = FuncFormatter(lambda value, _: f"{value:,g}")
    ax.xaxis.set(major_locator=LogLocator(numticks=5), major_formatter=plain, minor_formatter=NullFormatter())
    ax.set_xlabel("Mean expression in a spot")
    ax.set_ylabel(effect, **PLAIN)
    # Most effects are small. On this scale they part from the controls and the genes that are not called.
    ax.set_yscale("function", functions=(lambda y: np.sign(y) * np.sqrt(np.abs(y)), lambda y: y * np.abs(y)))
    highest = 10 ** np.ceil(np.log10(results["effect"].abs().max() or 1))
    ticks = highest * np.array([-1, -0.3, -0.1, -0.01, 0, 0.01, 0.05, 0.1, 0.2, 0.4, 0.6, 1])
    ax.yaxis.set(major_locator=FixedLocator(list(ticks)), major_formatter=plain)
    ax.margins(y=0.08)
    return "upper left"


def _against_significance(ax: Axes, results: pd.DataFrame, effect: str) -> Any:
    """Label the axes and draw the floor, at its highest. Return the legend's place."""
    is_score, has_pvalues = _effect_is_the_score(results), results["pval"].notna().any()
    has_effect = results["effect"].notna().any() and not is_score
    if len(floors := _floors(results)):
        (ax.axhline if is_score else ax.axvline)(floors.max(), **_FLOOR)
    ax.set_xlabel(effect if has_effect else "Rank", **PLAIN)
    ax.set_ylabel("−log₁₀ p" if has_pvalues else effect if is_score else "Score", **PLAIN)
    if not has_effect:
        ax.set_xscale("log")
    if has_pvalues:
        compress_heights(ax, -results["log10_pval"].to_numpy())
    rises = has_effect and has_pvalues and results["effect"].min() > -0.2 * results["effect"].max()
    return "lower right" if rises else "best"
