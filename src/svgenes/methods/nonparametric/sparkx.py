"""SPARK-X."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from svgenes._stats.blocks import gene_sums
from svgenes._stats.design import orthonormal_basis
from svgenes._stats.multiple import cauchy
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Block, Columns, FloatArray, IntArray
from svgenes.methods import Info, Method, Section, UntestableSectionError, register, status_where
from svgenes.methods._sharing import shared_by_both_runs

_QUANTILES = (0.2, 0.4, 0.6, 0.8, 1.0)


@dataclass(frozen=True)
class Features:
    """A section's feature matrices, which SMASH tests too."""

    section: Section
    names: tuple[str, ...]
    #: Spots x columns: the intercept and covariates, then each feature matrix, each part orthonormal.
    basis: FloatArray
    #: The column at which each part starts, and the end.
    bounds: IntArray

    @property
    def df(self) -> IntArray:
        """The number of columns of each feature matrix."""
        return np.diff(self.bounds)[1:]

    def explained(self, block: Block) -> FloatArray:
        """Genes x parts: the sum of squares that each part explains."""
        return np.add.reduceat((block.T @ self.basis) ** 2, self.bounds[:-1], axis=1)


@register
@dataclass(frozen=True, kw_only=True)
class SparkX(Method):
    r"""SPARK-X: does expression depend on the coordinates, or on Gaussian and cosine transforms of them?

    For each of eleven feature matrices of :math:`d` columns, :math:`n R^2` of the regression of a gene on the features
    is :math:`\chi^2_d` under the null. The eleven p-values are joined by Cauchy combination.

    ``score`` is :math:`-\log_{10}` of the published p-value, and ``effect`` the largest :math:`R^2`.

    Parameters
    ----------
    kernels
        ``"mixture"`` uses all eleven feature matrices, ``"single"`` the coordinates alone.
    """

    kernels: Literal["mixture", "single"] = "mixture"

    info: ClassVar[Info] = Info(
        key="sparkx",
        name="SPARK-X",
        family="non-parametric kernel",
        test="dependence",
        null="Raw counts are independent of position",
        citation="Zhu, Sun and Zhou (2021), Genome Biology 22:184",
        effect="Largest share of variance explained by one feature matrix",
        adjusts_depth=False,
        covariates=True,
        rotation_invariant=False,
    )

    def __post_init__(self) -> None:
        self.require_choice("kernels", ("mixture", "single"))

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> Features:
        fixed = np.ones((section.n_spots, 1))
        if section.covariates is not None:
            fixed = np.c_[fixed, section.covariates]
        fixed = fixed / np.sqrt(section.n_spots)

        def residual_basis(features: FloatArray) -> FloatArray:
            residuals = features - fixed @ (fixed.T @ features)
            varies = np.linalg.norm(residuals, axis=0) > 1e-8 * np.linalg.norm(features, axis=0)
            return orthonormal_basis(residuals[:, varies])

        features = self._features(section.coords)
        parts = dict(zip(features, section.map(residual_basis, features.values())))
        parts = {name: part for name, part in parts.items() if part.size}
        if not parts:
            raise UntestableSectionError("the covariates explain the positions")
        bounds = np.cumsum([0, fixed.shape[1], *(part.shape[1] for part in parts.values())])
        return Features(section, tuple(parts), np.hstack([fixed, *parts.values()]), bounds)

    def _features(self, coords: FloatArray) -> dict[str, FloatArray]:
        centred = coords - coords.mean(axis=0)
        features = {"projection": centred}
        if self.kernels == "mixture":
            for number, length in enumerate(np.quantile(np.abs(centred), _QUANTILES, axis=0), start=1):
                scaled = centred[:, length > 0] / length[length > 0]
                features[f"gaus{number}"] = np.exp(-(scaled**2) / 2)
                features[f"cos{number}"] = np.cos(2 * np.pi * scaled)
        return features

    def score(self, state: Features, block: Block) -> Columns:
        section = state.section
        block = section.raw(block)
        explained = state.explained(block)
        squares = gene_sums(block, block.data**2)
        residual = squares - explained[:, 0]
        r_squared = explained[:, 1:] / residual[:, None]
        # An exact p-value of 1 would veto the other ten.
        log_p = cauchy(log_chi2_tail(section.n_spots * r_squared, state.df), largest_p=1 - 1e-15)
        published = section.n_spots * explained[:, 1:] / squares[:, None]
        return {
            "score": -log_p / np.log(10),
            "log_pval": log_p,
            "effect": r_squared.max(axis=1),
            "status": status_where((residual <= 1e-12 * squares, "no residual variance")),
            **{f"stat_{name}": column for name, column in zip(state.names, published.T)},
        }
