"""Genes as values on the sites of a lattice, as they are or with the spots shuffled."""

from collections.abc import Callable

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._space.lattice import Lattice
from svgenes._types import FloatArray, IntArray
from svgenes.methods import ShuffledStatistic

_VALUES_AT_A_TIME = 2**19


def on_sites(lattice: Lattice, values: FloatArray) -> FloatArray:
    """Genes x sites from genes x spots: each site's total, had it held the average number of spots."""
    unmoved = np.arange(values.shape[1], dtype=np.int32)[None]
    return _totals(values, np.arange(len(values)), unmoved, lattice.site_of, _weights(lattice))


def shuffled_on_sites(
    lattice: Lattice, values: FloatArray, statistic: Callable[[FloatArray], FloatArray]
) -> ShuffledStatistic:
    """Apply ``statistic``, which takes what :func:`on_sites` gives, to shuffled genes."""
    weights = _weights(lattice)

    def under(genes: IntArray, orders: IntArray) -> FloatArray:
        size = max(_VALUES_AT_A_TIME // (len(orders) * lattice.n_sites), 1)
        parts = np.split(genes, np.arange(size, len(genes), size))
        found = [statistic(_totals(values, part, orders, lattice.site_of, weights)) for part in parts]
        return np.concatenate(found).reshape(len(genes), len(orders))

    return under


def describe_lattice(lattice: Lattice) -> dict[str, str | float | FloatArray]:
    """What a run records of its lattice."""
    return {"lattice": lattice.kind, "n_sites": lattice.n_sites}


def _weights(lattice: Lattice) -> FloatArray:
    occupancy = lattice.occupancy
    return occupancy.mean() / occupancy


@kernel
def _totals(
    values: FloatArray, genes: IntArray, orders: IntArray, site_of: IntArray, weights: FloatArray
) -> FloatArray:
    totals = np.zeros((len(genes) * len(orders), len(weights)))
    for row in range(len(totals)):
        gene, order, total = values[genes[row // len(orders)]], orders[row % len(orders)], totals[row]
        for spot in range(len(gene)):
            total[np.uint32(site_of[np.uint32(order[spot])])] += gene[spot]
        for site in range(len(weights)):
            total[site] *= weights[site]
    return totals
