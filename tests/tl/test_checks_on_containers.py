"""Negative controls, consensus, advice, templates and the benchmark give the same whatever holds the data."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import svgenes as svg
from svgenes._results.store import read_runs

# spatialdata and the lazy reader warn of their own and their dependencies' deprecations.
pytestmark = pytest.mark.filterwarnings("ignore")


def in_spatialdata(tissue, folder):
    from spatialdata import SpatialData
    from spatialdata.models import ShapesModel, TableModel

    table = tissue.copy()
    shapes = ShapesModel.parse(table.obsm.pop("spatial"), geometry=0, radius=1)
    table.obs["element"], table.obs["instance"] = pd.Categorical(["spots"] * table.n_obs), np.arange(table.n_obs)
    table = TableModel.parse(table, region="spots", region_key="element", instance_key="instance")
    return SpatialData(shapes={"spots": shapes}, tables={"table": table})


def read_lazily(tissue, folder):
    tissue.write_zarr(folder / "tissue.zarr")
    return ad.experimental.read_lazy(folder / "tissue.zarr")


def dense_with_repeated_names(tissue, folder):
    table = tissue.copy()
    table.X, table.var_names, table.obs_names = table.X.toarray().astype(int), ["g"] * 40, ["spot"] * 324
    return table


@pytest.mark.parametrize("held", [in_spatialdata, read_lazily, dense_with_repeated_names])
def test_the_container_does_not_matter(tissue, tmp_path, held):
    def outputs(data):
        svg.tl.consensus(data, ["moran", "sparkx"])
        return [
            svg.get.results(data)["log10_pval"],
            svg.tl.negative_control(data, "sparkx", cell_type_key="proportions"),
            svg.datasets.simulate(template=data).X.toarray(),
            svg.benchmark.run("moran", data, metrics=["calibration", "domains"])["value"],
            len(svg.get.recommend(data)),
        ]

    for found, expected in zip(outputs(held(tissue, tmp_path)), outputs(tissue), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_names_that_a_spatialdata_could_not_save_are_refused(tissue, tmp_path):
    tissue.obs["Edge"] = 0.0
    sdata = in_spatialdata(tissue, tmp_path)
    svg.tl.detect(sdata, domain_key="domain", key_added="my run")
    with pytest.raises(ValueError, match=r"cannot save uns\['my markers'\]"):
        svg.tl.export_markers(sdata, key_added="my markers")
    with pytest.raises(ValueError, match=r"cannot save var\['a\+b'\]"):
        svg.tl.modules(sdata, key_added="a+b")
    with pytest.raises(ValueError, match="beside 'Edge'"):
        svg.tl.distance(sdata, "domain", to="L1", key_added="edge")
    assert list(sdata["table"].uns["svg"]) == ["my run"]
    svg.tl.export_markers(sdata)
    sdata.write(tmp_path / "sdata.zarr")


def test_the_copy_of_a_lazy_table_can_be_written(tissue, tmp_path):
    svg.tl.detect(tissue, "moran")
    result = svg.tl.detect(read_lazily(tissue, tmp_path), copy=True)
    result.write_h5ad(tmp_path / "copy.h5ad")
    reloaded = ad.read_h5ad(tmp_path / "copy.h5ad")
    assert (reloaded.X != tissue.X).nnz == 0
    assert list(svg.get.results(reloaded, "moran").index) == list(svg.get.results(tissue).index)


def test_stored_results_are_read_from_a_lazy_table(tissue, tmp_path):
    svg.tl.detect(tissue, domain_key="domain", covariates="area")
    tissue.write_h5ad(tmp_path / "tissue.h5ad")
    lazy = ad.experimental.read_lazy(tmp_path / "tissue.h5ad")
    stored, expected = (read_runs(data)["multiscale_domain"] for data in (lazy, tissue))
    assert (stored.info.selection.covariates, stored.params["layer"]) == (["area"], None)
    assert stored.info.notes == expected.info.notes
    for by in ("gene", "group"):
        found, expected = (svg.get.results(data, by=by) for data in (lazy, tissue))
        np.testing.assert_array_equal(found["log10_pval"], expected["log10_pval"])
        assert list(found.reset_index()["gene"]) == list(expected.reset_index()["gene"])
