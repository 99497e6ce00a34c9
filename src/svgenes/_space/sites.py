"""Spots that coincide, or nearly, as one site; and on a large section, a few neighbouring spots as one.

A Gaussian process takes two spots at one position with equal values as proof that there is no noise at all.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from svgenes._runtime.intrinsics import trailing_zeros
from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.graphs import radius_graph
from svgenes._space.kernels import tile_order
from svgenes._space.neighbors import spot_spacing
from svgenes._space.order import distinct_rows, snapped
from svgenes._stats.blocks import kernel_arrays
from svgenes._types import Block, FloatArray, IntArray

# Of the usual distance to the sixth-nearest spot, which stays meaningful even if every spot has a twin. Twins go
# first, so that they affect neither the second radius nor the weights of the spots within it.
_MERGING_RADII = (0.005, 0.05)


@dataclass(frozen=True, eq=False)
class Sites:
    """Distinct positions."""

    coords: FloatArray
    #: Sites x spots: the matrix that averages each site's spots.
    averaging: sparse.csc_array
    #: The number of distinct positions that each site pools; a few pool one less.
    pooled: int = 1

    @classmethod
    def of(cls, coords: FloatArray, at_most: float = np.inf) -> "Sites":
        """Pool equally many spots if there are too many, and merge those that are far closer than is usual."""
        averaging = group_averaging(distinct_rows(coords)[1])
        pooled = max(int(np.ceil(averaging.shape[0] / at_most)), 1)
        if pooled > 1:
            averaging = group_averaging(_equal_pools(averaging @ coords, pooled)) @ averaging
        for share in _MERGING_RADII:
            places = averaging @ coords
            close = radius_graph(places, share * spot_spacing(places, 6))
            averaging = group_averaging(connected_components(close, directed=False)[1]) @ averaging
        return cls(averaging @ coords, averaging.tocsc(), pooled)

    def in_tiles(self) -> "Sites":
        """The same sites in ``tile_order``."""
        return self.in_order(tile_order(self.coords))

    def in_order(self, order: IntArray) -> "Sites":
        """The same sites in another order."""
        return Sites(self.coords[order], self.averaging[order], self.pooled)

    def __len__(self) -> int:
        return len(self.coords)

    def amounts(self, by_spot: FloatArray) -> FloatArray:
        """Each site's sum over its distinct positions, as for the depth."""
        return self.pooled * (self.averaging @ by_spot)

    def values(self, block: Block) -> Block:
        """The genes' ``amounts`` as sites x genes, with ascending indices."""
        _, site_of, shares = kernel_arrays(self.averaging)
        values, sites, starts = _gather(*kernel_arrays(block), site_of, shares, self.pooled, len(self))
        return sparse.csc_array((values, sites, starts), shape=(len(self), block.shape[1]))


def group_averaging(groups: IntArray) -> sparse.csr_array:
    """Groups x members. Groups come in the order of their first members, which does not depend on the unit."""
    first = np.full(groups.max() + 1, len(groups))
    np.minimum.at(first, groups, np.arange(len(groups)))
    groups = np.cumsum(np.bincount(first, minlength=len(groups) + 1) > 0)[first[groups]] - 1
    return sparse.csr_array((1 / np.bincount(groups)[groups], (groups, np.arange(len(groups)))))


def _equal_pools(coords: FloatArray, size: int) -> IntArray:
    """Each spot's pool, from cutting the section across its longer side, and so each part, until all are small."""
    points, n_pools = np.ascontiguousarray(snapped(coords).T), -(-len(coords) // size)
    bounds = np.arange(n_pools + 1) * len(coords) // n_pools
    pools, pending = np.empty(len(coords), int), [(np.arange(len(coords)), 0, n_pools)]
    while pending:
        stop_if_interrupted()
        spots, first, last = pending.pop()
        if last - first == 1:
            pools[spots] = first
            continue
        inside, middle = points.take(spots, axis=1), (first + last) // 2
        cut, longer = bounds[middle] - bounds[first], (inside.max(axis=1) - inside.min(axis=1)).argmax()
        # The spots' numbers break ties, which a partition would settle differently on each CPU.
        spots = spots[(inside[longer].astype(np.int64) * len(coords) + spots).argpartition(cut)]
        pending += [(spots[:cut], first, middle), (spots[cut:], middle, last)]
    return pools


@kernel
def _gather(
    starts: IntArray, spots: IntArray, values: FloatArray, site_of: IntArray, shares: FloatArray, pooled: int, n: int
) -> tuple[FloatArray, IntArray, IntArray]:
    """A bit marks each site that a gene has, so that no sorting is needed."""
    amounts, sites, ends = np.empty(len(values)), np.empty(len(values), np.int32), np.zeros(len(starts), np.int32)
    sums, marks, end = np.zeros(n), np.zeros(n // 64 + 1, np.uint64), np.uint64(0)
    one, six = np.uint64(1), np.uint64(6)  # Unsigned indices take no check for being negative.
    for gene in range(len(starts) - 1):
        for entry in range(starts[gene], starts[gene + 1]):
            site = np.uint64(site_of[spots[entry]])
            sums[site] += values[entry] * (pooled * shares[spots[entry]])
            marks[site >> six] |= one << (site & np.uint64(63))
        for word in range(len(marks)):
            bits, marks[word] = marks[word], 0
            while bits:
                site = np.uint64(64 * word) + np.uint64(trailing_zeros(bits))
                amount, sums[site] = sums[site], 0
                amounts[end], sites[end] = amount, site
                end += np.uint64(amount != 0)
                bits &= bits - one
        ends[gene + 1] = end
    return amounts[:end], sites[:end], ends
