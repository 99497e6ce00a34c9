"""Getting counts back from values that were scaled per spot, and perhaps logged and scaled per gene.

After ``normalize_total`` and ``log1p``, a spot's values are still whole multiples of what one count was scaled to.
"""

from functools import partial

import numpy as np
from anndata import AnnData

from svgenes._matrix.matrix import Matrix
from svgenes._matrix.stripe import Stripe, cuts
from svgenes._model.source import GeneSource
from svgenes._read.scaling import Unscaled, undo_scaling
from svgenes._runtime.threads import thread_map
from svgenes._space.representatives import thinned
from svgenes._types import BoolArray, FloatArray, IntArray

#: The natural logarithm of each base to try; 0 stands for no logarithm.
_LOG_BASES = (1.0, 0.0, np.log(2), np.log(10))
#: What a spot's least value may have been, in counts.
_LEAST_COUNTS = np.arange(1, 13)
_LARGEST_LOG = 25
_TOLERANCE = 1e-5
_AGREEING_SHARE = 0.95
_SAMPLED_SPOTS = 200
_BLOCK_ENTRIES = 2**20


def recover_counts(table: AnnData, layer: str | None, matrix: Matrix) -> Matrix | None:
    """The matrix as counts, or None unless nearly every spot's values prove to be scaled whole numbers."""
    if (recovered := _recover(Unscaled(matrix))) is not None:
        return recovered
    unscaled = undo_scaling(table, layer, matrix)
    return None if unscaled is None else _recover(unscaled)


def _recover(values: Unscaled) -> Matrix | None:
    matrix, n_spots = values.matrix, len(values.matrix.used)
    rows = np.flatnonzero(matrix.used)
    sample = thinned(rows, _SAMPLED_SPOTS)
    with matrix.genes(sample) as source:
        fitting = (base for base in _LOG_BASES if _find_units(values, source, len(sample), base, 1) is not None)
        if (log_base := next(fitting, None)) is None:
            return None
    with matrix.genes(rows) as source:
        if (found := _find_units(values, source, len(rows), log_base, matrix.n_jobs)) is None:
            return None
    units = np.ones(n_spots)
    units[rows] = found
    return matrix.mapped(partial(_as_counts, log_base, units))


def _as_counts(log_base: float, units: FloatArray, stripe: Stripe) -> Stripe:
    with np.errstate(over="ignore"):  # In spots and features that are not used.
        counts = np.round(_unlogged(stripe.data.astype(float), log_base) / stripe.by_entry(units, of_genes=False))
        # A clipped value can be less than one count, though it stands for at least that.
        return stripe.with_values(np.maximum(counts, stripe.data != 0))


def _unlogged(values: FloatArray, log_base: float) -> FloatArray:
    return np.expm1(values * log_base) if log_base else values


def _find_units(values: Unscaled, source: GeneSource, n_spots: int, log_base: float, n_jobs: int) -> FloatArray | None:
    """Each spot's value of one count."""
    genes = np.flatnonzero(values.matrix.summary.finite_genes & values.matrix.counted)
    bounds = cuts(np.r_[0, np.cumsum(source.n_nonzero[genes])], _BLOCK_ENTRIES)
    blocks = [genes[start:end] for start, end in zip(bounds, bounds[1:])]
    least, highest = np.full(n_spots, np.inf), 0.0
    for genes, block in zip(blocks, thread_map(source.read, blocks, n_jobs)):
        highest = block.data.max(initial=highest)
        if block.data.min(initial=1) <= 0 or highest * log_base > _LARGEST_LOG:
            return None
        block.data[values.clipped(block, genes)] = np.inf
        np.minimum.at(least, block.indices, block.data)
    # In a spot with nothing but clipped values, each becomes one count.
    least = _unlogged(np.minimum(least, highest or 1), log_base)

    def inspect(genes: IntArray) -> tuple[IntArray, IntArray, IntArray]:
        block = source.read(genes)
        ratios, clipped = _unlogged(block.data, log_base) / least[block.indices], values.clipped(block, genes)
        ratios[clipped] = 1
        above, odd = block.indices[ratios > 1 + _TOLERANCE], np.flatnonzero(_is_fractional(ratios))
        misfits = sum(_is_fractional(ratios[odd] * count) << (count - 1) for count in _LEAST_COUNTS)
        return above, block.indices[odd], np.asarray(misfits, np.int64)

    # A bit for each count that a spot's least value cannot have been.
    ruled_out, varies = np.zeros(n_spots, np.int64), np.zeros(n_spots, bool)
    for above, odd_spots, misfits in thread_map(inspect, blocks, n_jobs):
        np.bitwise_or.at(ruled_out, odd_spots, misfits)
        varies[above] = True
    lowest_open = np.log2(~ruled_out & (ruled_out + 1)).astype(int)
    fits = lowest_open < len(_LEAST_COUNTS)
    # A spot whose values are all equal fits any scale, and is no evidence.
    if varies.sum() < 5 or fits[varies].mean() < _AGREEING_SHARE:
        return None
    least_counts = _LEAST_COUNTS[np.minimum(lowest_open, len(_LEAST_COUNTS) - 1)]
    return least / least_counts


def _is_fractional(values: FloatArray) -> BoolArray:
    return np.abs(values - np.round(values)) > np.minimum(_TOLERANCE * values, 0.2)
