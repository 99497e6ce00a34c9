"""Recognising genes whose pattern is that of the microscope's tiles.

Tiles lie on a grid along the slide's axes. Uneven light or focus within a tile repeats with that grid, and so shows as
one sharp frequency along x or y. A fault of whole tiles shows as steps at the borders of the fields of view.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.fft import rfft
from scipy.spatial import KDTree

from svgenes._model.section import Section
from svgenes._space.frame import typical_spacing
from svgenes._stats.blocks import gene_sums
from svgenes._stats.by_label import label_sums
from svgenes._types import Block, BoolArray, FloatArray, IntArray

_FEWEST_SPOTS = 300
_BINS = 512
_FEWEST_TILES = 4
#: The share of a gene's spatial variance that the tiles must explain, and the evidence for it as a chi-square.
_LEAST_SHARE = 0.4
_LEAST_EVIDENCE = 40
_STEP_RATIO = 3


@dataclass(frozen=True, eq=False)
class Tiles:
    """One section's means of telling."""

    size: FloatArray
    #: Each spot's bin along x, and along y.
    bins: list[IntArray]
    #: Per axis, the most tiles that the spots can resolve. Beyond it a lattice of spots would echo any broad pattern.
    most_tiles: IntArray
    #: Each spot's ninth of a field of view, and pairs x 2 of adjacent ninths: of one field, and of two.
    ninths: IntArray | None
    inside: IntArray
    across: IntArray

    @classmethod
    def of(cls, section: Section, fields: IntArray | None) -> "Tiles | None":
        """None where there are too few spots to tell. ``fields`` has a label for each row of the table."""
        if section.n_spots < _FEWEST_SPOTS or not section.coords[:, :2].any(axis=0).all():
            return None
        plane, size = section.coords[:, :2], section.depth / section.depth.mean()
        bins = [(axis * ((_BINS - 1) / axis.max())).astype(np.int32) for axis in plane.T]
        most = np.clip(plane.max(axis=0) / typical_spacing(plane) / 3, _FEWEST_TILES + 1, _BINS // 4).astype(int)
        if fields is None:
            return cls(size, bins, most, None, np.empty((0, 2), int), np.empty((0, 2), int))
        return cls(size, bins, most, *_ninths(plane, np.unique(fields[section.rows], return_inverse=True)[1]))

    @cached_property
    def sizes(self) -> list[FloatArray]:
        """Per axis, the depth in each bin."""
        return [np.bincount(bins, self.size, _BINS) for bins in self.bins]

    def __call__(self, block: Block) -> BoolArray:
        """Which of these genes follow the tiles."""
        if not (is_seen := np.diff(block.indptr) >= _LEAST_EVIDENCE).all():
            is_seen[is_seen] = self(block[:, is_seen])
            return is_seen
        (n_spots, n_genes), mean = block.shape, gene_sums(block) / block.shape[0]
        repeating = self._line(block, mean, 0) + self._line(block, mean, 1)
        follows = self._steps(block, mean) if len(self.across) else np.zeros(n_genes, bool)
        if len(lined := np.flatnonzero(repeating)):
            shared, whole = self._variances(block[:, lined], mean[lined])
            is_clear = repeating[lined] * n_spots > _LEAST_EVIDENCE * whole
            follows[lined] |= is_clear & (repeating[lined] > _LEAST_SHARE * shared)
        return follows

    def _variances(self, block: Block, mean: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The residuals' covariance between spots that follow each other, and their variance."""
        size, spots, values = self.size, block.indices, block.data
        around = np.r_[0, size[:-1]] + np.r_[size[1:], 0]
        products = values * np.r_[values[1:] * (np.diff(spots) == 1), 0]
        shared = gene_sums(block, products) - mean * (block.T @ around) + mean**2 * (size[1:] @ size[:-1])
        whole = gene_sums(block, values**2) - 2 * mean * (block.T @ size) + mean**2 * (size @ size)
        return shared / len(size), whole / len(size)

    def _line(self, block: Block, mean: FloatArray, axis: int) -> FloatArray:
        """The variance in the strongest frequency along an axis and its first overtone, if it stands alone."""
        bins, most_tiles = self.bins[axis], self.most_tiles[axis]
        residuals = label_sums(bins, _BINS, block) - np.outer(mean, self.sizes[axis])
        waves = rfft(residuals.astype(np.float32), 4 * _BINS)[:, : 8 * most_tiles + 16]  # Four steps to a whole cycle.
        power = 2 * (np.abs(waves) / len(bins)) ** 2
        lowest, genes = 4 * _FEWEST_TILES, np.arange(len(power))
        peak = lowest + power[:, lowest : 4 * most_tiles].argmax(axis=1)
        beside = power[genes[:, None], peak[:, None] + np.r_[-14:-6, 7:15]].mean(axis=1)
        return np.where(power[genes, peak] > 8 * beside, power[genes, peak] + power[genes, 2 * peak], 0)

    def _steps(self, block: Block, mean: FloatArray) -> BoolArray:
        """Whether a gene changes far more across the fields' borders than over the same distance inside them."""
        assert self.ninths is not None
        sizes = np.bincount(self.ninths, self.size)
        levels = label_sums(self.ninths, len(sizes), block) / sizes

        def change(pairs: IntArray) -> FloatArray:
            weights = 1 / (1 / sizes[pairs]).sum(axis=1)
            return (levels[:, pairs[:, 0]] - levels[:, pairs[:, 1]]) ** 2 @ weights / len(pairs)

        across, inside = change(self.across), np.maximum(change(self.inside), self._variances(block, mean)[1])
        return (across > _STEP_RATIO * inside) & ((across / inside - 1) * len(self.across) > 2 * _LEAST_EVIDENCE)


def _ninths(plane: FloatArray, fields: IntArray) -> tuple[IntArray, IntArray, IntArray]:
    ninths = fields.astype(np.int64)
    for axis in plane.T:
        low, high = np.full(fields.max() + 1, np.inf), np.zeros(fields.max() + 1)
        np.minimum.at(low, fields, axis)
        np.maximum.at(high, fields, axis)
        ninths = 3 * ninths + (2.999 * (axis - low[fields]) / np.maximum(high - low, 1e-300)[fields]).astype(int)
    present, ninths = np.unique(ninths, return_inverse=True)
    centres = np.column_stack([np.bincount(ninths, axis) / np.bincount(ninths) for axis in plane.T])
    tree = KDTree(centres)
    pairs = tree.query_pairs(1.3 * np.median(tree.query(centres, [min(3, len(centres))])[0]), output_type="ndarray")
    is_inside = present[pairs[:, 0]] // 9 == present[pairs[:, 1]] // 9
    return ninths.astype(np.int32), pairs[is_inside], pairs[~is_inside & is_inside.any()]
