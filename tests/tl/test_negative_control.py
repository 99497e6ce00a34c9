from dataclasses import dataclass, replace
from typing import ClassVar

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import svgenes as svg
import tissues
from svgenes.methods import Info, Method

control = svg.tl.negative_control
INFO = Info(key="left_right", name="Left and right", family="regression", test="fixed effect", null="", citation="")


@dataclass(frozen=True, kw_only=True)
class LeftRight(Method):
    """Welch's test of the rates in the tissue's two halves, with faults to order."""

    overconfidence: float = 1
    info: ClassVar[Info] = INFO

    def score(self, state, block):
        rates, left = block.toarray() / state.depth[:, None], state.coords[:, 0] < np.median(state.coords[:, 0])
        z = self.overconfidence * np.abs(stats.ttest_ind(rates[left], rates[~left], equal_var=False).statistic)
        return {"score": z, "log_pval": np.log(2) + stats.norm.logsf(z)}


class RankingOnly(LeftRight):
    info: ClassVar[Info] = replace(INFO, pvalues=False)

    def score(self, state, block):
        return {"score": super().score(state, block)["score"]}


class BlindToTypes(LeftRight):
    info: ClassVar[Info] = replace(INFO, category="cell_type")


@pytest.fixture
def uneven():
    """Depth and cell types change from left to right. 20 genes have a gradient, and the next 100 mark a type."""
    rng = np.random.default_rng(0)
    coords = rng.uniform(size=(600, 2))
    x, genes = coords[:, :1], np.arange(800)
    is_b = rng.random((600, 1)) < x
    mean = np.exp(x) * np.exp((2 * x - 1) * (genes < 20) * (-1) ** genes)
    mean *= np.where((genes >= 20) & (genes < 120) & (is_b == genes % 2), 3, 1)
    obs = pd.DataFrame({"type": pd.Categorical(np.where(is_b[:, 0], "B", "A")), "area": np.exp(x[:, 0])})
    counts = sparse.csr_matrix(rng.poisson(mean * rng.gamma(4, 0.25, mean.shape)), dtype=np.float32)
    return ad.AnnData(counts, obs=obs.set_axis(obs.index.astype(str)), obsm={"spatial": coords})


def passes(row):
    return row["n_significant"] <= 2 and 0.025 < row["share_below_0.05"] < 0.075


def fails(row):
    return row["n_significant"] > 50 and row["empirical_fdr"] > 0.3


def test_shuffling_exposes_a_wrong_null_distribution(uneven):
    assert passes(control(uneven, LeftRight(), nulls="shuffled").loc["shuffled"])
    assert fails(control(uneven, LeftRight(overconfidence=2), nulls="shuffled").loc["shuffled"])


@pytest.mark.parametrize("size_factors", ["published", None])
def test_the_depth_copy_exposes_a_method_that_ignores_depth(uneven, size_factors):
    blind = control(uneven, "sparkx", size_factors=size_factors)
    assert passes(blind.loc["shuffled"])
    assert fails(blind.loc["depth"])


@pytest.mark.parametrize("size_factors", ["total", "area"])
def test_both_copies_pass_a_method_that_allows_for_depth(uneven, size_factors):
    summary = control(uneven, LeftRight(), size_factors=size_factors)
    assert summary.loc["observed", "n_significant"] > 100
    assert passes(summary.loc["shuffled"])
    assert passes(summary.loc["depth"])
    assert summary["empirical_fdr"].max() < 0.1


@pytest.mark.parametrize("method", [BlindToTypes(), LeftRight()])
def test_the_cell_type_copy_exposes_a_method_that_ignores_the_types(uneven, method):
    summary = control(uneven, method, cell_type_key="type")
    assert passes(summary.loc["depth"])
    assert fails(summary.loc["cell_types"])


def test_the_cell_type_copy_keeps_the_rates_of_mixed_types(uneven):
    is_b = (uneven.obs["type"] == "B").to_numpy()
    uneven.obsm["mixture"] = np.c_[0.1 + 0.8 * is_b, 0.9 - 0.8 * is_b]
    control(uneven, LeftRight(), cell_type_key="mixture", nulls="cell_types")
    null = uneven.uns["svg"]["negative_control"]["null"].query("null == 'cell_types'")
    assert null["significant"].to_numpy()[20:120].mean() > 0.9
    assert null["significant"].to_numpy()[120:].mean() < 0.05


