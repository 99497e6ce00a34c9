"""Recognising what a path holds."""

import re
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._checks import require_number
from svgenes._read.container import is_spatialdata, table_of
from svgenes._read.images import read_image
from svgenes._read.layout import read_layout
from svgenes._read.platforms import UNIT_KEY, UNKNOWN_UNIT
from svgenes._read.selection import Data, Selection
from svgenes.io import _vendors
from svgenes.io._containers import holds_anndata, is_zarr, read_h5ad, read_zarr
from svgenes.io._delimited import TextTable
from svgenes.io._images import image_entry
from svgenes.io._molecules import bin_molecules, holds_molecules
from svgenes.io._plain import read_plain
from svgenes.io._sample import Sample, describe_source, files_ending, own_part

#: How a file of counts ends, and who reads it. Where a folder has several, the first in this list is read.
_READERS: dict[str, Callable[[Sample], AnnData]] = {
    "filtered_feature_bc_matrix.h5": _vendors.read_visium,
    "filtered_feature_bc_matrix": _vendors.read_visium,
    "raw_feature_bc_matrix.h5": _vendors.read_visium,
    "raw_feature_bc_matrix": _vendors.read_visium,
    "cell_feature_matrix.h5": _vendors.read_xenium,
    "cell_feature_matrix": _vendors.read_xenium,
    "exprMat_file.csv": _vendors.read_cosmx,
    "cell_by_gene*.csv": _vendors.read_merscope,
    "MoleculesPerMatchedBead.mtx": _vendors.read_beads,
    "MappedDGEForR.csv": _vendors.read_beads,
    "digital_expression.txt": _vendors.read_beads,
    "matrix.mtx": _vendors.read_visium,
}
_STEREOSEQ = ("tissue.gem", "tissue.gef", ".gem", ".gef")
_MOLECULES = ("transcripts.parquet", "transcripts.csv", "tx_file.csv")
_ENDINGS = (*_READERS, *_STEREOSEQ, ".h5ad", *_MOLECULES)
#: The bin size of Visium HD that 10x recommends, in µm.
_HD_BIN = 8
#: How far below the given folder a vendor's own may lie, as in ``run/outs/feature_expression``.
_DEPTH = 2


def read(
    path: str | PathLike[str],
    *,
    positions: str | PathLike[str] | pd.DataFrame | None = None,
    bin_size: float | None = None,
    table_key: str | None = None,
) -> AnnData:
    """Read what an instrument wrote, or a saved object, or a table of counts with a table of positions.

    Only the counts and the positions must be present. :doc:`/reading` lists the files of each platform.

    Parameters
    ----------
    path
        A folder of Visium, Visium HD, Xenium, CosMx, MERSCOPE, Slide-seq, Curio Seeker or Stereo-seq, or the file of
        counts in it; an ``.h5ad`` file or a ``.zarr`` store; a table of molecules; or any counts with ``positions``.
    positions
        A table, or the path of one, with the spots' names and the columns ``x`` and ``y``. The counts may then be a
        text table with the genes in rows or in columns, a 10x ``.h5`` file, or a Matrix Market file or folder.
    bin_size
        For Visium HD, the bin in µm (by default 8). For Stereo-seq, the bin in nanoballs (by default 50, for "bin50").
        For a table of molecules, the ``size`` of :func:`svgenes.io.bin_molecules`.
    table_key
        The table of a SpatialData that has several.

    Returns
    -------
    An AnnData with the counts in ``X`` and the positions in ``obsm["spatial"]``. Control probes stay among the
    genes, where the tools recognise them, and a tissue image is kept in ``uns["spatial"]``.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.io.read("outs")  # doctest: +SKIP
    >>> adata = svg.io.read("counts.csv.gz", positions="positions.csv")  # doctest: +SKIP
    """
    data = read_data(path, positions=positions, bin_size=bin_size)
    table = table_of(data, table_key)
    if not is_spatialdata(data) and "spatial" in table.obsm:
        return table
    try:
        spots = read_layout(data, Selection(table_key=table_key))
    except ValueError:  # Which column holds the sections is for the tools to ask.
        spots = read_layout(data, Selection(table_key=table_key, library_key=False))
    images = {
        part.library or Path(path).stem: image_entry(image.pixels, image.to_coords, spots.coords[part.rows])
        for part in spots.parts
        if (image := read_image(spots, part.library, part.rows)) is not None
    }
    table.obsm["spatial"] = np.array(spots.coords)
    if images:
        table.uns["spatial"] = images
    if spots.unit != UNKNOWN_UNIT:
        table.uns[UNIT_KEY] = spots.unit
    return table


