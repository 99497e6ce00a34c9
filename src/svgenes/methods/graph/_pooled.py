"""Pooling the spots of a large section, for methods whose graphs grow faster than the number of spots."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from svgenes._space.graphs import keep_edges
from svgenes._space.order import snapped
from svgenes._stats.blocks import entry_owners
from svgenes._types import Block, FloatArray, Graph, IntArray
from svgenes.methods import Section


@dataclass(frozen=True, eq=False)
class Pooled:
    """Compact pools that hold equally many spots, so that shuffling the spots leaves the pools exchangeable."""

    coords: FloatArray
    #: The user's graph, as the summed weights between pools over their size.
    graph: Graph | None
    #: Pools x spots; None if each spot is a pool.
    averaging: sparse.csc_array | None

    @classmethod
    def of(cls, section: Section, most_pools: int) -> "Pooled":
        """Pool as few spots as will do."""
        if (size := -(-section.n_spots // most_pools)) == 1:
            return cls(section.coords, section.graph, None)
        pool = _equal_pools(snapped(section.turned[0]), size)
        averaging = sparse.csc_array((1 / np.bincount(pool)[pool], pool, np.arange(len(pool) + 1, dtype=np.int32)))
        graph = section.graph
        if graph is not None:
            graph = (size * averaging @ graph @ averaging.T).tocsr()
            graph = keep_edges(graph, graph.indices != entry_owners(graph))
        return cls(averaging @ section.coords, graph, averaging)

    def means(self, block: Block) -> Block:
        """Pools x genes."""
        return block if self.averaging is None else (self.averaging @ block).sorted_indices()


def _equal_pools(points: FloatArray, size: int) -> IntArray:
    """Halve the points across their longest axis again and again. The last pool takes what is left over."""
    pool, n_pools, pending = np.empty(len(points), np.int32), 0, [(np.arange(len(points)), points.T.copy())]
    while pending:
        spots, axes = pending.pop()
        if len(spots) < 2 * size:
            pool[spots] = n_pools
            n_pools += 1
            continue
        half = len(spots) // size // 2 * size
        order = axes[(axes.max(axis=1) - axes.min(axis=1)).argmax()].argpartition(half)
        pending += [(spots[side], axes.take(side, axis=1)) for side in (order[half:], order[:half])]
    return pool
