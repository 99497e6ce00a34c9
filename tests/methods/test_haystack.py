import anndata as ad
import numpy as np
from scipy import stats

import tissues
from tissues import run, toy_reference


def test_matches_the_authors_divergences(toy):
    theirs, median, fixed = (
        toy_reference("haystack"),
        run(toy, "haystack"),
        run(toy, "haystack", threshold=1, size_factors="published"),
    )
    np.testing.assert_allclose(median["effect"], theirs["median_D_KL"], rtol=1e-7)
    assert np.abs(median["score"] + theirs["median_log.p.vals"]).median() < 0.2
    tested = fixed["status"] == "ok"
    assert (tested == (theirs["D_KL"] > 0)).all()
    np.testing.assert_allclose(fixed["effect"][tested], theirs["D_KL"][tested], rtol=1e-7)


def test_continuous_form_follows_the_authors(toy):
    # Their k-means centres are random, and so are ours.
    ratio = run(toy, "haystack", variant="continuous")["effect"] / toy_reference("haystack")["continuous_D_KL"]
    assert np.abs(np.log(ratio)).median() < 0.1


def test_continuous_form_is_valid_and_refuses_negative_values():
    null = tissues.shuffled(tissues.planted(side=15, n_genes=2000, n_spatial=0, log_mean=(-0.5, 1.3)))
    pvalues = run(null, "haystack", variant="continuous")["pval"].dropna()
    assert 0.02 * len(pvalues) < (pvalues < 0.05).sum() <= stats.binom.ppf(0.99, len(pvalues), 0.06)
    null = null[:, :5].copy()
    null.X = null.X.toarray() - [0.5, 0, 0, 0, 0]
    assert run(null, "haystack", variant="continuous")["status"].iloc[0] == "negative values"


def test_a_gene_at_its_maximum_in_most_spots_is_tested(tissue):
    tissue.X = tissue.X.toarray() + 0.5
    tissue.X[:, 0] = tissue.obsm["spatial"][:, 0] > 30
    assert run(tissue, "haystack", size_factors=None)["significant"].iloc[0]


def test_null_is_right_where_the_pseudocount_outweighs_the_noise():
    rng = np.random.default_rng(0)
    detected = rng.random((12_000, 300)) < np.geomspace(0.01, 0.5, 300)
    null = ad.AnnData(detected * 0.5, obsm={"spatial": rng.uniform(size=(12_000, 2))})
    z = stats.norm.isf(run(null, "haystack")["pval_published"])
    assert abs(z.mean()) < 0.25
    assert 0.85 < z.std() < 1.15
