import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

import svgenes as svg
import tissues

run = svg.benchmark.run


@pytest.fixture(scope="module")
def simulated():
    return svg.datasets.simulate(400, 400, n_sections=2, spatial_fraction=0.25, n_domains=3)


def wide(scores):
    return scores.pivot(index="method", columns="metric", values="value")


def test_metrics_have_their_known_values_for_known_entrants(simulated):
    truth, rng = simulated.var["is_spatial"], np.random.default_rng(0)
    even = (truth.groupby(truth).cumcount() + 0.5) / 300

    def oracle(adata):
        assert "is_spatial" not in adata.var
        adata.X = None
        return pd.DataFrame({"pval": even.where(~truth, 1e-9 * even)}).iloc[::-1]

    entrants = {
        "oracle": oracle,
        "calls all": lambda adata: {"pval": rng.uniform(0, 1e-4, adata.n_vars)},
        "moran": "moran",
        "abundance": lambda adata: {"score": adata.X.mean(axis=0).A1},
        "along x": lambda adata: {"score": adata.X.multiply(1 / adata.X.sum(axis=0)).T @ adata.obsm["spatial"][:, 0]},
    }
    scores = run(entrants, simulated)
    table = wide(scores)
    perfect = ["power", "power: ring", "average precision", "rotation stability"]
    np.testing.assert_allclose(table.loc["oracle", perfect], 1)
    assert table.loc["oracle", "calibration error"] == pytest.approx(0)
    assert table.loc["oracle", "FDR"] == pytest.approx(4 / 104)
    assert table.loc["oracle", "domain recovery"] > 0.5
    assert table.loc["calls all", ["calibration error", "FDR"]].tolist() == pytest.approx([0.95, 0.75])
    assert table.loc["calls all", "power"] < 0.15
    assert table.loc["calls all", "average precision"] == pytest.approx(0.25, abs=0.08)
    assert table.loc["abundance", "section agreement"] < 0.02
    assert table.loc["moran", "section agreement"] > 0.25
    assert table.loc["abundance", ["calibration error", "FDR"]].isna().all()
    assert table.loc["along x", "rotation stability"] < 0.95
    lower = set(scores.loc[~scores["higher_is_better"], "metric"])
    assert lower == {"calibration error", "FDR", "seconds", "peak MiB"}
    assert scores["value"].notna().all()


def test_memory_is_the_entrants_own(tissue):
    def hungry(adata):
        return {"score": np.ones(2**22)[: adata.n_vars].copy()}

    assert run(hungry, tissue, metrics="memory")["value"].item() == pytest.approx(32, abs=1)


def test_without_truth_calibration_comes_from_a_null_copy(simulated):
    real = simulated.copy()
    real.var = real.var[[]]
    entrants = {
        "multiscale": "multiscale",
        "sparkx": lambda adata: tissues.run(adata, "sparkx", size_factors="published"),
    }
    table = wide(run(entrants, real, metrics=["calibration", "power"]))
    assert list(table) == ["calibration error"]
    assert table.loc["multiscale"].item() < 0.03
    assert table.loc["sparkx"].item() > 0.3
    assert "svg" not in real.uns


@pytest.mark.parametrize(("category", "name"), [("cell_type", "cell-type-specific"), ("domain", "domain marker")])
def test_each_category_has_its_own_truth(category, name):
    adata = svg.datasets.simulate(800, 200, category=category, strength=1, mean_count=5)

    def overall(adata, **labels):
        assert list(labels) == [f"{category}_key"]
        return tissues.run(adata)[["pval", "score"]]

    scores = run(["multiscale", overall], adata, category=category, metrics=["fdr", "power"])
    table = wide(scores)
    assert set(scores["category"]) == {name}
    assert table.loc["multiscale", "power: right group"] > 0.8
    assert table.loc["multiscale", "FDR"] < 0.2
    # Markers of a cell type are spatial, but not within their type.
    assert (table.loc["overall", "FDR"] > 0.3) == (category == "cell_type")


def test_the_default_tissues_show_the_gain_from_allowing_for_depth():
    scores = run(["moran", svg.methods.SparkX()], metrics="power")
    power = scores.query("metric == 'power'").pivot(index="dataset", columns="method", values="value")
    assert (power["moran"] > power["sparkx"]).to_dict() == {"cells": True, "spots": True}


def test_a_method_that_refuses_is_left_out(caplog):
    solid = tissues.planted(n_axes=3)
    flat_only = svg.get.methods().query("not three_d and category == 'overall'").index[0]
    assert set(run([flat_only, "sparkx"], solid, metrics="time")["method"]) == {"sparkx"}
    assert "cannot take 3D" in caplog.text
    with pytest.raises(ValueError, match="Nothing could be scored"):
        run(flat_only, solid)


