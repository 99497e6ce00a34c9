"""Joining a gene's results from sections, or from labels, that were tested alone."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from svgenes._stats.multiple import benjamini_hochberg, cauchy
from svgenes._stats.tails import log_f_tail
from svgenes._types import Array, Columns, FloatArray
from svgenes.methods._base import OK

_TIE_BREAK = 1e-9


def combine(parts: Sequence[Columns], n_spots: Sequence[int]) -> Columns:
    """Join p-values by Cauchy combination, and effects by their mean weighted by spots.

    The score is -log10 of the joined p-value, so that it agrees with the call; else of the mean rank's share.
    """
    if len(parts) == 1:
        return parts[0]
    score = _stack(parts, "score")
    tested = ~np.isnan(score)
    n_tested = tested.sum(axis=1)
    if _has(parts, "adjusted_score"):
        score = _stack([{"score": part.get("adjusted_score", part["score"])} for part in parts], "score")
    ranks = pd.DataFrame(score).rank(ascending=False).to_numpy()
    with np.errstate(invalid="ignore", divide="ignore"):
        mean_rank = np.nansum(ranks, axis=1) / n_tested
        combined = {
            "score": -np.log10(mean_rank / ((n_tested > 0).sum() + 1)),
            "status": np.where(n_tested > 0, OK, parts[int(np.argmax(n_spots))]["status"]),
            "mean_rank": mean_rank,
            "n_tested": n_tested,
        }
        evidence = -ranks
        if _has(parts, "log_pval"):
            log_p = _stack(parts, "log_pval")
            combined["log_pval"], evidence = cauchy(log_p), -log_p
            # Permutation p-values tie, and the ranks then decide.
            combined["score"] = _TIE_BREAK * combined["score"] - combined["log_pval"] / np.log(10)
        if _has(parts, "passes"):
            combined["passes"] = (_stack(parts, "passes") == 1).any(axis=1)
        if _has(parts, "selected"):
            combined["selected"] = 2 * (_stack(parts, "selected") == 1).sum(axis=1) >= np.maximum(n_tested, 1)

        examples = {name: values for part in parts for name, values in part.items() if values.ndim == 1}
        strongest = np.where(tested, evidence, -np.inf).argmax(axis=1)
        for name in sorted(examples, key=lambda name: name != "effect"):
            if name in combined or name == "adjusted_score":
                continue
            if examples[name].dtype.kind in "bOU":
                combined[name] = _taken_from(parts, name, strongest, examples[name])
                continue
            values = np.where(tested, _stack(parts, name), np.nan)
            if name == "effect" or f"{name}_se" in examples:
                errors = _stack(parts, f"{name}_se") if f"{name}_se" in examples else None
                combined |= _estimate(name, values, errors, np.asarray(n_spots))
            elif name == "length_scale" and "log_pval" in combined:
                # Where a section has no pattern, its length scale is noise.
                combined[name] = np.exp(_mean(np.log(values), np.maximum(evidence, 1e-3)))
            elif name == "padj_all_types":
                combined[name] = np.fmin.reduce(values, axis=1)
            elif name.startswith("pval"):
                combined[name] = np.exp(cauchy(np.log(np.maximum(values, np.finfo(float).tiny))))
            elif not (name.endswith("_se") and name.removesuffix("_se") in examples):
                combined[name] = _median(values)
    return combined


def in_at_least(n_parts: int, score: FloatArray, log_p: FloatArray | None) -> Columns:
    """Score the evidence that a gene is spatial in at least ``n_parts`` of the parts, from arrays of genes x parts.

    This is a partial conjunction: the ``n_parts - 1`` best results are set aside, and the others are joined as usual.
    """
    if log_p is not None:
        joined = cauchy(np.sort(log_p, axis=1)[:, n_parts - 1 :])
        return {"score": -joined / np.log(10), "log_pval": joined}
    ranks = np.sort(pd.DataFrame(score).rank(ascending=False).to_numpy(), axis=1)
    return {"score": -np.log10(ranks[:, n_parts - 1] / ((~np.isnan(ranks[:, 0])).sum() + 1))}


def _estimate(name: str, values: FloatArray, errors: FloatArray | None, n_spots: FloatArray) -> Columns:
    """The mean of an estimate, and how far the parts disagree.

    The weights are the spots and not the inverse variances, which fall as an estimate grows and would bias the mean.
    """
    mean = _mean(values, n_spots)
    weights = np.where(np.isnan(values), 0, n_spots)
    weights = weights / weights.sum(axis=1, keepdims=True)
    pooled = {name: mean}
    if name == "effect":
        spread = _mean((values - mean[:, None]) ** 2, n_spots) / (1 - (weights**2).sum(axis=1))
        pooled["effect_sd"] = np.where((weights > 0).sum(axis=1) > 1, np.sqrt(spread), np.nan)
    if errors is not None:
        # Cochran's Q, and DerSimonian and Laird's variance between the parts.
        precision = np.where(np.isfinite(values) & (errors > 0), errors**-2.0, 0)
        total, df = precision.sum(axis=1), (precision > 0).sum(axis=1) - 1
        q = np.nansum(precision * (values - _mean(values, precision)[:, None]) ** 2, axis=1)
        excess = np.maximum(q - df, 0)
        between = np.where(df > 0, excess / (total - (precision**2).sum(axis=1) / total), 0)
        variance = np.nansum(weights**2 * (errors**2 + between[:, None]), axis=1)
        pooled[f"{name}_se"] = np.where(np.isnan(mean), np.nan, np.sqrt(variance))
        pooled[f"{name}_i2"] = np.where(df > 0, excess / np.maximum(q, df), np.nan)
        if name != "effect":
            # The parts are the sample, so few of them prove little however many spots each has.
            log_p = np.where(df > 0, log_f_tail(mean**2 / variance, 1, np.maximum(df, 1)), np.nan)
            pooled |= {f"{name}_pval": np.exp(log_p), f"{name}_padj": benjamini_hochberg(log_p)}
    return pooled


def _mean(values: FloatArray, weights: FloatArray) -> FloatArray:
    weights = np.where(np.isnan(values), 0, weights)
    return np.nansum(values * weights, axis=1) / weights.sum(axis=1)


def _median(values: FloatArray) -> FloatArray:
    """Leaves out NaN, without numpy's warning about a gene that has nothing else."""
    ordered, count, genes = np.sort(values, axis=1), (~np.isnan(values)).sum(axis=1), np.arange(len(values))
    return (ordered[genes, (count - 1) // 2] + ordered[genes, count // 2]) / 2


def _taken_from(parts: Sequence[Columns], name: str, chosen: Array, example: Array) -> Array:
    blank = np.zeros_like(example) if example.dtype == bool else np.full(len(example), "", object)
    return np.column_stack([part.get(name, blank) for part in parts])[np.arange(len(chosen)), chosen]


def _has(parts: Sequence[Columns], name: str) -> bool:
    return any(name in part for part in parts)


def _stack(parts: Sequence[Columns], name: str) -> FloatArray:
    """Genes x parts."""
    blank = np.full(len(parts[0]["score"]), np.nan)
    return np.column_stack([part.get(name, blank) for part in parts]).astype(float, copy=False)
