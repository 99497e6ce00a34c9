"""Nested grids over a tissue, each twice as coarse as the last, that keep only their occupied parts.

A spot is spread over the corners (nodes) of its cell with tent weights. A coarser tent is exactly a (1/2, 1, 1/2) sum
of finer ones along each axis, so sums at one level give those at all coarser levels.
"""

from dataclasses import dataclass
from functools import cache, reduce
from itertools import product

import numpy as np
from scipy import sparse

from svgenes._runtime.jit import kernel
from svgenes._space.order import stable_order, z_curve_keys
from svgenes._types import BoolArray, FloatArray, IntArray
from svgenes.methods.multiscale._pairs import Pairs, draw_pairs

#: By the number of axes, the steps to a node's neighbours and itself. Kernels compile this faster than a power.
N_STEPS = (1, 3, 9, 27)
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

    def reduction(self, number: int) -> sparse.csr_array:
        """The matrix that turns sums at the next finer level into sums at this one."""
        steps, finer = grid_steps(len(self.axes)), self.levels[number - 1].keys
        children = find(finer, 2 * self.levels[number].keys, packed(steps))
        node, step = np.nonzero(children >= 0)
        weights = 0.5 ** np.abs(steps).sum(axis=1)
        return sparse.csr_array((weights[step], (node, children[node, step])), shape=(len(children), len(finer)))

    def sample_pairs(self, priority: FloatArray) -> list[Pairs]:
        """Per level, spots drawn in proportion to ``priority``, with partners from each adjacent cell and from afar."""
        priority, finest, reach = priority.take(self.order), self.cell.take(self.order), np.zeros(len(priority) + 1)
        np.cumsum(priority, out=reach[1:])
        return [draw_pairs(level, finest, priority, reach) for level in self.levels]


@cache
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
    curve = z_curve_keys(position, _BITS, scale=2.0**spare_bits)
    order = stable_order(curve)
    curve, listed = curve.take(order) >> (n_axes * spare_bits), position.take(order, axis=0)

    cell, levels = np.empty(len(order), np.uint32), []
    for number in range(max(int(np.ceil(np.log2(extent))), 2)):
        is_first = starts_run(curve)
        merged, firsts = np.cumsum(is_first, dtype=np.uint32) - np.uint32(1), np.flatnonzero(is_first)
        curve = curve.take(firsts) >> n_axes
        if number == 0:
            cell[order], starts, ancestors = merged, firsts, np.arange(len(firsts), dtype=np.uint32)
            points = listed.take(starts, axis=0).astype(np.int64)
        else:
            starts, ancestors, points = starts.take(firsts), merged.take(ancestors), points.take(firsts, axis=0) >> 1
        levels.append(Level(length * 2**number, np.append(starts, len(order)), ancestors, *_nodes(points)))
    return Pyramid(position, cell, order, np.asfortranarray(listed), tuple(levels))


def _nodes(cells: IntArray) -> tuple[IntArray, IntArray, IntArray]:
    """A level's ``corners``, ``keys`` and ``neighbors``, from its cells' grid coordinates."""
    lowest, to_corners = packed(cells), packed(grid_steps(cells.shape[1], (0, 1)))
    by_key = stable_order(lowest)
    lowest = lowest.take(by_key)
    keys = np.sort(lowest + to_corners[:, None], axis=None)
    keys = keys[starts_run(keys)]
    places = np.empty_like(by_key)
    places[by_key] = np.arange(len(by_key))
    corners = find(keys, lowest, to_corners).take(places, axis=0)
    neighbors = find(keys, keys, packed(grid_steps(cells.shape[1])), or_own_place=True)
    return corners.view(np.uint32), keys, neighbors.view(np.uint32)


def starts_run(values: IntArray) -> BoolArray:
    """Whether each value differs from the one before."""
    is_first = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_first[1:])
    return is_first


def packed(points: IntArray) -> IntArray:
    """One integer for each row of grid coordinates; adding two of them adds the rows."""
    return reduce(np.add, (axis << (_BITS + 1) * number for number, axis in enumerate(points.T)))


def find(keys: IntArray, wanted: IntArray, steps: IntArray, *, or_own_place: bool = False) -> IntArray:
    """Wanted x steps: the place of their sum among the keys, else -1. The keys and the wanted ones ascend."""
    places = np.empty((len(wanted), len(steps)), np.int32)
    _merge(keys, wanted, steps, or_own_place, places)
    return places


@kernel
def _merge(keys: IntArray, wanted: IntArray, steps: IntArray, or_own_place: bool, places: IntArray) -> None:
    for step in range(len(steps)):
        place, last = np.uint64(0), np.uint64(len(keys) - 1)
        for own in range(len(wanted)):
            key = wanted[own] + steps[step]
            while keys[place] < key and place < last:
                place += np.uint64(1)
            places[own, step] = np.int64(place) if keys[place] == key else own if or_own_place else -1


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
