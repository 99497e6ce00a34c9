"""HEARTSVG."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy import special

from svgenes._runtime.jit import kernel
from svgenes._space.lattice import Lattice, find_lattice
from svgenes._stats.blocks import gene_sums, with_values
from svgenes._stats.tails import log_chi2_tail, log_normal_tail
from svgenes._types import Array, Block, Columns, FloatArray, IntArray
from svgenes.methods import (
    Genes,
    Info,
    Method,
    Section,
    ShuffledStatistic,
    UntestableSectionError,
    register,
    status_where,
)
from svgenes.methods.kernel_free._sites import describe_lattice
from svgenes.methods.kernel_free._spot_ranks import ranks_within_spots

_SERIES = ("row", "col", "x", "y")
_CAP_QUANTILE = 0.985


@dataclass(frozen=True, eq=False)
class _SpotScales:
    largest: FloatArray
    cap: FloatArray
    floor: FloatArray


@dataclass(frozen=True, eq=False)
class _Series:
    section: Section
    lattice: Lattice
    scales: _SpotScales | None
    #: The four series lie end to end, from ``bounds[k]`` to ``bounds[k + 1]``.
    bounds: IntArray
    lags: IntArray
    #: Spots x 2: each spot's entries in the two banded series.
    entries: IntArray
    #: For each of those entries, the one that it is part of in a series of whole rows or columns.
    parents: IntArray
    #: One over each entry's number of spots.
    weights: FloatArray


@register
@dataclass(frozen=True, kw_only=True)
class HeartSVG(Method):
    r"""HEARTSVG: are a gene's means along the rows and columns of the array autocorrelated?

    Counts are scaled within each spot and averaged into four series: by row, by column, and by each within bands of
    the other. A series of length :math:`m` with autocorrelations :math:`r_k` gives the Box-Pierce statistic
    :math:`Q = m \sum_{k \le h} r_k^2` and its :math:`\chi^2_h` p-value. ``score`` is Stouffer's
    :math:`Z = \frac12 \sum \Phi^{-1}(1 - p)` of the four. ``pval`` comes from shuffling the spots; ``pval_published``
    is the normal tail of :math:`Z`.

    Parameters
    ----------
    cap_quantile
        Each spot's counts are capped at this quantile of its genes. By default 0.985, but a panel of fewer than 50
        genes is divided by depth instead. It needs counts and ``size_factors="auto"``.
    spots_per_bin
        Pool about this many spots into each bin. By default scattered cells are pooled by four, and an array is not.
    """

    cap_quantile: float | None = None
    spots_per_bin: float | None = None

    info: ClassVar[Info] = Info(
        key="heartsvg",
        name="HEARTSVG",
        family="kernel-free",
        test="dependence",
        null="Counts, scaled within spots, are independent of position",
        citation="Yuan et al. (2024), Nature Communications 15:5700",
        pvalues=False,
        default_perms=4999,
        lattice=True,
        three_d=False,
        rotation_invariant=False,
    )

    def __post_init__(self) -> None:
        self.require_number("cap_quantile", above=0.25, at_most=1)
        self.require_number("spots_per_bin")

    def survey(self, section: Section, genes: Genes) -> _SpotScales | None:
        if (ranks := ranks_within_spots(section, genes, any_panel=self.cap_quantile is not None)) is None:
            # The run that makes the calls has a depth of its own, and the cap belongs to the published one.
            if self.cap_quantile is not None and section.depth_source not in {"reference", "adjusted"}:
                raise ValueError(
                    "cap_quantile does not apply: HEARTSVG scales and caps within spots only if the values are counts "
                    'and size_factors is "auto".'
                )
            return None
        # In a shallow spot the quantile is 0, and the published cap would erase every count.
        cap = np.maximum(ranks.quantile(self.cap_quantile or _CAP_QUANTILE), 1)
        return _SpotScales(np.maximum(ranks.quantile(1), 1), cap, ranks.quantile(0.25))

    def prepare(self, section: Section, survey: _SpotScales | None) -> _Series:
        return replace(section.once("series", lambda: self._series(section)), section=section, scales=survey)

    def block_size(self, section: Section) -> int:
        # A block's genes share the drawing and the placing of each shuffle, which cost as much as five of them.
        return int(np.clip(2**24 // section.n_spots, 1, 256))

    def _series(self, section: Section) -> _Series:
        lattice = find_lattice(section.coords, section.array_positions, spots_per_bin=self.spots_per_bin)
        if min(lattice.shape) < 3:
            raise UntestableSectionError("the spots fill fewer than three rows or columns")
        rows, columns = lattice.positions[lattice.site_of].T
        row_lags, column_lags = (int(np.ceil(np.log(length - 1))) for length in lattice.shape)
        keys = (
            _bands(rows, row_lags) * lattice.shape[1] + columns,
            _bands(columns, column_lags) * lattice.shape[0] + rows,
            rows,
            columns,
        )
        entries = np.column_stack([np.unique(key, return_inverse=True)[1] for key in keys])
        bounds = np.r_[0, np.cumsum(entries.max(axis=0) + 1)]
        entries = (entries + bounds[:-1]).astype(np.uint32)
        parents = np.empty(bounds[2], np.uint32)
        parents[entries[:, :2]] = entries[:, [3, 2]]
        lags, weights = np.array([row_lags, column_lags] * 2), 1 / np.bincount(entries.ravel())
        return _Series(section, lattice, None, bounds, lags, entries[:, :2].copy(), parents, weights)

    def _scaled(self, series: _Series, block: Block) -> Block:
        if (scales := series.scales) is None:
            return series.section.normalised(block, log=False)
        spots = block.indices
        capped = np.minimum(block.data, scales.cap[spots])
        return with_values(block, np.where(capped < scales.floor[spots], 0, capped) / scales.largest[spots])

    def _statistics(self, series: _Series, scaled: Block, genes: IntArray, orders: IntArray) -> FloatArray:
        matrix = scaled.indptr.astype(np.int64), scaled.indices.view(np.uint32), scaled.data
        layout = series.bounds, series.lags, series.entries, series.parents, series.weights
        return _box_pierce(*matrix, genes, orders, *layout)

    def _stouffer(self, series: _Series, statistics: FloatArray) -> FloatArray:
        log_p = np.where(np.isnan(statistics), np.log(0.999), log_chi2_tail(statistics, series.lags))
        return -special.ndtri_exp(np.minimum(log_p, -1e-16)).sum(axis=-1) / 2

    def score(self, state: _Series, block: Block) -> Columns:
        scaled, unmoved = self._scaled(state, block), np.arange(block.shape[0], dtype=np.int32)[None]
        statistics = self._statistics(state, scaled, np.arange(block.shape[1]), unmoved)[:, 0]
        z = self._stouffer(state, statistics)
        return {
            "score": z,
            "pval_published": np.exp(log_normal_tail(z)),
            "status": status_where((gene_sums(scaled, np.abs(scaled.data)) == 0, "all zero after scaling")),
            **{f"stat_{name}": column for name, column in zip(_SERIES, statistics.T)},
        }

    def shuffled(self, state: _Series, block: Block) -> ShuffledStatistic:
        scaled = self._scaled(state, block)
        return lambda genes, orders: self._stouffer(state, self._statistics(state, scaled, genes, orders))

    def describe(self, state: _Series) -> dict[str, str | float | Array]:
        return describe_lattice(state.lattice)


def _bands(positions: IntArray, n_bands: int) -> IntArray:
    """Bands of equal width, closed on the right."""
    return np.maximum(-(-positions * n_bands // positions.max()) - 1, 0)


@kernel
def _box_pierce(
    starts: IntArray,
    spots: IntArray,
    values: FloatArray,
    genes: IntArray,
    orders: IntArray,
    bounds: IntArray,
    lags: IntArray,
    entries: IntArray,
    parents: IntArray,
    weights: FloatArray,
) -> FloatArray:
    """Genes x orders x series; NaN for a constant series."""
    found = np.empty((len(genes), len(orders), 4))
    sums, placed = np.zeros(len(weights)), np.empty_like(entries)
    for number in range(len(orders)):
        for spot in range(len(entries)):
            place = np.uint32(orders[number, spot])
            placed[spot, 0], placed[spot, 1] = entries[place, 0], entries[place, 1]
        for row in range(len(genes)):
            for entry in range(len(sums)):
                sums[entry] = 0
            for index in range(np.uint64(starts[genes[row]]), np.uint64(starts[genes[row] + 1])):
                spot_index, value = spots[index], values[index]
                sums[placed[spot_index, 0]] += value
                sums[placed[spot_index, 1]] += value
            for entry in range(len(parents)):
                sums[parents[entry]] += sums[entry]
            for part in range(4):
                first, last = bounds[part], bounds[part + 1]
                found[row, number, part] = _one_series(sums[first:last], weights[first:last], lags[part])
    return found


@kernel
def _one_series(series: FloatArray, weights: FloatArray, n_lags: int) -> float:
    length, mean, squares, total = len(series), 0.0, 0.0, 0.0
    for entry in range(length):
        series[entry] *= weights[entry]
        mean += series[entry]
    mean /= length
    for entry in range(length):
        series[entry] -= mean
        squares += series[entry] ** 2
    for lag in range(1, n_lags + 1):
        later, product = series[lag:], 0.0
        for entry in range(len(later)):
            product += series[entry] * later[entry]
        total += product**2
    return length * total / squares**2 if squares > 1e-24 * length * mean**2 else np.nan
