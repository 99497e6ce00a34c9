"""Belayer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from svgenes._space.borders import find_contacts
from svgenes._stats.score_tests import wald
from svgenes._stats.tails import log_chi2_tail, log_normal_tail
from svgenes._types import Array, Block, Columns, FloatArray, IntArray
from svgenes.methods import Info, Method, Section, UntestableSectionError, register
from svgenes.methods.domain._layers import order_layers, relative_depth
from svgenes.methods.domain._lines import Lines, gram
from svgenes.methods.domain._markers import domains_of, fractions

_MAX_LAYERS = 30


@dataclass(frozen=True, eq=False)
class _Layers:
    section: Section
    domains: IntArray
    #: The domains from depth 0 to depth 1.
    order: IntArray
    depth: FloatArray
    #: A spot's place in its layer is its depth less ``middle`` over ``thickness``.
    lines: Lines
    middle: FloatArray
    thickness: FloatArray
    #: The depth of the boundary below each layer of ``order`` but the last.
    boundaries: FloatArray


@register
@dataclass(frozen=True, kw_only=True)
class Belayer(Method):
    r"""Belayer: how does a gene change with depth through the layers of a tissue?

    Each spot gets a relative depth :math:`d` from 0 to 1, constant on the layers' boundaries and harmonic between them.
    In layer :math:`l`, counts are Poisson with mean :math:`N \exp(a_l + b_l d)`, for sequencing depth :math:`N`. The
    lines may jump at the boundaries.

    The authors have no test. Ours is the score test of all :math:`2L - 1` contrasts against a constant rate, allowing
    for overdispersion; a layer's test is whether the gene is higher there than elsewhere. ``score`` is
    :math:`-\log_{10} p`, and ``effect`` the standard deviation over spots of the fitted rate, relative to its mean.

    Parameters
    ----------
    layer_order
        All the labels, from depth 0 to depth 1. By default the order follows from which layers touch.
    """

    layer_order: Sequence[str] | None = None

    info: ClassVar[Info] = Info(
        key="belayer",
        name="Belayer",
        category="domain",
        family="regression",
        test="fixed effect",
        null="Expression per unit of depth is the same throughout the layers",
        citation="Ma et al. (2022), Cell Systems 13:786",
        effect="Coefficient of variation of the fitted rate",
        needs_counts=True,
    )

    def __post_init__(self) -> None:
        if self.layer_order is not None:
            names = () if isinstance(self.layer_order, str) or not np.iterable(self.layer_order) else self.layer_order
            names = tuple(map(str, names))
            if len(set(names)) < max(len(names), 2):
                raise ValueError(f"layer_order must list two or more labels, each once, not {self.layer_order!r}.")
            object.__setattr__(self, "layer_order", names)

    def prepare(self, section: Section, survey: None) -> _Layers:
        domains = domains_of(section, _MAX_LAYERS)
        order, depth = section.once("depth", lambda: self._order_and_depth(section, domains))
        top, bottom = np.array([(own.min(), own.max()) for own in (depth[domains == k] for k in range(len(order)))]).T
        middle, thickness = (top + bottom) / 2, np.where(bottom - top > 1e-6, bottom - top, np.inf)
        lines = Lines.of(domains, (depth - middle[domains]) / thickness[domains], section.depth)
        boundaries = (bottom[order[:-1]] + top[order[1:]]) / 2
        return _Layers(section, domains, order, depth, lines, middle, thickness, boundaries)

    def _order_and_depth(self, section: Section, domains: IntArray) -> tuple[IntArray, FloatArray]:
        contacts = find_contacts(section.coords, domains, section.n_jobs)
        if self.layer_order is None:
            order = order_layers(contacts, domains)
        elif missing := [name for name in section.groups if name not in self.layer_order]:
            raise UntestableSectionError(f"layer_order lacks {missing}")
        else:
            order = np.argsort([self.layer_order.index(name) for name in section.groups])
        depth = None if order is None else relative_depth(contacts, np.argsort(order)[domains])
        if order is None or depth is None:
            raise UntestableSectionError("the domains are not a stack of layers, each touching one above and one below")
        return order, depth

    def score(self, state: _Layers, block: Block) -> Columns:
        counts = state.lines.moments(block, block.data)
        coefficients, variance, effect = state.lines.fit(block, counts)
        level, slope = np.split(coefficients, 2, axis=1)
        slope = slope / state.thickness
        upper, lower = (
            level[:, layers] + slope[:, layers] * (state.boundaries - state.middle[layers])
            for layers in (state.order[:-1], state.order[1:])
        )
        jump = np.full(level.shape, np.nan)
        jump[:, state.order[:-1]] = lower - upper

        inside, size = counts[:, 0], state.lines.place_weights[1].sum(axis=1)
        # Half a count over both sides keeps the ratio finite.
        prior = 0.5 / size.sum()
        outside = (inside.sum(axis=1, keepdims=True) - inside) / (size.sum() - size)
        change = np.log2((inside / size + prior) / (outside + prior))
        return {
            **_tests(state, block),
            "effect": effect,
            "max_slope": np.abs(slope).max(axis=1),
            "group_effect": change,
            "group_intercept": level - slope * state.middle,
            "group_slope": slope,
            "group_slope_se": np.sqrt(variance[:, len(state.order) :]) / state.thickness,
            "group_jump": jump,
            "group_log2_fold_change": change,
            **fractions(block, state.domains),
        }

    def describe(self, state: _Layers) -> dict[str, str | float | Array]:
        return {"depth": state.depth, "layer_order": " < ".join(state.section.groups[layer] for layer in state.order)}


def _tests(state: _Layers, block: Block) -> Columns:
    """Score tests at a constant rate: of all the lines together, and of each layer's level against the rest."""
    n_layers, moments = len(state.order), state.lines.scores_at_constant_rate(block)
    score, information = (each[:, :2].reshape(len(each), -1) for each in moments[:2])
    variance = gram(moments[2])
    # The rate was fitted, which takes each column's share of the sum out of its score.
    constant = np.arange(2 * n_layers) < n_layers
    efficient = np.eye(2 * n_layers) - (information / (information @ constant)[:, None])[..., None] * constant
    score, variance = (efficient @ score[..., None])[..., 0], efficient @ variance @ efficient.mT
    log_p = log_chi2_tail(wald(score[:, 1:], variance[:, 1:, 1:]), n_layers - 1 + np.isfinite(state.thickness).sum())
    z = score[:, :n_layers] / np.sqrt(np.diagonal(variance, axis1=1, axis2=2)[:, :n_layers])
    return {"score": -log_p / np.log(10), "log_pval": log_p, "group_score": z, "group_log_pval": log_normal_tail(z)}
