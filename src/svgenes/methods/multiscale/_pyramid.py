"""Nested grids over a tissue, each twice as coarse as the last, that keep only their occupied parts.

A spot is spread over the corners (nodes) of its cell with tent weights. A coarser tent is exactly a (1/2, 1, 1/2) sum
of finer ones along each axis, so sums at one level give those at all coarser levels.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import sparse

from svgenes._runtime.jit import kernel
from svgenes._space.frame import GOLDEN
from svgenes._space.order import z_curve_keys
from svgenes._types import FloatArray, IntArray

_BITS = 20
# Keeps the spots of a lattice off the cells' borders, where rounding would decide their cell.
_MARGIN = 0.2731


@dataclass(frozen=True, eq=False)
class Level:
    """One grid. Its cells follow a Z curve."""

    #: The distance between nodes, in the coordinates' unit.
    length: float
    #: Per cell, where its spots start in the pyramid's ``order``; then the end.
    starts: IntArray
    #: Per cell of the finest level, the cell of this one that holds it.
    ancestors: IntArray
    #: Cells x 2**axes nodes.
    corners: IntArray
    #: The nodes' packed grid coordinates, ascending.
    keys: IntArray
    #: Nodes x 3**axes: the nodes around each, with itself in place of those that are missing.
    neighbors: IntArray

    def matrix(self, cell: IntArray, features: FloatArray) -> sparse.csr_array:
        """Spots x nodes, from each spot's values on the corners of its cell."""
        indptr = np.arange(0, features.size + 1, features.shape[1], dtype=np.int32)
        nodes = self.corners.take(cell, axis=0).ravel().view(np.int32)
        return sparse.csr_array((features.ravel(), nodes, indptr), shape=(len(cell), len(self.keys)))


@dataclass(frozen=True, eq=False)
class Pairs:
    """Ordered pairs of distinct spots, whose weighted sum estimates a sum over all such pairs."""

    #: Pairs x 2: the spots' places in the pyramid's ``order``, and their cells.
    places: IntArray
    cells: IntArray
    weight: FloatArray


