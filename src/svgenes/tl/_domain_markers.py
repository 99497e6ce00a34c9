"""Domains and their markers, from separate counts."""

from dataclasses import dataclass, replace
from typing import Any

from svgenes._call.call import Call
from svgenes._call.clustering import DOMAIN_KEY, Clustering, DomainCount, DomainMethod, held_out_spots
from svgenes._call.pipeline import Tool, run_tool
from svgenes._call.request import Request, Seed
from svgenes._engine.significance import SignificanceRule
from svgenes._model.questions import QUESTIONS
from svgenes._read.annotations import Labels
from svgenes._read.selection import Data, LibraryKey, Mask, Selection, ValueKind
from svgenes._results.run import Result
from svgenes._tools.holdout import labels_by_position
from svgenes.methods import Method
from svgenes.methods._registry import DEFAULT_METHOD, resolve


def domain_markers(
    data: Data,
    n_domains: DomainCount = 4,
    *,
    method: str | Method = DEFAULT_METHOD,
    domain_method: DomainMethod = "ensemble",
    histology: bool = False,
    smoothing: int | None = None,
    layer: str | None = None,
    values: ValueKind = "auto",
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    size_factors: str | None = "auto",
    library_key: LibraryKey = None,
    fdr: float = 0.05,
    min_effect: float | None = None,
    n_top_genes: int | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
    n_jobs: int | None = None,
    copy: bool = False,
    **options: Any,
) -> "Data | None":
    """Find domains and test their markers, without using any count for both.

    The counts are split by spot. Every other spot chooses the genes and draws the domains, as :func:`domains` does.
    The rest take the label of their neighbours, by position alone, and only their counts are tested. Arguments not
    listed are those of :func:`detect`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    n_domains
        The number of domains, or ``"auto"`` to choose it.
    method
        The domain-marker method that tests the genes.
    domain_method
        The ``method`` of :func:`domains`. With ``"spagcn"`` for both, this is SpaGCN's whole pipeline.
    histology, smoothing
        As in :func:`domains`.
    mask_var
        The genes to test. Domains are drawn from the detected ones among all genes.
    key_added
        The name of the ``obs`` column and of the run; by default ``"spatial_domain"`` and ``"domain_markers"``.

    Returns
    -------
    None, or the copy. ``obs["spatial_domain"]`` holds the labels; the run and ``var`` are as after
    ``detect(domain_key=...)``.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.domain_markers(adata, n_domains=4)
    >>> svg.get.results(adata, by="group")["group"].nunique()
    4
    """
    clustering = Clustering(n_domains, domain_method, histology, smoothing)
    selection = Selection.among(locals())
    tested = replace(selection, domain_key=key_added or DOMAIN_KEY)
    request = Request(resolve(method, "domain", options), tested, SignificanceRule(fdr, min_effect, n_top_genes))
    tool = DomainMarkers(clustering, request)
    return run_tool(tool, data, selection, key_added=key_added, rng=rng, n_jobs=n_jobs, copy=copy)


@dataclass(frozen=True)
class DomainMarkers(Tool):
    """Draws domains on every other spot, and tests the rest."""

    clustering: Clustering
    request: Request

    name = "domain_markers"
    question = QUESTIONS["domain"]

    def compute(self, call: Call) -> Result:
        spots, name = call.spots, call.key_added or DOMAIN_KEY
        self.request.check_size(spots)
        call.read()  # Tells the user what is made of the whole object.
        testing = held_out_spots(spots)
        half = call.on(replace(spots, used=spots.used & ~testing, selection=replace(spots.selection, mask_var=None)))
        drawing = self.clustering.draw(half, half.read(self.clustering.needs, quietly=True), afresh=True)
        codes = drawing.codes.copy()
        if not codes.max():
            raise ValueError("The tissue shows no spatial structure, so it has one domain and no markers.")
        for part in spots.parts:
            codes[part.rows] = labels_by_position(spots.coords_of(part.rows), codes[part.rows], call.n_jobs)
        drawing = replace(drawing, codes=codes, confidence=None)

        names = tuple(drawing.labels.categories)
        known: dict[str, Any] = {"selection": self.request.selection, "domains": Labels(codes, names), "groups": names}
        held = call.on(replace(spots, used=testing & (codes >= 0), **known))
        # These labels never saw the held-out counts, so there is no need to hold out half of them again.
        inputs = held.read(replace(self.request.needs, tests_domains=False), quietly=True)
        result = held.test(self.request, inputs, share=0.3)
        params = drawing.record.params | {"domain_method": self.clustering.method} | result.params
        return Result(result.tables | drawing.record.tables, params, obs=drawing.columns(name, spots), drawn=name)
