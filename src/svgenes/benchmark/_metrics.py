"""What is measured of one method on one tissue."""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from sklearn.metrics import adjusted_rand_score, average_precision_score

from svgenes._read.annotations import read_labels
from svgenes._types import BoolArray, FloatArray
from svgenes.benchmark._cases import Case
from svgenes.benchmark._entrants import Entrant, RefusalError
from svgenes.tl._domains import DOMAIN_KEY, domains

_LEVEL = 0.05
_TOP_SHARES, _LEAST_TOP_GENES = (0.1, 0.15, 0.2), 20
_WARM_UP_GENES, _WARM_UP_SPOTS = 10, 300
_RESAMPLES = 50


class Score(NamedTuple):
    """A row of the benchmark's table; ``error`` is the value's standard error, NaN for time and memory."""

    metric: str
    value: float
    error: float
    higher_is_better: bool


@dataclass(frozen=True, eq=False)
class Trial:
    """Makes each run that a metric asks for, once."""

    entrant: Entrant
    case: Case

    def run(self, table: AnnData, tested: BoolArray | None = None) -> pd.DataFrame:
        """The results for the tested genes."""
        case = self.case
        tested = case.tested if tested is None else tested
        return self.entrant.results(table, case.selection, tested, case.category, case.seed, case.n_jobs)

    def warm_up(self) -> None:
        """Import and compile what a built-in method needs, so that neither counts as its time or memory."""
        if not self.entrant.is_function:
            first, tested = self.case.sections[0], self.case.tested
            abundant = np.argsort(-first.X.getnnz(axis=0) * tested)[:_WARM_UP_GENES]
            sample = first[:: -(-first.n_obs // _WARM_UP_SPOTS)]
            with suppress(RefusalError):
                self.run(sample, np.isin(np.arange(len(tested)), abundant) & tested)

    @cached_property
    def timed(self) -> tuple[pd.DataFrame, float]:
        """The first section's results, and the seconds that they took."""
        start = time.perf_counter()
        return self.run(self.case.sections[0]), time.perf_counter() - start

    @cached_property
    def traced(self) -> tuple[pd.DataFrame, float]:
        """The turned section's results, and the most bytes held meanwhile. Tracing would distort the timed run."""
        turned, was_tracing = self.case.turned, tracemalloc.is_tracing()
        tracemalloc.start()
        try:
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            return self.run(turned), tracemalloc.get_traced_memory()[1] - before
        finally:
            if not was_tracing:
                tracemalloc.stop()

    @cached_property
    def on_null_copy(self) -> pd.DataFrame:
        """The results on the first section's null copy."""
        return self.run(self.case.null_copy)

    @property
    def first(self) -> pd.DataFrame:
        """The first section's results."""
        return self.timed[0]


def _share(metric: str, events: BoolArray, *, higher_is_better: bool) -> Score:
    # Two imagined events of each kind keep the error above zero.
    adjusted = (events.sum() + 2) / (len(events) + 4)
    error = np.sqrt(adjusted * (1 - adjusted) / (len(events) + 4))
    return Score(metric, events.sum() / max(len(events), 1), error, higher_is_better)


def _resampled(metric: str, statistic: Callable[..., float], *columns: FloatArray) -> Score:
    """A statistic of which more is better, with its bootstrap error."""
    draws = np.random.default_rng(0).integers(len(columns[0]), size=(_RESAMPLES, len(columns[0])))
    error = np.std([statistic(*(values[draw] for values in columns)) for draw in draws])
    return Score(metric, statistic(*columns), float(error), True)


def _standing(results: pd.DataFrame) -> FloatArray:
    """Higher is better. As in ``rank`` the called genes come first, but ties stay; untested genes come last."""
    return (results["score"].rank() + len(results) * results["significant"]).rank().fillna(0).to_numpy()


def _correlation(first: FloatArray, second: FloatArray) -> float:
    """0 where either is constant."""
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / (np.sqrt((first @ first) * (second @ second)) or 1))


def _calibration(trial: Trial) -> Iterator[Score]:
    if trial.first["pval"].notna().any():
        truth = trial.case.truth
        null = trial.on_null_copy if truth is None else trial.first[truth.null]
        if len(pval := null["pval"].dropna().to_numpy()):
            score = _share("calibration error", pval < _LEVEL, higher_is_better=False)
            yield score._replace(value=abs(score.value - _LEVEL))


def _fdr(trial: Trial) -> Iterator[Score]:
    if (truth := trial.case.truth) is not None and trial.first["pval"].notna().any():
        calls = trial.first["significant"].to_numpy() & (truth.positive | truth.null)
        yield _share("FDR", truth.null[calls], higher_is_better=False)
        if truth.positive.any():
            yield _share("true genes called", calls[truth.positive], higher_is_better=True)


def _power(trial: Trial) -> Iterator[Score]:
    truth = trial.case.truth
    if truth is None or not (truth.positive.any() and truth.null.any()):
        return
    standing = _standing(trial.first)
    # Every method is allowed the same share of null genes, so that calling too much earns nothing.
    found = standing > np.quantile(standing[truth.null], 1 - _LEVEL, method="higher")
    yield _share("power", found[truth.positive], higher_is_better=True)
    if len(patterns := sorted(truth.pattern[truth.positive].dropna().unique())) > 1:
        for pattern in patterns:
            own = truth.positive & (truth.pattern == pattern).to_numpy()
            yield _share(f"power: {pattern}", found[own], higher_is_better=True)
    if truth.group is not None and "group" in trial.first:
        is_right = trial.first["group"].to_numpy(object) == truth.group.to_numpy(object)
        yield _share("power: right group", (found & is_right)[truth.positive], higher_is_better=True)


def _average_precision(positive: BoolArray, standing: FloatArray) -> float:
    return float(average_precision_score(positive, standing)) if positive.any() else 0.0


def _ranking(trial: Trial) -> Iterator[Score]:
    if (truth := trial.case.truth) is not None and truth.positive.any() and truth.null.any():
        known = truth.positive | truth.null
        yield _resampled("average precision", _average_precision, truth.positive[known], _standing(trial.first)[known])


def _agreement(trial: Trial) -> Iterator[Score]:
    if len(trial.case.sections) > 1:
        results = (trial.on_null_copy, trial.first, trial.run(trial.case.sections[1]))
        yield _resampled("section agreement", _excess_agreement, *map(_standing, results))


def _excess_agreement(null: FloatArray, first: FloatArray, second: FloatArray) -> float:
    """Abundance, dispersion and depth also repeat between sections; the null copy shows what they earn alone."""
    return _correlation(first, second) - _correlation(null, second)


def _rotation(trial: Trial) -> Iterator[Score]:
    scored = trial.first["score"].notna().to_numpy()
    if scored.any():
        standings = (_standing(results)[scored] for results in (trial.first, trial.traced[0]))
        yield _resampled("rotation stability", _correlation, *standings)


def _domain_recovery(trial: Trial) -> Iterator[Score]:
    case = trial.case
    if case.category != "overall" or case.domain_key is None:
        return
    table = case.sections[0].copy()
    known = read_labels(table, case.domain_key, "domain_key")
    if len(known.names) < 2:
        return
    best = np.flatnonzero(case.tested)[np.argsort(-_standing(trial.first), kind="stable")]
    labelled, indices = known.codes >= 0, []
    # One clustering is mostly luck, so lists of several lengths each get a seed of their own.
    for turn, share in enumerate(_TOP_SHARES):
        top = np.isin(np.arange(len(case.tested)), best[: max(round(share * len(best)), _LEAST_TOP_GENES)])
        domains(table, len(known.names), mask_var=top, library_key=False, rng=case.seed + turn, n_jobs=case.n_jobs)
        found = read_labels(table, DOMAIN_KEY, "domain_key").codes
        indices.append(adjusted_rand_score(known.codes[labelled], found[labelled]))
    yield Score("domain recovery", float(np.mean(indices)), np.std(indices, ddof=1) / np.sqrt(len(indices)), True)


def _time(trial: Trial) -> Iterator[Score]:
    yield Score("seconds", trial.timed[1], np.nan, False)


def _memory(trial: Trial) -> Iterator[Score]:
    yield Score("peak MiB", trial.traced[1] / 2**20, np.nan, False)


#: Each yields nothing where it does not apply.
METRICS: dict[str, Callable[[Trial], Iterator[Score]]] = {
    "calibration": _calibration,
    "fdr": _fdr,
    "power": _power,
    "ranking": _ranking,
    "agreement": _agreement,
    "rotation": _rotation,
    "domains": _domain_recovery,
    "time": _time,
    "memory": _memory,
}
