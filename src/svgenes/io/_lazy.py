"""Leaving a large matrix in its file, as a Dask array."""

from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
from anndata import AnnData
from scipy import sparse

#: A matrix with more stored values than this is not loaded.
MOST_LOADED = 2**25
_VALUES_IN_CHUNK = 2**22


def is_large(group: Any) -> bool:
    """Whether the HDF5 or Zarr group of an AnnData has such a matrix. The layouts before anndata 0.8 are loaded."""
    if group.attrs.get("encoding-type") != "anndata":
        return False
    names = ["X", "raw/X", *(f"layers/{name}" for name in group.get("layers", ()))]
    return any(_n_values(group[name]) > MOST_LOADED for name in names if name in group)


def opened(group: Any) -> AnnData:
    """The AnnData in a group, with all in memory but its large matrices."""
    return AnnData(**_parts(group))


def _parts(group: Any) -> dict[str, Any]:
    parts = {}
    for name in group:
        if name == "layers":
            parts[name] = {layer: _matrix(group[name][layer]) for layer in group[name]}
        elif name == "raw" and "raw/X" in group:
            parts[name] = _parts(group[name])
        else:
            parts[name] = (_matrix if name == "X" else anndata.io.read_elem)(group[name])
    return parts


def _n_values(stored: Any) -> int:
    return int((stored if hasattr(stored, "shape") else stored["data"]).size or 0)


def _matrix(stored: Any) -> Any:
    if (n_values := _n_values(stored)) <= MOST_LOADED:
        return anndata.io.read_elem(stored)
    n_spots, n_genes = map(int, stored.shape if hasattr(stored, "shape") else stored.attrs["shape"])
    by_gene = stored.attrs["encoding-type"] == "csc_matrix"
    n_lines = max(_VALUES_IN_CHUNK * (n_genes if by_gene else n_spots) // n_values, 1)
    chunks = (n_spots, n_lines) if by_gene else (n_lines, n_genes)
    return anndata.experimental.read_elem_lazy(stored, chunks=chunks)


def lazy_10x_counts(path: Path, starts: np.ndarray, n_genes: int) -> Any:
    """The matrix of a 10x HDF5 file, whose spots' values begin at ``starts``."""
    import dask.array

    bounds = np.r_[0, 1 + np.flatnonzero(np.diff(starts[1:] // _VALUES_IN_CHUNK)), len(starts) - 1]
    chunks, meta = (tuple(np.diff(bounds).tolist()), (n_genes,)), sparse.csr_matrix((0, 0), dtype=np.float32)
    return dask.array.map_blocks(_chunk_of_10x, path.resolve(), chunks=chunks, dtype=np.float32, meta=meta)


def _chunk_of_10x(path: Path, block_info: Any = None) -> sparse.csr_matrix:
    with h5py.File(path, "r") as file:
        return rows_of_10x(file["matrix"], *block_info[None]["array-location"][0])


def rows_of_10x(group: h5py.Group, first: int, end: int) -> sparse.csr_matrix:
    """These spots x all genes."""
    starts = group["indptr"][first : end + 1]
    own = slice(starts[0], starts[-1])
    arrays = group["data"].astype(np.float32)[own], group["indices"].astype(np.int32)[own], starts - starts[0]
    return sparse.csr_matrix(arrays, shape=(end - first, group["shape"][0]))
