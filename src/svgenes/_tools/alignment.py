"""Telling a section's batch effect from a difference in the regions that it holds.

Centring each section on its own means would assume that all hold the same regions in the same shares. Here a gene's
level in a section is compared with the others' only between places that resemble each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.representatives import thinned
from svgenes._tools.expression import principal_axes
from svgenes._tools.neighborhoods import Neighborhoods
from svgenes._types import BoolArray, FloatArray

_N_PLACES, _MOST_KNOWN = 600, 1500
_PLACE_STEPS = 3
_N_AXES = 12
# Few rounds, or the match would creep along a gradient.
_ROUNDS = 4
_N_MATCHES = 10


@dataclass(frozen=True, eq=False)
class Baseline:
    """What one section's genes are measured against."""

    is_counts: bool
    level: FloatArray
    #: Removes what is left of the batch effect, such as the bias of the logarithm in a shallow section.
    shift: FloatArray | float = 0.0

    def unshifted(self, rates: FloatArray) -> FloatArray:
        """For counts ln(1 + rate / level), which treats rare and abundant genes alike; else the difference."""
        return np.log1p(rates / np.maximum(self.level, 1e-20)) if self.is_counts else rates - self.level

    def relative(self, rates: FloatArray) -> FloatArray:
        """The same with the shift, for rates that are pooled as lightly as those that it was measured on."""
        values = self.unshifted(rates)
        values -= self.shift
        return values

    def moved(self, own: FloatArray, target: FloatArray) -> "Baseline":
        """The baseline against which the rates ``own`` look as ``target`` does against this one."""
        if not self.is_counts:
            return Baseline(False, self.level + own - target)
        # A gene that is absent from the matched places says nothing about its efficiency.
        prior = 0.05 * self.level + 1e-20
        return Baseline(True, self.level * ((own + prior) / (target + prior)))


def baselines(sections: Sequence[Neighborhoods], n_steps: float) -> list[Baseline]:
    """One for each section, such that like regions look alike in rates that are pooled ``n_steps`` times."""
    is_counts = sections[0].section.is_counts
    sums = np.sum([each.sums for each in sections], axis=0)
    common = Baseline(is_counts, (sums / sum(each.depth.sum() for each in sections)).astype(np.float32))
    if len(sections) == 1:
        return [common]
    nodes = [thinned(np.arange(len(each)), _N_PLACES) for each in sections]
    places = [each.rates(chosen, _PLACE_STEPS) for each, chosen in zip(sections, nodes)]
    view = _view([common.relative(rates) for rates in places])

    # The most varied section goes first, as the others are the likeliest to find their regions in it.
    first, *others = np.argsort([-(common.relative(rates) @ view).var(axis=0).sum() for rates in places])
    found = {first: common}
    known, known_sharp = places[first], common.relative(sections[first].rates(nodes[first], n_steps))
    for index in others:
        stop_if_interrupted()
        rates = places[index]
        starts = (common, common.moved(rates.mean(axis=0), known.mean(axis=0)))
        _, baseline, pairs = min((_match(rates, known, common, view, start) for start in starts), key=lambda x: x[0])
        sharp = baseline.relative(sections[index].rates(nodes[index], n_steps))
        shift = np.subtract(*_paired_means(pairs, sharp, known_sharp))
        found[index] = Baseline(is_counts, baseline.level, shift)
        level = baseline.level
        corrected = rates * (common.level / np.maximum(level, 1e-20)) if is_counts else rates - level + common.level
        known = thinned(np.vstack([known, corrected]), _MOST_KNOWN)
        known_sharp = thinned(np.vstack([known_sharp, sharp - shift]), _MOST_KNOWN)
    return [found[index] for index in range(len(sections))]


def _view(values: Sequence[FloatArray]) -> FloatArray:
    """Genes x axes along which places differ within sections. Batch effects lie mostly outside them."""
    centred = thinned(np.vstack([part - part.mean(axis=0) for part in values]), 2 * _N_PLACES)
    scale = 1 / np.maximum(centred.std(axis=0), 1e-6)
    axes = principal_axes(centred * scale, _N_AXES) * scale[:, None]
    # Otherwise the one strongest contrast alone would decide which places match.
    return axes / np.sqrt(np.maximum((centred @ axes).std(axis=0), 1e-6))


def _match(
    rates: FloatArray, known: FloatArray, common: Baseline, view: FloatArray, baseline: Baseline
) -> tuple[float, Baseline, BoolArray]:
    """Pair places and correct the genes' levels in turn. Return the misfit, the baseline and the pairs."""
    target = common.relative(known) @ view
    for _ in range(_ROUNDS):
        squares = squared_distances(baseline.relative(rates) @ view, target)
        pairs = (squares <= _kth_least(squares, 1)) & (squares <= _kth_least(squares, 0))
        baseline = common.moved(*_paired_means(pairs, rates, known))
    misfit = sum(np.log(squares.min(axis=axis) + 1e-12).mean() for axis in (0, 1))
    return misfit, baseline, pairs


def _kth_least(squares: FloatArray, axis: int) -> FloatArray:
    k = min(_N_MATCHES, squares.shape[axis] - 1)
    return np.partition(squares, k, axis).take([k], axis)


def _paired_means(pairs: BoolArray, first: FloatArray, second: FloatArray) -> tuple[FloatArray, FloatArray]:
    of_first, of_second = ((pairs.sum(axis=axis) / pairs.sum()).astype(np.float32) for axis in (1, 0))
    return of_first @ first, of_second @ second


def squared_distances(first: FloatArray, second: FloatArray) -> FloatArray:
    """Between each row of ``first`` and each of ``second``."""
    return np.maximum(np.vecdot(first, first)[:, None] - 2 * (first @ second.T) + np.vecdot(second, second), 0)
