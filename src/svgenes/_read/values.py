"""What kind of values a matrix holds, and how they are brought into a form that can be tested."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from anndata import AnnData
from scipy import sparse

from svgenes._matrix.matrix import Matrix, layers_with_counts, read_matrix
from svgenes._matrix.stripe import Stripe, dense_stripe
from svgenes._read.annotations import column
from svgenes._read.pearson import counts_from_residuals
from svgenes._read.recovery import recover_counts
from svgenes._read.selection import Selection
from svgenes._space.representatives import thinned
from svgenes._types import BoolArray, FloatArray

CORRECTED = "counts corrected for depth, as by SCTransform"
_COUNTS_LAYER = re.compile(r"raw|(raw|umi)?[ _.]?counts?([ _.]?raw)?|umis?", re.IGNORECASE)
_SAMPLED_SPOTS = 400
_LARGEST_LOG = 20
#: The logarithms of amounts are about symmetric, and the amounts themselves are more skewed than this.
_SKEWNESS_OF_AMOUNTS = 0.6
_DENSE_SHARE = 0.9
#: Intensities have no unit. At this level the half counts and ln(1 + x) of count methods do no harm.
_TYPICAL_INTENSITY = 100


@dataclass(frozen=True, eq=False)
class Values:
    """A matrix in the form in which it is tested."""

    matrix: Matrix
    #: As in ``Section.kind``.
    kind: str
    #: What the user's values were found to be, as the run records it.
    found: str
    #: Whether they were amounts already, which a published method can normalise in its own way.
    were_amounts: bool = False

    @property
    def is_counts(self) -> bool:
        """Whether a value's mean is in proportion to depth."""
        return self.kind in {"counts", "intensities"}


def as_given(matrix: Matrix) -> Values:
    """Whole numbers as counts, and anything else as values that need no depth."""
    return Values(matrix, "counts", "counts", True) if matrix.summary.is_counts else Values(matrix, "log", "as given")


def understand_values(table: AnnData, selection: Selection, matrix: Matrix) -> Values:
    """Take the kind that the user states, or infer it. A layer of counts stands in for an ``X`` that lost them."""
    values = _understood(table, selection, matrix)
    if (
        values.kind in {"corrected", "detections", "residuals"}
        and selection.layer is None
        and selection.values == "auto"
    ):
        for name in filter(_COUNTS_LAYER.fullmatch, layers_with_counts(table)):
            counts = read_matrix(table, name, matrix.used, ~matrix.counted, matrix.n_jobs)
            if counts.summary.is_counts and not np.array_equal(counts.summary.totals, matrix.summary.totals):
                return Values(counts, "counts", f"counts from the layer {name!r}, as X holds {values.found}")
    return values


def _understood(table: AnnData, selection: Selection, matrix: Matrix) -> Values:
    stated, is_whole = selection.values, matrix.summary.is_counts
    if is_whole and stated in {"auto", "counts", "intensities"}:
        if stated == "auto" and np.array_equal(matrix.summary.totals, matrix.summary.n_detected) and _is_deep(matrix):
            return Values(matrix, "detections", "detections")
        if stated == "auto" and _are_corrected_counts(table, matrix):
            return Values(matrix, "corrected", CORRECTED)
        return as_given(matrix)
    if stated in {"auto", "log"} and (recovered := recover_counts(table, selection.layer, matrix)) is not None:
        return Values(recovered, "counts", "counts, recovered from normalised values")

    sample = _sample(matrix)
    kind = _kind_of(table, sample) if stated == "auto" else stated
    is_dense = bool(np.count_nonzero(sample) > _DENSE_SHARE * sample.size)
    if kind == "residuals" and (recovered := counts_from_residuals(table, selection.layer, matrix)) is not None:
        return Values(recovered, "counts", "counts, recovered from Pearson residuals")
    if kind == "residuals":
        return Values(_above_least(matrix), kind, "residuals or scaled values")
    if stated != "auto" and sample.mean() < sample.std() / 10 and (sample < 0).any():
        raise ValueError(f"values={stated!r} cannot be centred on zero, as these are. Pass values='residuals'.")
    if kind == "evened":
        return Values(matrix.mapped(partial(_logged, np.median(sample[sample > 0]))), "log", "normalised values")
    if kind == "log" and is_dense:
        sample = np.expm1(sample)
        return Values(_rescaled(matrix, sample, is_dense, logged=True), "intensities", "logarithms of intensities")
    if kind in {"log", "detections"}:
        matrix = _above_least(matrix) if (sample < 0).any() else matrix
        return Values(matrix, kind, "normalised values" if kind == "log" else kind)
    found = "intensities" if is_dense else "fractional counts"
    return Values(_rescaled(matrix, sample, is_dense), "intensities" if is_dense else "counts", found, True)


def require_counts(table: AnnData, layer: str | None, who: str) -> None:
    """Refuse values that are not counts, and name the layers that hold some."""
    where = "X" if layer is None else f"layer {layer!r}"
    layers = [name for name in layers_with_counts(table) if name != layer]
    advice = f"Layers that hold counts: {layers}; pass one as layer=." if layers else "No layer holds counts."
    raise ValueError(f"{who} needs raw counts, but {where} holds fractional or negative values. {advice}")


