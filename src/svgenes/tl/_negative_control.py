"""A method's false calls on null copies of the user's own tissue."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from svgenes._call.call import Call
from svgenes._call.pipeline import Tool, run_tool
from svgenes._call.request import Request, Seed, category_of, question_of
from svgenes._call.within import as_asked, as_cell_types
from svgenes._checks import require_choice
from svgenes._engine.significance import SignificanceRule
from svgenes._model.questions import Question
from svgenes._read.annotations import LabelKey
from svgenes._read.container import table_of
from svgenes._read.derived_tables import with_counts
from svgenes._read.selection import Data, LibraryKey, Mask, Selection, ValueKind
from svgenes._read.study import Inputs
from svgenes._results.outputs import refuse_drawn_labels
from svgenes._results.run import Result
from svgenes._results.store import read_run
from svgenes._types import FloatArray
from svgenes.datasets._faulty_copies import FAULT_NEEDS, FAULTS, possible_faults, redraw_faulty
from svgenes.datasets._flat import redraw_flat
from svgenes.methods import Method
from svgenes.methods._registry import DEFAULT_METHOD, categories_of, resolve

logger = logging.getLogger("svgenes")

OBSERVED, SHUFFLED, DEPTH, CELL_TYPES = "observed", "shuffled", "depth", "cell_types"
_NULLS = (SHUFFLED, DEPTH, CELL_TYPES, *FAULTS)


def negative_control(
    data: Data,
    method: str | Method = DEFAULT_METHOD,
    *,
    nulls: str | Sequence[str] | None = None,
    layer: str | None = None,
    values: ValueKind = "auto",
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    size_factors: str | None = "auto",
    covariates: str | Sequence[str] | None = None,
    connectivity_key: str | None = None,
    cell_type_key: LabelKey = None,
    domain_key: LabelKey = None,
    within: LabelKey = None,
    library_key: LibraryKey = None,
    fdr: float = 0.05,
    min_effect: float | None = None,
    n_top_genes: int | None = None,
    n_perms: int | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
    n_jobs: int | None = None,
    copy: bool = False,
    **options: Any,
) -> "pd.DataFrame | Data":
    """Run a method on the data and on null copies of them, in which every call is false.

    Arguments not listed are those of :func:`detect`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    method
        The method to check, of any category.
    nulls
        The copies to make; by default all that the data allow. In ``"shuffled"`` whole spots change places within their
        section. In ``"depth"`` counts are redrawn so that the depth map stays and genes have no pattern of their own.
        ``"cell_types"`` also keeps each gene's rate in each cell type. Three more copies add a fault to that:
        ``"spillover"`` between labelled cells at the section's own rate, the ``"background"`` that control probes
        measure, and a typical ``"proportion_error"``. All but the first need raw counts.
    cell_type_key
        As in :func:`detect`. With a method that has no cell-type test, it only serves the ``"cell_types"`` copy, which
        then shows how many calls the cell types' arrangement explains.
    key_added
        The run's name; by default ``"negative_control"``.

    Returns
    -------
    The summary, with a row for the observed data and each copy; or under ``copy=True`` the annotated copy. ``var`` is
    left alone. The run holds the ``summary``, the long table ``null`` that :func:`svgenes.pl.qq` draws, and the
    observed results with each gene's ``empirical_fdr``, which ``svg.get.results(data, "negative_control")`` reads.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> summary = svg.tl.negative_control(adata, "sparkx", size_factors="published")
    >>> bool(summary.loc["depth", "n_significant"] > 100)  # As published, it takes uneven depth for a pattern.
    True
    """
    selection = Selection.among(locals())
    hides_types = category_of(selection) == "cell_type" and categories_of(method) == {"overall"}
    asked = replace(selection, cell_type_key=None) if hides_types else selection
    configured = resolve(method, category_of(asked), options)
    request = Request(configured, asked, SignificanceRule(fdr, min_effect, n_top_genes), n_perms)
    tool = NegativeControl(request, _kinds(nulls, selection), nulls is not None)
    result = run_tool(tool, data, selection, key_added=key_added, rng=rng, n_jobs=n_jobs, copy=copy)
    return result if copy else read_run(table_of(data, table_key), key_added or tool.name).tables["summary"].copy()


@dataclass(frozen=True)
class NegativeControl(Tool):
    """Runs one request on the data and on each null copy."""

    request: Request
    nulls: list[str]
    #: Whether the user named the copies, so that one which cannot be made is an error.
    nulls_named: bool

    name = "negative_control"
    ranks_genes = False

    @property
    def question(self) -> Question:
        return question_of(self.request.selection)

    def compute(self, call: Call) -> Result:
        labels, (call, request) = as_asked(call), as_cell_types(call, self.request)
        spots = call.spots
        request.check_size(spots)
        refuse_drawn_labels(spots.table, spots.selection.domain_key)
        if spots.selection.cell_type_key is not None and request.question != "cell_type":
            call = call.on(replace(spots, selection=request.selection, cell_types=None, mixtures=None, groups=()))
        needs = request.needs
        if self.nulls_named and (redrawn := [kind for kind in self.nulls if kind != SHUFFLED]):
            needs = replace(needs, counts_for=f"nulls={redrawn[0]!r}")

        inputs = call.read(needs)
        impossible = [kind for kind in self.nulls if kind in FAULTS and kind not in possible_faults(inputs, spots)]
        if impossible and self.nulls_named:
            raise ValueError(f"nulls={impossible[0]!r} needs {FAULT_NEEDS[impossible[0]]}.")
        kinds = [kind for kind in self.nulls if kind not in impossible]
        share = 1 / (1 + len(kinds))
        runs = {OBSERVED: call.test(request, inputs, share=share)}
        for kind in kinds:
            random = np.random.default_rng([call.seed, 1 + _NULLS.index(kind)])
            if kind == SHUFFLED:
                runs[kind] = call.test(request, _shuffled(inputs, random), share=share)
            elif all(piece.section.is_counts and piece.section.kind == "counts" for piece in inputs.pieces):
                if kind in FAULTS:
                    counts = redraw_faulty(kind, inputs, spots, random, call.n_jobs)
                else:
                    counts = redraw_flat(inputs, spots.proportions if kind == CELL_TYPES else None, random, call.n_jobs)
                flat = call.on(with_counts(call.spots, counts))
                runs[kind] = flat.test(request, flat.read(needs, quietly=True), share=share)
            else:
                logger.warning("The null copy %r needs raw counts and is left out; pass them with layer=.", kind)
        params = {"nulls": list(runs)[1:], **labels}
        return Result(_tables(runs, request.rule), runs[OBSERVED].params | params)


def _kinds(nulls: str | Sequence[str] | None, selection: Selection) -> list[str]:
    has_types = selection.cell_type_key is not None
    if nulls is None:
        return [kind for kind in _NULLS if has_types or kind != CELL_TYPES]
    kinds = [nulls] if isinstance(nulls, str) else list(dict.fromkeys(nulls))
    if not kinds:
        raise ValueError(f"nulls is empty; choose from {list(_NULLS)}.")
    for kind in kinds:
        require_choice("nulls", kind, _NULLS)
    if CELL_TYPES in kinds and not has_types:
        raise ValueError(f"nulls={CELL_TYPES!r} needs cell_type_key.")
    return kinds


def _shuffled(study: Inputs, rng: np.random.Generator) -> Inputs:
    """Rows of the matrix move, with their size factors; positions, graph, labels and covariates stay."""
    orders = [rng.permutation(piece.section.n_spots) for piece in study.pieces]
    pieces = [piece.shuffled(order) for piece, order in zip(study.pieces, orders)]
    return replace(study, pieces=pieces, others=[_shuffled(other, rng) for other in study.others])


def _comparable_score(run: Result) -> FloatArray:
    """Scores joined from several parts are mean ranks, which say nothing about another run; so take the parts' mean."""
    genes = run.tables["genes"]
    finest = ("library_groups", "libraries", "groups") if "mean_rank" in genes else ("genes",)
    parts = next(run.tables[name] for name in finest if name in run.tables)
    return pd.DataFrame(parts["score"].to_numpy().reshape(-1, len(genes))).mean().to_numpy()


