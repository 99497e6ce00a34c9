import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import svgenes as svg
import tissues
from spilled_tissues import cells, judged, spots
from svgenes.methods.cell_type._unmixing import Unmixing
from svgenes.methods.multiscale import _own_counts

NOT_OWN = "not the cell type's own"


def by_type(adata):
    return svg.get.results(adata, by="group")


def called(table, group):
    return table[(table["group"] == group) & table["significant"]].sort_values("rank")["gene"].tolist()


@pytest.fixture(scope="module")
def spilled():
    adata = cells(spill=0.2)
    svg.tl.detect(adata, cell_type_key="cell_type")
    return adata


@pytest.mark.parametrize(
    "tissue",
    [
        {"spill": 0},
        {"spill": 0.3},
        {"spill": 0.3, "route": "kernel", "dispersion": 1, "strength": 0.8},
        {"route": "copied", "markers": False},
        {"route": "uneven", "depth_spread": 0.7},
        {"n_types": 12, "strength": 0.7},
        {"kinds": ("induced",)},
        {"n_cells": 16_000, "sampled": 0.3, "spill": 0.25},
        {"hidden": "unlabelled"},
        {"hidden": "dropped", "route": "kernel", "spill": 0.3},
    ],
    ids=str,
)
def test_neighbours_molecules_make_no_calls_and_hide_none(tissue):
    false, found = judged(cells(**tissue))
    assert false <= 0.1
    assert found >= 0.9


def test_a_source_that_shares_another_types_label_misleads_no_third_type():
    false, found = judged(cells(hidden="merged", n_types=5), ignore=["type 0"])
    assert false <= 0.1
    assert found >= 0.9


def test_pooled_cells_give_the_same_answer(monkeypatch):
    monkeypatch.setattr(_own_counts, "_MOST_ENTRIES", 1)
    monkeypatch.setattr(_own_counts, "LEAST_POOLS", 1)
    false, found = judged(cells(spill=0.3))
    assert false <= 0.1
    assert found >= 0.9


@given(st.integers(0, 1000), st.integers(1, 4))
@settings(max_examples=15, deadline=None)
def test_unmixing_leaves_nothing_of_any_mixture_of_the_profiles(seed, n_sources):
    rng = np.random.default_rng(seed)
    profiles = rng.dirichlet(np.ones(60), n_sources + 1)
    patches = rng.poisson(1e5 * rng.dirichlet(np.ones(n_sources + 1), 50) @ profiles)
    unmixing = Unmixing.of(patches, profiles[0], (profiles[1:] - profiles[0]).T, np.ones(n_sources))
    amounts = rng.uniform(0, 100, (5, n_sources + 1))
    np.testing.assert_allclose(unmixing.residuals(amounts @ profiles), 0, atol=0.01)
    np.testing.assert_allclose(amounts @ profiles @ unmixing.estimator[:, 0], amounts.sum(axis=1), rtol=1e-3)


def test_contamination_is_estimated_by_cell_type_and_gene(spilled):
    truth, estimate = spilled.obs["foreign"], spilled.obs["svg_contamination"]
    assert estimate.corr(truth) > 0.9
    assert estimate.mean() == pytest.approx(truth.mean(), rel=0.2)

    shares = svg.get.results(spilled, by="spillover")
    np.testing.assert_allclose(shares.groupby("group", observed=True)["share"].sum(), 1)
    own = shares[shares["group"].astype(str) == shares["source"].astype(str)]["share"]
    assert 1 - own.mean() == pytest.approx(np.average(truth, weights=spilled.X.sum(axis=1).A1), abs=0.02)

    table = by_type(spilled).assign(number=lambda table: table["gene"].astype(int))
    is_foreign = (table["number"] < 96) & (table["number"] % 4 != table["group"].cat.codes)
    assert (table["status"][is_foreign] == NOT_OWN).mean() > 0.95
    assert (table["status"][~is_foreign] == "ok").all()
    assert table["foreign_share"][is_foreign].median() > 0.6 > 0.15 > table["foreign_share"][~is_foreign].median()


def test_types_that_are_merely_alike_exchange_nothing():
    adata = cells(spill=0, markers=False, n_cells=3000)
    svg.tl.detect(adata, cell_type_key="cell_type")
    assert (adata.obs["svg_contamination"] < 0.01).all()


def test_shared_patterns_are_told_from_one_types():
    adata = cells(kinds=("shared", "field"), markers=False)
    svg.tl.detect(adata, cell_type_key="cell_type")
    table = svg.get.results(adata).loc[adata.var_names]
    shared, specific = (table[adata.var["pattern"] == name] for name in ("shared", "field"))
    assert (shared["sharing"] == "shared").mean() > 0.9
    assert (specific["sharing"] == "specific").mean() > 0.75
    assert "shared" not in set(specific["sharing"])
    assert shared["shared_strength"].median() == pytest.approx(1, abs=0.15)
    assert specific["shared_strength"].median() == pytest.approx(0, abs=0.15)
    assert (shared["pval_difference"] < 0.01).mean() < 0.15


