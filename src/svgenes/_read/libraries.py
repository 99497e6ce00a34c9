"""Deciding which spots belong to which section."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import Labels, column, read_array_positions, read_labels
from svgenes._read.fields import are_fields, declared_columns, image_libraries
from svgenes._read.vocabulary import describe_tissue, is_usual_for_sections, kind_of, words
from svgenes._space.overlay import ClosePairs, are_even, are_heaped, overlap, share_between
from svgenes._space.pieces import LEAST_SPOTS, Clumps, Pieces, sampled
from svgenes._types import FloatArray, IntArray

#: The column that receives sections which no single column held.
SECTION_KEY = "svg_section"
#: Stands for separate pieces among the names of columns.
_PIECES = ""
_HOW_TO_SETTLE = "Name the column of sections with library_key, or pass library_key=False if this is one section."
#: A column that leaves more of the spots without a section is not trusted.
_MOST_UNLABELLED = 0.02
_SEPARATORS = str.maketrans("_:#. ", "-----")


def find_sections(
    table: AnnData, coords: FloatArray, rows: IntArray, other_uses: Collection[object]
) -> tuple[Labels | None, list[str]]:
    """The sections among these rows, or None if they are one; and notes on how they were found.

    Columns in ``other_uses`` have another role in the call, and count only if their name is that of a section.
    """
    search = _Search(table, coords, rows, other_uses)
    search.follow_names()
    search.follow_positions()
    search.part_pieces()
    search.part_fields()
    search.refuse_doubts()
    return search.sections, search.notes()


class _Search:
    """Sections so far, which each kind of evidence may divide further."""

    def __init__(self, table: AnnData, coords: FloatArray, rows: IntArray, other_uses: Collection[object]) -> None:
        self.table, self.coords, self.rows, self.other_uses = table, coords, rows, other_uses
        self.kinds = {name: kind_of(name) for name in table.obs.columns if isinstance(name, str)}
        self.declared = declared_columns(table)
        self.sections: Labels | None = None
        #: The columns that ``sections`` comes from.
        self.sources: list[str] = []
        #: The rows of the largest section, where the positions are examined.
        self.largest = _Section(table, coords, rows)
        #: Columns that may hold sections, each with the reason for doubt.
        self.doubts: dict[str, str] = {}
        self.remarks: list[str] = []

    def follow_names(self) -> None:
        """Use the columns that the object declares, and those whose name means a sample or a slide."""
        named = [name for name, kind in self.kinds.items() if kind in {"sample", "slide"}]
        found = {name: self._splitting(name) for name in dict.fromkeys([*self.declared, *named])}
        columns = {name: labels for name, labels in found.items() if labels is not None}
        for name, labels in list(columns.items()):
            codes = labels.codes.take(self.rows)
            if (n_missing := (codes < 0).sum()) > _MOST_UNLABELLED * len(codes):
                self.doubts[name] = f"has the name of a column of sections, but {n_missing:,} spots have no value in it"
                del columns[name]
            elif name in self.declared and are_fields(labels, self.coords, self.rows):
                self.kinds[name] = "field"
                del columns[name]

        declared = [name for name in columns if name in self.declared]
        usual = [name for name in columns if is_usual_for_sections(name)]
        trusted = declared or usual
        if trusted and not any(
            all(self._refines(fine, columns[name]) for name in trusted) for fine in columns.values()
        ):
            raise ValueError(f"The obs columns {trusted} conflict on how to split the spots. {_HOW_TO_SETTLE}")
        for name in sorted(trusted, key=lambda name: (columns[name].codes < 0).any()):
            self._divide(columns[name])
        for name, labels in columns.items():
            # The table's own declaration outranks a column that only has a telling name.
            if declared and self.sections is not None and not self._refines(labels, self.sections):
                continue
            is_plausible = not _is_flag(labels) and labels.count_in(self.rows) <= max(2, len(self.rows) / 10)
            if name in usual or (name not in trusted and is_plausible and not self.largest.is_mingled(labels.codes)):
                self._divide(labels)

    def follow_positions(self) -> None:
        """Use any other column whose labels lie over each other as sections do, or lie apart."""
        names = [name for name, kind in self.kinds.items() if kind in {"category", "unknown"}]
        counts = {name: self.largest.count_labels(name) for name in names if name not in self.other_uses}
        # Coarse columns go first: clusters that are numbered section by section also look like sections.
        for name in sorted((name for name in counts if counts[name] > 1), key=counts.__getitem__):
            if self.largest.count_labels(name) < 2 or (labels := self._splitting(name)) is None:
                continue
            section, codes = self.largest, labels.codes.take(self.largest.rows) + 1
            if describe_tissue(labels.names):
                verdict: bool | None = False
            elif self.kinds[name] == "category" or _is_flag(labels):
                # Such columns nearly always describe cells, so no sign is enough to be sure.
                verdict = None if section.are_blocks(codes) and section.are_overlaid(codes) else False
            elif not _may_be_anatomy(labels.key, labels.names) and section.clumps.separate(codes):
                verdict = not self._is_selection(section.rows, codes)
            else:
                verdict = section.are_overlaid(codes)
            if verdict:
                self._divide(labels)
            elif verdict is None:
                self.doubts[name] = "looks like samples that were joined in one frame, but could also be an annotation"

    def refuse_doubts(self) -> None:
        """Raise where there are signs of sections that the columns do not account for."""
        for name, reason in self.doubts.items():
            labels = self._splitting(name)
            if labels is not None and (self.sections is None or not self._refines(self.sections, labels)):
                raise ValueError(
                    f"obs[{name!r}] {reason}. Pass library_key={name!r} to test its labelled spots section by section, "
                    "or library_key=False if this is one section."
                )
        if any(name in self.declared or is_usual_for_sections(name) for name in self.sources):
            return
        libraries = image_libraries(self.table) if self.sections is None else []
        if len(libraries) > 1 and not self.declared and not {"sample", "slide"} & set(self.kinds.values()):
            raise ValueError(
                f"uns['spatial'] has {len(libraries)} libraries but no obs column matches. {_HOW_TO_SETTLE}"
            )
        if self.largest.reuses_array():
            raise ValueError(
                f"Array positions repeat at different coordinates, as in several sections. {_HOW_TO_SETTLE}"
            )
        if self.largest.is_joined_without_label():
            raise ValueError(
                "The spots' names show that samples were joined, and they overlap, but no obs column tells them apart. "
                f"Join them with anndata.concat(..., label='sample'). {_HOW_TO_SETTLE}"
            )

    def part_pieces(self) -> None:
        """Divide each slide into its separate pieces of tissue."""
        if any(self.kinds[name] == "sample" for name in self.sources):
            return
        numbers = np.full(self.table.n_obs, -1, np.int32)
        for rows in [self.rows] if self.sections is None else self.sections.split(self.rows).values():
            if len(rows) < 2 * LEAST_SPOTS:
                continue
            section = self.largest if rows is self.largest.rows else _Section(self.table, self.coords, rows)
            if (pieces := section.clumps.pieces()) is None or self._are_fields(section, pieces):
                continue
            if not pieces.are_cores and self._is_selection(rows, pieces.codes):
                self.remarks.append(
                    "separate groups of spots taken as parts of one tissue, to judge by their annotation"
                )
            else:
                numbers[rows] = pieces.codes
        if numbers.max() >= 0:
            self._divide(Labels(numbers, tuple(f"piece {n + 1}" for n in range(numbers.max() + 1)), _PIECES))

    def part_fields(self) -> None:
        """Take fields of view as sections where each has its own origin, and nothing says how they fit together."""
        for name in (name for name, kind in self.kinds.items() if kind == "field" and name not in self.other_uses):
            if self.largest.count_labels(name) > 1:
                rows = self.largest.rows[sampled(len(self.largest.rows), 2**14)]
                codes = pd.factorize(column(self.table, name, name).array.take(rows))[0] + 1
                if are_heaped(self.coords.take(rows, axis=0), codes) and (labels := self._splitting(name)):
                    self._divide(labels)

    def notes(self) -> list[str]:
        """What was found, for users."""
        fields = [name for name in self.declared if self.kinds[name] == "field" and name not in self.sources]
        notes = [f"the fields of view in obs[{name!r}] are joined" for name in fields[:1]]
        if self.sections is not None:
            n_sections = self.sections.count_in(self.rows)
            origins = ["separate pieces of tissue" if name == _PIECES else f"obs[{name!r}]" for name in self.sources]
            notes.append(f"{n_sections} sections, from {' and '.join(origins)}")
        return notes + self.remarks[:1]

    def _splitting(self, name: str) -> Labels | None:
        """A column's labels, if it has several among the rows, and they are not the names of single spots."""
        try:
            labels = read_labels(self.table, name, "library_key")
        except TypeError:
            return None
        except ValueError:
            # Serial sections are often labelled by their depth, such as a distance from bregma.
            codes, depths = pd.factorize(column(self.table, name, name), sort=True)
            if depths.dtype.kind != "f" or len(depths) > len(self.rows) / LEAST_SPOTS:
                return None
            labels = Labels(codes, tuple(map(str, depths)), name)
        return labels if 1 < labels.count_in(self.rows) <= max(2, len(self.rows) / 2) else None

    def _refines(self, fine: Labels, coarse: Labels) -> bool:
        """Whether spots that share a ``fine`` label always share the ``coarse`` one, as sections within a batch do."""
        rows = self.rows[(coarse.codes[self.rows] >= 0) & (fine.codes[self.rows] >= 0)]
        return _determines(fine.codes[rows], coarse.codes[rows])

    def _divide(self, labels: Labels) -> None:
        if self.sections is not None and self._refines(self.sections, labels) and labels.key != _PIECES:
            return
        if self.sections is None or ((labels.codes[self.rows] >= 0).all() and self._refines(labels, self.sections)):
            self.sections = replace(labels, key=SECTION_KEY) if labels.key == _PIECES else labels
            self.sources = [labels.key]
        else:
            self.sections = replace(self.sections.crossed(labels), key=SECTION_KEY)
            self.sources.append(labels.key)
        codes = self.sections.codes[self.rows]
        self.largest = _Section(self.table, self.coords, self.rows[codes == np.bincount(codes + 1)[1:].argmax()])

    def _are_fields(self, section: "_Section", pieces: Pieces) -> bool:
        """Whether the pieces are single fields of view, between which the tissue was only not imaged."""
        counts = (section.count_labels(name) for name, kind in self.kinds.items() if kind == "field")
        return pieces.are_tiles and any(1 < count < 1.5 * (pieces.codes.max() + 1) for count in counts)

    def _is_selection(self, rows: IntArray, groups: IntArray) -> bool:
        """Whether the groups are what is left of one tissue after some layers or cell types were picked from it."""
        sample = sampled(len(rows), 4096)
        for name, kind in self.kinds.items():
            if kind not in {"anatomy", "cluster"} and ("region" not in words(name) or name in self.declared):
                continue
            codes, labels = pd.factorize(column(self.table, name, name).iloc[rows[sample]])
            if codes.min() < 0 or str(labels[0]).lower() in {"unknown", "na", "nan", ""}:
                continue
            if len(labels) == 1 and kind != "unknown":
                return True
            # Clusters often follow the samples. Whole samples have many annotations each, and share them.
            if len(labels) > 1 and (kind == "anatomy" or _may_be_anatomy(name, labels)):
                counts = pd.crosstab(groups[sample], codes).to_numpy()
                is_own = counts.max(axis=0).sum() > 0.98 * len(codes) and len(labels) <= 2 * len(counts)
                if is_own or counts.max(axis=1).sum() > 0.98 * len(codes):
                    return True
        return False


