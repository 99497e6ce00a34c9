"""Summing sparse genes onto every level of a pyramid, at a cost that follows their non-zeros.

Each row of nodes is filled up to whole strips of eight. A coarser level then follows from a finer one by adding strips,
which takes two fifths off the time of a small section.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from svgenes._runtime.intrinsics import add_scaled, prefetch
from svgenes._runtime.jit import kernel
from svgenes._runtime.memory import aligned_zeros
from svgenes._stats.blocks import kernel_arrays
from svgenes._types import FloatArray, IntArray
from svgenes.methods.multiscale._pyramid import (
    N_STEPS,
    Pyramid,
    find,
    grid_steps,
    packed,
    starts_run,
    tent,
    within_cell,
)
from svgenes.methods.multiscale._pyramid_traces import LevelMoments
from svgenes.methods.multiscale._residuals import Residuals

_STRIP = 8
# Sweeping this many nodes costs as much as visiting one non-zero that is in the cache; else four times as many.
_NODES_PER_ENTRY = 32
# With more spots than this, what a gene touches is no longer in the CPU's cache.
_CACHED_SPOTS = 400_000
_AHEAD = 12


@dataclass(frozen=True, eq=False)
class NodeMetric:
    """How the nodes of all levels are weighted and centred."""

    weights: FloatArray
    #: Covariates x nodes.
    loadings: FloatArray
    #: Levels x covariates x covariates: the loadings' weighted products.
    overlap: FloatArray


@dataclass(frozen=True, eq=False)
class FlatPyramid:
    """A pyramid whose cells and nodes are numbered through all levels."""

    position: FloatArray
    cell: IntArray
    ancestors: IntArray
    #: Per cell, the corners with the lower first coordinate. Their partners are the next nodes.
    corners: IntArray
    #: Per half of a strip above the finest level, where the finer strips under it start; a missing one is all zeros.
    children: IntArray
    node_starts: IntArray
    #: The numbers of the levels' own nodes among these.
    places: IntArray

    @classmethod
    def of(cls, pyramid: Pyramid) -> "FlatPyramid":
        levels, places, strips, node_starts = pyramid.levels, [], [], [0]
        for level in levels:
            strip = level.keys // _STRIP
            is_first = starts_run(strip)
            places.append(((is_first.cumsum() - 1) * _STRIP + level.keys % _STRIP + node_starts[-1]).astype(np.uint32))
            strips.append(strip[is_first])
            node_starts.append(node_starts[-1] + _STRIP * len(strips[-1]))
        rows = packed(grid_steps(len(pyramid.axes))[1::3]) // _STRIP
        below = (find(fine, (2 * own[:, None] + [0, 1]).ravel(), rows) for fine, own in zip(strips, strips[1:]))
        children = [np.where(own < 0, node_starts[-1], own * _STRIP + start) for own, start in zip(below, node_starts)]
        cell_starts = np.cumsum([0, *(len(level.corners) for level in levels)])
        return cls(
            pyramid.position,
            pyramid.cell,
            np.array([level.ancestors + np.uint32(start) for level, start in zip(levels, cell_starts)]),
            np.concatenate([own.take(level.corners[:, ::2]) for level, own in zip(levels, places)]),
            np.concatenate(children).astype(np.uint32, order="C"),
            np.array(node_starts, np.uint64),
            np.concatenate(places, dtype=np.intp),
        )

    def metric(self, levels: Sequence[LevelMoments]) -> NodeMetric:
        """The levels' weights and loadings on these nodes."""
        n_nodes = int(self.node_starts[-1])
        weights, loadings = aligned_zeros((n_nodes,)), aligned_zeros((levels[0].loadings.shape[1], n_nodes))
        weights[self.places] = np.concatenate([level.node_weights for level in levels])
        loadings[:, self.places] = np.concatenate([level.loadings for level in levels]).T
        return NodeMetric(weights, loadings, np.array([level.overlap for level in levels]))

    def energies(self, residuals: Residuals, metric: NodeMetric) -> FloatArray:
        """Genes x levels: the weighted sum of squares of F' r over the nodes."""
        axes, coefficients = tuple(range(self.position.shape[1])), residuals.coefficients
        energies = np.einsum("lgk,gk->gl", coefficients @ metric.overlap, coefficients, order="C")
        sums, rows = aligned_zeros((len(metric.weights) + _STRIP,)), aligned_zeros((_STRIP * (len(self.children) + 1),))
        _energies(
            *kernel_arrays(residuals.block), residuals.genes, residuals.weights, coefficients, self.position, self.cell,
            self.ancestors, self.corners, self.children, self.node_starts, metric.weights, metric.loadings, axes, sums,
            rows[_STRIP:], rows[_STRIP - 1 :], energies,
        )  # fmt: skip
        return energies


