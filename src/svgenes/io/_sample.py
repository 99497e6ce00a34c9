"""The files of one sample, and the AnnData that is put together from them."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import as_labels
from svgenes._read.platforms import UNIT_KEY
from svgenes._runtime.messages import report
from svgenes.io._delimited import as_numbers

#: In ``uns``: the platform, and what the reader inferred or left out.
SOURCE_KEY = "svg_source"


def own_part(name: str, ending: str) -> str | None:
    """What a file's name has besides this ending and any ``.gz``; None if it ends otherwise.

    A ``*`` in the ending stands for a sample's name, where the vendor may put it last.
    """
    pattern = re.escape(ending).replace(r"\*", "([_-].*)?")
    match = re.fullmatch(rf"(.*?)[_.-]?{pattern}(?:\.gz)?", name, re.IGNORECASE)
    return None if match is None else "".join(match.groups("")).strip("_-")


def files_ending(folder: Path, *endings: str) -> dict[Path, str]:
    """The files whose names have the first of these endings that occurs, each with the rest of its name."""
    paths = {path for path in folder.glob("[!.]*") if path.exists()}
    # A file that was unpacked beside its archive counts once.
    paths = {path for path in paths if path.suffix != ".gz" or path.with_suffix("") not in paths}
    for ending in endings:
        if found := {path: own for path in sorted(paths) if (own := own_part(path.name, ending)) is not None}:
            return found
    return {}


@dataclass
class Sample:
    """A file of counts, with the means to find the files that go with it."""

    counts: Path
    #: What its name has before the vendor's part. Archives such as GEO put many samples into one folder in this way.
    prefix: str = ""
    #: Whether the folder has no other file of its kind, so that any file beside it must belong to it.
    is_alone: bool = True
    #: Whether a large matrix is to stay in its file.
    lazily: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The prefix, or else the nearest folder whose name the vendor did not choose."""
        folders = (folder.name for folder in self.counts.absolute().parents)
        return self.prefix or next(name for name in folders if not re.fullmatch(r"outs|binned_outputs|square_.*", name))

    def find(self, *endings: str, folders: tuple[str, ...] = (".",)) -> Path | None:
        """This sample's file with one of these endings, in one of these folders relative to the counts."""
        for folder in folders:
            for ending in endings:
                found = files_ending(self.counts.parent / folder, ending)
                own = [path for path, prefix in found.items() if prefix == self.prefix]
                if own or (self.is_alone and len(found) == 1):
                    return (own or list(found))[0]
        return None

    def require(self, what: str, *endings: str, folders: tuple[str, ...] = (".",)) -> Path:
        """As ``find``, for a file without which the sample cannot be read."""
        if (path := self.find(*endings, folders=folders)) is None:
            raise FileNotFoundError(
                f"{self.counts} holds counts, but {what} are missing: there is no {' or '.join(endings)} with it."
            )
        return path

    def place(self, adata: AnnData, spots: pd.DataFrame, axes: list[Any], source: object) -> AnnData:
        """Give each row its position and annotations from ``spots``, by name, and leave out the rows that have none."""
        if missing := [axis for axis in axes if axis not in spots]:
            raise ValueError(f"{source} has no column {missing[0]!r}. Its columns are {list(spots.columns)[:12]}.")
        for names, where in ((adata.obs_names, self.counts), (spots.index, source)):
            if not names.is_unique:
                raise ValueError(f"{where} lists {names[names.duplicated()][0]!r} more than once.")
        spots = spots.reindex(adata.obs_names)
        coords = as_numbers(spots[axes], source, spots.index).to_numpy(float)
        is_placed = np.isfinite(coords).all(axis=1)
        if not is_placed.any():
            raise ValueError(f"{source} has no position for any spot of {self.counts}, such as {spots.index[0]!r}.")
        if not is_placed.all():
            self.notes.append(
                f"{(~is_placed).sum():,} of {len(spots):,} spots or cells, such as {spots.index[~is_placed][0]!r}, "
                "have counts but no position, and were left out."
            )
            adata, spots = adata[is_placed].copy(), spots[is_placed]
        for name, column in spots.drop(columns=axes).items():
            if isinstance(name, str) and column.notna().any():
                adata.obs[name.replace("/", "_")] = _storable(column)
        adata.obsm["spatial"] = coords[is_placed]
        return adata


def _storable(column: pd.Series) -> Any:
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy()
    # Categories of plain objects are the one form of text with gaps that every anndata version can save.
    labels = column.astype(object).map(lambda value: str(value).strip(), na_action="ignore")
    return as_labels(*pd.factorize(labels, sort=True))


def labelled(matrix: Any, spots: Any, genes: Any, **gene_columns: Any) -> AnnData:
    """An AnnData of spots x genes. A gene name that repeats gets a number, as scanpy gives it."""
    from anndata.utils import make_index_unique

    adata = AnnData(matrix)
    adata.var = pd.DataFrame(
        {name: np.asarray(column, object) for name, column in gene_columns.items()}, adata.var_names
    )
    adata.obs_names, adata.var_names = as_names(spots), make_index_unique(as_names(genes))
    return adata


def as_names(values: Any) -> pd.Index:
    """Identifiers as text, whether they were stored as numbers, bytes or text."""
    values = np.asarray(values)
    if values.dtype.kind == "f" and (values == np.floor(values)).all():
        values = values.astype(np.int64)
    return pd.Index([value.decode() if isinstance(value, bytes) else str(value) for value in values.tolist()])


def describe_source(adata: AnnData, platform: str, unit: str | None, notes: list[str]) -> AnnData:
    """Record where the data came from, for the report, and tell the user what was inferred or left out."""
    adata.uns[SOURCE_KEY] = {"platform": platform} | ({"notes": notes} if notes else {})
    if unit is not None:
        adata.uns[UNIT_KEY] = unit
    for note in notes:
        report(f"svgenes: {note}")
    return adata
