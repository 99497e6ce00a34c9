"""STANCE."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.blocks import dense_genes
from svgenes._stats.tails import log_skewed_tail
from svgenes._types import Array, Block, Columns, FloatArray
from svgenes.methods import Genes, Info, Section, register
from svgenes.methods.cell_type._bandwidth import sheather_jones, silverman
from svgenes.methods.cell_type._components import Components
from svgenes.methods.cell_type._random_surfaces import (
    MAX_SPOTS,
    Mixture,
    Model,
    RandomSurfaces,
    kernel_factors,
    log_matched_tail,
)
from svgenes.methods.gaussian_process._naivede import Stabiliser

#: A narrower kernel would need more than about 300 modes.
_LEAST_BANDWIDTH = 0.005
#: The modes that the second stage keeps, over all types that share spots.
_MIXED_MODES = 240
#: The other types' variances are fitted once some type, tested alone, has a p-value below this.
_SCREEN = 0.05


@dataclass(frozen=True, eq=False)
class _State:
    model: Model
    stabiliser: Stabiliser
    bandwidth: float
    #: The first stage's kernel, as the factor that each type weights, and the traces of it and of its square.
    factor: FloatArray
    traces: tuple[float, float]
    #: By mixture.
    components: list[Components]


@register
@dataclass(frozen=True, kw_only=True)
class Stance(RandomSurfaces):
    r"""STANCE: one Gaussian process per cell type, tested all together and then one at a time.

    With :math:`\Pi_k` the diagonal matrix of a type's weights, the variance-stabilised gene has covariance

    .. math:: \sigma^2 I + \sum_k \tau_k \Pi_k K \Pi_k, \qquad K = \exp(-d^2 / \text{bandwidth}).

    The first stage tests that all :math:`\tau_k` are zero. The second tests each, with the others fitted and with a
    constant for each type.

    By gene, ``score`` is :math:`-\log_{10}` of the first stage's published p-value; by type, it is that of the second.
    ``effect`` is the standard deviation of the type's process over its cells.

    Parameters
    ----------
    min_weight
        Cell types whose weights sum to less are not tested; with labels, this is a number of cells.
    bandwidth
        On coordinates scaled to the unit square, from 0.005. By default it is the median over genes of the bandwidth
        that a density estimate of their values would have.
    """

    bandwidth: float | None = None

    info: ClassVar[Info] = Info(
        key="stance",
        name="STANCE",
        category="cell_type",
        family="Gaussian process",
        test="random effect",
        null="Stabilised expression is a weighted sum of one constant per cell type, plus noise",
        citation="Su, Wu, Chen and Cui (2025), Nature Communications 16:1793",
        effect="Standard deviation of stabilised expression's pattern within a cell type",
        needs_counts=True,
        rotation_invariant=False,
        max_spots=MAX_SPOTS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_number("bandwidth", above=0.999 * _LEAST_BANDWIDTH)

    def survey(self, section: Section, genes: Genes) -> tuple[Stabiliser, float]:
        stabiliser = Stabiliser.of(section, genes, dense_genes, np.log(section.depth)[:, None])
        if self.bandwidth is not None:
            return stabiliser, self.bandwidth
        common = genes.n_nonzero >= min(0.05 * section.n_spots, genes.n_nonzero.max(initial=0))
        rule = silverman if common.sum() > 5000 else sheather_jones
        found = np.concatenate([np.empty(0), *genes.map(partial(_bandwidths, rule, stabiliser), common)])
        return stabiliser, max(float(np.median(found)) if len(found) else 0, _LEAST_BANDWIDTH)

    def prepare(self, section: Section, survey: tuple[Stabiliser, float]) -> _State:
        stabiliser, bandwidth = survey
        points = section.coords / section.coords.max()
        n_landmarks = int(np.clip(4.5 / bandwidth, 400, 900))
        kernels = [lambda distance: np.exp(-np.minimum(distance**2 / bandwidth, 75))]
        [factor] = kernel_factors(points, kernels, n_landmarks, 5e-3)
        model = self.model(section, [factor])
        components = [_components(mixture) for mixture in model.mixtures]
        return _State(model, stabiliser, bandwidth, factor, _overall_traces(factor, section), components)

    def test(self, state: _State, block: Block) -> tuple[list[Columns], Columns]:
        values, weights = state.stabiliser.residuals(dense_genes(block)), state.model.section.proportions
        assert weights is not None
        statistic = np.zeros(len(values))
        for weight in weights.T:
            spots = slice(None) if weight.all() else np.flatnonzero(weight)
            statistic += np.square((values[:, spots] * weight[spots]) @ state.factor[spots]).sum(axis=1)
        overall = log_matched_tail(statistic / np.mean(values**2, axis=1), *state.traces)
        tests = [
            _test_types(*each, values) for each in zip(state.model.mixtures, state.model.depth_trends, state.components)
        ]
        return tests, {"score": -overall / np.log(10), "pval_published": np.exp(overall)}

    def describe(self, state: _State) -> dict[str, str | float | Array]:
        return {"bandwidth": state.bandwidth}


def _bandwidths(rule: Callable[[FloatArray], FloatArray], stabiliser: Stabiliser, block: Block) -> FloatArray:
    values = stabiliser.residuals(dense_genes(block))
    values = values[np.ptp(values, axis=1) > 1e-9]
    return rule(values) if len(values) else np.empty(0)


def _overall_traces(factor: FloatArray, section: Section) -> tuple[float, float]:
    """Of the centred sum of all types' kernels, and of its square; the latter from evenly spaced rows."""
    weights, n = section.proportions, section.n_spots
    assert weights is not None
    rows = np.vecdot(weights @ (weights.T @ factor), factor)
    sample = slice(None, None, max(min(n * n // 2**22, n // 32), 1))
    entries = (factor[sample] @ factor.T) * (weights[sample] @ weights.T)
    entries -= (rows[sample, None] + rows - rows.mean()) / n
    trace = np.vecdot(factor, factor) @ np.vecdot(weights, weights) - rows.mean()
    return float(trace), float(np.vdot(entries, entries) * n / len(entries))


def _components(mixture: Mixture) -> Components:
    """Each type's leading modes; a type that is alone in its spots keeps all."""
    [factor], n_types = mixture.factors, len(mixture.types)
    n_modes = factor.shape[1] if n_types == 1 else max(_MIXED_MODES // n_types, 8)
    parts = [
        factor @ own.turn[:, -n_modes:] * weight[:, None] for [own], weight in zip(mixture.kernels, mixture.weights)
    ]
    columns = np.hstack(parts)
    columns -= mixture.constants @ (mixture.constants.T @ columns)
    return Components(columns.T @ columns, np.repeat(np.arange(n_types), [p.shape[1] for p in parts]), mixture.df)


def _test_types(mixture: Mixture, trends: FloatArray, components: Components, values: FloatArray) -> Columns:
    residuals = mixture.residuals(values)
    totals, sizes = np.vecdot(residuals, residuals), np.bincount(components.owner)
    alone, leading = [], []
    for type_, ([kernel], (log_p, effect)) in enumerate(
        zip(mixture.kernels, mixture.shuffling_tests(residuals, trends))
    ):
        [projection], spectrum = mixture.projections(type_, residuals), kernel.test.eigenvalues
        statistic = np.vecdot(projection, projection) * mixture.df / totals
        alone.append((log_matched_tail(statistic, spectrum.sum(), spectrum @ spectrum), log_p[:, 0], effect[:, 0]))
        leading.append(projection @ kernel.turn[:, -sizes[type_] :])
    published, log_p, effect = np.transpose(alone, (1, 2, 0))
    for gene in np.flatnonzero((log_p.min(axis=1) < np.log(_SCREEN)) & (len(sizes) > 1)):
        stop_if_interrupted()
        projection = np.concatenate([part[gene] for part in leading])
        statistic, trace, squares, cubes = components.tests(projection, totals[gene])
        published[gene] = log_matched_tail(statistic, trace, squares)
        # Testing a type alone guards against sparse and uneven noise; this guards against the other types' patterns.
        beside_others = log_skewed_tail((statistic - trace) / np.sqrt(2 * squares), 8 * cubes / (2 * squares) ** 1.5)
        log_p[gene] = np.maximum(log_p[gene], beside_others)
    return {"score": -published / np.log(10), "log_pval": log_p, "effect": effect, "pval_published": np.exp(published)}
