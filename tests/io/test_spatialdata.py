import numpy as np
import pandas as pd
import pytest

import svgenes as svg
from svgenes._read.images import read_histology
from svgenes._read.layout import read_layout
from svgenes._read.selection import Selection
from tissues import planted, run

# spatialdata warns of its own and its dependencies' deprecations.
pytestmark = pytest.mark.filterwarnings("ignore")


def as_spatialdata(tissue):
    """Circles in another order and unit than the table, over an image whose red channel rises with x."""
    from spatialdata import SpatialData
    from spatialdata.models import Image2DModel, ShapesModel, TableModel
    from spatialdata.transformations import Identity, Scale

    table, order = tissue.copy(), np.random.default_rng(0).permutation(tissue.n_obs)
    transformations = {"global": Scale([2, 2], ("x", "y")), "half": Identity()}
    coords = table.obsm.pop("spatial")[order] / 2
    shapes = ShapesModel.parse(coords, geometry=0, radius=1.5, index=order + 1, transformations=transformations)
    pixels = np.zeros((3, 20, 25), np.uint8)
    pixels[0] = 10 * np.arange(25)
    image = Image2DModel.parse(pixels, dims=("c", "y", "x"), transformations={"global": Scale([4, 4], ("x", "y"))})
    table.obs["region"], table.obs["instance"] = pd.Categorical(["spots"] * table.n_obs), np.arange(table.n_obs) + 1
    table = TableModel.parse(table, region="spots", region_key="region", instance_key="instance")
    return SpatialData(images={"stain": image}, shapes={"spots": shapes}, tables={"table": table})


@pytest.fixture
def sdata(tissue):
    return as_spatialdata(tissue)


def test_centroids_are_looked_up_by_instance_also_in_a_filtered_table(sdata, tissue):
    sdata["table"] = sdata["table"][50:].copy()
    svg.tl.detect(sdata)
    expected = run(tissue[50:].copy())
    np.testing.assert_allclose(sdata["table"].var["svg_score"], expected["score"], rtol=1e-5)
    assert "spatial" not in sdata["table"].obsm
    svg.tl.detect(sdata, coordinate_system="half")
    lengths = svg.get.results(sdata).loc[tissue.var_names, "length_scale"]
    np.testing.assert_allclose(2 * lengths, expected["length_scale"], rtol=1e-5)


def test_copy_leaves_the_original_and_everything_survives_writing(sdata, tmp_path):
    from spatialdata import read_zarr

    result = svg.tl.detect(sdata, domain_key="domain", copy=True)
    assert "svg" not in sdata["table"].uns
    svg.tl.domains(result, 3)
    svg.tl.modules(result, min_genes=2)
    result.write(tmp_path / "copy.zarr")
    found, expected = (
        svg.get.results(each, "multiscale_domain", by="group") for each in (read_zarr(tmp_path / "copy.zarr"), result)
    )
    assert list(found["group"]) == list(expected["group"])
    np.testing.assert_array_equal(found["score"], expected["score"])


def test_the_image_lies_under_the_spots(sdata, tissue):
    histology = read_histology(read_layout(sdata, Selection()), None, np.arange(tissue.n_obs))
    np.testing.assert_allclose(histology.positions, tissue.obsm["spatial"][:, ::-1] / 4)
    ax = svg.pl.genes(sdata, "g0", show=False)
    to_data = ax.images[0].get_transform() - ax.transData
    np.testing.assert_allclose(to_data.transform([25, 20]), [100, 80])
    np.testing.assert_allclose(ax.collections[0].get_widths(), 6)


def test_unclear_tables_and_systems_raise(sdata):
    with pytest.raises(KeyError, match="Did you mean 'global'"):
        svg.tl.detect(sdata, coordinate_system="globl")
    sdata["table"].obs["instance"] += 2
    with pytest.raises(ValueError, match="2 rows of the table name instances"):
        svg.tl.detect(sdata)
    sdata["plain"] = planted()
    with pytest.raises(ValueError, match="several tables"):
        svg.tl.detect(sdata)
    svg.tl.detect(sdata, table_key="plain")
    assert sdata["plain"].var["spatially_variable"].iloc[0]


