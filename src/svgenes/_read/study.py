"""From a layout and a matrix to the sections that the engine runs on."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from svgenes._engine.run import GeneRoles
from svgenes._matrix.matrix import Matrix, layers_with_counts, read_matrix
from svgenes._model.section import LEAST_GENES_FOR_DEPTH, DepthSource
from svgenes._model.source import SectionData
from svgenes._read.annotations import read_array_positions, read_design, read_mask, read_size_factors
from svgenes._read.controls import read_controls
from svgenes._read.graph import graph_key, read_graph
from svgenes._read.images import read_histology
from svgenes._read.layout import SectionRows, Spots
from svgenes._read.recovery import recover_counts
from svgenes._space.order import lower_corner, spatial_order
from svgenes._stats.design import orthonormal_basis
from svgenes._types import Array, FloatArray, Graph, IntArray
from svgenes.methods import Section

logger = logging.getLogger("svgenes")


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What to read besides the matrix and the layout."""

    #: Who refuses values that are not counts, for the message.
    counts_for: str | None = None
    #: Whether to turn normalised values back into counts, where they prove to have been counts.
    prefers_counts: bool = False
    graph: bool = False
    histology: bool = False
    #: Option name to the ``obs`` column or ``obsm`` entry that it names.
    inputs: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Inputs:
    """A user's data, checked and in plain arrays."""

    layout: Spots
    matrix: Matrix
    genes: pd.Index
    roles: GeneRoles
    pieces: list[SectionData]
    #: What was chosen or left out on the way, to be recorded with the run.
    choices: dict[str, Any]


def read_study(layout: Spots, needs: Needs, *, seed: int, n_jobs: int) -> Inputs:
    """Read the matrix, and cut everything into sections."""
    table, selection, used = layout.table, layout.selection, layout.used
    wanted, control = read_mask(table, selection.mask_var, "var"), read_controls(table)
    names = selection.covariate_names
    covariates = read_design(table, names, "covariates", used) if names else None
    inputs = {option: read_design(table, [key], option, used) for option, key in needs.inputs.items()}
    key = graph_key(table, selection.connectivity_key) if needs.graph else None
    graph = None if key is None else read_graph(table, key)
    if control.all():
        control = ~control  # A matrix of controls alone is the user's own choice, and has no other background.
    stored = read_matrix(table, selection.layer, used, control, n_jobs)
    matrix: Matrix = stored
    values = "counts" if matrix.summary.is_counts else "as given"
    wants_counts = needs.prefers_counts and (needs.counts_for or selection.size_factors is not None)
    if values == "as given" and wants_counts and table.n_vars >= LEAST_GENES_FOR_DEPTH:
        if (recovered := recover_counts(table, selection.layer, stored)) is not None:
            matrix, values = recovered, "counts, recovered from normalised values"
            logger.info("The values are normalised counts, and are tested as the counts that they came from.")
        elif not needs.counts_for and (layers := layers_with_counts(table)):
            logger.warning("These values are not counts, which costs power. Pass one of %s as layer=.", layers)
    _check_values(layout, matrix, needs)
    source, factors = _size_factors(layout, matrix)

    reader = _SectionReader(
        layout, matrix, source, factors, covariates, graph, inputs, read_array_positions(table), needs.histology
    )
    sections = [reader.section(part, seed, n_jobs) for part in layout.parts]
    openers = matrix.openers([section.rows for section in sections])
    pieces = [
        SectionData(section, opener, part.library, part.group)
        for section, opener, part in zip(sections, openers, layout.parts)
    ]

    n_spots = sum(piece.section.n_spots for piece in pieces)
    if n_spots == 0:
        raise ValueError("Every spot is empty: the matrix is all zero, or the size factors are.")
    choices = {
        "library_key": layout.library_key,
        "values": values,
        "depth": source,
        "n_spots": n_spots,
        "n_unlabelled_spots": layout.n_unlabelled,
        "n_empty_spots": int(used.sum()) - n_spots,
        "n_control_probes": int(control.sum()),
    }
    if graph is not None:
        kept = sum(piece.section.graph.nnz for piece in pieces if piece.section.graph is not None)
        choices |= {"connectivity_key": key, "n_ignored_edges": graph.nnz - kept}
        logger.info("Using obsp[%r]; %d edges leave their section and are ignored.", key, graph.nnz - kept)
    roles = GeneRoles(wanted, matrix.summary.finite_genes, control)
    return Inputs(layout, matrix, table.var_names.astype(str), roles, pieces, choices)


