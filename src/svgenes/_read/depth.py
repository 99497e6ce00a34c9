"""Deciding a section's depth and background, once, for every tool."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from svgenes._engine.all_genes import AllGenes
from svgenes._model.section import LEAST_GENES_FOR_DEPTH, Section
from svgenes._model.source import GeneSource, SectionData, open_changed
from svgenes._read.needs import Needs
from svgenes._read.recorded_depth import RecordedDepth
from svgenes._stats.by_label import label_sums
from svgenes._tools.background import Background
from svgenes._tools.depth import denoised, distortion, patch_labels, reference_genes
from svgenes._tools.even_depth import at_even_depth
from svgenes._types import Block, BoolArray, FloatArray, IntArray

# Keeps a spot in which no reference gene was seen.
_SHARE_OF_DENOISED = 0.01
_FEWEST_SPOTS = 4
#: About this share of the variance of depth is still in a gene after it is divided by depth and logged.
_LEFT_BY_LOGARITHM = 0.02


@dataclass(frozen=True, kw_only=True, eq=False)
class DepthReader:
    """What deciding needs to know of the whole table."""

    #: The genes that can set the depth, and the control probes among the matrix's columns.
    counted: BoolArray
    control: BoolArray
    #: Spots x control probes that a reader put beside the matrix.
    other_controls: Block | None
    fields: IntArray | None
    recorded: RecordedDepth | None
    is_whole: bool

    def settle(self, piece: SectionData) -> SectionData:
        """Replace the spots' totals by the reference depth, and take the background out of the genes."""
        section = piece.section
        if section.n_spots < _FEWEST_SPOTS:
            return piece
        with piece.open() as source:
            controls = self._controls(section, source) if section.is_counts else None
            fields = None if self.fields is None else self.fields[section.rows]
            background = None if controls is None else Background.of(controls, section.depth, fields)
            if section.depth_source == "auto":
                section, gene_totals = self._with_reference(section, source, background)
                piece = replace(piece, gene_totals=gene_totals)
        if controls is None or background is None:
            return replace(piece, section=section.with_depth(controls=controls))
        halves = 1 + np.arange(controls.shape[1]) % 2
        map_of_gene = np.zeros(len(self.control), np.int64)
        map_of_gene[self.control] = halves[: self.control.sum()]
        correction = background.correction(section.depth, map_of_gene)
        controls = replace(correction, map_of_gene=halves)(controls, np.arange(len(halves)))
        corrected = partial(open_changed, piece.open, correction)
        return replace(piece, section=section.with_depth(controls=controls), open=corrected)

    def _controls(self, section: Section, source: GeneSource) -> Block | None:
        if self.control.any():
            return source.read(np.flatnonzero(self.control))
        return None if self.other_controls is None else self.other_controls.tocsr()[section.rows].tocsc()

    def _with_reference(
        self, section: Section, source: GeneSource, background: Background | None
    ) -> tuple[Section, FloatArray | None]:
        rows, order, gene_totals = section.rows, section.turned[1], None
        genes = AllGenes.of(section, source, self.counted)
        if (recorded := self.recorded) is not None:
            reference, totals = recorded.reference[rows], recorded.totals[rows]
            depth = denoised(reference, totals, order) if recorded.depth is None else recorded.depth[rows]
            reference = reference if reference.any() else depth
        elif len(genes.positions) < LEAST_GENES_FOR_DEPTH:
            return section.with_depth(depth=np.full(len(rows), section.depth.mean()), depth_source="none"), None
        else:
            patches = patch_labels(order, len(genes.positions), int(genes.n_nonzero.sum()))
            counts = np.vstack(list(genes.map(partial(label_sums, patches, patches.max() + 1))))
            gene_totals, totals = np.zeros(len(self.counted)), section.depth
            gene_totals[genes.positions] = counts.sum(axis=1)
            reference = self._reference(genes, counts, patches, background)
            depth = denoised(reference, totals, order)
        scale = section.depth.mean()
        depth, totals = depth * (scale / depth.mean()), totals * (scale / totals.mean())
        if recorded is None or recorded.depth is None:
            reference = (1 - _SHARE_OF_DENOISED) * reference / reference.mean() + _SHARE_OF_DENOISED * depth / scale
        reference = reference * (scale / reference.mean())
        return section.with_depth(
            depth=depth, reference=reference, totals=totals, depth_source="reference"
        ), gene_totals

    def _reference(
        self, genes: AllGenes, counts: FloatArray, patches: IntArray, background: Background | None
    ) -> FloatArray:
        per_gene = np.zeros(genes.n_spots) if background is None else background.level * background.maps[0]
        # A gene that is mostly background says little of depth.
        totals = counts.sum(axis=1)
        clear = totals > min(3 * per_gene.sum(), np.sort(totals)[-LEAST_GENES_FOR_DEPTH] / 2)
        counts = counts if clear.all() else counts[clear]
        if background is not None:
            per_gene *= min(totals[clear].min() / 2 / per_gene.sum(), 1)
            counts = np.maximum(counts - np.bincount(patches, per_gene), 0)
        chosen = np.zeros(len(clear), bool)
        chosen[clear] = reference_genes(counts, genes.n_spots, is_whole=self.is_whole)
        return np.maximum(genes.totals(chosen) - chosen.sum() * per_gene, 0)


def is_distorted(section: Section) -> bool:
    """Whether spatial genes shift the spots' totals by more than about a tenth."""
    if section.reference is None or section.totals is None:
        return False
    return distortion(section.totals, section.reference) > 0.01


def for_published_method(published: SectionData, settled: SectionData, needs: Needs) -> SectionData:
    """The data as the method's authors prepare it; and where that would make flat genes spatial, as we do too."""
    section = settled.section
    if section.reference is None or section.totals is None:
        return replace(published, follow_tiles=settled.follow_tiles)
    is_logged = not published.section.is_counts
    own = section.totals if needs.published == "totals" or is_logged else np.ones(section.n_spots)
    false_pattern = distortion(own, section.reference)
    if needs.published == "totals" and not needs.counts_for:
        uneven = distortion(np.ones(section.n_spots), section.reference)
        false_pattern = max(false_pattern, uneven * (1 if needs.depth_lingers else _LEFT_BY_LOGARITHM))
    totals = settled.gene_totals
    # The product is an abundant gene's evidence for the false pattern. Without totals, the method lacks dropped genes.
    if totals is not None and section.controls is None and false_pattern * np.quantile(totals[totals > 0], 0.95) < 2:
        return replace(published, gene_totals=totals, follow_tiles=settled.follow_tiles)
    section, opener = section.with_depth(depth_source="adjusted"), settled.open
    if needs.depth_lingers and section.kind == "counts":
        median = np.median(section.depth)
        even = partial(at_even_depth, section.depth / median, section.turned[1], section.seed)
        opener = partial(open_changed, opener, even)
        section = section.with_depth(depth=np.full(section.n_spots, median), depth_source="reference")
    return replace(settled, section=section, open=opener, published=published)
