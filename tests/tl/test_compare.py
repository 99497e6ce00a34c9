"""Comparing conditions, with sections or donors as the replicates."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import svgenes as svg
from svgenes._tools.replicates import compare_groups

KINDS = np.repeat(["flat", "alike", "level", "stronger in B"], [70, 30, 10, 10])


def study(arms="AAABBB", *, depth=1.0, cells=1, seed=0):
    """Each section has its own waves. In arm B, the "level" genes are five times as abundant."""
    rng, sections = np.random.default_rng(seed), {}
    level = rng.lognormal(1, 0.5, len(KINDS))
    for number, arm in enumerate(arms):
        coords = rng.random((400 * (cells if arm == "B" else 1), 2))
        angle, phase = rng.uniform(0, 2 * np.pi, (2, len(KINDS)))
        amplitude = np.select([KINDS == "flat", KINDS == "stronger in B"], [0, 1.0 * (arm == "B")], 0.7)
        wave = np.sin(15 * coords @ [np.cos(angle), np.sin(angle)] + phase)
        mean = level * np.exp(amplitude * rng.lognormal(0, 0.15, len(KINDS)) * wave + 0.5 * coords[:, :1])
        if arm == "B":
            mean *= depth * np.where(KINDS == "level", 5, 1)
        counts = sparse.csr_matrix(rng.poisson(mean).astype(np.float32))
        section = sections[f"s{number}"] = ad.AnnData(counts, obsm={"spatial": coords})
        section.obs["arm"] = arm
    adata = ad.concat(sections, label="section", index_unique="-")
    adata.var["kind"] = KINDS
    return adata


def compared(adata, **arguments):
    result = svg.tl.compare(adata, library_key="section", condition_key="arm", copy=True, **arguments)
    return svg.get.results(result).loc[adata.var_names]


def per_section(adata, labels):
    return np.array(list(labels))[adata.obs["section"].cat.codes]


@pytest.mark.parametrize("arms", [{}, {"depth": 0.2}, {"cells": 4}], ids=str)
def test_three_against_three(arms):
    tables = pd.concat([compared(study(seed=seed, **arms)).assign(kind=KINDS) for seed in range(8)])
    true = tables["kind"] == "stronger in B"
    assert tables.loc[true, "significant"].mean() > 0.9
    assert (tables.loc[true, "effect"] > 0).all()
    assert tables.loc[~true, "significant"].sum() <= 0.1 * tables["significant"].sum()
    assert (tables.loc[tables["kind"].isin(["alike", "level"]), "pval"] < 0.05).mean() < 0.1


@pytest.mark.parametrize("sizes", [(2, 2), (3, 3), (10, 10), (3, 8), (3, 3, 3)], ids=str)
@pytest.mark.parametrize("noise_ratio", [1, 8])
def test_the_test_is_calibrated(sizes, noise_ratio):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    truth = np.where(rng.random((6000, 1)) < 0.4, 0, rng.lognormal(2, 1.5, (6000, 1)))
    variation = rng.lognormal(-1, 0.3, (6000, 1))
    errors = np.where(groups == 0, noise_ratio, 1) * rng.lognormal(0, 0.2, (6000, len(groups)))
    estimates = truth * rng.gamma(variation**-2, variation**2, errors.shape) + errors * rng.normal(size=errors.shape)
    p = np.exp(compare_groups(estimates, errors, groups, None).log_p)
    assert 0.02 < (p < 0.05).mean() < 0.06
    assert (p < 0.001).mean() < 0.002


def test_one_strong_gene_gives_the_plain_tests_on_logarithms():
    values, groups = np.array([1.0, 1.5, 1.2, 2.0, 3.3, 2.1]), np.repeat([0, 1], 3)
    arguments = values[None], np.full((1, 6), 1e-6), groups
    for blocks, plain in ((None, stats.ttest_ind), (np.tile(np.arange(3), 2), stats.ttest_rel)):
        test = compare_groups(*arguments, blocks)
        assert np.exp(test.log_p[0]) == pytest.approx(plain(*np.log(values).reshape(2, 3)).pvalue, rel=1e-5)
        assert np.diff(test.levels[0]) == pytest.approx(np.diff(np.log(values).reshape(2, 3).mean(axis=1)), rel=1e-5)


def test_what_is_stored(tmp_path):
    adata = study()
    svg.tl.detect(adata, "sparkx")
    var = adata.var.copy()
    svg.tl.compare(adata, condition_key="arm", reference="B", min_effect=0.5)
    pd.testing.assert_frame_equal(adata.var, var)
    adata.write_h5ad(tmp_path / "data.h5ad")
    adata = ad.read_h5ad(tmp_path / "data.h5ad")
    table = svg.get.results(adata)
    best = table.iloc[:5]
    assert (best["significant"] & (best["effect"] < -0.5) & (best["strongest"] == "B")).all()
    assert adata.uns["svg"]["compare"]["params"]["effect"].endswith("A / B")
    means = (
        svg.get.results(adata, by="library").groupby(["condition", "gene"], observed=True)["spatial_variance"].mean()
    )
    stored = svg.get.results(adata, by="condition").set_index(["condition", "gene"])["spatial_variance"]
    np.testing.assert_allclose(stored, means.loc[stored.index], atol=1e-12)


def test_three_conditions_and_a_gene_that_sections_lack():
    adata = study("AABBCC")
    counts = adata.X.toarray()
    counts[adata.obs["section"] == "s0", :2] = counts[adata.obs["section"] == "s2", 1] = 0
    adata.X = counts
    table = compared(adata)
    assert table["status"].iloc[:2].tolist() == ["ok", "tested in too few replicates"]
    true = table[KINDS == "stronger in B"]
    assert (true["significant"] & (true["strongest"] == "B")).all()


def test_copies_of_a_donor_are_no_replicates():
    adata = study()
    twice = ad.concat({"x": adata, "y": adata}, label="copy", index_unique="-")
    twice.obs["donor"] = twice.obs["section"]
    twice.obs["section"] = twice.obs["donor"].astype(str) + twice.obs["copy"].astype(str)
    table, expected = compared(twice, donor_key="donor"), compared(adata)
    assert (table["n_replicates"] == 6).all()
    assert table["df"].max() <= 24
    assert abs(table["score"].iloc[-10:].mean() - expected["score"].iloc[-10:].mean()) < 1


def test_donors_in_both_conditions_are_paired():
    adata = study()
    adata.obs["donor"] = per_section(adata, "pqrpqr")
    svg.tl.compare(adata, condition_key="arm", donor_key="donor")
    assert adata.uns["svg"]["compare"]["params"]["paired"]
    assert svg.get.results(adata).loc[adata.var_names[-10:], "significant"].all()


def test_units_and_unlabelled_sections_do_not_matter():
    adata = study("AAABBBA")
    expected = compared(adata[adata.obs["section"] != "s6"])
    adata.obs.loc[adata.obs["section"] == "s6", "arm"] = None
    adata.obsm["spatial"] = 1000 * adata.obsm["spatial"] + 5
    np.testing.assert_allclose(compared(adata)["pval"], expected["pval"], rtol=1e-6)
    adata.obsm["spatial"][adata.obs["arm"] == "B"] /= 1000
    assert compared(adata)["significant"].iloc[-10:].all()


@pytest.mark.parametrize(
    ("arms", "arguments", "message"),
    [
        ("AAAAAB", {}, "at least 2 sections in each condition"),
        ("AAAAAA", {}, "at least two conditions"),
        ("AAABBB", {"donor_key": "arm"}, "at least 2 donors"),
        ("AAABBB", {"donor_key": "side"}, "constant within a section"),
        ("AAABBB", {"library_key": False}, "several sections"),
        ("AAABBB", {"reference": "C"}, "reference"),
        ("AAABBB", {"layer": "scaled"}, "needs raw counts"),
        ("AAAABB", {"mask_obs": "small"}, "Too few replicates"),
    ],
)
def test_bad_designs_are_refused(arms, arguments, message):
    adata = study(arms)
    adata.obs["side"] = adata.obsm["spatial"][:, 0] > 0.5
    adata.obs["small"] = np.arange(adata.n_obs) < 2003
    adata.layers["scaled"] = np.random.default_rng(0).normal(size=adata.shape)
    with pytest.raises(ValueError, match=message):
        svg.tl.compare(adata, **{"library_key": "section", "condition_key": "arm"} | arguments)
    assert "svg" not in adata.uns


def waves(*, depth=1.0, seed=0):
    """In arm B, genes 0 to 9 have waves of twice the length, and genes 10 to 29 of half the amplitude."""
    rng, sections, genes = np.random.default_rng(seed), {}, np.arange(140)
    for number, arm in enumerate("AAAABBBB"):
        coords, (angle, phase) = rng.random((900, 2)), rng.uniform(0, 2 * np.pi, (2, 140))
        frequency = np.where((arm == "B") & (genes < 10), 9, 18) * rng.lognormal(0, 0.08, 140)
        amplitude = np.where(genes < 60, 0.7, 0) * np.where((arm == "B") & (genes >= 10) & (genes < 30), 0.5, 1)
        wave = np.sin(frequency * (coords @ [np.cos(angle), np.sin(angle)]) + phase)
        counts = rng.poisson(5 * (depth if arm == "B" else 1) * np.exp(amplitude * wave))
        section = sections[f"s{number}"] = ad.AnnData(counts, obsm={"spatial": coords})
        section.obs["arm"] = arm
    return ad.concat(sections, label="section", index_unique="-")


@pytest.mark.parametrize("depth", [1, 0.3])
def test_a_change_of_length_is_told_from_a_change_of_strength(depth):
    adata = waves(depth=depth)
    svg.tl.compare(adata, condition_key="arm")
    table = svg.get.results(adata).loc[adata.var_names]
    assert table["scale_significant"].iloc[:10].sum() >= 9
    assert table["scale_effect"].iloc[:10].mean() == pytest.approx(1, abs=0.25)
    assert table["scale_significant"].iloc[10:].sum() <= 2
    assert table["significant"].iloc[10:30].sum() >= 15
    assert table["scale_pval"].iloc[60:].isna().all()
    lengths = svg.get.results(adata, by="condition").pivot(index="gene", columns="condition", values="half_length")
    np.testing.assert_allclose(np.log2(lengths["B"] / lengths["A"]).loc[table.index], table["scale_effect"])


def test_levels_are_matched_by_length_where_sections_start_at_different_ones():
    adata = waves()
    adata.obs["kept"] = (adata.obs["arm"] == "A") | (np.arange(adata.n_obs) % 4 == 0)
    table = compared(adata, mask_obs="kept", finest_scale=0.02)
    assert (table["scale_pval"].iloc[30:60] < 0.05).mean() < 0.2
    assert (table["scale_pval"].iloc[:10] < 0.05).mean() > 0.7