def _check_values(layout: Spots, matrix: Matrix, needs: Needs) -> None:
    selection = layout.selection
    asks_for_depth = selection.size_factors not in {"auto", None}
    if matrix.summary.is_counts or not (needs.counts_for or asks_for_depth):
        return
    who = needs.counts_for or f"size_factors={selection.size_factors!r}"
    where = "X" if selection.layer is None else f"layer {selection.layer!r}"
    layers = layers_with_counts(layout.table)
    advice = f"Layers that hold counts: {layers}; pass one as layer=." if layers else "No layer holds counts."
    raise ValueError(f"{who} needs raw counts, but {where} holds fractional or negative values. {advice}")


def _size_factors(layout: Spots, matrix: Matrix) -> tuple[DepthSource, FloatArray]:
    name = layout.selection.size_factors
    if name is None or (name == "auto" and layout.table.n_vars < LEAST_GENES_FOR_DEPTH):
        return "none", np.ones(layout.table.n_obs)
    if name not in {"auto", "total"}:
        return "column", read_size_factors(layout.table, name, layout.used)
    source: DepthSource = "auto" if name == "auto" else "total"
    return source, matrix.summary.totals if matrix.summary.is_counts else np.ones(layout.table.n_obs)


@dataclass(frozen=True, eq=False)
class _SectionReader:
    layout: Spots
    matrix: Matrix
    depth_source: DepthSource
    size_factors: FloatArray
    covariates: FloatArray | None
    graph: Graph | None
    inputs: Mapping[str, Array]
    array_positions: IntArray | None
    histology: bool

    def section(self, part: SectionRows, seed: int, n_jobs: int) -> Section:
        layout, summary = self.layout, self.matrix.summary
        rows = part.rows[self.size_factors[part.rows] > 0]
        coords, depth = layout.coords_of(rows), np.empty(0)
        if len(rows):
            order = spatial_order(coords)
            rows, coords = rows[order], coords.take(order, axis=0) - lower_corner(coords)
            depth = self.size_factors[rows]
            if summary.is_counts and (total := summary.totals[rows].sum()) > 0:
                depth *= total / depth.sum()
        return Section(
            coords=coords,
            is_counts=summary.is_counts,
            depth=depth,
            depth_source=self.depth_source,
            n_detected=summary.n_detected[rows],
            n_genes=layout.table.n_vars,
            rows=rows,
            covariates=None if self.covariates is None else _standardised(self.covariates[rows]),
            graph=None if self.graph is None else self.graph[rows][:, rows].sorted_indices(),
            array_positions=None if self.array_positions is None else self.array_positions[rows],
            inputs={option: values[rows] for option, values in self.inputs.items()},
            histology=read_histology(layout, part.library, rows) if self.histology and len(rows) else None,
            seed=seed,
            n_jobs=n_jobs,
            **self._groups(rows),
        )

    def _groups(self, rows: IntArray) -> dict[str, Any]:
        layout = self.layout
        if layout.domains is not None:
            present, codes = np.unique(layout.domains.codes[rows], return_inverse=True)
            return {"groups": tuple(layout.groups[index] for index in present), "domains": codes}
        if layout.proportions is not None:
            proportions = layout.proportions[rows]
            present = np.flatnonzero(proportions.any(axis=0))
            groups = tuple(layout.groups[index] for index in present)
            return {"groups": groups, "proportions": proportions.take(present, axis=1)}
        return {}


def _standardised(covariates: FloatArray) -> FloatArray | None:
    varying = covariates[:, (covariates != covariates[:1]).any(axis=0)]
    if not varying.size:
        return None
    return orthonormal_basis(varying - varying.mean(axis=0)) * np.sqrt(len(covariates))
