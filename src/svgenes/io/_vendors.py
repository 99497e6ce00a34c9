"""One reader for each platform. Only the counts and the positions are required of a folder."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes.io._delimited import TextTable, open_text, read_frame
from svgenes.io._images import image_entry, read_microscopy, read_picture
from svgenes.io._matrices import read_count_table, read_matrix
from svgenes.io._molecules import sum_into_bins
from svgenes.io._plain import SPACE_RANGER_COLUMNS, read_plain
from svgenes.io._sample import Sample, as_names, describe_source, labelled

#: The distance between the DNA nanoballs of a Stereo-seq chip, in µm.
_STEREO_PITCH = 0.5
#: The vendor's usual bin: 50 x 50 nanoballs.
_STEREO_BIN = 50


@contextmanager
def _optional(sample: Sample, path: Path) -> Iterator[None]:
    """Go on without a file that the analysis does not need, if it cannot be read."""
    try:
        yield
    except (EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
        sample.notes.append(f"{path.name} could not be used and was left out: {error}")


def _read_json(path: Path) -> dict[str, Any]:
    with open_text(path) as stream:
        return json.load(stream)


def _by_name(path: Path) -> pd.DataFrame:
    """A table of spots or cells, indexed by the vendor's column of names, or else by the first."""
    frame = read_frame(path, text=True)
    names = next((name for name in ("barcode", "cell_id", "EntityID") if name in frame), frame.columns[0])
    return frame.drop(columns=[names]).set_axis(as_names(frame[names]))


def read_visium(sample: Sample) -> AnnData:
    """Space Ranger's ``outs``, or one bin size of Visium HD. Positions are pixels of the full-resolution image."""
    folders: tuple[str, ...] = ("spatial", ".", f"{sample.prefix}_spatial")
    endings = ("tissue_positions.parquet", "tissue_positions.csv", "tissue_positions_list.csv")
    path = sample.require("the spots' positions", *endings, folders=folders)
    spots = _by_name(path).rename(columns=dict(enumerate(SPACE_RANGER_COLUMNS)))
    adata = sample.place(read_matrix(sample), spots, ["pxl_col_in_fullres", "pxl_row_in_fullres"], path)
    if "in_tissue" in adata.obs and not (is_inside := adata.obs["in_tissue"].to_numpy() == 1).all() and is_inside.any():
        sample.notes.append(f"{(~is_inside).sum():,} spots that Space Ranger marks as off the tissue were left out.")
        adata = adata[is_inside].copy()

    factors, images = {}, {}
    if found := sample.find("scalefactors_json.json", folders=folders):
        with _optional(sample, found):
            factors = {name: value for name, value in _read_json(found).items() if value is not None}
    # Visium HD's bins link to the images of the whole run, and copying a folder often breaks such links.
    folders += ("../../spatial",) * ("bin_size_um" in factors)
    for name in ("hires", "lowres"):
        if found := sample.find(f"tissue_{name}_image.png", f"tissue_{name}_image.jpg", folders=folders):
            with _optional(sample, found):
                pixels = read_picture(found)
                if f"tissue_{name}_scalef" not in factors:
                    raise ValueError("without scalefactors_json.json it cannot be placed.")
                images[name] = pixels
    adata.uns["spatial"] = {sample.name: {"images": images, "scalefactors": factors}}
    platform = f"Visium HD, {factors['bin_size_um']:g} µm bins" if "bin_size_um" in factors else "Visium"
    return describe_source(adata, platform, "pixels", sample.notes)


def read_xenium(sample: Sample) -> AnnData:
    """A Xenium output bundle. Positions are the cells' centroids in µm."""
    path = sample.require("the cells' positions", "cells.parquet", "cells.csv")
    adata = sample.place(read_matrix(sample), _by_name(path), ["x_centroid", "y_centroid"], path)
    # The nuclear stain: a file in a folder from version 2 on, renamed in version 4.
    endings = (
        "ch0000_dapi.ome.tif",
        "morphology_focus_0000.ome.tif",
        "morphology_focus.ome.tif",
        "morphology_mip.ome.tif",
    )
    if image := sample.find(*endings, folders=("morphology_focus", ".")):
        with _optional(sample, image):
            pixels, reduction, pixel_size = read_microscopy(image)
            if pixel_size is None and (manifest := sample.find("experiment.xenium")):
                pixel_size = _read_json(manifest)["pixel_size"]
            if pixel_size is None:
                raise ValueError("neither it nor an experiment.xenium states the size of its pixels.")
            to_coords = np.diag([reduction * pixel_size, reduction * pixel_size, 1])
            adata.uns["spatial"] = {sample.name: image_entry(pixels, to_coords, adata.obsm["spatial"])}
    return describe_source(adata, "Xenium", "µm", sample.notes)


