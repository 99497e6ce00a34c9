import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import svgenes as svg
from svgenes.io import _molecules


def scattered(n=3000, side=100, seed=0):
    rng = np.random.default_rng(seed)
    genes = rng.choice(["NA", "b", "Blank-1", "a", "7"], n)
    return pd.DataFrame({"gene": genes, "x": rng.uniform(-side / 2, side / 2, n), "y": rng.uniform(0, side, n)})


def assert_counts(adata, molecules, size):
    row, column = (np.floor(molecules[axis] / size) for axis in "yx")
    expected = pd.crosstab([row, column], molecules["gene"])
    assert list(adata.var_names) == list(expected.columns)
    np.testing.assert_array_equal(adata.X.toarray(), expected)
    np.testing.assert_allclose(adata.obsm["spatial"], (np.array(expected.index.tolist())[:, ::-1] + 0.5) * size)


@given(st.integers(1, 400), st.floats(0.5, 200), st.integers(5, 500))
def test_bins_equal_a_cross_table_however_the_rows_are_batched(n, size, batch):
    molecules = scattered(n, seed=n)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_molecules, "_BATCH", batch)
        assert_counts(svg.io.bin_molecules(molecules, size), molecules, size)


def test_files_of_each_vendor(tmp_path):
    molecules = scattered()
    xenium = molecules.set_axis(["feature_name", "x_location", "y_location"], axis=1).assign(qv=20.0)
    xenium = pd.concat([xenium, xenium.assign(qv=19.9)])
    xenium.assign(feature_name=xenium["feature_name"].str.encode("ascii")).to_parquet(tmp_path / "transcripts.parquet")
    # The plain x and y of MERSCOPE, and the local ones of CosMx, start again in each field of view.
    molecules.rename(columns={"x": "global_x", "y": "global_y"}).assign(x=0, y=0).to_csv(tmp_path / "m.csv")
    cosmx = molecules.set_axis(["target", "x_global_px", "y_global_px"], axis=1).assign(x_local_px=0, y_local_px=0)
    cosmx.to_csv(tmp_path / "c.csv.gz", index=False, sep=";", decimal=",")
    for name, unit in (("transcripts.parquet", "µm"), ("m.csv", "µm"), ("c.csv.gz", "pixels")):
        adata = svg.io.read(tmp_path / name, bin_size=10)
        assert_counts(adata, molecules, 10)
        assert adata.uns["spatial_unit"] == unit


@pytest.mark.filterwarnings("ignore")
def test_points_of_a_spatialdata():
    from spatialdata import SpatialData
    from spatialdata.models import PointsModel

    molecules = scattered()
    points = PointsModel.parse(molecules.rename(columns={"gene": "rna"}), feature_key="rna", npartitions=3)
    assert_counts(svg.io.bin_molecules(SpatialData(points={"all": points}), 7), molecules, 7)


@pytest.mark.parametrize(("side", "size"), [(300, 10), (0.3, 0.01), (1000, 50)])
def test_the_default_size_gives_about_a_hundred_molecules_a_bin(side, size, monkeypatch):
    monkeypatch.setattr(_molecules, "_SAMPLE", 20_000)
    molecules = scattered(120_000, side)
    assert_counts(svg.io.bin_molecules(molecules), molecules, size)


def test_unusable_rows_are_counted_and_bad_tables_refused():
    molecules = pd.DataFrame({"gene": ["a", None, "a"], "x": [1, 1, np.nan], "y": 1})
    assert "2 rows of the table lack" in svg.io.bin_molecules(molecules, 5).uns["svg_source"]["notes"][1]
    with pytest.raises(ValueError, match="no usable molecules"):
        svg.io.bin_molecules(molecules[1:])
    with pytest.raises(ValueError, match="needs the columns gene, x and y"):
        svg.io.bin_molecules(molecules[["x", "y"]])
    with pytest.raises(ValueError, match="size must be a number above 0"):
        svg.io.bin_molecules(molecules, 0)
