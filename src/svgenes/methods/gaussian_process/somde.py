"""SOMDE."""

from dataclasses import dataclass
from math import isqrt
from typing import ClassVar

import numpy as np
from scipy import sparse

from svgenes._space.kernels import tile_order
from svgenes._space.sites import Sites
from svgenes._stats.blocks import entry_owners
from svgenes._types import Array, Block, Columns, FloatArray, IntArray
from svgenes.methods import Genes, Info, Method, Section, UntestableSectionError, register
from svgenes.methods.gaussian_process._naivede import Stabiliser, likelihood_ratio_test
from svgenes.methods.gaussian_process._scales import MIN_SITES, ONE_POSITION, Scales, enough_sites
from svgenes.methods.gaussian_process._som import self_organising_map

_PUBLISHED_SPOTS_PER_NODE = 20
_LEAST_DEFAULT_SIDE = 7


@dataclass(frozen=True)
class _Nodes:
    coords: FloatArray
    #: The sites, node by node.
    sites: Sites
    sizes: IntArray

    def values(self, block: Block) -> Block:
        """Nodes x genes: half the maximum plus half the mean of each node's sites."""
        values, n_nodes = self.sites.values(block), len(self.sizes)
        keys = entry_owners(values) * n_nodes + np.repeat(np.arange(n_nodes), self.sizes)[values.indices]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        gene, node = np.divmod(keys[starts], n_nodes)
        highest = np.maximum.reduceat(values.data, starts)
        highest = np.where(np.diff(starts, append=len(keys)) < self.sizes[node], np.maximum(highest, 0), highest)
        pooled = (highest + np.add.reduceat(values.data, starts) / self.sizes[node]) / 2
        return sparse.csc_array((pooled, (node, gene)), shape=(n_nodes, block.shape[1]))

    def totals(self, block: Block) -> FloatArray:
        return self.values(block).sum(axis=1)


@register
@dataclass(frozen=True, kw_only=True)
class Somde(Method):
    """SOMDE: SpatialDE on the nodes of a self-organising map of the spots.

    A gene's value at a node is half the maximum plus half the mean of its counts in the node's spots.

    ``score`` is the log-likelihood ratio (LLR), and ``effect`` the fraction of spatial variance (FSV) among nodes.

    Parameters
    ----------
    spots_per_node
        The map has about one node for this many spots. By default 20, or fewer where that leaves under 49 nodes.
    """

    spots_per_node: int | None = None

    info: ClassVar[Info] = Info(
        key="somde",
        name="SOMDE",
        family="Gaussian process",
        test="random effect",
        null="Pooled expression, given depth, is independent noise",
        citation="Hao, Hua and Zhang (2021), Bioinformatics 37:4392",
        effect="Fraction of spatial variance among nodes",
        three_d=False,
        rotation_invariant=False,
    )

    def __post_init__(self) -> None:
        self.require_number("spots_per_node", whole=True)

    def survey(self, section: Section, genes: Genes) -> tuple[_Nodes, Stabiliser]:
        nodes = section.once("nodes", lambda: self._nodes(enough_sites(Sites.of(section.coords)), section.n_jobs))
        if section.is_counts and section.depth_source in {"auto", "total"}:
            depth = sum(genes.map(nodes.totals), np.zeros(len(nodes.sizes)))
        else:
            depth = nodes.totals(sparse.csc_array(section.depth[:, None]))
        return nodes, Stabiliser.of(section, genes, np.log(np.maximum(depth, 1e-3))[:, None], nodes.values)

    def _nodes(self, sites: Sites, n_jobs: int) -> _Nodes:
        side = isqrt(len(sites) // (self.spots_per_node or _PUBLISHED_SPOTS_PER_NODE))
        if self.spots_per_node is None:
            side = max(side, min(_LEAST_DEFAULT_SIDE, isqrt(len(sites))))
        coords, node = self_organising_map(sites.coords, max(side, 1), n_jobs)
        if len(coords) < MIN_SITES:
            raise UntestableSectionError(f"the map has fewer than {MIN_SITES} nodes with spots")
        order = tile_order(coords)
        node = np.argsort(order)[node]
        return _Nodes(coords[order], sites.in_order(np.argsort(node, kind="stable")), np.bincount(node))

    def prepare(self, section: Section, survey: tuple[_Nodes, Stabiliser]) -> tuple[_Nodes, Stabiliser, Scales]:
        return *survey, Scales.of(section, survey[0].coords, survey[1].shapes)

    def score(self, state: tuple[_Nodes, Stabiliser, Scales], block: Block) -> Columns:
        nodes, stabiliser, scales = state
        values = nodes.values(block)
        columns = likelihood_ratio_test(scales, stabiliser.residuals(values))
        return columns | {"status": np.where(np.diff(values.indptr) > 1, columns["status"], ONE_POSITION)}

    def describe(self, state: tuple[_Nodes, Stabiliser, Scales]) -> dict[str, str | float | Array]:
        return {"n_nodes": len(state[0].sizes)}
