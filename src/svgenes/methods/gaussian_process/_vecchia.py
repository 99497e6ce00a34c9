"""Vecchia's nearest-neighbour likelihood with an exponential kernel, for many genes and variance ratios at once."""

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._types import FloatArray, IntArray

_SPOTS_PER_CALL = 20_000


def log_likelihood_ratios(
    coords: FloatArray, neighbors: IntArray, ratios: FloatArray, design: FloatArray, residuals: FloatArray
) -> FloatArray:
    """Genes x ratios: the log-likelihood of ``N(design @ b, noise * (I + ratio * exp(-d)))``, less that at ratio 0.

    Parameters
    ----------
    coords
        In units of the kernel's length.
    neighbors
        Spots x k, from ``earlier_neighbors``.
    ratios
        The kernel's variance over that of the noise.
    design
        Spots x columns.
    residuals
        Spots x genes, from the ordinary regression on the design.
    """
    n_spots, n_fixed = design.shape
    values = np.ascontiguousarray(np.hstack([design, residuals]))
    log_determinant, products = np.zeros(len(ratios)), np.zeros((len(ratios), n_fixed + 1, values.shape[1]))
    for start in range(0, n_spots, _SPOTS_PER_CALL):
        stop_if_interrupted()
        stop = min(start + _SPOTS_PER_CALL, n_spots)
        _accumulate(coords, neighbors, ratios, values, start, stop, log_determinant, products)
    gram, cross, squares = products[:, :-1, :n_fixed], products[:, :-1, n_fixed:], products[:, -1, n_fixed:]
    share = (squares - (cross * np.linalg.solve(gram, cross)).sum(axis=1)) / np.vecdot(residuals.T, residuals.T)
    return -(n_spots * np.log(share.T) + log_determinant) / 2


@kernel
def _accumulate(
    coords: FloatArray,
    neighbors: IntArray,
    ratios: FloatArray,
    values: FloatArray,
    start: int,
    stop: int,
    log_determinant: FloatArray,
    products: FloatArray,
) -> None:
    """Add up, for each ratio, the whitened columns' products with the first few of them and then with themselves."""
    n_ratios, n_fixed, n_columns = len(ratios), products.shape[1] - 1, values.shape[1]
    most = neighbors.shape[1] + 1
    members = np.zeros(most + 3, np.int64)
    factor, inverse = np.empty((most, most, n_ratios)), np.empty((most, n_ratios))
    weights, whitened = np.zeros((most + 3, n_ratios)), np.empty(n_columns)
    for spot in range(start, stop):
        last = 0
        while last < most - 1 and neighbors[spot, last] >= 0:
            members[last] = neighbors[spot, last]
            last += 1
        members[last] = spot

        # Cholesky's factor of the covariance of the neighbours and the spot, for all ratios side by side.
        for i in range(last + 1):
            for j in range(i + 1):
                squared = 0.0
                for axis in range(coords.shape[1]):
                    squared += (coords[members[i], axis] - coords[members[j], axis]) ** 2
                correlation = np.exp(-min(np.sqrt(squared), 50.0))
                for r in range(n_ratios):
                    total = ratios[r] * correlation
                    for k in range(j):
                        total -= factor[i, k, r] * factor[j, k, r]
                    if i == j:
                        inverse[i, r] = 1 / np.sqrt(total + 1)
                    else:
                        factor[i, j, r] = total * inverse[j, r]
        # The last row of its inverse whitens the spot.
        for r in range(n_ratios):
            log_determinant[r] -= 2 * np.log(inverse[last, r])
            weights[last, r] = inverse[last, r]
            for i in range(last + 1, last + 4):
                weights[i, r] = 0.0
        for j in range(last - 1, -1, -1):
            for r in range(n_ratios):
                total = 0.0
                for i in range(j + 1, last + 1):
                    total -= weights[i, r] * factor[i, j, r]
                weights[j, r] = total * inverse[j, r]

        for r in range(n_ratios):
            for column in range(n_columns):
                whitened[column] = 0.0
            for j in range(0, last + 1, 4):  # Four at a time, as writing the sums back is the slow step.
                w0, w1, w2, w3 = weights[j, r], weights[j + 1, r], weights[j + 2, r], weights[j + 3, r]
                v0, v1 = values[members[j]], values[members[j + 1]]
                v2, v3 = values[members[j + 2]], values[members[j + 3]]
                for column in range(n_columns):
                    whitened[column] += w0 * v0[column] + w1 * v1[column] + w2 * v2[column] + w3 * v3[column]
            for fixed in range(n_fixed):
                own, sums = whitened[fixed], products[r, fixed]
                for column in range(n_columns):
                    sums[column] += own * whitened[column]
            sums = products[r, n_fixed]
            for column in range(n_columns):
                sums[column] += whitened[column] * whitened[column]
