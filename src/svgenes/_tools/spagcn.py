"""SpaGCN's clustering: one graph convolution, trained to sharpen soft assignments to fixed centres."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, sparse

from svgenes._model.section import Histology
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.graphs import neighbor_graph
from svgenes._space.neighbors import nearest_neighbors, neighbor_distances
from svgenes._space.representatives import thinned
from svgenes._tools.domains import require_distinct
from svgenes._tools.expression import Expression
from svgenes._tools.neighborhoods import spot_colours
from svgenes._tools.smoothing import neighborhood_mean
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods import Section

_N_COMPONENTS = 50
_NEIGHBOR_WEIGHT = 0.5
# The neighbours together weigh half a spot, so the kernel has vanished well before the last of these.
_N_NEIGHBORS = 30
_EPOCHS, _RATE, _TOLERANCE = 200, 0.05, 0.005
_ALPHA = 0.2


def spagcn_domains(sections: Sequence[Section], counts: Sequence[Block], n_domains: int) -> IntArray:
    """Label the spots of all sections, one section after another."""
    from sklearn.cluster import KMeans

    rng = np.random.default_rng(sections[0].seed)
    scores = Expression.of(sections, counts, scaled=False).components(_N_COMPONENTS, sections[0].seed)
    convolved = np.vstack([_adjacency(section) @ part for section, part in zip(sections, scores)])
    require_distinct(convolved, n_domains)
    width = convolved.shape[1]
    inputs = np.c_[convolved, np.ones(len(convolved))]
    weights = rng.uniform(-1, 1, (width + 1, width)) / np.sqrt(width)
    sample = thinned(inputs, 20_000) @ weights
    centres = KMeans(n_domains, n_init=20, random_state=rng.integers(2**31)).fit(sample).cluster_centers_
    labels = _train(inputs, weights, centres)
    ends = np.cumsum([section.n_spots for section in sections])
    return np.concatenate([_refined(*pair, n_domains) for pair in zip(sections, np.split(labels, ends[:-1]))])


def _adjacency(section: Section) -> sparse.csr_array:
    """Gaussian weights, with the length at which a spot's neighbours weigh half as much as the spot."""
    points = section.coords
    if section.histology is not None:
        points = np.c_[points, _colour_axis(section.histology) * points.std(axis=0).max()]
    neighbors = nearest_neighbors(points, _N_NEIGHBORS, section.n_jobs)
    squares = neighbor_distances(points, neighbors) ** 2
    sample = thinned(squares, 5000)
    sample, n_sampled = sample[sample > 0], len(sample)

    def excess(log_length: float) -> float:
        return np.exp(-sample / (2 * np.exp(2 * log_length))).sum() / n_sampled - _NEIGHBOR_WEIGHT

    low, high = np.log([sample.min(), sample.max()]) / 2 + [-3, 3] if len(sample) else (0, 0)
    length = np.exp(optimize.brentq(excess, low, high) if excess(high) > 0 else high)
    return neighbor_graph(neighbors, np.exp(-squares / (2 * length**2))) + sparse.eye_array(len(points))


def _colour_axis(histology: Histology) -> FloatArray:
    """Each spot's mean colour, its channels weighted by their variances, standardised."""
    colours = spot_colours(histology)
    shade = colours @ colours.var(axis=0)
    return (shade - shade.mean()) / (shade.std() or 1)


def soft_assignments(embedded: FloatArray, centres: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Spots x centres: the assignments q, and the distances u from which they come."""
    squares = (embedded**2).sum(axis=1)[:, None] - 2 * embedded @ centres.T + (centres**2).sum(axis=1)
    distances = 1 + 1e-8 + np.maximum(squares, 0) / _ALPHA
    affinity = distances ** -(_ALPHA + 1)
    return affinity / affinity.sum(axis=1, keepdims=True), distances


def loss_gradient(embedded: FloatArray, centres: FloatArray, target: FloatArray) -> FloatArray:
    """The gradient in ``embedded`` of the mean Kullback-Leibler divergence of the assignments from ``target``."""
    assigned, distances = soft_assignments(embedded, centres)
    pull = target * assigned / (assigned + 1e-6)
    pull = (pull - assigned * pull.sum(axis=1, keepdims=True)) / distances
    return 2 * (_ALPHA + 1) / _ALPHA / len(embedded) * (pull.sum(axis=1, keepdims=True) * embedded - pull @ centres)


def _train(inputs: FloatArray, weights: FloatArray, centres: FloatArray) -> IntArray:
    """Full-batch Adam, until the labels settle."""
    first, second = np.zeros_like(weights), np.zeros_like(weights)
    previous = None
    for epoch in range(_EPOCHS):
        stop_if_interrupted()
        embedded = inputs @ weights
        assigned = soft_assignments(embedded, centres)[0]
        if epoch % 3 == 0:
            target = assigned**2 / assigned.sum(axis=0)
            target /= target.sum(axis=1, keepdims=True)
        gradient = inputs.T @ loss_gradient(embedded, centres, target)
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        step = first / (1 - 0.9 ** (epoch + 1)) / (np.sqrt(second / (1 - 0.999 ** (epoch + 1))) + 1e-8)
        weights = weights - _RATE * step
        labels = assigned.argmax(axis=1)
        if epoch % 3 == 1 and (labels != previous).mean() < _TOLERANCE:
            break
        previous = labels
    return soft_assignments(inputs @ weights, centres)[0].argmax(axis=1)


def _refined(section: Section, labels: IntArray, n_domains: int) -> IntArray:
    """Adopt the label of most of the six neighbours, where the spot's own is in a minority."""
    members = neighborhood_mean(section.coords, n_jobs=section.n_jobs).astype(bool)
    votes = members @ np.eye(n_domains)[labels]
    outvoted = (votes.max(axis=1) > 3) & (votes[np.arange(len(labels)), labels] < 3)
    return np.where(outvoted, votes.argmax(axis=1), labels)
