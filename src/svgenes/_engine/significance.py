"""Ranking genes and calling them significant."""

from dataclasses import dataclass

import numpy as np

from svgenes._checks import require_number
from svgenes._stats.multiple import benjamini_hochberg
from svgenes._types import BoolArray, Columns, FloatArray

#: The share of control probes whose effect lies at or below the floor.
CONTROL_QUANTILE = 0.95
_DEFAULT_SHARE = 0.1


@dataclass(frozen=True)
class SignificanceRule:
    """The user's rule for ``significant``."""

    fdr: float = 0.05
    min_effect: float | None = None
    n_top_genes: int | None = None

    def __post_init__(self) -> None:
        require_number("fdr", self.fdr, at_most=1)
        if self.min_effect is not None:
            require_number("min_effect", self.min_effect, above=-np.inf)
        if self.n_top_genes is not None:
            require_number("n_top_genes", self.n_top_genes, whole=True)


def control_floor(effect: FloatArray, control: BoolArray) -> float:
    """The effect that control probes reach by themselves; NaN if none has one."""
    background = effect[control & np.isfinite(effect)]
    return float(np.quantile(background, CONTROL_QUANTILE)) if len(background) else np.nan


def rank_and_flag(columns: Columns, control: BoolArray, rule: SignificanceRule) -> Columns:
    """Turn one family of tests into the columns that users read, standard ones first."""
    score = columns["score"]
    missing = np.full(len(score), np.nan)
    log_p, effect = np.minimum(columns.get("log_pval", missing), 0), columns.get("effect", missing)
    tested = np.flatnonzero(~np.isnan(score))
    rank = missing.copy()
    rank[tested[np.lexsort((-effect[tested], log_p[tested], -score[tested]))]] = np.arange(1, len(tested) + 1)
    padj = benjamini_hochberg(log_p)

    eligible = ~np.isnan(score) & ~control
    if rule.min_effect is not None:
        eligible &= effect >= rule.min_effect
    if rule.n_top_genes is not None:
        significant = _best(rank, eligible, rule.n_top_genes)
    elif "log_pval" in columns:
        significant = eligible & (padj < rule.fdr) & columns.get("passes", True)
    elif "selected" in columns:
        significant = eligible & columns["selected"]
    else:
        real = ~np.isnan(score) & ~control
        significant = eligible & _best(rank, real, int(np.ceil(_DEFAULT_SHARE * real.sum())))

    table = {
        "score": score,
        "rank": rank,
        "pval": np.exp(log_p),
        "padj": padj,
        "log10_pval": log_p / np.log(10),
        "effect": effect,
        "significant": significant,
        "status": columns["status"],
    }
    if control.any():
        table |= {"control": control, "effect_above_controls": effect - control_floor(effect, control)}
    return table | {name: values for name, values in columns.items() if name not in {*table, "log_pval", "selected"}}


def _best(rank: FloatArray, eligible: BoolArray, n_genes: int) -> BoolArray:
    best = np.zeros(len(rank), bool)
    candidates = np.flatnonzero(eligible)
    best[candidates[np.argsort(rank[candidates])[:n_genes]]] = True
    return best
