"""STANCE."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from svgenes._space.splines import patches
from svgenes._stats.tails import log_skewed_tail
from svgenes._types import Array, Block, Columns, FloatArray, IntArray
from svgenes.methods import Genes, Info, Section, register
from svgenes.methods.cell_type._bandwidth import sheather_jones, silverman
from svgenes.methods.cell_type._components import Components
from svgenes.methods.cell_type._random_surfaces import Mixture, Model, RandomSurfaces, log_matched_tail
from svgenes.methods.cell_type._type_kernels import MOST_PATCHES, Kernels, kernel_factors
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
    #: The first stage's kernel, as each type's spots, weights and factor; and the traces of it and of its square.
    parts: list[tuple[IntArray | slice, FloatArray, Kernels]]
    traces: tuple[float, float]
    #: By mixture.
    components: list[Components | None]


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
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_number("bandwidth", above=0.999 * _LEAST_BANDWIDTH)

    def survey(self, section: Section, genes: Genes) -> tuple[Stabiliser, float]:
        stabiliser = Stabiliser.of(section, genes, np.log(section.depth)[:, None])
        if self.bandwidth is not None:
            return stabiliser, self.bandwidth
        common = genes.n_nonzero >= min(0.05 * section.n_spots, genes.n_nonzero.max(initial=0))
        rule = silverman if common.sum() > 5000 else sheather_jones
        found = np.concatenate([np.empty(0), *genes.map(partial(_bandwidths, rule, stabiliser), common)])
        return stabiliser, max(float(np.median(found)) if len(found) else 0, _LEAST_BANDWIDTH)

    def prepare(self, section: Section, survey: tuple[Stabiliser, float]) -> _State:
        stabiliser, bandwidth = survey
        state = section.once(f"geometry {bandwidth}", lambda: self._geometry(section, stabiliser, bandwidth))
        return replace(state, model=replace(state.model, section=section), stabiliser=stabiliser)

    def _geometry(self, section: Section, stabiliser: Stabiliser, bandwidth: float) -> _State:
        assert section.proportions is not None
        patch, centres = patches(section.coords / section.coords.max(), MOST_PATCHES)
        n_landmarks = int(np.clip(4.5 / bandwidth, 400, 900))
        gaussian = [lambda distance: np.exp(-np.minimum(distance**2 / bandwidth, 75))]
        kernel = Kernels(patch, kernel_factors(centres, gaussian, n_landmarks, 5e-3))
        model = self.model(section, kernel)
        parts: list[tuple[IntArray | slice, FloatArray, Kernels]] = []
        for weight in section.proportions.T:
            spots = np.flatnonzero(weight)
            parts.append((slice(None) if weight.all() else spots, weight[spots], kernel.at(spots)))
        components = [_components(mixture) for mixture in model.mixtures]
        return _State(model, stabiliser, bandwidth, parts, _overall_traces(kernel, section.proportions), components)

    def test(self, state: _State, block: Block) -> tuple[list[Columns], Columns]:
        values = state.stabiliser.residuals(block).dense
        statistic = np.zeros(len(values))
        for spots, weight, kernel in state.parts:
            [projection] = kernel.projections(values[:, spots], weight)
            statistic += np.vecdot(projection, projection)
        overall = log_matched_tail(statistic / np.vecdot(values, values) * values.shape[1], *state.traces)
        tests = [
            _test_types(*each, values) for each in zip(state.model.mixtures, state.model.depth_trends, state.components)
        ]
        return tests, {"score": -overall / np.log(10), "pval_published": np.exp(overall)}

    def describe(self, state: _State) -> dict[str, str | float | Array]:
        return {"bandwidth": state.bandwidth}


def _bandwidths(rule: Callable[[FloatArray], FloatArray], stabiliser: Stabiliser, block: Block) -> FloatArray:
    values = stabiliser.residuals(block).dense
    values = values[np.ptp(values, axis=1) > 1e-9]
    return rule(values) if len(values) else np.empty(0)


def _overall_traces(kernel: Kernels, weights: FloatArray) -> tuple[float, float]:
    """Of the centred sum of all types' kernels, and of its square; the latter from evenly spaced rows and columns."""
    [factor], patch, n = kernel.factors, kernel.patch, len(weights)
    rows = np.vecdot(weights, (factor @ (kernel.sums(weights.T, np.ones(n)) @ factor).T)[patch])
    down = slice(None, None, max(min(n * n // 2**22, n // 256), 1))
    across = slice(n // 2**15, None, max(n // 2**14, 1))
    entries = (factor[patch[down]] @ factor.T)[:, patch[across]] * (weights[down] @ weights[across].T)
    entries -= (rows[down, None] + rows[across] - rows.mean()) / n
    trace = np.vecdot(factor, factor)[patch] @ np.vecdot(weights, weights) - rows.mean()
    return float(trace), float(np.vdot(entries, entries) * n * n / entries.size)


def _components(mixture: Mixture) -> Components | None:
    """Each type's leading modes; None for a type that is alone in its spots."""
    if (n_types := len(mixture.types)) == 1:
        return None
    kernel, n_modes = mixture.unweighted, max(_MIXED_MODES // n_types, 8)
    modes = [kernel.factors[0] @ own.turn[:, -n_modes:] for [own] in mixture.kernels]
    rows, explained = [], []
    for own, weight in zip(modes, mixture.weights):
        together = kernel.sums(mixture.weights, weight)
        rows.append([(own.T * both) @ other for both, other in zip(together, modes)])
        explained.append(kernel.sums(mixture.constants.T, weight) @ own)
    gram = np.block(rows) - np.hstack(explained).T @ np.hstack(explained)
    return Components(gram, np.repeat(np.arange(n_types), [own.shape[1] for own in modes]), mixture.df)


def _test_types(mixture: Mixture, trends: FloatArray, components: Components | None, values: FloatArray) -> Columns:
    residuals = mixture.residuals(values)
    totals = np.vecdot(residuals, residuals)
    alone, leading = [], []
    for type_, ([kernel], (log_p, effect)) in enumerate(
        zip(mixture.kernels, mixture.shuffling_tests(residuals, trends))
    ):
        [projection], spectrum = mixture.projections(type_, residuals), kernel.test.eigenvalues
        statistic = np.vecdot(projection, projection) * mixture.df / totals
        alone.append((log_matched_tail(statistic, spectrum.sum(), spectrum @ spectrum), log_p[:, 0], effect[:, 0]))
        if components is not None:
            leading.append(projection @ kernel.turn[:, -(components.owner == type_).sum() :])
    published, log_p, effect = np.transpose(alone, (1, 2, 0))
    if components is not None:
        genes = log_p.min(axis=1) < np.log(_SCREEN)
        statistic, trace, squares, cubes = components.tests(np.hstack(leading)[genes], totals[genes])
        published[genes] = log_matched_tail(statistic, trace, squares)
        # Testing a type alone guards against sparse and uneven noise; this guards against the other types' patterns.
        beside_others = log_skewed_tail((statistic - trace) / np.sqrt(2 * squares), 8 * cubes / (2 * squares) ** 1.5)
        log_p[genes] = np.maximum(log_p[genes], beside_others)
    return {"score": -published / np.log(10), "log_pval": log_p, "effect": effect, "pval_published": np.exp(published)}
