"""The few sums of the matrix from which spill-over is estimated: by patch of each type, and for a sample of cells."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from svgenes._stats.by_label import label_sums
from svgenes._types import Block, BoolArray, FloatArray, Graph, IntArray
from svgenes.methods import Genes, Section

_MAX_REFERENCE_GENES = 1000
_CELLS_PER_PATCH = 10
_MAX_PATCHES, _MAX_PATCHES_PER_TYPE = 6000, 256
_SAMPLED_PAIRS = 10_000


def labels_of(section: Section) -> IntArray | None:
    """Each cell's type, with ``len(section.groups)`` for cells without one; None if the spots are mixtures."""
    if section.cell_types is not None:
        return np.where(section.cell_types < 0, len(section.groups), section.cell_types)
    assert section.proportions is not None
    return section.proportions.argmax(axis=1) if (section.proportions.max(axis=1) == 1).all() else None


def cells_by_type(section: Section, types: IntArray) -> list[IntArray]:
    """Each type's cells, in an order in which every run of them is compact."""
    order = section.turned[1]
    return np.split(order[np.argsort(types[order], kind="stable")], np.cumsum(np.bincount(types))[:-1])


@dataclass(frozen=True, eq=False)
class Pools:
    """Runs of neighbouring cells of one type, numbered type after type."""

    of_cell: IntArray
    #: Per type, its first pool; then the number of pools.
    starts: IntArray

    @classmethod
    def of(cls, cells: list[IntArray], n_pools: IntArray) -> "Pools":
        of_cell, starts = np.empty(sum(map(len, cells)), np.int32), np.r_[0, np.cumsum(n_pools)]
        for own, start, count in zip(cells, starts, n_pools):
            of_cell[own] = start + np.arange(len(own)) * count // len(own)
        return cls(of_cell, starts)

    @property
    def spans(self) -> list[slice]:
        """Each type's pools."""
        return list(map(slice, self.starts[:-1], self.starts[1:]))

    @property
    def types(self) -> IntArray:
        """Each pool's type."""
        return np.arange(len(self.starts) - 1).repeat(np.diff(self.starts))

    @property
    def members(self) -> Graph:
        """Cells x pools of zeros and ones."""
        n_cells = len(self.of_cell)
        return sparse.csr_array((np.ones(n_cells, np.float32), self.of_cell, np.arange(n_cells + 1, dtype=np.int32)))

    def sums(self, block: Block) -> FloatArray:
        """Pools x genes."""
        return label_sums(self.of_cell, self.starts[-1], block).T


def patches_of(cells: list[IntArray]) -> Pools:
    """Pools that are large enough to show a gene's pattern above its noise."""
    most = min(_MAX_PATCHES // len(cells), _MAX_PATCHES_PER_TYPE)
    return Pools.of(cells, np.clip([len(own) // _CELLS_PER_PATCH for own in cells], 1, most))


def reference_genes(profiles: FloatArray) -> BoolArray:
    """Of genes x types, the genes that make up most of some type's molecules."""
    peak = profiles.max(axis=1)
    return peak >= np.sort(peak)[-_MAX_REFERENCE_GENES:][0]


@dataclass(frozen=True, eq=False)
class Census:
    """Labelled cells' counts of the reference genes. Lists run over the types."""

    cells: list[IntArray]
    #: Each cell's sum over all genes.
    totals: FloatArray
    reference: BoolArray
    patches: Pools
    #: Patches x genes.
    patch_counts: FloatArray
    #: Pairs of nearby cells, one after the other, and their counts.
    sample: list[IntArray]
    sample_counts: list[FloatArray]

    @classmethod
    def of(cls, genes: Genes, cells: list[IntArray]) -> "Census":
        reference = np.ones(len(genes.n_nonzero), bool)
        totals = genes.totals(reference)
        if len(reference) > _MAX_REFERENCE_GENES:
            by_type = np.hstack(list(genes.map(Pools.of(cells, np.ones(len(cells), int)).sums))).T
            # A type of a few cells would choose genes by chance.
            reference = reference_genes(by_type / (by_type.sum(axis=0) + 20 * totals.mean()))

        patches, sample = patches_of(cells), [_pairs(own, max(_SAMPLED_PAIRS // len(cells), 50)) for own in cells]
        ends = np.cumsum([len(own) for own in sample])
        slots = np.full(len(totals), ends[-1], np.int32)
        slots[np.concatenate(sample)] = np.arange(ends[-1])
        by_patch, by_cell = map(np.hstack, zip(*genes.map(partial(_count, patches, slots, ends[-1]), reference)))
        return cls(cells, totals, reference, patches, by_patch, sample, np.split(by_cell, ends[:-1]))

    @property
    def patch_totals(self) -> FloatArray:
        """Each patch's sum over all genes."""
        return np.bincount(self.patches.of_cell, self.totals)


def _pairs(cells: IntArray, at_most: int) -> IntArray:
    pairs = cells[: len(cells) // 2 * 2].reshape(-1, 2)
    count = min(len(pairs), at_most)
    return pairs[np.arange(count) * len(pairs) // max(count, 1)].ravel()


def _count(patches: Pools, slots: IntArray, n_slots: int, block: Block) -> tuple[FloatArray, FloatArray]:
    return patches.sums(block), label_sums(slots, n_slots + 1, block).T[:-1].astype(np.float32)


def numbered_blocks(genes: Genes, where: BoolArray) -> Iterator[tuple[slice, Block]]:
    """The blocks of these genes, each with its place among them."""
    start = 0
    for block in genes.map(sparse.csc_array, where):
        yield slice(start, start := start + block.shape[1]), block
