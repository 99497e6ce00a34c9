"""What spatialdata-io and squidpy really return for a vendor's folder."""

import importlib

import anndata as ad
import numpy as np
import pytest
import shapely

import svgenes as svg
import vendor_folders as vendors
from svgenes._read.images import read_image
from svgenes._read.layout import read_layout
from svgenes._read.selection import Selection

# The readers warn of their own and their dependencies' deprecations.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def spatialdata_io(monkeypatch):
    """Two of its readers pass ``dtype``, which anndata 0.13 no longer takes."""
    initialise = ad.AnnData.__init__
    monkeypatch.setattr(ad.AnnData, "__init__", lambda *given, dtype=None, **named: initialise(*given, **named))
    return importlib.import_module("spatialdata_io")


def assert_one_slide(data, truth, unit):
    spots = read_layout(data, Selection())
    assert (len(spots.parts), spots.used.sum(), spots.unit) == (1, truth.n_obs, unit)
    np.testing.assert_allclose(spots.coords, truth[spots.table.obs_names].obsm["spatial"])
    svg.tl.detect(data)
    called = svg.get.results(data).loc[truth.var_names, "significant"]
    assert called[truth.var["planted"]].all()
    assert called[~truth.var["planted"]].sum() <= 3
    return spots


def test_xenium_is_in_microns_and_its_raster_is_never_read(spatialdata_io, tmp_path, monkeypatch):
    truth = vendors.write_xenium(tmp_path)
    sdata = spatialdata_io.xenium(tmp_path, transcripts=False, nucleus_labels=False, nucleus_boundaries=False)
    with monkeypatch.context() as patch:
        patch.delattr("svgenes._read.elements._raster_centroids")
        spots = assert_one_slide(sdata, truth, "µm")
        assert "gex_only=False" in spots.notes[-1]
        in_pixels = read_layout(sdata, Selection(coordinate_system="global"))
        np.testing.assert_allclose(in_pixels.coords * vendors.XENIUM_PIXEL, spots.coords)
        assert in_pixels.unit != "µm"

        image = read_image(spots, None, np.arange(truth.n_obs))
        np.testing.assert_allclose(image.pixels[0, 0] * 255, [230, 150, 200], rtol=1e-5)
        np.testing.assert_allclose(image.to_coords, np.diag([1.7, 1.7, 1]), atol=1e-6)
        assert svg.pl.genes(sdata, "Gene0", show=False).images[0].get_array()[0, 0, 0] > 200
        # QuPath measures in the pixels of the image.
        inside = spots.mask(shapely.box(0, 0, 200 / vendors.XENIUM_PIXEL, 1000), "to")
        np.testing.assert_array_equal(inside, spots.coords[:, 0] < 200)
    del sdata["cell_boundaries"]
    np.testing.assert_allclose(read_image(spots, None, np.arange(truth.n_obs)).to_coords, image.to_coords, atol=0.1)


def test_cosmx_is_one_slide_through_both_readers(spatialdata_io, tmp_path):
    import squidpy as sq

    truth = vendors.write_cosmx(tmp_path)
    adata = sq.read.nanostring(tmp_path, counts_file="slide_exprMat_file.csv", meta_file="slide_metadata_file.csv")
    sdata = spatialdata_io.cosmx(tmp_path, transcripts=False)
    for data in (adata, sdata):
        spots = assert_one_slide(data, truth, "pixels")
        assert read_image(spots, None, np.arange(truth.n_obs)) is None
    by_field = read_layout(sdata, Selection(library_key="fov"))
    part = by_field.parts[5]
    corner = np.linalg.solve(
        read_image(by_field, part.library, part.rows).to_coords, [*by_field.coords[part.rows[0]], 1]
    )
    np.testing.assert_allclose(corner[:2], sdata["table"].obsm["spatial"][part.rows[0]], atol=1)


def test_merscope_keeps_the_cells_whose_outlines_the_reader_dropped(spatialdata_io, tmp_path):
    import squidpy as sq

    truth = vendors.write_merscope(tmp_path)
    sdata = spatialdata_io.merscope(tmp_path, transcripts=False)
    assert len(next(iter(sdata.shapes.values()))) < truth.n_obs
    assert_one_slide(sdata, truth, "µm")
    in_pixels = read_layout(sdata, Selection(coordinate_system="global")).coords
    np.testing.assert_allclose(in_pixels, truth.obsm["spatial"] / vendors.MERSCOPE_PIXEL + [7, 3])
    assert_one_slide(
        sq.read.vizgen(tmp_path, counts_file="cell_by_gene.csv", meta_file="cell_metadata.csv"), truth, "µm"
    )


def test_the_copy_of_a_lazy_table_can_be_written(tissue, tmp_path):
    tissue.obs["sample"] = np.where(np.arange(tissue.n_obs) < 150, "a", "b")
    tissue.uns["nested"] = {"table": tissue.var.copy()}
    tissue.write_zarr(tmp_path / "lazy.zarr")
    result = svg.tl.detect(ad.experimental.read_lazy(tmp_path / "lazy.zarr"), copy=True)
    assert hasattr(result.X, "compute")
    result.write_h5ad(tmp_path / "copy.h5ad")
    svg.tl.detect(tissue)
    np.testing.assert_allclose(
        ad.read_h5ad(tmp_path / "copy.h5ad").var["svg_score"], tissue.var["svg_score"], rtol=1e-5
    )
