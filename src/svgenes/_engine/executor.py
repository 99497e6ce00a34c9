"""Where work runs: on threads, or on the user's cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from svgenes._model.source import GeneSource, SharedSource
from svgenes._runtime.cluster import active_client, cluster_map, threads_of
from svgenes._runtime.threads import stop_if_interrupted, thread_map
from svgenes._stats.blocks import add_by_spot
from svgenes._types import Block, FloatArray, IntArray

Item = TypeVar("Item")
Result = TypeVar("Result")

# A Dask task costs about as much as a quick block, so it takes several, while each thread still gets enough tasks.
_MOST_ITEMS_IN_TASK = 16
_LEAST_TASKS_PER_THREAD = 8
_PARTIAL_SUMS = 8


def map_tasks(function: Callable[[Item], Result], items: Iterable[Item], n_jobs: int) -> Iterator[Result]:
    """Yield ``function(item)`` in order, from the cluster if there is one."""
    client = active_client()
    return thread_map(function, items, n_jobs) if client is None else cluster_map(client, function, items)


def map_blocks(
    function: Callable[[Block], Result], source: GeneSource, blocks: Sequence[IntArray], n_jobs: int
) -> Iterator[Result]:
    """Yield ``function`` of each block of genes, in order."""
    client = active_client()
    if client is None:
        return thread_map(lambda genes: function(source.read(genes)), blocks, n_jobs)
    if not isinstance(source, SharedSource):
        # The matrix is in this process alone, so each task takes its own block along.
        return cluster_map(client, function, map(source.read, blocks))
    return chain.from_iterable(cluster_map(client, partial(_on_blocks, function, source), in_tasks(client, blocks)))


def in_tasks(client: Any, items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """Runs of quick items, each to be one task of the cluster."""
    n_threads = max(len(threads_of(client)), 1)  # A batch system may not have started any worker yet.
    size = min(max(len(items) // (_LEAST_TASKS_PER_THREAD * n_threads), 1), _MOST_ITEMS_IN_TASK)
    return (items[start : start + size] for start in range(0, len(items), size))


def _on_blocks(function: Callable[[Block], Result], source: GeneSource, blocks: Sequence[IntArray]) -> list[Result]:
    return [function(source.read(genes)) for genes in blocks]


def sum_by_spot(source: GeneSource, blocks: Sequence[IntArray], n_spots: int, n_jobs: int) -> FloatArray:
    """Each spot's sum over the blocks' genes, added up where they are read."""
    run = map_tasks if isinstance(source, SharedSource) else thread_map
    shares = [blocks[first::_PARTIAL_SUMS] for first in range(min(_PARTIAL_SUMS, len(blocks)))]
    return sum(run(partial(_sum_blocks, source, n_spots), shares, n_jobs), np.zeros(n_spots))


def _sum_blocks(source: GeneSource, n_spots: int, blocks: Sequence[IntArray]) -> FloatArray:
    sums = np.zeros(n_spots)
    for genes in blocks:
        stop_if_interrupted()
        add_by_spot(source.read(genes), sums)
    return sums
