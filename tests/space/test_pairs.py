from functools import partial

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.spatial.distance import cdist

from svgenes._space.gaps import close_gaps
from svgenes._space.pairs import Pattern
from svgenes._stats import permutation_moments as moments
from svgenes._stats.centred import Centred
from svgenes.methods.nonparametric import _all_pairs as all_pairs


def test_only_wide_gaps_are_closed():
    coords = np.random.default_rng(0).uniform(size=(200, 2))
    np.testing.assert_array_equal(close_gaps(coords), coords)
    coords[0] = [1e7, -1e7]
    closed = close_gaps(coords)
    assert np.ptp(closed, axis=0).max() < 2
    np.testing.assert_allclose(closed[1:] - closed[1], coords[1:] - coords[1], atol=1e-8)


def test_ripley_weights_equal_the_measured_share_of_the_circle():
    pattern = Pattern.of(np.random.default_rng(0).uniform(size=(100, 2)), 0)
    circles = pattern.points[:, None] + pattern.reach * np.exp(2j * np.pi * np.arange(5000) / 5000).view(float).reshape(
        -1, 2
    )
    inside = ((circles >= 0) & (circles <= pattern.points.max(axis=0))).all(axis=2).mean(axis=1)
    np.testing.assert_allclose(
        1 / pattern.ripley_weights(np.arange(100), np.full(100, pattern.reach)), inside, atol=1e-3
    )


def test_sampled_pairs_stand_in_for_all():
    coords = np.random.default_rng(0).uniform(size=(2000, 2))
    pattern, marks = Pattern.of(coords, 0), np.sin(6 * coords[:, 0])
    rings = [pattern.ring(pattern.reach / 2, most) for most in (10**7, 20_000)]
    assert len(rings[1][1]) < len(rings[0][1]) / 4
    whole, sampled = (np.average((marks[p.first] - marks[p.second]) ** 2, weights=w) for p, w in rings)
    assert sampled == pytest.approx(whole, rel=0.05)


def bell(length, distances):
    return np.exp(-((distances / length) ** 2))


@pytest.mark.parametrize("n_axes", [2, 3])
def test_grid_is_exact_for_its_rounded_positions(n_axes, monkeypatch):
    monkeypatch.setattr(all_pairs, "MOST_EXACT_SPOTS", 0)
    rng = np.random.default_rng(0)
    bank = all_pairs.kernel_bank(rng.uniform(size=(150, n_axes)), [partial(bell, 0.2)])
    kernel, vectors = bell(0.2, cdist(bank.points, bank.points)), rng.normal(size=(3, 150))
    np.testing.assert_allclose(bank.forms(vectors)[:, 0], np.diag(vectors @ kernel @ vectors.T))
    centred = (np.eye(150) - 1 / 150) @ kernel @ (np.eye(150) - 1 / 150)
    np.testing.assert_allclose(bank.null(0)[:2], [np.trace(centred), (centred**2).sum()])


@pytest.mark.parametrize("length", [0.1, 0.5])
def test_moments_equal_those_of_shuffles(length):
    rng = np.random.default_rng(0)
    bank = all_pairs.kernel_bank(rng.uniform(size=(150, 2)), [partial(bell, length)])
    gene = rng.poisson(0.2, 150).astype(float)
    forms = bank.forms(rng.permuted(np.tile(gene - gene.mean(), (20_000, 1)), axis=1))[:, 0]
    null, genes = bank.null(0)[2], Centred.of_dense(gene[:, None])
    variance, third = (moments.evaluate(moment, genes.power_sums)[0] for moment in (null.variance, null.third))
    assert null.centre * genes.squares[0] == pytest.approx(forms.mean(), rel=0.02)
    assert variance == pytest.approx(forms.var(), rel=0.06)
    assert third / variance**1.5 == pytest.approx(stats.skew(forms), rel=0.2)


def test_genes_on_the_grid_are_right_to_single_precision(monkeypatch):
    monkeypatch.setattr(all_pairs, "MOST_EXACT_SPOTS", 0)
    monkeypatch.setattr(all_pairs, "_PAIRS_PER_NODE", 0)
    rng = np.random.default_rng(0)
    bank, genes = all_pairs.kernel_bank(rng.uniform(size=(150, 2)), [partial(bell, 0.2)]), rng.poisson(3.0, (150, 3))
    centred, kernel = genes - genes.mean(axis=0), bell(0.2, cdist(bank.points, bank.points))
    found = bank.centred_forms(sparse.csc_array(genes, dtype=float), genes.mean(axis=0))
    np.testing.assert_allclose(found[:, 0], np.diag(centred.T @ kernel @ centred), rtol=1e-5)
