"""One ranking and one p-value from several methods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes import __version__
from svgenes._call.call import Call
from svgenes._call.fingerprint import fingerprint
from svgenes._call.pipeline import Tool, run_tool
from svgenes._call.request import Request, Seed, category_of, question_of, seed_from
from svgenes._call.within import run_within
from svgenes._checks import require_number
from svgenes._engine.combine import combine
from svgenes._engine.run import Outcome
from svgenes._engine.significance import SignificanceRule
from svgenes._engine.tables import build_tables
from svgenes._model.questions import QUESTIONS, Question
from svgenes._model.source import SectionData
from svgenes._read.annotations import LabelKey
from svgenes._read.container import table_of
from svgenes._read.needs import Needs
from svgenes._read.selection import Data, LibraryKey, Mask, Selection, ValueKind
from svgenes._read.study import Inputs
from svgenes._results.outputs import refuse_drawn_labels
from svgenes._results.run import Result, Run
from svgenes._results.store import read_run, stored_runs
from svgenes._runtime.messages import report
from svgenes._stats.multiple import simes
from svgenes._tools.near_copies import votes_of
from svgenes._types import BoolArray, Columns, FloatArray, IntArray
from svgenes.methods import Method
from svgenes.methods._base import OK, Category
from svgenes.methods._registry import categories_of, resolve


def consensus(
    data: Data,
    methods: Sequence[str | Method],
    *,
    min_methods: int | None = None,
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
) -> "Data | None":
    """Join methods of one category into one ranking and one valid p-value.

    Genes are ranked by their mean rank. The p-value tests whether at least ``min_methods`` of the methods see a
    pattern: it is Simes' combination of all but the ``min_methods - 1`` smallest p-values, so that a minority of
    methods that call too much cannot make a gene significant. ``effect`` is that of the first method that has one.
    Methods that prove to be near copies on these data share one vote, in the p-value and in the mean rank.

    A stored run is reused if it has the same input and options. The others are run and stored, without replacing any.
    Arguments not listed are those of :func:`detect`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    methods
        At least two: keys, method objects, or the ``key_added`` of stored runs.
    min_methods
        How many must agree, of those that have p-values; by default more than half.
    connectivity_key
        The graph, for those of the methods that take one.
    n_perms
        Permutations for those of the methods that have no p-values of their own, and otherwise only help to rank.
    key_added
        The run's name; by default ``"consensus"``, with a suffix for the other categories.

    Returns
    -------
    None, or the copy. The run and ``var`` are as after :func:`detect`. The results also have ``mean_rank``,
    ``n_significant`` (how many methods call the gene alone) and each method's rank.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.consensus(adata, methods=["multiscale", "moran", "sparkx"])
    >>> int(svg.get.results(adata)["n_significant"].iloc[0])
    3
    """
    selection = Selection.among(locals())
    rule, seed = SignificanceRule(fdr, min_effect, n_top_genes), seed_from(rng)
    members = _members(methods, table_of(data, table_key), selection, n_perms, seed)
    _check_rule(members, min_methods, rule)
    tool = Consensus(members, min_methods, rule)
    return run_tool(tool, data, selection, key_added=key_added, rng=seed, n_jobs=n_jobs, copy=copy)


@dataclass(frozen=True)
class Consensus(Tool):
    """Finds or makes each member's run, and joins them."""

    members: "list[_Member]"
    min_methods: int | None
    rule: SignificanceRule

    name = "consensus"

    @property
    def question(self) -> Question:
        return question_of(self.members[0].request.selection)

    @property
    def default_key(self) -> str:
        return self.name if self.question.key == "overall" else f"{self.name}_{self.question.key}"

    def compute(self, call: Call) -> Result:
        spots, share = call.spots, 1 / len(self.members)
        refuse_drawn_labels(spots.table, spots.selection.domain_key)
        for member in self.members:
            member.request.check_size(spots)
        runs: dict[str, Run] = {}
        for member in self.members:
            request = member.request
            own = replace(call.on(replace(spots, selection=request.selection)), seed=member.seed)
            inputs = own.read(request.needs)
            if (key := member.stored_key(own, inputs)) is None:
                own = replace(own, advance=lambda done: call.advance(share * done))
                result = own.test(request, inputs) if spots.within is None else run_within(own, request)
                key = call.keep(request.default_key, result)
                runs[key] = call.runs_on_the_way[key]
            elif key == call.key:
                raise ValueError(f"key_added={key!r} would replace one of the runs that it joins.")
            else:
                runs[key] = read_run(spots.table, key)
                call.advance(share)
        effect_key = next((key for key, run in runs.items() if run.info.effect), None)
        params: dict[str, Any] = {"method": "consensus", "method_name": "Consensus", "methods": list(runs)}
        effect = effect_key and f"{runs[effect_key].info.effect} ({effect_key})"
        ballot = _Ballot.of(runs, self.min_methods)
        if ballot.copies:
            report(f"svgenes: near copies share one vote: {'; '.join(ballot.copies)}.")
        params |= {"effect": effect, "min_methods": ballot.least, "near_copies": ballot.copies or None}
        return Result(_tables(inputs, runs, ballot, effect_key, self.rule), params)


