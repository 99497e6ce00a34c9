"""The eigenvectors at both ends of a graph Laplacian's spectrum."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import stop_if_interrupted, thread_map
from svgenes._stats.blocks import kernel_arrays
from svgenes._types import FloatArray, Graph, IntArray

_MOST_DENSE = 500
#: The polynomial's highest degree, and the widest range of its values that leaves single precision enough digits.
_HIGHEST_DEGREE, _WIDEST_RANGE = 7, 100


def outer_modes(laplacian: Graph, n_modes: int, n_jobs: int = 1) -> tuple[FloatArray, FloatArray]:
    """The eigenvalues and eigenvectors at the low end of the spectrum, then those at the high end."""
    n = laplacian.shape[0]
    if n <= _MOST_DENSE:
        values, vectors = np.linalg.eigh(laplacian.toarray())
        ends = np.r_[:n_modes, n - n_modes : n]
        return values[ends], vectors[:, ends]
    # Smooth modes are nearly constant on runs of spots, and rough ones sit on the spots with most neighbours.
    n_guesses, degrees = min(4 * n_modes, n), laplacian.diagonal()
    run = np.arange(n) * n_guesses // n
    runs = sparse.csr_array((np.bincount(run)[run] ** -0.5, run, np.arange(n + 1)))
    hubs = sparse.eye_array(n, format="csc")[:, np.argsort(-degrees, kind="stable")[:n_guesses]]
    tasks = (-laplacian, -2 * degrees.max(), runs), (laplacian, 0, hubs)
    vectors = np.hstack(list(thread_map(lambda task: _highest_modes(*task, n_modes), tasks, n_jobs)), dtype=float)
    values = np.einsum("ij,ij->j", vectors, laplacian @ vectors)
    order = np.argsort(values, kind="stable")
    return values[order], vectors[:, order]


def _highest_modes(matrix: Graph, floor: float, guesses: Graph, n_modes: int) -> FloatArray:
    """Lanczos' method on a Chebyshev polynomial of the matrix, which takes half the time of the matrix itself.

    The polynomial is small from ``floor``, which no eigenvalue is below, up to a cut that ``n_modes`` are known to
    exceed: within the orthonormal ``guesses``, each eigenvalue is at most its counterpart in the whole space.
    """
    n, bounds = matrix.shape[0], np.linalg.eigvalsh((guesses.T @ matrix @ guesses).toarray())
    top = max(bounds[-1], 0)
    radius = 0.99 * max(bounds[-n_modes] - floor, 0.01 * (top - floor)) / 2
    degree = int(np.clip(np.arccosh(_WIDEST_RANGE) / np.arccosh((top - floor) / radius - 1), 1, _HIGHEST_DEGREE))
    starts, neighbors, weights = kernel_arrays((matrix - (floor + radius) * sparse.eye_array(n)).tocsr() / radius)
    arrays = starts, neighbors, weights.astype(np.float32)

    def times(vector: FloatArray) -> FloatArray:
        stop_if_interrupted()
        return _chebyshev_times(*arrays, degree, vector.copy(), np.zeros_like(vector))

    start = np.random.default_rng(0).standard_normal(n, np.float32)
    operator, n_vectors = LinearOperator((n, n), times, dtype=np.float32), min(3 * n_modes // 2 + 8, n)
    return eigsh(operator, n_modes, which="LA", v0=start, ncv=n_vectors, tol=1e-4)[1]


@kernel
def _chebyshev_times(
    starts: IntArray, neighbors: IntArray, weights: FloatArray, degree: int, current: FloatArray, other: FloatArray
) -> FloatArray:
    for step in range(degree):
        for spot in range(len(current)):
            total = np.float32(0)
            for edge in range(starts[spot], starts[spot + 1]):
                total += weights[edge] * current[neighbors[edge]]
            other[spot] = (total + total if step else total) - other[spot]
        current, other = other, current
    return current