def _is_deep(matrix: Matrix) -> bool:
    """Whether counts of this density would show values above one."""
    return bool(matrix.summary.totals.sum() ** 2 > 40 * matrix.used.sum() * matrix.counted.sum())


def _are_corrected_counts(table: AnnData, matrix: Matrix) -> bool:
    """SCTransform evens out the totals, but a shallow spot still has few genes."""
    totals, n_detected = (
        thinned(values[matrix.used], 20 * _SAMPLED_SPOTS)
        for values in (matrix.summary.totals, matrix.summary.n_detected)
    )
    if "nCount_SCT" in table.obs.columns:
        recorded = thinned(column(table, "nCount_SCT", "nCount_SCT").to_numpy()[matrix.used], 20 * _SAMPLED_SPOTS)
        if np.array_equal(recorded, totals):
            return True
    # In raw counts, the number of genes varies less than the total does.
    filled = totals > 0
    return bool(filled.sum() > 30 and np.log(n_detected[filled]).std() > 1.25 * np.log(totals[filled]).std() + 0.01)


def _sample(matrix: Matrix) -> FloatArray:
    """Some spots x the genes that they express."""
    with matrix.genes(thinned(np.flatnonzero(matrix.used), _SAMPLED_SPOTS)) as source:
        genes = np.flatnonzero(matrix.counted & matrix.summary.finite_genes & (source.n_nonzero > 0))
        return source.read(genes).toarray() if len(genes) else np.ones((1, 1))


def _kind_of(table: AnnData, sample: FloatArray) -> str:
    if (sample < 0).any() and sample.mean() < sample.std() / 2:
        return "residuals"
    totals = sample.sum(axis=1)
    if np.count_nonzero(sample) <= _DENSE_SHARE * sample.size and totals[totals > 0].std() < 0.01 * totals.mean():
        return "evened"  # Scaled to equal totals, so that noise, and no longer the mean, follows depth.
    if sample.max() > _LARGEST_LOG:
        return "counts"
    # The variance of amounts grows at least as fast as their mean, and that of logarithms more slowly.
    means = np.maximum(sample.mean(axis=0), 1e-300)
    spread = (sample.var(axis=0) / means)[np.argsort(means)]
    if isinstance(table.uns.get("log1p"), Mapping) or np.median(spread[-5:]) < 0.8 * np.median(spread):
        return "log"
    commonest = np.where(sample > 0, sample, np.nan)[:, np.argsort(np.count_nonzero(sample, axis=0))[-200:]]
    centred = commonest[:, (commonest > 0).any(axis=0)]
    centred -= np.nanmean(centred, axis=0)
    skewness = np.nanmean(centred**3, axis=0) / (np.nanmean(centred**2, axis=0) ** 1.5 + 1e-300)
    return "log" if np.median(skewness) < _SKEWNESS_OF_AMOUNTS else "counts"


def _rescaled(matrix: Matrix, sample: FloatArray, is_dense: bool, *, logged: bool = False) -> Matrix:
    """Non-negative amounts, in a unit like a count. Subtracting a background leaves a few values below zero."""
    unit = np.median(sample[sample > 0]) / _TYPICAL_INTENSITY if is_dense else np.quantile(sample[sample > 0], 0.25)
    if not is_dense and 0.25 < unit < 4:
        unit = 1
    return matrix.mapped(partial(_in_unit, unit, logged))


def _in_unit(unit: float, logged: bool, stripe: Stripe) -> Stripe:
    with np.errstate(over="ignore"):
        values = np.expm1(stripe.data) if logged else stripe.data
    return stripe.with_values(np.where(np.isfinite(values), np.maximum(values, 0), values) / unit)


def _logged(unit: float, stripe: Stripe) -> Stripe:
    return stripe.with_values(np.log1p(np.maximum(stripe.data, 0) / unit))


def _above_least(matrix: Matrix) -> Matrix:
    """Each gene less its least value. That gives scaled values their zeros back, and any values a total."""
    least = np.min(
        list(matrix.storage.map(partial(_least_of, matrix.used, len(matrix.counted)), matrix.n_jobs)), axis=0
    )
    return matrix.mapped(partial(_less, np.where(np.isfinite(least), least, 0)))


def _least_of(used: BoolArray, n_genes: int, stripe: Stripe) -> FloatArray:
    least, lines = np.full(n_genes, np.inf), stripe.to_scipy()
    spots: sparse.csr_array = lines[:, used].T if stripe.by_gene else lines[used[stripe.lines]]
    least[stripe.lines if stripe.by_gene else slice(None)] = spots.toarray().min(axis=0, initial=np.inf)
    return least


def _less(least: FloatArray, stripe: Stripe) -> Stripe:
    values = stripe.to_scipy().toarray() - (least[stripe.lines, None] if stripe.by_gene else least)
    return dense_stripe(stripe.by_gene, stripe.first, values).with_dtype(stripe.data.dtype)