@dataclass(frozen=True, eq=False)
class _Ballot:
    """How the methods' p-values are counted."""

    #: Each method's vote, which near copies share, and whether it has p-values.
    votes: IntArray
    tests: BoolArray
    least: int
    #: The names of each set of near copies.
    copies: list[str]

    @classmethod
    def of(cls, runs: dict[str, Run], min_methods: int | None) -> "_Ballot":
        tables, names = [run.tables["genes"] for run in runs.values()], np.array(list(runs))
        votes, tests = votes_of(tables), np.array([table["pval"].notna().any() for table in tables])
        n_votes = len(set(votes[tests]))
        least = n_votes // 2 + 1 if min_methods is None else max(min(min_methods, n_votes), 1)
        return cls(votes, tests, least, [", ".join(names[votes == v]) for v in np.flatnonzero(np.bincount(votes) > 1)])

    def _testing(self) -> list[BoolArray]:
        return [self.tests & (self.votes == vote) for vote in np.unique(self.votes[self.tests])]

    def log_pval(self, log_p: FloatArray) -> FloatArray:
        """From genes x methods. The copies within a vote decide it by majority."""
        by_vote = [partial_conjunction(log_p[:, own], own.sum() // 2 + 1) for own in self._testing()]
        return partial_conjunction(np.transpose(by_vote), self.least)

    def passes(self, passes: BoolArray) -> BoolArray:
        """Whether enough votes come from methods whose own filters let the gene through."""
        return np.sum([passes[:, own].any(axis=1) for own in self._testing()], axis=0) >= self.least


@dataclass(frozen=True)
class _Member:
    request: Request
    seed: int
    #: The stored run that the user named, if they named one.
    key: str | None = None

    @property
    def has_pvalues(self) -> bool:
        return bool(self.request.method.info.pvalues or self.request.permutations)

    def stored_key(self, call: Call, inputs: Inputs) -> str | None:
        """The newest stored run that running this member would only repeat."""
        table, request = call.spots.table, self.request
        if self.key is None and not type(request.method).__module__.startswith("svgenes."):
            return None  # Nothing says whether a user's own method has been edited since.
        wanted: dict[str, Any] = {"function": "detect", "method": request.method.info.key, "rng": self.seed}
        wanted |= {"category": request.question, "n_perms": request.permutations, "layer": request.selection.layer}
        if self.key is None:
            wanted["version"] = __version__  # Another version may give other results; a run that is named is wanted.
        for key in reversed(stored_runs(table)) if self.key is None else [self.key]:
            params = read_run(table, key).params
            has_options = self.key or _agrees(params.get("options", {}), request.method.options)
            if _agrees(params, wanted) and has_options and self._was_on(params["fingerprint"], call, inputs):
                return key
        if self.key is not None:
            raise ValueError(
                f"The run {self.key!r} was made on other genes, spots, values or data arguments than this call's. "
                "Pass the same arguments, or run it again."
            )
        return None

    def _was_on(self, stored: str, call: Call, inputs: Inputs) -> bool:
        current = fingerprint(inputs)
        if self.key is None or "-" in stored:
            return current == stored
        # Version 0.1.0 stored half of it, and read the values and the labels more plainly.
        plain = Needs(graph=self.request.needs.graph, inputs=self.request.needs.inputs)
        return current.startswith(stored) or fingerprint(call.read(plain)).startswith(stored)


def _agrees(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Sequences come back from a file as arrays."""
    return all(np.array_equal(np.asarray(stored.get(name)), value) for name, value in wanted.items())


def _members(
    methods: Sequence[str | Method], table: AnnData, selection: Selection, n_perms: int | None, seed: int
) -> list[_Member]:
    methods = [methods] if isinstance(methods, str | Method) else list(methods)
    if len(methods) < 2:
        raise ValueError("A consensus needs at least two methods; pass a list of them.")
    named = [_named_run(table, method) for method in methods]
    category = category_of(selection)
    _check_one_category(methods, named)

    members = []
    for method, params in zip(methods, named):
        if params is None:
            configured = resolve(method, category, {})
            lacks_test = not (configured.info.pvalues or configured.default_perms) and configured.can_shuffle()
            own_perms, own_seed = n_perms if lacks_test else None, seed
        else:
            options = {name: _plain(value) for name, value in params["options"].items()}
            configured, own_seed = resolve(params["method"], category, options), int(params["rng"])
            own_perms = None if params.get("n_perms") == configured.default_perms else int(params["n_perms"])
        own = selection if configured.info.graph else replace(selection, connectivity_key=None)
        key = None if params is None else str(method)
        members.append(_Member(Request(configured, own, n_perms=own_perms), own_seed, key))

    settings = [(member.request.method, member.request.permutations) for member in members]
    if repeated := [method.info.key for at, (method, _) in enumerate(settings) if settings[at] in settings[:at]]:
        raise ValueError(f"methods names {repeated[0]} twice with the same options, which would count it twice.")
    if selection.connectivity_key is not None and not any(method.info.graph for method, _ in settings):
        raise ValueError("None of the methods takes connectivity_key.")
    if n_perms is not None and not any(member.request.n_perms == n_perms for member in members):
        raise ValueError("n_perms is for methods that have no p-values of their own and can get them; there is none.")
    return members


def _plain(value: Any) -> Any:
    """An option as it was before it was stored."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return tuple(value) if isinstance(value, list) else value


def _named_run(table: AnnData, name: object) -> dict[str, Any] | None:
    """The parameters of the stored run of this name, unless the name is a method's."""
    if not isinstance(name, str) or name not in stored_runs(table):
        return None
    try:
        categories_of(name)
    except ValueError:
        params = read_run(table, name).params
        if params["function"] != "detect":
            raise ValueError(f"The run {name!r} comes from svg.tl.{params['function']}, not from detect.") from None
        return params
    return None


def _check_one_category(methods: Sequence[str | Method], named: Sequence[dict[str, Any] | None]) -> None:
    answers: dict[str, set[Category]] = {}
    for method, params in zip(methods, named):
        found = categories_of(method) if params is None else {params["category"].replace("within", "overall")}
        answers[method if isinstance(method, str) else method.info.key] = found
    if not set.intersection(*answers.values()):
        single = {name: QUESTIONS[min(found)] for name, found in answers.items() if len(found) == 1}
        reasons = [f"{name} ({asked.name}) asks {asked.asks}" for name, asked in single.items()]
        raise ValueError(
            f"A consensus cannot mix categories, as their null hypotheses differ: {'; '.join(reasons)}. "
            "Make one consensus for each category."
        )


def _check_rule(members: Sequence[_Member], min_methods: int | None, rule: SignificanceRule) -> None:
    n_tests = sum(member.has_pvalues for member in members)
    if rule.min_effect is not None and not any(member.request.method.info.effect for member in members):
        raise ValueError("min_effect cannot be used, as none of the methods has an effect.")
    if not n_tests and (min_methods is not None or rule.fdr != SignificanceRule.fdr):
        raise ValueError("fdr and min_methods cannot be used, as none of the methods has p-values; pass n_perms.")
    if min_methods is not None:
        require_number("min_methods", min_methods, at_most=n_tests, whole=True)


def partial_conjunction(log_p: FloatArray, least: int) -> FloatArray:
    """Per row, the log p-value against "fewer than ``least`` of these nulls are false"; NaN with too few tests."""
    return simes(np.sort(log_p, axis=1)[:, least - 1 :])


def _joined(tables: dict[str, pd.DataFrame], ballot: _Ballot, effect_key: str | None) -> Columns:
    """One family of tests, from each run's table of it."""
    parts = [{name: table[name].to_numpy() for name in ("score", "status")} for table in tables.values()]
    weights = 1 / np.bincount(ballot.votes)[ballot.votes]
    ranks = np.ma.masked_invalid(np.column_stack([table["rank"] for table in tables.values()]))
    mean_rank = np.ma.filled(np.ma.average(ranks, axis=1, weights=weights), np.nan)
    columns = dict(combine(parts, [1] * len(parts))) | {"mean_rank": mean_rank}
    columns["score"] = -np.log10(mean_rank / (np.isfinite(mean_rank).sum() + 1))
    if ballot.tests.any():
        log_p = np.log(10) * np.column_stack([table["log10_pval"] for table in tables.values()])
        columns["log_pval"] = ballot.log_pval(log_p)
        if any("passes" in table for table in tables.values()):
            passes = [table.get("passes", table["status"] == OK) for table in tables.values()]
            columns["passes"] = ballot.passes(np.column_stack(passes))
        too_few = np.isnan(columns["log_pval"]) & (columns["status"] == OK)
        columns["status"] = np.where(too_few, "tested by too few methods", columns["status"])
        columns["score"] = np.where(too_few, np.nan, columns["score"])
    if effect_key is not None:
        columns["effect"] = tables[effect_key]["effect"].to_numpy()
    columns["n_significant"] = np.sum([table["significant"] for table in tables.values()], axis=0)
    return columns | {f"rank_{name}": table["rank"].to_numpy() for name, table in tables.items()}


def _tables(
    study: Inputs, runs: dict[str, Run], ballot: _Ballot, effect_key: str | None, rule: SignificanceRule
) -> dict[str, pd.DataFrame]:
    genes = {name: run.tables["genes"] for name, run in runs.items()}
    columns = _joined(genes, ballot, effect_key)

    untested = pd.DataFrame({"status": "group not tested", "significant": False}, index=study.genes)
    untested[["score", "rank", "log10_pval", "effect"]] = np.nan
    by_run = {
        name: dict(list(run.tables["groups"].groupby("group", observed=True))) if "groups" in run.tables else {}
        for name, run in runs.items()
    }
    groups = tuple(group for group in study.layout.groups if any(group in found for found in by_run.values()))
    per_group = [
        _joined({name: found.get(group, untested) for name, found in by_run.items()}, ballot, effect_key)
        for group in groups
    ]
    if per_group:
        columns |= {f"group_{name}": np.column_stack([part[name] for part in per_group]) for name in per_group[0]}
    # The engine builds tables from outcomes, so the whole study poses as one piece.
    whole = SectionData(replace(study.pieces[0].section, groups=groups), study.pieces[0].open)
    return build_tables([Outcome(whole, columns)], study.genes, groups, study.roles.control, rule)
