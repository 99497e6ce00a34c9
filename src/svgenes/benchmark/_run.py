"""Scoring methods against each other."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, get_args

import pandas as pd

from svgenes._call.request import Seed, seed_from
from svgenes._checks import require_choice
from svgenes._model.questions import QUESTIONS
from svgenes._read.selection import Data, LibraryKey, Selection
from svgenes._runtime.progress import with_progress
from svgenes._runtime.threads import count_threads, stop_if_interrupted
from svgenes.benchmark._cases import default_datasets, read_case
from svgenes.benchmark._entrants import Entrant, Entries, RefusalError, entrants_of, graphs_of
from svgenes.benchmark._metrics import METRICS, Score, Trial
from svgenes.benchmark._summary import By, summarise
from svgenes.benchmark._technologies import technology_tissues
from svgenes.methods._base import Category

logger = logging.getLogger("svgenes")

_CATEGORIES: tuple[Category, ...] = ("overall", "cell_type", "domain")
#: The labels of a simulated tissue.
_CELL_TYPE_KEY, _DOMAIN_KEY = "proportions", "domain"


def run(
    methods: Entries = None,
    datasets: "Data | Mapping[str, Data] | Literal['technologies'] | None" = None,
    *,
    category: Category | None = None,
    metrics: str | Sequence[str] | None = None,
    graphs: bool | str | Sequence[str] = False,
    by: By | None = None,
    layer: str | None = None,
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_var: str | None = None,
    cell_type_key: str = _CELL_TYPE_KEY,
    domain_key: str = _DOMAIN_KEY,
    library_key: LibraryKey = None,
    rng: Seed = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Score methods within their category, on simulated or real tissues.

    :doc:`/simulation` defines the metrics. A method that refuses a data set is left out of it, with a logged warning.
    Any other error stops the benchmark, with a note of the method and the data set.

    Parameters
    ----------
    methods
        Keys, method objects or functions, as a list or as a dict by name; by default every method. A function takes an
        AnnData of one section, with ``cell_type_key`` or ``domain_key`` in those categories. It returns a DataFrame or
        a dict with ``pval``, ``score`` (higher is more spatial) or both, and optionally each gene's best ``group``.
    datasets
        An AnnData or a SpatialData, or a dict of them by name; by default two simulated tissues for each category.
        ``"technologies"`` gives four that have the sparsity and the faults of Visium, Visium HD, Slide-seq and Xenium.
        Those from :func:`svgenes.datasets.simulate` are also scored against their truth. They are left unchanged.
    category
        ``"overall"``, ``"cell_type"`` or ``"domain"``. By default the first that all the methods share; if they share
        none, each method enters all of its own.
    metrics
        Some of ``"calibration"``, ``"fdr"``, ``"power"``, ``"ranking"``, ``"agreement"``, ``"rotation"``,
        ``"domains"``, ``"time"`` and ``"memory"``; by default all that apply.
    graphs
        Also run each graph method on these: ``"Delaunay"``, ``"nearest neighbours"``, ``"radius"``, or True for all.
    by
        Return the summary by ``"methodology"``, ``"test"``, ``"graph"`` or ``"technology"``; see :func:`summarise`.
    layer, spatial_key, table_key, coordinate_system, library_key
        Where the data is, as for :func:`svgenes.tl.detect`.
    mask_var
        The column of ``var`` that marks the genes to test.
    cell_type_key
        The cell types, for that category.
    domain_key
        The known domains, for that category and for domain recovery.
    rng
        Seeds all randomness.
    n_jobs
        The number of threads; by default every core.

    Returns
    -------
    A long table with the columns ``category``, ``dataset``, ``method``, ``metric``, ``value``, its standard ``error``
    and ``higher_is_better``, which :func:`svgenes.pl.benchmark` draws. ``methodology``, ``test`` and ``graph``
    describe the method, so that :func:`summarise` can give every summary from one run.

    Examples
    --------
    >>> import svgenes as svg
    >>> def by_mean(adata):
    ...     return {"score": adata.X.mean(axis=0).A1}
    >>> scores = svg.benchmark.run(["moran", by_mean], metrics="ranking")
    >>> scores.groupby("method")["value"].mean().idxmax()
    'moran'
    """
    selection = Selection.among(locals())
    if by is not None:
        require_choice("by", by, get_args(By))
    graph_names = graphs_of(graphs or by == "graph")
    entered = {
        question: [each for entrant in entrants for each in entrant.on_graphs(graph_names, question)]
        for question, entrants in _by_category(entrants_of(methods), category).items()
    }
    if cell_type_key != _CELL_TYPE_KEY and "cell_type" not in entered:
        raise ValueError("cell_type_key applies to the cell-type-specific category; pass category='cell_type'.")
    names = list(METRICS) if metrics is None else [metrics] if isinstance(metrics, str) else list(metrics)
    for name in names:
        require_choice("metrics", name, METRICS)
    simulated = default_datasets
    if isinstance(datasets, str) or (datasets is None and by == "technology"):
        require_choice("datasets", datasets or "technologies", ["technologies"])
        simulated, datasets = technology_tissues, None
    given = datasets if datasets is None or isinstance(datasets, Mapping) else {"data": datasets}
    if not names or (given is not None and not given):
        raise ValueError(f"{'datasets' if names else 'metrics'} is empty.")
    seed, threads = seed_from(rng), count_threads(n_jobs)

    def work(advance: Callable[[float], None]) -> list[tuple[object, ...]]:
        # All are read first, so that a missing label is reported before hours are spent.
        cases = [
            (name, read_case(data, selection, question, seed, threads))
            for question in entered
            for name, data in (simulated(question, seed, threads) if given is None else given).items()
        ]
        if domain_key != _DOMAIN_KEY and all(case.domain_key is None for _, case in cases):
            raise KeyError(f"domain_key={domain_key!r} is a column of obs in none of the data sets.")
        rows: list[tuple[object, ...]] = []
        n_trials, warm = sum(len(entered[case.category]) for _, case in cases), set()
        for dataset, case in cases:
            for entrant in entered[case.category]:
                stop_if_interrupted()
                trial = Trial(entrant, case)
                try:
                    if {"time", "memory"} & set(names) and (case.category, entrant.name) not in warm:
                        trial.warm_up()
                        warm.add((case.category, entrant.name))
                    scores = _scores(trial, names, dataset)
                except Exception as error:
                    error.add_note(f"This happened while scoring {entrant.name} on the data set {dataset!r}.")
                    raise
                kinds = entrant.kinds(case.category)
                rows += [(QUESTIONS[case.category].name, dataset, entrant.name, *score, *kinds) for score in scores]
                advance(1 / n_trials)
        return rows

    rows = with_progress(work, label="benchmark", total=1)
    if not rows:
        raise ValueError("Nothing could be scored: the methods refused these data, or none of the metrics applies.")
    table = pd.DataFrame(
        rows, columns=["category", "dataset", "method", *Score._fields, "methodology", "test", "graph"]
    )
    return table if by is None else summarise(table, by)


