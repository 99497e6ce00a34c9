"""The share of each cell's molecules that cells of other types made."""

import numpy as np

from svgenes._stats.blocks import entry_owners
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods.cell_type._spillover import Levels


class Contamination:
    """Scores each molecule by the chance that it is foreign, given its gene and its cell's type."""

    def __init__(self, levels: Levels, types: IntArray, totals: FloatArray) -> None:
        self._levels, self._types, self._totals = levels, types, totals
        self._chance = np.nan_to_num(levels.foreign_share)
        self._scores, self._counts = np.zeros((2, len(types)))

    def add(self, positions: slice, block: Block) -> None:
        """Count these genes of ``levels``."""
        if self._chance.any():
            chance = self._chance[positions][entry_owners(block, np.int32), self._types[block.indices]]
            self._scores += np.bincount(block.indices, block.data * chance, len(self._types))
            self._counts += np.bincount(block.indices, block.data, len(self._types))

    def by_cell(self, sent: FloatArray) -> FloatArray:
        """Join what a cell's molecules say with the number that its neighbours are expected to have ``sent``."""
        types, chance, observed = self._types, self._chance, self._levels.observed
        mean, square = (
            np.nan_to_num(np.average(values, axis=0, weights=observed + 1e-300)) for values in (chance, chance**2)
        )
        # The mean score is linear in the contamination, and is the type's mean at the type's mean.
        slope = (square - mean**2) / np.maximum(mean * (1 - mean), 1e-12) + 1e-12
        counts = np.maximum(self._counts, 1e-12)
        seen = mean[types] + (self._scores / counts - mean[types]) / slope[types]
        noise = ((square - mean**2 + 1e-12) / slope**2)[types] / counts

        molecules = np.bincount(types, self._totals + 1e-12)
        unexplained = np.maximum(mean - np.bincount(types, sent) / molecules, 0)
        # A low total is partly a sign that less arrived than expected.
        totals = (self._totals + (molecules / np.bincount(types))[types]) / 2
        expected = np.minimum(sent / totals + unexplained[types], 0.8)
        weight = np.minimum(counts, np.median(counts))
        spread = np.maximum(
            np.bincount(types, weight * ((seen - expected) ** 2 - noise)) / np.bincount(types, weight), 0
        )
        return np.clip(expected + (seen - expected) * spread[types] / (spread[types] + noise), 0, 1) * (mean[types] > 0)
