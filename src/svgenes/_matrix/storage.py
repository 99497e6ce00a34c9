"""Reading each form of storage stripe by stripe, along the axis on which it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import h5py
import numpy as np
from anndata.abc import CSCDataset, CSRDataset
from anndata.io import sparse_dataset
from scipy import sparse

from svgenes._engine.executor import map_tasks
from svgenes._matrix.stripe import Stripe, cuts, dense_stripe, sparse_stripe
from svgenes._runtime.cluster import active_client
from svgenes._runtime.threads import thread_map
from svgenes._types import Array, IntArray

Result = TypeVar("Result")

#: The number of stored values that are read at a time: enough to make a read worthwhile, and to fit the CPU's cache.
DISK_STRIPE = 2**22
MEMORY_STRIPE = 2**19
# A stripe of genes yields a total for every spot, which must stay a small part of its cost.
_ENTRIES_PER_SPOT = 4


@dataclass(frozen=True, eq=False)
class Storage(ABC):
    """A stored matrix, cut into stripes."""

    #: What holds the matrix, or says where it is.
    node: Any
    shape: tuple[int, int]
    by_gene: bool
    #: The first line of each stripe, and the end.
    bounds: IntArray
    on_disk: bool
    #: How many values are stored; for a Dask array, an estimate.
    n_values: int

    @property
    def width(self) -> int:
        """The length of a line."""
        return self.shape[0] if self.by_gene else self.shape[1]

    @abstractmethod
    def map(self, function: Callable[[Stripe], Result], n_jobs: int) -> Iterator[Result]:
        """Yield ``function`` of each stripe, in order."""


class _Sliced(Storage):
    def map(self, function: Callable[[Stripe], Result], n_jobs: int) -> Iterator[Result]:
        workers_can_read = self.on_disk and not isinstance(self.node, h5py.HLObject)
        run = map_tasks if workers_can_read else thread_map
        return run(partial(self._apply, function), range(len(self.bounds) - 1), n_jobs)

    def _apply(self, function: Callable[[Stripe], Result], number: int) -> Result:
        with _opened(self.node) as node:
            stripe = self._load(node, int(self.bounds[number]), int(self.bounds[number + 1]))
        return function(stripe)

    @abstractmethod
    def _load(self, node: Any, first: int, end: int) -> Stripe: ...


class Compressed(_Sliced):
    """CSR or CSC: ``node`` maps "indptr", "indices" and "data" to arrays in memory or on disk."""

    def _load(self, node: Any, first: int, end: int) -> Stripe:
        indptr = node["indptr"][first : end + 1]
        entries = slice(int(indptr[0]), int(indptr[-1]))
        return sparse_stripe(self.by_gene, first, self.width, indptr, node["indices"][entries], node["data"][entries])


class Dense(_Sliced):
    """``node`` is an array of lines x width, in memory or on disk."""

    def _load(self, node: Any, first: int, end: int) -> Stripe:
        return dense_stripe(self.by_gene, first, np.asarray(node[first:end]))


@dataclass(frozen=True, eq=False)
class _Mapped(Storage):
    """``node`` is another storage."""

    change: Callable[[Stripe], Stripe]

    def map(self, function: Callable[[Stripe], Result], n_jobs: int) -> Iterator[Result]:
        return self.node.map(partial(_after, self.change, function), n_jobs)


def _after(change: Callable[[Stripe], Stripe], function: Callable[[Stripe], Result], stripe: Stripe) -> Result:
    return function(change(stripe))


def mapped_storage(storage: Storage, change: Callable[[Stripe], Stripe], n_jobs: int) -> Storage:
    """With each stripe changed: at once in memory, and on disk whenever it is read."""
    changed = _Mapped(
        storage, storage.shape, storage.by_gene, storage.bounds, storage.on_disk, storage.n_values, change
    )
    if storage.on_disk:
        return changed
    lines = sparse.vstack(list(changed.map(Stripe.to_scipy, n_jobs)), "csr")
    return storage_of(lines.T if storage.by_gene else lines)


def storage_of(stored: Any) -> Storage:
    """Anything but a Dask array, without reading or copying its values."""
    shape = (int(stored.shape[0]), int(stored.shape[1]))
    if isinstance(stored, CSRDataset | CSCDataset):
        by_gene = stored.format == "csc"
        indptr = stored.group["indptr"][:]
        bounds = cuts(indptr, stripe_size(shape, by_gene, on_disk=True))
        return Compressed(_for_workers(stored.group), shape, by_gene, bounds, on_disk=True, n_values=int(indptr[-1]))
    if sparse.issparse(stored):
        by_gene = stored.format == "csc"
        lines = stored if by_gene else stored.tocsr()
        return compressed_storage(lines.indptr, lines.indices, lines.data, shape, by_gene)
    if hasattr(stored, "chunks"):  # HDF5 or Zarr.
        step = max(2 * DISK_STRIPE // shape[1], 1)
        if stored.chunks and (height := stored.chunks[0]) <= 8 * step:
            step = max(step // height, 1) * height  # Otherwise a chunk is unpacked for each stripe that crosses it.
        return Dense(
            _for_workers(stored), shape, False, np.r_[0 : shape[0] : step, shape[0]], on_disk=True, n_values=prod(shape)
        )
    dense = np.asarray(stored)
    by_gene = dense.strides[0] < dense.strides[1] and shape[0] > 1
    dense = dense.T if by_gene else dense
    step = max(4 * stripe_size(shape, by_gene, on_disk=False) // dense.shape[1], 1)
    return Dense(dense, shape, by_gene, np.r_[0 : len(dense) : step, len(dense)], on_disk=False, n_values=prod(shape))


def compressed_storage(
    indptr: IntArray, indices: IntArray, data: Array, shape: tuple[int, int], by_gene: bool
) -> Storage:
    """Compressed lines in memory, of any types."""
    bounds = cuts(indptr, stripe_size(shape, by_gene, on_disk=False))
    node = {"indptr": indptr, "indices": indices, "data": data}
    return Compressed(node, shape, by_gene, bounds, on_disk=False, n_values=int(indptr[-1]))


def storage_in_file(path: Path, name: str) -> Storage:
    """A matrix in an HDF5 file, which is opened for each read."""
    with _opened(place := _InFile(path, name)) as node:
        return replace(storage_of(sparse_dataset(node) if isinstance(node, h5py.Group) else node), node=place)


def stripe_size(shape: tuple[int, int], by_gene: bool, on_disk: bool) -> int:
    """The number of stored values in a stripe."""
    size = DISK_STRIPE if on_disk else MEMORY_STRIPE
    return max(size, _ENTRIES_PER_SPOT * shape[0]) if by_gene else size


@dataclass(frozen=True)
class _InFile:
    """Stands for an open HDF5 object, which cannot be sent to another process."""

    path: Path
    name: str


def _for_workers(node: Any) -> Any:
    if active_client() is None or not isinstance(node, h5py.HLObject):
        return node
    path = Path(node.file.filename).resolve()
    # HDF5 locks others out of a file that is open for writing; such a file is read here.
    return _InFile(path, node.name) if node.file.mode == "r" and path.is_file() else node


@contextmanager
def _opened(node: Any) -> Iterator[Any]:
    if isinstance(node, _InFile):
        with h5py.File(node.path, "r") as file:
            yield file[node.name]
    else:
        yield node
