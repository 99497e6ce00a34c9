"""Reading a call's genes or features, with what earlier runs know of their depth."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from svgenes._call.stored_depth import depth_of_more_genes, stored_depth
from svgenes._matrix.matrix import is_on_disk, read_gene_columns
from svgenes._read.derived_tables import with_counts
from svgenes._read.feature_inputs import read_feature_inputs
from svgenes._read.layout import Spots
from svgenes._read.needs import Needs
from svgenes._read.recorded_depth import RecordedDepth
from svgenes._read.selection import FeatureKey, Selection
from svgenes._read.study import Inputs, read_study
from svgenes._results.run import Run
from svgenes._results.store import read_runs
from svgenes._runtime.reuse import reused
from svgenes._runtime.threads import count_threads
from svgenes._types import FloatArray, IntArray

_MANY_MORE = 1.25
_UNITS = {"counts": "log-normalised counts", "intensities": "log-normalised intensity", "scores": "score"}


def read_inputs(spots: Spots, needs: Needs | None = None, *, seed: int = 0, n_jobs: int | None = None) -> Inputs:
    """Read the matrix and cut it into sections; by default with the values understood and the depth decided."""
    needs, read = needs or Needs(prefers_counts=True), partial(read_study, seed=seed, n_jobs=count_threads(n_jobs))
    if spots.selection.size_factors == "auto" and (needs.prefers_counts or needs.published):
        given = (spots.table, spots.used, spots.coords, spots.libraries, spots.within)
        earlier = depth_of_more_genes(spots) or reused("depth of raw", given, partial(_depth_of_raw, spots, read))
        read = partial(read, earlier=earlier)
    return read(spots, needs) if spots.selection.features is None else read_feature_inputs(spots, needs, read)


def _depth_of_raw(spots: Spots, read: Callable[[Spots, Needs], Inputs]) -> RecordedDepth | None:
    """From ``.raw``, where scanpy's workflow keeps the genes that it drops, if their counts can be had."""
    table, raw = spots.table, spots.table.raw
    if raw is None or table.isbacked or raw.n_vars < _MANY_MORE * table.n_vars:
        return None
    whole = replace(with_counts(spots, raw.X, raw.var), selection=Selection())
    depths = np.full((3, table.n_obs), np.nan)
    with suppress(ValueError):  # Values that cannot be tested cannot give a depth either.
        for piece in read(whole, Needs(prefers_counts=True)).pieces:
            if (section := piece.section).is_counts and section.reference is not None:
                depths[:, section.rows] = section.reference, section.depth, section.totals
    reference, depth, totals = depths
    return None if np.isnan(depth).all() else RecordedDepth(reference, depth, totals, "`.raw`", raw.n_vars)


def features_of(run: Run) -> FeatureKey:
    """The ``features`` argument that gives a run's features again; None for a run of genes."""
    if (members := run.params.get("members")) is not None:
        return pd.DataFrame(members)
    features = run.params.get("features")
    return features if isinstance(features, str | None) else list(map(str, features))


def normalised_values(spots: Spots, positions: IntArray) -> tuple[FloatArray, str]:
    """Rows of the table x the genes or features at these positions, as the tests see them, and their unit.

    Spots that are not used are NaN.
    """
    if (quick := _from_stored_depth(spots, positions)) is not None:
        return quick, _UNITS["counts"]
    inputs = read_inputs(replace(spots, selection=replace(spots.selection, mask_var=None)))
    genes, order = np.unique(positions, return_inverse=True)
    values = np.full((spots.table.n_obs, len(genes)), np.nan, order="F")
    for modality in (inputs, *inputs.others):
        own = np.flatnonzero(modality.roles.wanted[genes])
        for piece in modality.pieces:
            if piece.section.n_spots and len(own):
                with piece.open() as source:
                    block = piece.section.normalised(source.read(genes[own]))
                values[np.ix_(piece.section.rows, own)] = block.toarray()
    section = inputs.pieces[0].section
    is_undivided = section.is_counts and section.depth_source == "none"
    return values[:, order], "ln(1 + count)" if is_undivided else _UNITS.get(section.kind, "expression")


def _from_stored_depth(spots: Spots, positions: IntArray) -> FloatArray | None:
    """A matrix on disk is slow to read whole, so a run's depth serves where its values were plain counts."""
    selection = spots.selection
    if (
        selection.features is not None
        or selection.size_factors != "auto"
        or not is_on_disk(spots.table, selection.layer)
    ):
        return None
    for key, run in reversed(read_runs(spots.table).items()):
        is_alike = run.params.get("values") == "counts" and run.info.selection.layer == selection.layer
        if is_alike and (found := stored_depth(spots, key, run)) is not None and found.depth is not None:
            values = read_gene_columns(spots.table, selection.layer, positions)
            return np.log1p(values * (np.nanmedian(found.depth) / np.where(spots.used, found.depth, np.nan))[:, None])
    return None
