"""AnnData and SpatialData on disk."""

import io
import warnings
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import zarr
from anndata import AnnData

from svgenes._read.container import is_spatialdata, table_of
from svgenes._read.selection import Data
from svgenes.io import _lazy
from svgenes.io._destination import replacing


def is_zarr(path: Path) -> bool:
    """Whether this is the root of a Zarr store, of either version."""
    return (path / ".zgroup").is_file() or (path / "zarr.json").is_file()


def read_h5ad(path: Path, *, lazily: bool) -> AnnData:
    """With ``lazily``, large matrices stay in the file."""
    with open_hdf5(path) as file:
        if lazily and _lazy.is_large(file):
            return _lazy.opened(file)
    return anndata.read_h5ad(path)


def read_zarr(path: Path, *, lazily: bool) -> Data:
    """The AnnData or the SpatialData in a Zarr store. With ``lazily``, large matrices stay there."""
    if (path / "obs").is_dir():
        group = zarr.open_group(path, mode="r")
        return _lazy.opened(group) if lazily and _lazy.is_large(group) else anndata.read_zarr(path)
    if not (path / "tables").is_dir():
        raise ValueError(f"{path} is not the Zarr store of an AnnData, or of a SpatialData with a table.")
    import spatialdata

    tables = dict(zarr.open_group(path / "tables", mode="r").groups()) if lazily else {}
    with warnings.catch_warnings():
        # Advice for those who would write to the store, which is only read here.
        warnings.filterwarnings("ignore", "SpatialData is not stored in the most current format")
        if not any(map(_lazy.is_large, tables.values())):
            return spatialdata.read_zarr(path)
        sdata = spatialdata.read_zarr(path, selection=("images", "labels", "points", "shapes"))
    for name, group in tables.items():
        table = _lazy.opened(group)
        if (link := table.uns.get("spatialdata_attrs")) is not None:  # As spatialdata's own reader restores it.
            link |= {key: np.asarray(link.get(key)).tolist() for key in ("region", "region_key", "instance_key")}
        sdata.tables[name] = table
    return sdata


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
    table.strings_to_categoricals()
    with _PatientFile(path, "w+") as stream, h5py.File(stream, "w") as file:
        anndata.io.write_elem(file, "/", table)
        if table.raw is None:
            file.pop("raw", None)  # As write_h5ad leaves it out; older versions cannot read an empty one.


class _PatientFile(io.FileIO):
    """Raises a failure to write only on exit. HDF5, told of a full disk, cannot close its file and crashes Python."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        whole = rest = memoryview(content).cast("B")
        while rest and self.failure is None:
            try:
                rest = rest[super().write(rest) :]
            except OSError as error:
                self.failure = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return size or 0

    def __exit__(self, *_: object) -> None:
        self.close()
        if self.failure is not None:
            raise self.failure
