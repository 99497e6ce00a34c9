"""Small patches of neighbouring spots, and what the patterns of genes share between them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from svgenes._space.order import snapped
from svgenes._stats.blocks import gene_sums
from svgenes._tools.chosen import ChosenGenes
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods import Section

_MOST_PATCHES = 1500
_LEAST_PATCH = 6


def patch_of_each(points: FloatArray, step: int, n_jobs: int) -> IntArray:
    """Give each of some snapped points to the nearest of every ``step``-th, and number the patches that get any."""
    nearest = KDTree(points[::step]).query(points, workers=n_jobs)[1]
    return (np.cumsum(np.bincount(nearest) > 0) - 1)[nearest]


@dataclass(frozen=True, eq=False)
class Patches:
    """A section cut into small patches, each in two interleaved halves.

    A pattern shows in both halves of a patch, while a gene's noise, and the co-expression of single cells, do not.
    """

    section: Section
    #: Spots x (first halves, then second halves).
    members: sparse.csr_array
    #: The depth of each half.
    depth: FloatArray

    @classmethod
    def of(cls, section: Section) -> "Patches":
        """Give each spot to the nearest of some evenly spread anchors."""
        n_spots = section.n_spots
        patch = patch_of_each(snapped(section.coords), max(_LEAST_PATCH, n_spots // _MOST_PATCHES), section.n_jobs)
        n_patches = patch.max() + 1
        half = np.empty(n_spots, np.int64)
        half[np.argsort(patch, kind="stable")] = np.arange(n_spots) % 2
        entries = np.ones(n_spots), patch + half * n_patches, np.arange(n_spots + 1)
        members = sparse.csr_array(entries, shape=(n_spots, 2 * n_patches))
        return cls(section, members, members.T @ section.depth)

    def profiles(self, block: Block) -> FloatArray:
        """Genes x 2 x patches: how far each half lies above the gene's level, in proportion to its precision."""
        sums = (block.T @ self.members).toarray()
        expected = np.outer(gene_sums(block) / self.section.depth.sum(), self.depth)
        if self.section.is_counts:
            # The square root keeps a few very high patches from standing for the whole pattern.
            residuals = np.sqrt(sums + 3 / 8) - np.sqrt(expected + 3 / 8)
        else:
            residuals = (sums - expected) / np.sqrt(np.maximum(self.depth, 1))
        residuals = residuals.reshape(len(sums), 2, -1)
        return (residuals - residuals.mean(axis=2, keepdims=True)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class SharedPatterns:
    """Sums over the patches of all sections. One half of each is multiplied with the other, so noise adds nothing."""

    #: Genes x genes, symmetric.
    products: FloatArray
    #: Per gene: the standard error of its product with itself, and the sum of the squares of all halves.
    error: FloatArray
    squares: FloatArray
    n_patches: int

    @classmethod
    def of(cls, sections: Iterable[ChosenGenes]) -> "SharedPatterns":
        """Only one section's patches are held at a time."""
        products: FloatArray = np.zeros((), np.float32)
        variance, squares, n_patches = np.zeros(()), np.zeros(()), 0
        for each in sections:
            profiles = np.vstack(list(each.map(Patches.of(each.section).profiles)))
            first, second = np.moveaxis(profiles, 1, 0)
            products = products + first @ second.T
            variance = variance + ((first * second).astype(float) ** 2).sum(axis=1)
            squares = squares + np.einsum("ghp,ghp->g", profiles, profiles, dtype=float)
            n_patches += first.shape[1]
        return cls((products + products.T) / 2, np.sqrt(variance), squares, n_patches)
