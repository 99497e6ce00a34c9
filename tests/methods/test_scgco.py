import anndata as ad
import numpy as np
import pytest
from scipy import special, stats

import tissues
from svgenes._stats.tails import log_poisson_tail
from svgenes.methods.graph._levels import best_mixture
from tissues import run, toy_reference


def test_agrees_with_the_authors(toy):
    ours, theirs = run(toy, "scgco"), toy_reference("scgco")
    assert (ours["smoothness"] == theirs["smooth_factor"]).mean() > 0.9
    # Their mixtures start at random, so some spots near a boundary between levels differ.
    assert np.isclose(np.maximum(ours["pval_published"], 1e-29), theirs["p_value"], rtol=1e-4, atol=0).mean() > 0.45
    assert stats.spearmanr(ours["pval_published"], theirs["p_value"])[0] > 0.95


def test_mixture_recovers_its_components():
    values = np.random.default_rng(0).normal(np.repeat([0, 4, 9], [3000, 2000, 1000]), 0.5)
    mixture = best_mixture(np.sort(values), range(2, 4))
    np.testing.assert_allclose(mixture, [[1 / 2, 1 / 3, 1 / 6], [0, 4, 9], [0.5] * 3], atol=0.05)


@pytest.mark.parametrize(("count", "mean"), [(12, 3.0), (900, 100.0), (30_000, 20_000.0)])
def test_poisson_tail_does_not_underflow(count, mean):
    exact = special.logsumexp(stats.poisson.logpmf(np.arange(count, count + 500), mean))
    assert log_poisson_tail(np.array(count), np.array(mean)) == pytest.approx(exact, abs=1e-3)


def test_repeated_cells_add_no_evidence(tissue):
    doubled = ad.concat([tissue, tissue], index_unique="-")
    np.testing.assert_allclose(
        run(doubled, "scgco", library_key=False, size_factors="total")["log10_pval"],
        run(tissue, "scgco", size_factors="total")["log10_pval"],
    )


def test_pvalues_hold_where_the_published_ones_fail():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(0.5, 1, (400, 1000)) * rng.lognormal(3, 1, 1000))
    table = run(ad.AnnData(counts, obsm={"spatial": rng.random((400, 2))}), "scgco")
    assert (table["pval"] < 0.05).mean() < 0.05 < 0.08 < (table["pval_published"] < 0.05).mean()


def test_a_complete_graph_is_refused(tissue):
    tissue.obsp["spatial_connectivities"] = 1 - np.eye(tissue.n_obs)
    with pytest.raises(ValueError, match="every spot is a neighbour of every other"):
        run(tissue, "scgco")


def test_permutations_give_pvalues():
    tissue = tissues.planted(side=12, n_genes=10, n_spatial=1)
    assert run(tissue, "scgco", n_perms=99, mask_var=np.arange(10) < 2)["pval"].iloc[0] <= 0.01
