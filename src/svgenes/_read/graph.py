"""The user's squidpy graph."""

import numpy as np
from anndata import AnnData
from scipy import sparse

from svgenes._checks import suggest
from svgenes._types import Graph

DEFAULT_GRAPH = "spatial_connectivities"


def graph_key(table: AnnData, connectivity_key: str | None) -> str | None:
    """The ``obsp`` entry to use: the one named, in full or by squidpy's prefix, else squidpy's default if present."""
    if connectivity_key is None:
        return DEFAULT_GRAPH if DEFAULT_GRAPH in table.obsp else None
    for key in (connectivity_key, f"{connectivity_key}_connectivities"):
        if key in table.obsp:
            return key
    raise KeyError(f"connectivity_key={connectivity_key!r} is not in obsp. {suggest(connectivity_key, table.obsp)}")


def read_graph(table: AnnData, key: str) -> Graph:
    """A copy of the stored weights, without self-loops."""
    stored = table.obsp[key]
    edges = sparse.coo_array(stored.compute() if hasattr(stored, "compute") else stored, dtype=float)
    if not (np.isfinite(edges.data) & (edges.data >= 0)).all():
        raise ValueError(f"obsp[{key!r}] has negative, NaN or infinite weights.")
    keep = (edges.row != edges.col) & (edges.data > 0)
    return sparse.csr_array((edges.data[keep], (edges.row[keep], edges.col[keep])), shape=edges.shape)
