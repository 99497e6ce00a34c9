"""Wavelets for scattered spots (the samplets of Harbrecht and Multerer 2022).

A section is halved again and again, down to leaves of a few dozen spots. Each node of that tree holds the detail that
quadratic surfaces on its two halves can show and one surface on the whole node cannot; a leaf holds all that its
surface misses. The details are orthonormal, each has a place and a scale, and those of a smooth pattern are nearly
uncorrelated.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from scipy.spatial import KDTree

from svgenes._types import FloatArray, IntArray

# A leaf has at least this many spots for each term of its surface.
_SPOTS_PER_TERM = 2.5


@dataclass(frozen=True, eq=False)
class Samplets:
    """The tree of one section. Its nodes are listed by level, from the leaves upwards."""

    #: Each spot's leaf. Leaves ``2 * i`` and ``2 * i + 1`` are the halves of one node, and so on upwards.
    leaf: IntArray
    #: Its place in that leaf.
    place: IntArray
    #: Spots x terms: an orthonormal basis of each leaf's weighted quadratic surfaces.
    surfaces: FloatArray
    #: By level, nodes x 2 terms x 2 terms: turns the halves' surfaces into the node's surface and then its details.
    rotations: list[FloatArray]
    n_axes: int

    @classmethod
    def of(cls, coords: FloatArray, scale: FloatArray) -> "Samplets":
        """For values that have been multiplied by ``scale``, so that a flat pattern is a multiple of it."""
        points = _in_own_frame(coords)
        padded = np.c_[np.ones(len(points)), points].T
        terms = np.column_stack([first * second * scale for first, second in combinations_with_replacement(padded, 2)])
        n_terms = terms.shape[1]
        leaf, place = _leaves(points, int(np.log2(max(len(points) / (_SPOTS_PER_TERM * n_terms), 1))))
        surfaces, moments = np.linalg.qr(_by_leaf(leaf, place, terms))
        rotations = []
        while len(moments) > 1:
            rotation, moments = np.linalg.qr(moments.reshape(-1, 2 * n_terms, n_terms), mode="complete")
            rotations.append(np.ascontiguousarray(rotation.mT))
            moments = moments[:, :n_terms]
        return cls(leaf, place, surfaces[leaf, place], rotations, coords.shape[1])

    @property
    def n_leaves(self) -> int:
        """The number of leaves."""
        return 2 ** len(self.rotations)

    def by_leaf(self, columns: FloatArray) -> FloatArray:
        """Spots x columns as leaves x places x columns, filled up with zeros."""
        return _by_leaf(self.leaf, self.place, columns)

    def on_leaves(self, columns: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Leaves x columns x columns, the products of their details; and leaves x terms x columns, their surfaces."""
        by_leaf = self.by_leaf(columns)
        surfaces = self.by_leaf(self.surfaces).mT @ by_leaf
        return by_leaf.mT @ by_leaf - surfaces.mT @ surfaces, surfaces

    def details(self, surfaces: FloatArray) -> FloatArray:
        """From the leaves' surfaces to the details of the other nodes, each as nodes x terms x columns.

        The last two nodes are the curvature and the slope of the whole section's surface. Its mean is left out.
        """
        n_terms, n_columns = surfaces.shape[1:]
        found, smooth = [], surfaces
        for rotation in self.rotations:
            rotated = rotation @ smooth.reshape(-1, 2 * n_terms, n_columns)
            smooth = rotated[:, :n_terms]
            found.append(rotated[:, n_terms:])
        degree = np.repeat([0, 1, 2], [1, self.n_axes, n_terms - 1 - self.n_axes])[:, None]
        return np.concatenate([*found, smooth * (degree == 2), smooth * (degree == 1)])

    def covariances(self, columns: FloatArray) -> FloatArray:
        """Nodes x columns x columns, over each node's spots."""
        by_leaf = self.by_leaf(np.c_[np.ones(len(columns)), columns - columns.mean(axis=0)])
        levels = [by_leaf.mT @ by_leaf]
        for _ in self.rotations:
            levels.append(levels[-1][::2] + levels[-1][1::2])
        moments = np.concatenate([*levels, levels[-1], levels[-1]])
        moments /= moments[:, :1, :1]
        return moments[:, 1:, 1:] - moments[:, 1:, :1] * moments[:, :1, 1:]

    @property
    def level_sizes(self) -> IntArray:
        """The number of nodes at each level."""
        return np.array([self.n_leaves, *map(len, self.rotations), 1, 1])

    @property
    def n_details(self) -> IntArray:
        """The number of details that each node holds."""
        n_terms = self.surfaces.shape[1]
        whole = n_terms - 1 - self.n_axes, self.n_axes
        return np.r_[np.bincount(self.leaf) - n_terms, np.full(self.n_leaves - 1, n_terms), whole]


def _by_leaf(leaf: IntArray, place: IntArray, columns: FloatArray) -> FloatArray:
    padded = np.zeros((leaf.max() + 1, place.max() + 1, columns.shape[1]))
    padded[leaf, place] = columns
    return padded


def _in_own_frame(coords: FloatArray) -> FloatArray:
    """Along the principal axes, and slightly shaken so that no two spots of a lattice tie for a median."""
    centred = coords - coords.mean(axis=0)
    points = centred @ np.linalg.eigh(centred.T @ centred)[1] / np.sqrt((centred**2).mean())
    return points + np.random.default_rng(0).uniform(-1e-7, 1e-7, points.shape)


def _leaves(points: FloatArray, n_halvings: int) -> tuple[IntArray, IntArray]:
    """Each point's leaf, and its place in it."""
    # This tree puts the lower half of a node's points first, by the axis on which they spread most.
    order = KDTree(points, leafsize=len(points) >> n_halvings, balanced_tree=True).indices
    bounds = np.array([0, len(points)])
    for _ in range(n_halvings):
        bounds = np.sort(np.r_[bounds, bounds[:-1] + np.diff(bounds) // 2])
    position = np.empty_like(order)
    position[order] = np.arange(len(points))
    leaf = np.searchsorted(bounds, position, side="right") - 1
    return leaf, position - bounds[leaf]
