"""How the engine sees a matrix."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeAlias

from svgenes._model.section import Section
from svgenes._types import Block, BoolArray, FloatArray, IntArray


class GeneSource(Protocol):
    """One section's matrix, from which any thread or worker reads its own block of genes."""

    @property
    def n_nonzero(self) -> IntArray:
        """Per gene, the number of spots with a non-zero value."""

    def read(self, genes: IntArray) -> Block:
        """Return the genes at these ascending positions, with spots in the section's order."""


class SharedSource:
    """Marks a :class:`GeneSource` that pickles as a short reference to files which every worker can read."""


#: Opens a section's genes, and frees their memory or scratch files on exit.
Opener: TypeAlias = Callable[[], AbstractContextManager[GeneSource]]
#: Changes a block, given its genes' positions.
BlockChange: TypeAlias = Callable[[Block, IntArray], Block]


@dataclass(frozen=True, eq=False)
class _Changed:
    source: GeneSource
    change: BlockChange

    @property
    def n_nonzero(self) -> IntArray:
        return self.source.n_nonzero

    def read(self, genes: IntArray) -> Block:
        return self.change(self.source.read(genes), genes)


class _ChangedAndShared(_Changed, SharedSource):
    pass


@contextmanager
def open_changed(opener: Opener, change: BlockChange) -> Iterator[GeneSource]:
    """Open a section's genes so that each block is changed as it is read."""
    with opener() as source:
        yield (_ChangedAndShared if isinstance(source, SharedSource) else _Changed)(source, change)


@dataclass(frozen=True, eq=False)
class SectionData:
    """What a method runs on alone: a section, or with ``within`` one label's part of it."""

    section: Section
    open: Opener
    library: str | None = None
    group: str | None = None
    #: The genes that this section measured, where sections differ in their panels.
    finite: BoolArray | None = None
    #: Each gene's sum over the spots, where the depth was worked out.
    gene_totals: FloatArray | None = None
    #: The same spots as a published method's own preprocessing sees them, if that would mislead it.
    published: "SectionData | None" = None
    #: Gives a column that says which genes of a block follow the imaging tiles, for data that can have tiles.
    follow_tiles: Callable[[Block], BoolArray] | None = None

    def shuffled(self, order: IntArray) -> "SectionData":
        """A null copy, in which spot ``i`` has the counts and the depth of spot ``order[i]``."""
        return replace(
            self,
            section=self.section.shuffled(order),
            open=partial(open_changed, self.open, partial(_reordered, order)),
            published=self.published and self.published.shuffled(order),
            follow_tiles=None,
        )


def _reordered(order: IntArray, block: Block, genes: IntArray) -> Block:
    return block.tocsr()[order].tocsc()
