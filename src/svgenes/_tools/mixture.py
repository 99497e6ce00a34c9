"""A Gaussian mixture with a shared covariance, which starts with too many groups and drops the redundant ones."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize
from scipy.linalg import lapack

from svgenes._types import FloatArray

_KMEANS_STEPS, _STEPS, _STEPS_AFTER_DROP = 8, 20, 3
_LEAST_CERTAINTY = 0.6


@dataclass(frozen=True, eq=False)
class Mixture:
    """The groups' sizes and means, and a matrix that whitens the covariance within them."""

    sizes: FloatArray
    means: FloatArray
    whitening: FloatArray

    @classmethod
    def of(cls, points: FloatArray, shares: FloatArray, floor: float, softness: float = 1) -> "Mixture":
        """Estimate from groups x points of shares. ``floor`` is added to each variance, and ``softness`` scales all."""
        return cls.with_scatter(points, shares, _scatter(points, floor), softness)

    @classmethod
    def with_scatter(cls, points: FloatArray, shares: FloatArray, scatter: FloatArray, softness: float) -> "Mixture":
        """The same from the points' :func:`_scatter`, which all steps of a fit share."""
        sizes = shares.sum(axis=1, dtype=float) + 1e-6
        means = shares @ points / sizes[:, None]
        # LAPACK directly: at this size, the checks of the usual functions take three quarters of the time.
        upper, failed = lapack.dpotrf(softness / len(points) * (scatter - (means.T * sizes) @ means))
        if failed:
            raise np.linalg.LinAlgError("The covariance within the domains is not positive definite.")
        return cls(sizes, means, lapack.dtrtri(upper)[0])

    def shares(self, points: FloatArray) -> FloatArray:
        """Groups x points: the probability of each group."""
        white = self.means @ self.whitening
        odds = (white @ self.whitening.T).astype(points.dtype) @ points.T
        odds += (np.log(self.sizes) - np.vecdot(white, white) / 2).astype(odds.dtype)[:, None]
        odds -= odds.max(axis=0)
        # The limit keeps single precision away from denormal numbers, which are very slow.
        np.exp(np.maximum(odds, -30, out=odds), out=odds)
        odds /= odds.sum(axis=0)
        return odds

    def without_most_redundant(self, least_size: float) -> "Mixture":
        """Drop the group that is nearest to a blend of the others, as a rim between two domains is, or far too small.

        Above ``least_size`` a group's size plays no part, so domains can be very unequal.
        """
        white = self.means @ self.whitening
        # The heavy last row makes the weights of a blend sum to one.
        corners = np.vstack([white.T, np.full(len(white), 100.0)])
        others = ~np.eye(len(white), dtype=bool)
        misfits = np.array(
            [optimize.nnls(corners[:, rest], own, maxiter=100 * len(white))[1] for own, rest in zip(corners.T, others)]
        )
        kept = np.arange(len(white)) != np.argmin(misfits**2 * (self.sizes / (self.sizes + least_size)) ** 3)
        return Mixture(self.sizes[kept], self.means[kept], self.whitening)


def _scatter(points: FloatArray, floor: float) -> FloatArray:
    return points.T @ points + len(points) * floor * np.eye(points.shape[1])


def fit_mixture(
    points: FloatArray,
    n_groups: int,
    *,
    n_start: int,
    floor: float,
    softness: float,
    least_size: float,
    rng: np.random.Generator,
) -> Mixture:
    """Fit ``n_start`` groups to centred points by expectation-maximisation, then drop them one by one."""
    shares, scatter = kmeans(points, n_start, rng), _scatter(points, floor)
    for n_left in range(n_start, n_groups - 1, -1):
        for _ in range(_STEPS if n_left == n_start else _STEPS_AFTER_DROP):
            mixture = Mixture.with_scatter(points, shares, scatter, softness)
            shares = mixture.shares(points)
            # Where differences are faint, so soft a fit would let the groups melt into one.
            if shares.max(axis=0).sum() < _LEAST_CERTAINTY * len(points):
                softness *= 0.8
        if n_left > n_groups:
            shares = mixture.without_most_redundant(least_size).shares(points)
    return Mixture.with_scatter(points, shares, scatter, softness)


def kmeans(points: FloatArray, n_groups: int, rng: np.random.Generator) -> FloatArray:
    """Groups x points of zeros and ones: a few steps of k-means from the k-means++ start."""
    centres = points[rng.integers(len(points), size=n_groups)]
    squares = np.full(len(points), np.inf)
    for group in range(1, n_groups):
        squares = np.minimum(squares, np.einsum("pc,pc->p", offsets := points - centres[group - 1], offsets))
        cumulative = np.cumsum(squares)
        centres[group] = points[np.searchsorted(cumulative, rng.random() * cumulative[-1])]
    for _ in range(_KMEANS_STEPS):
        nearest = (np.vecdot(centres, centres) / 2 - points @ centres.T).argmin(axis=1)
        members = (nearest == np.arange(n_groups)[:, None]).astype("f4")
        centres = members @ points / np.maximum(members.sum(axis=1, keepdims=True), 1)
    return members
