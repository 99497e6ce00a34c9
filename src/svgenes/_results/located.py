"""Where ``tl.locate`` keeps its maps and polygons."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique

from svgenes._read.layout import Spots
from svgenes._results.positions import ALL_GONE, positions_now
from svgenes._results.run import Run
from svgenes._results.store import read_run, read_runs
from svgenes._types import FloatArray, IntArray

HOTSPOTS, FITTED = "_hotspots", "_fitted"


@dataclass(frozen=True, eq=False)
class LocatedMaps:
    """Reads a run's maps by the genes' positions in the table, or the features' in the run."""

    table: AnnData
    run: Run

    @classmethod
    def read(cls, table: AnnData, key: str | None) -> "LocatedMaps":
        """Of the run named if it has such maps, else of the newest that has."""
        runs = list(read_runs(table).values()) + ([] if key is None else [read_run(table, key)])
        for run in reversed(runs):
            names = run.info.wrote["obsm"]
            if names and names[0].endswith(HOTSPOTS) and all(name in table.obsm for name in names):
                return cls(table, run)
        raise KeyError("There are no regions or denoised maps yet; run svg.tl.locate first.")

    @property
    def is_counts(self) -> bool:
        """Whether the denoised maps are counts at the median depth."""
        return bool(self.run.params["is_counts"])

    @cached_property
    def _columns(self) -> dict[int, str]:
        genes = self.run.tables["genes"]
        positions = positions_now(self.table, genes.index) if self.run.info.of_genes else np.arange(len(genes))
        found = zip(positions.tolist(), genes["column"])
        return {position: str(column) for position, column in found if position >= 0}

    def positions(self) -> list[int]:
        """Of the located genes that are still in the table."""
        if not self._columns:
            raise ValueError(ALL_GONE)
        return list(self._columns)

    def calls(self, positions: Sequence[int]) -> IntArray:
        """Spots x genes of -1, 0 and 1."""
        return self._read(0, positions)

    def fitted(self, positions: Sequence[int]) -> FloatArray:
        """Spots x genes."""
        return self._read(1, positions)

    def _read(self, number: int, positions: Sequence[int]) -> FloatArray:
        if missing := [self.table.var_names[position] for position in positions if position not in self._columns]:
            raise KeyError(f"{missing[0]!r} has not been located; run svg.tl.locate with it among the genes.")
        frame = self.table.obsm[self.run.info.wrote["obsm"][number]]
        return np.column_stack([np.asarray(frame[self._columns[position]], float) for position in positions])


def column_names(genes: Sequence[str]) -> pd.Index:
    """Distinct names that can be saved: files take a slash for a folder, and ``_index`` for the index."""
    return make_index_unique(pd.Index([re.sub(r"/|^(?=_index$)", "_", gene) for gene in genes], dtype=object))


def element_names(prefix: str, libraries: Sequence[str | None]) -> list[str]:
    """A valid and distinct name for each section's shapes."""
    names = [f"{prefix}_regions" + f"_{library}" * (len(libraries) > 1) for library in libraries]
    names = [re.sub(r"[^\w.-]", "_", name) for name in names]
    are_distinct = len({name.lower() for name in names}) == len(names)
    return names if are_distinct else [f"{name}_{number}" for number, name in enumerate(names)]


def as_shapes(spots: Spots, rows: IntArray, polygons: pd.DataFrame) -> Any:
    """An element from a table whose ``geometry`` is in the frame of these rows' coordinates."""
    from geopandas import GeoDataFrame
    from spatialdata.models import ShapesModel
    from spatialdata.transformations import Affine

    system, to_coords = spots.system_under(rows) or ("global", np.eye(3))
    to_system = Affine(np.linalg.inv(to_coords), ("x", "y"), ("x", "y"))
    return ShapesModel.parse(GeoDataFrame(polygons), transformations={system: to_system})
