"""A section's whole matrix, for the steps that need every gene."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from svgenes._engine.executor import map_blocks, sum_by_spot
from svgenes._model.section import Section
from svgenes._model.source import GeneSource
from svgenes._types import Block, BoolArray, FloatArray, IntArray

Result = TypeVar("Result")

_VALUES_IN_BLOCK = 2**19


def gene_blocks(genes: IntArray, size: int) -> list[IntArray]:
    """Consecutive runs of at most ``size`` genes."""
    return [genes[start : start + size] for start in range(0, len(genes), size)]


@dataclass(frozen=True, eq=False)
class AllGenes:
    """See :class:`svgenes.methods.Genes`."""

    source: GeneSource
    positions: IntArray
    block_size: int
    n_spots: int
    n_jobs: int

    @classmethod
    def of(cls, section: Section, source: GeneSource, among: BoolArray, block_size: int | None = None) -> "AllGenes":
        """Those genes ``among`` the matrix's that are not all zero."""
        positions = np.flatnonzero(among & (source.n_nonzero > 0))
        fitting = _VALUES_IN_BLOCK * len(positions) // max(int(source.n_nonzero[positions].sum()), 1)
        return cls(source, positions, block_size or max(fitting, 1), section.n_spots, section.n_jobs)

    @property
    def n_nonzero(self) -> IntArray:
        return self.source.n_nonzero[self.positions]

    def map(self, function: Callable[[Block], Result], where: BoolArray | None = None) -> Iterator[Result]:
        blocks = gene_blocks(self.positions if where is None else self.positions[where], self.block_size)
        return map_blocks(partial(_without_float_warnings, function), self.source, blocks, self.n_jobs)

    def totals(self, where: BoolArray) -> FloatArray:
        return sum_by_spot(self.source, gene_blocks(self.positions[where], self.block_size), self.n_spots, self.n_jobs)


def _without_float_warnings(function: Callable[[Block], Result], block: Block) -> Result:
    with np.errstate(all="ignore"):
        return function(block)
