"""scGCO's segmentation of one gene: a graph cut, the test of its segments, and the search over smoothness."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from svgenes._runtime.jit import kernel
from svgenes._stats.tails import log_poisson_tail
from svgenes._types import FloatArray, IntArray
from svgenes.methods.graph._levels import Mixture, mixture_levels, otsu
from svgenes.methods.graph._min_cut import Network

_LABEL_COST = 10
_SMALL_TISSUE = 1000
_LARGEST_NOISE_SEGMENT = 9


class Gene(NamedTuple):
    """A gene by its distinct values, of which a sparse one has few."""

    #: Ascending, and raised if need be so that none is negative.
    values: FloatArray
    counts: IntArray
    #: Each spot's index into ``values``.
    value_of: IntArray

    @classmethod
    def of(cls, spots: IntArray, nonzeros: FloatArray, n_spots: int) -> "Gene":
        """Take a column of a block."""
        values = np.append(nonzeros, 0) if len(spots) < n_spots else nonzeros
        value_of = np.empty(n_spots, np.uint32)
        values, counts = _tally(values, values.argsort(), spots.astype(np.uint32), value_of)
        return cls(values - min(values[0], 0), counts, value_of)

    @property
    def n_zeros(self) -> int:
        """The number of spots without the gene."""
        return 0 if self.values[0] else int(self.counts[0])


class Cut(NamedTuple):
    """A segmentation, and its most significant segment."""

    log_p: float
    size: int
    n_segments: int
    smoothness: int
    #: 200 times the number of tiny segments per spot.
    noise: float
    #: Each spot's segment, and each segment's log p-value.
    segments: IntArray
    segment_log_p: FloatArray

    @property
    def merit(self) -> float:
        """What the search maximises, with the original's floor on p."""
        return min(-self.log_p / np.log(10), 29) - self.noise

    @property
    def is_significant(self) -> bool:
        """Whether p < 0.01."""
        return bool(self.log_p < np.log(0.01))


def segment_gene(network: Network, gene: Gene, moran: float) -> Cut:
    """Choose between the mixture's levels and Otsu's, then raise the smoothness until tiny segments are gone."""
    n_spots, n_zeros = len(gene.value_of), gene.n_zeros
    smoothness = 100 if moran < 0.05 else 60 if moran < 0.1 else 10
    model, least_merit = _Model(network, gene, *mixture_levels(gene.values, gene.counts)), 0
    if n_spots < _SMALL_TISSUE and n_zeros > n_spots / 3 and _has_zero_patch(network, gene):
        model, least_merit = _Model(network, gene, *otsu(gene.values, gene.counts)), 1
    best = model.cut(smoothness)
    if least_merit == 0 and moran >= 0.1 and n_zeros > n_spots / 5:
        other = _Model(network, gene, *otsu(gene.values, gene.counts))
        if (rival := other.cut(smoothness)).merit > best.merit + 8:
            model, least_merit, best = other, 1, rival

    cut = best
    while cut.smoothness <= 120 and (cut.smoothness < 30 or (cut.is_significant and cut.merit < least_merit)):
        cut = model.cut(cut.smoothness + (20 if cut.noise >= 20 else 10))
        best = cut if cut.merit > best.merit else best
    if best.size < _LARGEST_NOISE_SEGMENT:
        while best.is_significant and best.smoothness <= 500:
            best = model.cut(best.smoothness + 50)
    return best


def _has_zero_patch(network: Network, gene: Gene) -> bool:
    rounded, n_spots = np.floor(1000 * gene.values)[gene.value_of], len(gene.value_of)
    size = np.bincount(network.segments(rounded)).max()
    return bool(n_spots / size * special.gammainc(size, size * np.mean(rounded == 0)) < 1e-4)


