import numpy as np
import pytest
from scipy import stats

import tissues
from svgenes.methods.nonparametric import _all_pairs as all_pairs
from tissues import run, toy_reference


def test_matches_the_authors_pvalues(toy):
    ours, theirs = run(toy, "smash")["pval_published"], toy_reference("smash")["pval"]
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-15)


@pytest.mark.parametrize("lattice", [False, True], ids=["scattered", "lattice"])
def test_grid_is_close_to_the_whole_matrices(lattice, monkeypatch):
    tissue = tissues.planted(side=30, n_genes=100, n_spatial=10, lattice=lattice, log_mean=(-1, 1))
    exact = run(tissue, "smash")
    monkeypatch.setattr(all_pairs, "MOST_EXACT_SPOTS", 0)
    rounded, planted = run(tissue, "smash"), tissue.var["planted"]
    np.testing.assert_allclose(rounded["score"][planted], exact["score"][planted], rtol=0.02)
    assert (rounded["log10_pval"] - exact["log10_pval"]).abs().median() < 0.1
    assert stats.spearmanr(rounded["score"], exact["score"])[0] > 0.8
