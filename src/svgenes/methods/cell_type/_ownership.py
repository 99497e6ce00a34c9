"""Whether a cell type expresses a gene itself. No type is called for a gene that is not its own."""

from dataclasses import dataclass

import numpy as np

from svgenes._model.section import LEAST_GENES_FOR_DEPTH
from svgenes._types import Block, BoolArray, FloatArray
from svgenes.methods import Genes, Section
from svgenes.methods.cell_type._census import Census, cells_by_type, labels_of
from svgenes.methods.cell_type._spillover import Sources, Spillover

NOT_OWN = "not the cell type's own"
#: In mixtures, the fewest counts that a type must account for, and its least rate as a share of that in its spots.
_LEAST_COUNTS, _LEAST_RATE = 10, 0.25
_RATE_STEPS = 50


def can_unmix(section: Section, genes: Genes) -> bool:
    """Whether molecules add up, and there are enough genes to tell the types' profiles by."""
    return section.is_counts and len(genes.n_nonzero) >= LEAST_GENES_FOR_DEPTH


@dataclass(frozen=True, eq=False)
class MixedRates:
    """Each type's rate of a gene, by non-negative least squares with weights of one over the depth."""

    proportions: FloatArray
    gram: FloatArray

    @classmethod
    def of(cls, proportions: FloatArray, depth: FloatArray) -> "MixedRates":
        return cls(proportions, proportions.T @ (proportions * depth[:, None]))

    def rates(self, block: Block) -> FloatArray:
        """Genes x types."""
        sums = block.T @ self.proportions
        rates = np.ones_like(sums)
        for _ in range(_RATE_STEPS):
            rates *= sums / np.maximum(rates @ self.gram, 1e-300)
        return rates

    def judge(self, rates: FloatArray) -> tuple[FloatArray, BoolArray]:
        """The share of the counts in a type's spots that other types account for, and whether the gene is its own."""
        exposure, around = self.gram.sum(axis=1), rates @ self.gram
        is_own = (rates * exposure >= _LEAST_COUNTS) & (rates * exposure >= _LEAST_RATE * around)
        return 1 - rates * self.gram.diagonal() / np.where(around > 0, around, np.nan), is_own


@dataclass(frozen=True, eq=False)
class Ownership:
    """The judgement by itself, for methods that make no use of the foreign molecules."""

    model: Sources | MixedRates

    @classmethod
    def of(cls, section: Section, genes: Genes) -> "Ownership | None":
        """None where the values allow no judgement."""
        if (types := labels_of(section)) is None:
            assert section.proportions is not None
            return cls(MixedRates.of(section.proportions, section.depth)) if section.is_counts else None
        if not can_unmix(section, genes):
            return None
        census = Census.of(genes, cells_by_type(section, types))
        return cls(Spillover.of(section, types, census).sources)

    def judge(self, block: Block) -> tuple[FloatArray, BoolArray]:
        """Genes x types: the share of the counts that is foreign, and whether the gene is the type's own."""
        if isinstance(self.model, MixedRates):
            return self.model.judge(self.model.rates(block))
        levels = self.model.levels(block)
        return levels.foreign_share, levels.is_own
