"""A benchmark's scores by kind of method, graph or tissue."""

from typing import Literal, get_args

import numpy as np
import pandas as pd

from svgenes._checks import require_choice
from svgenes.benchmark._entrants import PUBLISHED_GRAPH
from svgenes.methods._registry import DEFAULT_METHOD

By = Literal["methodology", "test", "graph", "technology"]


def summarise(scores: pd.DataFrame, by: By) -> pd.DataFrame:
    """Average the scores of :func:`run` over the methods of each kind, and set the default method beside them.

    Parameters
    ----------
    scores
        The benchmark's table.
    by
        ``"methodology"`` (graph, kernel or kernel-free), ``"test"`` (dependence, fixed effect, random effect, Bayesian
        or ranking only), ``"graph"`` (those of ``graphs``, and each method's published one) or ``"technology"``, which
        is each data set by its name.

    Returns
    -------
    A row for each category, kind and metric. Each method's values are first averaged over the data sets. ``value`` is
    their mean over the ``n_methods`` of the kind, ``best`` that of the ``best_method``, and ``default`` that of the
    default method, which belongs to no kind. :func:`svgenes.pl.benchmark` draws it.

    Examples
    --------
    >>> import svgenes as svg
    >>> scores = svg.benchmark.run(["moran", "geary", "sparkx"], metrics="ranking")
    >>> svg.benchmark.summarise(scores, "methodology")[["methodology", "n_methods"]].to_numpy().tolist()
    [['graph', 2], ['kernel', 1]]
    """
    require_choice("by", by, get_args(By))
    column = "dataset" if by == "technology" else by
    if not isinstance(scores, pd.DataFrame) or not {column, "method", "graph"} <= set(scores.columns):
        raise ValueError("Expected the table that svg.benchmark.run returns.")
    if by != "graph":
        scores = scores[scores["graph"].isna() | (scores["graph"] == PUBLISHED_GRAPH)]
    is_default = scores["method"] == DEFAULT_METHOD
    rows = []
    for (category, kind, metric), part in scores[~is_default].groupby(["category", column, "metric"], sort=False):
        values, is_higher = part.groupby("method")["value"].mean(), bool(part["higher_is_better"].iloc[0])
        best = values.idxmax() if is_higher else values.idxmin()
        alike = is_default & (scores["category"] == category) & (scores["metric"] == metric)
        default = scores["value"][alike & np.isin(scores["dataset"], part["dataset"])].mean()
        rows.append((category, kind, metric, values.mean(), len(values), values[best], best, default, is_higher))
    if not rows:
        raise ValueError(f"No method but the default has a {by} to be summarised by.")
    columns = ["category", by, "metric", "value", "n_methods", "best", "best_method", "default", "higher_is_better"]
    return pd.DataFrame(rows, columns=columns)
