"""SpaGCN's clustering: one graph convolution, trained to sharpen soft assignments to fixed centres."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, sparse

from svgenes._model.section import Histology
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.graphs import neighbor_graph
from svgenes._space.neighbors import nearest_neighbors, neighbor_distances
from svgenes._space.representatives import thinned
from svgenes._tools.alignment import squared_distances
from svgenes._tools.chosen import ChosenGenes
from svgenes._tools.domains import require_distinct
from svgenes._tools.expression import components, logged
from svgenes._tools.neighborhoods import spot_colours
from svgenes._tools.smoothing import neighborhood_mean
from svgenes._types import FloatArray, IntArray
from svgenes.methods import Section

_N_COMPONENTS = 50
_NEIGHBOR_WEIGHT = 0.5
# The neighbours together weigh half a spot, so the kernel has vanished well before the last of these.
_N_NEIGHBORS = 30
_EPOCHS, _RATE, _TOLERANCE = 200, 0.05, 0.005
_ALPHA = 0.2
#: In a larger study the layer is trained on this many evenly spread spots, and then applied to all.
_TRAINING_SPOTS = 20_000


def spagcn_domains(chosen: Sequence[ChosenGenes], n_domains: int) -> IntArray:
    """Label the spots of all sections, one section after another."""
    from sklearn.cluster import KMeans

    sections = [each.section for each in chosen]
    rng = np.random.default_rng(sections[0].seed)
    scores = components(logged(chosen), _N_COMPONENTS)
    convolved = np.vstack([_adjacency(section) @ part for section, part in zip(sections, scores)])
    require_distinct(convolved, n_domains)
    width = convolved.shape[1]
    weights = rng.uniform(-1, 1, (width + 1, width)) / np.sqrt(width)
    sample = thinned(convolved, _TRAINING_SPOTS)
    inputs = np.c_[sample, np.ones(len(sample))]
    centres = KMeans(n_domains, n_init=20, random_state=rng.integers(2**31)).fit(inputs @ weights).cluster_centers_
    weights = _trained(inputs, weights, centres)
    # The likeliest centre is the nearest.
    offsets = np.vecdot(weights[-1] - centres / 2, centres)
    labels = (convolved @ (weights[:-1] @ centres.T) + offsets).argmax(axis=1)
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
    """Centres x spots: the assignments q, and the distances u from which they come."""
    distances = 1 + 1e-8 + squared_distances(centres, embedded) / _ALPHA
    affinity = distances ** -(_ALPHA + 1)
    return affinity / affinity.sum(axis=0), distances


def loss_slopes(assigned: FloatArray, distances: FloatArray, target: FloatArray) -> FloatArray:
    """Centres x spots: how the mean Kullback-Leibler divergence from ``target`` grows with half a squared distance."""
    pull = target * assigned / (assigned + 1e-6)
    return 2 * (_ALPHA + 1) / _ALPHA / target.shape[1] * (pull - assigned * pull.sum(axis=0)) / distances


def _trained(inputs: FloatArray, weights: FloatArray, centres: FloatArray) -> FloatArray:
    """The weights after full-batch Adam, which ends when the labels settle."""
    first, second = np.zeros_like(weights), np.zeros_like(weights)
    previous, embedded = None, np.empty((len(inputs), weights.shape[1]))
    for epoch in range(_EPOCHS):
        stop_if_interrupted()
        assigned, distances = soft_assignments(np.matmul(inputs, weights, out=embedded), centres)
        if epoch % 3 == 0:
            target = assigned**2 / assigned.sum(axis=1, keepdims=True)
            target /= target.sum(axis=0)
        slopes = loss_slopes(assigned, distances, target)
        embedded *= slopes.sum(axis=0)[:, None]
        gradient = inputs.T @ embedded - (slopes @ inputs).T @ centres
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        step = first / (1 - 0.9 ** (epoch + 1)) / (np.sqrt(second / (1 - 0.999 ** (epoch + 1))) + 1e-8)
        weights = weights - _RATE * step
        labels = assigned.argmax(axis=0)
        if epoch % 3 == 1 and (labels != previous).mean() < _TOLERANCE:
            break
        previous = labels
    return weights


def _refined(section: Section, labels: IntArray, n_domains: int) -> IntArray:
    """Adopt the label of most of the six neighbours, where the spot's own is in a minority."""
    members = neighborhood_mean(section.coords, n_jobs=section.n_jobs).astype(bool)
    votes = members @ np.eye(n_domains)[labels]
    outvoted = (votes.max(axis=1) > 3) & (votes[np.arange(len(labels)), labels] < 3)
    return np.where(outvoted, votes.argmax(axis=1), labels)
