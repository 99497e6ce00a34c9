"""Every form of storage gives the numbers of the plain dense array, and leaves no scratch files."""

import _thread
import subprocess
import sys
import threading
from dataclasses import dataclass
from typing import ClassVar

import anndata as ad
import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import svgenes as svg
import tissues
from peaks import peak_bytes
from svgenes._matrix import storage, transpose
from svgenes._matrix.lazy_files import file_behind, read_whole, with_large_reads
from svgenes._matrix.matrix import layers_with_counts, read_gene_columns, read_matrix
from svgenes.methods import Info, Method

pytestmark = [
    # anndata's notes on its own coming defaults, when it writes Zarr.
    pytest.mark.filterwarnings("ignore:.*(zarr v2|zarr v3|Consolidated metadata|consolidated metadata)"),
    pytest.mark.usefixtures("small_stripes"),
]

LAYOUTS = {"csr": sparse.csr_matrix, "csc": sparse.csc_matrix, "dense": np.asarray}


@pytest.fixture
def small_stripes(monkeypatch):
    monkeypatch.setattr(storage, "DISK_STRIPE", 1500)
    monkeypatch.setattr(storage, "MEMORY_STRIPE", 300)
    monkeypatch.setattr(transpose, "TILE_SIZE", 1)
    monkeypatch.setattr("svgenes._matrix.matrix._MOST_LOADED", 0)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("SVGENES_SCRATCH", str(folder))
    return folder


@pytest.fixture(params=["loaded", "spilled"])
def either_route(request, monkeypatch):
    monkeypatch.setattr("svgenes._matrix.matrix._MOST_LOADED", 0 if request.param == "spilled" else 10**9)


def untidy(layout, dense):
    """The same matrix with every value split in two, explicit zeros, and shuffled read-only indices."""
    tidy = layout(dense)
    lines = np.tile(np.repeat(np.arange(len(tidy.indptr) - 1), np.diff(tidy.indptr)), 2)
    order = np.lexsort((np.random.default_rng(0).random(len(lines)), lines))
    part = np.where(np.isfinite(tidy.data), np.floor(tidy.data / 2), 0).astype(dense.dtype)
    arrays = np.r_[part, tidy.data - part][order], np.tile(tidy.indices, 2)[order], 2 * tidy.indptr
    for array in arrays:
        array.flags.writeable = False
    return layout(arrays, shape=dense.shape)


def with_stored_zeros(layout, dense):
    matrix = layout(np.where(np.arange(dense.shape[1]) % 3 == 0, 1, dense).astype(dense.dtype))
    matrix.data = dense[matrix.tocoo().coords]
    return matrix


IN_MEMORY = {
    **LAYOUTS,
    "fortran": np.asfortranarray,
    "untidy csr": lambda dense: untidy(sparse.csr_array, dense),
    "untidy csc": lambda dense: untidy(sparse.csc_array, dense),
    "zeros csr": lambda dense: with_stored_zeros(sparse.csr_array, dense),
    "zeros csc": lambda dense: with_stored_zeros(sparse.csc_array, dense),
    "dask dense": lambda dense: da.from_array(dense, chunks=(37, 25)),
    "dask csr": lambda dense: da.from_array(dense, chunks=(20, 25)).map_blocks(sparse.csr_matrix),
    "dask csc": lambda dense: da.from_array(dense, chunks=(-1, 7)).map_blocks(sparse.csc_matrix),
}