@dataclass(frozen=True, eq=False)
class _Model:
    network: Network
    gene: Gene
    mixture: Mixture
    #: Of each distinct value.
    levels: IntArray

    @cached_property
    def costs(self) -> IntArray:
        """Labels x distinct values: the signed distance to the boundary between a label and the next."""
        (values, counts, value_of), (_, means, sds) = self.gene, self.mixture
        costs, n_weak = _value_costs(values, counts, means, sds)
        if n_weak >= counts.max() and counts @ (values > 1) <= min(30, 0.1 * len(value_of)):
            # The zeros of a sparse gene would otherwise hardly resist any label.
            distinct = np.unique(costs)
            tally = np.bincount(distinct.searchsorted(costs.ravel()), np.concatenate([counts] * len(costs)))
            commonest = abs(distinct[tally.argmax()])
            if 0 < commonest < 10:
                sizes = np.sort(np.abs(distinct))
                median = (sizes[len(sizes) // 2] + sizes[(len(sizes) - 1) // 2]) // 2
                costs = np.where(np.abs(costs) == commonest, np.sign(costs) * median, costs)
        return costs

    def cut(self, smoothness: int) -> Cut:
        n_spots, n_labels = len(self.gene.value_of), len(self.mixture.means)
        boundary = _boundary(n_labels, smoothness)
        labels, n_used = self.network.expand_labels(self.costs, self.gene.value_of, boundary, _LABEL_COST)
        if n_used == 1 and self.network.is_connected:  # The fate of nearly every gene.
            commonest = np.bincount(self.levels, self.gene.counts).max()
            log_p = np.log(special.gammainc([commonest], commonest))
            noise = 200 * (n_spots <= _LARGEST_NOISE_SEGMENT) / n_spots
            return Cut(float(log_p[0]), n_spots, 1, smoothness, noise, self.network.pieces, log_p)
        segments = self.network.pieces if n_used == 1 else self.network.segments(labels)
        cells = segments * n_labels + self.levels[self.gene.value_of]
        flat = np.bincount(cells, minlength=(segments.max() + 1) * n_labels)
        table = flat.reshape(-1, n_labels)
        sizes, commonest, share = (
            table.sum(axis=1),
            table.max(axis=1),
            table.sum(axis=0)[table.argmax(axis=1)] / n_spots,
        )
        is_tested = sizes >= (3 if n_spots <= _SMALL_TISSUE else _LARGEST_NOISE_SEGMENT)
        log_p = np.where(is_tested, log_poisson_tail(commonest, sizes * share), 0)
        if n_spots <= _SMALL_TISSUE and (notable := log_p < np.log(0.1)).any():
            holes = _enclosed_spots(self.network, segments, sizes * (~notable & (sizes <= _LARGEST_NOISE_SEGMENT)))
            log_p = np.where(notable, log_poisson_tail(commonest, (sizes + holes) * share), log_p)
        best, noise = log_p.argmin(), 200 * np.count_nonzero(sizes <= _LARGEST_NOISE_SEGMENT) / n_spots
        return Cut(float(log_p[best]), int(sizes[best]), len(sizes), smoothness, float(noise), segments, log_p)


@cache
def _boundary(n_labels: int, smoothness: int) -> IntArray:
    steps = np.abs(np.arange(n_labels) - np.arange(n_labels)[:, None])
    return smoothness * (1 + steps) * (steps > 0)


def _enclosed_spots(network: Network, segments: IntArray, sizes: IntArray) -> FloatArray:
    """Per segment, the sum of the ``sizes`` of the segments that touch no other."""
    inner, outer = segments[network.tails], segments[network.heads]
    inner, outer = np.divmod(np.unique((inner * len(sizes) + outer)[inner != outer]), len(sizes))
    return np.bincount(outer, sizes[inner] * (np.bincount(inner)[inner] == 1), len(sizes))


@kernel
def _tally(values: FloatArray, order: IntArray, spots: IntArray, value_of: IntArray) -> tuple[FloatArray, IntArray]:
    """The distinct values and their counts. A value beyond those of ``spots`` stands for all the other spots."""
    distinct, counts, numbers = np.empty(len(values)), np.zeros(len(values), np.int64), np.empty_like(order)
    size = 0
    for entry in order:
        size += size == 0 or values[entry] != distinct[size - 1]
        distinct[size - 1], numbers[entry] = values[entry], size - 1
        counts[size - 1] += 1 if entry < len(spots) else len(value_of) - len(spots)
    value_of[:] = numbers[-1]
    for entry in range(len(spots)):
        value_of[spots[entry]] = numbers[entry]
    return distinct[:size], counts[:size]


@kernel(strict=True)
def _value_costs(values: FloatArray, counts: IntArray, means: FloatArray, sds: FloatArray) -> tuple[IntArray, int]:
    """Labels x values, and how many of all spots' costs are from 1 to 9 in size."""
    n_labels = len(means)
    costs, bounds, n_weak = np.empty((n_labels, len(values)), np.int64), np.zeros(n_labels + 1), 0
    for label in range(1, n_labels):
        lower, upper = max(sds[label - 1], 1e-12), max(sds[label], 1e-12)
        bounds[label] = (means[label - 1] * upper + means[label] * lower) / (upper + lower)
    passed = 0
    for entry in range(len(values)):
        while passed + 2 < n_labels and means[passed + 1] <= values[entry]:
            passed += 1
        for label in range(n_labels):
            distance = values[entry] - bounds[label + 1] if label <= passed else bounds[label] - values[entry]
            costs[label, entry] = np.int64(min(max(100 * distance, -1e11), 1e11))
            n_weak += counts[entry] * (0 < abs(costs[label, entry]) < 10)
    return costs, n_weak
