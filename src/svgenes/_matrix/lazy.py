"""Reading a Dask array stripe by stripe. Only those who hold such an array import this."""

import pickle
from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import dask
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from scipy import sparse

from svgenes._matrix.lazy_files import file_behind, with_large_reads
from svgenes._matrix.storage import Storage, stripe_size
from svgenes._matrix.stripe import Stripe, cuts, dense_stripe, float_type, sparse_stripe
from svgenes._runtime.cluster import active_client, large_graphs_allowed, result_of, send_once
from svgenes._runtime.scratch import ScratchFolder, written
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._types import FloatArray, IntArray

Result = TypeVar("Result")

# Bounds a stripe where the chunks that were sampled are emptier than the rest.
_LEAST_DENSITY = 1 / 64


class Lazy(Storage):
    """``node`` is a Dask array; a stripe is a run of whole rows, or columns, of its chunks."""

    def map(self, function: Callable[[Stripe], Result], n_jobs: int) -> Iterator[Result]:
        # One graph for all stripes, so that what the chunks have in common (a normalisation, say) is computed once.
        # Its results wait in files, as together they need not fit in memory.
        folder = ScratchFolder()
        try:
            task = partial(_run_stripe, function, self.by_gene, folder.path)
            if (client := active_client()) is None:
                context = copy_context()
                local = self._all_stripes(lambda *arguments: context.copy().run(task, *arguments))
                paths = local.compute(scheduler="threads", num_workers=n_jobs)
            else:
                shared = send_once(client, task)
                with large_graphs_allowed():
                    future = client.compute(self._all_stripes(shared))
                try:
                    paths = result_of(future)
                finally:
                    future.release()
                    shared.release()
            for path in paths:
                yield pickle.loads(path.read_bytes())
        finally:
            folder.remove()

    def _all_stripes(self, task: Any) -> Any:
        """A Delayed for each chunk would bring its own graph, and joining those is slow."""
        keys, name = self.node.__dask_keys__(), f"svgenes-stripes-{uuid4().hex}"
        keys = [list(line) for line in zip(*keys)] if self.by_gene else keys
        edges = np.searchsorted(np.cumsum([0, *self.node.chunks[self.by_gene]]), self.bounds)
        stripes: dict[Any, Any] = {
            (name, first): (_call, task, first, keys[start:end])
            for first, start, end in zip(self.bounds.tolist(), edges, edges[1:])
        }
        graph = HighLevelGraph.from_collections(name, stripes | {name: (list, list(stripes))}, dependencies=[self.node])
        return Delayed(name, with_large_reads(graph))


def lazy_storage(array: Any) -> Storage:
    """Cut along the axis that gives the smaller stripes."""
    if (stored := file_behind(array)) is not None:
        return stored
    shape = (int(array.shape[0]), int(array.shape[1]))
    by_gene = bool(max(array.chunks[1]) * shape[0] < max(array.chunks[0]) * shape[1])
    edges = np.cumsum([0, *array.chunks[by_gene]])
    width, size = shape[not by_gene], stripe_size(shape, by_gene, on_disk=True)
    density = _density(array) if sparse.issparse(array._meta) and prod(shape) > size else 1
    bounds = np.unique(edges[cuts(edges * width, int(size / density))])
    return Lazy(array, shape, by_gene, bounds, on_disk=True, n_values=int(density * prod(shape)))


def lazy_columns(array: Any, genes: IntArray) -> FloatArray:
    """Spots x the genes at these ascending positions."""
    return array[:, genes].map_blocks(_dense, meta=np.empty((0, 0)), dtype=float).compute(scheduler=_scheduler())


def _scheduler() -> Any:
    return active_client() or "threads"


def _density(array: Any) -> float:
    """The largest share of stored values in three chunks from different parts of the array."""
    places = {tuple(count * sixths // 6 for count in array.numblocks) for sixths in (1, 3, 5)}
    shares = dask.compute(
        *(dask.delayed(_share_stored)(array.blocks[place]) for place in places), scheduler=_scheduler()
    )
    return max(*shares, _LEAST_DENSITY)


def _share_stored(chunk: Any) -> float:
    return chunk.size / max(chunk.shape[0] * chunk.shape[1], 1)  # The size of a sparse matrix leaves out its zeros.


def _dense(chunk: Any) -> FloatArray:
    return np.asarray(chunk.toarray() if sparse.issparse(chunk) else chunk, float)


def _call(task: Callable[..., Path], first: int, chunks: list[list[Any]]) -> Path:
    return task(first, chunks)


def _run_stripe(
    function: Callable[[Stripe], object], by_gene: bool, folder: Path, first: int, chunks: list[list[Any]]
) -> Path:
    stop_if_interrupted()
    path = folder / str(first)
    result = function(_joined([[chunk.T if by_gene else chunk for chunk in row] for row in chunks], by_gene, first))
    with written(path) as file:
        pickle.dump(result, file)
    return path


def _joined(chunks: list[list[Any]], by_gene: bool, first: int) -> Stripe:
    if not any(sparse.issparse(chunk) for row in chunks for chunk in row):
        return dense_stripe(by_gene, first, np.ascontiguousarray(np.block(chunks)))
    # As floats, because entries that are listed twice get added up, which could overflow a small integer.
    blocks = [[sparse.csr_array(chunk, dtype=float_type(chunk.dtype)) for chunk in row] for row in chunks]
    lines = sparse.vstack([sparse.hstack(row, "csr") if len(row) > 1 else row[0] for row in blocks], "csr")
    return sparse_stripe(by_gene, first, lines.shape[1], lines.indptr, lines.indices, lines.data)
