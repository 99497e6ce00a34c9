"""How the engine sees a matrix."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from svgenes._model.section import Section
from svgenes._types import Block, IntArray


class GeneSource(Protocol):
    """One section's matrix, from which any thread or worker reads its own block of genes."""

    @property
    def n_nonzero(self) -> IntArray:
        """Per gene, the number of spots with a non-zero value."""

    def read(self, genes: IntArray) -> Block:
        """Return the genes at these ascending positions, with spots in the section's order."""


class SharedSource:
    """Marks a :class:`GeneSource` that pickles as a short reference to files which every worker can read."""


@dataclass(frozen=True, eq=False)
class SectionData:
    """What a method runs on alone: a section, or with ``within`` one label's part of it."""

    section: Section
    #: Opens the piece's genes, and frees their memory or scratch files on exit.
    open: Callable[[], AbstractContextManager[GeneSource]]
    library: str | None = None
    group: str | None = None
