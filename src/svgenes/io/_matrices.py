"""Count matrices: 10x HDF5, Matrix Market and text tables."""

import csv
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.io import mmread

from svgenes._types import Array
from svgenes.io import _lazy
from svgenes.io._containers import holds_anndata, open_hdf5
from svgenes.io._delimited import TextTable, open_text
from svgenes.io._sample import Sample, as_names, files_ending, labelled

_CELLS_AT_ONCE = 5_000_000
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
        adata, protein_scale = _read_10x_hdf5(path, lazily=sample.lazily)
    if (
        "feature_types" in adata.var
        and (is_protein := adata.var["feature_types"].isin(_PROTEIN_TYPES).to_numpy()).any()
    ):
        proteins = adata[:, is_protein].to_df() / protein_scale
        adata = adata[:, ~is_protein].copy()
        adata.obsm["protein"] = proteins.rename(columns=lambda name: name.replace("/", "_"))
        sample.notes.append(f"{is_protein.sum()} proteins are kept apart from the genes, in obsm['protein'].")
    return adata


def _read_10x_hdf5(path: Path, *, lazily: bool) -> tuple[AnnData, float]:
    # scanpy reads this format too, but importing it takes several times as long as reading a section.
    if holds_anndata(path):
        raise ValueError(f"{path} holds an AnnData and not a 10x count matrix.")
    with open_hdf5(path) as file:
        group, features = file["matrix"], file["matrix/features"]
        (n_genes, n_spots), kinds = group["shape"][:].tolist(), as_names(features["feature_type"][:])
        # Proteins are split off in memory.
        if lazily and group["data"].size > _lazy.MOST_LOADED and not kinds.isin(_PROTEIN_TYPES).any():
            matrix = _lazy.lazy_10x_counts(path, group["indptr"][:], n_genes)
        else:
            matrix = _lazy.rows_of_10x(group, 0, n_spots)
        names = group["barcodes"][:], features["name"][:]
        adata = labelled(matrix, *names, gene_ids=as_names(features["id"][:]), feature_types=kinds)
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
    # numpy, as pandas takes eight times as long where a table has a column for each spot.
    layout = np.dtype([("keys", object, (len(keys),)), ("counts", np.float32, (len(columns),))])
    options: dict[str, Any] = {"delimiter": table.separator.strip(" ") or None, "quotechar": '"', "comments": None}
    blocks, row_keys = [], []
    with table.body() as stream:
        filled = (line for line in stream if line.strip(f'{table.separator}" \t\n'))
        while lines := list(islice(filled, _CELLS_AT_ONCE // len(table.names) + 1)):
            for line in lines if table.separator != " " else ():
                if '"' not in line and line.rstrip(f"{table.separator}\n").count(table.separator) >= len(table.names):
                    raise ValueError(
                        f"{table.path}: the row that starts {line[:30]!r} has more fields than the header."
                    )
            parsed = [line.replace(",", ".") for line in lines] if table.decimal == "," else lines
            try:
                rows = np.loadtxt(parsed, layout, usecols=[*keys, *columns], ndmin=1, **options)
            except ValueError:
                rows = None
            if rows is None or not np.isfinite(rows["counts"]).all():
                raise ValueError(_first_fault(table, parsed, keys[0], columns))
            filled_at = np.nonzero(rows["counts"] != 0)
            blocks.append(sparse.csr_matrix((rows["counts"][filled_at], filled_at), rows["counts"].shape))
            row_keys.append(pd.DataFrame(rows["keys"].copy(), columns=keys).map(str.strip))
    if not blocks or not columns:
        raise ValueError(f"{table.path} has a header but no counts.")
    matrix = sparse.vstack(blocks, format="csr")
    _refuse_grouped_thousands(matrix.data, table.path)
    return matrix, pd.concat(row_keys), [table.names[number] for number in columns]


def _first_fault(table: TextTable, lines: list[str], key: int, columns: list[int]) -> str:
    """A message that names the first field of these lines which is no count."""
    for row in csv.reader(lines, delimiter=table.separator, skipinitialspace=True):
        row += [""] * len(table.names)
        is_bad = ~np.isfinite(pd.to_numeric(np.array(row, object)[columns], errors="coerce"))
        if is_bad.any():
            column = columns[is_bad.argmax()]
            what = f"{row[column]!r}, which is not a number," if row[column].strip() else "no count"
            return f"{table.path} has {what} in row {row[key]!r} and column {table.names[column]!r}."
    return f"{table.path} has rows with fewer fields than its header."


def _refuse_grouped_thousands(values: Array, path: Path) -> None:
    """Many languages write 1234 as 1.234. It shows as a few values with three decimals among whole counts."""
    odd = values[values != np.floor(values)]
    is_suspect = 0 < len(odd) < len(values) / 2 and odd.min() > 1 and odd.max() < 1000
    if is_suspect and np.allclose(odd, odd.round(3), 1e-7) and not np.allclose(odd, odd.round(2), 1e-7):
        raise ValueError(
            f"{path}: the point in {odd[0]:.3f} may mark thousands, as most values are whole. "
            "Save the table without thousands separators."
        )
