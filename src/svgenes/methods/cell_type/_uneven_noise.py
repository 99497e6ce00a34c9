"""Celina's null for one cell type: an intercept, its weight x, and noise proportional to ``1 + ratio * x**2``."""

from dataclasses import dataclass

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.design import solve
from svgenes._stats.search import RatioGrid, value_at
from svgenes._types import FloatArray
from svgenes.methods.cell_type._type_kernels import Kernels


@dataclass(frozen=True, eq=False)
class UnevenNoise:
    """What the fits of all genes share."""

    #: Per spot: x squared, and x standardised, or zero if it is the same everywhere.
    squares: FloatArray
    slope: FloatArray
    #: None within one label, where the noise is even and no ratio changes the test.
    grid: RatioGrid | None
    #: By ratio: the information about intercept and slope, and the part of the deviance that no gene changes.
    information: FloatArray
    log_determinants: FloatArray
    #: Two x kernels x ratios: the logarithms of tr(PK) and of tr(PKPK).
    log_traces: FloatArray

    @classmethod
    def of(cls, kernels: Kernels, weight: FloatArray) -> "UnevenNoise":
        squares, is_even = weight**2, weight.std() < 1e-8 * weight.mean()
        typical = float(squares.mean())
        grid = None if is_even else RatioGrid.spanning(0.1 / typical, 100 / typical, 14, typical)
        slope = np.zeros_like(weight) if is_even else (weight - weight.mean()) / weight.std()
        columns = np.array([np.ones_like(weight), slope, weight])
        by_ratio = []
        for ratio in [0] if grid is None else grid.ratios:
            stop_if_interrupted()
            precision = 1 / (1 + ratio * squares)
            information = (columns[:2] * precision) @ columns[:2].T + np.diag([0, is_even])
            sums = kernels.sums(columns, precision * weight)
            fixed, traces = np.linalg.solve(np.linalg.cholesky(information), sums[:2]), []
            for factor in kernels.factors:
                whitened, explained = factor * np.sqrt(sums[2])[:, None], fixed @ factor
                gram = whitened.T @ whitened - explained.T @ explained
                traces.append((np.trace(gram), np.vdot(gram, gram)))
            by_ratio.append((information, np.linalg.slogdet(information)[1] - np.log(precision).sum(), traces))
        informations, log_determinants, all_traces = map(np.array, zip(*by_ratio))
        return cls(squares, slope, grid, informations, log_determinants, np.log(all_traces.T))

    def fit(self, residuals: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """By restricted maximum likelihood: ``Py``, the variance, and two x kernels x genes of traces."""
        if self.grid is None:
            return residuals, np.vecdot(residuals, residuals) / (len(self.slope) - 1), np.exp(self.log_traces)
        df, sums = len(self.slope) - 2, _sums_by_ratio(residuals, self.squares, self.slope, self.grid.ratios)
        left = sums[..., 2] - np.vecdot(sums[..., :2], solve(self.information, sums[..., :2]))
        index = self.grid.maximise(-(df * np.log(left) + self.log_determinants) / 2)[1]
        weighted = _weighted_residuals(residuals, self.squares, self.slope, np.nan_to_num(self.grid.ratio_at(index)))
        traces = np.exp(value_at(self.log_traces[:, :, None], index[None, None]))
        return weighted, np.vecdot(weighted, residuals) / df, traces


@kernel
def _sums_by_ratio(values: FloatArray, squares: FloatArray, slope: FloatArray, ratios: FloatArray) -> FloatArray:
    """Genes x ratios x 3: the weighted sums of y, of y times the slope's column, and of y squared."""
    sums = np.empty((len(values), len(ratios), 3))
    for gene in range(len(values)):
        for step in range(len(ratios)):
            plain = sloped = squared = 0.0
            for spot in range(len(slope)):
                weighted = values[gene, spot] / (1 + ratios[step] * squares[spot])
                plain += weighted
                sloped += weighted * slope[spot]
                squared += weighted * values[gene, spot]
            sums[gene, step, 0], sums[gene, step, 1], sums[gene, step, 2] = plain, sloped, squared
    return sums


@kernel
def _weighted_residuals(values: FloatArray, squares: FloatArray, slope: FloatArray, ratios: FloatArray) -> FloatArray:
    """What each gene's weighted straight line leaves, times the precision under the gene's own ratio."""
    found = np.empty_like(values)
    for gene in range(len(values)):
        total = first = second = plain = sloped = 0.0
        for spot in range(len(slope)):
            precision = 1 / (1 + ratios[gene] * squares[spot])
            found[gene, spot] = precision
            total += precision
            first += precision * slope[spot]
            second += precision * slope[spot] ** 2
            plain += precision * values[gene, spot]
            sloped += precision * slope[spot] * values[gene, spot]
        rise = (total * sloped - first * plain) / (total * second - first**2)
        level = (plain - rise * first) / total
        for spot in range(len(slope)):
            found[gene, spot] *= values[gene, spot] - level - rise * slope[spot]
    return found
