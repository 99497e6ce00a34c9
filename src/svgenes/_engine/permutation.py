"""P-values by shuffling the spots of a section.

A gene is shuffled until the first of these holds:

- ``_ENOUGH`` shuffles have reached its statistic. Besag and Clifford's (1991) p-value is then exact.
- None has, and a tail fitted to the largest ones puts it well below what further counting could resolve.
- It has had a fixed share of ``n_perms``, and a tail can stand in for the rest.
- It has had all ``n_perms``: the fate of strong genes whose null is too coarse for a tail.

The tail only ever divides up the smallest p-value that counting can give; all larger ones are counted.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from svgenes._engine.extrapolation import log_tail_beyond
from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.centred import Centred
from svgenes._types import Block, Columns, FloatArray, IntArray
from svgenes.methods import ShuffledStatistic

_ENOUGH = 10
_FEWEST_FOR_TAIL = 96
#: A gene with a usable tail gets this share of ``n_perms``, but no fewer than ``_FEWEST_COUNTED`` shuffles.
_COUNTED_SHARE = 0.075
_FEWEST_COUNTED = 500
#: Statistics that are equal but for rounding differ by less than this share of their size.
_ROUNDING = 1e-9
#: Positions (4 bytes each) handed to a statistic at a time, and kept for all blocks.
_BATCH_POSITIONS = 2**22
_KEPT_POSITIONS = 2**26


@dataclass(frozen=True)
class Permutations:
    """The orders of one section's spots, shared by all its genes. Each follows from the seed and its number alone."""

    n_spots: int
    n_perms: int
    seed: int
    #: Batches of orders by their first number. Two threads may draw the same batch, which does no harm.
    _kept: dict[int, IntArray] = field(default_factory=dict, init=False, repr=False, compare=False)

    def test(self, statistic: ShuffledStatistic, n_genes: int, support: FloatArray | None = None) -> Columns:
        """Return ``log_pval`` for a block of genes, and ``n_shuffles``, the number that each one needed.

        ``support`` is each gene's :func:`effective_spots`.
        """
        active = np.arange(n_genes)
        observed = np.asarray(statistic(active, np.arange(self.n_spots, dtype=np.int32)[None]), float)[:, 0]
        # Where a few spots carry a gene, the null has a rare jump: two of them meet. A tail must have seen that.
        tail_from = np.maximum(_FEWEST_FOR_TAIL, 10 * self.n_spots / (np.inf if support is None else support) ** 2)
        tail_from = np.broadcast_to(tail_from, n_genes)
        log_p, n_shuffles = np.zeros(n_genes), np.zeros(n_genes)
        null = np.empty((n_genes, 0))
        for done in self._stages():
            null = np.hstack([null, *(statistic(active, orders) for orders in self._orders(null.shape[1], done))])
            # Written so that a shuffle without a value counts against the gene.
            reached = ~(null < (observed[active] - _ROUNDING * np.abs(observed[active]))[:, None])
            count = reached.sum(axis=1)
            dull = count >= _ENOUGH
            estimate = np.log((count + 1) / (done + 1))
            estimate[dull] = np.log(_ENOUGH / (1 + (reached[dull].cumsum(axis=1) < _ENOUGH).sum(axis=1)))

            beyond = np.full(len(active), np.nan)
            fit = ~dull & (done >= tail_from[active]) & ((count == 0) | (done >= self._n_counted))
            if fit.any():
                beyond[fit] = log_tail_beyond(null[fit], observed[active[fit]], _ROUNDING)
            has_tail = np.isfinite(beyond)
            estimate += np.where(has_tail & (count == 0), beyond, 0)

            log_p[active], n_shuffles[active] = estimate, done
            settled = dull | has_tail & ((done >= self._n_counted) | (estimate < -np.log(3 * self._n_counted)))
            active, null = active[~settled], null[~settled]
            if not len(active):
                break
        return {"log_pval": np.where(np.isnan(observed), np.nan, log_p), "n_shuffles": n_shuffles}

    @property
    def _n_counted(self) -> int:
        return min(self.n_perms, max(_FEWEST_COUNTED, round(_COUNTED_SHARE * self.n_perms)))

    def _stages(self) -> Iterator[int]:
        """The numbers of shuffles after which genes may stop."""
        done = 0
        for end in (self._n_counted, self.n_perms):
            while done < end:
                done = min(done + max(16, done // 5), end)
                yield done

    def _orders(self, start: int, stop: int) -> Iterator[IntArray]:
        size = max(_BATCH_POSITIONS // self.n_spots, 1)
        for first in range(start, stop, size):
            stop_if_interrupted()
            last = min(first + size, stop)
            orders = self._kept[first] if first in self._kept else self._draw(first, last)
            if last * self.n_spots <= _KEPT_POSITIONS:
                self._kept[first] = orders
            yield orders

    def _draw(self, start: int, stop: int) -> IntArray:
        stream = np.random.PCG64(np.random.SeedSequence(self.seed).spawn(1)[0]).advance(start)
        orders = np.empty((stop - start, self.n_spots), np.int32)
        _fill_with_shuffles(orders, np.asarray(stream.random_raw(stop - start)))
        return orders

    def __reduce__(self) -> tuple[Any, ...]:
        # Drawing the kept orders again is quicker than sending them.
        return Permutations, (self.n_spots, self.n_perms, self.seed)


def effective_spots(block: Block) -> FloatArray:
    """Per gene, how many spots carry its variance: about the number of non-zeros of a sparse gene, 1 for an outlier."""
    return block.shape[0] / Centred.of(block).kurtosis


@kernel
def _fill_with_shuffles(orders: IntArray, keys: IntArray) -> None:
    """Fisher and Yates' shuffle, driven by SplitMix64 from one key per order; several times faster than numpy's."""
    for row in range(len(keys)):
        order, state = orders[row], keys[row]
        for spot in range(len(order)):
            state += np.uint64(0x9E3779B97F4A7C15)
            bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            other = np.int64(np.int64(bits >> np.uint64(12)) * 2.0**-52 * (spot + 1))
            order[spot] = order[other]
            order[other] = spot
