"""The score test of one variance component, with the others fitted by restricted maximum likelihood."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from svgenes._types import FloatArray, IntArray

_MAX_STEPS = 20
#: A step that promises less log-likelihood is not taken.
_SETTLED = 0.005


@dataclass(frozen=True, eq=False)
class Components:
    """``y ~ N(0, noise * (I + sum(ratio[k] Z[k] Z[k]')))`` on ``df`` dimensions, known by products with the Z."""

    #: ``Z'Z`` for all components' columns side by side, and the component of each column, in ascending order.
    gram: FloatArray
    owner: IntArray
    df: int

    def tests(self, projection: FloatArray, squares: float) -> FloatArray:
        """From ``Z'y`` and ``y'y``, by component: its statistic, and the traces of that form's first three powers."""
        ratios, found = np.zeros(self.owner[-1] + 1), []
        for tested in range(len(ratios)):
            ratios[tested] = 0
            ratios, scores, covariance = self._fit(projection, squares, ratios, tested)
            own = self.owner == tested
            block = covariance[np.ix_(own, own)]
            found.append(
                [scores[own] @ scores[own], np.trace(block), np.vdot(block, block), np.vdot(block @ block, block)]
            )
        return np.transpose(found)

    def _fit(
        self, projection: FloatArray, squares: float, ratios: FloatArray, tested: int
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Fisher scoring from these ratios. Returns the best ones, and there ``Z'Py`` and ``Z'PZ`` for unit noise."""
        starts = np.searchsorted(self.owner, np.arange(len(ratios)))
        for _ in range(_MAX_STEPS):
            scores, covariance = self._conditioned(projection, squares, ratios)
            traces = np.add.reduceat(covariance.diagonal(), starts)
            gradient = np.add.reduceat(scores**2, starts) - traces
            information = np.add.reduceat(np.add.reduceat(covariance**2, starts, axis=1), starts)
            information -= np.outer(traces, traces) / self.df
            free = ((ratios > 0) | (gradient > 0)) & (np.arange(len(ratios)) != tested)
            step = np.zeros(len(ratios))
            step[free] = np.linalg.lstsq(information[np.ix_(free, free)], gradient[free])[0]
            if step @ gradient / 4 < _SETTLED:
                break
            ratios = np.clip(ratios + step, 0, 1e6)
        return ratios, scores, covariance

    def _conditioned(self, projection: FloatArray, squares: float, ratios: FloatArray) -> tuple[FloatArray, FloatArray]:
        active = np.flatnonzero(ratios[self.owner] > 1e-12)
        rows = self.gram[active]
        lower = np.linalg.cholesky(rows[:, active] + np.diag(1 / ratios[self.owner[active]]))
        whitened = linalg.solve_triangular(lower, np.c_[rows, projection[active]], lower=True, check_finite=False)
        explained = whitened.T @ whitened
        noise = (squares - explained[-1, -1]) / self.df
        return (projection - explained[-1, :-1]) / np.sqrt(noise), self.gram - explained[:-1, :-1]