@pytest.mark.parametrize(
    ("methods", "arguments", "error", "message"),
    [
        (lambda adata: np.ones(adata.n_vars), {}, TypeError, "'pval', 'score' or both"),
        (lambda adata: {"score": [1, 2]}, {}, ValueError, "a row for each gene"),
        (lambda adata: {"pval": np.full(adata.n_vars, 2)}, {}, ValueError, "outside 0 to 1"),
        (["moran", "moran"], {}, ValueError, "same name"),
        ("moran", {"metrics": "powr"}, ValueError, "Did you mean 'power'"),
        ("moran", {"category": "domain"}, ValueError, "None of the methods"),
        ("despace", {"domain_key": "layer"}, KeyError, "layer"),
        ("moran", {"domain_key": "layer"}, KeyError, "layer"),
        ("multiscale", {"cell_type_key": "cell_type"}, ValueError, "category='cell_type'"),
        ("moran", {"metrics": []}, ValueError, "metrics is empty"),
    ],
)
def test_bad_entries_are_named(tissue, methods, arguments, error, message):
    with pytest.raises(error, match=message):
        run(methods, tissue, **arguments)


def test_a_layout_that_a_method_cannot_test_is_a_refusal(tissue, caplog):
    tissue.obs["domain"] = "all the same"
    scores = run(["despace", lambda adata, domain_key: {"score": np.arange(adata.n_vars)}], tissue, metrics="time")
    assert list(scores["method"]) == ["<lambda>"]
    assert "only one domain" in caplog.text


def test_a_crash_is_no_refusal(tissue, monkeypatch):
    def score(self, state, block):
        raise np.linalg.LinAlgError("Singular matrix")

    monkeypatch.setattr(svg.methods.SparkX, "score", score)
    with pytest.raises(ValueError, match="(?s)Singular matrix.*sparkx on the data set 'mine'"):
        run(["moran", "sparkx"], {"mine": tissue}, metrics="time")


def test_refusing_the_turned_copy_costs_only_its_metrics(tissue, monkeypatch, caplog):
    prepare = svg.methods.SparkX.prepare

    def upright_only(self, section, survey):
        if not np.allclose(np.ptp(section.coords, axis=0), np.ptp(tissue.obsm["spatial"], axis=0), rtol=0.1):
            raise svg.methods.UntestableSectionError("it is turned")
        return prepare(self, section, survey)

    monkeypatch.setattr(svg.methods.SparkX, "prepare", upright_only)
    assert list(run("sparkx", tissue, metrics=["rotation", "calibration"])["metric"]) == ["calibration error"]
    assert "no rotation score" in caplog.text


def test_the_data_arguments_reach_the_data(tissue):
    tissue.obsm["xy"], tissue.obs["half"] = tissue.obsm.pop("spatial"), np.arange(tissue.n_obs) % 2
    scores = run("moran", tissue, metrics="agreement", spatial_key="xy", library_key="half")
    assert list(scores["metric"]) == ["section agreement"]


def test_summaries_average_each_kind_and_set_the_default_apart(simulated):
    methods = ["multiscale", "moran", "geary", "sparkx", "bsp"]
    scores = run(methods, {"mine": simulated}, metrics="ranking", graphs=["Delaunay", "radius"])
    value = scores.set_index("method")["value"]
    assert len(value) == 9
    assert value["moran"] != value["moran (radius)"]
    expected = {
        "methodology": {"graph": ["moran", "geary"], "kernel": ["sparkx"], "kernel-free": ["bsp"]},
        "graph": {"published": ["moran", "geary"]}
        | {graph: [f"moran ({graph})", f"geary ({graph})"] for graph in ("Delaunay", "radius")},
        "technology": {"mine": methods[1:]},
    }
    for by, kinds in expected.items():
        summary = svg.benchmark.summarise(scores, by)
        assert list(summary[by]) == list(kinds)
        np.testing.assert_allclose(summary["value"], [value[names].mean() for names in kinds.values()])
        assert list(summary["best_method"]) == [value[names].idxmax() for names in kinds.values()]
        assert (summary["default"] == value["multiscale"]).all()
        axes = svg.pl.benchmark(summary, show=False)
        assert len(axes.get_yticklabels()) == len(kinds) + 1
        plt.close(axes.figure)


def test_a_summary_by_technology_brings_its_own_tissues():
    summary = run(["multiscale", "moran"], metrics="ranking", by="technology")
    assert list(summary["technology"]) == ["Visium", "Visium HD", "Slide-seq", "Xenium"]
    # Three tenths of the genes are planted, and no tissue is so easy that it tells nothing.
    assert summary["default"].between(0.5, 0.9).all()
    with pytest.raises(ValueError, match="technologies"):
        run("moran", "Visium")
