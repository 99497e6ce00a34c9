import gzip
import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from scipy import sparse
from scipy.io import mmwrite

import svgenes as svg
from svgenes._read.controls import read_controls
from tissues import DATA
from vendor_folders import N_CONTROLS, _write_10x_h5, write_cosmx, write_merscope, write_xenium

SPOTS, GENES = [f"AC{'GT'[n % 2]}{n}-1" for n in range(12)], ["NA", "Sept1", "mt-Co1", "007", "a b"]
COUNTS = pd.DataFrame(np.random.default_rng(0).poisson(3, (12, 5)), SPOTS, GENES)
POSITIONS = pd.DataFrame({"x": np.arange(12) * 1.25, "y": np.arange(12) % 4 * 10.5}, SPOTS)


def assert_is_the_example(adata):
    assert (list(adata.obs_names), list(adata.var_names)) == (SPOTS, GENES)
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS)
    np.testing.assert_array_equal(adata.obsm["spatial"], POSITIONS)


def brightness_at_cells(adata):
    (entry,) = adata.uns["spatial"].values()
    column, row = (adata.obsm["spatial"] * entry["scalefactors"]["tissue_hires_scalef"]).astype(int).T
    return entry["images"]["hires"][row, column].mean() / 255


@pytest.mark.parametrize(("write", "unit"), [(write_xenium, "µm"), (write_cosmx, "pixels"), (write_merscope, "µm")])
def test_imaging_platforms(write, unit, tmp_path):
    truth = write(tmp_path / "run" / "region_0")
    adata = svg.io.read(tmp_path / "run")
    assert sorted(adata.obs_names) == sorted(truth.obs_names)
    assert read_controls(adata).sum() == N_CONTROLS
    assert (adata[truth.obs_names, truth.var_names].X != truth.X).nnz == 0
    np.testing.assert_allclose(adata[truth.obs_names].obsm["spatial"], truth.obsm["spatial"])
    assert adata.uns["spatial_unit"] == unit
    if write is not write_cosmx:
        assert brightness_at_cells(adata) > 0.95
    svg.tl.detect(adata)
    assert adata.var.loc[truth.var_names[truth.var["planted"]], "spatially_variable"].all()
    adata.write_h5ad(tmp_path / "saved.h5ad")
    assert svg.io.read(tmp_path / "saved.h5ad").uns["spatial_unit"] == unit


def test_xenium_pyramid_and_byte_names(tmp_path):
    truth = write_xenium(tmp_path)
    cells = pd.read_parquet(tmp_path / "cells.parquet")
    cells.assign(cell_id=cells["cell_id"].str.encode("ascii"))[::-1].to_parquet(tmp_path / "cells.parquet")
    path = tmp_path / "morphology_focus/morphology_focus_0000.ome.tif"
    large = np.kron(tifffile.imread(path), np.ones((10, 10), np.uint16))
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(0 * large, subifds=1, tile=(1024, 1024), compression="zlib", metadata={"PhysicalSizeX": 0.085})
        file.write(large[::2, ::2], subfiletype=1, tile=(1024, 1024), compression="zlib")
    adata = svg.io.read(tmp_path)
    np.testing.assert_allclose(adata.obsm["spatial"], truth.obsm["spatial"])
    assert brightness_at_cells(adata) > 0.95

    path.write_bytes(b"cut short")
    assert "could not be used" in svg.io.read(tmp_path).uns["svg_source"]["notes"][0]


def write_space_ranger(folder, positions="tissue_positions.csv", *, prefix="", spatial="spatial", **factors):
    (folder / spatial).mkdir(parents=True, exist_ok=True)
    _write_10x_h5(folder / f"{prefix}filtered_feature_bc_matrix.h5", COUNTS, SPOTS, GENES, ["Gene Expression"] * 5)
    table = pd.DataFrame({"barcode": SPOTS, "in_tissue": 1, "array_row": np.arange(12) % 4, "array_col": range(12)})
    table[["pxl_row_in_fullres", "pxl_col_in_fullres"]] = POSITIONS[["y", "x"]].to_numpy()
    path = folder / spatial / f"{prefix}{positions}"
    if path.suffix == ".parquet":
        table[::-1].to_parquet(path, index=False)
    else:
        table[::-1].to_csv(path, index=False, header="list" not in positions)
    (folder / spatial / f"{prefix}scalefactors_json.json").write_text(json.dumps({"tissue_lowres_scalef": 1} | factors))
    Image.new("RGB", (20, 40), "pink").save(folder / spatial / f"{prefix}tissue_lowres_image.png")


