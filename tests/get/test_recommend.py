from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import svgenes as svg
import tissues

simulate = svg.datasets.simulate


def suitable(adata, **arguments):
    return set(svg.get.recommend(adata, **arguments).index)


def test_the_advice_can_be_followed(tissue):
    tissue.layers["counts"], tissue.X = tissue.X, tissue.X.log1p()
    advice = svg.get.recommend(tissue)
    assert "svg" not in tissue.uns
    assert advice["reason"].str.len().min() > 10
    for category, part in advice.groupby("category"):
        assert part.index[0] == "multiscale", category
        assert part["arguments"].iloc[0]["layer"] == "counts"
        assert tissues.run(tissue, part.index[0], **part["arguments"].iloc[0])["score"].notna().all()
    assert advice["category"].nunique() == 3


@pytest.mark.parametrize("layout", ["hexagonal", "square", "scattered"])
def test_it_tells_lattices_from_scattered_cells(layout):
    adata = simulate(500, 20, layout=layout, n_sections=2)
    adata.obs = adata.obs[["section"]]
    del adata.obsm["proportions"]
    advice = svg.get.recommend(adata)
    assert (advice.attrs["data"]["arrangement"], advice.attrs["data"]["n_sections"]) == (layout, 2)
    assert set(advice["category"]) == {"overall"}
    on_lattice = svg.get.methods().query("lattice").index.intersection(advice.index)
    assert set(advice.loc[on_lattice, "caution"].str.contains("bins the", case=False)) == {layout == "scattered"}


@pytest.mark.parametrize("variation", [0, 0.4])
def test_uneven_depth_is_measured_and_warned_of(variation):
    advice = svg.get.recommend(simulate(1500, 200, depth_variation=variation, spatial_fraction=0))
    assert advice.attrs["data"]["depth_variation"] == pytest.approx(variation, abs=0.05)
    blind = set(svg.get.methods().query("not adjusts_depth").index) & set(advice.index)
    lingering = {method.info.key for method in svg.methods.all_methods() if method.info.depth_lingers}
    warned = set(advice.index[advice["caution"].str.contains("uneven depth")])
    assert warned == ((blind | lingering) & set(advice.index) if variation else set())


def test_methods_that_would_refuse_are_left_out(tissue):
    catalogue, flat = svg.get.methods(), suitable(tissue)
    assert flat == set(catalogue.index[~catalogue["needs"].str.contains("image")])
    assert flat - suitable(tissues.planted(n_axes=3)) == flat & set(catalogue.query("not three_d").index)
    tissue.X = tissue.X.log1p()
    refusing = flat & set(catalogue.query("needs_counts").index)
    assert flat - suitable(tissue) == refusing - {"sepal"}  # It recovers the counts.
    tissue.X = tissue.X.sqrt()
    assert flat - suitable(tissue) == refusing
    everything = svg.get.recommend(tissue, include_unsuitable=True)
    assert set(everything.index) == set(catalogue.index)
    assert everything.loc[~everything["suitable"], "reason"].str.startswith("Needs").all()


def test_an_image_and_named_labels_open_more_methods(tissue):
    tissue.obs = tissue.obs.rename(columns={"domain": "annotation"})
    assert not {"despace", "spade"} & suitable(tissue)
    entry = {"images": {"lowres": np.zeros((9, 9, 3))}, "scalefactors": {"tissue_lowres_scalef": 0.1}}
    tissue.uns["spatial"] = {"slide": entry}
    assert {"despace", "spade"} <= suitable(tissue, domain_key="annotation")


@pytest.mark.parametrize("keeps_counts", [True, False])
def test_scaling_does_not_hide_uneven_depth(keeps_counts):
    adata = simulate(800, 200, spatial_fraction=0)
    expected = svg.get.recommend(adata).attrs["data"]
    if keeps_counts:
        adata.layers["counts"] = adata.X.copy()
    adata.X = adata.X.toarray()
    for step in (sc.pp.normalize_total, sc.pp.log1p, sc.pp.scale):
        step(adata)
    advice = svg.get.recommend(adata)
    for fact in ("depth_variation", "share_nonzero"):
        assert advice.attrs["data"][fact] == pytest.approx(expected[fact])
    assert "uneven depth" in advice.loc[["multiscale"], "reason"].iloc[0]
    assert advice.loc["sparkx", "arguments"] == ({"layer": "counts"} if keeps_counts else {})
    assert ("spark" in advice.index) == keeps_counts


@pytest.mark.parametrize(("layout", "technology"), [("hexagonal", "Visium"), ("scattered", "Xenium")])
def test_the_advice_follows_the_published_measurements(layout, technology):
    scores = pd.read_csv(Path(__file__).parents[2] / "benchmarks" / "results" / "compare_technologies.csv")
    scores = scores[(scores["dataset"] == technology) & (scores["metric"] == "average precision")]
    advice = svg.get.recommend(simulate(500, 20, layout=layout))
    assert advice.attrs["data"]["technology"] == technology
    for category, part in advice.groupby("category"):
        measured = scores[scores["category"] == category].set_index("method")["value"][part.index]
        np.testing.assert_allclose(part["average_precision"], measured, atol=1e-3)
        behind = part["caution"].str.contains("less well")
        assert behind.is_monotonic_increasing
        assert measured[~behind].max() == measured.max()
