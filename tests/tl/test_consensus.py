import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import svgenes as svg
import tissues
from svgenes.tl._consensus import partial_conjunction

THREE = ["multiscale", "moran", "sparkx"]


def joined(adata, key="consensus"):
    return list(adata.uns["svg"][key]["params"]["methods"])


def test_it_joins_ranks_by_their_mean_and_pvalues_by_majority(tissue):
    svg.tl.consensus(tissue, methods=THREE)
    found = svg.get.results(tissue).loc[tissue.var_names]
    alone = [tissues.run(tissue, method) for method in THREE]
    _, middle, largest = np.sort([table["pval"] for table in alone], axis=0)
    np.testing.assert_allclose(found["pval"], np.minimum(2 * middle, largest))
    np.testing.assert_allclose(found["mean_rank"], np.mean([table["rank"] for table in alone], axis=0))
    np.testing.assert_array_equal(found["effect"], alone[0]["effect"])
    np.testing.assert_array_equal(tissue.var["svg_rank"], found["rank"])
    assert found.sort_values("rank")["mean_rank"].is_monotonic_increasing
    assert tissue.var["spatially_variable"][tissue.var["planted"]].all()
    assert joined(tissue) == THREE


@pytest.mark.parametrize("min_methods", [None, 1])
def test_the_pvalue_is_valid(min_methods):
    null = tissues.planted(n_genes=3000, n_spatial=0)
    svg.tl.consensus(null, THREE, min_methods=min_methods)
    assert 0.01 < (null.var["svg_pval"] < 0.05).mean() <= 0.06
    assert (null.var["svg_pval"] < 0.001).mean() <= 0.002


def test_one_method_that_calls_everything_is_outvoted():
    adata = svg.datasets.simulate(1000, 400)
    svg.tl.consensus(adata, ["multiscale", "sparkx"], size_factors="published")
    flat = ~adata.var["is_spatial"]
    assert svg.get.results(adata, "sparkx")["significant"][flat].mean() > 0.5
    assert adata.var["spatially_variable"][flat].mean() < 0.03


@given(st.lists(st.floats(-700, 0), min_size=2, max_size=6), st.data())
def test_the_smallest_pvalues_cannot_carry_a_gene(log_p, data):
    least = data.draw(st.integers(1, len(log_p)))
    assert sorted(log_p)[least - 1] <= partial_conjunction(np.array([log_p]), least)[0] <= max(log_p) + 1e-12


def test_matching_runs_are_reused_even_from_a_file(tissue, tmp_path):
    svg.tl.detect(tissue, "moran", fdr=0.2)
    svg.tl.detect(tissue, "sparkx", kernels="single", key_added="linear")
    tissue.write_h5ad(tmp_path / "tissue.h5ad")
    adata = ad.read_h5ad(tmp_path / "tissue.h5ad")
    svg.tl.consensus(adata, ["moran", "linear"])
    assert {key: run["serial"] for key, run in adata.uns["svg"].items()} == {"moran": 1, "linear": 2, "consensus": 3}
    svg.tl.consensus(adata, [svg.methods.SparkX(kernels="single"), "moran"])
    assert joined(adata) == ["linear", "moran"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"mask_var": np.arange(40) < 30},
        {"mask_obs": np.arange(324) > 20},
        {"size_factors": "total"},
        {"covariates": "area"},
        {"kernels": "single"},
        {"library_key": "cell_type"},
    ],
)
def test_a_run_with_other_arguments_is_neither_reused_nor_replaced(tissue, arguments):
    svg.tl.detect(tissue, "sparkx", **arguments)
    before = svg.get.results(tissue)
    svg.tl.consensus(tissue, ["sparkx", "moran"])
    assert joined(tissue) == ["sparkx_2", "moran"]
    pd.testing.assert_frame_equal(svg.get.results(tissue, "sparkx"), before)


@pytest.mark.parametrize(
    "change",
    [
        lambda adata: adata[:, ::-1].copy(),
        lambda adata: adata[5:].copy(),
        tissues.shuffled,
        lambda adata: adata.obsm.update(spatial=adata.obsm["spatial"][::-1].copy()) or adata,
    ],
    ids=["genes", "spots", "counts", "positions"],
)
def test_a_run_on_data_that_has_changed_is_not_reused(tissue, change):
    svg.tl.detect(tissue, "sparkx", key_added="old")
    changed = change(tissue)
    with pytest.raises(ValueError, match="'old' was made on other"):
        svg.tl.consensus(changed, ["moran", "old"])
    assert list(changed.uns["svg"]) == ["old"]
    svg.tl.consensus(changed, ["moran", "sparkx"])
    assert joined(changed) == ["moran", "sparkx"]


