"""Scores and gene sets are tested like genes."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import svgenes as svg
from uneven import counted, field, flat_means


@pytest.fixture(params=range(2))
def faint(request):
    """Fifty genes that share a pattern too weak to call in any one, and sets of those and of flat genes."""
    rng = np.random.default_rng(request.param)
    coords, means = flat_means(rng, n_genes=600, level=0.6)
    means[:, :50] *= np.exp(0.055 * field(coords, 0.15, rng))[:, None]
    adata = counted(coords, means, rng)
    flat = {f"flat{n}": list(rng.choice(adata.var_names[50:], 10 + n, replace=False)) for n in range(100)}
    return adata, {"faint": list(adata.var_names[:50])} | flat


def assert_only_faint(adata, features):
    svg.tl.detect(adata, features=features)
    table = svg.get.results(adata)
    assert table.index[0] == "faint"
    assert table["significant"].iloc[0]
    assert table["significant"].sum() <= 2
    return table


def test_a_set_is_called_where_its_genes_are_not(faint):
    adata, sets = faint
    svg.tl.detect(adata)
    assert adata.var["spatially_variable"].sum() <= 3
    before = adata.var.copy()
    assert_only_faint(adata, sets)
    pd.testing.assert_frame_equal(adata.var, before)
    assert list(adata.uns["svg"]) == ["multiscale", "multiscale_features"]


def test_sets_from_a_file_or_a_table_are_those_of_a_dict(faint, tmp_path):
    adata, sets = faint
    expected = assert_only_faint(adata, sets)
    lines = ["\t".join([name, "about it", *genes, "unknown", ""]) for name, genes in sets.items()]
    (tmp_path / "sets.gmt").write_text("\r\n".join([*lines, ""]), "utf-8-sig")
    long = pd.DataFrame([(name, gene) for name, genes in sets.items() for gene in genes], columns=["source", "target"])
    for features in (tmp_path / "sets.gmt", long):
        pd.testing.assert_frame_equal(assert_only_faint(adata, features), expected)
    signs = np.where(long["source"] == "faint", 1, np.resize([1, -0.5], len(long)))
    assert_only_faint(adata, long.assign(weight=signs))
    adata.write_h5ad(tmp_path / "saved.h5ad")
    assert svg.get.results(ad.read_h5ad(tmp_path / "saved.h5ad")).index[0] == "faint"


def test_scores_that_follow_depth_are_not_called(faint):
    adata, sets = faint
    counts = adata.to_df()
    logged = np.log1p(1e4 * counts.div(counts.sum(axis=1), axis=0))
    adata.obsm["scores"] = pd.DataFrame({name: logged[genes].mean(axis=1) for name, genes in sets.items()})
    expected = assert_only_faint(adata, "scores")
    adata.obs[["faint", "flat1"]] = adata.obsm["scores"][["faint", "flat1"]]
    table = assert_only_faint(adata, ["faint", "flat1"])
    np.testing.assert_allclose(table["score"], expected["score"][table.index])


def test_labels_and_partly_missing_scores(tissue):
    tissue.obs["x"] = np.where(np.arange(tissue.n_obs) % 5, tissue.obsm["spatial"][:, 0], np.nan)
    svg.tl.detect(tissue, features="x")
    assert svg.get.results(tissue)["significant"].all()
    svg.tl.detect(tissue, "moran", features=["domain", "cell_type"])
    called = svg.get.results(tissue).query("significant").index
    assert set(called) == {"domain: L1", "domain: L2/3", "domain: white matter"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": ["g1"]}, "mask_var"),
        ({"features": ["aera"]}, "area"),
        ({"features": {"set": ["G1"]}}, "No gene of the sets"),
        ({"features": pd.DataFrame({"a": [1]})}, "'source'"),
        ({"features": []}, "nothing"),
        ({"features": "area", "method": "spark"}, "raw counts"),
    ],
)
def test_bad_features_name_their_cause(tissue, arguments, message):
    with pytest.raises((KeyError, ValueError), match=message):
        svg.tl.detect(tissue, **arguments)
    assert "svg" not in tissue.uns


@pytest.mark.parametrize("line", ["set\tabout it", "\tabout it\tg0", "set,about it,g0"])
def test_a_line_of_a_gmt_file_is_never_passed_over(tissue, tmp_path, line):
    (tmp_path / "sets.gmt").write_text(f"whole\tabout it\tg0\tg1\n\t\t\n{line}\n")
    with pytest.raises(ValueError, match="Line 3 of"):
        svg.tl.detect(tissue, features=tmp_path / "sets.gmt")