def test_the_cell_type_copy_passes_a_method_that_allows_for_the_types(uneven):
    assert passes(control(uneven, cell_type_key="type", nulls="cell_types").loc["cell_types"])
    assert passes(control(uneven, LeftRight(), within="type", nulls="depth").loc["depth"])


def test_domain_methods_are_checked(tissue):
    summary = control(tissue, domain_key="domain")
    assert summary.loc["observed", "n_significant"] >= 6
    assert summary["n_significant"].iloc[1:].max() <= 1


def test_spots_stay_in_their_section(uneven):
    """The halves differ only between sections, which a shuffle within them keeps and does not test."""
    other = uneven.copy()
    other.X = other.X[:, ::-1] * 5
    study = ad.concat({"a": uneven, "b": other}, label="section", index_unique="-")
    summary = control(study, LeftRight(), mask_var=np.arange(800) % 2 == 0)
    assert summary["n_tested"].tolist() == [400] * 3
    assert summary["n_significant"].iloc[1:].max() <= 2


@pytest.mark.parametrize("sections", [False, True])
def test_a_ranking_gets_an_empirical_fdr(uneven, sections):
    uneven.obs["section"] = np.arange(600) % 2 * sections
    summary = control(uneven, RankingOnly())
    assert summary.loc["observed", "n_significant"] == 80
    assert summary["n_significant"].iloc[1:].max() <= 2
    assert (svg.get.results(uneven, "negative_control")["empirical_fdr"].iloc[:50] < 0.05).all()


def test_each_genes_empirical_fdr_is_the_plain_ratio(uneven):
    control(uneven, LeftRight(overconfidence=1.5), nulls="depth")
    null = uneven.uns["svg"]["negative_control"]["null"]
    real, false = (null.loc[null["null"] == kind, "log10_pval"].to_numpy() for kind in ("observed", "depth"))
    ratios = np.array([(false <= p).sum() / (real <= p).sum() for p in real])
    expected = [min(1, ratios[real >= p].min()) for p in real]
    found = svg.get.results(uneven, "negative_control").loc[uneven.var_names, "empirical_fdr"]
    np.testing.assert_allclose(found, expected)


def test_it_leaves_detects_results_in_place_and_survives_a_file(tissue, tmp_path):
    svg.tl.detect(tissue, "sparkx", n_top_genes=3)
    var, latest, counts = tissue.var.copy(), svg.get.results(tissue), tissue.X.copy()
    summary = control(tissue, LeftRight())
    pd.testing.assert_frame_equal(tissue.var, var)
    pd.testing.assert_frame_equal(svg.get.results(tissue), latest)
    assert (counts != tissue.X).nnz == 0

    tissue.write_h5ad(tmp_path / "tissue.h5ad")
    backed = ad.read_h5ad(tmp_path / "tissue.h5ad", backed="r")
    stored = backed.uns["svg"]["negative_control"]
    np.testing.assert_array_equal(stored["summary"], summary)
    assert list(stored["null"]) == ["null", "gene", "pval", "log10_pval", "score", "significant"]
    np.testing.assert_allclose(control(backed, LeftRight(), n_jobs=1), summary)
    backed.file.close()


def test_normalised_values_are_only_shuffled(tissue, caplog):
    tissue.X = np.log(tissue.X.toarray() + np.random.default_rng(0).uniform(1, 2, tissue.shape))
    with pytest.raises(ValueError, match="nulls='depth' needs raw counts"):
        control(tissue, "sparkx", nulls="depth")
    assert "svg" not in tissue.uns
    assert list(control(tissue, "sparkx").index) == ["observed", "shuffled"]
    assert "needs raw counts" in caplog.text


def test_copy_and_bad_arguments_leave_the_object_alone(tissue):
    assert "named" in control(tissue, "sparkx", key_added="named", copy=True).uns["svg"]
    for nulls, message in [("shufled", "Did you mean"), ("cell_types", "needs cell_type_key"), ([], "empty")]:
        with pytest.raises(ValueError, match=message):
            control(tissue, "sparkx", nulls=nulls)
    assert "svg" not in tissue.uns


def test_sparkx_calls_thousands_of_null_genes_on_the_cortex():
    summary = control(tissues.real("dlpfc_151673"), "sparkx", size_factors="published")
    assert summary.loc["depth", "n_significant"] > 3000
    assert summary.loc["shuffled", "n_significant"] <= 5


def test_recovered_counts_can_be_redrawn(uneven):
    expected = svg.tl.negative_control(uneven, nulls="depth")
    uneven.X = uneven.X.log1p()
    pd.testing.assert_frame_equal(svg.tl.negative_control(uneven, nulls="depth"), expected)
