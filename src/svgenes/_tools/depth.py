"""A depth for each spot that spatial genes cannot distort.

Strong spatial genes shift the spots' totals, against which every flat gene looks like their mirror image. Depth is
therefore summed over reference genes: those whose share of the counts is steadiest between patches of tissue.
"""

import numpy as np

from svgenes._types import BoolArray, FloatArray, IntArray

_ABUNDANT_GENES = 2000
#: In real tissue, the depths that abundant and rare genes imply differ by about a tenth.
_GROSS_DISAGREEMENT = 0.2
_FEWEST_COUNTS = 5
_ROUNDS = 3
_APART = 4
_POWER_STEPS = 8
_FLAT_LOADING = 0.015
_LEAST_FLAT_SHARE = 0.4
_CLEARLY_BETTER = 0.7
_ENOUGH_PER_SPOT = 20
_PRECISE_COUNT = 20
_COUNTS_PER_WINDOW = 200
_TABLE_SIZE = 2**19


def patch_labels(order: IntArray, n_genes: int, n_values: int) -> IntArray:
    """Each spot's patch. Patches are equal runs of ``order``, few enough for a typical gene to have values in each."""
    n_spots = len(order)
    affordable = max(_TABLE_SIZE, n_values // 8) / n_genes
    n_patches = int(np.clip(min(n_spots / 6, max(min(n_values / n_genes / 4, affordable), 32)), 2, 1024))
    labels = np.empty(n_spots, np.int32)
    firsts = -(-np.arange(n_patches + 1) * n_spots // n_patches)
    labels[order] = np.repeat(np.arange(n_patches, dtype=np.int32), np.diff(firsts))
    return labels


def reference_genes(counts: FloatArray, n_spots: int, *, is_whole: bool) -> BoolArray:
    """Choose among genes x patches of counts. A gene's vote on the patches' depth is capped, however abundant it is."""
    counts = counts if is_whole else counts / _noise_unit(counts)
    all_totals = counts @ np.ones(counts.shape[1])
    voting = _voters(counts, all_totals)
    totals = all_totals[voting]
    profiles, votes = counts[voting] / totals[:, None], np.minimum(totals, np.median(totals))
    steady, doubt, misfit = _steadiest(profiles, totals, votes, np.ones(len(totals), bool))
    if (at_peak := _at_peak(counts, all_totals, profiles, votes)[voting]).mean() > _LEAST_FLAT_SHARE:
        # Where nearly all genes are spatial, the peak is only one cell type's genes, which agree little better.
        other = _steadiest(profiles, totals, votes, at_peak)
        steady, doubt, _ = other if other[2] < _CLEARLY_BETTER * misfit else (steady, doubt, misfit)
    voting[voting] = _best_known(totals, doubt, steady, n_spots)
    return voting


def _steadiest(
    profiles: FloatArray, totals: FloatArray, votes: FloatArray, allowed: BoolArray
) -> tuple[BoolArray, FloatArray, float]:
    """The allowed genes that depart least from their mean profile, how much each gene might, and how much these do."""
    steady, squares, df = allowed, profiles * profiles, profiles.shape[1] - 1
    last = int(min(len(totals) / 2, 0.9 * allowed.sum()))
    for _ in range(_ROUNDS):
        weights = votes * steady / (votes @ steady)
        share = weights @ profiles + 0.5 / (votes @ steady)
        noise = 1 / totals + weights**2 @ (1 / totals)
        # The variance of a gene's relative level between patches, less that of counting, and its standard error.
        variance, error = squares @ (share.sum() / share) - 1 - df * noise, np.sqrt(2 * df) * noise
        ranked = np.sort(variance[allowed])
        # Where more than half of the genes are spatial, the flat ones still stand apart from them.
        steady = allowed & (variance - 2 * error <= max(min(ranked[last], _APART * ranked[len(ranked) // 5]), 0))
    # A variance below zero is luck, and choosing genes by it would choose their noise.
    return steady, np.maximum(variance, 0) + error, float(np.average(variance[steady], weights=votes[steady] ** 2))


def _voters(counts: FloatArray, totals: FloatArray) -> BoolArray:
    """The abundant genes, in which counting noise hides least; or all, if the rest show those to share a pattern."""
    abundant = totals >= np.sort(totals)[-_ABUNDANT_GENES:][0]
    if (~abundant).sum() < abundant.sum():
        return abundant
    theirs, rest = (abundant / totals) @ counts / abundant.sum(), (~abundant) @ counts + 0.5
    disagreement = rest @ (theirs * rest.sum() / rest - 1) ** 2 / rest.sum() - len(rest) / rest.sum()
    return abundant if disagreement < _GROSS_DISAGREEMENT**2 else totals >= min(_FEWEST_COUNTS, np.median(totals))


def _noise_unit(counts: FloatArray) -> float:
    """The amount that is as noisy as one count, in the steadier genes."""
    share = (counts / counts.sum(axis=1, keepdims=True)).mean(axis=0) + 1e-12
    expected = np.outer(counts.sum(axis=1), share)
    return float(np.quantile(((counts - expected) ** 2 / expected).mean(axis=1), 0.25)) or 1.0


def _at_peak(counts: FloatArray, totals: FloatArray, profiles: FloatArray, votes: FloatArray) -> BoolArray:
    """The genes that follow the tissue's main pattern to the commonest degree.

    Many genes that share a pattern pull the mean profile after them, even if each is too weak to stand out. The flat
    genes still agree with each other, so they are the peak of the genes' loadings, wherever the mean may lie.
    """
    root = np.sqrt(votes @ profiles / votes.sum() + 1e-12)
    departures = profiles / root - root
    # Each gene counts alike, or one strong gene would be the main pattern.
    unit = departures / (np.linalg.norm(departures, axis=1, keepdims=True) + 1e-12)
    pattern = (unit * unit * unit).sum(axis=0)
    for _ in range(_POWER_STEPS):
        pattern = (unit @ pattern) @ unit
        pattern /= np.linalg.norm(pattern) + 1e-300
    loadings = counts @ (pattern / root) / totals
    tried = np.quantile(loadings, np.linspace(0.15, 0.85, 19))
    distances = (loadings - tried[:, None]) / np.sqrt(1 / totals + _FLAT_LOADING**2)
    return np.abs(distances[np.argmax(np.exp(-(distances**2) / 2).sum(axis=1))]) < 2


def _best_known(totals: FloatArray, doubt: FloatArray, steady: BoolArray, n_spots: int) -> BoolArray:
    """Of the steady genes, those that are most surely so, and more while the spots would hold few counts."""
    ranked = np.flatnonzero(steady)[np.argsort(doubt[steady], kind="stable")]
    least = min(len(totals), _ABUNDANT_GENES) // 2
    last = max(least - 1, int(np.searchsorted(np.cumsum(totals[ranked]), _ENOUGH_PER_SPOT * n_spots)))
    return steady & (doubt <= doubt[ranked[min(last, len(ranked) - 1)]])


def denoised(reference: FloatArray, totals: FloatArray, order: IntArray) -> FloatArray:
    """The reference counts with less counting noise, so that a spot's values can be divided by them.

    The reference's share of a spot's total is shrunk towards its share in the spots around, as far as the spots agree.
    """
    if reference.min() >= _PRECISE_COUNT:
        return reference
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
