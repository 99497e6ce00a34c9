"""BSP (big-small patch) and scBSP."""

from dataclasses import dataclass, replace
from functools import partial, reduce
from math import gamma
from typing import ClassVar, Literal

import numpy as np
from scipy import sparse

from svgenes._space.graphs import keep_edges, radius_graph, require_few_edges, row_normalised, upper_product
from svgenes._space.neighbors import spot_spacing
from svgenes._space.order import distinct_rows
from svgenes._stats.blocks import entry_owners, with_values
from svgenes._stats.centred import Centred
from svgenes._stats.quadratic import GraphForm, Null
from svgenes._stats.tails import log_normal_tail
from svgenes._types import Array, Block, Columns, FloatArray, Graph
from svgenes.methods import Genes, Info, Method, Section, ShuffledStatistic, register
from svgenes.methods._rescoring import by_rescoring
from svgenes.methods._status import varying

#: The unit length is at most this many times the one that the tissue's local density gives.
_LARGEST_STRETCH = 1.5


@dataclass(frozen=True)
class _Scales:
    largest_variance: float
    #: What scBSP divides each spot by.
    spot_maxima: FloatArray


@dataclass(frozen=True)
class _Patches:
    section: Section
    scales: _Scales
    unit: float
    #: Each row averages one patch.
    small: Graph
    big: Graph
    #: How much of each spot's own square enters the squared means of the big patches.
    own: FloatArray
    #: The distribution of the rest of those squares.
    shared: Null