def assert_reads(table, dense, seed=0):
    """Compare the summary and three interleaved sections, one of them empty, with plain indexing."""
    rng = np.random.default_rng(seed)
    dense = dense.astype(float)
    labels, control = rng.integers(-1, 2, len(dense)), rng.random(dense.shape[1]) < seed % 2 / 4
    labels[:1] = 0
    used = labels >= 0
    matrix = read_matrix(table, None, used, control, 2)
    finite = np.isfinite(dense[used]).all(axis=0)
    counted = np.where(used[:, None] & finite & ~control, dense, 0)
    values = dense[used][np.isfinite(dense[used]) & ~control]
    np.testing.assert_array_equal(matrix.summary.finite_genes, finite)
    np.testing.assert_allclose(matrix.summary.totals, counted.sum(axis=1), rtol=1e-12, atol=1e-12)
    np.testing.assert_array_equal(matrix.summary.n_detected, (counted != 0).sum(axis=1))
    assert matrix.summary.is_counts == ((values >= 0) & (values % 1 == 0)).all()

    sections = [rng.permutation(np.flatnonzero(labels == label)) for label in (0, 2, 1)]
    for rows, opener in zip(sections, matrix.openers(sections)):
        with opener() as source:
            np.testing.assert_array_equal(source.n_nonzero, (dense[rows] != 0).sum(axis=0))
            for share in (1, 0.4, 0):
                genes = np.flatnonzero(rng.random(dense.shape[1]) < share)
                block, expected = source.read(genes), sparse.csc_array(dense[rows][:, genes])
                assert (block.dtype, block.indices.dtype, block.shape) == (np.float64, np.int32, expected.shape)
                for name in ("indptr", "indices", "data"):
                    np.testing.assert_array_equal(getattr(block, name), getattr(expected, name))
    positions = rng.integers(dense.shape[1], size=5)
    np.testing.assert_array_equal(read_gene_columns(table, None, positions), dense[:, positions])


def counts(shape=(150, 70), dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.poisson(rng.gamma(0.5, 2, shape[1]), shape) * (rng.random((shape[0], 1)) < 0.9)).astype(dtype)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("form", IN_MEMORY)
def test_forms(form):
    dense = counts()
    assert_reads(ad.AnnData(IN_MEMORY[form](dense)), dense)
    dense[0, 3], dense[:, 68], dense[::2, 40] = np.nan, np.inf, -0.5
    assert_reads(ad.AnnData(IN_MEMORY[form](dense)), dense, seed=1)


@pytest.mark.parametrize(
    ("form", "dtype"), [("csr", "i8"), ("csc", "i2"), ("dense", "?"), ("dense", "f2"), ("csr", "g"), ("dask csr", "u1")]
)
def test_types(form, dtype):
    dense = counts(dtype=dtype)
    assert_reads(ad.AnnData(IN_MEMORY[form](dense)), dense)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("form", ["csr", "csc", "dask csr"])
@pytest.mark.parametrize("value", [2**16, 2**24 + 1])
def test_values_that_a_smaller_type_would_spoil(form, value):
    dense = counts(dtype=np.float64)
    dense[0, -1] = value
    assert_reads(ad.AnnData(IN_MEMORY[form](dense)), dense)


def test_more_spots_than_a_tile_can_number(monkeypatch):
    monkeypatch.setattr(transpose, "TILE_SIZE", 10**6)
    dense = counts((250_000, 1))
    assert_reads(ad.AnnData(sparse.csr_matrix(dense)), dense)


@given(st.sampled_from(["csr", "csc", "dense", "fortran"]), st.integers(1, 9000), st.integers(1, 9), st.integers(0, 99))
def test_any_shape(form, n_spots, n_genes, seed):
    dense = counts((n_spots, n_genes), seed=seed)
    assert_reads(ad.AnnData(IN_MEMORY[form](dense)), dense, seed)


@pytest.mark.parametrize("form", ["csr", "csc", "dask dense"])
def test_values_in_rows_that_are_left_out_do_not_count(form):
    dense = counts()
    dense[5, :2] = np.nan, 0.5
    summary = read_matrix(ad.AnnData(IN_MEMORY[form](dense)), None, np.arange(150) != 5, np.zeros(70, bool), 1).summary
    assert summary.is_counts
    assert summary.finite_genes.all()


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_damaged_indices_are_refused(tissue, layout):
    tissue.X = LAYOUTS[layout](tissue.X)
    tissue.X.indices[7] = 10**6
    with pytest.raises(ValueError, match="outside its shape"):
        svg.tl.detect(tissue, "sparkx")


