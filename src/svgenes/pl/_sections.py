"""A gene across sections."""

from collections.abc import Sequence
from typing import Any

from svgenes._read.selection import Data
from svgenes.pl._genes import genes
from svgenes.pl._panels import Drawn


def sections(data: Data, gene: str | Sequence[str] | None = None, **arguments: Any) -> Drawn:
    """Map a gene in every section, on one colour scale.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    gene
        The gene, or several for a row each; by default the latest run's best.
    **arguments
        As for :func:`genes`: ``library_key``, ``library``, ``vmax``, ``ax``, ``show`` and the rest.

    Returns
    -------
    The axes, or a list of them, unless the figure is shown.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate(n_sections=3)
    >>> len(svg.pl.sections(adata, adata.var_names[0], show=False))
    3
    """
    if gene is None:
        arguments.setdefault("n_genes", 1)
    return genes(data, gene, **arguments)
