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
