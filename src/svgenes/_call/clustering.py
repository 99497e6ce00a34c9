"""Drawing domains from a call's spots, for the tools that do so."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse

from svgenes._call.call import Call
from svgenes._call.chosen_genes import detected_genes, in_sections, usable_genes
from svgenes._checks import require_choice, require_number
from svgenes._read.annotations import as_labels
from svgenes._read.layout import Spots
from svgenes._read.needs import Needs
from svgenes._read.study import Inputs
from svgenes._results.run import Result
from svgenes._space.order import spatial_order
from svgenes._tools.domain_count import domain_evidence
from svgenes._tools.domains import mixture_domains
from svgenes._tools.embedding import POOLING, Embedding
from svgenes._tools.ensemble import Ensemble
from svgenes._tools.holdout import held_out
from svgenes._tools.neighborhoods import Neighborhoods, at_all_spots
from svgenes._tools.sharpening import sharpened
from svgenes._tools.spagcn import spagcn_domains
from svgenes._types import BoolArray, FloatArray, IntArray

DomainCount = int | Literal["auto"]
DomainMethod = Literal["ensemble", "mixture", "spagcn"]

DOMAIN_KEY = "spatial_domain"
_SPOTS_PER_DOMAIN = 5
_LEAST_GENES, _MOST_GENES = 50, 2000


@dataclass(frozen=True, eq=False)
class Drawing:
    """Domains, with a value for each row of the table."""

    #: The largest domain is 0, and an unused row -1.
    codes: IntArray
    confidence: FloatArray | None
    #: The parameters to record, and the evidence if the number of domains was chosen.
    record: Result

    @property
    def labels(self) -> pd.Categorical:
        """Domains are named as scanpy names clusters."""
        return as_labels(self.codes, [str(number) for number in range(self.codes.max() + 1)])

    def columns(self, name: str, spots: Spots) -> dict[str, Any]:
        """The columns of ``obs``. A method without a confidence blanks that of the labels which it replaces."""
        columns, beside = {name: self.labels}, f"{name}_confidence"
        if self.confidence is not None:
            return columns | {beside: self.confidence}
        return columns | {beside: np.full(len(self.codes), np.nan)} if beside in spots.table.obs.columns else columns


@dataclass(frozen=True)
class Clustering:
    """How domains are drawn; see :func:`svgenes.tl.domains`."""

    n_domains: DomainCount
    method: DomainMethod
    histology: bool
    smoothing: int | None

    def __post_init__(self) -> None:
        if isinstance(self.n_domains, str):
            require_choice("n_domains", self.n_domains, ("auto",))
        else:
            require_number("n_domains", self.n_domains, above=1, at_most=200, whole=True)
        require_choice("method", self.method, ("ensemble", "mixture", "spagcn"))
        if self.smoothing is not None:
            require_number("smoothing", self.smoothing, above=-1, at_most=1000, whole=True)
        if self.histology and self.method == "mixture":
            raise ValueError("histology=True needs the method 'ensemble' or 'spagcn'.")
        if self.smoothing is not None and self.method == "spagcn":
            raise ValueError("smoothing does not apply to the method 'spagcn'.")

    @property
    def needs(self) -> Needs:
        """What to read for :meth:`draw`."""
        return Needs(prefers_counts=True, histology=self.histology)

    def draw(self, call: Call, inputs: Inputs, *, afresh: bool = False) -> Drawing:
        """With ``afresh`` the genes are chosen on the call's own spots, whatever runs the table holds."""
        n_spots, record = inputs.choices["n_spots"], Result()
        n_domains = 2 if self.n_domains == "auto" else int(self.n_domains)
        if n_spots < _SPOTS_PER_DOMAIN * n_domains:
            raise ValueError(f"{n_spots} spots are too few for {n_domains} domains.")
        if self.n_domains == "auto":
            evidence = record.tables["evidence"] = _evidence(call, inputs)
            n_domains = int(evidence["n_domains"][evidence["chosen"]].item())
        genes = usable_genes(inputs) if self.method == "spagcn" else _genes(call, inputs, afresh=afresh)
        sections = in_sections(inputs, genes)
        rows = np.concatenate([each.section.rows for each in sections])
        record.params = {"n_domains": n_domains, "smoothing": self.smoothing, "n_genes": len(genes)}
        record.params["histology"] = self.histology
        call.advance(0.3)

        support = None
        if n_domains == 1:
            found, support = np.zeros(len(rows), int), np.ones(len(rows))
        elif self.method == "spagcn":
            found = spagcn_domains(sections, n_domains)
        elif self.method == "mixture":
            found = mixture_domains(sections, n_domains, self.smoothing)
        else:
            nodes = [Neighborhoods.of(each) for each in sections]
            found, support, record.params["smoothing_steps"] = self._by_ensemble(nodes, n_domains)

        codes, confidence = np.full(call.spots.table.n_obs, -1), None
        codes[rows] = np.argsort(np.argsort(-np.bincount(found), kind="stable"))[found]
        if support is not None:
            confidence = np.full(len(codes), np.nan, np.float32)
            confidence[rows] = support
        return Drawing(codes, confidence, record)

    def _by_ensemble(self, nodes: list[Neighborhoods], n_domains: int) -> tuple[IntArray, FloatArray, float]:
        """Each spot's domain, the share of the votes that it got, and the number of smoothing steps."""
        scores = Embedding.of(nodes, 0 if self.smoothing == 0 else POOLING).scores(nodes)
        n_steps = Ensemble().steps(nodes, scores, n_domains) if self.smoothing is None else self.smoothing
        votes = Ensemble().votes(nodes, scores, n_domains, n_steps)
        shares = votes if self.smoothing == 0 else sharpened(nodes, scores, votes)
        # The fits can all misplace a border in the same way, so the neighbours' votes count too.
        votes = sparse.block_diag([each.mean for each in nodes], format="csr") @ votes
        shares, votes = np.hsplit(at_all_spots(nodes, np.c_[shares, votes]), 2)
        found = shares.argmax(axis=1)
        return found, votes[np.arange(len(found)), found], n_steps


def _genes(call: Call, inputs: Inputs, *, afresh: bool) -> IntArray:
    return detected_genes(call, inputs, least=_LEAST_GENES, most=_MOST_GENES, afresh=afresh)


def _evidence(call: Call, inputs: Inputs) -> pd.DataFrame:
    """The held-out spots must not even choose the genes, or noise would seem to have a pattern."""
    testing = held_out_spots(call.spots)
    half = call.on_spots(~testing)
    halves: tuple[list[Neighborhoods], list[Neighborhoods]] = [], []
    for each in in_sections(inputs, _genes(half, half.read(quietly=True), afresh=True)):
        is_held = testing[each.section.rows]
        if min(is_held.sum(), (~is_held).sum()) > 1:
            for nodes, kept in zip(halves, (~is_held, is_held)):
                nodes.append(Neighborhoods.of(each.at_spots(kept)))
    if not halves[0]:
        raise ValueError("No section has enough distinct positions to choose the number of domains.")
    return domain_evidence(*halves)


def held_out_spots(spots: Spots) -> BoolArray:
    """Every other spot of each section."""
    testing = np.zeros(spots.table.n_obs, bool)
    for part in spots.parts:
        coords = spots.coords_of(part.rows)
        order = spatial_order(coords)
        testing[part.rows[order]] = held_out(coords[order])
    return testing
