"""Count matrices: 10x HDF5, Matrix Market and text tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.io import mmread

from svgenes._types import Array
from svgenes.io._containers import holds_anndata, open_hdf5
from svgenes.io._delimited import TextTable, as_numbers, open_text
from svgenes.io._sample import Sample, as_names, files_ending, labelled

_PROTEIN_TYPES = ("Antibody Capture", "Protein Expression")


def read_matrix(sample: Sample) -> AnnData:
    """A 10x HDF5 file, a Matrix Market file or a folder with one. Control probes stay; proteins go to ``obsm``."""
    path, protein_scale = sample.counts, 1.0
    if path.is_dir():
        if not (found := files_ending(path, "matrix.mtx")):
            raise FileNotFoundError(f"{path} has no matrix.mtx.gz.")
        adata = _read_matrix_market(Sample(next(iter(found))))
    elif ".mtx" in path.suffixes:
        adata = _read_matrix_market(sample)
    else:
        adata, protein_scale = _read_10x_hdf5(path)
    if (
        "feature_types" in adata.var
        and (is_protein := adata.var["feature_types"].isin(_PROTEIN_TYPES).to_numpy()).any()
    ):
        proteins = adata[:, is_protein].to_df() / protein_scale
        adata = adata[:, ~is_protein].copy()
        adata.obsm["protein"] = proteins.rename(columns=lambda name: name.replace("/", "_"))
        sample.notes.append(f"{is_protein.sum()} proteins are kept apart from the genes, in obsm['protein'].")
    return adata


def _read_10x_hdf5(path: Path) -> tuple[AnnData, float]:
    # scanpy reads this format too, but importing it takes several times as long as reading a section.
    if holds_anndata(path):
        raise ValueError(f"{path} holds an AnnData and not a 10x count matrix.")
    with open_hdf5(path) as file:
        group, features = file["matrix"], file["matrix/features"]
        arrays = group["data"].astype(np.float32)[:], group["indices"][:], group["indptr"][:]
        adata = labelled(
            sparse.csr_matrix(arrays, shape=tuple(group["shape"][:][::-1])),
            group["barcodes"][:],
            features["name"][:],
            gene_ids=as_names(features["id"][:]),
            feature_types=as_names(features["feature_type"][:]),
        )
        return adata, float(file.attrs.get("protein_scaling_factor", 1))


def _read_matrix_market(sample: Sample) -> AnnData:
    barcodes = _fields(sample.require("the barcodes", "barcodes.tsv"))[0]
    ids, *others = _fields(sample.require("the genes' names", "features.tsv", "genes.tsv"))
    try:
        matrix = sparse.csr_matrix(mmread(sample.counts, spmatrix=False).T, dtype=np.float32)
    except (EOFError, ValueError) as error:
        raise ValueError(f"{sample.counts} is damaged or incomplete: {error}") from None
    if matrix.shape != (len(barcodes), len(ids)):
        raise ValueError(
            f"{sample.counts} has {matrix.shape[1]:,} genes and {matrix.shape[0]:,} barcodes, "
            f"but the files beside it name {len(ids):,} and {len(barcodes):,}."
        )
    if not others:
        return labelled(matrix, barcodes, ids)
    return labelled(matrix, barcodes, others[0], gene_ids=ids, **dict(zip(["feature_types"], others[1:])))


def _fields(path: Path) -> list[Sequence[str]]:
    """The columns of a list that has no header."""
    with open_text(path) as stream:
        return list(zip(*(line.strip().split("\t") for line in stream if line.strip()))) or [()]


def read_count_table(table: TextTable, keys: Sequence[int] = (0,)) -> tuple[Any, pd.DataFrame, list[str]]:
    """A dense table as a sparse matrix, with the ``keys`` columns that name its rows, and the other columns' names."""
    columns = [number for number, name in enumerate(table.names) if name and number not in keys]
    names, blocks, row_keys = [table.names[number] for number in columns], [], []
    for chunk in table.chunks(keys):
        row_names = chunk[keys[0]].tolist()
        values = chunk[columns]
        if not all(dtype.kind in "iuf" for dtype in values.dtypes):
            values = as_numbers(
                values.set_axis(pd.Index(names).where(~pd.Index(names).duplicated(), columns), axis=1),
                table.path,
                row_names,
            )
        block = values.to_numpy(np.float32)
        if not np.isfinite(block).all():
            row, column = np.argwhere(~np.isfinite(block))[0]
            raise ValueError(f"{table.path} has no count in row {row_names[row]!r} and column {names[column]!r}.")
        blocks.append(sparse.csr_matrix(block))
        row_keys.append(chunk[list(keys)])
    if not sum(block.shape[0] for block in blocks):
        raise ValueError(f"{table.path} has a header but no counts.")
    matrix = sparse.vstack(blocks, format="csr")
    _refuse_grouped_thousands(matrix.data, table.path)
    return matrix, pd.concat(row_keys), names


def _refuse_grouped_thousands(values: Array, path: Path) -> None:
    """Many languages write 1234 as 1.234. It shows as a few values with three decimals among whole counts."""
    odd = values[values != np.floor(values)]
    if 0 < len(odd) < len(values) / 2 and odd.min() > 1 and odd.max() < 1000 and np.allclose(odd, odd.round(3), 1e-7):
        raise ValueError(
            f"{path}: the point in {odd[0]:.3f} may mark thousands, as most values are whole. "
            "Save the table without thousands separators."
        )
