"""The molecules that segmentation gave to the wrong cell: how many, from which type, and of which genes."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from svgenes._space.order import snapped
from svgenes._types import Block, BoolArray, FloatArray, IntArray
from svgenes.methods import Section
from svgenes.methods.cell_type._census import Census, Pools
from svgenes.methods.cell_type._hidden import HiddenSource, hidden_sources
from svgenes.methods.cell_type._leak import RINGS, Leak, Sampled
from svgenes.methods.cell_type._unmixing import Unmixing, most_directions

#: What the fit expects before it sees the counts: the rate of spill-over, and the spread in the share of a cell's
#: counts that come from a type that is never near.
_USUAL_RATE, _FAR_SPREAD = 0.15, 0.002
_LEAST_CELLS = 20
#: Of a gene's counts in a type's cells, the most that may be foreign; less if it marks another type.
_MOST_FOREIGN, _MOST_FOREIGN_OF_MARKER = 0.6, 0.25
#: A gene marks the type in which its level is this many times the usual. Where the panel is too small to take out every
#: type's profile, the molecules of weaker markers remain too.
_MARKER_RATIO, _UNRESOLVED_MARKER_RATIO = 6, 2.5


@dataclass(frozen=True, eq=False)
class Sources:
    """Gives any gene's level in each source of molecules, as a weighted sum of its counts."""

    patches: Pools
    #: Each type's molecules.
    totals: FloatArray
    #: See ``Leak.mixing``.
    mixing: FloatArray
    hidden: list[HiddenSource]
    marker_ratio: float

    @property
    def hidden_amounts(self) -> FloatArray:
        """Types x hidden sources."""
        return np.reshape([source.amounts for source in self.hidden], (-1, len(self.totals))).T

    def levels(self, block: Block) -> "Levels":
        """Of a block of genes."""
        return self.levels_from(self.patches.sums(block))

    def levels_from(self, patch_counts: FloatArray) -> "Levels":
        """From patches x genes."""
        observed = np.add.reduceat(patch_counts, self.patches.starts[:-1]).T / self.totals
        hidden = np.reshape([source.level(patch_counts) for source in self.hidden], (-1, len(observed))).T
        return Levels(self, observed, hidden)


@dataclass(frozen=True, eq=False)
class Levels:
    """Some genes' counts per molecule."""

    sources: Sources
    #: Genes x types, foreign molecules included; and genes x hidden sources, what a unit of each adds.
    observed: FloatArray
    hidden: FloatArray

    @property
    def pure(self) -> FloatArray:
        """Genes x types: what each would hold without its labelled neighbours' molecules."""
        return np.maximum(np.linalg.solve(self.sources.mixing, self.observed.T).T, 0)

    @property
    def foreign_share(self) -> FloatArray:
        """Genes x types; NaN where a type has no count."""
        own = self.pure * self.sources.mixing.diagonal() - np.maximum(self.hidden, 0) @ self.sources.hidden_amounts.T
        return np.clip(1 - own / np.where(self.observed > 0, self.observed, np.nan), 0, 1)

    @property
    def is_own(self) -> BoolArray:
        """Genes x types. The share is an estimate for all genes at once, so less of it rules out another's marker."""
        share, is_known = self.foreign_share, np.diff(self.sources.patches.starts) > 1
        known = self.observed[:, is_known] if is_known.any() else self.observed
        highest, usual = known.max(axis=1, keepdims=True), np.median(known, axis=1, keepdims=True)
        marks_another = highest > self.sources.marker_ratio * np.maximum(self.observed, usual)
        return share <= np.where(marks_another, _MOST_FOREIGN_OF_MARKER, _MOST_FOREIGN)

    @property
    def shares_by_source(self) -> FloatArray:
        """Genes x types x other types: the share of a gene's counts in a type that each made."""
        mixing = self.sources.mixing
        return (mixing - np.diag(mixing.diagonal())) * self.pure[:, None] / (self.observed[:, :, None] + 1e-300)

    def departures(self, type_: int) -> FloatArray:
        """Genes x (types, hidden sources): the change when one of the type's molecules is replaced."""
        return np.c_[self.observed - self.observed[:, [type_]], self.hidden]


