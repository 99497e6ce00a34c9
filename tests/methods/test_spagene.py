import anndata as ad
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import svgenes as svg
from tissues import run, toy_reference


def test_matches_where_no_spots_tie(toy):
    theirs = toy_reference("spagene").query("tie_at_cutoff == 0")
    ours = run(toy, "spagene").loc[theirs.index]
    assert_allclose(ours["distance"], theirs["score"])
    # The authors estimate the moments from 500 random sets.
    assert_allclose(-ours["z"], theirs["zval"], rtol=0.1, atol=0.15)


def test_averages_over_the_choice_of_tied_spots(tissue):
    rng, n = np.random.default_rng(0), tissue.n_obs
    gene = 1.5 * (tissue.obsm["spatial"][:, 0] < 20) * (rng.random(n) < 0.5)
    random_choices = gene[:, None] + rng.random((n, 2000))
    adata = ad.AnnData(np.c_[gene, random_choices], obsm={"spatial": tissue.obsm["spatial"]})
    scores = run(adata, "spagene", size_factors=None)["score"].to_numpy()
    assert scores[0] == pytest.approx(scores[1:].mean(), abs=3 * scores[1:].std() / np.sqrt(2000))


def test_weighted_score_matches_where_no_spots_tie(toy):
    untied = toy_reference("spagene")["tie_at_cutoff"] == 0
    ours, theirs = run(toy, "spagene", degree_weights="linear")[untied], toy_reference("spagene_variants")[untied]
    assert_allclose(ours["distance"], theirs["linear_score"])
    assert_allclose(-ours["z"], theirs["linear_zval"], rtol=0.15, atol=0.2)


def test_sparse_variant_matches_the_authors(toy):
    theirs = toy_reference("spagene_variants").dropna()
    ours = run(toy, "spagene", variant="sparse", high_share=0.5).loc[theirs.index]
    # The others have ties, which the authors break at random.
    assert np.isclose(ours["distance"], theirs["sparse_score"]).mean() > 0.85
    assert_allclose(-ours["z"], theirs["sparse_zval"], rtol=0.15, atol=0.3)


def plain_distance(coords, values, n_high, k, weights):
    high = np.argsort(-values)[:n_high]
    nearest = np.argsort(cdist(coords[high], coords), axis=1)[:, 1:k]
    arcs = (nearest[:, :, None] == high).any(axis=1)
    shares = np.bincount(arcs.sum(axis=0) + arcs.sum(axis=1), minlength=2 * k + 1)[: 2 * k + 1] / n_high
    return np.cumsum(shares * weights).sum()


@pytest.fixture
def thinning():
    """Genes without ties, in ever more of 2,000 spots."""
    rng = np.random.default_rng(0)
    values = rng.random((2000, 6)) * (np.arange(2000)[:, None] < [900, 51, 100, 101, 200, 201])
    return ad.AnnData(values, obsm={"spatial": rng.random((2000, 2))})


@pytest.mark.parametrize("degree_weights", [None, "linear"])
def test_sparse_variant_follows_the_plain_definition(thinning, degree_weights):
    ours = run(thinning, "spagene", variant="sparse", degree_weights=degree_weights)
    assert_array_equal(ours["n_high"], [200, 50, 50, 100, 100, 200])
    for values, n_high, found in zip(thinning.X.T, ours["n_high"].astype(int), ours["distance"]):
        k = {200: 8, 100: 24, 50: 48}[n_high]
        weights = 0.5 + np.arange(2 * k + 1) / (4 * k) if degree_weights else 1
        plain = plain_distance(thinning.obsm["spatial"], values, n_high, k, weights)
        # Without weights the authors take a shortcut, which gives half of the same sum, less a half, plus k.
        assert found == pytest.approx(plain if degree_weights else (plain - 1) / 2 + k)


def test_any_weights_follow_the_plain_definition_and_survive_saving(thinning, tmp_path):
    weights = np.random.default_rng(1).random(9)
    svg.tl.detect(thinning, "spagene", n_neighbors=3, degree_weights=weights)
    thinning.write_h5ad(tmp_path / "weighted.h5ad")
    found = svg.get.results(ad.read_h5ad(tmp_path / "weighted.h5ad")).loc["0", "distance"]
    assert found == pytest.approx(plain_distance(thinning.obsm["spatial"], thinning.X[:, 0], 400, 4, weights))


def test_sparse_variant_shuffles_each_gene_on_its_own_graph(toy):
    closed, counted = (run(toy, "spagene", variant="sparse", high_share=0.5, n_perms=n)["pval"] for n in (None, 999))
    assert np.median(np.abs(np.log(closed / counted)[closed > 0.02])) < 0.3
    assert (counted[closed < 1e-5] < 0.01).all()
