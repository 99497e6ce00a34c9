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

    def best_set(self, gains: IntArray, capacities: IntArray) -> BoolArray:
        """The largest set of nodes that maximises its total gain less the capacity of the arcs that leave it."""
        stop_if_interrupted()
        return _push_relabel(self.starts, self.heads, self.reverse, gains.astype(np.int64), capacities.astype(np.int32))

    def segments(self, labels: IntArray) -> IntArray:
        """Number the connected sets of equal labels, in the order of their first nodes."""
        return _flood(self.starts, self.heads, labels.astype(np.intp, copy=False))

    def expand_labels(self, costs: IntArray, boundary: IntArray, label_cost: int) -> IntArray:
        """Boykov, Veksler and Zabih's alpha-expansion from all zeros; exact for two labels without a label cost.

        It lowers the sum of ``costs`` (labels x nodes), ``boundary`` (labels x labels, a metric) over the edges, and
        ``label_cost`` for each label in use.
        """
        n_labels, n_nodes = costs.shape
        labels, n_used, unchanged = np.zeros(n_nodes, np.intp), 1, 1
        for label in np.arange(1, 5 * n_labels) % n_labels:
            if n_used == 1:
                gains = 2 * (costs[labels[0]] - costs[label])
                capacities = np.full(len(self.heads), 2 * boundary[labels[0], label], np.int32)
            else:
                gains, capacities = _expansion(self.starts, self.heads, labels, label, costs, boundary)
            unchanged += 1
            if (chosen := self.best_set(gains, capacities)).any():
                moved, gain = np.where(chosen, label, labels), gains @ chosen
                gain = (gain - _cut_capacity(self.starts, self.heads, chosen, capacities)) // 2
                now_used = np.count_nonzero(np.bincount(moved))
                if gain > label_cost * (now_used - n_used):
                    labels, n_used, unchanged = moved, now_used, 1
            if unchanged == n_labels or n_labels == 2:
                break
        return labels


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
def _cut_capacity(starts: IntArray, heads: IntArray, chosen: BoolArray, capacities: IntArray) -> int:
    total = 0
    for node in range(len(chosen)):
        if chosen[node]:
            for arc in range(starts[node], starts[node + 1]):
                total += 0 if chosen[heads[arc]] else capacities[arc]
    return total


@kernel
def _expansion(
    starts: IntArray, heads: IntArray, labels: IntArray, label: int, costs: IntArray, boundary: IntArray
) -> tuple[IntArray, IntArray]:
    """Twice the gains and capacities of the cut that decides which nodes take ``label``."""
    gains, capacities = np.empty(len(labels), np.int64), np.empty(len(heads), np.int32)
    for node in range(len(labels)):
        own = labels[node]
        gain = 2 * (costs[own, node] - costs[label, node])
        for arc in range(starts[node], starts[node + 1]):
            other = labels[heads[arc]]
            gain += boundary[own, other] + boundary[own, label] - boundary[label, other]
            capacities[arc] = boundary[own, label] + boundary[label, other] - boundary[own, other]
        gains[node] = gain
    return gains, capacities


@kernel
def _push_relabel(starts: IntArray, heads: IntArray, reverse: IntArray, excess: IntArray, room: IntArray) -> BoolArray:
    """Push positive excess towards negative, in Goldberg and Tarjan's way; return the nodes that cannot reach any."""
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