class _Section:
    """Some rows that are one section so far, and the evidence that they are not."""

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
        values = column(self.table, name, name)
        if len(self.rows) < 2 * LEAST_SPOTS or values.dtype.kind == "c":
            return 0
        try:
            codes, names = pd.factorize(values.array.take(self.rows[self.sample]))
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
        if (positions := read_array_positions(self.table)) is None:
            return False
        repeated = pd.Index(positions[self.rows, 0] * 2**31 + positions[self.rows, 1]).duplicated()
        return bool(repeated.mean() > 0.1 and (repeated & ~pd.DataFrame(self.coords).duplicated()).mean() > 0.1)

    def is_joined_without_label(self) -> bool:
        """Whether runs of rows have their own prefix or suffix, as joining gives them, and overlap."""
        if len(self.rows) < 2 * LEAST_SPOTS:
            return False
        for part in (self._name_parts[0], self._name_parts[-1]):
            codes, affixes = pd.factorize(part)
            if 1 < len(affixes) <= len(codes) / LEAST_SPOTS and (np.diff(codes) >= 0).all():
                sample = self.sample
                if describe_tissue(affixes) or self.pairs.is_one_layer or not overlap(self.coords[sample], codes):
                    continue
                # A column that matches the runs has been judged already.
                columns = (column(self.table, name, name) for name in self.table.obs.columns if isinstance(name, str))
                others = (pd.factorize(values.iloc[self.rows[sample]].astype(str))[0] for values in columns)
                return not any(np.array_equal(codes, other) for other in others)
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
        constant = [part for part in parts if _determines(codes, part)]
        n_labels = len(set(codes.tolist()))
        return 1 < n_labels <= len(codes) / 3 and len(set(zip(*constant))) == n_labels


def _is_flag(labels: Labels) -> bool:
    return set(labels.names) == {"True", "False"}


def _may_be_anatomy(name: str, labels: Iterable[object]) -> bool:
    """Whether a column of regions names parts of a tissue. Instruments number the regions that they image."""
    is_numbered = (re.search(r"(?i)(^|region|roi|\br)[\W_]*\d+$", str(label)) for label in labels)
    return "region" in words(name) and not all(is_numbered)


def _determines(first: IntArray, second: IntArray) -> bool:
    """Whether equal values of ``first`` always have equal values of ``second``."""
    example = np.zeros(first.max(initial=0) + 1, second.dtype)
    example[first] = second
    return bool((example[first] == second).all())