@pytest.mark.parametrize("positions", ["tissue_positions.csv", "tissue_positions_list.csv"])
@pytest.mark.parametrize("path", [".", "outs", "outs/filtered_feature_bc_matrix.h5"])
def test_visium(tmp_path, positions, path):
    write_space_ranger(tmp_path / "outs", positions)
    adata = svg.io.read(tmp_path / path)
    assert_is_the_example(adata)
    assert adata.uns["spatial"][tmp_path.name]["images"]["lowres"].shape == (40, 20, 3)
    assert adata.obs["array_col"].tolist() == list(range(12))


def test_proteins_do_not_count_as_genes(tmp_path):
    write_space_ranger(tmp_path)
    types = ["Gene Expression"] * 4 + ["Antibody Capture"]
    _write_10x_h5(tmp_path / "filtered_feature_bc_matrix.h5", COUNTS, SPOTS, GENES, types)
    adata = svg.io.read(tmp_path)
    assert list(adata.var_names) == GENES[:4]
    np.testing.assert_array_equal(adata.obsm["protein"]["a b"], COUNTS["a b"])


def test_samples_in_one_folder_are_never_mixed_up(tmp_path):
    for prefix in ("GSM1_", "GSM2_"):
        write_space_ranger(tmp_path, "tissue_positions_list.csv.gz", prefix=prefix, spatial=".")
    with pytest.raises(ValueError, match="2 samples; name one"):
        svg.io.read(tmp_path)
    assert_is_the_example(svg.io.read(tmp_path / "GSM2_filtered_feature_bc_matrix.h5"))
    # Every Visium slide has the same barcodes, so the other sample's positions would fit.
    (tmp_path / "GSM2_tissue_positions_list.csv.gz").unlink()
    with pytest.raises(FileNotFoundError, match="positions are missing"):
        svg.io.read(tmp_path / "GSM2_filtered_feature_bc_matrix.h5")


def test_visium_hd(tmp_path):
    for size in (2, 8, 16):
        write_space_ranger(
            tmp_path / f"outs/binned_outputs/square_{size:03}um", "tissue_positions.parquet", bin_size_um=size
        )
    assert svg.io.read(tmp_path).uns["svg_source"]["platform"] == "Visium HD, 8 µm bins"
    adata = svg.io.read(tmp_path / "outs", bin_size=16)
    assert_is_the_example(adata)
    assert adata.uns["svg_source"]["platform"] == "Visium HD, 16 µm bins"
    with pytest.raises(ValueError, match="may be 2 or 8 or 16"):
        svg.io.read(tmp_path, bin_size=10)


def test_beads(tmp_path):
    for name in ("curio", "puck"):
        (tmp_path / name).mkdir()
    mmwrite(tmp_path / "curio/s_MoleculesPerMatchedBead.mtx", sparse.coo_matrix(COUNTS.T))
    (tmp_path / "curio/s_genes.tsv").write_text("\n".join(GENES))
    (tmp_path / "curio/s_barcodes.tsv").write_text("\n".join(SPOTS))
    POSITIONS.set_axis(["SPATIAL_1", "SPATIAL_2"], axis=1).to_csv(tmp_path / "curio/s_MatchedBeadLocation.csv")
    COUNTS.T.to_csv(tmp_path / "puck/Puck_1.digital_expression.txt.gz", sep="\t", index_label="GENE")
    beads = POSITIONS.set_axis(["xcoord", "ycoord"], axis=1)
    beads.to_csv(tmp_path / "puck/Puck_1_bead_locations.csv", index_label="barcodes")
    assert_is_the_example(svg.io.read(tmp_path / "curio"))
    assert_is_the_example(svg.io.read(tmp_path / "puck"))


@pytest.mark.parametrize("header", ["geneID\tgeneName\tx\ty\tMIDCount\tExonCount", "id\tgeneID\tx\ty\tUMICount\te"])
def test_stereoseq(tmp_path, header):
    rows = ["E1\tMbp\t0\t49\t2\t0", "E1\tMbp\t49\t0\t3\t1", "E2\tPlp1\t50\t100\t7\t1"]
    with gzip.open(tmp_path / "chip.tissue.gem.gz", "wt") as file:
        file.write("\n".join(["#FileFormat=GEMv0.2", "#BinSize=1", "#OffsetX=0", header, *rows]))
    adata = svg.io.read(tmp_path)
    assert adata.to_df().to_dict("list") == {"Mbp": [5, 0], "Plp1": [0, 7]}
    assert adata.obsm["spatial"].tolist() == [[12.5, 12.5], [37.5, 62.5]]
    assert svg.io.read(tmp_path, bin_size=200).n_obs == 1


