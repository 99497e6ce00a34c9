"""Tables for spreadsheets, in which names stay text and are never run as formulas."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from svgenes.io._destination import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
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
    """Write an ``.xlsx`` with a sheet for each table, and further sheets for a table that is too long for one."""
    import xlsxwriter

    # Rows go straight to disk, in order, which pandas' own writer cannot do.
    with (
        replacing(path) as draft,
        xlsxwriter.Workbook(draft, {"constant_memory": True, "tmpdir": draft.parent}) as book,
    ):
        bold = book.add_format({"bold": True})
        for title, table in tables.items():
            for start in range(0, max(len(table), 1), _SHEET_ROWS):
                sheet = book.add_worksheet(_sheet_name(title, [sheet.name.lower() for sheet in book.worksheets()]))
                part = table.iloc[start : start + _SHEET_ROWS]
                sheet.freeze_panes(1, 1)
                sheet.autofilter(0, 0, len(part), part.shape[1] - 1)
                writers, columns = [], []
                for number, (name, column) in enumerate(part.items()):
                    sheet.set_column(number, number, max(len(str(name)) + 3, 12))
                    sheet.write_string(0, number, str(name), bold)
                    if pd.api.types.is_bool_dtype(column):
                        writers.append(sheet.write_boolean)
                    elif pd.api.types.is_numeric_dtype(column):
                        writers.append(sheet.write_number)
                        column = column.clip(-1e307, 1e307) if np.isinf(column).any() else column
                    else:
                        writers.append(sheet.write_string)
                        column = column.astype(object).map(str, na_action="ignore")
                    columns.append(column.astype(object).where(column.notna(), None).tolist())
                for row, values in enumerate(zip(*columns), start=1):
                    for number, value in enumerate(values):
                        if value is not None:
                            writers[number](row, number, value)


def _sheet_name(title: str, taken: list[str]) -> str:
    stem = re.sub(r"[][:*?/\\']", " ", title)
    name, number = stem[:_SHEET_NAME], 1
    while name.lower() in taken:
        number += 1
        name = f"{stem[: _SHEET_NAME - 5]} {number}"
    return name
