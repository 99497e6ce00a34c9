"""Minimum cuts of an undirected graph, and labellings by a series of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.order import stable_order
from svgenes._stats.blocks import entry_owners
from svgenes._types import BoolArray, Graph, IntArray


@dataclass(frozen=True, eq=False)
class Network:
    """A symmetric graph as arcs, ordered by their tails."""

    starts: IntArray
    tails: IntArray
    heads: IntArray
    #: The arc that runs the other way.
    reverse: IntArray

    @classmethod
    def of(cls, graph: Graph) -> "Network":
        """Take the edges of a symmetric graph, without their weights."""
        graph = graph.sorted_indices()
        tails = entry_owners(graph, np.uint32)
        reverse = stable_order(graph.indices).astype(np.uint32)
        return cls(graph.indptr.astype(np.uint32), tails, graph.indices.astype(np.uint32), reverse)

    @cached_property
    def pieces(self) -> IntArray:
        """Each node's connected piece of the graph."""
        return self.segments(np.zeros(len(self.starts) - 1, np.intp))

    @cached_property
    def is_connected(self) -> bool:
        """Whether the graph is one piece."""
        return not self.pieces.any()

    def segments(self, labels: IntArray) -> IntArray:
        """Number the connected sets of equal labels, in the order of their first nodes."""
        return _flood(self.starts, self.heads, labels.astype(np.intp, copy=False))

    def expand_labels(
        self, costs: IntArray, kinds: IntArray, boundary: IntArray, label_cost: int
    ) -> tuple[IntArray, int]:
        """Boykov, Veksler and Zabih's alpha-expansion from all zeros; exact for two labels without a label cost.

        It lowers the sum of ``costs`` (labels x the nodes' ``kinds``), ``boundary`` (labels x labels, a metric) over
        the edges, and ``label_cost`` for each label in use. The labels come with the number in use.
        """
        stop_if_interrupted()
        return _expand_labels(self.starts, self.heads, self.reverse, costs, kinds, boundary, label_cost)


@kernel
def _expand_labels(
    starts: IntArray,
    heads: IntArray,
    reverse: IntArray,
    costs: IntArray,
    kinds: IntArray,
    boundary: IntArray,
    label_cost: int,
) -> tuple[IntArray, int]:
    """One kernel, as threads would otherwise spend their time waiting for each other's Python."""
    n_nodes, n_labels = len(kinds), len(costs)
    labels, n_used, unchanged = np.zeros(n_nodes, np.uint8), 1, 1
    gains, capacities = np.empty(n_nodes, np.int64), np.empty(len(heads), np.int32)
    for move in range(1, 5 * n_labels):
        # Twice the gains and capacities of the cut that decides which nodes take the label.
        label = move % n_labels
        if n_used == 1:
            capacities[:] = 2 * boundary[labels[0], label]
        for node in range(n_nodes):
            own = labels[node]
            gains[node] = 2 * (costs[own, kinds[node]] - costs[label, kinds[node]])
            if n_used > 1:
                for arc in range(starts[node], starts[node + 1]):
                    other = labels[heads[arc]]
                    gains[node] += boundary[own, other] + boundary[own, label] - boundary[label, other]
                    capacities[arc] = boundary[own, label] + boundary[label, other] - boundary[own, other]
        chosen = best_set(starts, heads, reverse, gains, capacities)
        # What the best set gains is the excess that could not leave it.
        gain, now_used, is_used = 0, 0, np.zeros(n_labels, np.bool_)
        for node in range(n_nodes):
            gain += max(gains[node], 0)
            is_used[label if chosen[node] else labels[node]] = True
        for flag in is_used:
            now_used += int(flag)
        unchanged += 1
        if gain > 2 * label_cost * (now_used - n_used):
            n_used, unchanged = now_used, 1
            for node in range(n_nodes):
                labels[node] = label if chosen[node] else labels[node]
        if unchanged == n_labels or n_labels == 2:
            break
    return labels, n_used


