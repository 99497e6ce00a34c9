"""Testing clusters that were made from the same counts, without making markers out of noise.

Clustering gathers spots whose noise happens to agree, so a test of those spots finds the noise again. The counts are
therefore split by position: half of the spots keep their clusters and are not tested, and each of the others is tested
under the cluster of its nearest neighbour among them, which its own counts did not choose.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.spatial import KDTree

from svgenes._read.annotations import Labels, column, read_obsm
from svgenes._read.layout import Spots
from svgenes._space.order import snapped, spatial_order
from svgenes._space.representatives import group_centres, thinned
from svgenes._tools.holdout import held_out
from svgenes._types import BoolArray, IntArray

_CLUSTER_NAME = re.compile(r"leiden|louvain|clust|_snn_res|k.?means|phenograph|walktrap", re.IGNORECASE)
_EMBEDDING = re.compile(r"(X_)?(pca|scvi|harmony|pca_harmony|lsi)", re.IGNORECASE)
_SAMPLED_SPOTS = 5000
_LEAST_AGREEMENT = 0.2


def with_clusters_held_out(spots: Spots) -> Spots:
    """The spots to test and their labels, if the domains are a clustering of these counts; else the spots unchanged."""
    labels = spots.domains
    if labels is None or labels.key not in spots.table.obs.columns:
        return spots
    if not (_comes_from_clustering(spots.table, labels, spots.used) or _follows_expression(spots, labels)):
        return spots
    tested, codes = _labels_of_neighbors(spots, labels)
    note = f"obs[{labels.key!r}] is a clustering, so every other spot is tested, under its neighbour's label"
    return replace(spots, used=tested, domains=replace(labels, codes=codes), notes=(*spots.notes, note))


def _labels_of_neighbors(spots: Spots, labels: Labels) -> tuple[BoolArray, IntArray]:
    """Every other spot, and for these the label of the nearest of the rest."""
    tested, codes = np.zeros(len(spots.used), bool), labels.codes.copy()
    for part in spots.parts:
        order = spatial_order(points := snapped(spots.coords_of(part.rows)))
        rows, points = part.rows[order], points[order]
        is_tested = held_out(points)
        nearest = KDTree(points[~is_tested], balanced_tree=False).query(points[is_tested])[1]
        tested[rows], codes[rows[is_tested]] = is_tested, labels.codes[rows[~is_tested]][nearest]
    return tested, codes


def _comes_from_clustering(table: AnnData, labels: Labels, used: BoolArray) -> bool:
    """Whether the labels are a clustering that the table records or names, or were made by naming its clusters."""
    for name in map(str, table.obs.columns):
        entry = table.uns.get(name)
        params = entry.get("params") if isinstance(entry, Mapping) else None
        if _CLUSTER_NAME.search(name) or (isinstance(params, Mapping) and "resolution" in params):
            clusters = pd.factorize(column(table, name, name)[used], use_na_sentinel=False)[0]
            label_of = np.zeros(clusters.max() + 1, labels.codes.dtype)
            label_of[clusters] = labels.codes[used]
            if name == labels.key or (
                2 * len(label_of) < used.sum() and (label_of[clusters] == labels.codes[used]).all()
            ):
                return True
    return False


def _follows_expression(spots: Spots, labels: Labels) -> bool:
    """Whether the table's principal components predict a label better than the neighbours do, unlike a drawn region."""
    name = next(filter(_EMBEDDING.fullmatch, spots.table.obsm), None)
    if name is None:
        return False
    rows = thinned(np.flatnonzero(spots.used), _SAMPLED_SPOTS)
    codes, points = np.unique(labels.codes[rows], return_inverse=True)[1], read_obsm(spots.table, name, name)[0][rows]
    if not codes.any() or not np.isfinite(points).all():
        return False
    by_expression = (KDTree(group_centres(points, codes)).query(points)[1] == codes).mean()
    tested, of_neighbors = _labels_of_neighbors(spots, labels)
    chance = ((np.bincount(codes) / len(codes)) ** 2).sum()
    by_position = (of_neighbors == labels.codes)[tested].mean()
    return by_expression > max(by_position, chance + _LEAST_AGREEMENT * (1 - chance))
