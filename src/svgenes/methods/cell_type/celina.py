"""Celina."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.splines import patches, thin_plate_basis
from svgenes._stats.blocks import dense_genes
from svgenes._stats.design import orthonormal_basis
from svgenes._stats.multiple import cauchy
from svgenes._types import Block, Columns, FloatArray
from svgenes.methods import Info, Section, register
from svgenes.methods.cell_type._random_surfaces import Mixture, Model, RandomSurfaces, log_matched_tail
from svgenes.methods.cell_type._type_kernels import MOST_PATCHES, Kernels, kernel_factors
from svgenes.methods.cell_type._uneven_noise import UnevenNoise


@dataclass(frozen=True, eq=False)
class _State:
    model: Model
    #: By mixture, then by tested type.
    noise: list[list[UnevenNoise]]


@register
@dataclass(frozen=True, kw_only=True)
class Celina(RandomSurfaces):
    r"""Celina: does a cell type's share of a gene's expression vary over the tissue?

    With :math:`x` the type's weight, the log-normalised gene less every type's constant is

    .. math:: y(s) = \mu + x(s) \left(\beta + b(s) + r(s)\right) + e(s),

    where :math:`b` is a Gaussian process, and :math:`r` and :math:`e` are noise. The variance of :math:`b` gets a score
    test under each of five Gaussian kernels, five Matérn kernels and a spline, joined by Cauchy combination.

    ``score`` is :math:`-\log_{10}` of the smallest published p-value over types, and ``effect`` the standard deviation
    of :math:`b` over the type's cells, under the kernel with the smallest p-value.

    Parameters
    ----------
    min_weight
        Cell types whose weights sum to less are not tested; with labels, this is a number of cells.
    """

    info: ClassVar[Info] = Info(
        key="celina",
        name="Celina",
        category="cell_type",
        family="Gaussian process",
        test="random effect",
        null="Log-normalised expression is a weighted sum of one constant per cell type, plus noise",
        citation="Shang, Wu and Zhou (2025), Nature Communications 16:1059",
        effect="Standard deviation of log-normalised expression's pattern within a cell type",
        needs_counts=True,
        rotation_invariant=False,
    )

    def prepare(self, section: Section, survey: None) -> _State:
        state = section.once("geometry", lambda: self._geometry(section))
        return replace(state, model=replace(state.model, section=section))

    def _geometry(self, section: Section) -> _State:
        coords = section.coords[:, np.ptp(section.coords, axis=0) > 0]
        points = (coords - coords.mean(axis=0)) / coords.std(axis=0, ddof=1)
        lengths = np.maximum(np.quantile(np.abs(points), [0.2, 0.4, 0.6, 0.8, 1]), 0.05)
        kernels = [partial(kernel, length) for kernel in (_gaussian, _matern) for length in lengths]
        patch, centres = patches(points, MOST_PATCHES)
        knot, knots = patches(centres, 1500)
        spline = np.c_[np.ones(len(knots)), thin_plate_basis(knots, points.shape[1] + 2)][knot]
        factors = [*kernel_factors(centres, kernels, 400, 2e-3), orthonormal_basis(spline)]
        model = self.model(section, Kernels(patch, factors))
        noise = [section.map(partial(UnevenNoise.of, each.unweighted), each.weights) for each in model.mixtures]
        return _State(model, noise)

    def test(self, state: _State, block: Block) -> tuple[list[Columns], Columns]:
        section, mixtures = state.model.section, state.model.mixtures
        values = dense_genes(section.normalised(block, total=section.depth.mean()))
        residuals = [mixture.residuals(values) for mixture in mixtures]
        variances = np.array([np.vecdot(each, each) / mixture.df for each, mixture in zip(residuals, mixtures)])
        # The published model lets a label's cells be noisier than the other cells, but not quieter.
        pooled = np.average(variances, axis=0, weights=[mixture.df for mixture in mixtures])
        excess = np.maximum(pooled / variances, 1)
        return [
            _test_types(*each) for each in zip(mixtures, state.model.depth_trends, state.noise, residuals, excess)
        ], {}


def _test_types(
    mixture: Mixture, trends: FloatArray, noise: list[UnevenNoise], residuals: FloatArray, excess: FloatArray
) -> Columns:
    found = []
    for type_, (own, (log_p, deviation)) in enumerate(zip(noise, mixture.shuffling_tests(residuals, trends))):
        stop_if_interrupted()
        weighted, variance, traces = own.fit(residuals)
        statistic = np.array([np.vecdot(each, each) for each in mixture.projections(type_, weighted)])
        published = cauchy(log_matched_tail(statistic / (variance * excess), *traces).T)
        found.append((published, cauchy(log_p), deviation[np.arange(len(log_p)), log_p.argmin(axis=1)]))
    published, log_p, effect = np.transpose(found, (1, 2, 0))
    return {"score": -published / np.log(10), "log_pval": log_p, "effect": effect, "pval_published": np.exp(published)}


def _gaussian(length: float, distance: FloatArray) -> FloatArray:
    return np.exp(-np.minimum((distance / length) ** 2, 150) / 2)


def _matern(rate: float, distance: FloatArray) -> FloatArray:
    """Of smoothness 3/2. The original passes each length as the inverse range."""
    return (1 + rate * distance) * np.exp(-rate * distance)
