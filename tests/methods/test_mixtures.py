"""The default method on mixtures: its power, whom it credits, and large sections."""

import numpy as np
import pytest
from scipy import sparse

import svgenes as svg
from spilled_tissues import judged, spots
from tissues import run


@pytest.fixture
def pooled_by_four(monkeypatch):
    monkeypatch.setattr("svgenes.methods.multiscale._mixed._MOST_SPOTS", 4000)
    monkeypatch.setattr("svgenes.methods.multiscale._mixed.LEAST_POOLS", 100)


@pytest.mark.usefixtures("pooled_by_four")
def test_pooled_spots_find_the_patterns_in_their_own_types():
    false, found = judged(spots(n_spots=16_000, n_genes=100, n_types=3, strength=0.4), cell_type_key="proportions")
    assert false <= 0.1
    assert found >= 0.9


@pytest.mark.usefixtures("pooled_by_four")
@pytest.mark.parametrize("is_counts", [True, False])
def test_pooled_spots_give_valid_pvalues_after_shuffling(is_counts):
    tissue = spots(n_spots=16_000, n_genes=150, n_types=3, strength=0, error=0)
    if not is_counts:
        tissue.X = tissue.X.toarray() - 0.5
    tissue.obsm["spatial"] = np.random.default_rng(0).permutation(tissue.obsm["spatial"])
    pvalues = run(tissue, "multiscale", by="group", cell_type_key="proportions")["pval"].dropna()
    assert 0.01 < (pvalues < 0.05).mean() < 0.08
    assert pvalues.min() > 1e-4


def test_genes_too_rare_for_any_type_get_a_status_even_if_they_are_all_that_is_asked_for():
    tissue = spots(n_spots=500, n_genes=30, n_types=3)
    counts = tissue.X.toarray()
    counts[:, :2] = np.arange(500)[:, None] < [2, 5]
    tissue.X = sparse.csr_matrix(counts)
    table = run(tissue, "multiscale", cell_type_key="proportions", mask_var=np.arange(30) < 2)
    assert list(table["status"][["0", "1"]]) == ["detected in fewer than 3 spots", "not the cell type's own"]


def test_weak_patterns_in_mixtures_are_found():
    tissue = svg.datasets.simulate(
        2000, 500, layout="square", mean_count=0.2, category="cell_type", spatial_fraction=0.3, strength=(0.6, 1.9),
        spillover=0.2, proportion_error=0.3, rng=11,
    )  # fmt: skip
    called = run(tissue, "multiscale", cell_type_key="proportions")["significant"][tissue.var_names]
    assert called[tissue.var["cell_type"].notna()].mean() > 0.4
    assert called[~tissue.var["is_spatial"] | tissue.var["marker_of"].notna()].sum() <= 2


@pytest.mark.parametrize(
    "design",
    [
        {"n_types": 2, "mixing": 5, "error": 0, "markers": False, "strength": 1},
        {"n_types": 5, "error": 0.5, "route": "region"},
    ],
    ids=["spots that are all alike", "threefold regional errors"],
)
def test_a_pattern_is_credited_to_its_own_type(design):
    false, found = judged(spots(n_genes=200, **design), cell_type_key="proportions")
    assert false <= 0.15
    assert found >= 0.75
