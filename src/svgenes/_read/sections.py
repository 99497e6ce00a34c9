"""From the spots' annotations to the arrays of each section."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from svgenes._model.section import DepthSource, Section
from svgenes._read.annotations import read_array_positions, read_design
from svgenes._read.graph import graph_key, read_graph
from svgenes._read.images import read_histology
from svgenes._read.layout import SectionRows, Spots
from svgenes._read.needs import Needs
from svgenes._read.values import Values
from svgenes._space.order import from_zero, spatial_order
from svgenes._stats.design import orthonormal_basis
from svgenes._types import Array, FloatArray, Graph, IntArray


@dataclass(frozen=True, kw_only=True, eq=False)
class SectionReader:
    """What a call needs of the table besides its matrix, read and checked once."""

    layout: Spots
    needs: Needs
    covariates: FloatArray | None
    graph_key: str | None
    graph: Graph | None
    inputs: Mapping[str, Array]
    array_positions: IntArray | None
    seed: int
    n_jobs: int

    @classmethod
    def of(cls, layout: Spots, needs: Needs, seed: int, n_jobs: int) -> "SectionReader":
        table, used, names = layout.table, layout.used, layout.selection.covariate_names
        key = graph_key(table, layout.selection.connectivity_key) if needs.graph else None
        return cls(
            layout=layout,
            needs=needs,
            covariates=read_design(table, names, "covariates", used) if names else None,
            inputs={option: read_design(table, [name], option, used) for option, name in needs.inputs.items()},
            graph_key=key,
            graph=None if key is None else read_graph(table, key),
            array_positions=read_array_positions(table),
            seed=seed,
            n_jobs=n_jobs,
        )

    def section(self, part: SectionRows, values: Values, source: DepthSource, size_factors: FloatArray) -> Section:
        """Those of a part's spots that have a size factor above zero."""
        layout, summary = self.layout, values.matrix.summary
        rows = part.rows[size_factors[part.rows] > 0]
        coords, depth = layout.coords_of(rows), np.empty(0)
        if len(rows):
            order = spatial_order(coords)
            rows, coords = rows[order], from_zero(coords.take(order, axis=0))
            depth = size_factors[rows]
            if values.is_counts and (total := summary.totals[rows].sum()) > 0:
                depth *= total / depth.sum()
        return Section(
            coords=coords,
            is_counts=values.is_counts,
            kind=values.kind,
            depth=depth,
            depth_source=source,
            n_detected=summary.n_detected[rows],
            n_genes=len(summary.finite_genes),
            rows=rows,
            covariates=None if self.covariates is None else _standardised(self.covariates[rows]),
            graph=None if self.graph is None else self.graph[rows][:, rows].sorted_indices(),
            array_positions=None if self.array_positions is None else self.array_positions.take(rows, axis=0),
            inputs={option: design[rows] for option, design in self.inputs.items()},
            histology=read_histology(layout, part.library, rows) if self.needs.histology and len(rows) else None,
            seed=self.seed,
            n_jobs=self.n_jobs,
            **self._groups(rows),
        )

    def _groups(self, rows: IntArray) -> dict[str, Any]:
        layout = self.layout
        if layout.domains is not None:
            present, codes = np.unique(layout.domains.codes[rows], return_inverse=True)
            return {"groups": tuple(layout.groups[index] for index in present), "domains": codes}
        if self.needs.reads_labels and layout.cell_types is not None:
            codes = layout.cell_types.codes[rows]
            present = np.unique(codes[codes >= 0])
            groups = tuple(layout.groups[index] for index in present)
            return {"groups": groups, "cell_types": np.where(codes >= 0, np.searchsorted(present, codes), -1)}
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
