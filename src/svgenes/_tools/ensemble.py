"""The default way to find domains: what many mixtures, fitted at several degrees of smoothing, agree on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from svgenes._runtime.threads import thread_map
from svgenes._space.representatives import thinned
from svgenes._tools.domains import require_distinct
from svgenes._tools.embedding import profiles
from svgenes._tools.mixture import Mixture, fit_mixture
from svgenes._tools.neighborhoods import Neighborhoods
from svgenes._types import FloatArray, IntArray

_SCALES = (1 / 3, 1, 3)
_MOST_STEPS = 12
_FIT_NODES, _FIT_NODES_PER_DOMAIN = 1000, 100
_LEAST_NODES, _LEAST_SHARE = 15, 0.03


@dataclass(frozen=True, kw_only=True)
class Ensemble:
    """The method's constants. ``benchmarks/domains.py left_out`` varies them."""

    n_fits: int = 72
    #: The nodes on which the fits are compared.
    n_voters: int = 2000
    #: Multiplies the number of smoothing steps that the data suggest.
    smoothness: float = 4.0
    compression: float = 0.6
    #: The variance added to each component, as a share of the total. Faint contrasts then cannot make a domain.
    floor: float = 0.015
    #: Neighbours share their smoothed noise, so a plain mixture is too sure of itself.
    softness: float = 1.5
    #: A fit starts with up to this many times the groups that it ends with.
    excess: float = 2.0

    def steps(self, sections: Sequence[Neighborhoods], scores: Sequence[FloatArray], n_domains: int) -> float:
        """Smooth more where domains are many spots wide, and where single spots are noisy."""
        centred = [part - part.mean(axis=0) for part in scores]
        total = sum(part.T @ part for part in centred)
        lagged = sum(part.T @ _neighbors_mean(each, part) for each, part in zip(sections, centred))
        # The means of k domains span k - 1 directions.
        shared, directions = (
            each[..., 1 - n_domains :] for each in np.linalg.eigh((lagged + np.transpose(lagged)) / 2)
        )
        correlation = shared / np.maximum(((total @ directions) * directions).sum(axis=0), 1e-20)
        noise = np.mean(1 / np.clip(correlation, 0.1, 1) - 1)
        width = np.sqrt(np.median([len(each) for each in sections])) / n_domains
        return float(min(self.smoothness * noise * (width / 6) ** 1.5, _MOST_STEPS))

    def votes(
        self, sections: Sequence[Neighborhoods], scores: Sequence[FloatArray], n_domains: int, n_steps: float
    ) -> FloatArray:
        """All nodes x domains, rows summing to one: how often the fits put a node with each domain's members."""
        first = sections[0].section
        views = [profiles(sections, scores, scale * n_steps, self.compression) for scale in _SCALES]
        views = [view - view.mean(axis=0) for view in views]
        require_distinct(views[0], n_domains)

        def fit(number: int) -> tuple[FloatArray, Mixture]:
            view = views[number % len(views)]
            excess = 1 + (self.excess - 1) * (1 + number / self.n_fits) / 2
            return view, self._fit(view, n_domains, excess, np.random.default_rng([first.seed, number]))

        fits = list(thread_map(fit, range(self.n_fits), first.n_jobs))
        voters = thinned(np.arange(len(views[0])), max(self.n_voters, 20 * n_domains))
        shares = [mixture.shares(view[voters]) for view, mixture in fits]
        labels = _agreed_labels(np.vstack(shares), self.n_fits, n_domains)
        members = np.eye(n_domains, dtype=np.float32)[labels]
        members /= members.sum(axis=0)
        votes = np.zeros((len(views[0]), n_domains), np.float32)
        for (view, mixture), part in zip(fits, shares):
            votes += mixture.shares(view).T @ (part @ members)
        # A domain that wins nowhere keeps the nodes that founded it, so that there are as many as were asked for.
        while len(lost := np.setdiff1d(np.arange(n_domains), np.argmax(votes, axis=1))):
            founders = voters[labels == lost[0]]
            votes[founders, lost[0]] = 1.001 * votes[founders].max(axis=1)
        return votes / np.sum(votes, axis=1, keepdims=True)

    def _fit(self, view: FloatArray, n_domains: int, excess: float, rng: np.random.Generator) -> Mixture:
        stride = max(len(view) // max(_FIT_NODES, _FIT_NODES_PER_DOMAIN * n_domains), 1)
        points, typical = np.ascontiguousarray(view[rng.integers(stride) :: stride]), len(view) / n_domains
        return fit_mixture(
            points,
            n_domains,
            n_start=min(int(np.ceil(excess * n_domains)), n_domains + 20),
            # Many domains must be told apart by fainter contrasts.
            floor=self.floor * min(10 / n_domains, 1) * float(points.var(axis=0).sum()) + 1e-12,
            softness=self.softness,
            least_size=max(_LEAST_NODES, _LEAST_SHARE * typical) / stride,
            rng=rng,
        )


def _neighbors_mean(section: Neighborhoods, values: FloatArray) -> FloatArray:
    """The mean over each node's neighbours, without itself."""
    own = section.mean.diagonal()[:, None]
    return (section.mean @ values - own * values) / (1 - own)


def _agreed_labels(shares: FloatArray, n_fits: int, n_domains: int) -> IntArray:
    """Average linkage on the share of fits that separate two nodes; ``shares`` stacks all fits' groups."""
    apart = np.maximum(1 - shares.T @ shares / n_fits, 0)
    merges = hierarchy.linkage(squareform(apart, checks=False), "average")
    merges[:, 2] = np.arange(1, len(merges) + 1)  # Tied heights would give fewer domains than were asked for.
    return hierarchy.fcluster(merges, n_domains, "maxclust") - 1
