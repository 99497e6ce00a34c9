"""Finding the files behind a Dask array that anndata's lazy reader made.

Its chunks have 1,000 lines, and each unpacks a far larger chunk of the file, which made a call on a million cells
four times as slow. This rests on how anndata builds the graph; a graph of any other form is left as it is.
"""

from collections import defaultdict
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from svgenes._matrix.storage import Compressed, Storage, storage_in_file, storage_of

_READER = "make_dask_chunk"


def file_behind(array: Any) -> Storage | None:
    """The stored matrix, if nothing has been done to the array since it was opened."""
    reader = _untouched_reader(array)
    return None if reader is None else _storage_of(reader)


def read_whole(array: Any) -> Any:
    """Compute an array, such as a column of ``obs``, in one read if it can be."""
    reader = _untouched_reader(array)
    return array.compute() if reader is None else reader(**_located([(0, length) for length in array.shape]))


def with_large_reads(graph: HighLevelGraph) -> HighLevelGraph:
    """The same graph, but with the chunks of a sparse matrix cut from stripes that are each read once."""
    layers = dict(graph.layers)
    for name, layer in graph.layers.items():
        if (reader := _reader_of(name, layer)) is not None and isinstance(storage := _storage_of(reader), Compressed):
            layers[name] = MaterializedLayer(_cut_from_stripes(name, layer, reader, storage))
    return HighLevelGraph(layers, graph.dependencies)


def _untouched_reader(array: Any) -> partial | None:
    layers = array.dask.layers
    return _reader_of(array.name, layers[array.name]) if list(layers) == [array.name] else None


def _located(ranges: list[tuple[int, int]]) -> dict[str, Any]:
    return {"block_info": {None: {"array-location": ranges}}}


def _reader_of(name: str, layer: Any) -> partial | None:
    match getattr(layer, "indices", None):
        case ((partial(args=(_, str())) as reader, None), *_) if str(name).startswith(f"{_READER}-"):
            return reader if reader.func.__name__ == _READER and len(layer.io_deps) == 1 else None
    return None


def _storage_of(reader: partial) -> Storage:
    source, name = reader.args
    return storage_in_file(source, name) if isinstance(source, Path) else storage_of(source)


def _cut_from_stripes(name: str, layer: Any, reader: partial, storage: Storage) -> dict[Any, Any]:
    (blocks,) = layer.io_deps.values()
    by_stripe: dict[int, dict[tuple[int, ...], tuple[int, int]]] = defaultdict(dict)
    for block in np.ndindex(blocks.numblocks):
        start, stop = map(int, blocks[block][None]["array-location"][storage.by_gene])
        by_stripe[int(np.searchsorted(storage.bounds, start, side="right"))][block] = start, stop
    tasks: dict[Any, Any] = {}
    step = -1 if storage.by_gene else 1
    for number, lines in by_stripe.items():
        first, end, stripe = min(lines.values())[0], max(lines.values())[1], (f"stripe-{name}", number)
        place = [(first, end), (0, storage.width)][::step]
        tasks[stripe] = (partial(reader, **_located(place)),)
        for block, (start, stop) in lines.items():
            tasks[(name, *block)] = (getitem, stripe, (slice(start - first, stop - first), slice(None))[::step])
    return tasks
