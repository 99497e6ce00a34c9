"""One gene's denoised map in one section, and the regions in which it is high or low."""

from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.sparse.csgraph import connected_components

from svgenes._space.graphs import edge_lengths, keep_edges, knn_graph, row_normalised, undirected
from svgenes._space.order import snapped
from svgenes._space.pooling import Pools
from svgenes._tools.partitions import posterior, random_trees, scan
from svgenes._tools.spot_noise import N_LEVELS, CountNoise, EvenNoise, Noise
from svgenes._types import FloatArray, Graph, IntArray

_LEAST_REGION = 3
# The most that one site may be in doubt, in multiples of alpha. A large, sure region would pay for any edge or speck.
_MOST_DOUBT = 5
_SIDES = (1, -1)
_ROUNDS = 3
_PRIOR_PIECES = 0.5
_ENCLOSED = 0.7
_SHARPENING = 1.8
_SCANNED_TREES = 6
_SCANNED_FOLDS = (1.3, 2.5, 8)
# What one site may add to a log likelihood ratio: a few extreme cells make no region, whatever the noise's tail.
_MOST_EVIDENCE = 4
# Once a gene is known to have a pattern, a region needs only this much evidence.
_LEAST_SUPPORT = -3.0


@dataclass(frozen=True, eq=False)
class Ground:
    """What the genes of one section share. A *site* is a spot, or in a large section a few neighbouring ones."""

    sites: Pools
    #: Per site: the sum of its spots' depths.
    exposure: FloatArray
    is_counts: bool
    #: Joins the sites that touch.
    graph: Graph
    #: Averages each site's nearest other sites.
    nearby: Graph
    trees: IntArray

    @classmethod
    def of(cls, coords: FloatArray, depth: FloatArray, *, is_counts: bool, seed: int = 0) -> "Ground":
        """Prepare a section of at least two spots. Levels will be those of a spot whose ``depth`` is 1."""
        sites = Pools.of(coords)
        places = snapped(sites.centres(coords))
        nearest = knn_graph(places, 3 * coords.shape[1])
        lengths = edge_lengths(places, nearest)
        graph = undirected(keep_edges(nearest, lengths <= 4 * np.quantile(lengths, 0.75)))
        # Where there are many sites, the edges of regions hold a smaller share of them.
        trees = random_trees(places, int(np.clip(2**19 // len(places), 9, 48)), np.random.default_rng(seed))
        return cls(sites, sites.sums(depth), is_counts, graph, row_normalised(nearest), trees)


@dataclass(frozen=True, eq=False)
class Located:
    """One gene in one section."""

    #: Per site: the denoised level.
    fitted: FloatArray
    #: The mean level of the middle half of the tissue.
    typical: float
    #: Per site: 1 in a high region, -1 in a low one, else 0.
    calls: IntArray
    #: Per site: its region, counted from 0, or -1.
    regions: IntArray
    #: Per site in a region: the probability that its call is wrong.
    doubt: FloatArray


def locate_gene(ground: Ground, values: FloatArray, *, alpha: float, min_fold: float) -> Located:
    """Denoise the sums of a gene's values by site, and call its regions."""
    calls, regions, doubt = np.zeros(len(values), np.int8), np.full(len(values), -1), np.ones(len(values))
    rates = values / ground.exposure
    if np.ptp(rates) <= 1e-9 * np.abs(rates).max():
        return Located(rates, rates[0], calls, regions, doubt)
    mean = values.sum() / ground.exposure.sum()
    flat = (CountNoise.of if ground.is_counts else EvenNoise)(values, ground.exposure).around(mean)
    noise, typical, (fitted, *chances) = _fit(ground, flat, min_fold)
    chances = [_settled(ground, chance) for chance in chances]
    surest = [_surest(chance, alpha) for chance in chances]
    if max(map(len, surest)) < _LEAST_REGION or not _is_patterned(ground, flat, mean, alpha):
        return Located(fitted, typical, calls, regions, doubt)
    for side, chance, sites, halfway in zip(_SIDES, chances, surest, _limits(noise, typical, np.sqrt(min_fold))):
        if len(sites) < _LEAST_REGION:
            continue
        support = _evidence(ground, noise, halfway, side)
        labels = connected_components(ground.graph[sites][:, sites], directed=False)[1]
        is_supported = np.bincount(labels, support[sites] > _LEAST_SUPPORT) > 0
        is_kept = is_supported & (np.bincount(labels) >= _LEAST_REGION)
        found, labels = sites[is_kept[labels]], labels[is_kept[labels]]
        regions[found] = regions.max() + np.cumsum(is_kept)[labels]
        calls[found], doubt[found] = side, 1 - chance[found]
    return Located(fitted, typical, calls, regions, doubt)


def _fit(ground: Ground, noise: Noise, min_fold: float) -> tuple[Noise, float, FloatArray]:
    """The noise, the typical level, and each site's level and its chances of being high and low.

    The first round takes all variation for noise. Each further one learns the noise and the levels from the last.
    """
    values, exposure, nearby = noise.values, ground.exposure, ground.nearby
    typical = values.sum() / exposure.sum()
    local = (values + 2 * (nearby @ values)) / (exposure + 2 * (nearby @ exposure))
    prior = np.full(N_LEVELS, 1 / N_LEVELS)

    def means_and_pieces(trees: IntArray) -> tuple[FloatArray, FloatArray]:
        levels = noise.levels(typical, local.min(), local.max())
        high, low = _limits(noise, typical, min_fold)
        return posterior(trees, noise.log_likelihood(levels), prior, np.array([levels, levels > high, levels < low]))

    for trees in np.array_split(ground.trees[: max(len(ground.trees) // 3, _ROUNDS)], _ROUNDS):
        (fitted, _, _), pieces = means_and_pieces(trees)
        prior = (pieces + _PRIOR_PIECES) / (pieces + _PRIOR_PIECES).sum()
        # From the neighbours, so that a single extreme spot stays noise.
        noise = noise.around(nearby @ fitted)
        quarter = len(fitted) // 4
        typical = noise.typical(np.sort(fitted)[quarter : len(fitted) - quarter].mean())
    return noise, typical, means_and_pieces(ground.trees)[0]


def _settled(ground: Ground, chance: FloatArray) -> FloatArray:
    """From the trees' average, each site's chance of lying in a region."""
    # A region is a place: a cell of another type, which lacks the gene, is in it all the same.
    around = ground.nearby @ chance
    chance = np.where(around > _ENCLOSED, np.maximum(chance, around), chance).clip(0, 1)
    # An average of probabilities is less sure than it should be; benchmarks/locate.py checks this correction.
    odds = chance**_SHARPENING
    return odds / (odds + (1 - chance) ** _SHARPENING)


def _limits(noise: Noise, typical: float, fold: float) -> tuple[float, float]:
    """Where high and low begin: beyond both the typical level and the mean.

    Against the mean alone, all that lies outside a strong focus would be low. Against the typical level alone, the
    faint halo around it would be high.
    """
    mean = noise.values.sum() / noise.exposure.sum()
    return noise.shifted(max(typical, mean), fold, 1), noise.shifted(min(typical, mean), fold, -1)


def _surest(chance: FloatArray, alpha: float) -> IntArray:
    """The most sites among which the expected share of errors is ``alpha``."""
    sites = np.flatnonzero(chance > max(1 - _MOST_DOUBT * alpha, 0.5))
    doubts = np.sort(1 - chance[sites])
    n_kept = (np.cumsum(doubts) <= alpha * np.arange(1, len(sites) + 1)).sum()
    return sites[1 - chance[sites] <= doubts[n_kept - 1]] if n_kept else sites[:0]


def _evidence(ground: Ground, noise: Noise, level: float, side: int) -> FloatArray:
    """Per site, the evidence that a patch around it lies beyond ``level``; see :func:`scan`."""
    logs = noise.log_likelihood(np.array([noise.shifted(level, fold, side) for fold in (1, *_SCANNED_FOLDS)]))
    return scan(ground.trees[:_SCANNED_TREES], np.minimum(logs[1:] - logs[0], _MOST_EVIDENCE))


def _is_patterned(ground: Ground, flat: Noise, mean: float, alpha: float) -> bool:
    """Whether the gene is anything but flat, with all its variation as noise.

    Moran's I of residuals that are cut back finds fine or winding patterns, and the scans find a single focus.
    """
    residuals = flat.residuals(mean)
    residuals = np.minimum(residuals, np.quantile(residuals[residuals > 0], 0.9))
    residuals -= residuals.mean()
    products, squares = residuals @ (ground.graph @ residuals), residuals**2
    # The normal tail is too light for sparse genes, so it gets only a little of alpha.
    if products > -special.ndtri(alpha / 50) * np.sqrt(2 * squares @ (ground.graph @ squares)):
        return True
    return any(_evidence(ground, flat, mean, side).max() > np.log(4 / alpha) for side in _SIDES)
