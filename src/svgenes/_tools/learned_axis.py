"""The main axis along which a tissue's expression changes: a principal curve that is smooth in space."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from svgenes._space.order import snapped
from svgenes._space.representatives import group_centres
from svgenes._space.splines import quadratic_splines
from svgenes._tools.chosen import ChosenGenes
from svgenes._tools.patches import patch_of_each
from svgenes._types import BoolArray, FloatArray, IntArray

_MOST_PATCHES = 1200
_N_NEIGHBORS = 7
_MOST_GENES, _N_COMPONENTS = 400, 8
_N_SPLINES, _N_DIRECTIONS, _ROUNDS = 8, 6, 8
_GRID = (np.arange(40) + 0.5) / 40
#: Steps of blurring for an axis that crosses the tissue; and how far along the axis a patch usually moves in a round.
_BROAD, _STRIDE = 6, 0.2


@dataclass(frozen=True, eq=False)
class Patched:
    """A section's expression in small patches, made of some of its spots alone."""

    #: Patches x genes: how far each lies above the gene's level in the section.
    residuals: FloatArray
    #: Along the tissue's principal axes, longest first.
    centres: FloatArray
    #: Patches x patches: the mean of each one's neighbours, without itself.
    around: sparse.csr_array
    #: All the section's spots x patches: interpolates between the nearest.
    to_spots: sparse.csr_array

    @classmethod
    def of(cls, chosen: ChosenGenes, drawing: BoolArray) -> "Patched":
        """From the counts of the ``drawing`` spots."""
        section = chosen.section
        points, spots = snapped(section.coords), np.flatnonzero(drawing)
        patch = patch_of_each(points[spots], -(-len(spots) // _MOST_PATCHES), section.n_jobs)
        members = sparse.csr_array((np.ones(len(spots)), (spots, patch)), shape=(section.n_spots, patch.max() + 1))
        sums = np.vstack(list(chosen.map(lambda block: (block.T @ members).toarray()))).T
        depth = members.T @ section.depth
        rates = sums / depth[:, None]
        if section.is_counts:
            # Scaled to one depth for all, as a root that kept the depth in would draw an axis from deep to shallow.
            rates = np.sqrt(rates * np.median(depth) + 3 / 8)
        tree = KDTree(group_centres(points[spots], patch))
        around = _weights(tree, tree.data, section.n_jobs, skip=1)
        centred = tree.data - tree.data.mean(axis=0)
        centres = centred @ np.linalg.eigh(centred.T @ centred)[1][:, ::-1]
        residuals = (rates - rates.mean(axis=0)).astype(np.float32)
        return cls(residuals, centres, around, _weights(tree, points, section.n_jobs))


def _weights(tree: KDTree, points: FloatArray, n_jobs: int, skip: int = 0) -> sparse.csr_array:
    """Points x the tree's points: Gaussian weights of the nearest, which sum to one."""
    distances, nearest = tree.query(points, range(1 + skip, min(_N_NEIGHBORS, tree.n) + 1), workers=n_jobs)
    weights = np.exp(-3 * (distances / np.maximum(distances[:, -1:], 1)) ** 2)
    weights /= weights.sum(axis=1, keepdims=True)
    starts = np.arange(0, weights.size + 1, weights.shape[1])
    return sparse.csr_array((weights.ravel(), nearest.ravel(), starts), shape=(len(points), tree.n))


def learn(sections: Sequence[Patched], genes: IntArray) -> list[FloatArray]:
    """For each section's spots, their place from 0 to 1 on one axis that all sections share.

    The largest section tries several starts. The curve that fits it best then places the patches of all sections.
    """
    sizes = np.cumsum([len(section.residuals) for section in sections])[:-1]
    around = sparse.block_diag([section.around for section in sections], format="csr")
    components = _components(np.vstack([section.residuals[:, genes] for section in sections]), around)
    largest, own = max(zip(sections, np.split(components, sizes)), key=lambda pair: len(pair[1]))

    angles = np.arange(_N_DIRECTIONS) * np.pi / _N_DIRECTIONS
    straight = [*(largest.centres[:, :2] @ [np.cos(angles), np.sin(angles)]).T, *largest.centres.T[2:]]
    starts = [(start, _BROAD) for start in straight]
    starts += [(_blurred(start, largest.around, 1), blur) for start in own.T[-2:] for blur in (0, _BROAD)]
    tried = [(_refined(own, largest.around, start, blur), blur) for start, blur in starts]
    # Judged by where its neighbours lie, a patch cannot gain from an axis that follows its own noise.
    places, blur = min(tried, key=lambda each: _curve(own, _even(largest.around @ each[0]))[1])
    if len(sections) > 1:
        curve, misfit = _curve(own, _even(places))
        places = _refined(components, around, _blurred(_placed(components, curve, misfit), around, blur + 1), blur)

    by_spot = [section.to_spots @ each for section, each in zip(sections, np.split(_even(places), sizes))]
    return np.split(_even(np.concatenate(by_spot)), np.cumsum([len(each) for each in by_spot])[:-1])


def _components(own: FloatArray, around: sparse.csr_array) -> FloatArray:
    """Patches x the main patterns, strongest last. What a patch shares with its neighbours is pattern, not noise."""
    near = around @ own
    pattern, total = (own * near).mean(axis=0), np.maximum((own**2).mean(axis=0), 1e-30)
    best = np.argsort(-pattern / total, kind="stable")[:_MOST_GENES]
    noise = np.sqrt(np.maximum(total - pattern, total / 10))[best]
    own, near = own[:, best] / noise, near[:, best] / noise
    shared = own.T @ near
    strengths, loadings = np.linalg.eigh(shared + shared.T)
    # Noise gives eigenvalues of both signs alike, so the most negative one shows how far it reaches.
    components = own @ loadings[:, -np.clip((strengths > -1.5 * strengths[0]).sum(), 1, _N_COMPONENTS) :]
    # With the root of its own spread, the strongest contrast does not drown the finer steps on either side of it.
    return components / np.sqrt(np.maximum(components.std(axis=0), 1e-30))


def _refined(components: FloatArray, around: sparse.csr_array, places: FloatArray, blur: int) -> FloatArray:
    """In turn, fit a curve of expression along the axis, and move each patch to where the curve resembles it."""
    values = _blurred(components, around, min(blur, 1))
    for _ in range(_ROUNDS):
        places = _even(places)
        places = _blurred(_placed(values, *_curve(values, places), near=places), around, blur)
    return places


def _curve(components: FloatArray, places: FloatArray) -> tuple[FloatArray, float]:
    """A spline of the components at each point of the grid, and the mean square that it leaves."""
    splines = quadratic_splines(places, _N_SPLINES)[0]
    coefficients = np.linalg.lstsq(splines.T @ splines, splines.T @ components)[0]
    misfit = float(((components - splines @ coefficients) ** 2).mean())
    return quadratic_splines(_GRID, _N_SPLINES)[0] @ coefficients, misfit + 1e-12


def _placed(components: FloatArray, curve: FloatArray, misfit: float, near: FloatArray | None = None) -> FloatArray:
    """Each patch's posterior mean place on the curve."""
    logs = (components @ curve.T - (curve**2).sum(axis=1) / 2) / misfit
    if near is not None:
        logs -= ((_GRID - near[:, None]) / _STRIDE) ** 2 / 2
    weights = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), -40))
    return weights @ _GRID / weights.sum(axis=1)


def _blurred(values: FloatArray, around: sparse.csr_array, n_steps: int) -> FloatArray:
    for _ in range(n_steps):
        values = (values + 2 * (around @ values)) / 3
    return values


def _even(places: FloatArray) -> FloatArray:
    """Ranks, from 0 to 1."""
    _, among_distinct, ties = np.unique(places, return_inverse=True, return_counts=True)
    return ((2 * np.cumsum(ties) - ties - 1) / (2 * (len(places) - 1)))[among_distinct]
