"""Small output folders of the imaging platforms, laid out as the vendors' readers expect them.

Each function writes the same kind of slide, and returns its truth: an AnnData of the genes alone, with positions in
``obsm["spatial"]`` as the files state them. The ``var["planted"]`` genes rise slowly from left to right.
"""

import json
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

#: The side of a slide, and the distance between its cells, in µm.
SIDE, SPACING = 400, 10
N_CONTROLS = 6
XENIUM_PIXEL, COSMX_PIXEL, MERSCOPE_PIXEL = 0.85, 0.5, 0.8
COSMX_FIELDS_A_SIDE = 4


def _slide(seed):
    """The truth, and the counts of the control probes."""
    rng = np.random.default_rng(seed)
    steps = np.arange(SPACING / 2, SIDE, SPACING)
    xy = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    xy += rng.uniform(-2, 2, xy.shape)
    planted = np.arange(60) < 10
    mean = rng.lognormal(0, 0.3, (len(xy), 1)) * rng.uniform(1, 4, 60) * np.exp(0.8 * planted * xy[:, :1] / SIDE)
    var = pd.DataFrame({"planted": planted}, index=[f"Gene{number}" for number in range(60)])
    truth = ad.AnnData(sparse.csr_matrix(rng.poisson(mean).astype(np.float32)), var=var, obsm={"spatial": xy})
    return truth, rng.poisson(0.03, (len(xy), N_CONTROLS))


def _outlines(xy):
    """Cells x corners x axes of closed squares."""
    return xy[:, None] + 2 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]])


def _raster(xy, side):
    """Cells as small squares, numbered from 1."""
    labels = np.zeros((side, side), np.uint32)
    for number, (x, y) in enumerate(xy.astype(int), 1):
        labels[max(y - 2, 0) : y + 3, max(x - 2, 0) : x + 3] = number
    return labels


def _write_10x_h5(path, counts, barcodes, names, types):
    counts = sparse.csr_matrix(counts, dtype=np.int32)
    arrays = {"data": counts.data, "indices": counts.indices, "indptr": counts.indptr, "shape": counts.shape[::-1]}
    texts = {"barcodes": barcodes, "features/id": names, "features/name": names, "features/feature_type": types}
    texts |= {"features/genome": ["Unknown"] * len(names), "features/_all_tag_keys": ["genome"]}
    with h5py.File(path, "w") as file:
        for name, values in (arrays | {name: np.array(text, "S") for name, text in texts.items()}).items():
            file[f"matrix/{name}"] = values