def _evidence(run: Result, rule: SignificanceRule) -> FloatArray:
    """Per gene, a strength that can be compared between runs; NaN if the gene could not be called at any threshold."""
    genes = run.tables["genes"]
    strength = -genes["log10_pval"].to_numpy() if genes["pval"].notna().any() else _comparable_score(run)
    eligible = ~np.asarray(genes.get("control", False)) & np.asarray(genes.get("passes", True))
    if rule.min_effect is not None:
        eligible = eligible & (genes["effect"].to_numpy() >= rule.min_effect)
    return np.where(eligible, strength, np.nan)


def _count_at_least(values: FloatArray, thresholds: FloatArray) -> FloatArray:
    return np.searchsorted(np.sort(-values), -thresholds, side="right")


def _empirical_fdr(observed: FloatArray, null: FloatArray) -> FloatArray:
    """Per gene, the least ratio of null to observed genes over the thresholds that would call it."""
    tested = np.flatnonzero(~np.isnan(observed))
    weakest_first = tested[np.argsort(observed[tested])]
    thresholds = observed[weakest_first]
    ratio = _count_at_least(null, thresholds) / _count_at_least(observed, thresholds)
    rates = np.full(len(observed), np.nan)
    rates[weakest_first] = np.minimum(np.minimum.accumulate(ratio), 1)
    return rates


