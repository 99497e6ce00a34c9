"""HRG, highly regional genes."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from svgenes._space.graphs import shared_neighbor_graph
from svgenes._stats.centred import Centred
from svgenes._stats.quadratic import GraphForm, Sums
from svgenes._types import Block, Columns, FloatArray, Graph
from svgenes.methods import Info, Section, UntestableSectionError, register
from svgenes.methods.graph._autocorrelation import Autocorrelation, Neighborhoods, leading
from svgenes.methods.graph._values import Values, mapped

_LEAST_OVERLAP = 1 / 15
_KNEE_POINTS = 50


@register
@dataclass(frozen=True, kw_only=True)
class HRG(Autocorrelation):
    r"""Highly regional genes, with the graph built on the coordinates.

    Each log-normalised gene is standardised and capped, giving :math:`z`. The weight :math:`w_{ij}` is the Jaccard
    index of two spots' neighbourhoods, where it is at least 1/15. ``score`` is :math:`H = z^\top W z`, and ``effect``
    is :math:`H` over the sum of the weights. There is no published test; ``n_perms`` adds one.

    Parameters
    ----------
    n_neighbors
        Build the graph from neighbourhoods of a spot and this many nearest others. By default it is the stored graph,
        or else 19.
    max_value
        The cap, in standard deviations above the mean; None for no cap.
    selection
        ``"top"`` selects the 2,000 genes of highest score, but no more than a quarter. ``"knee"`` selects those up to
        the greatest curvature of the sorted scores; with ``n_perms``, a significant gene must be among them as well.
    """

    n_neighbors: int | None = None
    max_value: float | None = 10.0
    selection: Literal["top", "knee"] = "top"

    info: ClassVar[Info] = Info(
        key="hrg",
        name="HRG",
        aliases=("HighlyRegionalGenes",),
        family="graph",
        test="ranking only",
        null="Normalised expression is independent of position",
        citation="Wu et al. (2022), Journal of Genetics and Genomics",
        effect="Mean product of neighbours' standardised values",
        pvalues=False,
        graph=True,
        graph_options=("n_neighbors",),
    )

    def __post_init__(self) -> None:
        self.require_number("n_neighbors", whole=True)
        self.require_number("max_value")
        self.require_choice("selection", ("top", "knee"))

    def published_graph(self, section: Section) -> Graph:
        # An edge in one direction counts as half of one in both.
        return 2 * shared_neighbor_graph(section.coords, self.n_neighbors or 19, _LEAST_OVERLAP, section.n_jobs)

    def values(self, section: Section, block: Block) -> Values:
        block = section.normalised(block, total=1e4)
        genes, cap = Centred.of(block), self.max_value or np.inf
        precision = np.where(genes.is_constant, 0, np.sqrt((section.n_spots - 1) / genes.squares))
        return mapped(block, lambda y, mean, factor: np.minimum((y - mean) * factor, cap), genes.mean, precision)

    def statistic(self, form: GraphForm, sums: Sums, genes: Centred) -> FloatArray:
        return form.uncentred(sums, genes.mean)

    def columns(self, state: Neighborhoods, sums: Sums, genes: Centred) -> Columns:
        regional = self.statistic(state.form, sums, genes)
        return {"score": regional, "effect": regional / state.form.total}

    def finish(self, state: Neighborhoods, columns: Columns) -> Columns:
        if self.selection == "top":
            return columns | {"selected": leading(columns["score"], None)}
        selected = leading(columns["score"], _knee(columns["score"]))
        return columns | {"selected": selected, "passes": selected}


def _knee(scores: FloatArray) -> int:
    """The rank at which Brent's search finds the greatest curvature of the descending scores, thinned and smoothed."""
    from scipy.optimize import minimize_scalar
    from scipy.signal import savgol_filter

    n_genes = len(scores)
    if n_genes < 4:
        raise UntestableSectionError("selection='knee' needs at least 4 tested genes")
    nodes, step = np.linspace(1, n_genes, _KNEE_POINTS, retstep=True)
    curve = np.interp(nodes, np.arange(1, n_genes + 1), np.sort(scores)[::-1])
    slopes, bends = (savgol_filter(curve, 5, 3, order, step) for order in (1, 2))

    def curvature(rank: float) -> float:
        return abs(np.interp(rank, nodes, bends)) / (1 + np.interp(rank, nodes, slopes) ** 2) ** 1.5

    return int(minimize_scalar(lambda rank: -curvature(rank), bounds=(1, n_genes), method="bounded").x)