def write_xenium(folder, seed=0):
    """Version 2.0, with a DAPI image and an aligned H&E image of lower resolution. Positions are in µm."""
    import tifffile
    import zarr

    folder = Path(folder)
    (folder / "morphology_focus").mkdir(parents=True)
    truth, controls = _slide(seed)
    xy, numbers = truth.obsm["spatial"], np.arange(truth.n_obs)
    letters = str.maketrans("0123456789abcdef", "abcdefghijklmnop")
    ids = [f"{number:08x}".translate(letters) + "-1" for number in numbers]
    truth.obs_names = ids
    specs = {"analysis_sw_version": "xenium-2.0.0.10", "pixel_size": XENIUM_PIXEL}
    (folder / "experiment.xenium").write_text(json.dumps(specs))

    names = [*truth.var_names, *(f"NegControlProbe_{number:05}" for number in range(N_CONTROLS))]
    types = ["Gene Expression"] * truth.n_vars + ["Negative Control Probe"] * N_CONTROLS
    _write_10x_h5(folder / "cell_feature_matrix.h5", np.c_[truth.X.toarray(), controls], ids, names, types)
    cells = pd.DataFrame({"cell_id": ids, "x_centroid": xy[:, 0], "y_centroid": xy[:, 1]})
    cells["transcript_counts"], cells["control_probe_counts"] = truth.X.toarray().sum(1).astype(int), controls.sum(1)
    cells["control_codeword_counts"] = cells["unassigned_codeword_counts"] = 0
    cells["total_counts"] = cells["transcript_counts"] + cells["control_probe_counts"]
    cells["cell_area"], cells["nucleus_area"] = 16.0, 9.0
    cells.to_parquet(folder / "cells.parquet")
    cells.to_csv(folder / "cells.csv.gz", index=False)

    vertices = pd.DataFrame(_outlines(xy).reshape(-1, 2), columns=["vertex_x", "vertex_y"])
    vertices["cell_id"], vertices["label_id"] = np.repeat(ids, 5), np.repeat(numbers + 1, 5)
    for part in ("cell", "nucleus"):
        vertices.to_parquet(folder / f"{part}_boundaries.parquet")
    molecules = {"x_location": xy[:, 0], "y_location": xy[:, 1], "z_location": 1.0, "qv": 40.0}
    pd.DataFrame({**molecules, "cell_id": ids, "feature_name": "Gene0"}).to_parquet(folder / "transcripts.parquet")

    side = int(SIDE / XENIUM_PIXEL) + 1
    labels = _raster(xy / XENIUM_PIXEL, side)
    with zarr.storage.ZipStore(folder / "cells.zarr.zip", mode="w") as store:
        group = zarr.open_group(store, mode="w", zarr_format=2)
        group.create_array("cell_id", data=np.c_[numbers, np.ones_like(numbers)].astype(np.uint32))
        columns = {"column_names": ["z_level", "nucleus_count"]}
        group.create_array("cell_summary", data=np.c_[numbers % 3, np.ones(len(xy))], attributes=columns)
        for index in "01":
            group.create_array(f"masks/{index}", data=labels)
            group.create_array(f"polygon_sets/{index}/cell_index", data=numbers)
    tifffile.imwrite(folder / "morphology_focus/morphology_focus_0000.ome.tif", np.uint16(900) * (labels > 0))
    tifffile.imwrite(
        folder / "slide_he_image.ome.tif", np.full((side // 2 + 1, side // 2 + 1, 3), [230, 150, 200], "u1")
    )
    np.savetxt(folder / "slide_he_imagealignment.csv", np.diag([2, 2, 1]), delimiter=",")
    return truth


def write_cosmx(folder, seed=0):
    """Files named ``slide_*``, of 16 fields of view that touch. Positions are in the slide's global pixels."""
    import tifffile
    from PIL import Image

    folder = Path(folder)
    for name in ("CellComposite", "CellLabels"):
        (folder / name).mkdir(parents=True)
    truth, controls = _slide(seed)
    side = round(SIDE / COSMX_PIXEL / COSMX_FIELDS_A_SIDE)
    place, local = np.divmod(truth.obsm["spatial"] / COSMX_PIXEL, side)
    corners = place * side + [3000, -7000]
    truth.obsm["spatial"] = corners + local
    cells = pd.DataFrame({"fov": (place @ [1, COSMX_FIELDS_A_SIDE]).astype(int) + 1})
    cells["cell_ID"] = cells.groupby("fov").cumcount() + 1
    truth.obs_names = [f"{cell}_{fov}" for fov, cell in cells.to_numpy()]

    names = [*truth.var_names, *(f"NegPrb{number + 1}" for number in range(N_CONTROLS))]
    counts = cells.join(pd.DataFrame(np.c_[truth.X.toarray(), controls].astype(int), columns=names))
    # Cell 0 of each field holds the molecules that lie in no cell.
    outside = counts.groupby("fov", as_index=False).sum().assign(cell_ID=0)
    pd.concat([outside, counts]).sort_values(["fov", "cell_ID"]).to_csv(folder / "slide_exprMat_file.csv", index=False)
    cells["Area"] = 64
    cells[["CenterX_local_px", "CenterY_local_px"]] = local
    cells[["CenterX_global_px", "CenterY_global_px"]] = corners + local
    cells.sort_values(["fov", "cell_ID"]).to_csv(folder / "slide_metadata_file.csv", index=False)
    fields = pd.DataFrame({"fov": cells["fov"], "x_global_px": corners[:, 0], "y_global_px": corners[:, 1]})
    fields.drop_duplicates().to_csv(folder / "slide_fov_positions_file.csv", index=False)
    for fov, rows in cells.groupby("fov").indices.items():
        # The images' rows run against the y axis.
        labels = _raster(local[rows], side)[::-1]
        tifffile.imwrite(folder / f"CellLabels/CellLabels_F{fov:03}.tif", labels.astype(np.uint16))
        composite = ((labels > 0)[..., None] * [40, 200, 90]).astype(np.uint8)
        Image.fromarray(composite).save(folder / f"CellComposite/CellComposite_F{fov:03}.jpg")
    return truth


def write_merscope(folder, seed=0):
    """One region. Every 50th cell has no outline in the lowest plane, which readers keep. Positions are in µm."""
    import geopandas
    import shapely
    import tifffile

    folder = Path(folder)
    (folder / "images").mkdir(parents=True)
    truth, controls = _slide(seed)
    xy, ids = truth.obsm["spatial"], 10**17 + np.arange(truth.n_obs)
    truth.obs_names = ids.astype(str)
    names = [*truth.var_names, *(f"Blank-{number}" for number in range(N_CONTROLS))]
    counts = pd.DataFrame(np.c_[truth.X.toarray(), controls].astype(int), pd.Index(ids, name="cell"), names)
    counts.to_csv(folder / "cell_by_gene.csv")
    cells = pd.DataFrame({"EntityID": ids, "fov": (xy // 100).astype(int) @ [1, 4], "volume": 160.0})
    for axis, values in zip("xy", xy.T):
        cells[f"center_{axis}"], cells[f"min_{axis}"], cells[f"max_{axis}"] = values, values - 2, values + 2
    cells.to_csv(folder / "cell_metadata.csv", index=False)
    shapes = shapely.multipolygons(shapely.polygons(_outlines(xy))[:, None])
    outlines = {"EntityID": ids, "ZIndex": (np.arange(len(ids)) % 50 == 0).astype(int), "Geometry": shapes}
    geopandas.GeoDataFrame(outlines, geometry="Geometry").to_parquet(folder / "cell_boundaries.parquet")
    to_pixels = np.array([[1 / MERSCOPE_PIXEL, 0, 7], [0, 1 / MERSCOPE_PIXEL, 3], [0, 0, 1]])
    np.savetxt(folder / "images/micron_to_mosaic_pixel_transform.csv", to_pixels)
    stain = _raster(xy / MERSCOPE_PIXEL + [7, 3], int(SIDE / MERSCOPE_PIXEL) + 8) > 0
    tifffile.imwrite(folder / "images/mosaic_DAPI_z3.tif", np.uint16(900) * stain)
    molecules = {"global_x": xy[:, 0], "global_y": xy[:, 1], "global_z": 0.0, "gene": "Gene0"}
    pd.DataFrame(molecules).to_csv(folder / "detected_transcripts.csv")
    return truth