def test_domain_markers_are_joined_by_group(tissue, tmp_path):
    svg.tl.consensus(tissue, ["multiscale", "despace"], domain_key="domain")
    assert "spatially_variable" not in tissue.var
    assert tissue.var["svg_domain_group"][:6].tolist() == ["L1", "white matter"] * 3
    tables = [svg.get.results(tissue, key, by="group") for key in [None, *joined(tissue, "consensus_domain")]]
    found, *alone = (table.set_index(["group", "gene"])["pval"].sort_index() for table in tables)
    np.testing.assert_allclose(found, np.maximum(*alone))
    tissue.write_h5ad(tmp_path / "tissue.h5ad")


def test_a_ranking_method_helps_to_rank_and_tests_only_with_permutations(tissue):
    svg.tl.consensus(tissue, ["moran", "hrg"])
    np.testing.assert_allclose(tissue.var["svg_pval"], tissues.run(tissue, "moran")["pval"])
    svg.tl.consensus(tissue, ["moran", "hrg"], n_perms=99)
    assert joined(tissue) == ["moran", "hrg_2"]
    assert tissue.uns["svg"]["consensus"]["params"]["min_methods"] == 2


def test_sections_and_untested_genes():
    study = ad.concat([tissues.planted(seed=seed) for seed in (0, 1)], label="section", index_unique="-")
    result = svg.tl.consensus(study, THREE, mask_var=np.arange(40) < 30, copy=True)
    assert "svg" not in study.uns
    assert set(svg.get.results(result).index[:6]) == set(study.var_names[:6])
    assert svg.get.results(result)["status"].value_counts().to_dict() == {"ok": 30, "masked": 10}


@pytest.mark.parametrize(
    ("methods", "arguments", "message"),
    [
        (["moran", "cside"], {}, r"cannot mix categories.*moran \(overall\).*cside \(cell-type-specific\)"),
        (["despace", "cside"], {"domain_key": "domain"}, "cannot mix categories"),
        ("moran", {}, "at least two"),
        (["sparkx", "SPARK-X"], {}, "twice"),
        (["moran", "hotspott"], {}, "Did you mean 'hotspot'"),
        (THREE, {"min_methods": 4}, "at most 3"),
        (THREE, {"n_perms": 99}, "n_perms is for"),
    ],
)
def test_refusals_leave_the_object_alone(tissue, methods, arguments, message):
    with pytest.raises(ValueError, match=message):
        svg.tl.consensus(tissue, methods, **arguments)
    assert "svg" not in tissue.uns
    assert list(tissue.var) == ["planted"]


def test_other_values_with_the_same_totals_by_spot_are_not_taken_for_the_runs(tissue):
    svg.tl.consensus(tissue, ["multiscale", "moran"])
    tissue.layers["b"] = tissue.X[:, ::-1]
    for result in (
        svg.tl.consensus(tissue, ["multiscale", "moran"], layer="b", copy=True),
        svg.tl.consensus(
            ad.AnnData(tissue.layers["b"], tissue.obs, tissue.var, tissue.uns, obsm=tissue.obsm),
            ["multiscale", "moran"],
            copy=True,
        ),
    ):
        assert joined(result) == ["multiscale_2", "moran_2"]
        assert set(svg.get.results(result).index[:6]) == set(tissue.var_names[-6:])


def test_near_copies_share_one_vote(tissue):
    twins = ["moran", svg.methods.Moran(row_normalize=False)]
    svg.tl.consensus(tissue, [*twins, "sparkx"], key_added="three")
    svg.tl.consensus(tissue, ["moran", "sparkx"])
    three, two = (svg.get.results(tissue, key).loc[tissue.var_names] for key in ("three", "consensus"))
    np.testing.assert_allclose(three[["log10_pval", "mean_rank"]], two[["log10_pval", "mean_rank"]])
    assert list(tissue.uns["svg"]["three"]["params"]["near_copies"]) == ["moran, moran_2"]
    assert "near_copies" not in tissue.uns["svg"]["consensus"]["params"]


def test_methods_that_agree_on_strong_genes_are_no_copies():
    adata = svg.datasets.simulate(600, 120, spatial_fraction=0.9)
    svg.tl.consensus(adata, THREE)
    assert adata.uns["svg"]["consensus"]["params"]["min_methods"] == 2
    assert "near_copies" not in adata.uns["svg"]["consensus"]["params"]


def test_the_methods_own_filters_count(tissue):
    svg.tl.consensus(tissue, [svg.methods.BoostGp(prior=1e-300), "moran"])
    table = svg.get.results(tissue)
    assert (table["padj"] < 0.05).any()
    assert not table["significant"].any()
