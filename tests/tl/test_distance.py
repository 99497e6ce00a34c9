import anndata as ad
import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

import svgenes as svg
from svgenes._space.edges import distance_to_geometry
from svgenes._space.neighbors import spot_spacing


@pytest.fixture
def adata():
    coords = np.indices((30, 30)).reshape(2, -1).T * 10.0
    adata = ad.AnnData(obs=pd.DataFrame(index=map(str, range(900))), var=pd.DataFrame(index=["g"]))
    adata.obsm["spatial"] = coords
    adata.obs["region"] = pd.Categorical(np.select([coords[:, 0] < 45, coords[:, 0] < 95], ["core", "rim"], "stroma"))
    return adata


def test_labels_masks_and_shapes_give_the_distance_to_a_straight_edge(adata):
    x = adata.obsm["spatial"][:, 0]
    adata.obs["tumour"] = x < 95
    for arguments in (
        {"label_key": "region", "to": ["core", "rim"]},
        {"label_key": "tumour", "to": True},
        {"to": "tumour"},
        {"to": x < 95},
        {"to": shapely.box(-1000, -1000, 95, 2000)},
    ):
        svg.tl.distance(adata, **arguments)
        np.testing.assert_allclose(adata.obs["distance"], x - 95)
    svg.tl.distance(adata, to="tumour", pixel_size=0.5, key_added="edge")
    np.testing.assert_allclose(adata.obs["edge"], (x - 95) / 2)
    assert adata.uns["svg"]["edge"]["params"]["unit"] == "µm"


def test_unlabelled_spots_are_outside_but_make_no_holes(adata):
    x = adata.obsm["spatial"][:, 0]
    missed = np.arange(900) == 75
    adata.obs["only"] = pd.Categorical(np.where((x < 95) & ~missed, "tumour", None))
    svg.tl.distance(adata, "only", to="tumour")
    np.testing.assert_allclose(adata.obs["distance"][~missed], x[~missed] - 95)


def test_each_section_is_measured_alone(adata):
    flipped, without = adata.copy(), adata[adata.obs["region"] == "stroma"].copy()
    flipped.obsm["spatial"] = 290 - flipped.obsm["spatial"]
    study = ad.concat([adata, flipped, without], label="section", index_unique="-")
    svg.tl.distance(study, "region", to="core", library_key="section")
    np.testing.assert_allclose(study.obs["distance"][:1800], np.tile(adata.obsm["spatial"][:, 0] - 45, 2))
    assert study.obs["distance"][1800:].isna().all()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_distances_to_any_geometry_are_shapelys(seed):
    rng = np.random.default_rng(seed)
    points = rng.uniform(0, 100, (300, 2))
    blobs = shapely.union_all(shapely.buffer(shapely.points(rng.uniform(0, 100, (4, 2))), 15))
    area = blobs - shapely.Point(rng.uniform(0, 100, 2)).buffer(8)
    others = shapely.union(shapely.LineString(rng.uniform(100, 120, (3, 2)) + [20, -50]), shapely.Point(-20, 50))
    spots = shapely.points(points)
    expected = np.minimum(shapely.distance(spots, area.boundary), shapely.distance(spots, others))
    expected[shapely.contains(area, spots)] *= -1
    errors = np.abs(distance_to_geometry(points, shapely.union(area, others), 1) - expected)
    assert errors.max() < spot_spacing(points) / 4
    assert np.quantile(errors, 0.8) < 1e-9


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"label_key": "region"}, TypeError, "Say what to measure to"),
        ({"label_key": "region", "to": "Core"}, ValueError, "Did you mean 'core'"),
        ({"to": "core"}, KeyError, "name its column"),
        ({"label_key": "region", "to": ["core", "rim", "stroma"]}, ValueError, "no edge"),
        ({"label_key": "region", "to": "core", "key_added": "region"}, ValueError, "would overwrite"),
        ({"to": shapely.box(5000, 5000, 6000, 6000)}, ValueError, "same frame"),
    ],
)
def test_errors(adata, arguments, error, message):
    with pytest.raises(error, match=message):
        svg.tl.distance(adata, **arguments)
    assert list(adata.obs) == ["region"]
