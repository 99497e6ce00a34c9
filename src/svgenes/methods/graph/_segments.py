"""scGCO's segmentation of one gene: a graph cut, the test of its segments, and the search over smoothness."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components

from svgenes._stats.tails import log_poisson_tail
from svgenes._types import FloatArray, IntArray
from svgenes.methods.graph._levels import Mixture, best_mixture, otsu
from svgenes.methods.graph._min_cut import Network

_LABEL_COST = 10
_SMALL_TISSUE = 1000
_LARGEST_NOISE_SEGMENT = 9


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


def segment_gene(network: Network, values: FloatArray, moran: float) -> Cut:
    """Choose between the mixture's levels and Otsu's, then raise the smoothness until tiny segments are gone."""
    n_spots, n_zeros = len(values), np.count_nonzero(values == 0)
    smoothness = 100 if moran < 0.05 else 60 if moran < 0.1 else 10
    model, least_merit = _Model(network, values, *_mixture_levels(values)), 0
    if n_spots < _SMALL_TISSUE and n_zeros > n_spots / 3 and _has_zero_patch(network, values):
        model, least_merit = _Model(network, values, *otsu(values)), 1
    best = model.cut(smoothness)
    if least_merit == 0 and moran >= 0.1 and n_zeros > n_spots / 5:
        other = _Model(network, values, *otsu(values))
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


def _mixture_levels(values: FloatArray) -> tuple[Mixture, IntArray]:
    positive = np.unique(values[values > 0])
    # Sparse genes have too few distinct values to fit.
    fitted = np.r_[np.zeros(max(3 - len(positive), 0)), positive]
    raised = np.maximum(values, positive[0])
    mixture = best_mixture(fitted, range(2, min(5, len(fitted))))
    levels = mixture.classify(raised)
    occupancy = np.bincount(levels)
    if len(mixture.means) > 2 and occupancy[occupancy > 0].min() < 0.1 * len(values):
        mixture = best_mixture(fitted, range(2, 3))
        levels = mixture.classify(raised)
    return mixture, levels


def _has_zero_patch(network: Network, values: FloatArray) -> bool:
    rounded, n_spots = np.floor(1000 * values), len(values)
    size = np.bincount(_segments(network, rounded)).max()
    return bool(n_spots / size * special.gammainc(size, size * np.mean(rounded == 0)) < 1e-4)


@dataclass(frozen=True, eq=False)
class _Model:
    network: Network
    values: FloatArray
    mixture: Mixture
    levels: IntArray

    @cached_property
    def costs(self) -> IntArray:
        """Labels x spots: the signed distance to the boundary between a label and the next."""
        values, (_, means, sds) = self.values, self.mixture
        sds = np.maximum(sds, 1e-12)
        bounds = (means[:-1] * sds[1:] + means[1:] * sds[:-1]) / (sds[1:] + sds[:-1])
        below = np.arange(len(means))[:, None] <= np.searchsorted(means[1:-1], values, side="right")
        distances = np.where(below, values - np.r_[bounds, 0][:, None], np.r_[0, bounds][:, None] - values)
        costs = np.clip(100 * distances, -1e11, 1e11).astype(np.int64)
        if np.count_nonzero(values > 1) <= min(30, 0.1 * len(values)):
            # The zeros of a sparse gene would otherwise hardly resist any label.
            distinct, counts = np.unique(costs, return_counts=True)
            commonest = abs(distinct[counts.argmax()])
            if 0 < commonest < 10:
                costs = np.where(np.abs(costs) == commonest, np.sign(costs) * int(np.median(np.abs(distinct))), costs)
        return costs

    def cut(self, smoothness: int) -> Cut:
        n_spots, n_labels = len(self.values), len(self.mixture.means)
        steps = np.abs(np.arange(n_labels) - np.arange(n_labels)[:, None])
        labels = self.network.expand_labels(self.costs, smoothness * (1 + steps) * (steps > 0), _LABEL_COST)
        segments = _segments(self.network, labels)
        flat = np.bincount(segments * n_labels + self.levels, minlength=(segments.max() + 1) * n_labels)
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


def _segments(network: Network, labels: FloatArray) -> IntArray:
    """Number the connected sets of equal labels."""
    # An arc between different labels is bent back to its own tail.
    heads = np.where(labels[network.tails] == labels[network.heads], network.heads, network.tails).view(np.int32)
    graph = sparse.csr_array((np.ones(len(heads)), heads, network.starts.view(np.int32)), shape=(len(labels),) * 2)
    return connected_components(graph, connection="weak")[1]


def _enclosed_spots(network: Network, segments: IntArray, sizes: IntArray) -> FloatArray:
    """Per segment, the sum of the ``sizes`` of the segments that touch no other."""
    inner, outer = segments[network.tails], segments[network.heads]
    inner, outer = np.divmod(np.unique((inner * len(sizes) + outer)[inner != outer]), len(sizes))
    return np.bincount(outer, sizes[inner] * (np.bincount(inner)[inner] == 1), len(sizes))
