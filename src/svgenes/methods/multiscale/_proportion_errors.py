"""The errors of estimated proportions.

An error in a spot's proportions moves all its genes along the difference between two types' profiles. The genes without
a pattern tell how far, and that much is taken out of every gene before the test.
"""

from dataclasses import dataclass, replace

import numpy as np

from svgenes._stats.design import orthonormal_basis
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods import Genes, Section
from svgenes.methods.cell_type._census import cells_by_type, numbered_blocks, patches_of, reference_genes
from svgenes.methods.cell_type._unmixing import Unmixing
from svgenes.methods.multiscale._labelled import MIN_SPOTS
from svgenes.methods.multiscale._own_counts import LEAST_SIZE

#: The error that is expected of a proportion, as a share of its root mean square.
_USUAL_ERROR = 0.3
#: The least factor by which the variance along a map must have grown to be worth restoring.
_NOTICEABLE = 1.2


@dataclass(frozen=True, eq=False)
class ProportionErrors:
    """What the reference genes say that the proportions have missed."""

    #: Spots x directions: a gene's counts times ``slopes`` are its directions, and each spot has these ``amounts``.
    slopes: FloatArray
    amounts: FloatArray
    #: The totals that the steady genes imply, and the real ones.
    size: FloatArray
    totals: FloatArray

    @classmethod
    def of(cls, section: Section, genes: Genes, proportions: FloatArray) -> "ProportionErrors":
        totals = genes.totals(np.ones(len(genes.n_nonzero), bool))
        gram = proportions.T @ (proportions * totals[:, None])
        # Least squares for each type's departure from the mean profile, steadied where types always come together.
        centred = proportions - totals @ proportions / totals.sum()
        to_departures = centred @ np.linalg.inv(gram + np.diag(0.01 * gram.diagonal() + 1e-12))
        sums = np.vstack(list(genes.map(_Weighted(proportions))))
        reference = reference_genes(sums / (gram.sum(axis=0) + MIN_SPOTS * totals.mean()))
        patches = patches_of(cells_by_type(section, np.zeros(section.n_spots, int)))
        counts = np.hstack(list(genes.map(patches.sums, reference)))
        departures = np.vstack(list(genes.map(_Weighted(to_departures), reference)))
        spread = _USUAL_ERROR * np.sqrt(gram.diagonal() / totals.sum())
        unmixing = Unmixing.of(counts, counts.sum(axis=0) / totals.sum(), departures, spread)

        fitted = np.zeros((section.n_spots, unmixing.estimator.shape[1]))
        for positions, block in numbered_blocks(genes, reference):
            fitted += block @ unmixing.estimator[positions]
        # The part that follows the proportions is the types' own means, which the test fits by itself.
        known = np.linalg.lstsq(gram, proportions.T @ fitted[:, 1:])[0]
        amounts = fitted[:, 1:] - fitted[:, :1] * (proportions @ known)
        size, slopes = np.maximum(fitted[:, 0], LEAST_SIZE * totals) + 1e-6, to_departures @ unmixing.loadings
        return cls(slopes, amounts, size, totals + 1e-6)._steadied(proportions, patches.of_cell)

    def _steadied(self, proportions: FloatArray, patch: IntArray) -> "ProportionErrors":
        """A gene's slopes are noisy, so taking out a large regional error leaves a faint copy of its map in the gene.

        Further directions shrink each gene along those maps, to the variance that counting noise alone would give it.
        """
        root, sizes = np.sqrt(self.size)[:, None], np.bincount(patch, self.size)
        by_patch = np.array([np.bincount(patch, column) / sizes for column in self.amounts.T]).reshape(-1, len(sizes))
        maps, types = by_patch.T[patch] * root, orthonormal_basis(proportions * root)
        maps = orthonormal_basis(maps - types @ (types.T @ maps)) / root
        left = maps - self.slopes @ (self.amounts.T @ maps)
        variances, turn = np.linalg.eigh((left.T * self.size) @ left)
        variances, turn = variances[variances > _NOTICEABLE], turn[:, variances > _NOTICEABLE]
        slopes, amounts = left @ turn * (1 - variances**-0.5), maps @ turn * self.size[:, None]
        return replace(self, slopes=np.c_[self.slopes, slopes], amounts=np.c_[self.amounts, amounts])

    def along(self, block: Block) -> FloatArray:
        """Directions x genes. The amounts times this are what the errors add to the genes."""
        return (block.T @ self.slopes).T


@dataclass(frozen=True, eq=False)
class _Weighted:
    """Genes x columns: sums over the spots with these weights."""

    weights: FloatArray

    def __call__(self, block: Block) -> FloatArray:
        return block.T @ self.weights
