"""The background that control probes measure, and how it is taken out of the genes.

A gene's mean in spot i is m s_i (1 - f + f z_i), where s is the depth, z the background per unit of depth (with mean
one), and f the share of the gene's counts that is background. Dividing its counts by the bracket leaves values whose
mean follows depth alone, and that are as sparse as the counts were.
"""

from dataclasses import dataclass

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._stats.blocks import gene_sums, kernel_arrays, with_values
from svgenes._types import Block, FloatArray, IntArray

_LEAST_COUNTS = 50
_SMALLEST_RUN = 16
#: Probes differ in their background. A gene's lies within this many of the controls' standard deviations, in logs.
_DEVIATIONS = 4


@dataclass(frozen=True, eq=False)
class Background:
    """One section's background."""

    #: 3 x spots, each with mean one: from all controls, from the odd ones, and from the even ones. A control is
    #: corrected by the half that it is not in, so that it shows what the correction leaves in a gene.
    maps: FloatArray
    #: Counts per spot: those of the average control, and the least and the most that a gene's background can have.
    level: float
    bounds: tuple[float, float]

    @classmethod
    def of(cls, controls: Block, totals: FloatArray, fields: IntArray | None) -> "Background | None":
        """From spots x controls in a spatial order, and each spot's field of view. None if too little was seen."""
        counts, n_spots = gene_sums(controls), len(totals)
        if counts.sum() < _LEAST_COUNTS:
            return None
        # A control that is misread from one abundant gene has a pattern of its own, and must not set the map.
        weights = np.minimum(np.quantile(counts[counts > 0], 0.75) / np.maximum(counts, 1e-9), 1)
        even = controls @ (weights * (np.arange(len(counts)) % 2 == 0))
        both = controls @ weights
        exposure = _exposure(both, totals / totals.mean())
        maps = np.array([_smoothed(seen, exposure, fields) for seen in (both, both - even, even)])
        levels = np.log(counts + 1)
        low, high = np.exp(levels.mean() + _DEVIATIONS * levels.std() * np.array([-1, 1])) / n_spots
        return cls(maps, counts.mean() / n_spots, (low, high))

    def correction(self, depth: FloatArray, map_of_gene: IntArray) -> "Correction":
        """For this depth. ``map_of_gene`` is 0 for a gene, 1 for an even control and 2 for an odd one."""
        size = depth / depth.mean()
        excess = self.maps / size - 1
        return Correction(excess, (excess * excess) @ size / len(size), self.bounds, map_of_gene)


def _exposure(seen: FloatArray, size: FloatArray) -> FloatArray:
    """Background is partly the same in every spot, and partly in proportion to its size."""
    slope = np.clip((seen @ (size - 1)) / max(seen.sum() * size.var(), 1e-12), 0, 1)
    return 1 + slope * (size - 1)


def _smoothed(seen: FloatArray, exposure: FloatArray, fields: IntArray | None) -> FloatArray:
    """The exposure times a factor for each field, and for ever smaller runs of spots, while these really differ."""
    if not seen.any():
        return exposure
    mean = exposure * seen.mean()
    if fields is not None:
        mean *= _factors(*(np.bincount(fields, values) for values in (seen, mean, (seen - mean) ** 2)))[fields]
    starts = np.arange(0, len(seen), _SMALLEST_RUN)
    counts, expected, noise = (np.add.reduceat(values, starts) for values in (seen, mean, (seen - mean) ** 2))
    factors = np.ones(len(starts))
    for doublings in range(len(starts).bit_length() - 2, -1, -1):
        runs = np.arange(len(starts)) >> doublings
        factors *= _factors(*(np.bincount(runs, values) for values in (counts, expected * factors, noise)))[runs]
    mean *= np.repeat(factors, _SMALLEST_RUN)[: len(seen)]
    return mean / mean.mean()


def _factors(counts: FloatArray, expected: FloatArray, noise: FloatArray) -> FloatArray:
    """Each group's counts over those expected, shrunk towards one by how much the groups differ beyond noise."""
    excess = np.sum((counts - expected) ** 2 - noise)
    if excess <= 2 * np.sqrt(2) * noise.sum() * np.linalg.norm(expected) / expected.sum():
        return np.ones(len(counts))
    prior_counts = max(expected @ expected / excess * noise.sum() / expected.sum(), 1)
    return (counts + prior_counts) / (expected + prior_counts)


@dataclass(frozen=True, eq=False)
class Correction:
    """Takes the background's pattern out of blocks of genes."""

    #: Maps x spots: z - 1. Then each map's variance, with the spots weighted by their depth.
    excess: FloatArray
    variance: FloatArray
    bounds: tuple[float, float]
    map_of_gene: IntArray

    def __call__(self, block: Block, genes: IntArray) -> Block:
        indptr, spots, values = kernel_arrays(block)
        corrected = values.copy()
        _divide(indptr, spots, corrected, self.map_of_gene[genes], self.excess, self.variance, *self.bounds)
        return with_values(block, corrected)


@kernel
def _divide(
    indptr: IntArray,
    spots: IntArray,
    values: FloatArray,
    maps: IntArray,
    excess: FloatArray,
    variance: FloatArray,
    least: float,
    most: float,
) -> None:
    for gene in range(len(maps)):
        own, total, along = excess[maps[gene]], 0.0, 0.0
        for entry in range(indptr[gene], indptr[gene + 1]):
            total += values[entry]
            along += values[entry] * own[spots[entry]]
        if total > 0 and variance[maps[gene]] > 0:
            mean = total / len(own)
            share = min(max(along / total / variance[maps[gene]], least / mean), most / mean, 1.0)
            for entry in range(indptr[gene], indptr[gene + 1]):
                values[entry] /= 1 + share * own[spots[entry]]
