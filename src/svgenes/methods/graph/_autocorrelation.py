"""What the methods share whose statistic is a quadratic form on a graph."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from svgenes._space.graphs import knn_graph, row_normalised
from svgenes._stats.centred import Centred
from svgenes._stats.quadratic import GraphForm, Null, Sums
from svgenes._types import Block, BoolArray, Columns, FloatArray, Graph, IntArray
from svgenes.methods import Method, Section, ShuffledStatistic, UntestableSectionError
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods._status import varying
from svgenes.methods.graph._values import Values


@dataclass(frozen=True, eq=False)
class Neighborhoods:
    """A section with its graph."""

    section: Section
    form: GraphForm
    null: Null


def form_of(graph: Graph) -> GraphForm:
    """The graph's quadratic form, unless it is the same under every order of the spots."""
    form = GraphForm.of(graph)
    weights = form.upper.data
    if not weights.any():
        raise UntestableSectionError("the graph has no edges")
    if len(weights) == form.n_spots * (form.n_spots - 1) // 2 and np.ptp(weights) <= 1e-6 * weights.max():
        raise UntestableSectionError("every spot is a neighbour of every other")
    return form


@dataclass(frozen=True, kw_only=True)
class Autocorrelation(Method):
    """A method that is a graph, a transformation of each gene, and a function of their :class:`Sums`."""

    @abstractmethod
    def published_graph(self, section: Section) -> Graph:
        """Build the graph for a user who has none."""

    def weighted(self, graph: Graph) -> Graph:
        """Apply the method's weighting to the published graph or the user's."""
        return graph

    def graph(self, section: Section) -> Graph:
        """The weights W."""
        return self.weighted(self.published_graph(section) if section.graph is None else section.graph)

    def values(self, section: Section, block: Block) -> Values:
        """Transform the genes."""
        return Values(section.normalised(block))

    @abstractmethod
    def statistic(self, form: GraphForm, sums: Sums, genes: Centred) -> FloatArray:
        """What shuffles are compared on; higher is more spatial."""

    @abstractmethod
    def columns(self, state: Neighborhoods, sums: Sums, genes: Centred) -> Columns:
        """The results."""

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> Neighborhoods:
        form = form_of(self.graph(section))
        return Neighborhoods(section, form, form.null())

    def score(self, state: Any, block: Block) -> Columns:
        values = self.values(state.section, block)
        genes = Centred.of(*values)
        return {"status": varying(genes)} | self.columns(state, state.form.sums(values.block), genes)

    def shuffled(self, state: Neighborhoods, block: Block) -> ShuffledStatistic:
        values = self.values(state.section, block)
        centred = Centred.of(*values)

        def statistic(genes: IntArray, orders: IntArray) -> FloatArray:
            return self.statistic(state.form, state.form.sums(values.block[:, genes], orders), centred.column(genes))

        return statistic


@dataclass(frozen=True, kw_only=True)
class SquidpyAutocorrelation(Autocorrelation):
    """A method on the graph and weights of squidpy's ``spatial_autocorr``."""

    n_neighbors: int | None = None
    row_normalize: bool = True

    def __post_init__(self) -> None:
        self.require_number("n_neighbors", whole=True)
        self.require_choice("row_normalize", (True, False))

    def published_graph(self, section: Section) -> Graph:
        return knn_graph(section.coords, self.n_neighbors or 6, section.n_jobs)

    def weighted(self, graph: Graph) -> Graph:
        return row_normalised(graph) if self.row_normalize else graph


def morans_i(form: GraphForm, sums: Sums, genes: Centred) -> FloatArray:
    """Moran's I."""
    return form.n_spots / form.total * sums.cross / genes.squares


def gearys_c(form: GraphForm, sums: Sums, genes: Centred) -> FloatArray:
    """Geary's C."""
    return (form.n_spots - 1) / form.total * sums.differences / genes.squares


def leading(score: FloatArray, n_genes: int | None) -> BoolArray:
    """Mark the genes of highest score: by default the published 2,000, but no more than a quarter."""
    marked = np.zeros(len(score), bool)
    marked[np.argsort(-score, kind="stable")[: n_genes or min(2000, -(-len(score) // 4))]] = True
    return marked