def test_stereoseq_in_hdf5(tmp_path):
    genes = [(b"E1", b"Mbp", 0, 2), (b"E2", b"Absent", 2, 0), (b"E3", b"Plp1", 2, 1)]
    with h5py.File(tmp_path / "chip.tissue.gef", "w") as file:
        columns = [("geneID", "S64"), ("geneName", "S64"), ("offset", "u4"), ("count", "u4")]
        file["geneExp/bin1/gene"] = np.array(genes, columns)
        rows = [(0, 49, 200), (49, 0, 200), (50, 100, 7)]
        file["geneExp/bin1/expression"] = np.array(rows, [("x", "i4"), ("y", "i4"), ("count", "u1")])
    adata = svg.io.read(tmp_path)
    assert adata.to_df().to_dict("list") == {"Mbp": [400, 0], "Plp1": [0, 7]}
    assert adata.obsm["spatial"].tolist() == [[12.5, 12.5], [37.5, 62.5]]


def test_merscope_with_the_samples_name_last(tmp_path):
    for name, shift in (("S1R1", 0), ("S1R2", 5)):
        COUNTS.to_csv(tmp_path / f"brain_cell_by_gene_{name}.csv")
        (POSITIONS + shift).add_prefix("center_").to_csv(tmp_path / f"brain_cell_metadata_{name}.csv")
    assert_is_the_example(svg.io.read(tmp_path / "brain_cell_by_gene_S1R1.csv"))


