"""markvariogram, trendsceek and BSP."""

import numpy as np
import pytest
from scipy import sparse, stats

import tissues
from svgenes._space.pairs import Pattern
from svgenes._stats.centred import Centred
from svgenes._stats.quadratic import GraphForm
from svgenes.methods import Section
from svgenes.methods.kernel_free import bsp, trendsceek
from tissues import run, toy_reference


def test_variogram_matches_seurat(toy):
    theirs = toy_reference("markvariogram")
    for radius, name in [(5, "r.metric.5"), (theirs["rmax"].iloc[0] / 4, "trans_k128")]:
        np.testing.assert_allclose(run(toy, "markvariogram", radius=radius)["variogram"], theirs[name], rtol=1e-3)


def test_trendsceek_curves_match_the_authors(toy):
    theirs = toy_reference("trendsceek")
    counts = toy.X.toarray()
    logs = np.log(counts[:, counts.all(axis=0)])
    sizes = np.exp(np.median(logs - logs.mean(axis=0), axis=1))
    marks = np.log10(1 + toy[:, theirs.index].X.toarray() / sizes[:, None])
    pattern, block = Pattern.of(toy.obsm["spatial"], 0), sparse.csc_array(marks)
    deviation = trendsceek._curves(trendsceek._ring(pattern, pattern.reach / 2), block, Centred.of(block))[0]
    mean, variance, n = marks.mean(axis=0), marks.var(axis=0), len(marks)
    expected = [mean, variance, mean**2 - variance / (n - 1), variance * n / (n - 1)]
    curves = (deviation.T + expected) / [mean**0, mean**0, mean**2, mean**0]
    np.testing.assert_allclose(curves.T, theirs.filter(like="obs_k256"), rtol=1e-3)


def test_standardising_gives_trendsceek_its_power(toy):
    theirs, raw = toy_reference("trendsceek"), run(toy, "trendsceek", standardize=False)
    assert stats.spearmanr(raw["pval_published"][theirs.index], theirs["min_p"])[0] > 0.9
    is_null = toy.var_names.str.startswith("null")
    assert (raw["pval_published"][~is_null] < 0.01).mean() < 0.2
    assert (run(toy, "trendsceek")["pval"][~is_null] < 0.01).mean() > 0.5


@pytest.mark.parametrize(("variant", "prefix"), [("bsp", ""), ("scbsp", "scbsp_")])
def test_bsp_matches_the_authors(toy, variant, prefix):
    ours, theirs = run(toy, "bsp", variant=variant), toy_reference("bsp")
    np.testing.assert_allclose(ours["score"], theirs[f"{prefix}T"], rtol=1e-7)
    np.testing.assert_allclose(ours["pval_published"], theirs[f"{prefix}p_values"], rtol=1e-6)


def test_bsp_has_the_null_of_the_plain_overlaps_with_coincident_and_lone_spots(monkeypatch):
    monkeypatch.setattr("svgenes._space.graphs._ROWS_AT_A_TIME", 64)
    coords = np.random.default_rng(0).uniform(size=(200, 2))
    coords[1], coords[2] = coords[0], [2, 2]
    ones = np.ones(200)
    section = Section(coords=coords, is_counts=True, depth=ones, n_detected=ones, n_genes=1, rows=np.arange(200))
    state, distances = bsp.BSP().prepare(section, None), np.linalg.norm(coords[:, None] - coords, axis=2)
    members = (distances > 0) & (distances <= 3 * state.unit)
    members[2, 2] = True
    patches = members / members.sum(axis=1, keepdims=True)
    overlaps = patches.T @ patches
    np.testing.assert_allclose(state.own, np.diag(overlaps))
    expected = GraphForm.of(sparse.csr_array(2 * np.triu(overlaps, 1))).null()
    assert state.shared.variance == pytest.approx(expected.variance)
    assert state.shared.third == pytest.approx(expected.third)


@pytest.mark.parametrize("method", ["markvariogram", "trendsceek", "bsp", "haystack"])
def test_permutations_agree_with_the_default_pvalues(method):
    tissue = tissues.planted(n_genes=24, n_spatial=2, lattice=True)
    default, shuffled = run(tissue, method), run(tissue, method, n_perms=199)
    assert (shuffled["pval"][tissue.var["planted"]] < 0.01).all()
    assert stats.spearmanr(default["pval"], shuffled["pval"])[0] > (0.6 if method == "bsp" else 0.85)


@pytest.mark.parametrize("method", ["markvariogram", "trendsceek", "bsp", "haystack", "smash", "scgco"])
def test_a_distant_spot_hides_no_pattern(method):
    tissue = tissues.planted(lattice=True)
    tissue.obsm["spatial"][0] = [1e7, -1e7]
    assert run(tissue, method)["significant"][tissue.var["planted"]].all()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("markvariogram", {"radius": 0}, "radius must be"),
        ("trendsceek", {"n_radii": 1.5}, "n_radii must be"),
        ("bsp", {"small_radius": 4}, "big_radius must be a number above 4"),
        ("haystack", {"variant": "continuous", "threshold": 1}, "threshold does not apply"),
    ],
)
def test_bad_options_are_refused(tissue, method, options, message):
    with pytest.raises(ValueError, match=message):
        run(tissue, method, **options)
