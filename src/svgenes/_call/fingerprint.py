"""Telling whether a stored run was made on the same input."""

from collections.abc import Iterable
from zlib import crc32

import numpy as np

from svgenes._read.study import Inputs
from svgenes._types import Array


def fingerprint(inputs: Inputs) -> str:
    """Two checksums: of the genes, the spots' totals and all else that a method is shown; and of the genes' totals.

    Version 0.1.0 stored the first alone, so what goes into it must stay.
    """
    roles, checksum = inputs.roles, crc32("\n".join(inputs.genes.tolist()).encode())
    arrays, by_gene = [roles.wanted, roles.finite, roles.control], []
    for piece in inputs.pieces:
        section = (piece.published or piece).section
        totals, source, depth = inputs.matrix.summary.totals[section.rows], section.depth_source, section.depth
        if section.totals is not None and piece.gene_totals is not None:
            totals = section.totals  # Those of the counts, where they were recovered.
        if source == "reference":  # That depth follows from the values, and may improve from version to version.
            source, depth = "auto", totals
        checksum = crc32(repr((piece.library, piece.group, section.groups, source)).encode(), checksum)
        # In single precision, as the last digits of a sum depend on how the matrix is stored.
        arrays += [totals.astype(np.float32), depth.astype(np.float32)]
        arrays += [section.coords, section.n_detected, *section.inputs.values()]
        optional = (section.covariates, section.proportions, section.domains, section.array_positions)
        arrays += [values for values in (*optional, section.cell_types) if values is not None]
        if (graph := section.graph) is not None:
            arrays += [graph.indices.astype(np.int32, copy=False), graph.data]
        if piece.gene_totals is not None:
            by_gene.append(piece.gene_totals.astype(np.float32))
    return f"{_checksum(arrays, checksum):08x}-{_checksum(by_gene, 0):08x}"


def _checksum(arrays: Iterable[Array], checksum: int) -> int:
    for values in arrays:
        checksum = crc32(np.ascontiguousarray(values).data, checksum)
    return checksum
