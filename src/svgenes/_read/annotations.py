"""Reading masks, labels and numbers from ``obs``, ``var`` and ``obsm``."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from svgenes._checks import suggest
from svgenes._read.selection import Mask
from svgenes._types import BoolArray, FloatArray, IntArray

#: A column of ``obs``, or polygons: a shapes element's name, a GeoJSON file, a GeoDataFrame or a shapely geometry.
LabelKey: TypeAlias = Any

_MAX_LEVELS = 500
_ANSWERS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
#: What ``astype(str)`` and empty cells make of a missing label.
_MISSING = {"", "nan", "<NA>"}


@dataclass(frozen=True, eq=False)
class Labels:
    """A label per spot."""

    #: Indices into ``names``; -1 where a spot has none.
    codes: IntArray
    names: tuple[str, ...]
    #: The column of ``obs`` that holds them, or that will once the run is stored.
    key: str = ""

    def as_column(self) -> pd.Categorical:
        """The labels as ``obs`` keeps them."""
        return as_labels(self.codes, self.names)

    def split(self, rows: IntArray) -> dict[Any, IntArray]:
        """These rows by label, without the unlabelled ones."""
        codes = self.codes[rows]
        ends = np.cumsum(np.bincount(codes + 1, minlength=len(self.names) + 1))
        by_label = np.split(rows[np.argsort(codes, kind="stable")], ends[:-1])
        return {name: found for name, found in zip(self.names, by_label[1:]) if len(found)}

    def count_in(self, rows: IntArray) -> int:
        """How many different labels these distinct rows have."""
        if len(rows) == len(self.codes):
            return len(self.names)
        return int(np.count_nonzero(np.bincount(self.codes.take(rows) + 1)[1:]))

    def without_unused(self) -> "Labels":
        """The same labels, with no name that no spot has."""
        used = np.bincount(self.codes + 1, minlength=len(self.names) + 1)[1:] > 0
        if used.all():
            return self
        renumbered = np.r_[np.cumsum(used) - 1, -1].astype(np.int32)
        return Labels(renumbered[self.codes], tuple(compress(self.names, used)), self.key)

    def crossed(self, other: "Labels") -> "Labels":
        """Each of these labels divided by the other labels, where those are given."""
        rows, width = np.flatnonzero(self.codes >= 0), len(other.names) + 1
        codes = np.full(len(self.codes), -1, np.int32)
        codes[rows], pairs = pd.factorize(self.codes[rows] * np.int64(width) + other.codes[rows] + 1, sort=True)
        endings = ("", *(f", {name}" for name in other.names))
        return Labels(codes, tuple(self.names[pair // width] + endings[pair % width] for pair in pairs), self.key)


def as_labels(codes: IntArray, names: Sequence[str]) -> pd.Categorical:
    """Labels as scanpy keeps them; -1 is missing."""
    return pd.Categorical.from_codes(codes, pd.Index(names, dtype=object))


def column(table: AnnData, name: str, argument: str, axis: Literal["obs", "var"] = "obs") -> pd.Series:
    """One column in memory, also of a table that was read lazily."""
    frame = getattr(table, axis)
    if not isinstance(name, str):
        raise TypeError(f"{argument} must name a column of {axis}, not be a {type(name).__name__}.")
    if name not in frame.columns:
        raise KeyError(f"{argument}={name!r} is not a column of {axis}. {suggest(name, frame.columns)}")
    if isinstance(frame, pd.DataFrame):
        return frame[name]
    if hasattr(values := frame[name].data, "dask") and values.dtype.kind in "biuf":
        return pd.Series(_computed(values), frame.index.rename(None), name=name)
    return frame[[name]].to_memory()[name]


def _computed(array: Any) -> Any:
    """A lazy array, read in one piece. At 10 million spots, Dask's task for each chunk took 40% of a call."""
    from svgenes._matrix.lazy_files import read_whole  # It imports Dask.

    return read_whole(array)


def read_mask(table: AnnData, mask: Mask, axis: Literal["obs", "var"], argument: str | None = None) -> BoolArray:
    """An array, or the name of a column, of booleans or of zeros and ones; None keeps everything."""
    names, argument = getattr(table, f"{axis}_names"), argument or f"mask_{axis}"
    if mask is None:
        return np.ones(len(names), bool)
    values: Any = column(table, mask, argument, axis) if isinstance(mask, str) else mask
    if isinstance(values, pd.Series) and not isinstance(values.index, pd.RangeIndex):
        values = _aligned(values, names, argument)
    if np.ndim(values) != 1 or len(values := pd.Series(values)) != len(names):
        raise ValueError(f"{argument} must have one value for each of the {len(names)} rows of {axis}.")
    codes, distinct = pd.factorize(values)
    answers = [_ANSWERS.get(str(value).lower()) for value in distinct]
    if codes.min() < 0 or None in answers:
        raise ValueError(f"{argument} must be boolean, or 0 and 1, without missing values.")
    if not any(answers):
        raise ValueError(f"{argument} selects nothing.")
    return np.array(answers, bool)[codes]