def study():
    adata = tissues.planted()
    adata.obs["section"] = pd.Categorical(np.random.default_rng(0).choice(["a", "b", "c"], adata.n_obs))
    return adata


def saved(adata, how, folder):
    """The same table, with its matrix left on disk."""
    if how.endswith("zarr"):
        adata.write_zarr(folder / "data.zarr")
        if how == "lazy zarr":
            return ad.experimental.read_lazy(folder / "data.zarr")
        node = zarr.open_group(folder / "data.zarr", mode="r")["X"]
        node = node if isinstance(node, zarr.Array) else ad.io.sparse_dataset(node)
        return ad.AnnData(node, obs=adata.obs, var=adata.var, obsm=dict(adata.obsm))
    adata.write_h5ad(folder / "data.h5ad")
    if how == "backed":
        return ad.read_h5ad(folder / "data.h5ad", backed="r")
    return ad.experimental.read_lazy(h5py.File(folder / "data.h5ad"))


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("how", ["backed", "zarr", "lazy h5ad", "lazy zarr"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_give_the_answer_of_memory(layout, how, tmp_path, scratch):
    adata = study()
    dense = adata.X.toarray()
    svg.tl.detect(expected := adata.copy(), "sparkx", size_factors="total")
    adata.X = LAYOUTS[layout](dense)
    on_disk = saved(adata, how, tmp_path)
    svg.tl.detect(on_disk, "sparkx", size_factors="total")
    assert not list(scratch.iterdir())
    for by in ("gene", "library"):
        found, wanted = (svg.get.results(data, by=by) for data in (on_disk, expected))
        pd.testing.assert_frame_equal(found, wanted, check_exact=True, check_index_type=False, check_categorical=False)
    np.testing.assert_array_equal(on_disk.var["spatially_variable"], expected.var["spatially_variable"])
    np.testing.assert_array_equal(read_gene_columns(on_disk, None, [9, 2, 9]), dense[:, [9, 2, 9]])


@pytest.mark.parametrize("how", ["backed", "lazy h5ad"])
def test_copy_of_a_file(how, tmp_path):
    on_disk = saved(study(), how, tmp_path)
    pd.testing.assert_series_equal(
        svg.get.results(svg.tl.detect(on_disk, "sparkx", copy=True))["score"].reset_index(drop=True),
        svg.get.results(svg.tl.detect(study(), "sparkx", copy=True))["score"].reset_index(drop=True),
    )
    assert "svg" not in on_disk.uns
    assert "spatially_variable" not in on_disk.var.columns


@pytest.mark.parametrize("how", ["lazy h5ad", "lazy zarr"])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_a_lazy_matrix_is_read_in_stripes_and_keeps_its_changes(how, layout, tmp_path, monkeypatch):
    monkeypatch.setattr("anndata._io.specs.lazy_methods._DEFAULT_STRIDE", 4)
    dense = counts()
    lazy = saved(ad.AnnData(LAYOUTS[layout](dense)), how, tmp_path).X
    assert file_behind(lazy).n_values == np.count_nonzero(dense)
    doubled = lazy.map_blocks(lambda chunk: 2 * chunk, meta=lazy._meta)
    n_reads = sum(key[0].startswith("stripe") for key in with_large_reads(doubled.dask))
    assert 1 < n_reads < lazy.npartitions / 4
    changed = [(doubled, 2 * dense), (dask.optimize(doubled)[0], 2 * dense), (lazy[30::2, 9:], dense[30::2, 9:])]
    for array, expected in changed:
        assert file_behind(array) is None
        assert_reads(ad.AnnData(array), expected)


@pytest.mark.parametrize("how", ["lazy h5ad", "lazy zarr"])
def test_lazy_annotations_are_read_whole(how, tmp_path):
    adata = study()
    lazy = saved(adata, how, tmp_path)
    np.testing.assert_array_equal(read_whole(lazy.obs["area"].data), adata.obs["area"])
    np.testing.assert_array_equal(read_whole(lazy.obsm["spatial"]), adata.obsm["spatial"])
    np.testing.assert_array_equal(read_whole(lazy.obsm["spatial"][::-2]), adata.obsm["spatial"][::-2])


def test_lazy_layers_with_counts_are_named(tmp_path):
    adata = study()
    adata.layers["raw"], adata.layers["scaled"] = adata.X.tocsc(), adata.X / 3
    assert layers_with_counts(saved(adata, "lazy h5ad", tmp_path)) == ["raw"]


def test_all_sections_share_one_pass_and_one_sort(monkeypatch):
    adata, n_rows_read, n_sorts = study(), [], []

    def read(chunk):
        n_rows_read.append(len(chunk))
        return chunk

    adata.X = da.from_array(adata.X.toarray(), chunks=(50, -1)).map_blocks(read, meta=np.empty((0, 0), np.float32))
    order_of = transpose.SpotOrder.of
    monkeypatch.setattr(transpose.SpotOrder, "of", lambda *arguments: n_sorts.append(1) or order_of(*arguments))
    svg.tl.detect(adata, "sparkx")
    assert sum(n_rows_read) == adata.n_obs
    assert len(n_sorts) == 1


def test_memory_is_bounded_by_a_stripe(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "DISK_STRIPE", 50_000)
    adata = ad.AnnData(sparse.csr_matrix(np.random.default_rng(0).integers(1, 3, (1000, 3000)).astype(np.float32)))
    on_disk = saved(adata, "backed", tmp_path)

    def total():
        matrix = read_matrix(on_disk, None, np.ones(1000, bool), np.zeros(3000, bool), 1)
        with matrix.genes(np.arange(1000)[::-1]) as source:
            return sum(source.read(genes).sum() for genes in np.split(np.arange(3000), 60))

    assert total() == adata.X.sum()  # This also compiles the kernels.
    assert peak_bytes(total) < (adata.X.data.nbytes + adata.X.indices.nbytes) / 5


@dataclass(frozen=True, kw_only=True)
class Failing(Method):
    action: object = None

    info: ClassVar[Info] = Info(key="failing", name="Failing", family="graph", test="dependence", null="", citation="")

    def score(self, state, block):
        self.action()


@pytest.mark.usefixtures("ctrl_c")
def test_scratch_goes_on_error_and_on_interrupt(tmp_path, scratch):
    on_disk, seen, released = saved(study(), "backed", tmp_path), [], threading.Event()

    def fail():
        seen.append(len(list(scratch.glob("*/*"))))
        raise ZeroDivisionError

    def interrupt():
        _thread.interrupt_main()
        released.wait(30)  # Like a kernel that is still running.
        fail()

    for action, error in ((fail, ZeroDivisionError), (interrupt, KeyboardInterrupt)):
        with pytest.raises(error):  # The traceback keeps the call's objects alive, as a notebook does.
            svg.tl.detect(on_disk, Failing(action=action), n_jobs=1)
        assert not list(scratch.iterdir())
    released.set()
    assert seen[0] > 0
    assert "svg" not in on_disk.uns


def test_a_missing_scratch_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SVGENES_SCRATCH", str(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError, match="SVGENES_SCRATCH"):
        svg.tl.detect(saved(study(), "backed", tmp_path), "sparkx")


def test_no_dask_without_a_dask_array(tmp_path):
    study().write_h5ad(tmp_path / "data.h5ad")
    script = (
        "import sys, anndata, svgenes; data = anndata.read_h5ad(sys.argv[1], backed='r'); before = set(sys.modules);"
        "svgenes.tl.detect(data, 'sparkx'); print([name for name in set(sys.modules) - before if 'dask' in name])"
    )
    output = subprocess.run([sys.executable, "-c", script, tmp_path / "data.h5ad"], capture_output=True, check=True)
    assert output.stdout.strip() == b"[]"
