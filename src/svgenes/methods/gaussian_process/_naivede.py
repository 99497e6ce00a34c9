"""SpatialDE's preparation of counts and its test, which SOMDE and SVCA take over."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from svgenes._stats.blocks import with_values
from svgenes._stats.centred import Centred
from svgenes._stats.design import orthonormal_basis
from svgenes._stats.split import Split
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Block, Columns, FloatArray
from svgenes.methods import Genes, Section
from svgenes.methods.gaussian_process._scales import Scales, at_best, centred, credible, status_of

_LEAST_DISPERSION = 1e-3
_MOST_KURTOSIS = 8


@dataclass(frozen=True, eq=False)
class Stabiliser:
    """Anscombe's logarithm for negative-binomial counts, then regression on log depth and any covariates."""

    #: Half the inverse of the pooled dispersion; None if the values are not counts.
    pseudocount: float | None
    #: Orthonormal rows over the sites, which span the constant and what is regressed out.
    shapes: FloatArray

    @classmethod
    def of(
        cls, section: Section, genes: Genes, nuisance: FloatArray, read: Callable[[Block], Block] | None = None
    ) -> "Stabiliser":
        """Fit ``variance = mean + dispersion * mean**2`` to all genes, which ``read`` moves from spots to sites."""
        varying = nuisance[:, np.ptp(nuisance, axis=0) > 1e-9]
        shapes = np.vstack([np.full(len(varying), len(varying) ** -0.5), orthonormal_basis(centred(varying.T).T).T])
        if not section.is_counts:
            return cls(None, shapes)
        excess, weight = sum(genes.map(partial(_dispersion_sums, read)), np.zeros(2))
        return cls(0.5 / max(excess / weight if weight else 0, _LEAST_DISPERSION), shapes)

    def residuals(self, values: Block) -> Split:
        """Of sites x genes; they are centred."""
        if self.pseudocount is not None:
            values = with_values(values, np.log1p(values.data / self.pseudocount))
        return Split(values, -np.column_stack([values.T @ shape for shape in self.shapes]), self.shapes)


def _dispersion_sums(read: Callable[[Block], Block] | None, block: Block) -> FloatArray:
    counts = block if read is None else read(block)
    genes = Centred.of(counts)
    # A single huge count would set the dispersion, and so change the result of every other gene.
    weight = np.where((counts.max(axis=0).toarray().ravel() - genes.mean) ** 2 < 0.9 * genes.squares, genes.mean**2, 0)
    return np.array([weight @ (genes.sd**2 - genes.mean), weight @ genes.mean**2])


def likelihood_ratio_test(scales: Scales, residuals: Split) -> Columns:
    """SpatialDE's columns, and under ``_squares`` the residuals' sum of squares."""
    examined = scales.examine(residuals)
    fits, genes = scales.best(examined.profiles), examined.genes
    spatial = fits.ratio * np.array([[model.spectrum.gower] for model in scales.models])
    best = at_best({"llr": fits.log_ratio, "fsv": spatial / (1 + spatial), "length": scales.lengths}, fits.log_ratio)
    log_p = scales.ratio_null.log_tail(best["llr"], genes)
    # With the variance in a few spots, the ratio grows if these merely lack neighbours. The score test does not.
    log_p = np.where(genes.kurtosis > _MOST_KURTOSIS, scales.score_test(examined), log_p)
    return {
        "score": credible(best["llr"], log_p),
        "log_pval": log_p,
        "llr": best["llr"],
        "effect": best["fsv"],
        "status": status_of(genes.squares, residuals.nonzero),
        "_squares": genes.squares,
        "length_scale": np.where(best["fsv"] > 0, best["length"], np.nan),
        "pval_published": np.exp(log_chi2_tail(best["llr"], 1)),
    }
