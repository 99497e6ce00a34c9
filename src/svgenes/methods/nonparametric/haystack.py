"""singleCellHaystack."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from scipy.interpolate import PchipInterpolator

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.blocks import gene_sums
from svgenes._stats.centred import Centred
from svgenes._stats.tails import log_normal_tail, log_skewed_tail
from svgenes._types import Block, Columns, FloatArray, IntArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, UntestableSectionError, register
from svgenes.methods._rescoring import by_rescoring
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods._status import varying
from svgenes.methods.nonparametric._densities import CentreDensities, GridDensities

_N_ORDERS = 300
#: Beyond this many spots, a large random set is a union of at least a few of about ``_N_GROUPS`` random groups.
_MOST_UNGROUPED = 20_000
_N_GROUPS, _FEWEST_GROUPS = 2048, 8


@dataclass(frozen=True)
class _Null:
    section: Section
    densities: GridDensities | CentreDensities
    #: With which ``densities.expected`` is right for the largest sets; it takes most of the trend out of the moments.
    noise: float
    log_sizes: FloatArray
    #: The mean, standard deviation and skewness of ln(D / expected), for random sets of each size.
    moments: FloatArray

    def at(self, sizes: FloatArray) -> FloatArray:
        # Straight lines would miss the mean of a large section by as much as its tiny standard deviation.
        return PchipInterpolator(self.log_sizes, self.moments, axis=1)(np.clip(np.log(sizes), 0, self.log_sizes[-1]))


@register
@dataclass(frozen=True, kw_only=True)
class Haystack(Method):
    r"""singleCellHaystack: how far is the density of the spots that express a gene from that of all spots?

    With :math:`Q`, :math:`P_1` and :math:`P_0` the densities, on a grid, of all, the detected and the other spots,

    .. math:: D = \sum P_1 \ln(P_1 / Q) + \sum P_0 \ln(P_0 / Q).

    :math:`\ln D` is compared with random sets of as many spots. ``score`` is :math:`-\log_{10}` of the published
    normal tail, and ``effect`` is :math:`D`. ``pval`` also allows for the skewness of the null.

    Parameters
    ----------
    variant
        ``"continuous"`` has no threshold: :math:`D = \sum P \ln(P / Q)`, where :math:`P` weights spots by their values
        and the nodes are 100 k-means centres.
    threshold
        The log-normalised value above which a gene counts as detected; by default its median. The authors' spatial
        tutorial uses 1.
    """

    variant: Literal["binary", "continuous"] = "binary"
    threshold: float | None = None

    info: ClassVar[Info] = Info(
        key="haystack",
        name="singleCellHaystack",
        family="non-parametric kernel",
        test="dependence",
        null="Normalised values are independent of position",
        citation="Vandenbon and Diez (2020), Nature Communications 11:4318",
        effect="Kullback-Leibler divergence from the density of all spots",
        three_d=False,
        rotation_invariant=False,
        depth_lingers=True,
    )

    def __post_init__(self) -> None:
        self.require_choice("variant", ("binary", "continuous"))
        self.require_number("threshold", above=-np.inf)
        if self.variant == "continuous" and self.threshold is not None:
            raise ValueError("threshold does not apply to variant='continuous'.")

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> _Null:
        densities = GridDensities(section.coords) if self.variant == "binary" else CentreDensities(section)
        sizes, found = _random_divergences(section, densities)
        bias, with_noise = (densities.expected(sizes[-1:], noise)[0] for noise in (0, 1))
        noise = max((found[:, -1].mean() - bias) / (with_noise - bias), 1e-15)
        logs = np.log(found / densities.expected(sizes, noise))
        mean, spread = logs.mean(axis=0), logs.std(axis=0, ddof=1)
        skewness = np.mean(((logs - mean) / spread) ** 3, axis=0)
        if not (spread > 1e-9).all():
            raise UntestableSectionError("its spots have too few distinct positions")
        return _Null(section, densities, noise, np.log(sizes), np.array([mean, spread, skewness]))

    def score(self, state: _Null, block: Block) -> Columns:
        block, n = state.section.normalised(block, total=1e4), block.shape[0]
        genes = Centred.of(block)
        if self.variant == "binary":
            detected = self._detected(block)
            n_detected, divergence = np.array([len(spots) for spots in detected]), _of_sets(state, detected)
            sizes = carriers = np.minimum(n_detected, n - n_detected)
            columns = {
                "status": varying(genes, (sizes == 0, "detected in no spot or in all")),
                "n_detected": n_detected,
            }
        else:
            # A gene is compared with the sets that vary as much as it does, and have its kurtosis.
            sizes = n / (1 + genes.squares / (n * genes.mean**2))
            carriers = np.minimum(sizes, n / genes.kurtosis)
            negative = gene_sums(block, block.data < 0) > 0
            columns = {"status": varying(genes, (negative, "negative values"))}
            divergence = self._divergence(state, block)
        _, spread, skewness = state.at(carriers)
        expected = state.densities.expected(sizes, state.noise)
        z = (np.log(np.maximum(divergence, 1e-300) / expected) - state.at(sizes)[0]) / spread
        # The null is estimated once for all genes, so its error would not average out: allow one standard error.
        cautious = z - np.sqrt((1 + z**2 / 2) / _N_ORDERS)
        published = log_normal_tail(z)
        return columns | {
            "score": -published / np.log(10),
            "log_pval": log_skewed_tail(cautious, skewness),
            "effect": divergence,
            "pval_published": np.exp(published),
        }

    def _detected(self, block: Block) -> list[IntArray]:
        n, sets = block.shape[0], []
        for spots, values in zip(*(np.split(each, block.indptr[1:-1]) for each in (block.indices, block.data))):
            if self.threshold is None and 2 * len(spots) < n and (values > 0).any():  # The median is 0.
                sets.append(spots[values > 0])
                continue
            dense = np.bincount(spots, values, n)
            limit = np.median(dense) if self.threshold is None else self.threshold
            sets.append(
                np.flatnonzero(dense == limit if self.threshold is None and dense.max() == limit else dense > limit)
            )
        return sets

    def _divergence(self, state: _Null, block: Block) -> FloatArray:
        stop_if_interrupted()
        if isinstance(state.densities, CentreDensities):
            return state.densities.divergence(block.T @ state.densities.kernels)
        return _of_sets(state, self._detected(block))

    def shuffled(self, state: _Null, block: Block) -> ShuffledStatistic:
        return by_rescoring(lambda values: self._divergence(state, values), state.section.normalised(block, total=1e4))


def _of_sets(state: _Null, sets: list[IntArray]) -> FloatArray:
    return state.densities.divergence(np.array([state.densities.of(spots) for spots in sets]))


def _random_divergences(section: Section, densities: GridDensities | CentreDensities) -> tuple[IntArray, FloatArray]:
    """A ladder of sizes, and orders x sizes: the divergences of random sets of spots."""
    n = section.n_spots
    sizes = np.unique(np.round(np.geomspace(1, n // 2, 2 * n.bit_length() - 2)).astype(int))

    def nested_sets(n_units: int, counts: IntArray, density_of: Callable[[IntArray], FloatArray]) -> FloatArray:
        def one_order(number: int) -> FloatArray:
            rng = np.random.default_rng([section.seed, number])
            units = rng.permutation(n_units) if n_units <= _MOST_UNGROUPED else rng.choice(n_units, counts[-1], False)
            parts = [density_of(np.sort(part)) for part in np.split(units, counts)[:-1]]
            return densities.divergence(np.cumsum(parts, axis=0))

        return np.maximum(section.map(one_order, range(_N_ORDERS)), 1e-300)

    if n <= _MOST_UNGROUPED:
        return sizes, nested_sets(n, sizes, densities.of)
    # Such a union is as random as any set, and each spot is visited once, not in every order.
    size = -(-n // _N_GROUPS)
    groups = np.sort(np.random.default_rng([section.seed, _N_ORDERS]).choice(n, (n // size, size), replace=False))
    of_groups = np.array([densities.of(group) for group in groups])
    small = sizes[sizes < _FEWEST_GROUPS * size]
    n_groups = np.unique(-(-sizes[len(small) :] // size))
    found = (
        nested_sets(n, small, densities.of),
        nested_sets(len(groups), n_groups, lambda own: of_groups[own].sum(axis=0)),
    )
    return np.r_[small, size * n_groups], np.hstack(found)
