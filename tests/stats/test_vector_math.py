import numpy as np

from svgenes._stats.vector_math import exp_below_zero, log_in_place


def test_exponential_equals_numpys():
    points = np.r_[-np.geomspace(1e-9, 100, 300), 0]
    np.testing.assert_allclose([exp_below_zero(x) for x in points], np.exp(points), rtol=1e-12)
    assert 0 < exp_below_zero(-np.inf) < 1e-43


def test_logarithm_equals_numpys():
    points = np.r_[np.geomspace(1e-300, 1e300, 999), np.linspace(0.5, 2, 301)]
    logs = points.copy()
    log_in_place(logs, np.empty(len(points)))
    np.testing.assert_allclose(logs, np.log(points), rtol=1e-14)