def read_merscope(sample: Sample) -> AnnData:
    """One region of a MERSCOPE run. Positions are the cells' centres in µm."""
    path = sample.require("the cells' positions", "cell_metadata*.csv")
    matrix, cells, genes = read_count_table(TextTable.of(sample.counts))
    adata = sample.place(labelled(matrix, cells[0], genes), _by_name(path), ["center_x", "center_y"], path)
    transform = sample.find("micron_to_mosaic_pixel_transform.csv", folders=("images", "."))
    planes = sorted((sample.counts.parent / "images").glob("mosaic_DAPI_z*.tif"))
    if transform and planes:
        with _optional(sample, image := planes[len(planes) // 2]):
            pixels, reduction, _ = read_microscopy(image)
            to_coords = np.linalg.inv(np.loadtxt(transform)) @ np.diag([reduction, reduction, 1])
            adata.uns["spatial"] = {sample.name: image_entry(pixels, to_coords, adata.obsm["spatial"])}
    return describe_source(adata, "MERSCOPE", "µm", sample.notes)


def read_cosmx(sample: Sample) -> AnnData:
    """The flat files of a CosMx slide. Positions are pixels across the whole slide, not within a field of view."""
    path = sample.require("the cells' positions", "metadata_file.csv")
    table, cells = TextTable.of(sample.counts), read_frame(path)
    for source, names in ((sample.counts, table.names), (path, cells.columns)):
        if not {"fov", "cell_ID"} <= set(names):
            raise ValueError(f"{source} lacks the columns 'fov' and 'cell_ID', which together name a CosMx cell.")
    keys = [table.names.index(name) for name in ("cell_ID", "fov", "cell", "cell_id") if name in table.names]
    matrix, rows, genes = read_count_table(table, keys)
    # Cell 0 of each field collects the molecules that lie in no cell.
    is_cell = (rows[keys[0]] != "0").to_numpy()
    adata = labelled(matrix[is_cell], (rows[keys[0]] + "_" + rows[keys[1]])[is_cell], genes)
    cells.index = as_names(cells["cell_ID"]) + "_" + as_names(cells["fov"])
    adata = sample.place(adata, cells, ["CenterX_global_px", "CenterY_global_px"], path)
    return describe_source(adata, "CosMx", "pixels", sample.notes)


def read_beads(sample: Sample) -> AnnData:
    """A Slide-seq puck or a Curio Seeker tile. Their files do not state the positions' unit."""
    endings = ("MatchedBeadLocation.csv", "BeadLocationsForR.csv", "bead_locations.csv")
    path = sample.require("the beads' positions", *endings, folders=(".", "../barcode_matching"))
    platform = "Curio Seeker" if "MatchedBead" in path.name else "Slide-seq"
    return describe_source(read_plain(sample, path), platform, None, sample.notes)


def read_stereoseq(sample: Sample, bin_size: float | None) -> AnnData:
    """A GEM or GEF file, summed into bins of ``bin_size`` nanoballs a side. Positions are their centres in µm."""
    header = "" if sample.counts.suffix.lower() == ".gef" else "\n".join(TextTable.of(sample.counts).preamble)
    if (stated := re.search(r"#BinSize=(\d+)", header)) and stated[1] != "1":
        if bin_size not in (None, int(stated[1])):
            raise ValueError(f"{sample.counts} is already summed into bin{stated[1]}; leave bin_size out.")
        adata, _, notes = sum_into_bins(sample.counts, 1)
        return describe_source(adata, f"Stereo-seq, bin{stated[1]}", None, notes[1:])
    size = bin_size or _STEREO_BIN
    adata, _, notes = sum_into_bins(sample.counts, size)
    adata.obsm["spatial"] *= _STEREO_PITCH
    notes[0] = (
        f"Counts were summed into bin{size:g}: {size * _STEREO_PITCH:g} µm wide, at {_STEREO_PITCH} µm a nanoball."
    )
    return describe_source(adata, f"Stereo-seq, bin{size:g}", "µm", notes)
