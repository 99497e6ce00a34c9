"""Tools on a matrix that is on disk give what they give in memory, and never hold it."""

from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import svgenes as svg
from peaks import peak_bytes
from svgenes._tools.saved_rows import side_by_side
from svgenes.datasets import _parts

# The lazy reader warns of its own and its dependencies' deprecations.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*[Zz]arr:UserWarning")

TOOLS = {
    "domains": partial(svg.tl.domains, n_domains=3),
    "mixture": partial(svg.tl.domains, n_domains=3, method="mixture"),
    "spagcn": partial(svg.tl.domains, n_domains=3, method="spagcn"),
    "modules": partial(svg.tl.modules, min_genes=2),
    "control": partial(svg.tl.negative_control, method="moran", cell_type_key="cell_type"),
}


@pytest.fixture
def scratch(monkeypatch, tmp_path):
    """A folder for scratch files, with blocks so small that a small tissue has many."""
    monkeypatch.setattr("svgenes._tools.chosen._VALUES_IN_BLOCK", 2**13)
    monkeypatch.setattr("svgenes._tools.neighborhoods.MOST_NODES", 300)
    monkeypatch.setattr("svgenes._tools.expression._CHUNK_SPOTS", 128)
    monkeypatch.setattr("svgenes.datasets._counts._CHUNK_ENTRIES", 2**13)
    monkeypatch.setattr(_parts, "_VALUES_AT_ONCE", 2**14)
    monkeypatch.setattr("svgenes._matrix.matrix._MOST_LOADED", 0)
    monkeypatch.setenv("SVGENES_SCRATCH", str(folder := tmp_path / "scratch"))
    folder.mkdir()
    return folder


@pytest.mark.parametrize("how", ["backed", "lazy"])
@pytest.mark.parametrize("name", TOOLS)
def test_a_file_gives_the_results_of_memory(name, how, tmp_path, scratch):
    adata = svg.datasets.simulate(400, 80, n_sections=2, layout="scattered", spatial_fraction=0.5, background=0.05)
    adata = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    if how == "backed":
        adata.write_h5ad(tmp_path / "in.h5ad")
        on_disk = ad.read_h5ad(tmp_path / "in.h5ad", backed="r")
    else:
        adata.write_zarr(tmp_path / "in.zarr")
        on_disk = ad.experimental.read_lazy(tmp_path / "in.zarr")
    expected, found = TOOLS[name](adata), TOOLS[name](on_disk)
    assert not list(scratch.iterdir())
    if name == "control":
        assert list(expected.index) == ["observed", "shuffled", "depth", "cell_types", "spillover", "background"]
        pd.testing.assert_frame_equal(found, expected)
        np.testing.assert_allclose(*(data.uns["svg"]["negative_control"]["null"]["pval"] for data in (on_disk, adata)))
    elif name == "modules":
        assert adata.obsm["svg_modules"].shape[1] > 1
        np.testing.assert_array_equal(on_disk.obsm["svg_modules"], adata.obsm["svg_modules"])
    else:
        np.testing.assert_array_equal(on_disk.obs["spatial_domain"], adata.obs["spatial_domain"])


@pytest.mark.parametrize("name", ["domains", "modules", "control"])
def test_memory_stays_below_the_matrix(name, tmp_path, scratch, monkeypatch):
    for constant in (
        "_matrix.storage.DISK_STRIPE",
        "_tools.chosen._VALUES_IN_BLOCK",
        "datasets._parts._VALUES_AT_ONCE",
    ):
        monkeypatch.setattr(f"svgenes.{constant}", 2**16)
    monkeypatch.setattr("svgenes.datasets._flat._DENSE_BLOCK", 2**16)
    monkeypatch.setattr("svgenes._engine.all_genes._VALUES_IN_BLOCK", 2**16)
    adata = svg.datasets.simulate(8000, 400, mean_count=8)
    adata.write_h5ad(tmp_path / "in.h5ad")
    tool = {
        "domains": partial(svg.tl.domains, n_domains=2, mask_var=np.ones(400, bool)),
        "modules": partial(svg.tl.modules, mask_var=np.ones(400, bool)),
        "control": partial(svg.tl.negative_control, nulls="depth", mask_var=np.arange(400) < 5),
    }[name]
    monkeypatch.setattr("svgenes._tools.patches._MOST_PATCHES", 200)
    on_disk = ad.read_h5ad(tmp_path / "in.h5ad", backed="r")
    tool(on_disk, n_jobs=1)  # Imports and compiling do not count.
    peak = peak_bytes(partial(tool, on_disk, n_jobs=1))
    assert peak < adata.X.data.nbytes + adata.X.indices.nbytes


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([0, 0.05, 0.6]), st.booleans())
def test_saved_parts_read_back_as_their_plain_sum_or_stack(seed, density, repeats):
    rng = np.random.default_rng(seed)
    blocks = [sparse.csr_matrix(rng.poisson(density, (7, 5)).astype(np.float32)) for _ in range(4)]
    wanted = rng.integers(7, size=9)
    joined = side_by_side(map(sparse.csr_array, blocks), on_disk=True)
    np.testing.assert_array_equal(joined[wanted].toarray(), sparse.hstack(blocks).toarray()[wanted])

    rows, expected = rng.choice(40, 28, replace=repeats), np.zeros((40, 5))
    np.add.at(expected, rows, sparse.vstack(blocks).toarray())
    parts = list(zip(np.split(rows, 4), blocks))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_parts, "_VALUES_AT_ONCE", 10)
        np.testing.assert_array_equal(_parts.summed_on_disk(parts, 40).compute().toarray(), expected)
    np.testing.assert_array_equal(_parts.summed(parts, 40).toarray(), expected)
