"""Genes' curves along an axis: joined over sections, smoothed, and described."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from svgenes._stats.multiple import cauchy
from svgenes._stats.tails import log_normal_tail
from svgenes._types import Array, BoolArray, Columns, FloatArray, IntArray

SHAPES = ("rising", "falling", "peaked", "dipping")
#: A curve turns only if it comes back on both sides by this share of its range, and by this many standard errors.
_LEAST_TURN, _LEAST_Z = 1 / 3, 2.5
_STIFFNESS = (0.03, 0.3, 3, 30, 1000)
_ROUNDS = 15


@dataclass(frozen=True, eq=False)
class Measured:
    """All genes in one section. A gene that was not tested there has zeros."""

    status: Array
    follows_tiles: BoolArray
    are_counts: bool
    #: Genes x curves: the z scores, the null variances behind them, and the section's weight for each.
    z: FloatArray
    chance: FloatArray
    weights: FloatArray
    #: Genes x bins: the sum of the values, its variance, and the depth behind it.
    sums: FloatArray
    variances: FloatArray
    depth: FloatArray


def log_pvalues(sections: Sequence[Measured]) -> FloatArray:
    """Each curve's z scores are added over sections, so that they must agree in sign; then the curves are joined."""
    total = sum(section.z * section.weights.astype(float) for section in sections)
    squares = sum(section.weights.astype(float) ** 2 for section in sections)
    z = total / np.sqrt(np.where(squares > 0, squares, np.nan))
    return cauchy(np.log(2) + log_normal_tail(np.abs(z)))


@dataclass(frozen=True, eq=False)
class Profiles:
    """Genes x bins: the mean per unit of depth, and its standard error; NaN where a bin has no spot."""

    means: FloatArray
    errors: FloatArray
    depth: FloatArray
    are_counts: bool

    @classmethod
    def of(cls, sections: Sequence[Measured]) -> "Profiles":
        """Each section has a level of its own, as sections may cover different stretches of the axis."""
        sums, variances, depth = (
            np.stack([getattr(section, name) for section in sections]) for name in ("sums", "variances", "depth")
        )
        exposure, are_counts = depth, sections[0].are_counts
        if len(sections) > 1:
            sums, exposure = _on_one_level(sums, depth, are_counts)
        total = exposure.sum(axis=0)
        means, variance = ratio(sums.sum(axis=0), total, np.nan), variances.sum(axis=0)
        if len(sections) > 1:
            share = ratio(exposure, total, 0)
            between = ((sums - np.nan_to_num(means) * exposure) ** 2 / np.maximum(1 - share, 0.1)).sum(axis=0)
            variance = np.maximum(variance, between)
        return cls(means, ratio(np.sqrt(variance), total, np.nan), total, are_counts)

    @cached_property
    def smoothed(self) -> tuple[FloatArray, FloatArray]:
        """Whittaker's smoother, as stiff as each gene's errors allow by Mallows' Cp, and its standard errors."""
        known = ~np.isnan(self.means)
        shares = ratio(self.depth, self.depth.sum(axis=1, keepdims=True), 0)
        curves, errors = np.full((2, *known.shape), np.nan)
        # Genes that have the same bins share their smoothers.
        patterns = known @ 2 ** np.arange(known.shape[1])
        for pattern in np.unique(patterns[patterns > 0]):
            genes = np.flatnonzero(patterns == pattern)
            where = np.ix_(genes, known[genes[0]])
            curves[where], errors[where] = _smooth(self.means[where], self.errors[where], shares[where].mean(axis=0))
        return np.maximum(curves, 0) if self.are_counts else curves, errors

    def log2_scale(self, curves: FloatArray) -> FloatArray:
        """Counts as logarithms, with one count added to a typical bin; other values as they are."""
        if not self.are_counts:
            return curves
        n_bins = (self.depth > 0).sum(axis=1, keepdims=True)
        return np.log2(curves + ratio(n_bins, self.depth.sum(axis=1, keepdims=True), np.nan))

    def describe(self, positions: FloatArray) -> Columns:
        """The columns ``effect``, ``shape``, ``peak_at`` and ``highest_at``, given each bin's position."""
        curves, errors = self.smoothed
        known = ~np.isnan(curves)
        genes, bins = np.arange(len(curves)), np.arange(curves.shape[1])
        first, last = known.argmax(axis=1), bins[-1] - known[:, ::-1].argmax(axis=1)
        top, bottom = (np.where(known, sign * curves, -np.inf).argmax(axis=1) for sign in (1, -1))
        height = curves[genes, top] - curves[genes, bottom]

        def turn(at: IntArray, sign: int) -> FloatArray:
            """How far the curve surely comes back, on the side where it does so less."""
            drop = sign * (curves[genes, at, None] - curves)
            is_sure = (drop > _LEAST_Z * np.hypot(errors, errors[genes, at, None])) & (
                drop > _LEAST_TURN * height[:, None]
            )
            sides = (bins < at[:, None], bins > at[:, None])
            return np.min([np.where(is_sure & side, drop, 0).max(axis=1) for side in sides], axis=0)

        up, down = turn(top, 1), turn(bottom, -1)
        shape = np.select([(up > 0) & (up >= down), down > 0, top > bottom], [2, 3, 0], 1)
        filled = np.interp(bins, bins[~np.isnan(positions)], positions[~np.isnan(positions)])
        highest, lowest = (_vertex(curves, at, first, last) for at in (top, bottom))
        at = np.choose(shape, [*2 * [_half_way(curves, top, bottom)], highest, lowest])
        # The extremes of a noisy curve lie too far out, so each point is first moved inwards by its standard error.
        high, low = np.fmax.reduce(curves - errors, axis=1), np.fmin.reduce(curves + errors, axis=1)
        logs, varies = self.log2_scale(np.c_[np.maximum(high, low), low]), height > 0
        return {
            "effect": logs[:, 0] - logs[:, 1],
            "shape": np.where(varies, np.array(SHAPES, object)[shape], ""),
            "peak_at": np.where(varies, np.interp(at, bins, filled), np.nan),
            "highest_at": np.where(varies, np.interp(highest, bins, filled), np.nan),
        }


