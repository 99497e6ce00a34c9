"""Ranking genes and calling them significant."""

from dataclasses import dataclass
from functools import partial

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


def control_floor(effect: FloatArray, control: BoolArray, mean: FloatArray | None = None) -> FloatArray | float:
    """The effect that the control probes' patterns would give a gene of this mean; NaN if no control has one.

    The same stray counts are a smaller part of a more abundant gene, so the floor falls with the mean.
    """
    if not (known := control & np.isfinite(effect)).any():
        return np.nan
    floor = float(np.quantile(effect[known], CONTROL_QUANTILE))
    if mean is None or not (mean[known] > 0).all():
        return floor
    return np.minimum(floor, np.quantile(effect[known] * mean[known], CONTROL_QUANTILE) / np.maximum(mean, 1e-300))


def rank_and_flag(columns: Columns, control: BoolArray, rule: SignificanceRule) -> Columns:
    """Turn one family of tests into the columns that users read, standard ones first."""
    score = columns["score"]
    missing = np.full(len(score), np.nan)
    log_p, effect = np.minimum(columns.get("log_pval", missing), 0), columns.get("effect", missing)
    padj = benjamini_hochberg(log_p)
    strength = partial(_ranks, columns.get("adjusted_score", score), log_p, effect)

    real = ~np.isnan(score) & ~control & ~columns.get("follows_tiles", np.False_)
    eligible = real if rule.min_effect is None else real & (effect >= rule.min_effect)
    if rule.n_top_genes is not None:
        significant = _best(strength(), eligible, rule.n_top_genes)
    elif "log_pval" in columns:
        significant = eligible & (padj < rule.fdr) & columns.get("passes", True)
        significant &= columns.get("padj_all_types", 0) < rule.fdr
    elif "selected" in columns:
        significant = eligible & columns["selected"]
    else:
        significant = eligible & _best(strength(), real, int(np.ceil(_DEFAULT_SHARE * real.sum())))
    rank = _ranks(score, log_p, effect, significant)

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
        table |= {
            "control": control,
            "effect_above_controls": effect - control_floor(effect, control, columns.get("mean")),
        }
    return table | {name: values for name, values in columns.items() if name not in {*table, "log_pval", "selected"}}


def _ranks(score: FloatArray, log_p: FloatArray, effect: FloatArray, first: BoolArray | None = None) -> FloatArray:
    """From 1 for the best score, with the genes in ``first`` ahead of all others; NaN without a score."""
    tested, rank = np.flatnonzero(~np.isnan(score)), np.full(len(score), np.nan)
    order = tested[np.argsort(-score[tested])]
    # Sorting by several keys is slow, and only the genes that tie need it.
    is_tied = np.r_[False, score[order[1:]] == score[order[:-1]]][: len(order)]
    is_tied[:-1] |= is_tied[1:]
    tied = np.sort(order[is_tied])
    order[is_tied] = tied[np.lexsort([-effect[tied], log_p[tied], -score[tied]])]
    rank[order if first is None else np.r_[order[first[order]], order[~first[order]]]] = np.arange(1, len(order) + 1)
    return rank


def _best(rank: FloatArray, eligible: BoolArray, n_genes: int) -> BoolArray:
    best = np.zeros(len(rank), bool)
    candidates = np.flatnonzero(eligible)
    best[candidates[np.argsort(rank[candidates])[:n_genes]]] = True
    return best
