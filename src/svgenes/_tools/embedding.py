"""The neighbourhoods of all sections in one space of a few components."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from svgenes._space.representatives import thinned
from svgenes._tools.alignment import Baseline, baselines
from svgenes._tools.expression import principal_axes
from svgenes._tools.neighborhoods import Neighborhoods
from svgenes._tools.smoothing import smoothed
from svgenes._types import FloatArray, IntArray

#: Counts are pooled by this part of a step before the logarithm, which then tells a zero among zeros from a dropout.
POOLING = 0.25
_N_COMPONENTS = 20
_CLIP = 3.0
_FIT_NODES, _LEAST_FIT_NODES, _CHUNK = 12_000, 200, 1024


@dataclass(frozen=True, eq=False)
class Embedding:
    """Principal components of pooled, logged and standardised genes."""

    baselines: Sequence[Baseline]
    pooling: float
    centre: FloatArray
    scale: FloatArray
    #: Genes x components.
    axes: FloatArray

    @classmethod
    def of(cls, sections: Sequence[Neighborhoods], pooling: float = POOLING) -> "Embedding":
        """Fit to evenly spread nodes of each section."""
        n_nodes = sum(map(len, sections))
        found = baselines(sections, pooling)
        samples = [
            thinned(np.arange(len(each)), max(_FIT_NODES * len(each) // n_nodes, _LEAST_FIT_NODES)) for each in sections
        ]
        values = np.vstack([part for each in zip(sections, found, samples) for part in _in_chunks(*each, pooling)])
        centre, spread = values.mean(axis=0, dtype=float).astype(np.float32), values.std(axis=0)
        scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-4 * (np.abs(centre) + 1e-6))
        values = _standardised(values, centre, scale)
        values -= values.mean(axis=0)
        return cls(found, pooling, centre, scale, principal_axes(values, _N_COMPONENTS))

    def scores(self, sections: Sequence[Neighborhoods], pooling: float | None = None) -> list[FloatArray]:
        """For each section, nodes x components."""

        def project(values: FloatArray) -> FloatArray:
            return _standardised(values, self.centre, self.scale) @ self.axes

        n_steps = self.pooling if pooling is None else pooling
        return [
            np.vstack(_in_chunks(each, baseline, np.arange(len(each)), n_steps, project))
            for each, baseline in zip(sections, self.baselines, strict=True)
        ]


def _in_chunks(
    section: Neighborhoods, baseline: Baseline, nodes: IntArray, pooling: float, then: Callable = np.asarray
) -> list[FloatArray]:
    """The nodes' rates against the baseline, a few at a time, as all their neighbours' rows become dense."""
    chunks = np.array_split(nodes, -(-len(nodes) // _CHUNK))
    return section.section.map(lambda own: then(baseline.relative(section.rates(own, pooling))), chunks)


def _standardised(values: FloatArray, centre: FloatArray, scale: FloatArray) -> FloatArray:
    values -= centre
    values *= scale
    return np.clip(values, -2 * _CLIP, _CLIP, out=values)


def profiles(
    sections: Sequence[Neighborhoods], scores: Sequence[FloatArray], n_steps: float, compression: float
) -> FloatArray:
    """All nodes x components, smoothed, and divided by this power of their distance from the mean.

    A very distinct region, such as white matter, also varies most, and would otherwise be cut into several domains.
    """
    values = np.vstack([smoothed(part, each.mean, n_steps) for each, part in zip(sections, scores)])
    values -= values.mean(axis=0, dtype=float)
    return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12) ** compression
