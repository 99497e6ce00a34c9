"""The shuffling null of a kernel that is known only by its products, and that fades within a few spots."""

from typing import Protocol

import numpy as np

from svgenes._runtime.threads import thread_map
from svgenes._stats import permutation_moments as moments
from svgenes._stats.quadratic import Null
from svgenes._types import FloatArray

#: Up to this many spots each has a probe of its own, and the moments are exact.
_EXACT_SPOTS = 512
_N_PROBES = 128
_AT_ONCE = 32


class Kernel(Protocol):
    """A symmetric matrix K whose entries are not negative. Arguments are spots x columns."""

    def times(self, columns: FloatArray) -> FloatArray:
        """Multiply by K."""

    def form(self, columns: FloatArray, squares: FloatArray) -> FloatArray:
        """Each column's ``z'Kz``, given its ``z'z``. The columns may be overwritten."""


def probed_null(kernel: Kernel, n_spots: int, n_jobs: int = 1) -> tuple[Null, float]:
    """Return the null of ``z'Kz`` for centred z, and the trace of the centred kernel's square.

    The spots that share a probe lie far apart along the section's curve, so each entry of a product is one entry of K,
    up to a random sign.
    """
    n = n_spots
    # Single precision halves the time, and its error is far below that of sharing probes.
    n_probes, number = (n, np.float64) if n <= _EXACT_SPOTS else (_N_PROBES, np.float32)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], n)

    def centred(columns: FloatArray) -> FloatArray:
        columns -= columns.mean(axis=0, dtype=float).astype(columns.dtype)
        return columns

    def probe(first: int) -> tuple[FloatArray, FloatArray, FloatArray, float]:
        probes, column = np.zeros((n, min(_AT_ONCE, n_probes - first)), number), np.arange(n) % n_probes - first
        spots = np.flatnonzero((column >= 0) & (column < _AT_ONCE))
        probes[spots, column[spots]] = signs[spots]
        entries = centred(kernel.times(centred(probes)))
        own = np.bincount(spots, entries[spots, column[spots]] * signs[spots], n)
        row_squares, squares = np.vecdot(entries, entries), np.einsum("ij,ij->j", entries, entries, dtype=float)
        edges = np.abs(entries, out=probes)
        edges[spots, column[spots]] = 0
        squared = edges * edges
        pairs = (edges, edges), (squared, edges), (squared, squared)
        powers = np.array([np.vecdot(*pair).sum(dtype=float) / 2 for pair in pairs])
        return own, row_squares.astype(float), powers, kernel.form(entries, squares).sum()

    diagonal, row_squares, edge_powers, triangles = (
        np.sum(parts, axis=0) for parts in zip(*thread_map(probe, range(0, n_probes, _AT_ONCE), n_jobs))
    )

    # ``moments`` wants a matrix without a trace: the centred kernel less ``centre`` times the centring matrix.
    trace, square_trace = diagonal.sum(), row_squares.sum()
    centre = trace / (n - 1)
    row_squares += centre**2 * (1 - 1 / n) - 2 * centre * diagonal
    diagonal -= trace / n
    linked = kernel.form(diagonal[:, None].copy(), np.array([diagonal @ diagonal]))[0] - centre * diagonal @ diagonal
    sums = {
        moments.DIAGONAL_SQUARES: diagonal @ diagonal,
        moments.SQUARES: row_squares.sum(),
        moments.DIAGONAL_CUBES: diagonal**2 @ diagonal,
        moments.DIAGONAL_BY_SQUARES: diagonal @ row_squares,
        moments.LINKED_DIAGONALS: linked,
        moments.CUBES: 2 * edge_powers[1] + diagonal**2 @ diagonal,
        moments.TRIANGLES: triangles - 3 * centre * square_trace + 2 * centre**2 * trace,
    }
    return Null.of(centre, diagonal, sums, edge_powers), float(square_trace)
