"""The main entry point."""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

from svgenes._call.call import Call
from svgenes._call.pipeline import Tool, run_tool
from svgenes._call.request import Request, Seed, category_of, question_of
from svgenes._call.within import run_within
from svgenes._engine.significance import SignificanceRule
from svgenes._model.questions import Question
from svgenes._read.selection import Data, FeatureKey, LibraryKey, Mask, Selection, ValueKind
from svgenes._results.outputs import refuse_drawn_labels
from svgenes._results.run import Result
from svgenes.methods import Method
from svgenes.methods._registry import UnknownOptionError, resolve


def detect(
    data: Data,
    method: str | Method = "multiscale",
    *,
    layer: str | None = None,
    values: ValueKind = "auto",
    features: FeatureKey = None,
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    size_factors: str | None = "auto",
    covariates: str | Sequence[str] | None = None,
    connectivity_key: str | None = None,
    cell_type_key: str | None = None,
    domain_key: str | None = None,
    within: str | None = None,
    library_key: LibraryKey = None,
    fdr: float = 0.05,
    min_effect: float | None = None,
    n_top_genes: int | None = None,
    n_perms: int | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
    n_jobs: int | None = None,
    copy: bool = False,
    **options: Any,
) -> "Data | None":
    """Find spatially variable genes.

    Parameters
    ----------
    data
        An AnnData or a SpatialData. Raw counts are best; see :doc:`/input` for other values.
    method
        A key of :func:`svgenes.get.methods`, a published spelling such as ``"SPARK-X"``, or a configured object from
        :mod:`svgenes.methods`.
    layer
        The layer to read in place of ``X``.
    values
        What the matrix holds, where inferring it goes wrong: ``"counts"`` (whole or fractional), ``"intensities"``,
        ``"detections"`` (zeros and ones), ``"log"`` or ``"residuals"`` (also scaled values).
    features
        Test other things than genes: a list of ``obs`` columns, an ``obsm`` entry, or gene sets as a dict, a GMT file
        or decoupler's long table. The run's rows are then these, and ``var`` is left alone. See :doc:`/features`.
    spatial_key
        The coordinates in ``obsm``. By default a SpatialData uses the centroids of the elements that its table
        annotates.
    table_key
        The table of a SpatialData that has several.
    coordinate_system
        The coordinate system of a SpatialData; by default ``"global"``, else the element's own.
    mask_var
        The genes to test, as a boolean array or a column of ``var``. Size factors still come from all genes.
    mask_obs
        The spots to use, as a boolean array or a column of ``obs``.
    size_factors
        How to allow for depth. ``"auto"`` finds a depth that spatial genes cannot distort, ``"total"`` takes the spots'
        total counts, and the name of an ``obs`` column (cell area, say) those values. ``"published"`` leaves a
        published method with its authors' normalisation even where that misleads. None makes no adjustment.
    covariates
        ``obs`` columns or ``obsm`` entries whose effect is not counted as spatial.
    connectivity_key
        A squidpy graph in ``obsp``, for graph methods. By default they use ``"spatial_connectivities"`` if it is there
        and no graph option is given, and otherwise build their published graph.
    cell_type_key
        Labels in ``obs`` or proportions in ``obsm``: find genes that vary in space within a cell type.
    domain_key
        Labels in ``obs``: find the markers of these domains.
    within
        Labels in ``obs``: run an overall method inside each. If they mingle as cell types do, the default method allows
        for neighbours' molecules, as with ``cell_type_key``. Both then write ``obs["svg_contamination"]``.
    library_key
        The ``obs`` column of sections, each of which is tested alone. By default it is inferred; False pools all spots.
    fdr
        The false discovery rate below which a gene is significant.
    min_effect
        The least ``effect`` of a significant gene.
    n_top_genes
        Call this many of the best genes, whatever their p-values.
    n_perms
        Get p-values from at most this many permutations of the spots.
    key_added
        The run's name in ``uns["svg"]``; by default the method's key, with a suffix where that answers several
        questions.
    rng
        Seeds all randomness.
    n_jobs
        The number of threads; by default every core. It does not change the results.
    copy
        Return an annotated copy and leave ``data`` as it is.
    **options
        The method's own options.

    Returns
    -------
    None, or the copy. The tables go to ``uns["svg"][key]``, where :func:`svgenes.get.results` reads them, and ``var``
    gets a flag and the columns ``score``, ``rank``, ``pval``, ``padj`` and ``effect`` behind a prefix:

    ================= ====================== ==================
    Question          Flag                   Prefix
    ================= ====================== ==================
    overall           ``spatially_variable`` ``svg_``
    ``cell_type_key`` ``cell_type_variable`` ``svg_cell_type_``
    ``domain_key``    ``domain_marker``      ``svg_domain_``
    ``within``        ``variable_within``    ``svg_within_``
    ================= ====================== ==================

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.detect(adata)
    >>> best = svg.get.results(adata).index[:10]
    >>> bool(adata.var.loc[best, "is_spatial"].all())
    True
    """
    selection = Selection.among(locals())
    try:
        configured = resolve(method, category_of(selection), options)
    except UnknownOptionError as error:
        error.valid += [name for name in signature(detect).parameters if name not in {"data", "options"}]
        raise
    request = Request(configured, selection, SignificanceRule(fdr, min_effect, n_top_genes), n_perms)
    return run_tool(Detect(request), data, selection, key_added=key_added, rng=rng, n_jobs=n_jobs, copy=copy)


@dataclass(frozen=True)
class Detect(Tool):
    """Runs one method."""

    request: Request

    name = "detect"

    @property
    def question(self) -> Question:
        return question_of(self.request.selection)

    @property
    def default_key(self) -> str:
        return self.request.default_key

    def compute(self, call: Call) -> Result:
        refuse_drawn_labels(call.spots.table, self.request.selection.domain_key)
        result = run_within(call, self.request)
        if "contamination" in (spots := result.tables.get("spots", ())):
            result.obs["svg_contamination"] = spots["contamination"].to_numpy(copy=True)
        return result