@register
@dataclass(frozen=True, kw_only=True)
class BSP(Method):
    r"""BSP: how much of the variance between small patches is left between big ones?

    With :math:`V` the variance, over spots, of the mean count in the patch around each, and :math:`w` the gene's
    variance over the largest of any gene, the published statistic is

    .. math:: T = w \, V_\text{big} / V_\text{small}.

    ``score`` is :math:`T`, and ``effect`` the ratio alone. The p-value compares the part of :math:`V_\text{big}` that
    comes from pairs of different spots with its exact moments under shuffling.

    Parameters
    ----------
    small_radius, big_radius
        In units of the side of the square, or cube, that one spot has to itself.
    variant
        ``"scbsp"`` ignores the outer 5% of each axis for that unit, includes a spot in its own patch, and divides each
        spot by its largest count.
    """

    small_radius: float = 1.0
    big_radius: float = 3.0
    variant: Literal["bsp", "scbsp"] = "bsp"

    info: ClassVar[Info] = Info(
        key="bsp",
        name="BSP",
        family="kernel-free",
        test="dependence",
        null="Raw counts are independent of position",
        citation="Wang et al. (2023), Nature Communications 14:7367",
        effect="Variance of the means of big patches over that of small ones",
        adjusts_depth=False,
        rotation_invariant=False,
    )

    def __post_init__(self) -> None:
        self.require_choice("variant", ("bsp", "scbsp"))
        self.require_number("small_radius")
        self.require_number("big_radius", above=self.small_radius)

    def survey(self, section: Section, genes: Genes) -> _Scales:
        return reduce(
            lambda a, b: _Scales(max(a.largest_variance, b.largest_variance), np.maximum(a.spot_maxima, b.spot_maxima)),
            genes.map(partial(self._scales, section)),
            _Scales(0, np.zeros(1)),
        )

    def _scales(self, section: Section, block: Block) -> _Scales:
        block = section.raw(block)
        maxima = abs(block).max(axis=1).toarray().ravel() if self.variant == "scbsp" else np.ones(1)
        return _Scales(Centred.of(block).squares.max(), maxima)

    def prepare(self, section: Section, survey: _Scales) -> _Patches:
        return replace(section.once("patches", lambda: self._geometry(section, survey)), section=section, scales=survey)

    def _geometry(self, section: Section, survey: _Scales) -> _Patches:
        unit = self._unit(section.coords)
        radii = unit * np.array([self.small_radius, self.big_radius])
        small, big = section.map(partial(self._patches, section.coords), radii)
        require_few_edges(4 * big.nnz, "choose a smaller big_radius")
        shares = 1 / np.diff(big.indptr)

        # The patches that hold a spot are those around the spots in its own, so this is B'B.
        holders = sparse.csr_array((shares[big.indices], big.indices, big.indptr), shape=big.shape)
        upper = upper_product(holders, big, section.n_jobs)
        shared = GraphForm(upper, upper.sum(axis=0) + upper.sum(axis=1)).null(n_jobs=section.n_jobs)
        return _Patches(section, survey, unit, small, big, shares @ big, shared)

    def _unit(self, coords: FloatArray) -> float:
        n_spots, n_axes = coords.shape
        trimmed = 0.025 if self.variant == "scbsp" else 0
        sides = np.ptp(np.quantile(coords, [trimmed, 1 - trimmed], axis=0), axis=0) / (1 - 2 * trimmed)
        # Where the tissue fills little of its bounding box, the box alone would give huge patches.
        k, ball = min(28, n_spots - 1), np.pi ** (n_axes / 2) / gamma(n_axes / 2 + 1)
        local = spot_spacing(coords, k) * (ball / k) ** (1 / n_axes)
        return float(min((sides.prod() / n_spots) ** (1 / n_axes) or local, _LARGEST_STRETCH * local))

    def _patches(self, coords: FloatArray, radius: float) -> Graph:
        graph = radius_graph(coords, radius)
        if self.variant == "scbsp":
            return row_normalised(graph + sparse.eye_array(len(coords), format="csr"))
        places, place_of = distinct_rows(coords)
        if len(places) < len(coords):
            graph = keep_edges(graph, place_of[graph.indices] != place_of[entry_owners(graph)])
        if (is_alone := np.diff(graph.indptr) == 0).any():
            graph = graph + sparse.diags_array(is_alone * 1.0, format="csr")
        return row_normalised(graph)

    def block_size(self, section: Section) -> int:
        # The patches are read once per block.
        return int(np.clip(2**23 // section.n_spots, 1, 128))

    def score(self, state: _Patches, block: Block) -> Columns:
        values = self._values(state, block)
        genes = Centred.of(values)
        centred = values.toarray(order="C") - genes.mean
        ratio, big_squares = _variance_ratio(state, centred)
        weight = Centred.of(state.section.raw(block)).squares / state.scales.largest_variance
        return {
            "score": weight * ratio,
            "log_pval": state.shared.log_tail(big_squares - state.own @ np.square(centred, out=centred), genes),
            "effect": ratio,
            "status": varying(genes),
            "weight": weight,
        }

    def _values(self, state: _Patches, block: Block) -> Block:
        block = state.section.raw(block)
        if self.variant == "bsp":
            return block
        maxima = state.scales.spot_maxima[block.indices]
        return with_values(block, block.data / np.where(maxima > 0, maxima, 1))

    def finish(self, state: _Patches, columns: Columns) -> Columns:
        """Add the published p-value: the tail of a log-normal fitted to the lower nine tenths of the genes."""
        logs = np.log(columns["score"])
        bulk = logs[(columns["score"] < np.quantile(columns["score"], 0.9)) & np.isfinite(logs)]
        z = (logs - bulk.mean()) / bulk.std(ddof=int(self.variant == "scbsp")) if len(bulk) > 1 else logs * np.nan
        return columns | {"pval_published": np.exp(log_normal_tail(z))}

    def shuffled(self, state: _Patches, block: Block) -> ShuffledStatistic:
        def ratio(values: Block) -> FloatArray:
            return _variance_ratio(state, values.toarray(order="C") - Centred.of(values).mean)[0]

        return by_rescoring(ratio, self._values(state, block))

    def describe(self, state: _Patches) -> dict[str, str | float | Array]:
        return {"unit_length": state.unit}


def _variance_ratio(state: _Patches, centred: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The ratio, and the sum of the squared means of the big patches, for spots x genes."""
    squares, variances = [], []
    for patches in (state.small, state.big):
        means = patches @ centred
        squares.append(np.einsum("ij,ij->j", means, means))
        variances.append(np.maximum(squares[-1] - means.sum(axis=0) ** 2 / len(means), 0))
    return variances[1] / variances[0], squares[1]
