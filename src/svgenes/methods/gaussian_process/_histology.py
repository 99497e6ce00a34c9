"""SpatialDE's automatic expression histology: a mixture of Gaussian processes, each of which several genes share."""

import numpy as np
from scipy import special

from svgenes._stats.spectrum import Spectrum
from svgenes._types import FloatArray

_MAX_STEPS = 100


def fit_patterns(spectrum: Spectrum, values: FloatArray, n_patterns: int) -> tuple[FloatArray, FloatArray]:
    """From centred genes x sites, best gene first: patterns x sites, largest first, and genes x patterns memberships.

    Each standardised gene is one pattern plus noise, and the patterns have the kernel as their covariance. The
    posterior is variational, with patterns independent of memberships.
    """
    n_genes, n_sites = values.shape
    rotated = spectrum.rotate(values / values.std(axis=1, keepdims=True)).astype(float)
    shares, noise = _start(rotated * np.sqrt(spectrum.values / (1 + spectrum.values)), n_patterns), 1.0
    for _ in range(_MAX_STEPS):
        sizes = shares.sum(axis=0)
        variances = 1 / (1 / spectrum.values + sizes[:, None] / noise)
        patterns = variances * (shares.T @ rotated) / noise
        squares = n_sites - 2 * rotated @ patterns.T + (patterns**2 + variances).sum(axis=1)
        noise = np.vdot(shares, squares) / (n_genes * n_sites)
        previous, shares = shares, special.softmax(np.log(sizes) - squares / (2 * noise), axis=1)
        if np.abs(shares - previous).max() < 1e-3:
            break
    members = np.bincount(shares.argmax(axis=1))
    order = np.argsort(-members, kind="stable")[: np.count_nonzero(members)]
    return spectrum.expand(patterns[order]).astype(float), shares[:, order]


def _start(smoothed: FloatArray, n_patterns: int) -> FloatArray:
    """Each gene with the nearest of some seeds. The next seed is the one that would explain most of what is left."""
    directions = smoothed[:200] / np.linalg.norm(smoothed[:200], axis=1, keepdims=True).clip(1e-300)
    explained = np.maximum(directions @ smoothed.T, 0) ** 2
    seeds, best = [], np.zeros(len(smoothed))
    for _ in range(n_patterns):
        seeds.append(np.maximum(explained, best).sum(axis=1).argmax())
        best = np.maximum(best, explained[seeds[-1]])
    return np.eye(n_patterns)[explained[seeds].argmax(axis=0)]
