"""The result of a benchmark."""

import numpy as np
import pandas as pd

from svgenes.pl._panels import AxesArgument, Drawn, finish, labelled_grid, make_panels, set_title

_COLUMNS = ("category", "metric", "value", "higher_is_better")


def benchmark(scores: pd.DataFrame, *, ax: AxesArgument = None, show: bool | None = None) -> Drawn:
    """Draw the scores of :func:`svgenes.benchmark.run`, with a panel for each category.

    A cell holds a metric's mean over data sets, and is darker the better the method ranks in it. Methods are sorted by
    their mean rank, and one that met only some of the data sets is marked. Arguments not listed are those of
    :func:`genes`.

    Parameters
    ----------
    scores
        The benchmark's table, or a summary of it from :func:`svgenes.benchmark.summarise`, which is drawn with the
        default method as a row of its own.

    Returns
    -------
    The axes, or a list of them, unless the figure is shown.

    Examples
    --------
    >>> import svgenes as svg
    >>> scores = svg.benchmark.run(["multiscale", "moran"], metrics="power")
    >>> svg.pl.benchmark(scores, show=False).get_title()
    'overall'
    """
    if not isinstance(scores, pd.DataFrame) or scores.empty or not _is_benchmark(scores):
        raise ValueError(f"Expected the table that svg.benchmark.run returns, with the columns {list(_COLUMNS)}.")
    if "best_method" in scores:
        scores = _as_methods(scores)
    categories = dict(list(scores.groupby("category", observed=True, sort=False)))
    rows = np.array([part["method"].nunique() for part in categories.values()])
    width = 1.6 + 0.52 * max(part["metric"].nunique() for part in categories.values())
    axes = make_panels(len(categories), ax, ncols=1, size=(width, 1.8 + 0.22 * rows.mean()))
    if ax is None and (grid := axes[0].get_gridspec()) is not None:
        grid.set_height_ratios(rows)
    for panel, (category, part) in zip(axes, categories.items()):
        values = part.pivot_table("value", "method", "metric", observed=True, sort=False)
        higher = part.groupby("metric", observed=True)["higher_is_better"].first()[values.columns]
        # Values that agree to the digits shown are level.
        shown = values.map(lambda value: float(f"{value:.2g}"))
        standing = (shown * np.where(higher, 1, -1)).rank(method="max", pct=True)
        order = standing.fillna(0).mean(axis=1).sort_values(ascending=False).index
        text = shown.loc[order].map(lambda value: "" if np.isnan(value) else f"{value:g}").to_numpy()
        metrics = [f"{metric} {'↑' if up else '↓'}" for metric, up in higher.items()]
        labelled_grid(panel, standing.loc[order].to_numpy(), text, _method_labels(part, order), metrics)
        set_title(panel, str(category))
    return finish(axes, ax, show)


def _is_benchmark(scores: pd.DataFrame) -> bool:
    return set(_COLUMNS) <= set(scores.columns) and ("method" in scores or "best_method" in scores)


def _as_methods(summary: pd.DataFrame) -> pd.DataFrame:
    """Each kind as if it were a method. The default has one row, or one for each technology."""
    by = str(summary.columns[1])
    kinds, counts = summary[by].astype(str), summary.groupby(["category", by])["n_methods"].transform("max")
    default = summary.assign(value=summary["default"], method=kinds + ": default" if by == "technology" else "default")
    means = summary.assign(method=kinds + ": mean of " + counts.astype(str))
    return pd.concat([default.dropna(subset="value"), means])


def _method_labels(scores: pd.DataFrame, methods: pd.Index) -> list[str]:
    """Means over fewer data sets cannot be compared with the others'."""
    if "dataset" not in scores:
        return list(map(str, methods))
    met, total = scores.groupby("method", observed=True)["dataset"].nunique(), scores["dataset"].nunique()
    return [f"{name}" + f" ({met[name]} of {total} data sets)" * int(met[name] < total) for name in methods]
