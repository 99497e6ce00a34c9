"""Summing sparse genes onto every level of a pyramid, at a cost that follows their non-zeros."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from svgenes._runtime.intrinsics import prefetch
from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray, IntArray
from svgenes.methods.multiscale._pyramid import Pyramid, child_weight, tent, within_cell
from svgenes.methods.multiscale._pyramid_traces import LevelMoments

# Sweeping this many nodes costs as much as visiting one non-zero.
_NODES_PER_ENTRY = 16
# With more spots than this, what a gene touches is no longer in the CPU's cache.
_CACHED_SPOTS = 400_000


@dataclass(frozen=True, eq=False)
class NodeMetric:
    """How the nodes of all levels are weighted and centred."""

    weights: FloatArray
    #: Covariates x nodes: the loadings times the weights.
    weighted_loadings: FloatArray
    #: Levels x covariates x covariates: the loadings' weighted products.
    overlap: FloatArray

    @classmethod
    def of(cls, levels: Sequence[LevelMoments]) -> "NodeMetric":
        pulls = [level.loadings.T * level.node_weights for level in levels]
        return cls(
            np.concatenate([level.node_weights for level in levels]),
            np.ascontiguousarray(np.concatenate(pulls, axis=1)),
            np.array([weighted_loadings @ level.loadings for weighted_loadings, level in zip(pulls, levels)]),
        )


@dataclass(frozen=True, eq=False)
class FlatPyramid:
    """A pyramid whose cells and nodes are numbered through all levels."""

    position: FloatArray
    cell: IntArray
    ancestors: IntArray
    corners: IntArray
    #: Per node above the finest level; a missing child is one past the last node.
    children: IntArray
    node_starts: IntArray

    @classmethod
    def of(cls, pyramid: Pyramid) -> "FlatPyramid":
        levels = pyramid.levels
        node_starts = np.cumsum([0, *(len(level.keys) for level in levels)])
        cell_starts = np.cumsum([0, *(len(level.corners) for level in levels)])
        below = map(pyramid.children, range(1, len(levels)))
        children = [np.where(nodes < 0, node_starts[-1], nodes + start) for nodes, start in zip(below, node_starts)]
        return cls(
            pyramid.position,
            pyramid.cell,
            np.array([level.ancestors + np.uint32(start) for level, start in zip(levels, cell_starts)]),
            np.concatenate([level.corners + np.uint32(start) for level, start in zip(levels, node_starts)]),
            np.concatenate(children).astype(np.uint32, order="C"),
            node_starts.astype(np.uint64),
        )

    def energies(
        self, indptr: IntArray, spots: IntArray, values: FloatArray, coefficients: FloatArray, metric: NodeMetric
    ) -> FloatArray:
        """Genes x levels: the weighted sum of squares of (F' values - loadings @ coefficients) over the nodes."""
        axes = tuple(range(self.position.shape[1]))
        energies = np.einsum("lgk,gk->gl", coefficients @ metric.overlap, coefficients, order="C")
        _add_energies(
            indptr, spots, values, coefficients, self.position, self.cell, self.ancestors, self.corners, self.children,
            self.node_starts, metric.weights, metric.weighted_loadings, axes, np.zeros(len(metric.weights) + 1),
            energies,
        )  # fmt: skip
        return energies


@kernel(inline=True)
def _look_ahead(
    spots: IntArray,
    entry: int,
    stop: int,
    position: FloatArray,
    cell: IntArray,
    corners: IntArray,
    n_axes: int,
    sums: FloatArray,
) -> None:
    """A spot leads to its cell, that to its corners and those to their sums: ask for each before it is needed."""
    last = stop - np.uint64(1)
    spot = spots[min(entry + np.uint64(96), last)]
    prefetch(position, spot * n_axes)
    prefetch(cell, spot)
    prefetch(corners, cell[spots[min(entry + np.uint64(32), last)]] << n_axes)
    own = cell[spots[min(entry + np.uint64(12), last)]]
    for corner in range(0, 1 << n_axes, 2):
        prefetch(sums, corners[own, corner])


@kernel
def _add_energies(
    indptr: IntArray,
    spots: IntArray,
    values: FloatArray,
    coefficients: FloatArray,
    position: FloatArray,
    cell: IntArray,
    ancestors: IntArray,
    corners: IntArray,
    children: IntArray,
    node_starts: IntArray,
    weights: FloatArray,
    weighted_loadings: FloatArray,
    axes: tuple[int, ...],
    sums: FloatArray,
    energies: FloatArray,
) -> None:
    """Fine levels visit only the nodes that a gene touches; once that is most of them, whole levels are swept."""
    n_levels, n_covariates, is_large = energies.shape[1], len(weighted_loadings), len(cell) > _CACHED_SPOTS
    for gene in range(len(energies)):
        start, stop, scale, sweeping = indptr[gene], indptr[gene + 1], 1.0, False
        for level in range(n_levels):
            first, last = node_starts[level], node_starts[level + 1]
            if not sweeping:
                for entry in range(start, stop):
                    if is_large and level == 0:
                        _look_ahead(spots, entry, stop, position, cell, corners, len(axes), sums)
                    spot, value = spots[entry], values[entry]
                    own = ancestors[level, cell[spot]] if level else cell[spot]
                    x, y, z = within_cell(position, spot, scale, len(axes))
                    # Corners that differ along the first axis are consecutive nodes.
                    for corner in range(0, 1 << len(axes), 2):
                        left, edge = np.uint64(corners[own, corner]), value * tent(0.0, y, z, corner)
                        sums[left] += edge * (1 - x)
                        sums[left + np.uint64(1)] += edge * x
                scale /= 2
                sweeping = last - first <= _NODES_PER_ENTRY * (stop - start)
            energy, mean = 0.0, 2 * coefficients[gene, 0]
            if sweeping:
                for node in range(last, node_starts[min(level + 2, n_levels)]):
                    total, below = 0.0, children[node - node_starts[1]]
                    for step in range(3 ** len(axes)):
                        total += child_weight(step, len(axes)) * sums[below[step]]
                    sums[node] = total
                for k in range(1, n_covariates):
                    along = 0.0
                    for node in range(first, last):
                        along += weighted_loadings[k, node] * sums[node]
                    energy -= 2 * coefficients[gene, k] * along
                for node in range(first, last):
                    energy += sums[node] * (weights[node] * sums[node] - mean * weighted_loadings[0, node])
                    sums[node] = 0.0
            else:
                for entry in range(start, stop):
                    own = ancestors[level, cell[spots[entry]]]
                    for corner in range(1 << len(axes)):
                        node = corners[own, corner]
                        total, expected = sums[node], mean * weighted_loadings[0, node]
                        for k in range(1, n_covariates):
                            expected += 2 * coefficients[gene, k] * weighted_loadings[k, node]
                        energy += total * (weights[node] * total - expected)
                        sums[node] = 0.0
            energies[gene, level] += energy