@dataclass(frozen=True, eq=False)
class Pyramid:
    """The levels, finest first, in a frame that turns with the tissue."""

    #: Spots x axes, in units of the finest level's length.
    position: FloatArray
    #: Each spot's cell at the finest level.
    cell: IntArray
    #: The spots in an order in which every cell of every level is one run.
    order: IntArray
    #: ``position[order]``, stored axis by axis.
    listed: FloatArray
    levels: tuple[Level, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        """Kernels take this tuple because its length is known at compilation, which unrolls their loops."""
        return tuple(range(self.position.shape[1]))

    def tents(self, number: int) -> tuple[IntArray, FloatArray]:
        """Each spot's cell at a level, and spots x 2**axes weights on that cell's corners."""
        n_spots, n_axes = self.position.shape
        cell, weights = np.empty(n_spots, np.uint32), np.empty((n_spots, 1 << n_axes))
        _tents(self.position, 0.5**number, self.cell, self.levels[number].ancestors, self.axes, cell, weights)
        return cell, weights

    def children(self, number: int) -> IntArray:
        """Nodes x 3**axes: the nodes of the next finer level under each tent, or -1."""
        steps = _packed(grid_steps(len(self.axes)))
        return _find(self.levels[number - 1].keys, 2 * self.levels[number].keys + steps[:, None]).T

    def reduction(self, number: int) -> sparse.csr_array:
        """The matrix that turns sums at the next finer level into sums at this one."""
        children = self.children(number)
        node, step = np.nonzero(children >= 0)
        shape = len(children), len(self.levels[number - 1].keys)
        return sparse.csr_array((child_weight.py_func(step, len(self.axes)), (node, children[node, step])), shape=shape)

    def sample_pairs(self, priority: FloatArray) -> list[Pairs]:
        """Per level, spots drawn in proportion to ``priority``, with partners from each adjacent cell and from afar."""
        priority, finest = priority[self.order], self.cell[self.order]
        reach = np.r_[0, np.cumsum(priority)]
        return [self._sample_pairs(level, finest, priority, reach) for level in self.levels]

    def _sample_pairs(self, level: Level, finest: IntArray, priority: FloatArray, reach: FloatArray) -> Pairs:
        # Spots that have few others in their cell differ more from each other.
        n_first = 1024 if len(self.order) < 3 * len(level.corners) else 384
        n_draws, n_axes = 2, len(self.axes)

        def draw(at: FloatArray) -> IntArray:
            return np.minimum(np.searchsorted(reach, at, "right"), len(self.order)) - 1

        first = draw((np.arange(n_first) + GOLDEN) * reach[-1] / n_first)
        own = level.ancestors[finest[first]]
        cell_at = np.full(len(level.keys) + 1, -1)
        cell_at[level.corners[:, 0]] = np.arange(len(level.corners))
        near = cell_at[_find(level.keys, level.keys[level.corners[own, 0]] + _packed(grid_steps(n_axes))[:, None])]
        # Strata x first spots; the last stratum is the whole tissue.
        low = np.r_[reach[level.starts[near]], np.zeros((1, n_first))]
        mass = np.r_[np.where(near < 0, 0, reach[level.starts[near + 1]] - low[:-1]), np.full((1, n_first), reach[-1])]
        stratum, index = np.nonzero(mass > 0)
        phase = np.arange(1, len(index) + 1) * GOLDEN % 1
        second = draw(low[stratum, index] + mass[stratum, index] * (np.arange(n_draws)[:, None] + phase) / n_draws)

        is_adjacent = (near[:, index[-n_first:]][:, None] == level.ancestors[finest[second[:, -n_first:]]]).any(0)
        kept = (second != first[index]) & (priority[second] > 0)
        kept[:, -n_first:] &= ~is_adjacent
        column = np.nonzero(kept)[1]
        first, second = first[index[column]], second[kept]
        share = mass[stratum, index][column] * reach[-1] / (n_first * n_draws)
        places = np.column_stack([first, second]).astype(np.uint32)
        return Pairs(places, level.ancestors[finest[places]], share / (priority[first] * priority[second]))


def grid_steps(n_axes: int, steps: tuple[int, ...] = (-1, 0, 1)) -> IntArray:
    """Every combination of steps along the axes, the first axis changing fastest."""
    return np.array(list(product(steps, repeat=n_axes)))[:, ::-1]


def build_pyramid(frame: FloatArray, length: float) -> Pyramid:
    """Lay grids over coordinates that start at 0, from nodes ``length`` apart until two cells span the tissue."""
    n_axes = frame.shape[1]
    length = max(length, frame.max() / 2 ** (_BITS - 1))
    position = frame / length + _MARGIN
    extent = position.max()
    spare_bits = _BITS - int(extent).bit_length()
    curve = z_curve_keys(position * 2.0**spare_bits, _BITS)
    order = np.argsort(curve).astype(np.uint32)
    curve, listed = curve[order] >> (n_axes * spare_bits), position.take(order, axis=0)

    starts, ancestors = np.arange(len(order)), np.empty(0, np.uint32)
    cell, levels = np.empty(len(order), np.uint32), []
    for number in range(max(int(np.ceil(np.log2(extent))), 2)):
        is_first = np.r_[True, curve[1:] != curve[:-1]]
        merged = np.cumsum(is_first, dtype=np.uint32) - np.uint32(1)
        starts, curve = starts[is_first], curve[is_first] >> n_axes
        if number == 0:
            cell[order], ancestors = merged, np.arange(len(starts), dtype=np.uint32)
        else:
            ancestors = merged[ancestors]
        lowest = _packed(listed.take(starts, axis=0).astype(np.int64) >> number)
        keys, corners = np.unique(lowest[:, None] + _packed(grid_steps(n_axes, (0, 1))), return_inverse=True)
        around = _find(keys, keys + _packed(grid_steps(n_axes))[:, None])
        neighbors = np.where(around < 0, np.arange(len(keys)), around).T.astype(np.uint32, order="C")
        corners = corners.reshape(len(starts), -1).astype(np.uint32)
        levels.append(Level(length * 2**number, np.r_[starts, len(order)], ancestors, corners, keys, neighbors))
    return Pyramid(position, cell, order, np.asfortranarray(listed), tuple(levels))


def _packed(points: IntArray) -> IntArray:
    """One integer for each row of grid coordinates; adding two of them adds the rows."""
    return points @ (1 << (_BITS + 1) * np.arange(points.shape[1]))


def _find(keys: IntArray, wanted: IntArray) -> IntArray:
    """The place of each wanted key among the ascending keys, or -1."""
    place = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[place] == wanted, place, -1)


@kernel(inline=True)
def within_cell(position: FloatArray, spot: int, scale: float, n_axes: int) -> tuple[float, float, float]:
    """How far a spot lies across its cell along each axis."""
    x, y = position[spot, 0] * scale, position[spot, 1] * scale
    z = position[spot, 2] * scale if n_axes == 3 else 0.0
    return x - np.floor(x), y - np.floor(y), z - np.floor(z)


@kernel(inline=True)
def tent(x: float, y: float, z: float, corner: int) -> float:
    """The weight of a place in a cell on one of its corners."""
    return (x if corner & 1 else 1 - x) * (y if corner & 2 else 1 - y) * (z if corner & 4 else 1 - z)


@kernel(inline=True)
def child_weight(step: int, n_axes: int) -> float:
    """The weight in a tent of the finer one at this row of :func:`grid_steps`."""
    return (1 + step % 3 % 2) * (1 + step // 3 % 3 % 2) * (1 + step // 9 % 2) / (1 << n_axes)


@kernel
def _tents(
    position: FloatArray,
    scale: float,
    finest_cell: IntArray,
    ancestors: IntArray,
    axes: tuple[int, ...],
    cell: IntArray,
    weights: FloatArray,
) -> None:
    for spot in range(len(position)):
        cell[spot] = ancestors[finest_cell[spot]]
        x, y, z = within_cell(position, spot, scale, len(axes))
        for corner in range(1 << len(axes)):
            weights[spot, corner] = tent(x, y, z, corner)
