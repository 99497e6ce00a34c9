"""The depth that runs store, so that it outlives the genes that it came from."""

import numpy as np

from svgenes._model.section import Section
from svgenes._read.layout import Spots
from svgenes._read.recorded_depth import RecordedDepth
from svgenes._results.run import Run
from svgenes._results.store import read_runs
from svgenes._types import FloatArray


def size_factors_of(section: Section) -> dict[str, FloatArray]:
    """The columns of a run's table of spots."""
    if section.reference is None:
        return {}
    scale = section.depth.mean()
    return {"size_factor": section.reference / scale, "smooth_size_factor": section.depth / scale}


def depth_of_more_genes(spots: Spots) -> RecordedDepth | None:
    """From the stored run whose depth came from the most genes, if those are more than the table has now."""
    runs = reversed(read_runs(spots.table).items())
    for key, run in sorted(runs, key=lambda item: -_n_depth_genes(item[1])):
        if _n_depth_genes(run) > spots.table.n_vars and (found := stored_depth(spots, key, run)) is not None:
            return found
    return None


def stored_depth(spots: Spots, key: str, run: Run) -> RecordedDepth | None:
    """A run's depth, if it came from counts, covers these spots and is on one scale within each of their sections."""
    selection, factors, names = run.info.selection, run.tables.get("spots"), spots.table.obs_names
    is_by_label = selection.within or selection.cell_type_key
    if factors is None or "size_factor" not in factors or is_by_label or run.params.get("depth") != "auto":
        return None
    if not str(run.params.get("values")).startswith(("counts", "fractional", "intensities")):
        return None
    if not factors.index.equals(names):
        if not factors.index.is_unique:
            return None
        factors = factors.reindex(names)
    reference = factors["size_factor"].to_numpy(float)
    if np.isnan(reference[spots.used]).sum() > min(run.params["n_empty_spots"], spots.used.sum() - 1):
        return None
    depth = factors.get("smooth_size_factor", factors["size_factor"]).to_numpy(float)
    return RecordedDepth(reference, depth, depth, f"the run {key!r}", _n_depth_genes(run))


def _n_depth_genes(run: Run) -> int:
    """Version 0.1.0 did not record it."""
    return int(run.params.get("n_depth_genes") or len(run.tables.get("genes", ())))
