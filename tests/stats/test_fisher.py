import numpy as np
import pytest
from scipy import stats
from scipy.stats.contingency import odds_ratio

from svgenes.methods.graph._fisher import symmetric_fisher_test


@pytest.mark.parametrize(("margin", "total"), [(1, 10), (5, 10), (7, 12), (12, 60), (45, 60), (20, 5000)])
def test_matches_scipy_on_every_table(margin, total):
    boths = np.arange(max(0, 2 * margin - total), margin + 1)
    log_p, odds = symmetric_fisher_test(boths.astype(float), np.full(len(boths), float(margin)), total)
    tables = [[[both, margin - both], [margin - both, total - 2 * margin + both]] for both in boths]
    np.testing.assert_allclose(np.exp(log_p), [stats.fisher_exact(table).pvalue for table in tables], rtol=1e-8)
    np.testing.assert_allclose(odds[:-1], [odds_ratio(table).statistic for table in tables[:-1]], rtol=1e-6)
    assert odds[-2] < odds[-1] < np.inf


def test_stays_finite_where_the_pvalue_underflows():
    log_p, odds = symmetric_fisher_test(np.array([9e5]), np.array([1e6]), 6e6)
    assert log_p[0] == pytest.approx(stats.hypergeom.logpmf(9e5, 6e6, 1e6, 1e6), abs=0.01)
    assert odds[0] == pytest.approx(9e5 * 4.9e6 / 1e10, rel=1e-4)
