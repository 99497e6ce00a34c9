"""One-dimensional maximisation for many genes at once, from values on a grid that they share."""

from dataclasses import dataclass

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray


def grid_maximum(values: FloatArray, nodes: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Maximise a smooth function, given along the last axis at five or more ascending ``nodes``.

    Returns the maximum of the quartic through the best node and its neighbours, and its place as a fractional index.
    """
    rows = np.ascontiguousarray(values, float).reshape(-1, len(nodes))
    best, place = _quartic_maximum(rows, np.ascontiguousarray(nodes, float)).reshape(2, *values.shape[:-1])
    return best, np.interp(place, nodes, np.arange(len(nodes)))


def value_at(values: FloatArray, index: FloatArray) -> FloatArray:
    """Interpolate linearly along the last axis, at one fractional index per row."""
    below = np.clip(np.nan_to_num(index), 0, values.shape[-1] - 2).astype(int)
    lower, upper = (np.take_along_axis(values, below[..., None] + step, axis=-1)[..., 0] for step in (0, 1))
    return lower + (index - below) * (upper - lower)


@dataclass(frozen=True, eq=False)
class RatioGrid:
    """Values of g, from zero up, for the likelihood of a covariance proportional to ``I + g K``."""

    ratios: FloatArray
    #: A typical eigenvalue of K. The log-likelihood is close to a parabola in ``log(1 + g * typical)``.
    typical: float

    @classmethod
    def spanning(cls, least: float, most: float, n_points: int, typical: float) -> "RatioGrid":
        """Zero, then geometric steps."""
        return cls(np.r_[0, np.geomspace(least, max(most, 10 * least), n_points - 1)], typical)

    @property
    def nodes(self) -> FloatArray:
        """The ratios on the scale on which they are interpolated."""
        return np.log1p(self.ratios * self.typical)

    def maximise(self, log_likelihood: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The maximum along the last axis, and its fractional index."""
        return grid_maximum(log_likelihood, self.nodes)

    def ratio_at(self, index: FloatArray) -> FloatArray:
        """The ratio at a fractional index."""
        return np.expm1(np.interp(index, np.arange(len(self.ratios)), self.nodes)) / self.typical


@kernel
def _quartic_maximum(values: FloatArray, nodes: FloatArray) -> FloatArray:
    n_rows, n_nodes = values.shape
    found = np.empty((2, n_rows))
    terms = np.empty(5)
    for row in range(n_rows):
        top = 0
        for node in range(1, n_nodes):
            if values[row, node] > values[row, top]:
                top = node
        first = min(max(top - 2, 0), n_nodes - 5)
        for k in range(5):
            terms[k] = values[row, first + k]
        for order in range(1, 5):  # Newton's divided differences.
            for k in range(4, order - 1, -1):
                terms[k] = (terms[k] - terms[k - 1]) / (nodes[first + k] - nodes[first + k - order])
        best, place = values[row, top], nodes[top]
        low, high = nodes[max(top - 1, 0)], nodes[min(top + 1, n_nodes - 1)]
        for _ in range(4):
            step = (high - low) / 12
            for k in range(1, 12):
                x, value = low + k * step, terms[4]
                for order in range(3, -1, -1):
                    value = terms[order] + (x - nodes[first + order]) * value
                if value > best:
                    best, place = value, x
            low, high = max(low, place - step), min(high, place + step)
        found[0, row], found[1, row] = best, place
    return found