def test_within_takes_mingled_labels_for_cell_types_and_leaves_regions_alone(spilled):
    adata = spilled.copy()
    svg.tl.detect(adata, within="cell_type")
    pd.testing.assert_frame_equal(by_type(adata), by_type(spilled))
    assert adata.var["variable_within"].equals(spilled.var["cell_type_variable"])

    adata.obs["side"] = np.where(adata.obsm["spatial"][:, 0] < 0.5, "left", "right")
    svg.tl.detect(adata, within="side")
    assert "foreign_share" not in by_type(adata)


@pytest.mark.parametrize("route", ["noise", "region", "deconvolution"])
def test_errors_in_the_proportions_make_no_calls(route):
    false, found = judged(spots(route=route, n_spots=3000, n_genes=200, strength=0.9), cell_type_key="proportions")
    assert false <= 0.1
    assert found >= 0.75


def test_published_methods_call_no_type_for_anothers_marker():
    adata = cells(spill=0.25, n_cells=3000, n_genes=80)
    svg.tl.detect(adata, "cside", cell_type_key="cell_type")
    table = by_type(adata).assign(number=lambda table: table["gene"].astype(int))
    foreign = table[(table["number"] < 48) & (table["number"] % 4 != table["group"].cat.codes)]
    assert (foreign["padj"] < 0.05).sum() > 5
    assert foreign["significant"].sum() <= 1


def test_null_copies_with_a_fault_catch_a_method_that_ignores_it():
    adata = cells(spill=0.3, n_cells=4000, n_genes=80, markers=False)
    default, naive = (
        svg.tl.negative_control(adata, method, nulls=["cell_types", "spillover"], cell_type_key="cell_type")
        for method in ("multiscale", "cside")
    )
    assert default.loc["spillover", "n_significant"] <= 2
    assert naive.loc["spillover", "n_significant"] > 4 + naive.loc["cell_types", "n_significant"]

    mixed = spots(error=0, n_spots=2000, n_genes=80)
    default, naive = (
        svg.tl.negative_control(mixed, method, nulls="proportion_error", cell_type_key="proportions")
        for method in ("multiscale", "cside")
    )
    assert default["n_significant"].iloc[1] <= 1 < 3 < naive["n_significant"].iloc[1]

    probed = svg.datasets.simulate(3000, 100, mean_count=0.2, background=0.1, spatial_fraction=0)
    assert svg.tl.negative_control(probed, nulls="background").loc["background", "n_significant"] <= 3
    with pytest.raises(ValueError, match="needs a cell_type_key that names labels"):
        svg.tl.negative_control(probed, nulls="spillover")


def test_the_figure_shows_the_stored_shares(spilled, tmp_path):
    spilled.write_h5ad(tmp_path / "cells.h5ad")
    ax = svg.pl.spillover(ad.read_h5ad(tmp_path / "cells.h5ad"), show=False)
    shares = svg.get.results(spilled, by="spillover").set_index(["group", "source"])["share"]
    texts = {tuple(text.get_position()): text.get_text() for text in ax.texts}
    assert texts[1, 0] == f"{100 * shares['type 0', 'type 1']:.0f}"
    assert texts[4, 0] == f"{100 * (1 - shares['type 0', 'type 0']):.0f}"
    assert texts[0, 0] == ""
    with pytest.raises(ValueError, match="no estimate of spill-over"):
        svg.pl.spillover(cells(n_cells=100))


def test_immune_cells_of_a_tumour_get_their_own_genes():
    adata = tissues.real("xenium_breast")
    svg.tl.detect(adata, cell_type_key="cell_type")
    table = by_type(adata)
    assert {"SLAMF7", "MZB1", "SEC11C"} <= set(called(table, "B cells")[:5])
    assert not {"GATA3", "KRT8"} & set(called(table, "B cells"))
    assert "IL7R" in called(table, "T cells")[:3]
    assert not {"POSTN", "AEBP1", "ACTA2", "CCDC80", "CD68", "FCER1G"} & set(called(table, "T cells")[:10])


def test_heat_shock_genes_are_shared_by_the_types_of_a_lung():
    adata = tissues.real("cosmx_lung")
    svg.tl.detect(adata, cell_type_key="cell_type")
    assert (svg.get.results(adata).loc[["HSPA1A", "HSPA1B"], "sharing"] == "shared").all()


def test_a_small_panel_of_many_types_does_not_credit_glia_with_neurons_markers():
    table = tissues.run(tissues.real("osmfish_cortex"), by="group", cell_type_key="cell_type")
    called = table[table["significant"] & table["group"].str.contains("Astro|Oligo|Endothelial|Pericytes")]
    assert not called["gene"].isin(["Lamp5", "Kcnip2"]).any()
    assert {"Sox10", "Plp1", "Flt1", "Aldoc"} <= set(called["gene"])