def read_data(
    path: str | PathLike[str],
    *,
    positions: str | PathLike[str] | pd.DataFrame | None = None,
    bin_size: float | None = None,
    lazily: bool = False,
) -> Data:
    """As :func:`read`, but a SpatialData stays one. With ``lazily``, a large matrix in HDF5 or Zarr stays there."""
    path = _existing(path)
    if bin_size is not None:
        require_number("bin_size", bin_size)
    if path.is_dir() and is_zarr(path) and positions is None:
        _refuse_bin_size(bin_size, path)
        return read_zarr(path, lazily=lazily)
    sample = replace(_sample_at(path, bin_size), lazily=lazily)
    counts, ending = sample.counts, _ending_of(sample.counts)
    if positions is None and ending in _STEREOSEQ:
        return _vendors.read_stereoseq(sample, bin_size)
    if positions is None and (ending in _MOLECULES or _lists_molecules(counts)):
        return bin_molecules(counts, bin_size)
    if bin_size is not None and counts.parent.name != _hd_folder(bin_size):
        _refuse_bin_size(bin_size, path)
    if positions is not None:
        adata = read_plain(sample, positions if isinstance(positions, pd.DataFrame) else _existing(positions))
        return describe_source(adata, "Tables of counts and positions", None, sample.notes)
    if counts.suffix.lower() in (".h5", ".h5ad", ".hdf5") and holds_anndata(counts):
        return read_h5ad(counts, lazily=lazily)
    if ending in _READERS:
        return _READERS[ending](sample)
    if counts.suffix.lower() == ".h5" and sample.is_alone and (counts.parent / "spatial").is_dir():
        return _vendors.read_visium(sample)
    raise ValueError(
        f"{counts} has no positions, and its name is not that of any platform's file. If it holds counts, "
        "name the table of positions with positions= (--positions on the command line)."
    )


def _existing(path: str | PathLike[str]) -> Path:
    if not (found := Path(path).expanduser()).exists():
        raise FileNotFoundError(f"{found} does not exist.")
    if found.suffix.lower() in (".loom", ".rds", ".rda", ".xls", ".xlsx", ".zip", ".tar", ".tgz") or (
        found.name.endswith(".tar.gz")
    ):
        raise ValueError(
            f"{found}: this kind of file is not read. Unpack an archive; save a spreadsheet as CSV, "
            "and any other object as .h5ad."
        )
    return found


def _refuse_bin_size(bin_size: float | None, path: Path) -> None:
    if bin_size is not None:
        raise ValueError(
            f"bin_size={bin_size:g} does not apply to {path}; it is for Visium HD, Stereo-seq and molecules."
        )


def _ending_of(path: Path) -> str | None:
    return next((ending for ending in _ENDINGS if own_part(path.name, ending) is not None), None)


def _lists_molecules(path: Path) -> bool:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_text = suffix in (".csv", ".tsv", ".txt") and _ending_of(path) is None
    return suffix == ".parquet" or (is_text and holds_molecules(TextTable.of(path).names))


def _hd_folder(bin_size: float) -> str:
    return f"square_{bin_size:03g}um"


def _sample_at(path: Path, bin_size: float | None) -> Sample:
    """The file of counts that a path names, or the only one in a folder."""
    if path.is_dir() and _ending_of(path) is None and path.suffix != ".parquet":
        found = _counts_in(path, bin_size, _DEPTH)
        if not found:
            names = ", ".join(sorted(item.name for item in path.iterdir())[:8]) or "nothing"
            raise FileNotFoundError(
                f"{path} has no file of counts from Visium, Xenium, CosMx, MERSCOPE, Slide-seq, Curio or Stereo-seq. "
                f"It holds: {names}. For plain tables, give the file of counts and name the positions with "
                "positions= (--positions on the command line)."
            )
        if len(found) > 1:
            raise ValueError(f"{path} holds {len(found)} samples; name one of them: {', '.join(map(str, found[:12]))}.")
        (path,) = found
    if (ending := _ending_of(path)) is None:
        return Sample(path, is_alone=len(list(path.parent.glob(f"*{path.suffix}"))) == 1)
    alike = files_ending(path.parent, ending)
    return Sample(path, alike.get(path, ""), len(alike) <= 1)


def _counts_in(folder: Path, bin_size: float | None, depth: int) -> list[Path]:
    inner = sorted(item for item in folder.glob("[!.]*") if item.is_dir())
    if (folder / "binned_outputs").is_dir():
        return _counts_in(folder / "binned_outputs", bin_size, depth)
    if bins := {int(match[1]): item for item in inner if (match := re.fullmatch(r"square_(\d+)um", item.name))}:
        size = bin_size or min(bins, key=lambda size: (size < _HD_BIN, abs(size - _HD_BIN)))
        if size not in bins:
            raise ValueError(f"{folder} has no bins of {size:g} µm; bin_size may be {' or '.join(map(str, bins))}.")
        return _counts_in(bins[int(size)], bin_size, 0)
    if found := list(files_ending(folder, *_ENDINGS)):
        return found
    return [path for item in inner if depth and not is_zarr(item) for path in _counts_in(item, bin_size, depth - 1)]
