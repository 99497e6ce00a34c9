"""Results by group, for scanpy's marker functions."""

import numpy as np
from anndata import AnnData

from svgenes._read.annotations import gene_labels
from svgenes._read.container import table_of
from svgenes._read.selection import Data
from svgenes._results.outputs import refuse_changed_labels
from svgenes._results.positions import ALL_GONE, positions_now
from svgenes._results.run import Result, Run
from svgenes._results.scanpy_markers import check_marker_key, marker_layout, plotting_labels
from svgenes._results.store import check_key, latest_key, read_run
from svgenes._results.write import write_result


def export_markers(
    data: Data,
    key: str | None = None,
    *,
    key_added: str = "rank_genes_groups",
    table_key: str | None = None,
    copy: bool = False,
) -> "Data | None":
    """Write a run's results by group where ``sc.pl.rank_genes_groups_dotplot`` and its kin look for markers.

    Parameters
    ----------
    data
        An AnnData or a SpatialData with a run by domain, cell type, ``within`` label or border.
    key
        The run; by default the latest that has results by group.
    key_added
        The entry of ``uns`` to write, which scanpy's functions take as ``key``. Markers that are there are replaced.
    table_key
        The table of a SpatialData that has several.
    copy
        Return an annotated copy and leave ``data`` as it is.

    Returns
    -------
    None, or the copy. Groups without a tested gene are left out, as are genes that the table no longer has.
    ``logfoldchanges`` is NaN for a method that has none.

    scanpy groups spots only by categories of text, so for other labels, such as integers, a copy as text goes to
    ``obs[f"{labels}_svg_group"]``; for proportions, that is each spot's commonest cell type.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.detect(adata, domain_key="domain")
    >>> svg.tl.export_markers(adata)
    >>> adata.uns["rank_genes_groups"]["params"]["groupby"]
    'domain'
    """
    table = table_of(data, table_key)
    check_marker_key(table, check_key(key_added))
    run = read_run(table, latest_key(table, having="groups") if key is None else key)
    if "groups" not in run.tables:
        raise ValueError("This run has no results by group; they come from domain_key, cell_type_key or within.")
    refuse_changed_labels(table, run)
    name, labels = plotting_labels(table, run.info)
    groupby = name if labels is None else f"{name}_svg_group"
    markers = marker_layout(_with_present_genes(table, run), groupby)

    result = Result(obs={} if labels is None else {groupby: labels}, uns={key_added: markers})
    return write_result(data, table_key, result, copy=copy)


def _with_present_genes(table: AnnData, run: Run) -> Run:
    """The run with its genes as the table now names them, since scanpy looks each marker up there."""
    genes, groups = run.tables["genes"], run.tables["groups"]
    positions = np.resize(positions_now(table, genes.index), len(groups))
    kept = positions >= 0
    if not kept.any():
        raise ValueError(ALL_GONE)
    return Run(run.params, {"groups": groups[kept].assign(gene=gene_labels(table, None)[positions[kept]])})
