"""Deciding which spots belong to which section."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import Labels, column, read_labels
from svgenes._read.evidence import Evidence, determines
from svgenes._read.fields import are_fields, declared_columns, image_libraries
from svgenes._read.vocabulary import describe_tissue, is_usual_for_sections, kind_of, may_be_anatomy
from svgenes._space.overlay import are_heaped
from svgenes._space.pieces import LEAST_SPOTS, sampled
from svgenes._types import FloatArray, IntArray

#: The column that receives sections which no single column held.
SECTION_KEY = "svg_section"
#: Stands for separate pieces among the names of columns.
_PIECES = ""
_HOW_TO_SETTLE = "Name the column of sections with library_key, or pass library_key=False if this is one section."
#: A column that leaves more of the spots without a section is not trusted.
_MOST_UNLABELLED = 0.02
_MOST_EXAMINED = 8


def find_sections(
    table: AnnData, coords: FloatArray, rows: IntArray, used: IntArray, other_uses: Collection[object]
) -> tuple[Labels | None, list[str]]:
    """The sections that these rows form, or None if the ``used`` ones lie in one; and notes on how they were found.

    Columns in ``other_uses`` have another role in the call, and count only if their name is that of a section.
    """
    search = _Search(table, coords, rows, other_uses)
    search.follow_names()
    search.follow_positions()
    search.part_pieces()
    search.part_fields()
    search.refuse_doubts()
    if search.sections is not None and np.ptp(search.sections.codes.take(used)) == 0:
        return None, []
    return search.sections, search.notes(used)


class _Search:
    """Sections so far, which each kind of evidence may divide further."""

    def __init__(self, table: AnnData, coords: FloatArray, rows: IntArray, other_uses: Collection[object]) -> None:
        self.table, self.coords, self.rows, self.other_uses = table, coords, rows, other_uses
        self.kinds = {name: kind_of(name) for name in table.obs.columns if isinstance(name, str)}
        self.declared = declared_columns(table)
        self.sections: Labels | None = None
        #: The columns that ``sections`` comes from.
        self.sources: list[str] = []
        self.whole = Evidence(table, coords, rows)
        #: One for each section, largest first.
        self.parts = [self.whole]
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
            if name in usual or (name not in trusted and is_plausible and not self.parts[0].is_mingled(labels.codes)):
                self._divide(labels)

    def follow_positions(self) -> None:
        """Use any other column whose labels lie over each other as sections do, or lie apart."""
        names = [name for name, kind in self.kinds.items() if kind in {"category", "unknown"}]
        counts = {name: self.whole.count_labels(name) for name in names if name not in self.other_uses}
        # Coarse columns go first: clusters that are numbered section by section also look like sections.
        order = {name: (count, self.table.obs.dtypes[name].kind == "f") for name, count in counts.items() if count > 1}
        for name in sorted(order, key=order.__getitem__):
            if (section := self._where_it_varies(name)) is None or (labels := self._splitting(name)) is None:
                continue
            codes = labels.codes.take(section.rows) + 1
            if describe_tissue(labels.names):
                verdict: bool | None = False
            elif self.kinds[name] == "category" or _is_flag(labels):
                # Such columns nearly always describe cells, so no sign is enough to be sure.
                verdict = None if section.are_blocks(codes) and section.are_overlaid(codes) else False
            elif not may_be_anatomy(labels.key, labels.names) and section.clumps.separate(codes):
                verdict = not section.is_selection(codes)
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
        if self.parts[0].reuses_array():
            raise ValueError(
                f"Array positions repeat at different coordinates, as in several sections. {_HOW_TO_SETTLE}"
            )
        if self.parts[0].is_joined_without_label():
            raise ValueError(
                "The spots' names show that samples were joined, and they overlap, but no obs column tells them apart. "
                f"Join them with anndata.concat(..., label='sample'). {_HOW_TO_SETTLE}"
            )

    def part_pieces(self) -> None:
        """Divide each slide into its separate pieces of tissue."""
        if any(self.kinds[name] == "sample" for name in self.sources):
            return
        numbers = np.full(self.table.n_obs, -1, np.int32)
        for section in self.parts:
            if len(section.rows) < 2 * LEAST_SPOTS:
                continue
            if (pieces := section.clumps.pieces()) is None or section.are_fields(pieces):
                continue
            if not pieces.are_cores and section.is_selection(pieces.codes):
                self.remarks.append(
                    "separate groups of spots taken as parts of one tissue, to judge by their annotation"
                )
            else:
                numbers[section.rows] = pieces.codes
        if numbers.max() >= 0:
            self._divide(Labels(numbers, tuple(f"piece {n + 1}" for n in range(numbers.max() + 1)), _PIECES))

    def part_fields(self) -> None:
        """Take fields of view as sections where each has its own origin, and nothing says how they fit together."""
        for name in (name for name, kind in self.kinds.items() if kind == "field" and name not in self.other_uses):
            if (section := self._where_it_varies(name)) is not None:
                rows = section.rows[sampled(len(section.rows), 2**14)]
                codes = pd.factorize(column(self.table, name, name).iloc[rows])[0] + 1
                if are_heaped(self.coords.take(rows, axis=0), codes) and (labels := self._splitting(name)):
                    self._divide(labels)

    def notes(self, used: IntArray) -> list[str]:
        """What was found, for users."""
        fields = [name for name in self.declared if self.kinds[name] == "field" and name not in self.sources]
        notes = [f"the fields of view in obs[{name!r}] are joined" for name in fields[:1]]
        if self.sections is not None:
            n_sections = self.sections.count_in(used)
            origins = ["separate pieces of tissue" if name == _PIECES else f"obs[{name!r}]" for name in self.sources]
            notes.append(f"{n_sections} sections, from {' and '.join(origins)}")
        return notes + self.remarks[:1]

    def _splitting(self, name: str) -> Labels | None:
        """A column's labels, if it has several among the rows, and they are not the names of single spots."""
        try:
            labels = read_labels(self.table, name, "library_key")
        except (TypeError, ValueError):
            return None
        return labels if 1 < labels.count_in(self.rows) <= max(2, len(self.rows) / 2) else None

    def _refines(self, fine: Labels, coarse: Labels) -> bool:
        """Whether spots that share a ``fine`` label always share the ``coarse`` one, as sections within a batch do."""
        rows = self.rows[(coarse.codes[self.rows] >= 0) & (fine.codes[self.rows] >= 0)]
        return determines(fine.codes[rows], coarse.codes[rows])

    def _divide(self, labels: Labels) -> None:
        if self.sections is not None and self._refines(self.sections, labels) and labels.key != _PIECES:
            return
        if self.sections is None or ((labels.codes[self.rows] >= 0).all() and self._refines(labels, self.sections)):
            self.sections = replace(labels, key=SECTION_KEY) if labels.key == _PIECES else labels
            self.sources = [labels.key]
        else:
            self.sections = replace(self.sections.crossed(labels), key=SECTION_KEY)
            self.sources.append(labels.key)
        parts = sorted(self.sections.split(self.rows).values(), key=len, reverse=True)
        self.parts = [Evidence(self.table, self.coords, rows) for rows in parts]

    def _where_it_varies(self, name: str) -> Evidence | None:
        """The largest section in which a column has several labels."""
        return next((part for part in self.parts[:_MOST_EXAMINED] if part.count_labels(name) > 1), None)


def _is_flag(labels: Labels) -> bool:
    return set(labels.names) == {"True", "False"}
