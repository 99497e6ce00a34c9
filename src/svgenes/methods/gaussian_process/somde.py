"""SOMDE."""

from dataclasses import dataclass
from math import isqrt
from typing import ClassVar

import numpy as np

from svgenes._space.kernels import tile_order
from svgenes._space.sites import Sites
from svgenes._types import Array, Block, Columns, FloatArray, IntArray
from svgenes.methods import Genes, Info, Method, Section, UntestableSectionError, register
from svgenes.methods.gaussian_process._naivede import Stabiliser, likelihood_ratio_test
from svgenes.methods.gaussian_process._scales import MIN_SITES, Scales, sites_of
from svgenes.methods.gaussian_process._som import self_organising_map

_PUBLISHED_SPOTS_PER_NODE = 20
_LEAST_DEFAULT_SIDE = 7


@dataclass(frozen=True)
class _Nodes:
    coords: FloatArray
    #: The sites, node by node.
    sites: Sites
    sizes: IntArray

    def pool(self, values: FloatArray) -> FloatArray:
        """Half the maximum plus half the mean of each node's sites, along the last axis."""
        starts = np.cumsum(self.sizes) - self.sizes
        return (
            np.maximum.reduceat(values, starts, axis=-1) + np.add.reduceat(values, starts, axis=-1) / self.sizes
        ) / 2

    def values(self, block: Block) -> FloatArray:
        return self.pool(self.sites.values(block))

    def totals(self, block: Block) -> FloatArray:
        return self.values(block).sum(axis=0)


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
        nodes = self._nodes(sites_of(section))
        if section.is_counts and section.depth_source in {"auto", "total"}:
            depth = sum(genes.map(nodes.totals), np.zeros(len(nodes.sizes)))
        else:
            depth = nodes.pool(nodes.sites.averaging @ section.depth)
        return nodes, Stabiliser.of(section, genes, nodes.values, np.log(np.maximum(depth, 1e-3))[:, None])

    def _nodes(self, sites: Sites) -> _Nodes:
        side = isqrt(len(sites) // (self.spots_per_node or _PUBLISHED_SPOTS_PER_NODE))
        if self.spots_per_node is None:
            side = max(side, min(_LEAST_DEFAULT_SIDE, isqrt(len(sites))))
        coords, node = self_organising_map(sites.coords, max(side, 1))
        if len(coords) < MIN_SITES:
            raise UntestableSectionError(f"the map has fewer than {MIN_SITES} nodes with spots")
        order = tile_order(coords)
        node = np.argsort(order)[node]
        by_node = np.argsort(node, kind="stable")
        return _Nodes(coords[order], Sites(sites.coords[by_node], sites.averaging[by_node]), np.bincount(node))

    def prepare(self, section: Section, survey: tuple[_Nodes, Stabiliser]) -> tuple[_Nodes, Stabiliser, Scales]:
        return *survey, Scales.of(section, survey[0].coords)

    def score(self, state: tuple[_Nodes, Stabiliser, Scales], block: Block) -> Columns:
        nodes, stabiliser, scales = state
        values = nodes.values(block)
        return likelihood_ratio_test(scales, stabiliser.residuals(values), values)

    def describe(self, state: tuple[_Nodes, Stabiliser, Scales]) -> dict[str, str | float | Array]:
        return {"n_nodes": len(state[0].sizes)}