@kernel
def _energies(
    indptr: IntArray,
    spots: IntArray,
    data: FloatArray,
    genes: IntArray,
    spot_weights: FloatArray,
    coefficients: FloatArray,
    position: FloatArray,
    cell: IntArray,
    ancestors: IntArray,
    corners: IntArray,
    children: IntArray,
    node_starts: IntArray,
    weights: FloatArray,
    loadings: FloatArray,
    axes: tuple[int, ...],
    sums: FloatArray,
    rows: FloatArray,
    before: FloatArray,
    energies: FloatArray,
) -> None:
    """Fine levels visit only the nodes that a gene touches; once that is many of them, whole levels are swept.

    ``energies`` starts as that of the fitted part alone. ``before`` is ``rows`` from one place earlier: given one
    array, the compiler would carry a value from step to step, and could not use vectors.
    """
    n_levels, one, two = energies.shape[1], np.uint64(1), np.uint64(2)
    is_large = len(cell) > _CACHED_SPOTS
    nodes_per_entry = _NODES_PER_ENTRY * (4 if is_large else 1)
    for row in range(len(genes)):
        start, stop, scale, sweeping = indptr[genes[row]], indptr[genes[row] + 1], 1.0, False
        for level in range(n_levels):
            first, last, energy = node_starts[level], node_starts[level + 1], 0.0
            if not sweeping:
                for entry in range(start, stop):
                    if is_large and entry + np.uint64(4 * _AHEAD) < stop:
                        # A spot leads to its cell, that to its corners and those to their sums. Asking for each before
                        # it is needed halves the time.
                        far = spots[entry + np.uint64(4 * _AHEAD)]
                        prefetch(position, far * len(axes))
                        prefetch(spot_weights, far)
                        prefetch(cell, far)
                        if level == 0:
                            prefetch(corners, cell[spots[entry + np.uint64(2 * _AHEAD)]] << len(axes) - 1)
                            for pair in range(1 << len(axes) - 1):
                                prefetch(sums, corners[cell[spots[entry + np.uint64(_AHEAD)]], pair])
                    spot = spots[entry]
                    own, value = ancestors[level, cell[spot]] if level else cell[spot], data[entry] * spot_weights[spot]
                    x, y, z = within_cell(position, spot, scale, len(axes))
                    for pair in range(1 << len(axes) - 1):
                        left, edge = np.uint64(corners[own, pair]), value * tent(0.0, y, z, 2 * pair)
                        sums[left] += edge - edge * x
                        sums[left + one] += edge * x
                scale /= 2
                sweeping = last - first <= nodes_per_entry * np.int64(stop - start)
                if not sweeping:
                    for entry in range(start, stop):
                        own = ancestors[level, cell[spots[entry]]]
                        for corner in range(1 << len(axes)):
                            touched, fitted = np.uint64(corners[own, corner >> 1] + (corner & 1)), 0.0
                            for k in range(len(loadings)):
                                fitted += coefficients[row, k] * loadings[k, touched]
                            energy += weights[touched] * sums[touched] * (sums[touched] - 2 * fitted)
                            sums[touched] = 0.0
                    energies[row, level] += energy
                    continue
                for k in range(1, len(loadings)):
                    coefficient = coefficients[row, k]
                    for node in range(first, last):
                        sums[node] -= coefficient * loadings[k, node]
            if level + 1 < n_levels:
                # Add up the finer rows under each coarser one, and then the neighbours along it.
                n_coarser, offset = node_starts[level + 2] - last, (last - node_starts[1]) // np.uint64(_STRIP // 2)
                for half in range(n_coarser // np.uint64(_STRIP // 2)):
                    at = half * _STRIP
                    for lane in range(_STRIP):
                        rows[np.uint64(at + lane)] = 0.0
                    for step in range(N_STEPS[len(axes) - 1]):
                        weight = (1 + step % 3 % 2) * (1 + step // 3 % 2) / (1 << len(axes))
                        add_scaled(rows, at, weight, sums, children[offset + half, step], _STRIP)
                for node in range(n_coarser):
                    sums[last + node] = before[two * node] + 2 * rows[two * node] + rows[two * node + one]
            mean = coefficients[row, 0]
            for node in range(first, last):
                centred, sums[node] = sums[node] - mean * loadings[0, node], 0.0
                energy += weights[node] * centred * centred
            energies[row, level] = energy
