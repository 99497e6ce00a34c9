"""The default tests normalised counts as the counts that they came from, and nothing else as counts."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse, stats

import svgenes as svg
from svgenes._matrix import storage
from svgenes._matrix.matrix import read_matrix
from svgenes._read.recovery import recover_counts
from tissues import planted, run


@pytest.mark.parametrize("log", [np.log1p, lambda values: np.log2(1 + values), np.asarray], ids=["ln", "log2", "none"])
@pytest.mark.parametrize(
    "question", [{}, {"domain_key": "domain"}, {"cell_type_key": "proportions"}, {"size_factors": "area"}], ids=str
)
def test_the_default_gives_the_result_of_the_counts_for_normalised_counts(tissue, log, question):
    counts = tissue.X.toarray()
    counts[0], counts[1] = 0, np.where(counts[1] == 1, 3, counts[1])
    tissue.X = counts
    expected = run(tissue, **question)
    tissue.X = log(counts * 1e4 / np.maximum(counts.sum(axis=1, keepdims=True), 1)).astype(np.float32)
    pd.testing.assert_frame_equal(run(tissue, **question), expected)


@pytest.mark.parametrize(
    "change",
    [np.sqrt, stats.zscore, lambda x: (x > 2) / 2, lambda x: np.exp(x / 7)],
    ids=["root", "scaled", "binary", "exp"],
)
def test_other_values_are_not_taken_for_counts(tissue, change):
    tissue.X = change(tissue.X.toarray().astype(float))
    svg.tl.detect(tissue)
    assert not tissue.uns["svg"]["multiscale"]["params"]["values"].startswith("counts")


def scaled(adata, **options):
    adata = adata.copy()
    adata.X = adata.X.toarray()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.scale(adata, **options)
    return adata


@pytest.mark.parametrize("zero_center", [True, False])
@pytest.mark.parametrize("form", ["dense", "fortran", "csr", "csc", "dask", "backed"])
def test_scaling_is_undone(tissue, zero_center, form, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "DISK_STRIPE", 1500)
    monkeypatch.setattr(storage, "MEMORY_STRIPE", 300)
    adata = scaled(tissue, zero_center=zero_center)
    forms = {"fortran": np.asfortranarray, "csr": sparse.csr_matrix, "csc": sparse.csc_matrix, "dask": da.from_array}
    adata.X = forms.get(form, np.asarray)(adata.X)
    if form == "backed":
        adata.write_h5ad(tmp_path / "scaled.h5ad")
        adata = ad.read_h5ad(tmp_path / "scaled.h5ad", backed="r")
    np.testing.assert_allclose(run(adata)["score"], run(tissue)["score"], rtol=1e-9)


def test_scaling_is_undone_in_a_subset_of_spots_and_genes(tissue):
    part = np.s_[::2, ::-2]
    np.testing.assert_allclose(run(scaled(tissue)[part].copy())["score"], run(tissue[part].copy())["score"], rtol=1e-9)


@pytest.mark.parametrize("zero_center", [True, False])
def test_clipped_values_become_counts_no_larger_than_the_true_ones(zero_center):
    tissue = planted(n_genes=200, log_mean=(-1.5, 2))
    tissue = tissue[:, (tissue.X > 0).sum(axis=0).A1 > 0].copy()
    adata, truth = scaled(tissue, zero_center=zero_center, max_value=6), tissue.X.toarray()
    rows = np.arange(adata.n_obs)
    matrix = read_matrix(adata, None, rows >= 0, np.zeros(adata.n_vars, bool), 1)
    with recover_counts(adata, None, matrix).genes(rows) as source:
        found = source.read(np.arange(adata.n_vars)).toarray()
    clipped = np.abs(adata.X) == 6
    assert clipped.sum() > 50
    np.testing.assert_array_equal(found[~clipped], truth[~clipped])
    above = adata.X == 6
    assert ((found[above] >= 1) & (found[above] <= truth[above])).all()


@pytest.mark.parametrize("fault", ["corrected", "other statistics", "text"])
def test_columns_that_do_not_describe_the_values_are_not_trusted(tissue, fault):
    adata, rng = scaled(tissue), np.random.default_rng(0)
    if fault == "corrected":
        adata.X += rng.normal(0, 0.01, adata.shape)
    else:
        adata.var["std"] = "high" if fault == "text" else rng.permutation(adata.var["std"].to_numpy())
    svg.tl.detect(adata)
    assert adata.uns["svg"]["multiscale"]["params"]["values"] == "residuals or scaled values"