@dataclass(frozen=True, eq=False)
class Spillover:
    """What is known of a section's foreign molecules."""

    sources: Sources
    leak: Leak
    #: Of the types that have enough cells and counts.
    unmixings: dict[int, Unmixing]
    tree: KDTree

    @classmethod
    def of(cls, section: Section, types: IntArray, census: Census) -> "Spillover":
        tree, spans = KDTree(snapped(section.turned[0]), balanced_tree=False), census.patches.spans
        type_totals = np.bincount(types, census.totals) + 1e-12
        is_resolved = len(spans) - 1 <= most_directions(census.patch_counts.shape[1])
        marker_ratio = _MARKER_RATIO if is_resolved else _UNRESOLVED_MARKER_RATIO
        sources = Sources(census.patches, type_totals, np.eye(len(spans)), [], marker_ratio)
        neighbors = {
            type_: nearest(tree, sample, min(len(RINGS), section.n_spots - 1), section.n_jobs)
            for type_, (sample, counts) in enumerate(zip(census.sample, census.sample_counts))
            if len(sample) >= _LEAST_CELLS and counts.any()
        }
        neighbor_types = {type_: types[near] for type_, near in neighbors.items()}
        spreads = {type_: _spread(near, len(spans)) for type_, near in neighbor_types.items()}
        unmixings = _unmixings(census, sources, spreads)
        if not unmixings:
            return cls(sources, Leak.none(len(spans)), unmixings, tree)
        profiles = sources.levels_from(census.patch_counts).observed
        if hidden := hidden_sources(census, unmixings, profiles, neighbor_types):
            sources = replace(sources, hidden=hidden)
            unmixings = _unmixings(census, sources, spreads)

        samples, mean_totals = {}, type_totals / np.bincount(types)
        for type_, unmixing in unmixings.items():
            totals, near = census.totals[census.sample[type_]], neighbors[type_]
            excess = census.sample_counts[type_] - np.outer(totals, profiles[:, type_]).astype(np.float32)
            depth = (census.totals[near] / mean_totals[types[near]]).mean(axis=1)
            samples[type_] = Sampled(excess, unmixing.weights, totals, types[near], np.maximum(depth, 0.1))
        leak = Leak.of(samples, profiles, mean_totals)
        return cls(replace(sources, mixing=leak.mixing), leak, unmixings, tree)

    def shares(self, census: Census) -> FloatArray:
        """Types x (types, hidden sources): the share of a type's molecules that each made."""
        sources = self.sources
        hidden = sources.hidden_amounts * np.maximum(sources.levels_from(census.patch_counts).hidden, 0).sum(axis=0)
        return np.c_[sources.mixing - np.diag(hidden.sum(axis=1)), hidden]


def nearest(tree: KDTree, cells: IntArray, count: int, n_jobs: int) -> IntArray:
    """These cells x their nearest other cells."""
    return tree.query(tree.data[cells], range(2, count + 2), workers=n_jobs)[1].astype(np.int32)


def _spread(neighbor_types: IntArray, n_types: int) -> FloatArray:
    """Per source, how far its share of a cell's counts may vary."""
    same = (neighbor_types[:, :6, None] == neighbor_types[:, None, :6]).sum(axis=2)
    squares = np.bincount(neighbor_types[:, :6].ravel(), same.ravel(), n_types) / (same.size * same.shape[1])
    return _USUAL_RATE * np.sqrt(squares) + _FAR_SPREAD


def _unmixings(census: Census, sources: Sources, spreads: dict[int, FloatArray]) -> dict[int, Unmixing]:
    levels, unmixings = sources.levels_from(census.patch_counts), {}
    for type_, span in enumerate(census.patches.spans):
        if type_ in spreads:
            spread = np.r_[spreads[type_], [source.receives[type_] for source in sources.hidden]]
            own, departures = levels.observed[:, type_], levels.departures(type_)
            unmixings[type_] = Unmixing.of(census.patch_counts[span], own, departures, spread)
    return unmixings
