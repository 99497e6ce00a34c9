"""Smooth functions of position, and the patches on which a large section evaluates them."""

import numpy as np
from scipy.linalg import null_space
from scipy.sparse.linalg import eigsh
from scipy.spatial.distance import cdist

from svgenes._space.order import snapped
from svgenes._space.representatives import group_centres
from svgenes._types import FloatArray, IntArray


def patches(points: FloatArray, at_most: int) -> tuple[IntArray, FloatArray]:
    """Each point's patch, and the patches' centres. Patches hold equally many points; up to the limit, one each."""
    n_points, n_axes = points.shape
    if n_points <= at_most:
        return np.arange(n_points), points
    n_cuts = int(at_most ** (1 / n_axes) + 1e-9)
    patch = np.zeros(n_points, np.int64)
    for axis in snapped(points).T:
        order = np.argsort(patch * 2**30 + axis.astype(np.int64), kind="stable")
        sizes, parent = np.bincount(patch), patch[order]
        position = np.arange(n_points) - (np.cumsum(sizes) - sizes)[parent]
        patch[order] = parent * n_cuts + position * n_cuts // sizes[parent]
    return patch, group_centres(points, patch)


def thin_plate_basis(points: FloatArray, n_functions: int) -> FloatArray:
    """Wood's (2003) thin-plate regression spline at a few thousand points at most, without its constant function."""
    centred = points - points.mean(axis=0)
    centred /= np.sqrt((centred**2).mean()) or 1
    _, first, knot_of = np.unique(snapped(points), axis=0, return_index=True, return_inverse=True)
    knots = centred[first]
    distance = cdist(knots, knots)
    radial = distance**2 * np.log(np.maximum(distance, 1e-300)) if points.shape[1] == 2 else -distance
    if len(knots) > 10 * n_functions:
        values, vectors = eigsh(radial, n_functions, v0=np.random.default_rng(0).normal(size=len(knots)))
    else:
        values, vectors = np.linalg.eigh(radial)
        largest = np.argsort(-np.abs(values))[:n_functions]
        values, vectors = values[largest], vectors[:, largest]
    wiggly = vectors * values @ null_space(np.c_[np.ones(len(knots)), knots].T @ vectors, rcond=1e-9)
    return np.c_[centred, wiggly[knot_of.ravel()]]


def tensor_spline_basis(points: FloatArray, n_per_axis: int) -> FloatArray:
    """Products of quadratic B-splines at points in the unit square or cube, without the constant function.

    The columns are mixed so that the integral of a function's squared gradient is the sum of its squared coefficients.
    """
    n_intervals, n_axes = n_per_axis - 2, points.shape[1]
    nodes, weights = np.polynomial.legendre.leggauss(3)
    nodes = (np.arange(n_intervals)[:, None] + (nodes + 1) / 2).ravel() / n_intervals
    weights = np.tile(weights, n_intervals) / (2 * n_intervals)
    mass, stiffness = ((table.T * weights) @ table for table in quadratic_splines(nodes, n_per_axis))
    penalty: FloatArray = stiffness
    volume: FloatArray = mass
    for _ in range(n_axes - 1):
        penalty, volume = np.kron(penalty, mass) + np.kron(volume, stiffness), np.kron(volume, mass)
    roughness, directions = np.linalg.eigh(penalty)

    basis = np.ones((len(points), 1))
    for axis in points.T:
        splines = quadratic_splines(axis, n_per_axis)[0]
        basis = (basis[:, :, None] * splines[:, None, :]).reshape(len(points), -1)
    return basis @ (directions[:, 1:] / np.sqrt(roughness[1:]))


def quadratic_splines(x: FloatArray, n_splines: int) -> tuple[FloatArray, FloatArray]:
    """Values and derivatives of evenly spaced B-splines on [0, 1]."""
    offset = x[:, None] * (n_splines - 2) - np.arange(n_splines) + 0.5
    outer, inner = np.maximum(1.5 - np.abs(offset), 0), np.maximum(0.5 - np.abs(offset), 0)
    return (outer**2 - 3 * inner**2) / 2, np.sign(offset) * (3 * inner - outer) * (n_splines - 2)
