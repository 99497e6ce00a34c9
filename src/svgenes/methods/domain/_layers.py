"""The order of a tissue's layers, and a depth that runs through them."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import LinearOperator, cg, splu

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.borders import Contacts, distance_to
from svgenes._space.graphs import keep_edges
from svgenes._stats.blocks import entry_owners
from svgenes._types import FloatArray, IntArray

_SPOTS_PER_PATCH = 32


def order_layers(contacts: Contacts, labels: IntArray) -> IntArray | None:
    """The labels from one face of the stack to the other, starting with the lower end; None if it falls apart."""
    n_layers = labels.max() + 1
    pairs = labels[contacts.inside] * n_layers + labels[contacts.outside]
    touching = np.bincount(pairs, minlength=n_layers**2).reshape(n_layers, n_layers).astype(float)
    if csgraph.connected_components(touching)[0] > 1:
        return None
    # The Fiedler vector is monotone along a chain, and a few stray contacts do not upset it.
    order = np.argsort(np.linalg.eigh(csgraph.laplacian(touching))[1][:, 1].round(9), kind="stable")
    return order if order[0] < order[-1] else order[::-1]


def relative_depth(contacts: Contacts, layers: IntArray) -> FloatArray | None:
    """Each spot's depth from 0 to 1, given its layer's place in the stack; None if a layer lacks a boundary.

    Depth is constant on each boundary, and grows from one to the next by the median distance between them. In between
    it is harmonic. In the first and the last layer it is the distance from their one boundary.
    """
    last = layers.max()
    own, other = layers[contacts.inside], layers[contacts.outside]
    depth, top_depth = np.zeros(len(layers)), 0.0
    for layer in range(last + 1):
        spots = np.flatnonzero(layers == layer)
        points = contacts.coords[spots]
        up, down = (own == layer) & (other < layer), (own == layer) & (other > layer)
        if (layer > 0 and not up.any()) or (layer < last and not down.any()):
            return None
        top, bottom = contacts.midpoints(up), contacts.midpoints(down)
        if layer == 0:
            depth[spots] = -distance_to(bottom, points)
        elif layer == last:
            depth[spots] = top_depth + distance_to(top, points)
        else:
            shorter, longer = sorted([top, bottom], key=len)
            thickness = np.median(distance_to(longer, shorter))
            above, below = distance_to(top, points), distance_to(bottom, points)
            n_up, n_down = (np.bincount(contacts.inside[edges], minlength=len(layers))[spots] for edges in (up, down))
            guess = above / np.maximum(above + below, 1e-300)
            depth[spots] = top_depth + thickness * _harmonic(contacts.graph[spots][:, spots], n_up, n_down, guess)
            top_depth += thickness
    return (depth - depth.min()) / (np.ptp(depth) or 1)


def _harmonic(graph: sparse.csr_array, n_up: IntArray, n_down: IntArray, guess: FloatArray) -> FloatArray:
    """The function that is the mean of its neighbours, 0 halfway along the edges up and 1 halfway along those down."""
    pull = 1e-9  # An island that reaches neither boundary keeps the guess.
    diagonal = graph.sum(axis=1) + 2 * (n_up + n_down) + pull
    system = sparse.diags_array(diagonal) - graph
    # An exact solution for small connected patches carries the boundaries across a thick layer in a few steps.
    within_runs = keep_edges(graph, graph.indices // _SPOTS_PER_PATCH == entry_owners(graph) // _SPOTS_PER_PATCH)
    patch = csgraph.connected_components(within_runs, directed=False)[1]
    members = sparse.csr_array((np.ones(len(patch)), patch, np.arange(len(patch) + 1)))
    coarse = splu((members.T @ system @ members).tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})

    def correction(residual: FloatArray) -> FloatArray:
        stop_if_interrupted()
        return residual / diagonal + coarse.solve(residual @ members)[patch]

    return cg(system, 2 * n_down + pull * guess, guess, rtol=1e-8, M=LinearOperator(system.shape, correction))[0]