def _aligned(values: pd.Series | pd.DataFrame, names: pd.Index, argument: str) -> pd.Series | pd.DataFrame:
    if values.index.equals(names):
        return values
    if not values.index.is_unique or not names.isin(values.index).all():
        raise ValueError(f"The index of {argument} does not match the table's.")
    return values.loc[names]


def read_labels(table: AnnData, name: str, argument: str) -> Labels:
    """Labels of any type as text, in the order of their categories, without the unused ones."""
    values = column(table, name, argument)
    if pd.api.types.is_float_dtype(values):
        # Whole-number labels turn into floats once one is missing. Serial sections are often labelled by their depth.
        if not (values.dropna() % 1 != 0).any():
            values = values.astype("Int64")
        elif argument != "library_key" or values.nunique() > len(values) / 25:
            raise ValueError(f"{argument}={name!r} holds fractional numbers, not labels.")
    labels = pd.Categorical(values)
    names = tuple(map(str, labels.categories))
    # Labels that read the same, such as 1 and "1", are one.
    first = {text: code for code, text in reversed(list(enumerate(names))) if text.strip() not in _MISSING}
    codes = np.array([*(first.get(text, -1) for text in names), -1], np.int32).take(labels.codes)
    if not (found := Labels(codes, names, name).without_unused()).names:
        raise ValueError(f"{argument}={name!r} labels no spot.")
    return found


def indicators(labels: Labels, argument: str) -> FloatArray:
    """Spots x labels of zeros and ones; NaN where a spot has no label."""
    if len(labels.names) > _MAX_LEVELS:
        raise ValueError(f"{argument} has {len(labels.names):,} different labels; at most {_MAX_LEVELS} are supported.")
    return np.r_[np.eye(len(labels.names)), np.full((1, len(labels.names)), np.nan)][labels.codes]


def read_obsm(table: AnnData, name: str, argument: str) -> tuple[FloatArray, tuple[str, ...]]:
    """An ``obsm`` entry as spots x columns of floats, and the columns' names."""
    if name not in (entries := table.obsm):
        raise KeyError(f"{argument}={name!r} is not in obsm. {suggest(name, entries)}")
    values = entries[name]
    if hasattr(values, "to_memory"):
        values = values.to_memory()
    elif hasattr(values, "dask"):
        values = _computed(values)
    names = None
    try:
        if isinstance(values, pd.DataFrame):
            names = tuple(map(str, values.columns))
            values = _aligned(values, table.obs_names, argument).to_numpy(float, na_value=np.nan)
        values = np.asarray(values.toarray() if sparse.issparse(values) else values, float).reshape(table.n_obs, -1)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument}={name!r} cannot be read as numbers: {error}") from error
    return values, names or tuple(map(str, range(values.shape[1])))


