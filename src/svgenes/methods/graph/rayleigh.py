"""RayleighSelection, the combinatorial Laplacian score."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from svgenes._space.graphs import radius_graph, undirected
from svgenes._space.neighbors import nearest_neighbors, neighbor_distances, spot_spacing
from svgenes._space.order import snapped
from svgenes._stats.centred import Centred
from svgenes._stats.quadratic import GraphForm, Sums
from svgenes._types import Block, Columns, FloatArray, Graph
from svgenes.methods import Info, Section, ShuffledStatistic, register
from svgenes.methods._base import OK
from svgenes.methods._status import varying
from svgenes.methods.graph._autocorrelation import Autocorrelation, Neighborhoods, form_of
from svgenes.methods.graph._one_forms import OneForms
from svgenes.methods.graph._values import Values

#: Stands for 0/0. Real scores are at least -1, so such a shuffle never counts against a gene.
_UNDEFINED = -2.0


@dataclass(frozen=True, eq=False)
class _Complex(Neighborhoods):
    one_forms: OneForms


@register
@dataclass(frozen=True, kw_only=True)
class Rayleigh(Autocorrelation):
    r"""RayleighSelection's Laplacian score: how smooth is the gene on the graph?

    With :math:`f` the log-normalised gene, degrees :math:`d_i`, and :math:`\bar f` the mean weighted by them,

    .. math:: R_0 = \frac{\sum_{\text{edges}} (f_i - f_j)^2}{\sum_i d_i (f_i - \bar f)^2}.

    ``score`` and ``effect`` are :math:`1 - R_0`, whose numerator is the sum of products of neighbours' deviations.
    The p-value is that sum's upper tail under shuffling; ``n_perms`` shuffles the whole ratio, as published.

    For 1-forms, an edge's value :math:`g` is the mean of :math:`f - \bar f` at its ends. With :math:`v_i` the sum of
    :math:`g` over the edges that enter spot :math:`i`, less those that leave it,

    .. math:: R_1 = \frac{\sum_i v_i^2 / d_i + \sum_{\text{triangles}} (g_{ij} + g_{jk} - g_{ik})^2}{\sum g^2}.

    Parameters
    ----------
    radius
        Build the graph between spots that are at most this far apart, in the unit of the coordinates. By default it
        is the stored graph, or else 1.5 times the median distance to the fourth nearest spot.
    forms
        1 scores by :math:`R_1`: ``score`` and ``effect`` are one minus its ratio to that of noise, and the p-value
        comes from permutations. Edges then count equally, whatever their weights.
    orientation
        For 1-forms, edges point towards the spot that is further along the first axis (then the second and third),
        or with ``"rows"``, as published, towards the later row of the table.
    """

    radius: float | None = None
    forms: Literal[0, 1] = 0
    orientation: Literal["position", "rows"] = "position"

    info: ClassVar[Info] = Info(
        key="rayleigh",
        name="RayleighSelection",
        family="graph",
        test="dependence",
        null="Normalised expression is independent of position",
        citation="Govek, Yamajala and Cámara (2019), PLoS Computational Biology 15(11)",
        effect="One minus the Laplacian score",
        graph=True,
        graph_options=("radius",),
        depth_lingers=True,
    )

    def __post_init__(self) -> None:
        self.require_number("radius")
        self.require_choice("forms", (0, 1))
        self.require_choice("orientation", ("position", "rows"))
        if self.forms == 0 and self.orientation != Rayleigh.orientation:
            raise ValueError("orientation needs forms=1.")

    @property
    def default_perms(self) -> int | None:
        return 9999 if self.forms == 1 else None

    def published_graph(self, section: Section) -> Graph:
        coords = section.coords
        if self.radius is not None:
            return radius_graph(coords, self.radius)
        fourth = neighbor_distances(coords, nearest_neighbors(coords, 4, section.n_jobs)[:, -1:])
        return radius_graph(coords, 1.5 * (float(np.median(fourth)) or spot_spacing(coords)))

    def prepare(self, section: Section, survey: None) -> Neighborhoods:
        if self.forms == 0:
            return super().prepare(section, survey)
        graph = undirected(self.graph(section))
        ranks = section.rows if self.orientation == "rows" else np.lexsort(snapped(section.coords).T[::-1]).argsort()
        form = form_of(graph)
        return _Complex(section, form, form.null(), OneForms.of(graph, form, ranks))

    def values(self, section: Section, block: Block) -> Values:
        return Values(section.normalised(block, total=1e4))

    def statistic(self, form: GraphForm, sums: Sums, genes: Centred) -> FloatArray:
        spread = sums.squares - sums.linear**2 / form.total
        is_defined = spread > 1e-10 * genes.squares * form.degrees.mean()
        return np.where(is_defined, 1 - sums.differences / spread, _UNDEFINED)

    def columns(self, state: Neighborhoods, sums: Sums, genes: Centred) -> Columns:
        smoothness = self.statistic(state.form, sums, genes)
        isolated = smoothness == _UNDEFINED
        return {
            "score": smoothness,
            "log_pval": state.null.log_tail(sums.cross, genes),
            "effect": smoothness,
            "R0": 1 - smoothness,
            "status": varying(genes, (isolated & ~genes.is_constant, "varies in isolated spots only")),
        }

    def score(self, state: Neighborhoods, block: Block) -> Columns:
        columns = super().score(state, block)
        if not isinstance(state, _Complex):
            return columns
        ratio = state.one_forms.ratio(self.values(state.section, block).block)
        smoothness = 1 - ratio / state.one_forms.noise_ratio
        status = np.where(np.isinf(ratio) & (columns["status"] == OK), "all edges have one value", columns["status"])
        return {"score": smoothness, "effect": smoothness, "R0": columns["R0"], "R1": ratio, "status": status}

    def shuffled(self, state: Neighborhoods, block: Block) -> ShuffledStatistic:
        if not isinstance(state, _Complex):
            return super().shuffled(state, block)
        values = self.values(state.section, block).block
        return lambda genes, orders: -state.one_forms.ratio(values[:, genes], orders)