def _tables(runs: dict[str, Result], rule: SignificanceRule) -> dict[str, pd.DataFrame]:
    observed = runs[OBSERVED].tables["genes"]
    evidence = {kind: _evidence(run, rule) for kind, run in runs.items()}
    n_calls = int(observed["significant"].sum())
    weakest_call = np.fmin.reduce(evidence[OBSERVED][observed["significant"]], initial=np.inf)
    # A rule that takes the best genes would call as many on any copy; there the real calls set the bar.
    calls_by_rank = rule.n_top_genes is not None or observed["pval"].isna().all()

    rows, long = {}, []
    for kind, run in runs.items():
        genes, as_strong = run.tables["genes"].assign(score=_comparable_score(run)), evidence[kind] >= weakest_call
        if calls_by_rank and kind != OBSERVED:
            genes = genes.assign(significant=as_strong)
        genes = genes[~genes["control"]] if "control" in genes else genes
        pval = genes["pval"].dropna()
        rows[kind] = {
            "n_tested": int(genes["rank"].notna().sum()),
            "n_significant": int(genes["significant"].sum()),
            "share_below_0.05": (pval < 0.05).mean(),
            "share_below_0.001": (pval < 0.001).mean(),
            "empirical_fdr": np.nan if kind == OBSERVED else min(as_strong.sum() / max(n_calls, 1), 1),
        }
        long.append(genes[["pval", "log10_pval", "score", "significant"]].reset_index().assign(null=kind))

    null = pd.concat(long, ignore_index=True)
    null["null"] = pd.Categorical(null["null"], list(runs))
    rates = {f"empirical_fdr_{kind}": _empirical_fdr(evidence[OBSERVED], evidence[kind]) for kind in list(runs)[1:]}
    return {
        "summary": pd.DataFrame.from_dict(rows, orient="index").rename_axis("null"),
        "null": null[["null", *null.columns[:-1]]].astype({"gene": "category"}),
        "genes": observed.assign(empirical_fdr=np.max(list(rates.values()), axis=0), **rates),
    }
