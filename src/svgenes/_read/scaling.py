"""Undoing ``scanpy.pp.scale``, from the means and standard deviations that it leaves in ``var``."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._matrix.matrix import Matrix, read_gene_columns
from svgenes._matrix.stripe import Stripe, dense_stripe
from svgenes._read.annotations import column
from svgenes._space.representatives import thinned
from svgenes._types import Block, BoolArray, FloatArray, IntArray

_SAMPLED_GENES = 16
_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Unscaled:
    """A matrix as it was before scaling, as far as that can be known."""

    matrix: Matrix
    #: Per gene, the least and the largest value that ``max_value`` has let through; None if nothing was scaled.
    limits: tuple[FloatArray, FloatArray] | None = None

    def clipped(self, block: Block, genes: IntArray) -> IntArray:
        """The entries of a block of these genes that may have been clipped."""
        if self.limits is None:
            return np.empty(0, int)
        floors, ceilings = (np.repeat(limit[genes], np.diff(block.indptr)) for limit in self.limits)
        return np.flatnonzero((block.data <= floors) | (block.data >= ceilings))


def undo_scaling(table: AnnData, layer: str | None, matrix: Matrix) -> Unscaled | None:
    """Return None if ``var`` does not describe these values."""
    if not {"mean", "std"} <= set(table.var.columns):
        return None
    columns = (pd.to_numeric(column(table, name, name, "var"), errors="coerce") for name in ("mean", "std"))
    mean, std = (values.to_numpy(float, na_value=np.nan) for values in columns)
    finite = matrix.summary.finite_genes
    if not (np.isfinite(mean + std) & (std > 0))[finite].all() or not (expressed := finite & (mean > 0)).any():
        return None
    sample = thinned(np.flatnonzero(expressed), _SAMPLED_GENES)
    least = read_gene_columns(table, layer, sample).min(axis=0)
    if not (least < 0).any():
        mean = np.zeros_like(mean)  # zero_center=False
    elif not _is_zero(least * std[sample] + mean[sample], mean[sample]).any():
        return None  # Zeros would be the least values. Without them, the values were corrected before they were scaled.
    reach = (1 - _TOLERANCE) * max(matrix.storage.map(_largest_size, matrix.n_jobs)) * std
    return Unscaled(matrix.mapped(partial(_unscaled, mean, std)), (mean - reach, mean + reach))


def _is_zero(values: FloatArray, mean: FloatArray) -> BoolArray:
    return np.abs(values) <= _TOLERANCE * mean


def _largest_size(stripe: Stripe) -> float:
    return float(np.abs(stripe.data).max(initial=0, where=np.isfinite(stripe.data)))


def _unscaled(mean: FloatArray, std: FloatArray, stripe: Stripe) -> Stripe:
    if not mean.any():
        return stripe.with_values(stripe.data * stripe.by_entry(std, of_genes=True))
    if stripe.by_gene:
        mean, std = mean[stripe.lines, None], std[stripe.lines, None]
    values = stripe.to_scipy().toarray() * std
    values += mean
    values[_is_zero(values, mean)] = 0
    return dense_stripe(stripe.by_gene, stripe.first, values).with_dtype(stripe.data.dtype)
