"""From the spots and a matrix to the sections that the engine runs on."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, get_args

import numpy as np
import pandas as pd

from svgenes._checks import require_choice
from svgenes._engine.run import GeneRoles
from svgenes._engine.sections import Advance, map_sections, with_threads
from svgenes._matrix.matrix import Matrix, layers_with_counts, read_matrix
from svgenes._model.section import LEAST_GENES_FOR_DEPTH, DepthSource
from svgenes._model.source import SectionData
from svgenes._read.annotations import read_mask, read_size_factors
from svgenes._read.clusters import with_clusters_held_out
from svgenes._read.controls import read_controls, read_fields, read_other_controls
from svgenes._read.depth import DepthReader, for_published_method, is_distorted
from svgenes._read.layout import SectionRows, Spots
from svgenes._read.modalities import GENES, read_modalities
from svgenes._read.needs import Needs
from svgenes._read.recorded_depth import RecordedDepth, depth_of_dropped_genes
from svgenes._read.sections import SectionReader
from svgenes._read.selection import ValueKind
from svgenes._read.values import Values, as_given, require_counts, understand_values
from svgenes._runtime.reuse import reused
from svgenes._tools.tiles import Tiles
from svgenes._types import BoolArray, FloatArray

logger = logging.getLogger("svgenes")


@dataclass(frozen=True, eq=False)
class Inputs:
    """A user's data, checked and in plain arrays."""

    layout: Spots
    matrix: Matrix
    genes: pd.Index
    roles: GeneRoles
    pieces: list[SectionData]
    #: What was chosen or left out on the way, to be recorded with the run, and the same for the user to read.
    choices: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    #: The further modalities, such as antibodies, each with a depth of its own. ``roles.wanted`` leaves them out.
    others: list["Inputs"] = field(default_factory=list)


def read_study(layout: Spots, needs: Needs, *, seed: int, n_jobs: int, earlier: RecordedDepth | None = None) -> Inputs:
    """Read the matrix, and cut it into sections. ``earlier`` is a stored depth from more genes than are left."""
    table = layout.table
    require_choice("values", layout.selection.values, get_args(ValueKind))
    if needs.tests_domains:
        layout = with_clusters_held_out(layout)
    if needs.reads_labels and layout.untyped is not None:
        layout = replace(layout, used=layout.used | layout.untyped)
    wanted, control = read_mask(table, layout.selection.mask_var, "var"), read_controls(table)
    if control.all():
        control = ~control  # A matrix of controls alone is the user's own choice, and has no other background.
    reader, modalities = SectionReader.of(layout, needs, seed, n_jobs), read_modalities(table, control)
    first, *others = (
        _Modality(
            reader, wanted & columns, control & columns, columns & ~control, earlier if name == GENES else None
        ).read()
        for name, columns in modalities.items()
        if (wanted & columns).any()
    )
    notes = [*layout.notes, *first.notes]
    if others:
        notes.append(f"{' and '.join(modalities)} each have a depth of their own")
    return replace(first, notes=notes, others=others)


