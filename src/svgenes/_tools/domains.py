"""The default way to find domains: a Gaussian mixture on spatially smoothed components."""

from collections.abc import Sequence

import numpy as np

from svgenes._runtime.threads import thread_map
from svgenes._space.representatives import thinned
from svgenes._tools.chosen import ChosenGenes
from svgenes._tools.expression import components, standardised
from svgenes._tools.smoothing import neighborhood_mean, smoothed
from svgenes._types import FloatArray, IntArray

_N_COMPONENTS = 30
_N_SPATIAL_COMPONENTS = 15
_N_STARTS = 12
_FIT_SPOTS = 15_000
_MOST_STEPS = 12


def mixture_domains(sections: Sequence[ChosenGenes], n_domains: int, n_steps: int | None) -> IntArray:
    """Label the spots of all sections, one section after another."""
    seed, n_jobs = sections[0].section.seed, sections[0].section.n_jobs
    scores = components(standardised(sections), _N_COMPONENTS)
    means = [neighborhood_mean(each.section.coords, n_jobs=n_jobs) for each in sections]
    # Of the principal components, keep the directions in which spots covary with their neighbours.
    lagged = sum(part.T @ (mean @ part - mean.diagonal()[:, None] * part) for part, mean in zip(scores, means))
    directions = np.linalg.eigh(lagged + np.transpose(lagged))[1][:, ::-1][:, :_N_SPATIAL_COMPONENTS]
    features = np.vstack(
        [
            smoothed(part @ directions, mean, _steps_for(len(part), n_domains) if n_steps is None else n_steps)
            for part, mean in zip(scores, means)
        ]
    )
    # A very distinct region, such as white matter, also varies most, and would otherwise be cut into several domains.
    features /= np.cbrt(np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12))
    return _fit_mixture(features, n_domains, seed, n_jobs)


def _steps_for(n_spots: int, n_domains: int) -> int:
    """Smooth more where domains are many spots wide, and little where it would erase them."""
    return int(np.clip(round(np.sqrt(n_spots) / n_domains / 2), 1, _MOST_STEPS))


def _fit_mixture(features: FloatArray, n_domains: int, seed: int, n_jobs: int) -> IntArray:
    from sklearn.mixture import GaussianMixture
    from threadpoolctl import threadpool_limits

    sample = thinned(features, _FIT_SPOTS)
    require_distinct(sample, n_domains)

    def fit(state: int) -> GaussianMixture:
        mixture = GaussianMixture(n_domains, covariance_type="tied", max_iter=1000, random_state=state)
        with threadpool_limits(1, "openmp"):
            return mixture.fit(sample)

    starts = np.random.default_rng(seed).integers(2**31, size=_N_STARTS)
    return max(thread_map(fit, starts, n_jobs), key=lambda mixture: mixture.lower_bound_).predict(features)


def require_distinct(features: FloatArray, n_domains: int) -> None:
    """Refuse features that cannot fill this many clusters."""
    if not features.size or len(np.unique(thinned(features, _FIT_SPOTS).round(9), axis=0)) < n_domains:
        raise ValueError(f"The chosen genes vary too little to tell {n_domains} domains apart.")