def test_shapes_label_the_spots_through_their_own_transformation(sdata, tissue, tmp_path):
    import geopandas
    import shapely
    from spatialdata.models import ShapesModel
    from spatialdata.transformations import Scale

    boxes = geopandas.GeoDataFrame({"name": ["a", "b"]}, geometry=[shapely.box(0, 0, 4, 9), shapely.box(4, 0, 10, 9)])
    sdata["drawn"] = ShapesModel.parse(boxes, transformations={"global": Scale([10, 10], ("x", "y"))})
    expected = np.where(tissue.obsm["spatial"][:, 0] < 40, "a", "b")
    for key, system in (("drawn", None), ("drawn", "half"), (sdata["drawn"], None)):
        domains = read_layout(sdata, Selection(domain_key=key, coordinate_system=system)).domains
        np.testing.assert_array_equal(np.asarray(domains.as_column()), expected)
    svg.tl.detect(sdata, domain_key="drawn")
    np.testing.assert_array_equal(sdata["table"].obs["svg_in_drawn"].astype(str), expected)
    sdata.write(tmp_path / "drawn.zarr")


def test_a_transformation_from_a_plane_into_space_keeps_z(sdata, tissue):
    from spatialdata.transformations import Affine, set_transformation

    tilt = Affine([[2, 0, 0], [0, 0, 5], [0, 2, 1], [0, 0, 1]], ("x", "y"), ("x", "y", "z"))
    set_transformation(sdata["spots"], tilt, "global")
    x, y = tissue.obsm["spatial"].T
    np.testing.assert_allclose(read_layout(sdata, Selection()).coords, np.c_[x, 5 + 0 * x, y + 1])


def test_an_empty_polygon_is_left_out_or_placed_by_the_table(sdata, tissue):
    import shapely

    shapes = sdata["spots"]
    shapes["geometry"] = shapely.buffer(shapes.geometry.to_numpy(), np.where(shapes.index == 7, -1, 1))
    spots = read_layout(sdata, Selection())
    assert list(np.flatnonzero(~spots.used)) == [6]
    assert spots.notes == ("1 spot with a missing or placeholder position left out",)
    sdata["table"].obsm["spatial"] = tissue.obsm["spatial"][:, ::-1] * 3
    np.testing.assert_allclose(read_layout(sdata, Selection()).coords, tissue.obsm["spatial"], atol=1e-6)


@pytest.mark.parametrize("shape", [(50, 70), (6, 30, 20)])
def test_the_centroids_of_a_raster_are_spatialdatas(shape, monkeypatch):
    import anndata as ad
    from spatialdata import SpatialData, get_centroids
    from spatialdata.models import Labels2DModel, Labels3DModel, TableModel
    from spatialdata.transformations import Scale

    monkeypatch.setattr("svgenes._read.elements._BAND", 200)
    pixels, axes = 3 * np.random.default_rng(0).integers(20, size=shape), tuple("zyx"[-len(shape) :])
    model = Labels2DModel if len(shape) == 2 else Labels3DModel
    labels = model.parse(pixels, dims=axes, chunks=16, transformations={"global": Scale([2, 3], ("x", "y"))})
    obs = pd.DataFrame({"region": pd.Categorical(["cells"] * 19), "instance": np.arange(57, 0, -3)})
    table = TableModel.parse(ad.AnnData(np.ones((19, 1)), obs), "cells", "region", "instance")
    expected = get_centroids(labels).compute().loc[obs["instance"], sorted(axes)]
    found = read_layout(SpatialData(labels={"cells": labels}, tables={"table": table}), Selection()).coords
    np.testing.assert_allclose(found, expected)
