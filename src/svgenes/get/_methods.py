"""The catalogue of methods."""

from dataclasses import fields
from itertools import groupby
from typing import get_args

import pandas as pd

from svgenes._model.questions import QUESTIONS
from svgenes.methods import Method
from svgenes.methods._base import Category
from svgenes.methods._registry import all_methods

CATEGORY_NAMES = {category: QUESTIONS[category].name for category in get_args(Category)}


def methods() -> pd.DataFrame:
    """Return the catalogue of methods, indexed by the key that :func:`svgenes.tl.detect` takes.

    Returns
    -------
    One row per method, with these columns.

    ``name``, ``citation``, ``family``
        As published.
    ``category``
        The questions that it answers: overall, cell-type-specific, domain marker.
    ``test``, ``null``
        The kind of test, and its null hypothesis.
    ``pvalues``
        Whether it gives p-values by default. If not, they come with ``n_perms`` where ``permutations`` is true.
    ``effect``
        What its ``effect`` measures.
    ``adjusts_depth``
        Whether its published ``score`` allows for sequencing depth. Every method's p-values and calls do.
    ``depth_lingers``
        Whether uneven depth still shows in its published ``score``, although it normalises.
    ``needs_counts``, ``needs``
        Whether it refuses normalised values, and the other input without which it cannot run.
    ``graph``, ``lattice``, ``covariates``, ``three_d``, ``permutations``, ``rotation_invariant``
        What it uses and supports.
    ``max_spots``
        The largest section that it accepts; missing where there is no limit.
    ``options``
        Its own keyword arguments.

    Examples
    --------
    >>> import svgenes as svg
    >>> svg.get.methods().loc["sparkx", "name"]
    'SPARK-X'
    """
    rows = {key: _row(list(classes)) for key, classes in groupby(all_methods(), lambda method: method.info.key)}
    catalogue = pd.DataFrame.from_dict(rows, orient="index").rename_axis("key").astype({"max_spots": "Int64"})
    return catalogue.sort_values(["category", "family"], key=_default_first, kind="stable")


def _default_first(values: pd.Series) -> pd.Series:
    order = [", ".join(CATEGORY_NAMES.values()), *CATEGORY_NAMES.values(), *sorted(set(values))]
    return values.map(order.index)


def _row(classes: list[type[Method]]) -> dict[str, object]:
    method, info = classes[0], classes[0].info
    needs = [QUESTIONS[info.category].argument, "tissue image" if method().needs_histology else None]
    return {
        "name": info.name,
        "category": ", ".join(CATEGORY_NAMES[each.info.category] for each in classes),
        "family": info.family,
        "test": info.test,
        "null": info.null,
        "pvalues": info.pvalues or info.default_perms is not None,
        "effect": info.effect or "",
        "adjusts_depth": info.adjusts_depth,
        "depth_lingers": info.depth_lingers,
        "needs_counts": info.needs_counts,
        "needs": ", ".join(filter(None, needs)),
        "graph": info.graph,
        "lattice": info.lattice,
        "covariates": info.covariates,
        "three_d": info.three_d,
        "permutations": method.can_shuffle(),
        "rotation_invariant": info.rotation_invariant,
        "max_spots": info.max_spots,
        "options": ", ".join(option.name for option in fields(method)),
        "citation": info.citation,
    }
