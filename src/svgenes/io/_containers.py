"""AnnData and SpatialData on disk."""

import io
import shutil
import warnings
from pathlib import Path

import anndata
import h5py
from anndata import AnnData

from svgenes._read.container import is_spatialdata, table_of
from svgenes._read.selection import Data
from svgenes.io._destination import replacing


def is_zarr(path: Path) -> bool:
    """Whether this is the root of a Zarr store, of either version."""
    return (path / ".zgroup").is_file() or (path / "zarr.json").is_file()


def read_zarr(path: Path) -> Data:
    """The AnnData or the SpatialData in a Zarr store."""
    if (path / "obs").is_dir():
        return anndata.read_zarr(path)
    if not (path / "tables").is_dir():
        raise ValueError(f"{path} is not the Zarr store of an AnnData, or of a SpatialData with a table.")
    import spatialdata

    with warnings.catch_warnings():
        # Advice for those who would write to the store, which is only read here.
        warnings.filterwarnings("ignore", "SpatialData is not stored in the most current format")
        return spatialdata.read_zarr(path)


def open_hdf5(path: Path) -> h5py.File:
    """An HDF5 file, opened for reading."""
    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise ValueError(f"{path} is not an HDF5 file, or is damaged or incomplete ({error}).") from None


def holds_anndata(path: Path) -> bool:
    """True for the HDF5 file of an AnnData and False for a 10x matrix, whatever its name. Any other is refused."""
    with open_hdf5(path) as file:
        if "obs" in file and "var" in file:
            return True
        if "matrix/features" in file:
            return False
        found = ", ".join(list(file)[:8]) or "nothing"
    raise ValueError(f"{path} is an HDF5 file, but neither an AnnData nor a 10x count matrix. It holds: {found}.")


def write_container(data: Data, path: Path, table_key: str | None) -> None:
    """Write an AnnData, or a whole SpatialData to ``.zarr`` and its table alone to ``.h5ad``."""
    with replacing(path) as draft:
        if path.suffix.lower() == ".h5ad":
            _write_h5ad(table_of(data, table_key), draft)
        elif is_spatialdata(data):
            data.write(draft, update_sdata_path=False)
        else:
            data.write_zarr(draft)


def _write_h5ad(table: AnnData, path: Path) -> None:
    # After a failed write, as on a full disk, HDF5 cannot close its file and crashes Python. So it writes to memory.
    table.strings_to_categoricals()
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        anndata.io.write_elem(file, "/", table)
        if table.raw is None:
            file.pop("raw", None)  # As write_h5ad leaves it out; older versions cannot read an empty one.
    content.seek(0)
    with path.open("wb") as stream:
        shutil.copyfileobj(content, stream)