@dataclass(frozen=True, eq=False)
class _Modality:
    """Reads the columns of the matrix that share a kind of value and a depth."""

    reader: SectionReader
    wanted: BoolArray
    control: BoolArray
    counted: BoolArray
    earlier: RecordedDepth | None
    notes: dict[str, None] = field(default_factory=dict)
    choices: dict[str, Any] = field(default_factory=dict)

    def read(self) -> Inputs:
        layout, reader = self.reader.layout, self.reader
        matrix = self._matrix(layout.used)
        found = {
            part: piece for parts, own in self._panels(matrix) for part, piece in zip(parts, self._cut(parts, own))
        }
        pieces = [found[part] for part in layout.parts]
        n_spots = sum(piece.section.n_spots for piece in pieces)
        if n_spots == 0:
            raise ValueError("Every spot is empty: the matrix is all zero, or the size factors are.")
        if n_empty := int(layout.used.sum()) - n_spots:
            self.notes[f"left out {n_empty:,} spot{'s' * (n_empty > 1)} without counts"] = None
        choices = self.choices | {
            "library_key": layout.library_key,
            "n_spots": n_spots,
            "n_unlabelled_spots": layout.n_unlabelled,
            "n_empty_spots": n_empty,
        }
        if (graph := reader.graph) is not None:
            ignored = graph.nnz - sum(piece.section.graph.nnz for piece in pieces if piece.section.graph is not None)
            choices |= {"connectivity_key": reader.graph_key, "n_ignored_edges": ignored}
            logger.info("Using obsp[%r]; %d edges leave their section and are ignored.", reader.graph_key, ignored)
        roles = GeneRoles(self.wanted, matrix.summary.finite_genes, self.control, self.counted)
        return Inputs(layout, matrix, layout.table.var_names.astype(str), roles, pieces, choices, list(self.notes))

    def _matrix(self, used: BoolArray) -> Matrix:
        table, layer = self.reader.layout.table, self.reader.layout.selection.layer
        read = partial(read_matrix, table, layer, used, ~self.counted, self.reader.n_jobs)
        return reused("matrix", (table, layer, used, self.counted), read)

    def _panels(self, matrix: Matrix) -> Iterator[tuple[list[SectionRows], Matrix]]:
        """The parts that lack the same genes, with their own summary. Joining panels fills those genes with NaN."""
        parts, missing = self.reader.layout.parts, np.flatnonzero(~matrix.summary.finite_genes)
        panel = np.zeros(len(parts), int)
        if len(missing) and len(parts) > 1:
            with matrix.genes(np.array([part.rows[0] for part in parts])) as source:
                panel = np.unique(np.isnan(source.read(missing).toarray()), axis=0, return_inverse=True)[1].ravel()
        if not panel.any():
            yield parts, matrix
            return
        self.notes[f"the sections have {panel.max() + 1} panels, and each gene is tested where it was measured"] = None
        for number in range(panel.max() + 1):
            own = [part for part, each in zip(parts, panel) if each == number]
            used = np.zeros(len(matrix.used), bool)
            used[np.concatenate([part.rows for part in own])] = True
            yield own, self._matrix(used)

    def _cut(self, parts: list[SectionRows], stored: Matrix) -> list[SectionData]:
        layout, needs = self.reader.layout, self.reader.needs
        size_factors = layout.selection.size_factors
        is_automatic = size_factors in {"auto", "published"}
        values, theirs = self._values(stored)
        keeps_own_depth = size_factors == "published" or (is_automatic and not values.is_counts)
        if self._is_plain or (needs.published and keeps_own_depth):
            return self._described(self._pieces(parts, theirs, None), theirs)
        if needs.published and not is_automatic and not values.is_counts:
            values = theirs

        recorded = self._recorded(values) if is_automatic else None
        plain = self._pieces(parts, values, recorded)
        settled = self._settled(plain, values, recorded)
        if not needs.published:
            return self._described(settled, values, recorded)
        if needs.counts_for:  # Taking the background out makes fractions.
            settled = [replace(piece, open=before.open) for piece, before in zip(settled, plain)]
        if not is_automatic:
            return self._described(settled, values)
        published = plain if theirs is values and recorded is None else self._pieces(parts, theirs, None)
        return self._described(list(map(self._for_published, published, settled)), theirs, recorded)

    @property
    def _is_plain(self) -> bool:
        return not (self.reader.needs.prefers_counts or self.reader.needs.published)

    def _values(self, stored: Matrix) -> tuple[Values, Values]:
        """The values that set the depth, and those that a published method is given."""
        layout, needs = self.reader.layout, self.reader.needs
        table, selection = layout.table, layout.selection
        is_too_few = self.counted.sum() < LEAST_GENES_FOR_DEPTH and self.earlier is None
        needs_no_depth = is_too_few or (selection.size_factors is None and not needs.counts_for)
        is_as_given = self._is_plain or (selection.values == "auto" and needs_no_depth)
        understand = partial(understand_values, table, selection, stored)
        values = as_given(stored) if is_as_given else reused("values", (stored, selection.values), understand)
        # A published method reads normalised values as they are, unless it can do nothing with them.
        theirs = values if values.were_amounts or needs.prefers_counts else as_given(stored)
        if needs.counts_for and not theirs.matrix.summary.is_counts:
            require_counts(table, selection.layer, needs.counts_for)
        return values, theirs

    def _recorded(self, values: Values) -> RecordedDepth | None:
        if not values.is_counts:
            return None
        return self.earlier or depth_of_dropped_genes(self.reader.layout.table, values.matrix)

    def _pieces(self, parts: list[SectionRows], values: Values, recorded: RecordedDepth | None) -> list[SectionData]:
        source, factors = self._size_factors(values, recorded)
        sections = [self.reader.section(part, values, source, factors) for part in parts]
        rows = [section.rows for section in sections]
        openers = reused("openers", (values.matrix, *rows), partial(values.matrix.openers, rows))
        return [
            SectionData(section, opener, part.library, part.group, values.matrix.summary.finite_genes)
            for section, opener, part in zip(sections, openers, parts)
        ]

    def _size_factors(self, values: Values, recorded: RecordedDepth | None) -> tuple[DepthSource, FloatArray]:
        layout, totals = self.reader.layout, values.matrix.summary.totals
        name = "auto" if layout.selection.size_factors == "published" else layout.selection.size_factors
        if recorded is not None:
            return "auto", np.nan_to_num(recorded.totals)
        if name is None or (name == "auto" and self.counted.sum() < LEAST_GENES_FOR_DEPTH):
            return "none", np.ones(len(totals))
        if name == "auto":
            return "auto", np.ones(len(totals)) if values.found == "as given" else totals
        if not values.is_counts:
            require_counts(layout.table, layout.selection.layer, f"size_factors={name!r}")
        return ("total", totals) if name == "total" else ("column", read_size_factors(layout.table, name, layout.used))

    def _settled(self, pieces: list[SectionData], values: Values, recorded: RecordedDepth | None) -> list[SectionData]:
        table, summary = self.reader.layout.table, values.matrix.summary
        depth = DepthReader(
            counted=self.counted & summary.finite_genes,
            control=self.control & summary.finite_genes,
            other_controls=None if self.control.any() else read_other_controls(table),
            fields=read_fields(table),
            recorded=recorded,
            is_whole=summary.is_counts and values.kind != "intensities",
        )
        settled = map_sections(partial(_settle, depth), pieces)
        for section in (piece.section for piece in settled):
            if values.kind == "corrected" and is_distorted(section):
                raise ValueError(
                    f"The values are {values.found}, and that correction has left a pattern in the totals, so flat "
                    "genes would be called. Put the raw counts in adata.layers['counts'], or name their layer."
                )
            if section.controls is not None:
                self.choices["n_control_probes"] = section.controls.shape[1]
                self.notes[f"the background is measured by {section.controls.shape[1]} control probes"] = None
        return [with_threads(piece, self.reader.n_jobs) for piece in settled]

    def _for_published(self, published: SectionData, settled: SectionData) -> SectionData:
        piece = for_published_method(published, settled, self.reader.needs)
        if piece.published is not None:
            self.notes["the method's own normalisation would mislead, so calls use the depth of reference genes"] = None
        return piece

    def _described(
        self, pieces: list[SectionData], values: Values, recorded: RecordedDepth | None = None
    ) -> list[SectionData]:
        layout = self.reader.layout
        named = layout.selection.size_factors in {"auto", "published"}
        source = pieces[0].section.depth_source
        self.choices.setdefault("n_control_probes", int(self.control.sum()))
        self.choices.update(values=values.found, depth="auto" if named and source != "none" else source)
        self.choices["n_depth_genes"] = max(layout.table.n_vars, recorded.n_genes if recorded else 0)
        if values.found not in {"counts", "as given"}:
            layers = [] if values.is_counts else layers_with_counts(layout.table)
            layers = [name for name in layers if name != layout.selection.layer]
            advice = f" (counts have more power: pass one of {layers} as layer=)" if layers else ""
            self.notes[f"the values are {values.found}{advice}"] = None
        if recorded is not None:
            self.notes[f"genes were dropped, so the depth comes from {recorded.origin}"] = None
        return pieces


def _settle(depth: DepthReader, piece: SectionData, advance: Advance) -> SectionData:
    piece = depth.settle(piece)
    if piece.section.controls is None and depth.fields is None:
        return piece
    return replace(piece, follow_tiles=Tiles.of(piece.section, depth.fields))
