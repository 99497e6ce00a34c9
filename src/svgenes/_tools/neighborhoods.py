"""A section as a graph of neighbours, over which its counts are pooled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse
from scipy.spatial import KDTree

from svgenes._model.section import Histology
from svgenes._space.graphs import row_normalised
from svgenes._space.neighbors import spot_spacing
from svgenes._space.order import snapped
from svgenes._space.representatives import group_centres
from svgenes._stats.blocks import entry_owners, gene_sums
from svgenes._tools.chosen import ChosenGenes
from svgenes._tools.patches import patch_of_each
from svgenes._tools.saved_rows import Rows
from svgenes._tools.smoothing import neighborhood_mean
from svgenes._types import FloatArray, Graph, IntArray
from svgenes.methods import Section

MOST_NODES = 60_000
_N_SURROUNDING = 3
# SpaGCN's window of 49 pixels, as a share of the 137 pixels between the spots that it was chosen for.
_WINDOW = 49 / 137


@dataclass(frozen=True, eq=False)
class Neighborhoods:
    """The nodes are the section's spots or, where it has more than ``MOST_NODES``, small patches of them."""

    section: Section
    coords: FloatArray
    #: Nodes x genes, each gene's sum, and what to divide each row by.
    values: Rows
    sums: FloatArray
    depth: FloatArray
    #: Averages each node with its neighbours.
    mean: Graph
    #: Nodes x spots, with a one for each spot of a patch; None if the nodes are the spots.
    members: sparse.csc_array | None

    @classmethod
    def of(cls, chosen: ChosenGenes) -> "Neighborhoods":
        """If the section has an image, neighbours count for less the more their colours differ."""
        section = chosen.section
        coords, members = section.coords, None
        depth = section.depth if section.is_counts else section.depth / np.median(section.depth)
        if (n_spots := section.n_spots) > MOST_NODES:
            patch = patch_of_each(snapped(coords), -(-n_spots // MOST_NODES), section.n_jobs)
            members = sparse.csc_array((np.ones(n_spots), patch.astype(np.int32), np.arange(n_spots + 1, dtype="i4")))
            coords, depth = group_centres(coords, patch), members @ depth
        mean = neighborhood_mean(coords, n_jobs=section.n_jobs)
        if section.histology is not None:
            colours = spot_colours(section.histology)
            mean = _weakened_at_edges(mean, colours if members is None else group_centres(colours, patch))
        values = chosen.by_row(lambda block: (block if members is None else members @ block).astype(np.float32))
        sums = np.concatenate(list(chosen.map(gene_sums)))
        return cls(section, coords, values, sums, depth, mean.astype(np.float32), members)

    def __len__(self) -> int:
        return len(self.coords)

    def rates(self, nodes: IntArray, n_steps: float) -> FloatArray:
        """Nodes x genes: counts over depth, both averaged ``n_steps`` times. A fraction goes that part of a step."""
        weights = sparse.eye_array(len(self), dtype=np.float32, format="csr")[nodes]
        for step in np.arange(n_steps):
            share = float(min(n_steps - step, 1))
            weights = (1 - share) * weights + share * (weights @ self.mean)
        used = np.unique(weights.indices)
        return (weights[:, used] @ self.values[used].toarray()) / (weights @ self.depth).astype(np.float32)[:, None]

    def at_spots(self, shares: FloatArray) -> FloatArray:
        """Spots x columns from nodes x columns, interpolated so that borders do not follow the patches' edges."""
        if self.members is None:
            return shares
        tree = KDTree(self.coords, balanced_tree=False)
        distances, nearest = tree.query(self.section.coords, _N_SURROUNDING, workers=self.section.n_jobs)
        weights = 1 / (distances + 1e-9 * np.ptp(self.coords) + 1e-30) ** 2
        weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
        starts = np.arange(len(nearest) + 1) * _N_SURROUNDING
        return sparse.csr_array((weights.ravel(), nearest.ravel(), starts), shape=self.members.T.shape) @ shares

    def at_nodes(self, shares: FloatArray) -> FloatArray:
        """Nodes x columns from spots x columns, as each patch's mean."""
        return shares if self.members is None else self.members @ shares / self.members.sum(axis=1)[:, None]


def at_all_spots(sections: Sequence[Neighborhoods], columns: FloatArray) -> FloatArray:
    """Spots x columns from nodes x columns, each with one section after another."""
    parts = np.split(columns, np.cumsum([len(each) for each in sections]))
    return np.vstack([each.at_spots(part) for each, part in zip(sections, parts)])


def spot_colours(histology: Histology) -> FloatArray:
    """Spots x (red, green, blue): the image's mean in a window around each spot."""
    side = max(round(_WINDOW * spot_spacing(histology.positions)), 1)
    blurred = ndimage.uniform_filter(histology.pixels, (side, side, 1), mode="nearest")
    row, column = np.clip(histology.positions.astype(int), 0, np.array(blurred.shape[:2]) - 1).T
    return blurred[row, column].astype(float)


def _weakened_at_edges(mean: Graph, colours: FloatArray) -> Graph:
    """An edge across twice the typical difference in colour keeps half its weight."""
    squares = ((colours[mean.indices] - colours[entry_owners(mean)]) ** 2).sum(axis=1)
    weights = 1 / (1 + squares / (4 * squares.mean() or 1))
    return row_normalised(sparse.csr_array((weights, mean.indices, mean.indptr), shape=mean.shape))
