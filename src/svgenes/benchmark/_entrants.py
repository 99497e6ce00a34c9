"""Built-in methods and users' functions, behind one interface."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._call.compute import run_on_study
from svgenes._call.request import Request
from svgenes._checks import require_choice
from svgenes._engine.significance import SignificanceRule, rank_and_flag
from svgenes._model.questions import QUESTIONS
from svgenes._read.layout import read_layout
from svgenes._read.selection import Selection
from svgenes._read.study import read_study
from svgenes._space.graphs import delaunay_graph, knn_graph, radius_graph
from svgenes._space.neighbors import spot_spacing
from svgenes._types import BoolArray, FloatArray, Graph
from svgenes.methods import Method, UntestableSectionError, all_methods
from svgenes.methods._base import OK, Category
from svgenes.methods._registry import categories_of, resolve

Function: TypeAlias = Callable[..., Any]
Entry: TypeAlias = str | Method | Function
Entries: TypeAlias = Entry | Sequence[Entry] | Mapping[str, Entry] | None

PUBLISHED_GRAPH = "published"
#: Each joins a spot to about six others.
_GRAPHS: dict[str, Callable[[FloatArray], Graph]] = {
    "Delaunay": delaunay_graph,
    "nearest neighbours": lambda coords: knn_graph(coords, 6),
    "radius": lambda coords: radius_graph(coords, 1.05 * spot_spacing(coords, 6)),
}
_METHODOLOGIES = {"Gaussian process": "kernel", "non-parametric kernel": "kernel", "regression": "kernel-free"}


class RefusalError(ValueError):
    """A method cannot run on a data set, or lacks a package or file that it needs for it."""


@dataclass(frozen=True)
class Entrant:
    """A method or a function, under the name that the table shows."""

    name: str
    entry: Entry
    #: The graph that a graph method is given in place of its own.
    graph: str | None = None

    @property
    def is_function(self) -> bool:
        """Whether it is the user's own function, which may be meant for any category."""
        return callable(self.entry) and not isinstance(self.entry, type)

    def answers(self, category: Category) -> bool:
        """Whether it can enter this category."""
        return self.is_function or category in categories_of(self.entry)  # type: ignore[arg-type]

    def kinds(self, category: Category) -> tuple[str | None, str | None, str | None]:
        """Its methodology, its kind of test and its graph, where it has them."""
        if self.is_function:
            return None, None, None
        info = resolve(self.entry, category, {}).info  # type: ignore[arg-type]
        graph = (self.graph or PUBLISHED_GRAPH) if info.graph else None
        return _METHODOLOGIES.get(info.family, info.family), info.test, graph

    def on_graphs(self, graphs: Sequence[str], category: Category) -> list["Entrant"]:
        """Itself, and if it takes a graph, itself on each of these."""
        others = graphs if self.kinds(category)[2] else ()
        return [self, *(Entrant(f"{self.name} ({graph})", self.entry, graph) for graph in others)]

    def results(
        self, table: AnnData, selection: Selection, tested: BoolArray, category: Category, seed: int, n_jobs: int
    ) -> pd.DataFrame:
        """The standard columns for the tested genes, in order."""
        if callable(self.entry) and self.is_function:
            argument = QUESTIONS[category].argument
            labels = {argument: getattr(selection, argument)} if argument else {}
            return self._standardised(self.entry(table.copy(), **labels), table.var_names, tested)
        method = resolve(self.entry, category, {})  # type: ignore[arg-type]
        try:
            if self.graph is not None:
                table, selection = table.copy(), replace(selection, connectivity_key="graph")
                table.obsp["graph"] = _GRAPHS[self.graph](np.asarray(table.obsm["spatial"], float))
            request = Request(method, replace(selection, mask_var=tested))
            layout = read_layout(table, request.selection)
            request.check_size(layout)
            study = read_study(layout, request.needs, seed=seed, n_jobs=n_jobs)
        except ValueError as error:
            raise RefusalError(str(error)) from error
        # From here on the method computes, and any other ValueError, such as numpy's LinAlgError, is a crash.
        try:
            return run_on_study(study, request, lambda share: None).tables["genes"][tested]
        except (ImportError, OSError, UntestableSectionError) as error:
            raise RefusalError(str(error)) from error

    def _standardised(self, returned: object, genes: pd.Index, tested: BoolArray) -> pd.DataFrame:
        frame = pd.DataFrame(returned) if isinstance(returned, pd.DataFrame | pd.Series | Mapping) else pd.DataFrame()
        if not {"pval", "score"} & set(frame.columns):
            raise TypeError(f"{self.name} must return a DataFrame or a dict with 'pval', 'score' or both, by gene.")
        is_positional = isinstance(frame.index, pd.RangeIndex) or frame.index.equals(genes)
        if not (len(frame) == len(genes) if is_positional else frame.index.is_unique and frame.index.isin(genes).all()):
            raise ValueError(f"{self.name} must return a row for each gene in order, or rows indexed by gene name.")
        frame = (frame if is_positional else frame.reindex(genes))[tested]

        columns = {"status": np.full(len(frame), OK)}
        if "pval" in frame:
            if ((frame["pval"] < 0) | (frame["pval"] > 1)).any():
                raise ValueError(f"{self.name} returned p-values outside 0 to 1.")
            columns["log_pval"] = np.log(np.maximum(frame["pval"].to_numpy(float), np.finfo(float).tiny))
        columns["score"] = frame["score"].to_numpy(float) if "score" in frame else -columns["log_pval"]
        if "group" in frame:
            columns["group"] = frame["group"].to_numpy(object)
        return pd.DataFrame(rank_and_flag(columns, np.zeros(len(frame), bool), SignificanceRule()))


def entrants_of(methods: Entries) -> list[Entrant]:
    """Name each entry; None stands for every method."""
    if methods is None:
        return [Entrant(key, key) for key in dict.fromkeys(method.info.key for method in all_methods())]
    if isinstance(methods, Mapping):
        entrants = [Entrant(str(name), entry) for name, entry in methods.items()]
    else:
        entries = list(methods) if isinstance(methods, Sequence) and not isinstance(methods, str) else [methods]
        entrants = [Entrant(_name_of(entry), entry) for entry in entries]
    if not entrants:
        raise ValueError("methods is empty.")
    if len({entrant.name for entrant in entrants}) < len(entrants):
        raise ValueError("Two methods have the same name; pass a dict from names to methods.")
    return entrants


def graphs_of(graphs: bool | str | Sequence[str]) -> list[str]:
    """The graphs' names; True stands for all of them."""
    if isinstance(graphs, bool):
        return list(_GRAPHS) * graphs
    names = list(dict.fromkeys([graphs] if isinstance(graphs, str) else graphs))
    for name in names:
        require_choice("graphs", name, _GRAPHS)
    return names


def _name_of(entry: Any) -> str:
    if isinstance(entry, str):
        return entry
    return entry.info.key if hasattr(entry, "info") else getattr(entry, "__name__", type(entry).__name__)
