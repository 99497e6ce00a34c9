"""Some genes of a section, which are read block by block whenever they are needed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from svgenes._model.source import BlockChange, GeneSource, Opener, open_changed
from svgenes._runtime.threads import thread_map
from svgenes._tools.saved_rows import Rows, side_by_side
from svgenes._types import Block, BoolArray, IntArray
from svgenes.methods import Section

Result = TypeVar("Result")

_VALUES_IN_BLOCK, _MOST_GENES_IN_BLOCK = 2**20, 512


@dataclass(frozen=True, eq=False)
class ChosenGenes:
    """Nothing is held here, so memory does not grow with the number of genes."""

    section: Section
    open: Opener
    #: Ascending positions in the table.
    genes: IntArray
    #: Whether the user's matrix is on disk, so that what is as large should be too.
    on_disk: bool = False

    def blocks(self, source: GeneSource, genes: IntArray) -> list[IntArray]:
        """Runs of these genes, with enough values that the work for each spot stays a small part of a block's."""
        least = max(_VALUES_IN_BLOCK, self.section.n_spots)
        weights = np.maximum(source.n_nonzero[genes], _VALUES_IN_BLOCK // _MOST_GENES_IN_BLOCK)
        return np.split(genes, 1 + np.flatnonzero(np.diff(np.cumsum(weights) // least)))

    def map(self, function: Callable[[Block], Result]) -> Iterator[Result]:
        """Apply ``function`` in parallel to consecutive blocks, and yield in order."""
        with self.open() as source:
            blocks = self.blocks(source, self.genes)
            yield from thread_map(lambda genes: function(source.read(genes)), blocks, self.section.n_jobs)

    def changed(self, change: BlockChange) -> "ChosenGenes":
        """With each block changed as it is read."""
        return replace(self, open=partial(open_changed, self.open, change))

    def at_spots(self, kept: BoolArray) -> "ChosenGenes":
        """At some of the spots. Of the section, only the positions and the depth go along."""
        rows, whole = np.flatnonzero(kept), self.section
        section = replace(whole, coords=whole.coords[rows], depth=whole.depth[rows], histology=None)
        return replace(self.changed(lambda block, genes: block[rows]), section=section)

    def by_row(self, function: Callable[[Block], Block] = lambda block: block) -> Rows:
        """What ``function`` makes of the blocks, as one matrix that is read by row."""
        return side_by_side(self.map(lambda block: function(block).tocsr()), on_disk=self.on_disk)
