"""The loops behind a level's traces, cell by cell over spots in the pyramid's order.

A spot's features are never stored: they follow from its ``position`` times ``scale``, and its ``factors`` if there are
any. ``axes`` is a tuple, so loops over corners have a length known at compilation and are unrolled.
``basis`` is None if Q is only its ``constant``; the code for arguments that are None is never compiled.
"""

from functools import cache
from typing import Any

import numpy as np

from svgenes._runtime.intrinsics import registers
from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray, IntArray
from svgenes.methods.multiscale._pyramid import N_STEPS, grid_steps, tent, within_cell


@kernel(inline=True)
def _features(
    position: FloatArray, scale: float, factors: FloatArray | None, spot: int, axes: tuple[int, ...], found: Any
) -> None:
    x, y, z = within_cell(position, spot, scale, len(axes))
    for corner in range(1 << len(axes)):
        found[corner] = tent(x, y, z, corner)
        if factors is not None:
            found[corner] *= factors[corner, spot]


@kernel(inline=True)
def _place(corner: int) -> int:
    """A corner's distance from the lowest one, in columns of a stencil."""
    return (corner & 1) + 3 * (corner >> 1 & 1) + 9 * (corner >> 2)


@kernel
def gram(
    starts: IntArray,
    corners: IntArray,
    position: FloatArray,
    scale: float,
    factors: FloatArray | None,
    axes: tuple[int, ...],
    constant: float,
    basis: FloatArray | None,
    weights: FloatArray,
    stencil: FloatArray,
    mixed: FloatArray,
) -> None:
    """Add F' diag(weights) F to ``stencil``, and F' diag(weights) Q to ``mixed``."""
    n_corners, centre = 1 << len(axes), N_STEPS[len(axes)] // 2
    f, sums, products = registers(8), registers(8), registers(64)
    for cell in range(len(corners)):
        for a in range(n_corners):
            sums[a] = 0.0
            for b in range(n_corners):
                products[8 * a + b] = 0.0
        for spot in range(starts[cell], starts[cell + 1]):
            _features(position, scale, factors, spot, axes, f)
            for a in range(n_corners):
                weighted = weights[spot] * f[a]
                sums[a] += weighted
                for b in range(n_corners):
                    if b <= a:
                        products[8 * a + b] += weighted * f[b]
                if basis is not None:
                    for k in range(1, basis.shape[1]):
                        mixed[corners[cell, a], k] += weighted * basis[spot, k]
        for a in range(n_corners):
            node = corners[cell, a]
            mixed[node, 0] += constant * sums[a]
            for b in range(n_corners):
                stencil[node, centre + _place(b) - _place(a)] += products[8 * a + b if b <= a else 8 * b + a]


@kernel
def diagonal(
    starts: IntArray,
    corners: IntArray,
    position: FloatArray,
    scale: float,
    factors: FloatArray | None,
    axes: tuple[int, ...],
    constant: float,
    basis: FloatArray | None,
    node_weights: FloatArray,
    weighted_loadings: FloatArray,
    overlap: FloatArray,
    variance: FloatArray,
    found: FloatArray,
    shift: FloatArray,
) -> tuple[float, float, float, float, float]:
    """Fill in d = K_ii, and ``shift`` (covariates x spots), by which K_ij = f_i . f_j - shift_i . Q_j - Q_i . shift_j.

    Return the sums of d v, its square and its cube, d v h and d v**2.
    """
    trace = squares = cubes = leveraged = response = 0.0
    n_corners, offset = 1 << len(axes), overlap[0, 0] * constant
    f, weights, pulls = registers(8), registers(8), registers(8)
    for cell in range(len(corners)):
        for a in range(n_corners):
            weights[a], pulls[a] = node_weights[corners[cell, a]], weighted_loadings[corners[cell, a], 0]
        for spot in range(starts[cell], starts[cell + 1]):
            _features(position, scale, factors, spot, axes, f)
            own, along, further_squares = 0.0, -0.5 * offset, 0.0
            for a in range(n_corners):
                own += weights[a] * f[a] * f[a]
                along += pulls[a] * f[a]
            if basis is not None:
                for k in range(1, basis.shape[1]):
                    further = 0.0
                    for other in range(basis.shape[1]):
                        further -= 0.5 * overlap[k, other] * basis[spot, other]
                    for a in range(n_corners):
                        further += f[a] * weighted_loadings[corners[cell, a], k]
                    shift[k, spot] = further
                    along -= 0.5 * overlap[0, k] * basis[spot, k]
                    own -= 2 * further * basis[spot, k]
                    further_squares += basis[spot, k] * basis[spot, k]
            own -= 2 * along * constant
            found[spot], shift[0, spot] = own, along
            own *= variance[spot]
            trace, squares, cubes = trace + own, squares + own * own, cubes + own * own * own
            response += own * variance[spot]
            if basis is not None:
                leveraged += own * variance[spot] * further_squares
    return trace, squares, cubes, leveraged + response * constant * constant, response