def _require_obs_or_obsm(table: AnnData, name: str, argument: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{argument} must name a column of obs or an entry of obsm, not be a {type(name).__name__}.")
    if name not in table.obs.columns and name not in table.obsm:
        hint = suggest(name, [*table.obs.columns, *table.obsm])
        raise KeyError(f"{argument}={name!r} is in neither obs nor obsm. {hint}")


def read_design(table: AnnData, names: Sequence[str], argument: str, used: BoolArray) -> FloatArray:
    """Spots x columns from ``obs`` columns and ``obsm`` entries; labels become indicators."""
    parts = []
    for name in names:
        _require_obs_or_obsm(table, name, argument)
        if name not in table.obs.columns:
            part = read_obsm(table, name, argument)[0]
        elif pd.api.types.is_numeric_dtype(values := column(table, name, argument)):
            part = values.to_numpy(float, na_value=np.nan)[:, None]
        else:
            part = indicators(read_labels(table, name, argument), f"{argument}={name!r}")
        if n_missing := (used & ~np.isfinite(part).all(axis=1)).sum():
            raise ValueError(
                f"{argument}={name!r} is missing or infinite for {n_missing} spots. Leave them out with mask_obs."
            )
        parts.append(part)
    return np.hstack(parts)


def read_proportions(table: AnnData, name: str) -> tuple[FloatArray, tuple[str, ...]]:
    """Spots x cell types, rows summing to one, from labels or proportions; NaN where a spot has neither."""
    _require_obs_or_obsm(table, name, "cell_type_key")
    if name in table.obs.columns:
        labels = read_labels(table, name, "cell_type_key")
        return indicators(labels, f"cell_type_key={name!r}"), labels.names
    weights, names = read_obsm(table, name, "cell_type_key")
    if len(set(names)) < len(names):
        raise ValueError(f"cell_type_key={name!r} has several columns of the same name.")
    # Solvers for deconvolution leave weights a rounding error below zero.
    if (weights < -1e-6).any() or np.isinf(weights).any():
        raise ValueError(f"cell_type_key={name!r} holds negative or infinite proportions.")
    weights = np.maximum(weights, 0)
    totals = weights.sum(axis=1, keepdims=True)
    return weights / np.where(totals > 0, totals, np.nan), names


def read_size_factors(table: AnnData, name: str, used: BoolArray) -> FloatArray:
    """A column of non-negative numbers, such as the cells' areas."""
    if isinstance(name, str) and name not in table.obs.columns:
        hint = suggest(name, ["auto", "total", "published", *table.obs.columns])
        raise KeyError(f"size_factors={name!r} is not 'auto', 'total', 'published', None or a column of obs. {hint}")
    values = column(table, name, "size_factors")
    if not pd.api.types.is_numeric_dtype(values):
        raise ValueError(f"size_factors={name!r} is not numeric.")
    factors = values.to_numpy(float, na_value=np.nan)
    if n_bad := (used & ~(np.isfinite(factors) & (factors >= 0))).sum():
        raise ValueError(f"size_factors={name!r} is negative, missing or infinite for {n_bad} spots.")
    return factors


def read_array_positions(table: AnnData) -> IntArray | None:
    """Spots x (array_row, array_col), if the table has both as whole numbers."""
    names = ("array_row", "array_col")
    if not all(name in table.obs.columns for name in names):
        return None
    axes = [np.asarray(column(table, name, name)) for name in names]
    if all(axis.dtype.kind in "iu" for axis in axes):  # Checking 10 million bins as floats takes seconds.
        return np.stack(axes, axis=1, dtype=np.int64, casting="unsafe")
    positions = np.column_stack([pd.to_numeric(axis, errors="coerce") for axis in axes]).astype(float)
    return positions.astype(np.int64) if np.isfinite(positions).all() and (positions % 1 == 0).all() else None


def gene_labels(table: AnnData, gene_symbols: str | None) -> pd.Index:
    """The genes' names as text, or their symbols from a column of ``var`` where they have one."""
    names = table.var_names.astype(str)
    if gene_symbols is None:
        return names
    symbols = column(table, gene_symbols, "gene_symbols", "var")
    return pd.Index(np.where(symbols.isna(), names, symbols.astype(str)))


def genes_named(table: AnnData, pattern: str) -> BoolArray:
    """The genes in whose names a pattern occurs, in any case. In it, a line break stands for either end of a name."""
    names = gene_labels(table, None).tolist()
    found = np.zeros(len(names), bool)
    # One search of all names is twice as fast as one for each.
    if places := [match.start() for match in re.finditer(pattern, "\n".join(["", *names, ""]), re.IGNORECASE)]:
        found[np.searchsorted(np.cumsum([len(name) + 1 for name in names]), places, side="right")] = True
    return found


def gene_positions(
    table: AnnData, genes: str | Sequence[str], argument: str, gene_symbols: str | None = None
) -> IntArray:
    """Where the named genes are; of several with one name, the first."""
    wanted = [genes] if isinstance(genes, str) else list(map(str, genes))
    if not wanted:
        raise ValueError(f"{argument} names no gene.")
    labels = gene_labels(table, gene_symbols).tolist()
    names = labels if gene_symbols is None else gene_labels(table, None).tolist()
    first = {name: position for listed in (names, labels) for position, name in reversed(list(enumerate(listed)))}
    if missing := [gene for gene in wanted if gene not in first]:
        raise KeyError(f"{argument}: there is no gene {missing[0]!r}. {suggest(missing[0], labels)}")
    return np.array([first[gene] for gene in wanted])


def read_colours(table: AnnData, name: str) -> dict[str, str]:
    """The colours by label that scanpy keeps for a column of ``obs``; empty if there are none, or too few."""
    categories, colours = pd.Categorical(column(table, name, name)).categories, table.uns.get(f"{name}_colors", ())
    return dict(zip(map(str, categories), colours)) if len(colours) >= len(categories) else {}