def ratio(top: FloatArray, bottom: FloatArray, otherwise: float) -> FloatArray:
    """The quotient where ``bottom`` is positive."""
    return np.divide(
        top, bottom, out=np.full(np.broadcast_shapes(top.shape, bottom.shape), otherwise, float), where=bottom > 0
    )


def _on_one_level(sums: FloatArray, depth: FloatArray, are_counts: bool) -> tuple[FloatArray, FloatArray]:
    """Sections x genes x bins of sums and depths, less the sections' levels: factors for counts, and else offsets."""
    own_depth, exposure, shifted = depth.sum(axis=2, keepdims=True), depth, sums
    for _ in range(_ROUNDS):
        expected = (ratio(shifted.sum(axis=0), exposure.sum(axis=0), 0) * depth).sum(axis=2, keepdims=True)
        if are_counts:
            factors = ratio(sums.sum(axis=2, keepdims=True), expected, 0)
            exposure = depth * ratio(factors * own_depth.sum(axis=0), (factors * own_depth).sum(axis=0), 0)
        else:
            shifted = sums - depth * ratio(sums.sum(axis=2, keepdims=True) - expected, own_depth, 0)
    return shifted, exposure


def _smooth(means: FloatArray, errors: FloatArray, shares: FloatArray) -> tuple[FloatArray, FloatArray]:
    weights, bends = shares / shares.mean(), np.diff(np.eye(len(shares)), 2, axis=0)
    smoothers = np.stack(
        [np.linalg.solve(np.diag(weights) + each * bends.T @ bends, np.diag(weights)) for each in _STIFFNESS]
    )
    fits, variances = means @ smoothers.mT, errors**2
    risk = (fits - means) ** 2 @ weights + 2 * (np.einsum("sbb->sb", smoothers) * weights) @ variances.T
    best = risk.argmin(axis=0), np.arange(len(means))
    return fits[best], np.sqrt((variances @ smoothers.mT**2)[best])


def _vertex(curves: FloatArray, at: IntArray, first: IntArray, last: IntArray) -> FloatArray:
    """Where, in bins, the parabola through a curve's extreme and its two neighbours turns."""
    before, middle, after = (curves[np.arange(len(at)), np.clip(at + step, first, last)] for step in (-1, 0, 1))
    shift = ratio((after - before) * np.sign(2 * middle - before - after), 2 * np.abs(2 * middle - before - after), 0)
    return at + np.where((first < at) & (at < last), np.nan_to_num(shift), 0)


def _half_way(curves: FloatArray, top: IntArray, bottom: IntArray) -> FloatArray:
    """Where, in bins, a curve first falls to the middle of its range on the way from its top to its bottom."""
    genes, bins, way = np.arange(len(curves)), np.arange(curves.shape[1]), np.sign(bottom - top)
    middle, steps = (curves[genes, top] + curves[genes, bottom]) / 2, (bins - top[:, None]) * way[:, None]
    below = np.where((steps >= 0) & (curves <= middle[:, None]), steps, np.inf).argmin(axis=1)
    above = np.where((steps < steps[genes, below, None]) & ~np.isnan(curves), steps, -np.inf).argmax(axis=1)
    high, low = curves[genes, above], curves[genes, below]
    return above + (below - above) * ratio(high - middle, high - low, 0)
