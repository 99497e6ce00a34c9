"""Geary's C."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from svgenes._stats.centred import Centred
from svgenes._stats.quadratic import GraphForm, Sums
from svgenes._stats.tails import log_normal_tail
from svgenes._types import Columns, FloatArray
from svgenes.methods import Info, Section, register
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods.graph._autocorrelation import Neighborhoods, SquidpyAutocorrelation, form_of, gearys_c


@register
@dataclass(frozen=True, kw_only=True)
class Geary(SquidpyAutocorrelation):
    r"""Geary's C, as squidpy computes it: do neighbours differ less than any two spots?

    With :math:`z` the log-normalised gene less its mean, and weights :math:`w_{ij}` that sum to :math:`S_0`,

    .. math:: C = \frac{n - 1}{2 S_0} \frac{\sum_{ij} w_{ij} (z_i - z_j)^2}{z^\top z}.

    ``score`` and ``effect`` are :math:`1 - C`. The p-value is the lower tail of :math:`C` under shuffling.

    Parameters
    ----------
    n_neighbors
        Build the graph from each spot to this many nearest others. By default it is the stored graph, or else 6.
    row_normalize
        Scale each spot's outgoing weights to sum to one.
    """

    info: ClassVar[Info] = Info(
        key="geary",
        name="Geary's C",
        aliases=("gearyC",),
        family="graph",
        test="dependence",
        null="Normalised expression is independent of position",
        citation="Geary (1954), The Incorporated Statistician; Palla et al. (2022), Nature Methods",
        effect="One minus Geary's C",
        graph=True,
        graph_options=("n_neighbors",),
    )

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> Neighborhoods:
        form = form_of(self.graph(section))
        return Neighborhoods(section, form, form.null(differences=True))

    def statistic(self, form: GraphForm, sums: Sums, genes: Centred) -> FloatArray:
        return 1 - gearys_c(form, sums, genes)

    def columns(self, state: Neighborhoods, sums: Sums, genes: Centred) -> Columns:
        form, n = state.form, state.form.n_spots
        ratio = gearys_c(form, sums, genes)
        normal_variance = ((2 * form.edge_squares + form.degree_squares) * (n - 1) / form.total**2 - 4) / (2 * n + 2)
        return {
            "score": 1 - ratio,
            "log_pval": state.null.log_tail(-sums.differences, genes),
            "effect": 1 - ratio,
            "C": ratio,
            "z": state.null.standardised(-sums.differences, genes),
            "pval_published": np.exp(log_normal_tail(np.abs(ratio - 1) / np.sqrt(normal_variance))),
        }
