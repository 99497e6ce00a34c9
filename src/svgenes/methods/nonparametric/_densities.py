"""singleCellHaystack's two kernel density estimates, and the divergence of each from that of all spots."""

import numpy as np
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

from svgenes._space.gaps import close_gaps
from svgenes._space.order import snapped
from svgenes._space.representatives import thinned
from svgenes._types import FloatArray, IntArray
from svgenes.methods import Section, UntestableSectionError

_MOST_NODES_PER_AXIS = 80
_SPOTS_AT_A_TIME = 1024


class GridDensities:
    """On a grid of about 40 x 40 nodes, where the Gaussian kernel is a product of one factor for each axis."""

    def __init__(self, coords: FloatArray) -> None:
        self.factors = [_axis_factors(axis) for axis in close_gaps(coords).T]
        self.total = self.of(np.arange(len(coords)))
        self.pseudocount = np.quantile(self.total[self.total > 0], 0.01)
        self.log_reference = _log_shares(self.total + self.pseudocount)

    def of(self, spots: IntArray) -> FloatArray:
        """The density of these spots at each node."""
        parts = (spots[start : start + _SPOTS_AT_A_TIME] for start in range(0, max(len(spots), 1), _SPOTS_AT_A_TIME))
        x, y = self.factors
        return np.ravel(sum(x[part].T @ y[part] for part in parts))

    def divergence(self, densities: FloatArray) -> FloatArray:
        """For sets x nodes: that of each set plus that of its complement."""
        inside, outside = densities + self.pseudocount, np.maximum(self.total - densities, 0) + self.pseudocount
        return _divergence(inside, self.log_reference) + _divergence(outside, self.log_reference)

    def expected(self, sizes: FloatArray, noise: float) -> FloatArray:
        """Roughly the divergence of random sets: what the pseudocount alone causes, plus sampling noise."""
        share = sizes / len(self.factors[0])
        return self.divergence(np.outer(share, self.total)) + noise * ((1 - share) / share + share / (1 - share))


class CentreDensities:
    """At k-means centres of the standardised positions."""

    def __init__(self, section: Section) -> None:
        from sklearn.cluster import KMeans

        points = snapped(close_gaps(section.coords))
        points /= np.where(points.std(axis=0) > 0, points.std(axis=0), 1)
        sample = np.unique(thinned(points, 5000), axis=0)
        if len(sample) < 6:
            raise UntestableSectionError("the spots have fewer than 6 distinct positions")
        with threadpool_limits(1, "openmp"):
            clusters = KMeans(min(100, len(sample) // 3), n_init=10, random_state=section.seed % 2**32).fit(sample)
        bandwidth = np.median(cdist(sample, clusters.cluster_centers_).min(axis=1))
        #: Spots x centres.
        self.kernels = _gaussian(cdist(points / bandwidth, clusters.cluster_centers_ / bandwidth))
        self.log_reference = _log_shares(self.kernels.sum(axis=0))

    def of(self, spots: IntArray) -> FloatArray:
        """The density of these spots at each centre."""
        return self.kernels[spots].sum(axis=0)

    def divergence(self, densities: FloatArray) -> FloatArray:
        """For sets x centres."""
        return _divergence(densities, self.log_reference)

    def expected(self, sizes: FloatArray, noise: float) -> FloatArray:
        """Roughly the divergence of random sets, which is all sampling noise."""
        return noise * (len(self.kernels) - sizes) / sizes


def _axis_factors(axis: FloatArray) -> FloatArray:
    """Spots x nodes: 25 steps between the 10% and 90% quantiles, and enough more to pass the outermost spots."""
    low, lower, upper, high = np.quantile(axis, [0.1, 0.25, 0.75, 0.9])
    if high == low:
        raise UntestableSectionError("nearly all spots share one of their coordinates")
    bandwidth = 1.06 * min(axis.std(ddof=1), (upper - lower) / 1.34 or np.inf) * len(axis) ** -0.2
    step = (high - low) / 25
    before, after = np.ceil((np.array([low - axis.min(), axis.max() - high]) + bandwidth) / step)
    nodes = np.linspace(low - before * step, high + after * step, min(int(25 + before + after), _MOST_NODES_PER_AXIS))
    return _gaussian((axis[:, None] - nodes) / bandwidth)


def _gaussian(distances: FloatArray) -> FloatArray:
    """Overwrites its argument. The floor keeps products from underflowing, which is slow."""
    np.square(distances, out=distances)
    distances *= -0.5
    return np.exp(np.maximum(distances, -300, out=distances), out=distances)


def _log_shares(densities: FloatArray) -> FloatArray:
    return np.log(densities / densities.sum(axis=-1, keepdims=True))


def _divergence(densities: FloatArray, log_reference: FloatArray) -> FloatArray:
    return np.einsum("ij,ij->i", densities, _log_shares(densities) - log_reference) / densities.sum(axis=1)
