"""Polygons in the place of a column of labels."""

import json

import anndata as ad
import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path

import svgenes as svg
from svgenes._read.layout import read_layout
from svgenes._read.regions import read_regions
from svgenes._read.selection import Selection
from tissues import planted, run

LEFT, RIGHT = shapely.box(-1, -1, 40, 101), shapely.box(40, -1, 101, 101)


def feature(shape, **properties):
    return {"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties}


def qupath(path, *, as_list=False, encoding="utf-8"):
    features = [
        feature(LEFT, objectType="annotation", classification={"name": "Tumeur é", "color": [200, 0, 0]}),
        feature(RIGHT, objectType="annotation", name="second", classification={"names": ["Stroma", "dense"]}),
        feature(shapely.box(10, 10, 30, 30), objectType="detection", classification={"name": "a cell"}),
    ]
    content = features if as_list else {"type": "FeatureCollection", "features": features}
    path.write_text(json.dumps(content, ensure_ascii=False), encoding)
    return path


def sides(adata):
    names = pd.Index(["Tumeur é", "Stroma: dense"], dtype=object)  # As every tool writes its labels.
    return pd.Categorical.from_codes((adata.obsm["spatial"][:, 0] > 40).astype(int), names)


def labels_of(data, key, **arguments):
    return read_layout(data, Selection(**arguments)).labels(key, "label_key").as_column()


FORMS = {
    "path": qupath,
    "text": lambda path: str(qupath(path)),
    "list with a byte order mark": lambda path: qupath(path, as_list=True, encoding="utf-8-sig"),
    "parsed": lambda path: json.loads(qupath(path).read_bytes()),
    "read by geopandas": lambda path: geopandas.read_file(qupath(path)),
    "own column": lambda _: geopandas.GeoDataFrame({"what": ["Tumeur é", "Stroma: dense"]}, geometry=[LEFT, RIGHT]),
    "index": lambda _: geopandas.GeoSeries([LEFT, RIGHT], ["Tumeur é", "Stroma: dense"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_polygons_gives_the_labels(tissue, tmp_path, form):
    pd.testing.assert_extension_array_equal(labels_of(tissue, FORMS[form](tmp_path / "a.geojson")), sides(tissue))


@pytest.mark.parametrize("argument", ["domain_key", "within", "cell_type_key", "library_key"])
def test_polygons_give_the_results_of_their_column_and_are_stored(tissue, tmp_path, argument):
    result = svg.tl.detect(tissue, copy=True, **{argument: qupath(tmp_path / "my regions.geojson")})
    result.write_h5ad(tmp_path / "saved.h5ad")
    saved = ad.read_h5ad(tmp_path / "saved.h5ad")
    tissue.obs["side"] = sides(tissue)
    assert list(saved.obs["svg_in_my_regions"]) == list(tissue.obs["side"])
    expected = run(tissue, **{argument: "side"})
    np.testing.assert_array_equal(svg.get.results(saved).loc[tissue.var_names, "score"], expected["score"])


def test_one_polygon_is_a_mask_or_is_compared_with_the_rest(tissue):
    inside = tissue.obsm["spatial"][:, 0] < 40
    pd.testing.assert_frame_equal(run(tissue, mask_obs=LEFT), run(tissue, mask_obs=inside))
    svg.tl.detect(tissue, domain_key=geopandas.GeoSeries([LEFT], ["tumour"]))
    svg.tl.export_markers(tissue)
    assert tissue.uns["rank_genes_groups"]["names"].dtype.names == ("tumour", "outside")


@given(st.integers(0, 10**6))
def test_the_smallest_polygon_around_a_spot_labels_it(seed):
    rng, adata = np.random.default_rng(seed), planted(side=12)
    triangles = rng.uniform(-20, 120, (4, 3, 2))
    expected = np.full(adata.n_obs, -1)
    for index in np.argsort(-np.abs(np.linalg.det(triangles[:, 1:] - triangles[:, :1]))):
        expected[Path(triangles[index]).contains_points(adata.obsm["spatial"])] = index
    spots = read_layout(adata, Selection())
    np.testing.assert_array_equal(spots.mask(geopandas.GeoSeries(shapely.polygons(triangles)), "to"), expected >= 0)
    found = np.asarray(labels_of(adata, geopandas.GeoSeries(shapely.polygons(triangles))))
    assert list(found[expected >= 0]) == list(expected[expected >= 0].astype(str))


def test_holes_empty_polygons_and_crossed_outlines(tissue):
    x, y = tissue.obsm["spatial"].T
    bow_tie = shapely.Polygon([(40, 0), (100, 80), (100, 0), (40, 80)])
    shapes = geopandas.GeoSeries(
        [LEFT - shapely.box(10, 10, 30, 60), shapely.Polygon(), bow_tie], ["ring", "none", "tie"]
    )
    found = labels_of(tissue, shapes)
    assert list(found.categories) == ["ring", "tie"]
    np.testing.assert_array_equal(found == "ring", (x < 40) & ~((abs(x - 20) < 10) & (abs(y - 35) < 25)))
    np.testing.assert_array_equal(found == "tie", (x > 40) & (abs(y - 40) / 40 < abs(x - 70) / 30))


def test_overlapping_sections_need_their_own_polygons():
    two = ad.concat({"a": planted(side=8), "b": planted(side=8, seed=1)}, label="sample", index_unique="-")
    with pytest.raises(ValueError, match="Pass a dict"):
        labels_of(two, LEFT)
    inside = np.asarray(labels_of(two, {"a": LEFT, "b": RIGHT}) == "inside")
    np.testing.assert_array_equal(inside, (two.obsm["spatial"][:, 0] < 40) == (two.obs["sample"] == "a"))
    spots = read_layout(two, Selection())
    assert read_regions(spots, {"b": RIGHT}, "to", "b")["inside"].equals(RIGHT)
    assert read_regions(spots, {"b": RIGHT}, "to", "a") == {}
    with pytest.raises(KeyError, match="the sections are"):
        labels_of(two, {"c": LEFT})


def test_bad_polygons_name_their_fault(tissue, tmp_path):
    with pytest.raises(ValueError, match="No spot lies in a polygon of domain_key.*x 5000 to 6000"):
        svg.tl.detect(tissue, domain_key=shapely.box(5000, 5000, 6000, 6000))
    with pytest.raises(FileNotFoundError, match="absent.geojson"):
        svg.tl.detect(tissue, domain_key=str(tmp_path / "absent.geojson"))
    for content in ("{", "[]", '{"a": 1}', "3"):
        (tmp_path / "bad.geojson").write_text(content)
        with pytest.raises(ValueError, match="domain_key cannot be read as GeoJSON"):
            svg.tl.detect(tissue, domain_key=tmp_path / "bad.geojson")
    with pytest.raises(ValueError, match="NaN or infinite"):
        svg.tl.detect(tissue, domain_key=shapely.box(0, 0, np.inf, 50))
    assert "svg" not in tissue.uns
