"""Labelling sections from annotated ones, and finding the regions that those lack."""

from collections.abc import Sequence

import numpy as np

from svgenes._tools.alignment import Baseline
from svgenes._tools.embedding import Embedding, profiles
from svgenes._tools.mixture import Mixture, kmeans
from svgenes._tools.neighborhoods import Neighborhoods, at_all_spots
from svgenes._tools.sharpening import sharpened
from svgenes._types import BoolArray, FloatArray, IntArray

_STEPS = (0, 0.5, 1, 2, 4)
_COMPRESSION, _FLOOR = 0.5, 0.015
_GROUP_STEPS, _NODES_PER_GROUP, _MOST_GROUPS = 3, 50, 25
_LEAST_SHARE, _COHERENT = 0.05, 0.75
_LEAST_FOLD, _LEAST_Z, _LEAST_MARKERS = 1.5, 3, 3


def transferred_labels(
    known: Sequence[Neighborhoods], labels: Sequence[IntArray], unknown: Sequence[Neighborhoods], n_labels: int
) -> tuple[IntArray, FloatArray]:
    """Each unknown spot's label and its probability; ``n_labels`` and 0 in a region that the known sections lack."""
    sections, rng = [*known, *unknown], np.random.default_rng(known[0].section.seed)
    embedding = Embedding.of(sections)
    scores, ends = embedding.scores(sections), np.cumsum([len(each) for each in sections])[:-1]
    given = np.vstack([each.at_nodes(np.eye(n_labels, dtype="f4")[own]) for each, own in zip(known, labels)])
    fits = (_discriminated(profiles(sections, scores, n_steps, _COMPRESSION), given) for n_steps in _STEPS)
    # Broad regions are told apart best after much smoothing, and scattered cell types after none.
    found = max(fits, key=lambda fit: given[np.arange(len(given)), fit[: len(given)].argmax(axis=1)].sum())
    shares = np.split(np.vstack([given, found[len(given) :]]), ends)

    groups = [_groups(points, rng) for points in np.split(profiles(sections, scores, _GROUP_STEPS, _COMPRESSION), ends)]
    parts = list(zip(sections, embedding.baselines, groups, shares))
    ceilings = np.max([_ceilings(*part) for part in parts[: len(known)]], axis=0)
    is_new = np.concatenate([_has_own_markers(*part, ceilings) @ part[2] for part in parts[len(known) :]])
    found = np.c_[found[len(given) :], 2 * is_new]
    # Scattered labels have no borders to sharpen.
    n_agreeing = sum((own * (each.mean @ own)).sum() for each, own in zip(known, shares))
    chosen = sharpened(unknown, scores[len(known) :], found) if n_agreeing > _COHERENT * len(given) else found.copy()
    found[:, -1] = 0
    chosen, found = np.hsplit(at_all_spots(unknown, np.c_[chosen, found]), 2)
    codes = chosen.argmax(axis=1)
    return codes, found[np.arange(len(codes)), codes]


def _discriminated(points: FloatArray, given: FloatArray) -> FloatArray:
    """Points x labels by linear discriminant analysis, trained on the first points, whose labels are given."""
    floor = _FLOOR * min(10 / given.shape[1], 1) * float(points.var(axis=0).sum()) + 1e-12
    return Mixture.of(points[: len(given)], given.T, floor).shares(points).T


def _groups(points: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Groups x nodes: similar nodes, enough of them to measure single genes."""
    members = kmeans(points, int(np.clip(len(points) // _NODES_PER_GROUP, 4, _MOST_GROUPS)), rng)
    return members[members.any(axis=1)]


def _ceilings(section: Neighborhoods, baseline: Baseline, members: FloatArray, shares: FloatArray) -> FloatArray:
    """Labels x genes: the highest level, against the baseline, of the label and of any group that holds some of it."""
    members = np.vstack([members, shares.T[shares.any(axis=0)]])
    levels = baseline.unshifted(members @ section.values[:] / (members @ section.depth)[:, None])
    holds = members @ shares > _LEAST_SHARE * members.sum(axis=1, keepdims=True)
    return np.array([levels[rows].max(axis=0, initial=-np.inf) for rows in holds.T])


def _has_own_markers(
    section: Neighborhoods, baseline: Baseline, members: FloatArray, shares: FloatArray, ceilings: FloatArray
) -> BoolArray:
    """For each group, whether several genes are clearly higher than anywhere in the labels that it was given."""
    sizes, depth = members.sum(axis=1, keepdims=True), (members @ section.depth)[:, None]
    values = section.values[:]
    sums = members @ values
    errors = np.sqrt(np.maximum(members @ values.power(2) - sums**2 / sizes, 0))
    lowest = baseline.unshifted(np.maximum(sums - _LEAST_Z * errors, 0 if baseline.is_counts else -np.inf) / depth)
    given = members @ shares
    limits = np.array([ceilings[row >= _LEAST_SHARE * row.max()].max(axis=0) for row in given])
    if baseline.is_counts:
        is_marker = (np.expm1(lowest) > _LEAST_FOLD * np.expm1(limits)) & (sums > _LEAST_Z**2)
    else:
        is_marker = lowest > limits + np.log(_LEAST_FOLD) * np.median(errors / np.sqrt(sizes), axis=0)
    n_markers = is_marker.sum(axis=1)
    # A poorly corrected batch effect gives every group some.
    return (n_markers >= _LEAST_MARKERS + 2 * np.quantile(n_markers, 0.25)) & (sizes.ravel() >= 5)
