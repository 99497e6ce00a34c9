"""The loops over a graph's edges behind ``quadratic.GraphForm``. Each edge is stored once, at its lower end."""

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray, IntArray


@kernel
def sparse_graph_sums(
    starts: IntArray,
    spots: IntArray,
    values: FloatArray,
    edge_starts: IntArray,
    neighbors: IntArray,
    weights: FloatArray,
    degrees: FloatArray,
    orders: IntArray,
) -> FloatArray:
    """3 x genes x orders: the ``Sums`` of a sparse block's centred genes."""
    n_spots, n_genes = len(degrees), len(starts) - 1
    found = np.empty((3, n_genes, len(orders)))
    placed = np.zeros(n_spots)
    total = 0.0
    for degree in degrees:
        total += degree
    for gene in range(n_genes):
        first, last = starts[gene], starts[gene + 1]
        mean = 0.0
        for entry in range(first, last):
            mean += values[entry]
        mean /= n_spots
        # Centring afterwards loses digits if the mean dwarfs the spread, which takes a gene without zeros.
        offset = 0.0
        if last - first == n_spots:
            offset, mean = mean, 0.0
            for entry in range(first, last):
                mean += (values[entry] - offset) / n_spots
        for k in range(len(orders)):
            order = orders[k]
            cross = linear = squares = 0.0
            # Each edge is stored once, so its two ends must both be in place before it is read.
            for entry in range(first, last):
                placed[np.uint32(order[spots[entry]])] = values[entry] - offset
            for entry in range(first, last):
                spot = np.uint32(order[spots[entry]])
                lag = 0.0
                for edge in range(edge_starts[spot], edge_starts[spot + 1]):
                    lag += weights[edge] * placed[neighbors[edge]]
                value = placed[spot]
                cross += value * lag
                linear += value * degrees[spot]
                squares += value * value * degrees[spot]
            for entry in range(first, last):
                placed[np.uint32(order[spots[entry]])] = 0.0
            centring = mean * (mean * total - 2 * linear)
            found[0, gene, k] = 2 * cross + centring
            found[1, gene, k] = linear - mean * total
            found[2, gene, k] = squares + centring
    return found


@kernel
def dense_graph_sums(
    values: FloatArray, edge_starts: IntArray, neighbors: IntArray, weights: FloatArray, degrees: FloatArray
) -> FloatArray:
    """3 x genes: the ``Sums`` of spots x genes, taken as they are."""
    n_spots, n_genes = values.shape
    found = np.zeros((3, n_genes))
    cross, linear, squares = found[0], found[1], found[2]
    for spot in range(n_spots):
        here, degree = values[spot], degrees[spot]
        for gene in range(n_genes):
            linear[gene] += degree * here[gene]
            squares[gene] += degree * here[gene] * here[gene]
        last = int(np.int64(edge_starts[spot + 1])) - 1
        # Four edges at a time, as writing the sums back is the slow step; the last is repeated with no weight.
        for edge in range(int(np.int64(edge_starts[spot])), last + 1, 4):
            e1, e2, e3 = min(edge + 1, last), min(edge + 2, last), min(edge + 3, last)
            w0, w1 = 2 * weights[edge], 2 * weights[e1] * (edge + 1 <= last)
            w2, w3 = 2 * weights[e2] * (edge + 2 <= last), 2 * weights[e3] * (edge + 3 <= last)
            j0, j1, j2, j3 = neighbors[edge], neighbors[e1], neighbors[e2], neighbors[e3]
            for gene in range(n_genes):
                lag = w0 * values[j0, gene] + w1 * values[j1, gene] + w2 * values[j2, gene] + w3 * values[j3, gene]
                cross[gene] += here[gene] * lag
    return found


@kernel
def triangle_sum(edge_starts: IntArray, neighbors: IntArray, weights: FloatArray, first: int, last: int) -> float:
    """The sum of the products of weights, over the triangles whose lowest spot is from ``first`` to ``last - 1``."""
    row = np.zeros(len(edge_starts))
    total = 0.0
    for spot in range(first, last):
        for edge in range(edge_starts[spot], edge_starts[spot + 1]):
            row[neighbors[edge]] = weights[edge]
        for edge in range(edge_starts[spot], edge_starts[spot + 1]):
            other, closing = neighbors[edge], 0.0
            for onward in range(edge_starts[other], edge_starts[other + 1]):
                closing += weights[onward] * row[neighbors[onward]]
            total += weights[edge] * closing
        for edge in range(edge_starts[spot], edge_starts[spot + 1]):
            row[neighbors[edge]] = 0.0
    return total
