"""singleCellHaystack."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from scipy.interpolate import PchipInterpolator

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.blocks import dense_genes, gene_sums
from svgenes._stats.centred import Centred
from svgenes._stats.tails import log_normal_tail, log_skewed_tail
from svgenes._types import Block, BoolArray, Columns, FloatArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, UntestableSectionError, register
from svgenes.methods._rescoring import by_rescoring
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods._status import varying
from svgenes.methods.nonparametric._densities import CentreDensities, GridDensities

_N_ORDERS = 300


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
        n = section.n_spots
        densities = GridDensities(section.coords) if self.variant == "binary" else CentreDensities(section)
        sizes = np.unique(np.round(np.geomspace(1, n // 2, 2 * n.bit_length() - 2)).astype(int))

        def random_sets(number: int) -> FloatArray:
            spots = np.random.default_rng([section.seed, number]).permutation(n)
            parts = [densities.of(np.sort(part)) for part in np.split(spots, sizes)[:-1]]
            return densities.divergence(np.cumsum(parts, axis=0))

        found = np.maximum(section.map(random_sets, range(_N_ORDERS)), 1e-300)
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
            n_detected = self._detected(block).sum(axis=1)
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

    def _detected(self, block: Block) -> BoolArray:
        values = dense_genes(block)
        if self.threshold is not None:
            return values > self.threshold
        median = np.median(values, axis=1, keepdims=True)
        above = values > median
        return np.where(above.any(axis=1, keepdims=True), above, values == median)

    def _divergence(self, state: _Null, block: Block) -> FloatArray:
        stop_if_interrupted()
        if isinstance(state.densities, CentreDensities):
            return state.densities.divergence(block.T @ state.densities.kernels)
        return state.densities.divergence(
            np.array([state.densities.of(np.flatnonzero(d)) for d in self._detected(block)])
        )

    def shuffled(self, state: _Null, block: Block) -> ShuffledStatistic:
        return by_rescoring(lambda values: self._divergence(state, values), state.section.normalised(block, total=1e4))
