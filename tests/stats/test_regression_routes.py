"""The fast routes behind the regression methods, each against the plain computation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, optimize, sparse, stats

from likelihoods import log_likelihood
from svgenes._stats.design import Design
from svgenes._stats.glm import fit_glm
from svgenes._stats.tally import tally
from svgenes.methods.cell_type._additive import fit_log_linear_rates, fit_rates
from svgenes.methods.cell_type._shared_surface import Terms
from svgenes.methods.domain._grouped_counts import GroupedCounts, depth_nodes
from svgenes.methods.domain._rank_sums import rank_sums
from svgenes.methods.domain._tmm import tmm_factors

SIDES = np.eye(3, dtype=bool)


@given(st.lists(st.sampled_from([0, 0, 0, -1.5, 1, 2, 2.5]), min_size=24, max_size=24))
def test_rank_sums_are_scipys(values):
    values, labels = np.array(values, float), np.arange(24) % 3
    found = rank_sums(sparse.csc_array(np.c_[values, -values]), labels, SIDES[:1], SIDES[1:2])
    expected = stats.ranksums(values[labels == 0], values[labels == 1]).statistic
    np.testing.assert_allclose(found.z[:, 0], [expected, -expected], atol=1e-12)


@pytest.mark.parametrize("n_inside", [2, 4, 8])
def test_rank_sum_tail_is_near_the_hypergeometric_one_for_a_sparse_gene(n_inside):
    labels, values = (np.arange(1000) >= 100).astype(int), np.zeros((1000, 1))
    values[100 - n_inside : 110 - n_inside + 2] = 1
    found = rank_sums(sparse.csc_array(values), labels, SIDES[:1, :2], SIDES[1:2, :2]).log_p.item()
    exact = stats.hypergeom.logsf(n_inside - 1, 1000, 12, 100)
    assert 0.7 <= found / exact <= 1.1


def test_grouped_counts_give_the_dense_fit_and_the_cox_reid_maximum():
    rng = np.random.default_rng(0)
    depth, members = rng.lognormal(6, 1.5, 300), np.eye(3)[np.arange(300) % 3]
    counts = rng.poisson(depth * (members @ [0.01, 0.002, 0.03]) * rng.gamma(2, 0.5, 300))[None].astype(float)
    nodes, weights = depth_nodes(depth)
    grouped = GroupedCounts(nodes, members.T @ weights, ((members.T * counts) @ weights)[None])

    def adjusted(log_dispersion):
        dispersion = np.exp([log_dispersion])
        mean = fit_glm(counts, Design(members), depth, dispersion=dispersion).mean
        information = mean / (1 + dispersion * mean) @ members
        return log_likelihood(counts, mean, dispersion).item() - np.log(information).sum() / 2

    dispersion = grouped.cox_reid_dispersion(tally(np.zeros((counts > 0).sum(), int), counts[counts > 0], 1)[0])
    assert np.log(dispersion.item()) == pytest.approx(optimize.minimize_scalar(lambda x: -adjusted(x)).x, abs=0.01)
    dense = fit_glm(counts, Design(members), depth, dispersion=dispersion)
    np.testing.assert_allclose(np.log(grouped.fit(dispersion)[0]), dense.coefficients, atol=1e-6)


def test_tmm_undoes_a_gene_that_takes_over_a_spot():
    counts = np.tile(np.arange(1.0, 41), (5, 1))
    counts[0, 0] += counts[0].sum()
    factors = tmm_factors(sparse.csr_array(counts))
    np.testing.assert_allclose(factors / factors[1], [0.5, 1, 1, 1, 1])


def test_additive_fits_recover_the_rates_and_slopes():
    rng = np.random.default_rng(0)
    exposure, x = 100 * rng.dirichlet([0.5] * 3, 4000), rng.uniform(-0.5, 0.5, (4000, 1))
    rates, slopes = np.array([0.3, 0.0, 0.1]), np.array([1.5, 0, -1])
    flat, sloped = (rng.poisson((exposure * np.exp(x * b)) @ rates)[None].astype(float) for b in (0, slopes))
    np.testing.assert_allclose(fit_rates(flat, Design(exposure))[0], rates, atol=0.005)
    start = fit_rates(sloped, Design(exposure))
    fitted = fit_log_linear_rates(sloped, exposure, np.c_[np.ones(4000), x], start, np.zeros(1), 0.1)[0]
    np.testing.assert_allclose(fitted[0, ::2, 1], slopes[::2], atol=0.1)


def test_terms_of_a_shared_surface_equal_the_dense_formulas():
    rng, size = np.random.default_rng(0), 4
    has_term = [np.array(flags) for flags in ([True, False, True], [False], [True])]
    informations = [np.cov(rng.normal(size=(len(flags) * size, 30))) for flags in has_term]
    scores, variances = [rng.normal(size=(1, len(flags), size)) for flags in has_term], np.array([0.5, 0.01, 2, 1.5])
    information, score = linalg.block_diag(*informations), np.hstack(scores).ravel()
    terms = [np.kron(loading[:, None], np.eye(size)) for loading in (*np.eye(5)[[0, 2, 4]], np.ones(5))]

    def smoother(variances):
        prior = sum(variance * term @ term.T for variance, term in zip(variances, terms))
        return np.linalg.inv(np.eye(5 * size) + information @ prior)

    def fit_and_df(variances):
        residual = smoother(variances) @ score
        return np.array([residual @ np.linalg.solve(information, residual), 5 * size - np.trace(smoother(variances))])

    by_type = [part.reshape(1, *2 * own.shape[1:]) for part, own in zip(informations, scores)]
    found = Terms.of(list(zip(scores, by_type, has_term)))
    edf, gain = found.criterion(variances[None])
    assert edf.sum() == pytest.approx(fit_and_df(variances)[1])
    for term, own, values, vectors, z in zip(terms, np.eye(4), *(x[0] for x in found.directions(variances[None]))):
        others = term.T @ smoother(variances * (1 - own))
        np.testing.assert_allclose(vectors @ (z * np.sqrt(values)), others @ score)
        np.testing.assert_allclose(vectors * values @ vectors.T, others @ information @ term)
        squares, df = fit_and_df(variances + 1e-7 * own) - fit_and_df(variances)
        assert gain[0] @ own == pytest.approx(-squares / (2 * df), rel=1e-4)