@kernel
def _flood(starts: IntArray, heads: IntArray, labels: IntArray) -> IntArray:
    segments, pending = np.full(len(labels), -1), np.empty(len(labels), np.uint32)
    n_segments = 0
    for seed in range(len(labels)):
        if segments[seed] >= 0:
            continue
        segments[seed], pending[0], front, back = n_segments, seed, 0, 1
        while front < back:
            node = pending[front]
            front += 1
            for arc in range(starts[node], starts[node + 1]):
                other = heads[arc]
                if segments[other] < 0 and labels[other] == labels[seed]:
                    segments[other], pending[back] = n_segments, other
                    back += 1
        n_segments += 1
    return segments


@kernel
def best_set(starts: IntArray, heads: IntArray, reverse: IntArray, excess: IntArray, room: IntArray) -> BoolArray:
    """The largest set of nodes that maximises its total ``excess`` less the ``room`` of the arcs that leave it.

    Excess is pushed towards deficits, in Goldberg and Tarjan's way, and the set is the nodes that can reach none. Both
    arrays are left as the flow leaves them.
    """
    n_nodes = len(excess)
    height, queue = np.empty(n_nodes, np.int32), np.empty(n_nodes, np.uint32)
    # Most excess has a deficit next to it, and needs no heights.
    for node in range(n_nodes):
        if excess[node] > 0:
            for arc in range(starts[node], starts[node + 1]):
                flow = max(min(excess[node], room[arc], -excess[heads[arc]]), 0)
                room[arc] -= flow
                room[reverse[arc]] += flow
                excess[heads[arc]] += flow
                excess[node] -= flow
    while True:
        # Each round starts from the true distances to a deficit.
        size = n_deficits = 0
        for node in range(n_nodes):
            height[node] = 0 if excess[node] < 0 else n_nodes
            n_deficits += excess[node] < 0
        # Deficits are many, so their neighbours look for them, and not the reverse.
        for node in range(n_nodes):
            if height[node]:
                for arc in range(starts[node], starts[node + 1]):
                    if height[heads[arc]] == 0 and room[arc] > 0:
                        height[node], queue[size] = 1, node
                        size += 1
                        break
        front = 0
        while front < size < n_nodes - n_deficits:
            node = queue[front]
            front += 1
            for arc in range(starts[node], starts[node + 1]):
                other = heads[arc]
                if height[other] == n_nodes and room[reverse[arc]] > 0:
                    height[other], queue[size] = height[node] + 1, other
                    size += 1
        # Farthest first, so that excess gathers on its way down.
        waiting = 0
        for place in range(size):
            if excess[queue[place]] > 0:
                queue[waiting] = queue[place]
                waiting += 1
        if waiting == 0:
            break
        for place in range(waiting // 2):
            queue[place], queue[waiting - 1 - place] = queue[waiting - 1 - place], queue[place]

        front, back, relabels_left = 0, waiting % n_nodes, size // 2 + 1
        while waiting > 0 and relabels_left > 0:
            node = queue[front]
            front, waiting = front + 1 if front + 1 < n_nodes else 0, waiting - 1
            while excess[node] > 0 and height[node] < n_nodes:
                lowest = n_nodes
                for arc in range(starts[node], starts[node + 1]):
                    other = heads[arc]
                    if room[arc] > 0:
                        if height[other] >= height[node]:
                            lowest = min(lowest, height[other] + 1)
                            continue
                        flow = min(excess[node], room[arc])
                        if excess[other] <= 0 and excess[other] + flow > 0:
                            queue[back] = other
                            back, waiting = back + 1 if back + 1 < n_nodes else 0, waiting + 1
                        room[arc] -= flow
                        room[reverse[arc]] += flow
                        excess[other] += flow
                        excess[node] -= flow
                        if excess[node] == 0:
                            break
                if excess[node] > 0:
                    height[node] = lowest
                    relabels_left -= 1
    cut_off = np.empty(n_nodes, np.bool_)
    for node in range(n_nodes):
        cut_off[node] = height[node] == n_nodes
    return cut_off
