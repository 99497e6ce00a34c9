import io
import subprocess
import sys

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse

import svgenes as svg
from svgenes.__main__ import main
from svgenes.io._read import read_data
from tissues import planted, run
from vendor_folders import _write_10x_h5, write_merscope


@pytest.fixture(autouse=True)
def folder(tissue, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tissue.write_h5ad("in.h5ad")
    return tmp_path


def test_demo_prints_genes_and_saves_a_figure(folder, capsys):
    assert main(["demo"]) == 0
    assert "significant" in capsys.readouterr().out
    assert (folder / "svgenes_demo.png").read_bytes().startswith(b"\x89PNG")


def test_detect_writes_what_the_library_returns(tissue, folder):
    before = (folder / "in.h5ad").read_bytes()
    assert main(["detect", "in.h5ad", "--method", "moran", "--option", "n_neighbors=9", "--output", "out.h5ad"]) == 0
    expected = run(tissue, "moran", n_neighbors=9)
    np.testing.assert_allclose(
        pd.read_csv("in_moran.csv", index_col="gene").loc[expected.index, "score"], expected["score"]
    )
    np.testing.assert_allclose(ad.read_h5ad("out.h5ad").var["svg_score"], expected["score"])
    assert (folder / "in_moran.png").exists()
    assert (folder / "in.h5ad").read_bytes() == before


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*[Zz]arr:UserWarning")
def test_zarr_in_and_a_table_by_group_out(tissue):
    tissue.write_zarr("in.zarr")
    assert main(["detect", "in.zarr", "--domain-key", "domain", "--table", "markers.tsv"]) == 0
    assert set(pd.read_csv("markers.tsv", sep="\t")["group"]) == {"L1", "L2/3", "white matter"}
    assert main(["detect", "in.zarr", "--table", "in.zarr/table.csv"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in.h5ad", "--output", "./in.h5ad", "--force"], "would change the input"),
        (["in.h5ad", "--table", "old.csv"], "old.csv exists"),
        (["in.h5ad", "--figure", "missing/maps.png"], "does not exist"),
        (["in.h5ad", "--method", "moron"], "Did you mean 'moran'"),
        (["nothing.h5ad"], "does not exist"),
    ],
)
def test_mistakes_are_reported_before_anything_is_written(folder, capsys, arguments, message):
    (folder / "old.csv").write_text("mine")
    assert main(["detect", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert {path.name for path in folder.iterdir()} == {"in.h5ad", "old.csv"}
    assert (folder / "old.csv").read_text() == "mine"


def test_any_argument_can_be_an_option(tissue):
    assert main(["detect", "in.h5ad", "--option", "covariates=['cell_type']", "--option", "within=domain"]) == 0
    svg.tl.detect(tissue, within="domain", covariates="cell_type")
    expected = svg.get.results(tissue, by="group")["score"]
    np.testing.assert_allclose(pd.read_csv("in_multiscale_within.csv")["score"], expected)


def test_names_that_a_spreadsheet_would_run_stay_text(tissue):
    names = ["=1+1", "+A", "-B", "@SUM(A1)"]
    tissue.var_names = [*names, *tissue.var_names[4:]]
    tissue.obs["domain"] = tissue.obs["domain"].cat.rename_categories({"L1": "=L1"})
    tissue.write_h5ad("odd.h5ad")
    assert main(["detect", "odd.h5ad", "--domain-key", "domain", "--table", "odd.csv"]) == 0
    table = pd.read_csv("odd.csv")
    assert {f"'{name}" for name in names} < set(table["gene"])
    assert set(table["group"]) == {"'=L1", "L2/3", "white matter"}
    assert table["effect"].min() < 0  # Negative numbers are still numbers.


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*[Zz]arr:UserWarning")
@pytest.mark.parametrize(
    ("owner", "writer", "error", "status"),
    [
        (pd.DataFrame, "to_csv", OSError(28, "No space left on device"), 1),
        (ad.AnnData, "write_zarr", KeyboardInterrupt(), 130),
        (Figure, "savefig", OSError(28, "No space left on device"), 1),
    ],
)
def test_a_failed_write_leaves_nothing_half_written(folder, monkeypatch, owner, writer, error, status):
    def write_then_fail(*arguments, **options):
        original(*arguments, **options)
        raise error

    original = getattr(owner, writer)
    monkeypatch.setattr(owner, writer, write_then_fail)
    for name in ("old.csv", "old.png"):
        (folder / name).write_text("mine")
    arguments = ["--table", "old.csv", "--figure", "old.png", "--output", "new.zarr", "--force"]
    assert main(["detect", "in.h5ad", *arguments]) == status
    assert (folder / "old.png").read_text() == "mine"
    assert ((folder / "old.csv").read_text() == "mine") == (writer == "to_csv")
    expected = {"in.h5ad", "old.csv", "old.png"} | ({"new.zarr"} if writer == "savefig" else set())
    assert {path.name for path in folder.iterdir()} == expected


@pytest.mark.parametrize("most_loaded", [0, 10**9])
def test_a_full_disk_under_an_h5ad_is_an_error_and_no_crash(folder, most_loaded):
    pytest.importorskip("resource")
    program = (
        "import pathlib, resource; from svgenes.io._containers import _lazy, read_h5ad, write_container\n"
        f"_lazy.MOST_LOADED = {most_loaded}; data = read_h5ad(pathlib.Path('in.h5ad'), lazily=True)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))\n"
        "try: write_container(data, pathlib.Path('out.h5ad'), None)\n"
        "except OSError as error: print(error)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert "out.h5ad could not be written" in done.stdout
    assert [path.name for path in folder.iterdir()] == ["in.h5ad"]


@pytest.mark.parametrize("option", ["--table=locked/t.csv", "--figure=locked/f.png", "--output=locked/o.h5ad"])
def test_outputs_are_checked_before_computing(folder, monkeypatch, capsys, option):
    def deny_locked(dir):  # Permissions would not stop a test that runs as root.
        if dir.name == "locked":
            raise PermissionError(13, "Permission denied")
        return io.BytesIO()

    (folder / "locked").mkdir()
    monkeypatch.setattr("svgenes.io._destination.TemporaryFile", deny_locked)
    monkeypatch.setattr(svg.tl, "detect", lambda *_, **__: pytest.fail("The work began."))
    assert main(["detect", "in.h5ad", option]) == 1
    assert "cannot be written: Permission denied" in capsys.readouterr().err


def test_files_that_are_no_anndata_are_named_as_such(folder, capsys):
    with h5py.File("other.h5ad", "w") as file:
        file["weights"] = [1, 2]
    (folder / "cut.h5ad").write_bytes((folder / "in.h5ad").read_bytes()[:5000])
    assert main(["detect", "other.h5ad"]) == main(["detect", "cut.h5ad"]) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert "neither an AnnData nor a 10x count matrix. It holds: weights" in first
    assert "damaged or incomplete" in second


def test_results_may_go_into_an_instruments_folder_but_replace_none_of_its_files(folder, capsys):
    write_merscope(folder / "region")
    assert main(["detect", "region", "--table", "region/genes.csv"]) == 0
    assert main(["detect", "region", "--table", "region/cell_metadata.csv", "--force"]) == 1
    assert "would change the input" in capsys.readouterr().err


def test_more_sections_than_a_figure_has_panels(folder):
    sections = {f"s{number}": planted(side=5, n_genes=12, seed=number) for number in range(151)}
    ad.concat(sections, label="section", index_unique="-").write_h5ad("many.h5ad")
    assert main(["detect", "many.h5ad"]) == 0
    assert (folder / "many_multiscale.png").read_bytes().startswith(b"\x89PNG")


def saved_as(form, tissue, folder):
    """The tissue in a file or folder of its own."""
    (folder := folder / "data").mkdir()
    if form == "visium":
        _write_10x_h5(folder / "raw_feature_bc_matrix.h5", tissue.X, tissue.obs_names, tissue.var_names, ["Gene"] * 40)
        x, y = tissue.obsm["spatial"].T
        columns = {"in_tissue": 1 * (np.arange(len(x)) % 9 > 0), "pxl_col_in_fullres": x, "pxl_row_in_fullres": y}
        pd.DataFrame(columns, tissue.obs_names.rename("barcode"))[3:].to_csv(folder / "tissue_positions.csv")
        return folder
    if form == "spatialdata":
        from spatialdata import SpatialData
        from spatialdata.models import ShapesModel, TableModel

        shapes = ShapesModel.parse(tissue.obsm.pop("spatial"), geometry=0, radius=1)
        tissue.obs["element"], tissue.obs["instance"] = pd.Categorical(["spots"] * len(shapes)), shapes.index
        table = TableModel.parse(tissue, region="spots", region_key="element", instance_key="instance")
        SpatialData(shapes={"spots": shapes}, tables={"table": table}).write(folder / "in.zarr")
        return folder / "in.zarr"
    tissue.raw, tissue.layers["dense"] = tissue.copy(), tissue.X.toarray()
    tissue.X = tissue.X.tocsc() if form == "zarr" else tissue.X
    getattr(tissue, f"write_{form}")(folder / f"in.{form}")
    return folder / f"in.{form}"


@pytest.mark.filterwarnings("ignore")  # spatialdata and Zarr warn of their own deprecations.
@pytest.mark.parametrize(
    ("form", "output"), [("h5ad", "h5ad"), ("zarr", "h5ad"), ("visium", "zarr"), ("spatialdata", "zarr")]
)
def test_a_large_matrix_stays_in_its_file_and_gives_the_same_outputs(tissue, folder, monkeypatch, form, output):
    source = saved_as(form, tissue, folder)

    def contents():
        return {path: path.read_bytes() for path in (folder / "data").rglob("*") if path.is_file()}

    def outputs(name):
        files = [f"--table={name}.csv", f"--figure={name}.png", f"--output={name}.{output}"]
        assert main(["detect", str(source), *files]) == 0
        return pd.read_csv(f"{name}.csv"), svg.io.read(f"{name}.{output}")

    before, (table, copy) = contents(), outputs("loaded")
    monkeypatch.setattr("svgenes.io._lazy.MOST_LOADED", 100)
    monkeypatch.setattr("svgenes.io._lazy._VALUES_IN_CHUNK", 3000)
    data = read_data(source, lazily=True)
    assert (data["table"] if form == "spatialdata" else data).X.npartitions > 1
    streamed_table, streamed = outputs("streamed")
    pd.testing.assert_frame_equal(streamed_table, table)
    pd.testing.assert_frame_equal(streamed.var, copy.var)
    assert sparse.issparse(streamed.X) and (streamed.X != copy.X).nnz == 0
    if copy.raw is not None:
        assert (streamed.raw.X != copy.raw.X).nnz == 0
        np.testing.assert_array_equal(streamed.layers["dense"], copy.layers["dense"])
    assert contents() == before


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_report_of_a_matrix_that_stays_in_its_file_is_the_same(folder, monkeypatch):
    assert main(["report", "in.h5ad"]) == 0
    expected = (folder / "in_report.html").read_text("utf-8")
    monkeypatch.setattr("svgenes.io._lazy.MOST_LOADED", 100)
    assert main(["report", "in.h5ad", "--force"]) == 0
    assert (folder / "in_report.html").read_text("utf-8") == expected


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot ask a process to end.")
def test_a_request_to_terminate_leaves_no_scratch_files(folder):
    program = (
        "import os, signal, sys, time, svgenes.__main__ as command\n"
        "from svgenes._runtime.scratch import ScratchFolder\n"
        "def work(_): held = ScratchFolder(); print(held.path); os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)\n"
        "command._demo = work; sys.exit(command.main())"
    )
    done = subprocess.run([sys.executable, "-c", program, "demo"], capture_output=True, text=True, check=False)
    assert done.returncode == 130
    assert done.stdout.strip() and not (folder / done.stdout.strip()).exists()
