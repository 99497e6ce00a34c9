"""Counts and positions from two files of no particular vendor."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData

from svgenes._read.coordinates import named_axes
from svgenes.io._containers import holds_anndata, read_h5ad
from svgenes.io._delimited import TextTable, read_frame
from svgenes.io._matrices import read_count_table, read_matrix
from svgenes.io._sample import Sample, as_names, labelled

#: The columns of Space Ranger's positions, which had no header before version 2.
SPACE_RANGER_COLUMNS = ("barcode", "in_tissue", "array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres")


def read_plain(sample: Sample, positions: "Path | pd.DataFrame") -> AnnData:
    """Join counts and positions by the spots' names, which also show which way round a table of counts lies."""
    if isinstance(positions, pd.DataFrame):
        source, spots = "positions", positions.reset_index(drop=isinstance(positions.index, pd.RangeIndex))
    else:
        source, spots = str(positions), read_frame(positions, text=True)
    if list(spots.columns) == list(range(len(SPACE_RANGER_COLUMNS))) and spots[1].isin([0, 1]).all():
        spots.columns = list(SPACE_RANGER_COLUMNS)
    axes = next(named_axes(spots.columns), [])

    if sample.counts.is_dir() or ".mtx" in sample.counts.suffixes or sample.counts.suffix.lower() in (".h5", ".h5ad"):
        is_anndata = sample.counts.suffix.lower() in (".h5", ".h5ad") and holds_anndata(sample.counts)
        adata = read_h5ad(sample.counts, lazily=sample.lazily) if is_anndata else read_matrix(sample)
        _, column, names = _match(spots.drop(columns=axes), {"rows": adata.obs_names}, sample.counts, source)
    else:
        table = TextTable.of(sample.counts)
        matrix, keys, header = read_count_table(table, table.text_columns or [0])
        if ignored := [table.names[number] for number in table.text_columns[1:]]:
            sample.notes.append(f"The columns {ignored} of {sample.counts.name} hold text, and were left out.")
        sides = {"rows": as_names(keys.iloc[:, 0]), "columns": as_names(header)}
        side, column, names = _match(spots.drop(columns=axes), sides, sample.counts, source)
        if side == "columns":
            adata = labelled(matrix.T.tocsr(), sides["columns"], sides["rows"])
        else:
            adata = labelled(matrix, sides["rows"], sides["columns"])
        if axes and set(axes) <= set(adata.var_names):
            sample.notes.append(f"{axes} in {sample.counts.name} were taken for coordinates and not for genes.")
            adata = adata[:, ~adata.var_names.isin(axes)].copy()

    spots = spots.drop(columns=[column]).set_axis(names)
    if not axes:
        axes = list(spots.select_dtypes("number").columns)
        if len(axes) != 2:
            raise ValueError(
                f"{source}: it is not clear which of {list(spots.columns)} are the coordinates. Name them x and y."
            )
    return sample.place(adata, spots[names.notna()], axes, source)


def _match(spots: pd.DataFrame, sides: dict[str, pd.Index], counts: Path, source: str) -> tuple[str, Any, pd.Index]:
    """The side of the counts that lists spots, the column that names them, and its names as the counts spell them."""
    found = []
    for column in spots.select_dtypes(exclude=["bool"]).columns:
        names = as_names(spots[column])
        for side, wanted in sides.items():
            spelt = names.where(names.isin(wanted))
            if spelt.isna().all():
                by_r_name = pd.Series(wanted, wanted.map(_as_r_spells))
                spelt = pd.Index(by_r_name[~by_r_name.index.duplicated(keep=False)].reindex(names.map(_as_r_spells)))
            found.append((spelt.nunique(), spelt.nunique() / len(wanted), side, column, spelt))
    found.sort(key=lambda match: match[:2], reverse=True)
    if not found or not found[0][0]:
        examples = " or ".join(f"{names[0]!r} ({side})" for side, names in sides.items())
        raise ValueError(f"No column of {source} holds the names of the spots in {counts}, such as {examples}.")
    *fit, side, column, spelt = found[0]
    for *other_fit, other_side, other_column, other_spelt in found[1:]:
        if other_fit == fit and other_side != side:
            raise ValueError(
                f"Both the rows and the columns of {counts} have the names in {source}, "
                "so it is not clear which are the spots. Give the genes names of their own."
            )
        if other_fit == fit and not other_spelt.equals(spelt):
            raise ValueError(f"{source}: both {column!r} and {other_column!r} could name the spots; remove one.")
    return side, column, spelt


def _as_r_spells(name: str) -> str:
    """R writes the column "AAAC-1" as "AAAC.1", and "10x13" as "X10x13"."""
    return re.sub(r"\W", ".", re.sub(r"^X(?=\d)", "", name))
