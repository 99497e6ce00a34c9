"""Genes that share a pattern."""

import numpy as np
from scipy.cluster import hierarchy
from scipy.sparse.linalg import eigsh
from scipy.spatial.distance import squareform

from svgenes._tools.patches import SharedPatterns
from svgenes._types import FloatArray, IntArray

_MOST_DIRECTIONS = 30
# Up to here, finding all directions is as quick as finding a few.
_FEW_GENES = 300
_ROUNDS = 20


def unit_rows(values: FloatArray) -> FloatArray:
    """Each row, or each matrix of a stack, divided by its length; zeros stay zero."""
    lengths = np.sqrt((values**2).sum(axis=tuple(range(1, values.ndim)), keepdims=True))
    return values / np.where(lengths > 0, lengths, 1)


def pattern_vectors(patterns: SharedPatterns) -> FloatArray:
    """Genes x directions, such that the product of two rows is the correlation of their patterns without the noise.

    Only the directions that genes share between halves are kept, and a gene's pattern outside them shortens its row.
    """
    scale = np.sqrt(2 / np.where(patterns.squares > 0, patterns.squares, 1)).astype(np.float32)
    shared = patterns.products * scale
    shared *= scale[:, None]
    lowest, strength, loadings = _extreme_directions(shared)
    # Noise gives eigenvalues of both signs alike, so the most negative one shows how far it reaches.
    kept = np.flatnonzero(strength > -1.2 * min(lowest, 0))[::-1][:_MOST_DIRECTIONS]
    vectors = loadings[:, kept].astype(float) * np.sqrt(strength[kept])
    noise = np.sqrt(1 / patterns.n_patches)
    return vectors / np.sqrt(np.maximum(np.maximum(np.diag(shared), (vectors**2).sum(axis=1)), 2 * noise))[:, None]


def _extreme_directions(shared: FloatArray) -> tuple[float, FloatArray, FloatArray]:
    """The lowest eigenvalue; the highest ones, ascending; and their vectors."""
    if len(shared) <= _FEW_GENES or not shared.any():
        strength, loadings = np.linalg.eigh(shared.astype(float))
        return strength[0], strength, loadings
    start = np.random.default_rng(0).normal(size=len(shared))
    lowest = eigsh(shared, 1, which="SA", v0=start, tol=1e-3, return_eigenvectors=False)[0]
    return lowest, *eigsh(shared, _MOST_DIRECTIONS, which="LA", v0=start, tol=1e-4)


def find_modules(
    vectors: FloatArray, *, n_modules: int | None, min_genes: int, min_likeness: float
) -> tuple[IntArray, FloatArray]:
    """Each gene's module (largest first; -1 for a stray), and its likeness to the nearest module's other genes."""
    labels, likeness = np.full(len(vectors), -1), np.full(len(vectors), np.nan)
    if len(vectors) < 2 or not vectors.shape[1]:
        return labels, likeness
    distance = np.clip(1 - squareform(vectors @ vectors.T, checks=False), 0, 2)
    tree = hierarchy.linkage(distance, "average")
    labels = _cut(tree, n_modules, min_genes, 1 - min_likeness)
    for _ in range(_ROUNDS):
        if labels.max() < 0:
            break
        joined = labels if n_modules else _without_twins(vectors, labels, min_likeness)
        nearest, likeness = _nearest_module(vectors, joined)
        previous, labels = labels, _largest(np.where(likeness >= min_likeness, nearest, -1), min_genes, n_modules)
        if (labels == previous).all():
            break
    return labels, likeness


def _cut(tree: FloatArray, n_modules: int | None, min_genes: int, height: float) -> IntArray:
    """Cut at ``height``; or, for a given number of modules, as high as gives that many."""
    heights = [height] if n_modules is None else np.unique(tree[:, 2])[::-1][:500]
    best = np.full(len(tree) + 1, -1)
    for level in heights:
        labels = _largest(hierarchy.fcluster(tree, level, "distance"), min_genes, n_modules)
        best = labels if labels.max() > best.max() else best
        if best.max() + 1 == n_modules:
            break
    return best


def _without_twins(vectors: FloatArray, labels: IntArray, min_likeness: float) -> IntArray:
    """Join modules whose patterns' correlation lies nearer to 1 than to ``min_likeness``.

    Weak genes are far from each other even where they share a pattern, so the tree splits one pattern into many.
    """
    sums = (labels[:, None] == np.arange(labels.max() + 1)).T @ vectors
    if len(sums) < 2:
        return labels
    # Complete linkage, so that a chain of neighbouring layers does not become one module.
    tree = hierarchy.linkage(sums, "complete", "cosine")
    return np.r_[hierarchy.fcluster(tree, (1 - min_likeness) / 2, "distance") - 1, -1][labels]


def _largest(labels: IntArray, min_genes: int, n_modules: int | None) -> IntArray:
    """Number the groups that are large enough by size; the rest become -1."""
    sizes = np.bincount(labels + 1)[1:]
    order = np.argsort(-sizes, kind="stable")
    order = order[sizes[order] >= min_genes][:n_modules]
    numbers = np.full(len(sizes) + 1, -1)
    numbers[order] = np.arange(len(order))
    return numbers[labels]


def _nearest_module(vectors: FloatArray, labels: IntArray) -> tuple[IntArray, FloatArray]:
    member = labels[:, None] == np.arange(labels.max() + 1)
    sums = member.T @ vectors
    products, own = vectors @ sums.T, (vectors**2).sum(axis=1, keepdims=True)
    # A gene is left out of its own module, or small modules would hold on to whatever they began with.
    lengths = np.sqrt(np.maximum((sums**2).sum(axis=1) - member * (2 * products - own), 1e-12))
    likeness = (products - member * own) / lengths
    return likeness.argmax(axis=1), likeness.max(axis=1)
