"""A sample of pairs of spots for each level, for the one sum over pairs that has no short cut."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._space.frame import GOLDEN
from svgenes._types import FloatArray, IntArray

if TYPE_CHECKING:
    from svgenes.methods.multiscale._pyramid import Level

_DRAWS = 2


@dataclass(frozen=True, eq=False)
class Pairs:
    """Ordered pairs of distinct spots, whose weighted sum estimates a sum over all such pairs."""

    #: Pairs x 2: the spots' places in the pyramid's ``order``, and their cells.
    places: IntArray
    cells: IntArray
    weight: FloatArray


def draw_pairs(level: "Level", finest: IntArray, priority: FloatArray, reach: FloatArray) -> Pairs:
    """In the pyramid's order: each spot's ``finest`` cell, its ``priority``, and the running sum of that from zero."""
    # Spots that have few others in their cell differ more from each other.
    n_first = 1024 if len(finest) < 3 * len(level.corners) else 384
    first = np.searchsorted(reach[:-1], (np.arange(n_first) + GOLDEN) * reach[-1] / n_first, "right") - 1
    own = level.ancestors[finest[first]]
    cell_at = np.full(len(level.keys), -1)
    cell_at[level.corners[:, 0]] = np.arange(len(level.corners))
    around = level.neighbors[level.corners[own, 0]]
    centre = around.shape[1] // 2
    near = np.where(around == around[:, centre, None], -1, cell_at[around])
    near[:, centre] = own
    most = n_first * (around.shape[1] + 1) * _DRAWS
    places, cells, weight = np.empty((most, 2), np.uint64), np.empty((most, 2), np.uint32), np.empty(most)
    count = _draw_partners(first, near, level.starts, level.ancestors, finest, priority, reach, places, cells, weight)
    return Pairs(places[:count], cells[:count], weight[:count])


@kernel(strict=True)
def _draw_partners(
    first: IntArray,
    near: IntArray,
    starts: IntArray,
    ancestors: IntArray,
    finest: IntArray,
    priority: FloatArray,
    reach: FloatArray,
    places: IntArray,
    cells: IntArray,
    weight: FloatArray,
) -> int:
    """Draw from each of the cells ``near`` a spot, and then from the rest of the tissue. Return the number of pairs."""
    count = n_strata = 0
    for step in range(near.shape[1] + 1):
        for index in range(len(first)):
            is_far = step == near.shape[1]
            cell = 0 if is_far else near[index, step]
            start = 0 if is_far else starts[cell]
            stop = len(finest) if is_far else starts[cell + 1]
            spot, mass = first[index], reach[stop] - reach[start]
            if cell < 0 or mass <= 0:
                continue
            n_strata += 1
            phase = n_strata * GOLDEN - int(n_strata * GOLDEN)
            for draw in range(_DRAWS):
                partner, span, at = start, stop - start, reach[start] + mass * (draw + phase) / _DRAWS
                while span > 1:
                    partner += (span >> 1) * (reach[partner + (span >> 1)] <= at)
                    span -= span >> 1
                is_kept, its_cell = (partner != spot) & (priority[partner] > 0), ancestors[finest[partner]]
                for other in range(near.shape[1] if is_far else 0):
                    is_kept &= near[index, other] != its_cell
                if is_kept:
                    places[count, 0], places[count, 1] = spot, partner
                    cells[count, 0], cells[count, 1] = ancestors[finest[spot]], its_cell
                    weight[count] = mass * reach[-1] / (len(first) * _DRAWS * priority[spot] * priority[partner])
                    count += 1
    return count
