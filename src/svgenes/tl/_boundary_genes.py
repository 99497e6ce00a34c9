"""Genes that change sharply at the border between two domains."""

from dataclasses import dataclass, replace

from svgenes._call.call import Call
from svgenes._call.chosen_genes import require_amounts
from svgenes._call.pipeline import Tool, run_tool
from svgenes._call.request import Request
from svgenes._engine.significance import SignificanceRule
from svgenes._model.questions import Question
from svgenes._model.source import SectionData
from svgenes._read.annotations import LabelKey
from svgenes._read.selection import Data, LibraryKey, Mask, Selection, ValueKind
from svgenes._read.study import Inputs
from svgenes._results.outputs import refuse_drawn_labels
from svgenes._results.run import Result
from svgenes.methods.domain._borders import BoundaryGenes


def boundary_genes(
    data: Data,
    domain_key: LabelKey,
    *,
    width: float = 5.0,
    min_contact: int = 10,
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
    n_jobs: int | None = None,
    copy: bool = False,
) -> "Data | None":
    r"""Find genes that step or peak at the border between two adjacent domains.

    In a band along each border, counts are negative binomial with depth :math:`N`, signed distance :math:`t` from the
    border, and a bump :math:`g = e^{-t^2 / 2 s^2}` whose :math:`s` is a fifth of ``width``. The step is tested in

    .. math:: \log \mu = \log N + a + b t + c g + \text{step} \cdot [t > 0],

    so a gradient that runs through the border does not count. For the peak, each side has its own
    :math:`\log \mu = \log N + a + c g`, and :math:`c` must be positive on both. Simes' rule joins the two score tests,
    and then a gene's borders.

    Parameters
    ----------
    data
        An AnnData or a SpatialData with raw counts.
    domain_key
        Labels in ``obs``. Those that :func:`svgenes.tl.domains` drew from the same counts are refused.
    width
        How far the band reaches into each domain, in distances between neighbouring spots.
    min_contact
        Two domains have a border if at least this many spots of each touch the other.
    layer, values, spatial_key, table_key, coordinate_system, mask_var, mask_obs, size_factors, library_key
        Where the data is, as for :func:`svgenes.tl.detect`.
    fdr, min_effect, n_top_genes
        What makes a gene significant, as for :func:`svgenes.tl.detect`. The effect is a log2 fold change.
    key_added
        The run's name in ``uns["svg"]``; by default ``"boundary_genes"``.
    n_jobs
        The number of threads; by default every core. It does not change the results.
    copy
        Return an annotated copy and leave ``data`` as it is.

    Returns
    -------
    None, or the copy. :func:`svgenes.get.results` gives each gene's strongest border as ``group``, with its ``kind``.
    With ``by="group"`` it gives every border, named ``"first | second"``, with ``step`` (log2 of the second domain over
    the first), ``peak``, ``pval_step`` and ``pval_peak``. ``var`` is not changed.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.boundary_genes(adata, "domain")
    >>> adata.var.loc[svg.get.results(adata).index[0], "pattern"]
    'domain'
    """
    if domain_key is None:
        raise TypeError("domain_key must name a column of obs, not be None.")
    selection = Selection.among(locals())
    method = BoundaryGenes(width=width, min_contact=min_contact)
    request = Request(method, selection, SignificanceRule(fdr, min_effect, n_top_genes))
    return run_tool(Borders(method, request), data, selection, key_added=key_added, n_jobs=n_jobs, copy=copy)


@dataclass(frozen=True)
class Borders(Tool):
    """Tests each section with its borders, in place of its domains, as the groups."""

    method: BoundaryGenes
    request: Request

    name = "boundary_genes"
    question = Question("boundary", "boundary genes", "whether a gene steps or peaks where two domains meet")

    def compute(self, call: Call) -> Result:
        refuse_drawn_labels(call.spots.table, self.request.selection.domain_key)
        inputs = call.read(self.request.needs)
        require_amounts(inputs, self.name)
        pieces = self._with_borders(inputs)
        others = [replace(other, pieces=self._with_borders(other)) for other in inputs.others]
        borders = tuple(dict.fromkeys(name for piece in pieces for name in piece.section.groups))
        layout = replace(inputs.layout, groups=borders)
        return call.test(self.request, replace(inputs, pieces=pieces, layout=layout, others=others))

    def _with_borders(self, inputs: Inputs) -> list[SectionData]:
        return [replace(piece, section=self.method.with_borders(piece.section)) for piece in inputs.pieces]
