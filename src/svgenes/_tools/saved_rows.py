"""Sparse matrices that a tool makes from a matrix on disk. They stay in scratch files, and are read by row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias
from uuid import uuid4

import numpy as np
from scipy import sparse

from svgenes._runtime.scratch import ScratchFolder, written
from svgenes._types import IntArray

#: A CSR matrix, or anything with its ``shape`` from which a slice or an array of rows gives one.
Rows: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class SavedRows:
    """A CSR matrix in a file. The file is mapped only during a read, as mapped pages count as the process's memory."""

    #: Held, so that the file lasts as long as this object.
    folder: ScratchFolder
    path: Path
    shape: tuple[int, int]
    #: The type, first byte and length of its values, its columns and its rows' starts.
    layout: list[tuple[np.dtype, int, int]]

    @classmethod
    def of(cls, matrix: sparse.csr_array, folder: ScratchFolder) -> Rows:
        """An empty matrix cannot be mapped, and is returned as it is."""
        if not matrix.nnz:
            return matrix
        path, layout = folder.path / uuid4().hex, []
        with written(path) as file:
            for array in (matrix.data, matrix.indices, matrix.indptr):
                layout.append((array.dtype, file.tell(), len(array)))
                file.write(array.data)
                file.write(bytes(-array.nbytes % 8))
        return cls(folder, path, matrix.shape, layout)

    def __getitem__(self, rows: slice | IntArray) -> sparse.csr_array:
        arrays = tuple(np.memmap(self.path, dtype, "c", start, length) for dtype, start, length in self.layout)
        return sparse.csr_array(arrays, shape=self.shape)[rows]


@dataclass(frozen=True, eq=False)
class _SideBySide:
    parts: Sequence[Rows]
    shape: tuple[int, int]

    def __getitem__(self, rows: slice | IntArray) -> sparse.csr_array:
        return sparse.hstack([part[rows] for part in self.parts], "csr")


def side_by_side(parts: Iterable[sparse.csr_array], *, on_disk: bool) -> Rows:
    """Join blocks of columns, of which only a few are in memory at a time if they go ``on_disk``."""
    if not on_disk:
        return sparse.hstack(list(parts), "csr")
    folder = ScratchFolder()
    saved = [SavedRows.of(part, folder) for part in parts]
    return _SideBySide(saved, (saved[0].shape[0], sum(part.shape[1] for part in saved)))
