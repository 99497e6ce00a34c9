"""A gene's sites as a few kinds, for count models in which a site has nothing of its own but its count and its depth.

What such a model computes for a low count is a smooth function of log depth. It is therefore computed at a few depths
alone and interpolated, with an error of about 1e-5. A fit then takes some 100 values per gene, not one for each site.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._stats.blocks import dense_genes, kernel_arrays, with_values
from svgenes._stats.glm import DISPERSION_BOUNDS
from svgenes._stats.split import Split
from svgenes._types import Array, Block, BoolArray, FloatArray, IntArray

#: The step in log depth from node to node, and the number of nodes that each site is interpolated from.
_STEP, _ORDER = 0.4, 6
_LOW_COUNTS = 8


@dataclass(frozen=True, eq=False)
class Depths:
    """The sites' depths, and the nodes that stand for them."""

    of_sites: FloatArray
    nodes: FloatArray
    #: Each site's first node, and Lagrange's weights for that one and the next few.
    first: IntArray
    weights: FloatArray
    #: Those weights as nodes x sites.
    shapes: FloatArray

    @classmethod
    def of(cls, depth: FloatArray) -> "Depths":
        """Take positive depths."""
        place = np.log(depth / depth.min()) / _STEP
        first, around = place.astype(int), np.arange(_ORDER) - (_ORDER // 2 - 1)
        weights = np.column_stack(
            [np.prod([(place - first - b) / (a - b) for b in around if b != a], axis=0) for a in around]
        )
        shapes = np.zeros((first.max() + _ORDER, len(depth)))
        np.put_along_axis(shapes, first + np.arange(_ORDER)[:, None], weights.T, axis=0)
        return cls(depth, depth.min() * np.exp(_STEP * (np.arange(len(shapes)) + around[0])), first, weights, shapes)

    @cached_property
    def single_shapes(self) -> FloatArray:
        """Sites x nodes, in single precision."""
        return self.shapes.T.astype(np.float32, order="C")


@dataclass(frozen=True, eq=False)
class Kinds:
    """The kinds of site of several genes, one gene after another."""

    #: Each gene's number of kinds.
    widths: IntArray
    counts: FloatArray
    depth: FloatArray
    #: The number of sites that a kind stands for. Being a sum of interpolation weights, it can be below zero.
    times: FloatArray

    def __len__(self) -> int:
        return len(self.widths)

    @cached_property
    def starts(self) -> IntArray:
        """Each gene's first kind."""
        return np.cumsum(self.widths) - self.widths

    def each(self, by_gene: Array) -> Array:
        """Repeat each gene's value for its kinds."""
        return np.repeat(by_gene, self.widths)

    def total(self, terms: FloatArray) -> FloatArray:
        """Per gene, the sum over sites."""
        return np.add.reduceat(self.times * terms, self.starts)

    def largest(self, terms: FloatArray) -> FloatArray:
        """Per gene, the highest of some positive terms among the kinds that occur."""
        return np.maximum.reduceat(terms * (self.times > 0.1), self.starts)

    def centred(self, terms: FloatArray) -> FloatArray:
        """Less each gene's mean over sites."""
        return terms - self.each(self.total(terms) / np.add.reduceat(self.times, self.starts))

    def of_genes(self, kept: BoolArray) -> "Kinds":
        """Those of some of the genes."""
        rows = np.repeat(kept, self.widths)
        return Kinds(self.widths[kept], self.counts[rows], self.depth[rows], self.times[rows])

    @cached_property
    def even_means(self) -> FloatArray:
        """The means if each gene's counts are in proportion to depth."""
        return self.depth * self.each(self.total(self.counts) / self.total(self.depth))

    def moment_dispersion(self, mean: FloatArray) -> FloatArray:
        """Per gene, the dispersion that accounts for the squared residuals."""
        excess, dispersion = (self.counts - mean) ** 2 - mean, np.zeros(len(self))
        for _ in range(2):  # The first estimate rests on the deepest spots; the second's weights even that out.
            weight = (1 + self.each(dispersion) * mean) ** -2
            dispersion = np.clip(self.total(weight * excess) / self.total(weight * mean**2), *DISPERSION_BOUNDS)
        return dispersion


@dataclass(frozen=True, eq=False)
class Sorting:
    """Which kind each site of each gene is of."""

    kinds: Kinds
    depths: Depths
    block: Block
    #: For each non-zero, its own kind; or, as ``-1 - kind``, the first of those that it is interpolated from.
    places: IntArray | None

    @classmethod
    def of(cls, block: Block, depths: Depths) -> "Sorting":
        """Take counts as sites x genes."""
        totals = depths.shapes.sum(axis=1)
        *kinds, places = _sort(
            *kernel_arrays(block), depths.of_sites, depths.nodes, depths.first, depths.weights, totals
        )
        return cls(Kinds(*kinds), depths, block, places)

    @classmethod
    def site_by_site(cls, block: Block, depths: Depths) -> "Sorting":
        """Make every site a kind of its own, for a model with covariates."""
        (n_sites, n_genes), counts = block.shape, dense_genes(block).ravel()
        kinds = Kinds(np.full(n_genes, n_sites), counts, np.tile(depths.of_sites, n_genes), np.ones(len(counts)))
        return cls(kinds, depths, block, None)

    def spread(self, values: FloatArray) -> Split:
        """From one value for each kind to genes x sites."""
        depths = self.depths
        if self.places is None:
            return Split.of_dense(values.reshape(len(self.kinds), -1), depths.shapes)
        at_zero = values[self.kinds.starts[:, None] + np.arange(len(depths.nodes))]
        starts, sites, _ = kernel_arrays(self.block)
        excess = _excess_over_zero(starts, sites, self.places, values, self.kinds.starts, depths.first, depths.weights)
        return Split(with_values(self.block, excess), at_zero, depths.shapes)

    def fill(self, columns: FloatArray, values: FloatArray, genes: IntArray, cases: IntArray) -> None:
        """From cases x kinds, set the first of sites x columns in single precision: each to one gene in one case."""
        depths, (starts, sites, _) = self.depths, kernel_arrays(self.block)
        at_zero = values[cases, self.kinds.starts[genes] + np.arange(len(depths.nodes))[:, None]]
        np.matmul(depths.single_shapes, at_zero.astype(np.float32), out=columns[:, : len(genes)])
        _fill_nonzeros(starts, sites, self.places, values, genes, cases, depths.weights, columns)


@kernel
def _fill_nonzeros(
    starts: IntArray,
    sites: IntArray,
    places: IntArray,
    values: FloatArray,
    genes: IntArray,
    cases: IntArray,
    weights: FloatArray,
    columns: FloatArray,
) -> None:
    for column in range(len(genes)):
        case = np.uint64(cases[column])
        for entry in range(starts[genes[column]], starts[genes[column] + 1]):
            site, place = sites[entry], places[entry]
            total = values[case, np.uint64(place)] if place >= 0 else 0.0
            if place < 0:
                for k in range(_ORDER):
                    total += weights[site, k] * values[case, np.uint64(k - 1 - place)]
            columns[site, column] = total


@kernel
def _sort(
    starts: IntArray,
    sites: IntArray,
    values: FloatArray,
    site_depths: FloatArray,
    nodes: FloatArray,
    first: IntArray,
    weights: FloatArray,
    totals: FloatArray,
) -> tuple[IntArray, FloatArray, FloatArray, FloatArray, IntArray]:
    """Zero, and each low count that occurs more often than there are nodes, has a kind at every node."""
    n_genes, n_nodes = len(starts) - 1, len(nodes)
    widths, places = np.empty(n_genes, np.int64), np.empty(len(values), np.int64)
    room = len(values) + n_genes * n_nodes
    counts, depth, times = np.empty(room), np.empty(room), np.empty(room)
    seen, offsets, end = np.empty(_LOW_COUNTS, np.int64), np.empty(_LOW_COUNTS, np.int64), 0
    for gene in range(n_genes):
        for count in range(_LOW_COUNTS):
            seen[count] = 0
        for entry in range(starts[gene], starts[gene + 1]):
            seen[_low(values[entry])] += 1
        for count in range(_LOW_COUNTS):
            offsets[count] = end
            if count == 0 or seen[count] > n_nodes:
                for node in range(n_nodes):
                    counts[end], depth[end], times[end] = count, nodes[node], 0 if count else totals[node]
                    end += 1
        for entry in range(starts[gene], starts[gene + 1]):
            site, count = sites[entry], _low(values[entry])
            for k in range(_ORDER):
                times[offsets[0] + first[site] + k] -= weights[site, k]
            if count and seen[count] > n_nodes:
                places[entry] = -1 - offsets[count] - first[site]
                for k in range(_ORDER):
                    times[offsets[count] + first[site] + k] += weights[site, k]
            else:
                places[entry], counts[end], depth[end], times[end] = end, values[entry], site_depths[site], 1
                end += 1
        widths[gene] = end - offsets[0]
    return widths, counts[:end], depth[:end], times[:end], places


@kernel(inline=True)
def _low(value: float) -> int:
    """A low, whole count itself; else zero."""
    return int(value) if 0 < value < _LOW_COUNTS and value == int(value) else 0


@kernel
def _excess_over_zero(
    starts: IntArray,
    sites: IntArray,
    places: IntArray,
    values: FloatArray,
    zeros: IntArray,
    first: IntArray,
    weights: FloatArray,
) -> FloatArray:
    excess = np.empty(len(places))
    for gene in range(len(zeros)):
        for entry in range(starts[gene], starts[gene + 1]):
            site, place = sites[entry], places[entry]
            total = values[np.uint64(place)] if place >= 0 else 0.0
            for k in range(_ORDER):
                own = values[np.uint64(k - 1 - place)] if place < 0 else 0.0
                total += weights[site, k] * (own - values[np.uint64(zeros[gene] + first[site] + k)])
            excess[entry] = total
    return excess
