"""Text tables as people save them: any usual separator, a title above the header, compressed or not."""

import csv
import gzip
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pandas as pd

_SEPARATORS = "\t;,| "
#: Lines from which the layout is worked out.
_HEAD, _LONG_LINE = 60, 20_000
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_GROUPED_OR_DECIMAL = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_BELOW_THOUSAND = re.compile(r"[-+]?\d{1,3}")


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """A UTF-8 file, through gzip if its name says so. Faults in reading it are reported with its name."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as stream:
            yield stream
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    except (EOFError, gzip.BadGzipFile, pd.errors.ParserError) as error:
        raise ValueError(f"{path} is damaged or incomplete: {str(error).strip()}") from None


@dataclass(frozen=True)
class TextTable:
    """How a text table is laid out."""

    path: Path
    separator: str
    decimal: str
    #: The lines above the first row of values.
    n_skipped: int
    #: One for each column; empty where the file gives none.
    names: list[str]
    #: The lines above the header.
    preamble: list[str]
    #: The columns that have no number in the first rows.
    text_columns: list[int]

    @classmethod
    def of(cls, path: Path, *, header_is_optional: bool = False) -> "TextTable":
        """Work out the layout from the first lines. An optional header is told from values by having no number."""
        with open_text(path) as stream:
            lines = [line.rstrip("\n") for line in islice(stream, _HEAD)]
        # A table with a column for each spot has lines so long that a few tell as much as many.
        lines = lines[: max(_HEAD * _LONG_LINE // max([_LONG_LINE, *map(len, lines)]), 8)]
        separator, rows, width = max((_split(lines, separator) for separator in _SEPARATORS), key=_fit)
        # R leaves out the name of the first column. Titles and comments have fewer fields, or all but one are empty.
        is_row = [len(row) >= max(width - 1, 2) and sum(map(bool, row)) > min(1, width - 2) for row in rows]
        starts = [number for number, found in enumerate(is_row) if found and not _is_comment(rows[number])]
        if width < 2 or not starts:
            raise ValueError(f"{path} is not a table with columns separated by commas, tabs, semicolons or spaces.")
        first = starts[0]
        if first and is_row[first - 1] and _are_values(rows[first]):
            first -= 1  # The header itself starts with "#", as numpy writes it.
        header = [rows[first][0].lstrip("# "), *rows[first][1:]]
        has_header = not (header_is_optional and _are_values(header))
        names = [""] * (width - len(header)) + header if has_header else [""] * width
        values = [row for row in rows[first + has_header :] if len(row) == width]
        decimal = "." if separator == "," else _decimal_mark(path, values)
        text = [number for number, column in enumerate(zip(*values)) if not any(map(_NUMBER.fullmatch, column))]
        text = [number for number in text if any(row[number] for row in values)]
        return cls(path, separator, decimal, first + has_header, names, lines[:first], text)

    @contextmanager
    def body(self) -> Iterator[IO[str]]:
        """The file, from its first row of values on."""
        with open_text(self.path) as stream:
            for _ in range(self.n_skipped):
                stream.readline()
            yield stream


def _split(lines: list[str], separator: str) -> tuple[str, list[list[str]], int]:
    """The lines' fields under this separator, and their usual number."""
    lines = [line.strip() if separator == " " else line for line in lines]
    try:
        rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines]
    except csv.Error:  # Under the wrong separator, a long line is one field beyond the limit.
        rows = []
    widths = Counter(len(row) for row in rows if len(row) > 1)
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return separator, [[field.strip() for field in row] for row in rows], width


def _fit(split: tuple[str, list[list[str]], int]) -> int:
    """The lines that have the usual number of fields, or one fewer. Among equals, the first separator wins."""
    _, rows, width = split
    return sum(len(row) > 1 and 0 <= width - len(row) <= 1 for row in rows) // 2


def _are_values(row: list[str]) -> bool:
    return all(_NUMBER.fullmatch(field) for field in row[1:] if field)


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#")


def _decimal_mark(path: Path, rows: list[list[str]]) -> str:
    with_comma = [field for row in rows for field in row if "," in field and _DECIMAL_COMMA.fullmatch(field)]
    with_point = [field for row in rows for field in row if "." in field and _NUMBER.fullmatch(field)]
    # Three decimals are common with a point, so they raise doubt only in a column that also has small whole numbers.
    is_mixed = any(
        any(map(_BELOW_THOUSAND.fullmatch, column)) and any(map(_GROUPED_OR_DECIMAL.fullmatch, column))
        for column in (zip(*rows) if with_point else ())
    )
    for mark, fields in (("comma", with_comma), ("point", with_point if is_mixed else [])):
        if fields and all(map(_GROUPED_OR_DECIMAL.fullmatch, fields)):
            raise ValueError(
                f"{path}: the {mark} in {fields[0]!r} may mark decimals or thousands. "
                "Save the table with decimal points and without thousands separators."
            )
    return "," if with_comma else "."


def read_frame(path: Path, *, text: bool = False) -> pd.DataFrame:
    """A whole text or Parquet table. Columns without a name are numbered; ``text`` keeps the first one as written."""
    if path.suffix.lower() == ".parquet":
        frame = pd.read_parquet(path)
        return frame.reset_index(drop=frame.index.name is None and frame.index.dtype.kind == "i")
    table = TextTable.of(path, header_is_optional=True)
    options: dict[str, Any] = {"sep": r"\s+" if table.separator == " " else table.separator, "decimal": table.decimal}
    # A label may be NA or None, so only an empty field is missing.
    options |= {"keep_default_na": False, "na_values": [""], "dtype": {0: object} if text else None}
    with table.body() as stream:
        frame = pd.read_csv(stream, names=range(len(table.names)), skipinitialspace=True, low_memory=False, **options)
    frame = frame.dropna(how="all")
    if text:
        frame[0] = frame[0].str.strip()
    frame.columns = [name or number for number, name in enumerate(table.names)]
    empty = [isinstance(name, int) and column.isna().all() for name, column in frame.items()]
    return frame.loc[:, ~(pd.Series(empty).to_numpy() | frame.columns.duplicated())]


def as_numbers(frame: pd.DataFrame, source: object, row_names: Any) -> pd.DataFrame:
    """Refuse a table that holds anything but numbers and empty fields, and say where."""
    for name in frame.select_dtypes(exclude="number"):
        numbers = pd.to_numeric(frame[name], errors="coerce")
        if (is_bad := (numbers.isna() & frame[name].notna() & ~frame[name].isin(["NA", "NaN", "nan"]))).any():
            row = is_bad.to_numpy().argmax()
            raise ValueError(
                f"{source}: {frame[name].iloc[row]!r}, in row {row_names[row]!r} and column {name!r}, is not a number."
            )
        frame = frame.copy(deep=False)
        frame[name] = numbers
    return frame
