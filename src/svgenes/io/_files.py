"""Files for the command line."""

from collections.abc import Sequence
from pathlib import Path

import anndata

from svgenes._read.container import is_spatialdata, table_of
from svgenes._read.selection import Data


def read_file(path: Path) -> Data:
    """An ``.h5ad`` file, or a Zarr store of an AnnData or a SpatialData."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_file():
        if path.suffix.lower() != ".h5ad":
            raise ValueError(f"{path} is neither an .h5ad file nor a .zarr folder.")
        return anndata.read_h5ad(path)
    if (path / "obs").is_dir():
        return anndata.read_zarr(path)
    if not (path / "tables").is_dir():
        raise ValueError(f"{path} is not the Zarr store of an AnnData, or of a SpatialData with a table.")
    import spatialdata

    return spatialdata.read_zarr(path)


def check_destination(path: Path, source: Path, suffixes: Sequence[str], *, may_exist: bool) -> None:
    """Refuse, before any work, a path that is the input, lies inside it, or could not be written."""
    if path.resolve().is_relative_to(source.resolve()) or (path.exists() and source.exists() and path.samefile(source)):
        raise ValueError(f"{path} would change the input; choose another name.")
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in {' or '.join(suffixes)}.")
    if not path.resolve().parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    if path.exists() and not may_exist:
        raise FileExistsError(f"{path} exists; choose another name. --force replaces a table or figure, never data.")


def write_file(data: Data, path: Path, table_key: str | None) -> None:
    """Write an AnnData, or a whole SpatialData to ``.zarr`` and its table alone to ``.h5ad``."""
    if path.suffix.lower() == ".h5ad":
        table_of(data, table_key).write_h5ad(path)
    elif is_spatialdata(data):
        data.write(path)
    else:
        data.write_zarr(path)
