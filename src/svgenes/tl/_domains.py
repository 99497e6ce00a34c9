"""Spatial domains."""

from dataclasses import dataclass

from svgenes._call.call import Call
from svgenes._call.clustering import DOMAIN_KEY, Clustering, DomainCount, DomainMethod
from svgenes._call.pipeline import Tool, run_tool
from svgenes._call.request import Seed
from svgenes._model.questions import Question
from svgenes._read.selection import Data, LibraryKey, Mask, Selection, ValueKind
from svgenes._results.run import Result


def domains(
    data: Data,
    n_domains: DomainCount = 7,
    *,
    method: DomainMethod = "ensemble",
    histology: bool = False,
    smoothing: int | None = None,
    cell_type_key: str | None = None,
    cell_type: str | None = None,
    layer: str | None = None,
    values: ValueKind = "auto",
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    size_factors: str | None = "auto",
    library_key: LibraryKey = None,
    key_added: str | None = None,
    rng: Seed = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> "Data | None":
    """Divide the tissue into spatial domains.

    Several sections are clustered together, so a label means the same in all of them; they need not hold the same
    regions. To test the domains' markers, use :func:`domain_markers`. See :doc:`/domains`. Arguments not listed are
    those of :func:`detect`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    n_domains
        The number of domains, or ``"auto"`` to choose it from the data. A tissue without structure then has one.
    method
        ``"ensemble"`` takes what many mixture models agree on, and ``"mixture"`` is a single one. Both use up to 2,000
        detected genes, running :func:`detect` first if needed. ``"spagcn"`` is SpaGCN's clustering of all genes.
    histology
        Let the tissue image help to place the borders. Not for ``"mixture"``.
    smoothing
        How often each spot is averaged with its neighbours. By default it is chosen from the data. Not for
        ``"spagcn"``.
    cell_type_key, cell_type
        Divide only the cells of this type, by the genes that vary within it.
    mask_var
        The genes to use, in place of the detected ones.
    key_added
        The name of the ``obs`` column and of the run; by default ``"spatial_domain"`` and ``"domains"``.

    Returns
    -------
    None, or the copy. ``obs["spatial_domain"]`` holds the labels, ``"0"`` being the largest domain. Masked and empty
    spots have none. The default method adds ``obs["spatial_domain_confidence"]``, the share of its votes that went to
    that label at the spot and its neighbours. With ``"auto"``,
    ``svg.get.results(data, by="evidence")`` has a row for each number that was tried.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.domains(adata, n_domains=4)
    >>> list(adata.obs["spatial_domain"].cat.categories)
    ['0', '1', '2', '3']
    """
    if cell_type_key is not None and cell_type is None:
        raise ValueError("cell_type_key needs cell_type, the type whose cells are divided into domains.")
    tool = Domains(Clustering(n_domains, method, histology, smoothing))
    return run_tool(tool, data, Selection.among(locals()), key_added=key_added, rng=rng, n_jobs=n_jobs, copy=copy)


@dataclass(frozen=True)
class Domains(Tool):
    """Labels every spot."""

    clustering: Clustering

    name = "domains"
    question = Question("domains", "spatial domains", "which regions the tissue is made of")

    def compute(self, call: Call) -> Result:
        drawing, name = self.clustering.draw(call, call.read(self.clustering.needs)), call.key_added or DOMAIN_KEY
        params = drawing.record.params | {"method": self.clustering.method}
        return Result(drawing.record.tables, params, obs=drawing.columns(name, call.spots), drawn=name)
