import pickle

import numpy as np
import pytest
from scipy import sparse, special, stats

import svgenes._engine.permutation as permutation
from svgenes._engine.extrapolation import log_tail_beyond
from svgenes._engine.permutation import Permutations, effective_spots

N_SPOTS = 200


def trend(values):
    """The covariance with position of genes x spots."""
    return lambda genes, orders: values[genes] @ (orders - N_SPOTS / 2).T


def genes_with(strengths, seed=0):
    noise = np.random.default_rng(seed).normal(size=(len(strengths), N_SPOTS))
    return noise + np.outer(strengths, stats.zscore(np.arange(N_SPOTS))) / np.sqrt(N_SPOTS)


def test_every_order_is_equally_likely():
    orders = Permutations(4, 24_000, 0)._draw(0, 24_000)
    distinct, counts = np.unique(orders, axis=0, return_counts=True)
    assert (np.sort(distinct) == np.arange(4)).all()
    assert len(distinct) == 24
    assert stats.chisquare(counts).pvalue > 0.001


def test_result_depends_on_the_seed_alone(monkeypatch):
    values = genes_with(np.linspace(0, 8, 12))
    engine = Permutations(N_SPOTS, 2000, 0)
    together = engine.test(trend(values), 12)["log_pval"]
    assert len(pickle.dumps(engine)) < 200
    assert not np.allclose(Permutations(N_SPOTS, 2000, 1).test(trend(values), 12)["log_pval"], together)
    monkeypatch.setattr(permutation, "_BATCH_POSITIONS", 7 * N_SPOTS)
    monkeypatch.setattr(permutation, "_KEPT_POSITIONS", 50 * N_SPOTS)
    copy = pickle.loads(pickle.dumps(engine))
    np.testing.assert_allclose([copy.test(trend(gene[None]), 1)["log_pval"][0] for gene in values], together)
    assert sum(orders.size for orders in copy._kept.values()) <= 50 * N_SPOTS


def test_null_pvalues_are_uniform_and_cheap():
    found = Permutations(N_SPOTS, 10_000, 0).test(trend(genes_with(np.zeros(20_000))), 20_000)
    for level in (0.5, 0.05, 0.01):
        assert (found["log_pval"] <= np.log(level)).mean() == pytest.approx(level, abs=4 * np.sqrt(level / 20_000))
    assert (found["log_pval"] < np.log(0.001)).mean() <= 0.002
    assert found["n_shuffles"].mean() < 80


def test_calls_are_those_of_the_exact_test():
    values = genes_with(np.r_[np.zeros(1400), np.linspace(0, 15, 600)])
    found = Permutations(N_SPOTS, 10_000, 0).test(trend(values), 2000)
    exact = special.ndtr(-np.sqrt(N_SPOTS - 1) * np.corrcoef(np.arange(N_SPOTS), values)[0, 1:])
    ours, theirs = (stats.false_discovery_control(p) < 0.05 for p in (np.exp(found["log_pval"]), exact))
    assert (ours == theirs).mean() > 0.98
    assert found["n_shuffles"].mean() < 10_000 / 50
    strongest = found["log_pval"][-100:]
    assert len(set(strongest)) == 100
    assert np.median(strongest) < np.log(1e-5)


def test_a_tied_statistic_is_counted_to_the_end():
    def meets(genes, orders):
        # Gene 0 is constant but for rounding; gene 1 is one in a single order, and zero otherwise.
        return np.array([np.sqrt(orders + 0.1).cumsum(axis=1)[:, -1], (orders == np.arange(N_SPOTS)).all(axis=1)])[
            genes
        ]

    found = Permutations(N_SPOTS, 1999, 0).test(meets, 2)
    np.testing.assert_allclose(np.exp(found["log_pval"]), [1, 1 / 2000])


def test_a_rare_jump_of_a_sparse_gene_is_not_extrapolated():
    n_spots, n_genes = 2000, 30
    first = 2 * np.arange(n_genes)

    def adjacent(genes, orders):
        one, other = orders[:, first[genes]].T, orders[:, first[genes] + 1].T
        return (np.abs(one - other) == 1) + 1e-3 * np.sin(one + 2.0 * other)

    block = sparse.csc_array(np.eye(n_spots, 2 * n_genes)[:, first] + np.eye(n_spots, 2 * n_genes)[:, first + 1])
    np.testing.assert_allclose(effective_spots(block), 2, rtol=0.01)
    found = Permutations(n_spots, 2999, 0).test(adjacent, n_genes, effective_spots(block))
    # The chance is 2 / n_spots, of which the jitter decides about half.
    assert np.exp(found["log_pval"]).min() >= 1 / 3000


def test_missing_statistics_are_never_significant():
    def statistic(genes, orders):
        unmoved = (orders == np.arange(N_SPOTS)).all(axis=1)
        return np.array([np.where(unmoved, 1, np.nan), np.where(unmoved, np.nan, 0)])[genes]

    np.testing.assert_array_equal(Permutations(N_SPOTS, 99, 0).test(statistic, 2)["log_pval"], [0, np.nan])


@pytest.mark.parametrize(
    "null", [stats.norm(), stats.expon(), stats.chi2(1), stats.lognorm(1), stats.poisson(50)], ids=lambda d: d.dist.name
)
def test_fitted_tail_keeps_its_level(null):
    samples = null.rvs((500, 500), random_state=0).astype(float)
    values = np.unique(null.isf(np.geomspace(2e-3, 1e-9, 60)))
    chances = null.sf(values - 1e-9)
    beyond = np.array([log_tail_beyond(samples, np.full(500, value), 1e-9) for value in values])
    log_p = np.where(values[:, None] > samples.max(axis=1), beyond - np.log(501), 0)
    for level in (1e-3, 1e-4):
        assert ((log_p < np.log(level)) * chances[:, None]).max(axis=0).mean() < 1.2 * level
