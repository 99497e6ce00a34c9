import numba
import numpy as np

from svgenes.methods.kernel_free import _lanes as lanes


@numba.njit  # noqa: TID251  # Not cached, so that it follows a change in the lanes.
def apply(rows):
    first, second = lanes.load(rows, 0), lanes.load(rows, 1)
    lanes.store(rows, 2, lanes.log(first))
    lanes.store(rows, 3, max(min(1 - first / second, 0.5), -2 * second) + lanes.zeros())


def test_lanes_compute_what_numpy_does():
    rows = lanes.empty_rows(4)
    assert rows.ctypes.data % 64 == 0
    rows[0] = np.r_[np.geomspace(1e-30, 1e3, 40), np.linspace(0.5, 2, 40)]
    rows[1] = np.random.default_rng(0).uniform(0.1, 3, lanes.N_LANES)
    apply(rows)
    first, second = rows[:2].astype(float)
    np.testing.assert_allclose(rows[2], np.log(first), rtol=5e-7)
    np.testing.assert_allclose(rows[3], np.clip(1 - first / second, -2 * second, 0.5), atol=1e-6)
