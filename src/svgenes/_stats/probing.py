"""The shuffling null of a kernel that is known only by its products, and that fades within a few spots."""

from collections.abc import Callable

import numpy as np

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats import permutation_moments as moments
from svgenes._stats.quadratic import Null
from svgenes._types import FloatArray

#: Up to this many spots each has a probe of its own, and the moments are exact.
_EXACT_SPOTS = 512
_N_PROBES = 128
_AT_ONCE = 32


def probed_null(times: Callable[[FloatArray], FloatArray], n_spots: int) -> tuple[Null, float]:
    """Return the null of ``z'Kz`` for centred z, and the trace of the centred kernel's square.

    ``times`` multiplies spots x columns by K, whose entries are not negative. The spots that share a probe lie far
    apart along the section's curve, so each entry of a product is one entry of K, up to a random sign.
    """
    n = n_spots
    n_probes = n if n <= _EXACT_SPOTS else _N_PROBES
    signs = np.random.default_rng(0).choice([-1.0, 1.0], n)

    def centred_times(columns: FloatArray) -> FloatArray:
        product = times(columns - columns.mean(axis=0))
        return product - product.mean(axis=0)

    diagonal, row_squares, edge_powers, triangles = np.zeros(n), np.zeros(n), np.zeros(3), 0.0
    for first in range(0, n_probes, _AT_ONCE):
        stop_if_interrupted()
        is_own = np.arange(n)[:, None] % n_probes == np.arange(first, min(first + _AT_ONCE, n_probes))
        probes = is_own * signs[:, None]
        entries = centred_times(probes)
        diagonal += np.vecdot(entries, probes)
        row_squares += np.vecdot(entries, entries)
        triangles += np.vdot(entries, centred_times(entries))
        edges = np.where(is_own, 0, np.abs(entries))
        squared = edges * edges
        edge_powers += np.array([squared.sum(), np.vdot(squared, edges), np.vdot(squared, squared)]) / 2

    # ``moments`` wants a matrix without a trace: the centred kernel less ``centre`` times the centring matrix.
    trace, square_trace = diagonal.sum(), row_squares.sum()
    centre = trace / (n - 1)
    row_squares += centre**2 * (1 - 1 / n) - 2 * centre * diagonal
    diagonal -= trace / n
    linked = diagonal @ centred_times(diagonal[:, None])[:, 0] - centre * diagonal @ diagonal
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
