"""Evidence that some spots, which are one section so far, are several."""

import re
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import column, read_array_positions
from svgenes._read.elements import region_key_of
from svgenes._read.vocabulary import describe_tissue, kind_of, may_be_anatomy, words
from svgenes._space.overlay import ClosePairs, are_even, overlap, share_between
from svgenes._space.pieces import LEAST_SPOTS, Clumps, Pieces, sampled
from svgenes._types import FloatArray, IntArray

_SEPARATORS = str.maketrans("_:#. ", "-----")


class Evidence:
    """What the positions and the names of some rows say about them."""

    def __init__(self, table: AnnData, coords: FloatArray, rows: IntArray) -> None:
        self.table, self.rows, self._all_coords = table, rows, coords
        self.sample = sampled(len(rows), 500)

    @cached_property
    def coords(self) -> FloatArray:
        return self._all_coords if len(self.rows) == self.table.n_obs else self._all_coords.take(self.rows, axis=0)

    @cached_property
    def clumps(self) -> Clumps:
        return Clumps(self.coords)

    @cached_property
    def pairs(self) -> ClosePairs:
        return ClosePairs(self.coords)

    @cached_property
    def names(self) -> list[str]:
        """Those of the sampled spots."""
        return [str(name) for name in self.table.obs_names[self.rows[self.sample]].tolist()]

    def count_labels(self, name: str) -> int:
        """How many labels a column has in the sample; 0 for measurements, names of spots and partial labels."""
        if len(self.rows) < 2 * LEAST_SPOTS:
            return 0
        values = column(self.table, name, name)
        try:
            codes, names = pd.factorize(values.iloc[self.rows[self.sample]])
        except TypeError:  # Lists and other values that cannot be labels.
            return 0
        most = len(self.rows) / 10 if kind_of(name) == "field" else min(len(self.rows) / LEAST_SPOTS, len(codes) / 4)
        return len(names) if codes.min() >= 0 and len(names) <= most else 0

    def is_mingled(self, all_codes: IntArray) -> bool:
        """Whether these labels, given for the whole table, are mixed within one layer of spots, as cell types are."""
        codes = all_codes[self.rows] + 1
        if len(self.rows) < 2 * LEAST_SPOTS or codes.min() == codes.max() or self.are_blocks(codes):
            return False
        return self.pairs.is_one_layer and not self.pairs.straddle(codes) and overlap(self.coords, codes)

    def are_overlaid(self, codes: IntArray) -> bool | None:
        """Whether the labels are sections in one frame; None if they could as well be an annotation."""
        if self.pairs.straddle(codes):
            return overlap(self.coords[self.pairs.window], codes[self.pairs.window])
        if self._names_follow(codes):
            return overlap(self.coords, codes)
        if self.pairs.is_one_layer:
            return False
        if self.are_blocks(codes) and not self.table.obs_names[self.rows].is_unique:
            return overlap(self.coords, codes)
        # Numbered names keep the order in which rows were joined, however they were sorted or shuffled since.
        numbers = [int(found[-1]) if (found := re.findall(r"\d{1,18}", name)) else 0 for name in self.names]
        if len(set(numbers)) < len(numbers) or not self.are_blocks(codes, np.argsort(numbers)):
            return False
        if not overlap(self.coords, codes):
            return False
        return (share_between(self.coords, codes) > 0.05 and are_even(self.coords, codes)) or None

    def reuses_array(self) -> bool:
        """Whether array positions repeat at different coordinates."""
        if (positions := read_array_positions(self.table)) is None:
            return False
        keys = (positions[:, 0] * 2**31 + positions[:, 1])[self.rows]
        if np.count_nonzero(np.diff(np.sort(keys)) == 0) <= 0.1 * len(keys):  # Sorting is ten times as fast as hashing.
            return False
        return bool((pd.Index(keys).duplicated() & ~pd.DataFrame(self.coords).duplicated()).mean() > 0.1)

    def is_joined_without_label(self) -> bool:
        """Whether runs of rows have their own prefix or suffix, as joining gives them, and overlap."""
        if len(self.rows) < 2 * LEAST_SPOTS:
            return False
        for part in (self._name_parts[0], self._name_parts[-1]):
            codes, affixes = pd.factorize(part)
            if 1 < len(affixes) <= len(codes) / LEAST_SPOTS and (np.diff(codes) >= 0).all():
                if describe_tissue(affixes) or self.pairs.is_one_layer or not overlap(self.coords[self.sample], codes):
                    continue
                # A column that matches the runs has been judged already.
                columns = (column(self.table, name, name) for name in self.table.obs.columns if isinstance(name, str))
                others = (pd.factorize(values.iloc[self.rows[self.sample]].astype(str))[0] for values in columns)
                return not any(np.array_equal(codes, other) for other in others)
        return False

    def are_fields(self, pieces: Pieces) -> bool:
        """Whether the pieces are single fields of view, between which the tissue was only not imaged."""
        counts = (self.count_labels(name) for name in self.table.obs.columns if kind_of(name) == "field")
        return pieces.are_tiles and any(1 < count < 1.5 * (pieces.codes.max() + 1) for count in counts)

    def is_selection(self, groups: IntArray) -> bool:
        """Whether the groups are what is left of one tissue after some layers or cell types were picked from it."""
        sample = sampled(len(self.rows), 4096)
        for name in self.table.obs.columns:
            kind = kind_of(name)
            if kind not in {"anatomy", "cluster"} and (
                "region" not in words(name) or name == region_key_of(self.table)
            ):
                continue
            codes, labels = pd.factorize(column(self.table, name, name).iloc[self.rows[sample]].map(str))
            if codes.min() < 0 or {label.lower() for label in labels} <= {"unknown", "na", "nan", "none", ""}:
                continue
            if len(labels) == 1 and kind != "unknown":
                return True
            # Clusters often follow the samples. Whole samples have many annotations each, and share them.
            if len(labels) > 1 and (kind == "anatomy" or may_be_anatomy(name, labels)):
                counts = pd.crosstab(groups[sample], codes).to_numpy()
                is_own = counts.max(axis=0).sum() > 0.98 * len(codes) and len(labels) <= 2 * len(counts)
                if is_own or counts.max(axis=1).sum() > 0.98 * len(codes):
                    return True
        return False

    def are_blocks(self, codes: IntArray, order: IntArray | slice = slice(None)) -> bool:
        """Whether each label is one run of the sampled rows, in this order."""
        return bool((np.diff(pd.factorize(codes[self.sample][order])[0]) >= 0).all())

    @cached_property
    def _name_parts(self) -> Mapping[int, np.ndarray]:
        """Of the sampled names, the first and the last few parts between separators."""
        parts = [name.translate(_SEPARATORS).split("-") for name in self.names]
        n_parts = min(3, min(map(len, parts)))
        return {place: np.array([each[place] for each in parts], object) for place in range(-n_parts, n_parts)}

    def _names_follow(self, codes: IntArray) -> bool:
        """Whether each label has its own prefix or suffix in the spots' names."""
        codes = codes[self.sample]
        parts = [pd.factorize(part)[0] for part in self._name_parts.values()]
        constant = [part for part in parts if determines(codes, part)]
        n_labels = len(set(codes.tolist()))
        return 1 < n_labels <= len(codes) / 3 and len(set(zip(*constant))) == n_labels


def determines(first: IntArray, second: IntArray) -> bool:
    """Whether equal values of ``first`` always have equal values of ``second``."""
    example = np.zeros(first.max(initial=0) + 1, second.dtype)
    example[first] = second
    return bool((example[first] == second).all())
