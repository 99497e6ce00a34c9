"""MULTILAYER."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._space.lattice import Lattice, find_lattice
from svgenes._space.regions import EARLIER_PIXELS, label_regions
from svgenes._stats.blocks import dense_genes, with_values
from svgenes._types import Array, Block, BoolArray, Columns, FloatArray, IntArray
from svgenes.methods import Genes, Info, Method, Section, ShuffledStatistic, register
from svgenes.methods.kernel_free._sites import describe_lattice, on_sites, shuffled_on_sites
from svgenes.methods.kernel_free._spot_ranks import SpotRanks, ranks_within_spots

_EARLIER_HEXAGONS = ((0, -2), (-1, -1), (1, -1))
_SHARES = np.array([0.005, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5])


@dataclass(frozen=True, eq=False)
class _Quantiles:
    ranks: SpotRanks
    #: The normalised count of each run of ``ranks``, and of each spot's zeros.
    levels: FloatArray
    zero_levels: FloatArray


@dataclass(frozen=True, eq=False)
class _State:
    section: Section
    lattice: Lattice
    earlier: IntArray
    quantiles: _Quantiles | None
    #: For each of ``_SHARES``, a size that the largest patch rarely reaches if that share of sites is up at random.
    chance_sizes: FloatArray


@register
@dataclass(frozen=True, kw_only=True)
class Multilayer(Method):
    r"""MULTILAYER: how large is the largest patch of spots in which a gene is raised?

    Counts plus one are quantile-normalised across spots to :math:`Q`. A spot is *up* where
    :math:`L = \log_2(Q / \bar Q)` reaches a threshold, and touching up spots form a patch.

    ``score`` is the size of the largest patch, plus a fraction that grows with the patch's mean :math:`L`, which is
    ``effect``.

    Parameters
    ----------
    min_log2fc
        The threshold on :math:`L`.
    min_size
        The fewest spots that make a patch a pattern. Without ``n_perms``, a gene is significant if it has a pattern
        that is also far larger than its up spots would form by chance.
    spots_per_bin
        Pool about this many spots into each bin. By default scattered cells are pooled by four, and an array is not.
    """

    min_log2fc: float = 1.0
    min_size: int = 10
    spots_per_bin: float | None = None

    info: ClassVar[Info] = Info(
        key="multilayer",
        name="MULTILAYER",
        family="kernel-free",
        test="ranking only",
        null="With n_perms: normalised counts are independent of position",
        citation="Moehlin et al. (2021), Cell Systems",
        effect="Mean log2 fold change of the largest patch over the section's mean",
        pvalues=False,
        needs_counts=True,
        lattice=True,
        three_d=False,
        rotation_invariant=False,
    )

    def __post_init__(self) -> None:
        self.require_number("min_log2fc")
        self.require_number("min_size", whole=True)
        self.require_number("spots_per_bin")

    def survey(self, section: Section, genes: Genes) -> _Quantiles | None:
        if (ranks := ranks_within_spots(section, genes)) is None:
            return None
        rises = np.where(ranks.counts > 0, np.diff(ranks.counts, prepend=0), 0)
        rank_means = np.bincount(ranks.starts, rises, ranks.n_genes).cumsum() / section.n_spots
        # Equal counts share the mean of their ranks' values.
        sums = np.r_[0, rank_means.cumsum()]
        levels = (sums[ranks.ends] - sums[ranks.starts]) / np.maximum(ranks.ends - ranks.starts, 1)
        return _Quantiles(ranks, levels, levels[ranks.zero_runs])

    def prepare(self, section: Section, survey: _Quantiles | None) -> _State:
        return replace(section.once("lattice", lambda: self._geometry(section)), section=section, quantiles=survey)

    def _geometry(self, section: Section) -> _State:
        lattice = find_lattice(section.coords, section.array_positions, spots_per_bin=self.spots_per_bin)
        earlier = lattice.neighbors(_EARLIER_HEXAGONS if lattice.kind == "hexagonal" else EARLIER_PIXELS)
        chance_sizes = np.empty(len(_SHARES))
        draws = np.random.default_rng(section.seed).random((32, lattice.n_sites)) + 1
        for index, share in enumerate(_SHARES):
            sizes = _largest_patches(draws < 1 + share, draws, earlier, 1)[0]
            chance_sizes[index] = 1 + sizes.mean() + 6 * sizes.std()
        return _State(section, lattice, earlier, None, chance_sizes)

    def _normalised(self, state: _State, block: Block) -> FloatArray:
        if (quantiles := state.quantiles) is None:
            return dense_genes(state.section.normalised(block, log=False))
        above_zero = quantiles.levels[quantiles.ranks.runs_of(block)] - quantiles.zero_levels[block.indices]
        return dense_genes(with_values(block, above_zero)) + quantiles.zero_levels

    def _patches(self, state: _State, totals: FloatArray) -> Columns:
        folds = (totals + 1) / (totals.mean(axis=1, keepdims=True) + 1)
        up = folds >= 2**self.min_log2fc
        largest, n_patterns, level = _largest_patches(up, folds, state.earlier, self.min_size)
        highest, n_up = np.log2(folds.max(axis=1)), up.sum(axis=1)
        return {
            # A gene without a patch is ordered by how near it comes to one.
            "score": largest + 1 - 2 ** -np.where(largest > 0, level, highest),
            "effect": level,
            "selected": (n_patterns > 0) & (largest > np.interp(n_up / up.shape[1], _SHARES, state.chance_sizes)),
            "largest_pattern": np.where(n_patterns > 0, largest, 0),
            "n_patterns": n_patterns,
            "n_up": n_up,
            "n_down": (folds <= 2**-self.min_log2fc).sum(axis=1),
            "max_log2fc": highest,
        }

    def score(self, state: _State, block: Block) -> Columns:
        return self._patches(state, on_sites(state.lattice, self._normalised(state, block)))

    def shuffled(self, state: _State, block: Block) -> ShuffledStatistic:
        values = self._normalised(state, block)
        return shuffled_on_sites(state.lattice, values, lambda totals: np.log1p(self._patches(state, totals)["score"]))

    def describe(self, state: _State) -> dict[str, str | float | Array]:
        return describe_lattice(state.lattice)


@kernel
def _largest_patches(up: BoolArray, folds: FloatArray, earlier: IntArray, min_size: int) -> FloatArray:
    """Per gene: the largest patch's size, the number of patterns, and that patch's mean log2 fold change."""
    n_genes, n_sites = up.shape
    found = np.zeros((3, n_genes))
    labels, sizes, sums = np.empty(n_sites, np.int32), np.empty(n_sites, np.int32), np.empty(n_sites)
    for gene in range(n_genes):
        label_regions(up[gene], earlier, labels, sizes)
        largest = 0
        for site in range(n_sites):
            sums[site] = 0
            largest = max(largest, sizes[site])
            found[1, gene] += sizes[site] >= min_size
        found[0, gene] = largest
        for site in range(n_sites):
            if up[gene, site] and sizes[labels[site]] == largest:
                sums[labels[site]] += np.log2(folds[gene, site]) / largest
                found[2, gene] = max(found[2, gene], sums[labels[site]])
    return found