@kernel(strict=True)
def weigh_and_multiply(
    neighbors: IntArray,
    root: FloatArray,
    b: FloatArray,
    axes: tuple[int, ...],
    stencil: FloatArray,
    product: FloatArray,
) -> None:
    """Scale a stencil's rows and columns by ``root``, and multiply it by ``b``."""
    for node in range(len(stencil)):
        for step in range(N_STEPS[len(axes)]):
            stencil[node, step] *= root[node] * root[neighbors[node, step]]
        for k in range(b.shape[1]):
            total = 0.0
            for step in range(N_STEPS[len(axes)]):
                total += stencil[node, step] * b[neighbors[node, step], k]
            product[node, k] = total


def trace_of_cube(neighbors: IntArray, stencil: FloatArray, axes: tuple[int, ...]) -> float:
    """Of a symmetric stencil."""
    return _sum_triangles(neighbors, stencil, _triangles(len(axes)))


@cache
def _triangles(n_axes: int) -> IntArray:
    """Columns (a, b, c) of a stencil whose steps have a + b = c and never go back, and the orders of their 3 nodes."""
    steps, centre = grid_steps(n_axes), 3**n_axes // 2
    a, b = np.nonzero((np.abs(steps[centre:, None] + steps[centre:]) <= 1).all(axis=2))
    n_orders = np.array([1, 3, 6])[np.sign(a) + np.sign(b)]
    return np.column_stack([centre + a, centre + b, centre + a + b, n_orders]).astype(np.uint32)


@kernel(strict=True)
def _sum_triangles(neighbors: IntArray, stencil: FloatArray, triangles: IntArray) -> float:
    total = 0.0
    for node in range(len(stencil)):
        own = 0.0
        for row in range(len(triangles)):
            a, b, c, n_orders = triangles[row, 0], triangles[row, 1], triangles[row, 2], triangles[row, 3]
            own += n_orders * stencil[node, a] * stencil[neighbors[node, a], b] * stencil[node, c]
        total += own
    return total


@kernel(strict=True)
def sum_of_cubes(
    places: IntArray,
    cells: IntArray,
    weight: FloatArray,
    corners: IntArray,
    position: FloatArray,
    scale: float,
    factors: FloatArray | None,
    axes: tuple[int, ...],
    constant: float,
    basis: FloatArray | None,
    variance: FloatArray,
    node_weights: FloatArray,
    shift: FloatArray,
) -> tuple[float, float]:
    """The sums of K_ij**3 v_i v_j and of its size over a weighted sample of pairs."""
    total = absolute = 0.0
    first, second = registers(8), registers(8)
    for pair in range(len(weight)):
        i, j, value = places[pair, 0], places[pair, 1], 0.0
        _features(position, scale, factors, i, axes, first)
        _features(position, scale, factors, j, axes, second)
        for a in range(1 << len(axes)):
            node, partner = corners[cells[pair, 0], a], 0.0
            for b in range(1 << len(axes)):
                partner += second[b] * (corners[cells[pair, 1], b] == node)
            value += node_weights[node] * first[a] * partner
        value -= (shift[0, i] + shift[0, j]) * constant
        if basis is not None:
            for k in range(1, basis.shape[1]):
                value -= shift[k, i] * basis[j, k] + basis[i, k] * shift[k, j]
        term = weight[pair] * variance[i] * variance[j] * value * value * value
        total += term
        absolute += term if term > 0 else -term
    return total, absolute