def _scores(trial: Trial, metrics: Sequence[str], dataset: str) -> list[Score]:
    """A method that refuses only a turned or redrawn copy loses no more than the metrics that need it."""
    scores: list[Score] = []
    try:
        _ = trial.first
    except RefusalError as refusal:
        logger.warning("%s is left out of %r: %s", trial.entrant.name, dataset, refusal)
        return scores
    for metric in dict.fromkeys(metrics):
        try:
            scores += METRICS[metric](trial)
        except RefusalError as refusal:
            logger.warning("%s gets no %s score on %r: %s", trial.entrant.name, metric, dataset, refusal)
    return scores


def _by_category(entrants: list[Entrant], category: Category | None) -> dict[Category, list[Entrant]]:
    able = {each: [entrant for entrant in entrants if entrant.answers(each)] for each in _CATEGORIES}
    if category is not None:
        require_choice("category", category, _CATEGORIES)
        if not able[category]:
            raise ValueError(f"None of the methods is of the category {category!r}.")
        if others := [entrant.name for entrant in entrants if entrant not in able[category]]:
            logger.info("These methods are of other categories, and are left out: %s.", ", ".join(others))
        return {category: able[category]}
    if shared := [each for each in _CATEGORIES if len(able[each]) == len(entrants)]:
        return {shared[0]: entrants}
    if any(entrant.is_function for entrant in entrants):
        raise ValueError("The methods are of several categories; say with category= which one the function enters.")
    return {each: found for each, found in able.items() if found}
