"""A depth for each spot that spatial genes cannot distort.

Strong spatial genes shift the spots' totals, against which every flat gene looks like their mirror image. Depth is
therefore summed over reference genes: those whose share of the counts is steadiest between patches of tissue.
"""

import numpy as np

from svgenes._types import BoolArray, FloatArray, IntArray

#: The typical gene is judged among this many of the most abundant, where counting noise hides least.
_ABUNDANT_GENES = 2000
_LEAST_VOTING_COUNT = 10
_ROUNDS = 4
_ENOUGH_PER_SPOT = 20
_COUNTS_PER_WINDOW = 200
_TABLE_SIZE = 2**19


def patch_labels(order: IntArray, n_genes: int, n_values: int) -> IntArray:
    """Each spot's patch. Patches are equal runs of ``order``, few enough for a typical gene to have values in each."""
    n_spots = len(order)
    affordable = max(_TABLE_SIZE, n_values // 8) / n_genes
    n_patches = int(np.clip(min(n_spots / 6, max(min(n_values / n_genes / 4, affordable), 32)), 2, 1024))
    labels = np.empty(n_spots, np.int32)
    labels[order] = np.arange(n_spots) * n_patches // n_spots
    return labels


def reference_genes(counts: FloatArray, n_spots: int, *, is_whole: bool) -> BoolArray:
    """Choose among genes x patches of counts. Each gene has one vote on the patches' depth, however abundant it is."""
    counts = counts if is_whole else counts / _noise_unit(counts)
    totals, squares, df = counts.sum(axis=1), counts * counts, counts.shape[1] - 1
    voting = totals >= min(_LEAST_VOTING_COUNT, np.median(totals))
    votes = np.minimum(np.median(totals[voting]) / totals, 1)
    abundant = voting & (totals >= np.sort(totals)[-_ABUNDANT_GENES:][0])
    steady = np.ones(len(totals), bool)
    for _ in range(_ROUNDS):
        weights = votes * steady
        share = weights @ counts + 0.5
        noise = 1 / totals + (weights * weights) @ totals / share.sum() ** 2
        share /= share.sum()
        # The variance of a gene's relative level between patches, less that of counting, and its standard error.
        variance, error = squares @ (1 / share) / totals**2 - 1 - df * noise, np.sqrt(2 * df) * noise
        typical = np.median(variance[abundant])
        if (rare := voting & ~abundant).any():
            # Most abundant genes may be spatial. The rare ones are noisy, but their mean is not.
            precision = error[rare] ** -2.0
            typical = min(typical, np.average(variance[rare], weights=precision) + 2 * precision.sum() ** -0.5)
        was_rejected, steady = ~steady, variance - 2 * error <= max(typical, 0)
        steady &= ~_lean_with(counts, (votes * was_rejected) @ counts / share, share, noise, steady)
    return _best_known(totals, variance + error, steady, min(len(totals), _ABUNDANT_GENES) // 2, n_spots)


def _noise_unit(counts: FloatArray) -> float:
    """The amount that is as noisy as one count, in the steadier genes."""
    share = (counts / counts.sum(axis=1, keepdims=True)).mean(axis=0) + 1e-12
    expected = np.outer(counts.sum(axis=1), share)
    return float(np.quantile(((counts - expected) ** 2 / expected).mean(axis=1), 0.25)) or 1.0


def _lean_with(
    counts: FloatArray, pattern: FloatArray, share: FloatArray, noise: FloatArray, steady: BoolArray
) -> BoolArray:
    """The genes that follow the rejected genes' mean pattern. Each is too weak to fail alone, but they would add up."""
    pattern = pattern - share @ pattern
    if (spread := np.sqrt(share @ pattern**2)) == 0:
        return np.zeros(len(counts), bool)
    slope = counts @ (pattern / spread) / counts.sum(axis=1)
    excess = np.abs(slope - np.median(slope[steady])) - 2 * np.sqrt(noise)
    return excess > max(np.quantile(excess[steady], 0.9), 0)


def _best_known(totals: FloatArray, doubt: FloatArray, steady: BoolArray, least: int, n_spots: int) -> BoolArray:
    """The steady genes that are most surely so, and more of them while the spots would hold few counts."""
    ranked = np.flatnonzero(steady)[np.argsort(doubt[steady], kind="stable")]
    last = max(least - 1, int(np.searchsorted(np.cumsum(totals[ranked]), _ENOUGH_PER_SPOT * n_spots)))
    return steady & (doubt <= doubt[ranked[min(last, len(ranked) - 1)]])


def denoised(reference: FloatArray, totals: FloatArray, order: IntArray) -> FloatArray:
    """The reference counts with less counting noise, so that a spot's values can be divided by them.

    The reference's share of a spot's total is shrunk towards its share in the spots around, as far as the spots agree.
    """
    own, whole = np.minimum(reference, totals)[order], totals[order]
    overall = own.sum() / whole.sum()
    if not 0 < overall < 1:
        return totals
    reach = int(np.clip(_COUNTS_PER_WINDOW / 2 / own.mean(), 4, len(own)))
    around = _window_sums(whole, reach)
    departure = _window_sums(own, reach) / around - overall
    counting_noise = overall * (1 - overall) * np.mean(1 / around)
    local = overall + departure * (1 - counting_noise / max(np.mean(departure**2), 1.01 * counting_noise))
    binomial = whole * local * (1 - local)
    correlation = (np.sum((own - whole * local) ** 2) - binomial.sum()) / (binomial @ whole)
    prior_counts = 1 / np.clip(correlation, 1e-9, 0.5) - 1
    smooth = np.empty(len(own))
    smooth[order] = whole * (own + prior_counts * local) / (whole + prior_counts)
    return smooth


def _window_sums(values: FloatArray, reach: int) -> FloatArray:
    running = np.pad(np.cumsum(np.r_[0, values]), reach, "edge")
    return running[2 * reach + 1 :] - running[: len(values)]


def distortion(depth: FloatArray, reference: FloatArray) -> float:
    """The variance, at the least, of the pattern that a flat gene would seem to have if divided by ``depth``."""
    differences = depth / depth.mean() - reference / reference.mean()
    found = 0.0
    for length in {4, max(len(depth) // 32, 4)}:  # Runs of neighbours, and large regions.
        starts = np.arange(0, len(depth), length)
        squares = np.add.reduceat(differences**2, starts)
        shared = np.add.reduceat(differences, starts) ** 2 - squares
        found = max(found, (shared.sum() - 3 * np.sqrt(2 * squares @ squares)) / (len(depth) * (length - 1)))
    return found
