"""The pyramid's shortcuts against the plain matrices that they stand for."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from svgenes._space.frame import principal_frame, typical_spacing
from svgenes._space.order import stable_order
from svgenes.methods.multiscale._pyramid import build_pyramid
from svgenes.methods.multiscale._pyramid_sums import FlatPyramid
from svgenes.methods.multiscale._pyramid_traces import SpotWeights, level_traces
from svgenes.methods.multiscale._residuals import ResidualModel, weighted_basis


def pyramid_of(coords):
    frame = principal_frame(coords)
    return build_pyramid(frame, typical_spacing(frame))


def tents_of(pyramid, number):
    return pyramid.levels[number].matrix(*pyramid.tents(number)).toarray()


@pytest.fixture(params=[(2, 0), (2, 2), (3, 1)], ids=["plane", "covariates", "solid"])
def case(request):
    n_axes, n_covariates = request.param
    rng = np.random.default_rng(0)
    coords = rng.uniform(size=(400, n_axes)) ** 1.5
    variance = rng.lognormal(0, 0.5, 400).astype(np.float32).astype(float)
    basis = weighted_basis(variance, rng.normal(size=(400, n_covariates)) + coords[:, :1] if n_covariates else None)
    pyramid = pyramid_of(coords)
    samples = pyramid.sample_pairs(np.sqrt(variance))
    spots = SpotWeights.of(pyramid, variance, basis, basis)
    levels = [level_traces(pyramid, number, spots, sample) for number, sample in enumerate(samples)]
    return pyramid, variance, basis, levels


def test_traces_are_those_of_the_full_kernel(case):
    pyramid, v, basis, levels = case
    for number, traces in enumerate(levels):
        tents = tents_of(pyramid, number)
        centred = tents - basis @ (basis.T @ (v[:, None] * tents))
        kernel = (centred * traces.node_weights) @ centred.T
        np.testing.assert_allclose(traces.diagonal, np.diag(kernel), rtol=1e-5)
        np.fill_diagonal(kernel, 0)
        weighted = v[:, None] * basis
        assert traces.pairs == pytest.approx(v @ kernel**2 @ v)
        assert traces.triangles == pytest.approx(np.trace(np.linalg.matrix_power(kernel * v, 3)))
        assert traces.null_mean_factor == pytest.approx(-np.trace(weighted.T @ kernel @ weighted))
        np.testing.assert_allclose(traces.noise_pairs, weighted.T @ kernel**2 @ weighted, rtol=1e-4, atol=1e-7)
        # These two are sampled.
        assert traces.cubes == pytest.approx(v @ kernel**3 @ v, abs=0.2 * v @ np.abs(kernel) ** 3 @ v)
        assert traces.absolute_cubes == pytest.approx(v @ np.abs(kernel) ** 3 @ v, rel=0.2)


def test_factors_multiply_the_tents(case):
    pyramid, v, basis, _ = case
    factors, (cell, tents) = np.random.default_rng(1).normal(size=pyramid.tents(1)[1].shape), pyramid.tents(1)
    spots, sample = SpotWeights.of(pyramid, v, basis, basis), pyramid.sample_pairs(v)[1]
    traces = level_traces(pyramid, 1, spots, sample, factors[pyramid.order].T.copy())
    features = pyramid.levels[1].matrix(cell, tents * factors).toarray()
    centred = features - basis @ (basis.T @ (v[:, None] * features))
    kernel = (centred * traces.node_weights) @ centred.T
    np.testing.assert_allclose(traces.diagonal, np.diag(kernel), rtol=1e-5)
    np.fill_diagonal(kernel, 0)
    assert traces.pairs == pytest.approx(v @ kernel**2 @ v)


def plain_model(weights, v, basis, levels, pyramid):
    columns = np.array([v[pyramid.order], *(level.listed_diagonal for level in levels)], np.float32)
    return ResidualModel.of(weights, basis, columns, pyramid.order)


@given(st.integers(0, 2**32 - 1), st.integers(20, 500), st.sampled_from([2, 3]), st.sampled_from([1, 3, 9]))
def test_sums_are_the_plain_ones_in_any_tissue(seed, n_spots, n_axes, clumping):
    rng = np.random.default_rng(seed)
    pyramid = pyramid_of(rng.normal(size=(n_spots, n_axes)) ** clumping)
    v = rng.lognormal(0, 0.5, n_spots).astype(np.float32).astype(float)
    basis = weighted_basis(v, None)
    spots = SpotWeights.of(pyramid, v, basis, basis[:, :0])
    levels = [level_traces(pyramid, number, spots, sample) for number, sample in enumerate(pyramid.sample_pairs(v))]
    counts = rng.poisson(v[:, None] * [0.01, 0.1, 1, 4, 1e6, 1e6]).astype(float)
    counts[0], counts[1, -1] = counts[0] + 1, 0
    found = plain_model(np.ones(n_spots), v, basis, levels, pyramid).residuals(sparse.csc_array(counts), np.arange(6))
    residuals = counts - np.outer(v, counts.sum(axis=0) / v.sum())
    np.testing.assert_allclose(found.powers.T, [(residuals**k).sum(axis=0) for k in (2, 3, 4, 6)], rtol=1e-6)
    flat = FlatPyramid.of(pyramid)
    energies = flat.energies(found, flat.metric(levels))
    for number, traces in enumerate(levels):
        expected = traces.node_weights @ (tents_of(pyramid, number).T @ residuals) ** 2
        np.testing.assert_allclose(energies[:, number], expected, rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(found.weighted_squares[:, number], traces.diagonal @ residuals**2, 1e-5, 1e-9)


@given(st.integers(0, 2**32 - 1), st.integers(0, 300), st.sampled_from([2, 2**20, 2**62]), st.sampled_from([0, 2**61]))
def test_stable_order_is_numpys(seed, n_keys, span, offset):
    keys = offset + np.random.default_rng(seed).integers(span, size=n_keys)
    np.testing.assert_array_equal(stable_order(keys), np.argsort(keys, kind="stable"))


def test_sparse_and_dense_genes_give_the_plain_sums(case):
    pyramid, v, basis, levels = case
    rng = np.random.default_rng(1)
    counts = rng.poisson(v[:, None] * [0.01, 0.05, 0.2, 0.4, 3, 1e5]).astype(float)
    weights = rng.uniform(0.5, 1, len(v)).astype(np.float32).astype(float)
    model = plain_model(weights, v, basis, levels, pyramid)
    found = model.residuals(sparse.csc_array(counts), np.arange(6))
    residuals = weights[:, None] * counts - v[:, None] * (basis @ (basis.T @ (weights[:, None] * counts)))

    np.testing.assert_allclose(found.powers[:, 0], (residuals**2).sum(axis=0))
    np.testing.assert_allclose(found.powers[:, 1:].T, [(residuals**k).sum(axis=0) for k in (3, 4, 6)], rtol=0.05)
    flat = FlatPyramid.of(pyramid)
    energies = flat.energies(found, flat.metric(levels))
    for number, traces in enumerate(levels):
        expected = traces.node_weights @ (tents_of(pyramid, number).T @ residuals) ** 2
        np.testing.assert_allclose(energies[:, number], expected, rtol=1e-6)
        np.testing.assert_allclose(found.weighted_squares[:, number], traces.diagonal @ residuals**2, rtol=1e-5)


def test_triangles_on_crowded_levels_are_close_to_the_exact_sum():
    rng = np.random.default_rng(0)
    pyramid, v = pyramid_of(rng.uniform(size=(6000, 2)) ** 1.5), rng.lognormal(0, 0.5, 6000)
    basis, samples = weighted_basis(v, None), pyramid.sample_pairs(v)
    for number in range(len(pyramid.levels))[-3:]:
        traces = level_traces(pyramid, number, SpotWeights.of(pyramid, v, basis, basis[:, :0]), samples[number])
        tents = tents_of(pyramid, number)
        features = (tents - v @ tents / v.sum()) * np.sqrt(traces.node_weights * v[:, None])
        gram, own = features.T @ features, np.vecdot(features, features)
        exact = np.trace(gram @ gram @ gram) - 3 * own @ np.vecdot(features @ gram, features) + 2 * (own**3).sum()
        assert traces.triangles == pytest.approx(exact, rel=0.01)


@given(st.integers(0, 2**32 - 1), st.integers(10, 80), st.sampled_from([2, 3]), st.sampled_from([1, 5]))
def test_each_level_is_a_reduction_of_the_last(seed, n_spots, n_axes, clumping):
    pyramid = pyramid_of(np.random.default_rng(seed).normal(size=(n_spots, n_axes)) ** clumping)
    tents = [tents_of(pyramid, number) for number in range(len(pyramid.levels))]
    np.testing.assert_allclose(tents[0].sum(axis=1), 1)
    for number in range(1, len(tents)):
        np.testing.assert_allclose(pyramid.reduction(number) @ tents[number - 1].T, tents[number].T, atol=1e-9)


def test_spacing_of_a_large_lattice_is_its_step():
    lattice = np.stack(np.divmod(np.arange(10_000), 100), axis=1) * 2.5
    assert typical_spacing(principal_frame(lattice)) == pytest.approx(2.5)