FORMS = {
    "plain": {},
    "tabs": {"sep": "\t"},
    "european": {"sep": ";", "decimal": ","},
    "spaces": {"sep": " ", "index_label": False},
    "from_r": {"index_label": False, "quoting": 2},
    "excel": {"encoding": "utf-8-sig", "lineterminator": "\r\n", "index_label": "id"},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("genes_in_rows", [False, True])
@pytest.mark.parametrize("suffix", [".csv", ".txt.gz"])
def test_tables_as_people_save_them(tmp_path, form, genes_in_rows, suffix):
    (COUNTS.T if genes_in_rows else COUNTS).to_csv(tmp_path / f"counts{suffix}", **FORMS[form])
    POSITIONS[["y", "x"]].sample(frac=1, random_state=0).to_csv(tmp_path / f"positions{suffix}", **FORMS[form])
    assert_is_the_example(svg.io.read(tmp_path / f"counts{suffix}", positions=tmp_path / f"positions{suffix}"))


def read_texts(folder, counts, positions):
    for name, text in (("counts.csv", counts), ("positions.csv", positions)):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return svg.io.read(folder / "counts.csv", positions=folder / "positions.csv")


def test_titles_gaps_and_positions_without_a_header(tmp_path):
    counts = "My experiment,,,,,,\n\n" + COUNTS.to_csv(lineterminator=",\n") + ",,,,,,\n"
    assert_is_the_example(read_texts(tmp_path, counts, POSITIONS.to_csv(header=False)))
    assert_is_the_example(svg.io.read(tmp_path / "counts.csv", positions=POSITIONS))
    assert_is_the_example(read_texts(tmp_path, POSITIONS.join(COUNTS).to_csv(), POSITIONS.to_csv()))
    names_last = COUNTS.assign(barcode=SPOTS, remark="fine").to_csv(index=False)
    assert_is_the_example(read_texts(tmp_path, names_last, POSITIONS[["y", "x"]].to_csv(index_label="# id")))


def test_a_column_for_each_of_many_spots(tmp_path):
    beads = [f"ACGTACGTAC{number}" for number in range(20_000)]
    counts = "\n".join(["\t".join(["GENE", *beads]), "Mbp" + "\t1\t0" * 10_000])
    adata = read_texts(tmp_path, counts, pd.DataFrame({"x": range(20_000), "y": 0}, beads).to_csv())
    assert (adata.shape, adata.X.sum()) == ((20_000, 1), 10_000)


def test_names_that_r_changed_and_spots_without_a_position(tmp_path):
    adata = read_texts(tmp_path, "gene,AC.1,X10x13,lost\ng,1,2,3\n", "id,x,y,layer\n10x13,5,6,\nAC-1,7,8,L1\n")
    assert adata.obsm["spatial"].tolist() == [[7, 8], [5, 6]]
    assert adata.obs["layer"].isna().tolist() == [False, True]
    assert "1 of 3 spots or cells, such as 'lost'" in adata.uns["svg_source"]["notes"][0]


@pytest.mark.parametrize(
    ("counts", "positions", "message"),
    [
        (",1,2\n1,0,1\n2,3,4\n", "id,x,y\n1,0,0\n2,1,1\n", "not clear which are the spots"),
        (",g,h\na,0,1\nb,3,4\n", "id,x,y\nc,0,0\nd,1,1\n", "No column of .* holds the names"),
        (",g,h\na,0,1\nb,3,4\n", "id,u,v,w\na,0,0,1\nb,1,1,2\n", "Name them x and y"),
        (",g,h\na,0,1\nb,3,4\n", "id;x;y\na;1,234;0\nb;1;1\n", "'1,234' may mark decimals or thousands"),
        (",g,h\na,0,1\nb,3,4\n", "id;x;y\na;1.180;0\nb;980;1\n", "'1.180' may mark decimals or thousands"),
        (";g;h\na;0;1.500\nb;3;4\n", "id,x,y\na,0,0\nb,1,1\n", "'1.500' may mark decimals or thousands"),
        (",g,h\na,0,1\nb,3,4\n", "id,x,y\na,0,0\na,1,1\nb,2,2\n", "lists 'a' more than once"),
        (",g,h\na,0,1\na,3,4\n", "id,x,y\na,0,0\n", "lists 'a' more than once"),
        (",g,h\na,0,1\nb,n/a,4\n", "id,x,y\na,0,0\nb,1,1\n", "'n/a', which is not a number, in row 'b' and column 'g'"),
        (",g,h\na,2,1.234\nb,3,4\n", "id,x,y\na,0,0\nb,1,1\n", "1.234 may mark thousands"),
        (",g,h\na,0,1\nb,3,4\nc,1,234,5\n", "id,x,y\na,0,0\nb,1,1\n", "'c,1,234,5.*more fields than the header"),
        (",g,h\na,0,1\nb,3\n", "id,x,y\na,0,0\nb,1,1\n", "no count in row 'b' and column 'h'"),
        (",g,h\na,0,1\n".encode("utf-16"), "id,x,y\na,0,0\n", "not text in UTF-8"),
        ("", "id,x,y\na,0,0\n", "is not a table"),
    ],
)
def test_ambiguous_tables_are_refused(tmp_path, counts, positions, message):
    with pytest.raises(ValueError, match=message):
        read_texts(tmp_path, counts, positions)


def test_a_saved_object_gets_its_positions_into_obsm(tissue, tmp_path):
    coords = tissue.obsm["X_spatial"] = tissue.obsm.pop("spatial")
    tissue.write_h5ad(tmp_path / "sample_anndata.h5ad")
    np.testing.assert_array_equal(svg.io.read(tmp_path).obsm["spatial"], coords)


def test_incomplete_folders_say_what_is_missing(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file of counts"):
        svg.io.read(tmp_path)
    write_space_ranger(tmp_path)
    with pytest.raises(ValueError, match="bin_size=8 does not apply"):
        svg.io.read(tmp_path, bin_size=8)
    shutil.rmtree(tmp_path / "spatial")
    with pytest.raises(FileNotFoundError, match="tissue_positions.csv"):
        svg.io.read(tmp_path)
    assert_is_the_example(svg.io.read(tmp_path / "filtered_feature_bc_matrix.h5", positions=POSITIONS))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("visium_placenta_spaceranger3", (2898, 19465)),
        ("visium_tiny_spaceranger1", (100, 100)),
        ("xenium_mouse_brain", (36602, 541)),
        ("xenium_tiny", (526, 30)),
        ("spatialdata_merfish.zarr", (2389, 268)),
    ],
)
def test_real_folders(name, shape):
    if not (folder := DATA / "vendor" / name).exists():
        pytest.skip("see SVGENES_DATA")
    adata = svg.io.read(folder)
    assert adata.shape == shape
    assert np.isfinite(adata.obsm["spatial"]).all()
    for path in folder.glob("*.h5"):
        import scanpy as sc

        assert (sc.read_10x_h5(path, gex_only=False).X != adata.X).nnz == 0


def test_a_file_whose_sections_are_unclear_can_still_be_read(tmp_path):
    adata = svg.datasets.simulate(300, 20, n_sections=2)
    del adata.obs["section"]
    adata.obs[["x", "y"]] = coords = adata.obsm.pop("spatial")
    adata.write_h5ad(tmp_path / "in.h5ad")
    with pytest.raises(ValueError, match="library_key"):
        svg.tl.detect(adata)
    np.testing.assert_array_equal(svg.io.read(tmp_path / "in.h5ad").obsm["spatial"], coords)


def test_three_decimals_are_no_thousands_and_blanks_make_no_second_label(tmp_path):
    (tmp_path / "counts.csv").write_text(",g,h\na,0,1\nb,3,4\n")
    (tmp_path / "positions.tsv").write_text("id\tx\ty\tfield\ttype\na\t1.180\t2.500\t1\tT\nb\t3.000\t4.125\t2\tT \n")
    adata = svg.io.read(tmp_path / "counts.csv", positions=tmp_path / "positions.tsv")
    assert adata.obsm["spatial"].tolist() == [[1.18, 2.5], [3, 4.125]]
    assert list(adata.obs["type"].cat.categories) == ["T"]
