"""Tables for spreadsheets, in which names stay text and are never run as formulas."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from svgenes.io._destination import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", r"[\x00-\x08\x0b\x0c\x0e-\x1f\x{fffe}\x{ffff}]": "\ufffd"}
#: Excel's limits: rows below the header, and characters in a sheet's name.
_SHEET_ROWS, _SHEET_NAME = 1_048_575, 31


def write_delimited(table: pd.DataFrame, path: Path) -> None:
    """Write a ``.csv`` or ``.tsv``. Text that a spreadsheet would run gets the apostrophe that marks it as text."""
    text = {name: table[name].map(_as_text) for name in table.select_dtypes(exclude=["number", "bool"])}
    separator = "\t" if path.suffix.lower() == ".tsv" else ","
    with replacing(path) as draft:
        table.assign(**text).rename(columns=_as_text).to_csv(draft, sep=separator, index=False)


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def write_workbook(tables: Mapping[str, pd.DataFrame], path: Path) -> None:
    """Write an ``.xlsx`` with a sheet for each table, and further sheets for a table that is too long for one.

    XlsxWriter makes the workbook and the headers. It writes cell by cell, which for a transcriptome's tables takes
    longer than the analysis, so the rows are formatted column by column and put into its sheets.
    """
    import xlsxwriter

    outline = io.BytesIO()
    rows_of: dict[str, pd.DataFrame] = {}
    with xlsxwriter.Workbook(outline, {"in_memory": True}) as book:
        book.set_properties({"author": "svgenes"})
        bold = book.add_format({"bold": True})
        for title, table in tables.items():
            for start in range(0, max(len(table), 1), _SHEET_ROWS):
                sheet = book.add_worksheet(_sheet_name(title, [sheet.name.lower() for sheet in book.worksheets()]))
                rows = rows_of[f"xl/worksheets/sheet{len(rows_of) + 1}.xml"] = table.iloc[start : start + _SHEET_ROWS]
                sheet.freeze_panes(1, 1)
                sheet.autofilter(0, 0, len(rows), rows.shape[1] - 1)
                for number, name in enumerate(map(str, rows.columns)):
                    sheet.set_column(number, number, max(len(name) + 4, 13))
                    sheet.write_string(0, number, name, bold)

    with (
        replacing(path) as draft,
        ZipFile(outline) as parts,
        ZipFile(draft, "w", ZIP_DEFLATED, compresslevel=1) as file,
    ):
        for name in parts.namelist():
            content = parts.read(name)
            if (rows := rows_of.get(name)) is not None:
                extent = f'<dimension ref="{xlsxwriter.utility.xl_range(0, 0, len(rows), rows.shape[1] - 1)}"/>'
                above, below = re.sub(rb"<dimension [^>]*>", extent.encode(), content).split(b"</sheetData>")
                content = b"".join([above, _rows_xml(rows), b"</sheetData>", below])
            file.writestr(name, content)


def is_own_workbook(path: Path) -> bool:
    """Whether ``write_workbook`` wrote this file, and nobody has saved it since."""
    try:
        with ZipFile(path) as file:
            return b">svgenes</cp:lastModifiedBy>" in file.read("docProps/core.xml")
    except (BadZipFile, KeyError):
        return False


def _rows_xml(table: pd.DataFrame) -> bytes:
    numbers = pa.array(np.arange(len(table)) + 2).cast(pa.large_string())
    rows = _joined('<row r="', numbers, '">', *(_cells_xml(column) for _, column in table.items()), "</row>")
    return "".join(rows.to_pylist()).encode()


def _cells_xml(column: pd.Series) -> Any:
    """Each value as a cell. Text is an inline string, which no spreadsheet runs."""
    if pd.api.types.is_numeric_dtype(column):
        # Spreadsheets have no infinity, and no number nearer to zero than 1e-307.
        values = column.to_numpy(float, na_value=np.nan).clip(-1e307, 1e307)
        text = pa.array(np.where(np.abs(values) < 1e-307, 0, values), from_pandas=True).cast(pa.large_string())
        cells = _joined('<c t="b"><v>' if pd.api.types.is_bool_dtype(column) else "<c><v>", text, "</v></c>")
    else:
        codes, labels = pd.factorize(column)
        escaped = pa.array(list(map(str, labels)), pa.large_string())
        for pattern, replacement in _ESCAPES.items():
            escaped = pc.replace_substring_regex(escaped, pattern, replacement)
        text = escaped.take(pa.array(codes, mask=codes < 0))
        cells = _joined('<c t="inlineStr"><is><t xml:space="preserve">', text, "</t></is></c>")
    return cells.fill_null("<c/>")


def _joined(*parts: Any) -> Any:
    """Texts and arrays of text, joined row by row; a row with a missing part is missing."""
    arrays = [pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, "")]
    return pc.binary_join_element_wise(*arrays)


def _sheet_name(title: str, taken: list[str]) -> str:
    stem = re.sub(r"[][:*?/\\']", " ", title)
    name, number = stem[:_SHEET_NAME], 1
    while name.lower() in taken:
        number += 1
        name = f"{stem[: _SHEET_NAME - 5]} {number}"
    return name
