"""Telling whether a stored run was made on the same input."""

from zlib import crc32

import numpy as np

from svgenes._read.study import Inputs


def fingerprint(study: Inputs) -> str:
    """A checksum of the genes, of each spot's total and of all else that a method is shown."""
    roles, totals = study.roles, study.matrix.summary.totals
    checksum = crc32("\n".join(study.genes.tolist()).encode())
    arrays = [roles.wanted, roles.finite, roles.control]
    for piece in study.pieces:
        section, graph = piece.section, piece.section.graph
        checksum = crc32(repr((piece.library, piece.group, section.groups, section.depth_source)).encode(), checksum)
        # In single precision, as the last digits of a sum depend on how the matrix is stored.
        arrays += [values.astype(np.float32) for values in (totals[section.rows], section.depth)]
        optional = (section.covariates, section.proportions, section.domains, section.array_positions)
        arrays += [section.coords, section.n_detected, *section.inputs.values()]
        arrays += [values for values in optional if values is not None]
        arrays += [] if graph is None else [graph.indices.astype(np.int32, copy=False), graph.data]
    for values in arrays:
        checksum = crc32(np.ascontiguousarray(values).data, checksum)
    return f"{checksum:08x}"
