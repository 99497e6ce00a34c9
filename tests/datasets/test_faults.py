import anndata as ad
import numpy as np
import pandas as pd
import pytest

import svgenes as svg

simulate = svg.datasets.simulate
CELLS = {"n_spots": 1500, "n_genes": 60, "layout": "scattered", "category": "cell_type"}


def test_spillover_moves_molecules_within_their_section():
    clean, spilled = (simulate(**CELLS, n_sections=2, spillover=share) for share in (0, 0.2))
    for name in clean.obs["section"].cat.categories:
        here = (clean.obs["section"] == name).to_numpy()
        np.testing.assert_array_equal(clean.X[here].sum(axis=0), spilled.X[here].sum(axis=0))
    # About 62% of neighbours are of another type.
    assert np.average(spilled.obs["contamination"], weights=spilled.X.sum(axis=1).A1) == pytest.approx(0.125, abs=0.02)


def test_control_probes_measure_the_background_of_their_field(tmp_path):
    clean, adata = simulate(**CELLS), simulate(**CELLS, background=0.2)
    controls = adata.var["control_probe"].to_numpy()
    assert (controls.sum(), adata.var["is_spatial"].dtype) == (40, bool)
    assert adata.var["cell_type"].array[:60].equals(clean.var["cell_type"].array)
    added = adata.obs[["fov", "background"]].assign(
        controls=adata.X[:, controls].mean(axis=1).A1, genes=(adata.X[:, ~controls] - clean.X).mean(axis=1).A1
    )
    assert added.groupby("fov").mean().corr().to_numpy().min() > 0.95
    assert added["genes"].mean() == pytest.approx(0.2, rel=0.05)
    adata.write_h5ad(tmp_path / "tissue.h5ad")
    assert ad.read_h5ad(tmp_path / "tissue.h5ad").shape == adata.shape


def test_errors_in_proportions_leave_the_counts_alone():
    clean, adata = (simulate(1000, 30, category="cell_type", proportion_error=size) for size in (0, 0.3))
    assert (clean.X != adata.X).nnz == 0
    pd.testing.assert_frame_equal(adata.obsm["true_proportions"], clean.obsm["proportions"])
    np.testing.assert_allclose(adata.obsm["proportions"].sum(axis=1), 1, rtol=1e-5)
    assert adata.obsm["proportions"].corrwith(clean.obsm["proportions"]).mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("name", ["spillover", "background", "proportion_error"])
def test_a_negative_fault_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} must be from 0"):
        simulate(**{name: -0.1})
