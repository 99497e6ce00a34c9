"""The detected genes, for the tools that build on them."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd

from svgenes._call.call import Call
from svgenes._call.request import Request, category_of
from svgenes._matrix.matrix import is_on_disk
from svgenes._read.selection import Selection
from svgenes._read.study import Inputs
from svgenes._read.values import require_counts
from svgenes._results.positions import positions_now
from svgenes._results.run import NOT_STORED, Run
from svgenes._results.store import read_runs
from svgenes._tools.chosen import ChosenGenes
from svgenes._types import IntArray
from svgenes.methods._registry import DEFAULT_METHOD, resolve

logger = logging.getLogger("svgenes")


def usable_genes(inputs: Inputs) -> IntArray:
    """The genes in ``mask_var`` that are finite and no control probes."""
    return np.flatnonzero(inputs.roles.wanted & inputs.roles.finite & ~inputs.roles.control)


def require_amounts(inputs: Inputs, who: str) -> None:
    """Refuse values that are not, like counts, in proportion to depth."""
    if not all(piece.section.is_counts for piece in inputs.pieces):
        require_counts(inputs.layout.table, inputs.layout.selection.layer, who)


def detected_genes(call: Call, inputs: Inputs, *, least: int, most: int, afresh: bool = False) -> IntArray:
    """The positions of the genes of ``mask_var`` if given; else of the significant ones, filled up or cut by rank.

    They come from the newest overall run on the same spots and coordinates; for a call on one cell type, from that
    type's rows in the newest cell-type run. Without such a run the default method makes one, which is stored.
    ``afresh`` neither uses nor stores any run.
    """
    usable = usable_genes(inputs)
    if call.spots.selection.mask_var is not None:
        return usable
    if afresh:
        request = Request(resolve(DEFAULT_METHOD, "overall", {}), call.spots.selection)
        results = call.test(request, inputs, share=0).tables["genes"].assign(position=np.arange(len(inputs.genes)))
    else:
        results = _results_to_build_on(call, inputs)
    results = results[results["position"].isin(usable) & results["rank"].notna()]
    best_first = results.sort_values(["significant", "rank"], ascending=[False, True])["position"].to_numpy()
    return np.sort(best_first[: np.clip(results["significant"].sum(), least, most)])


def _results_to_build_on(call: Call, inputs: Inputs) -> pd.DataFrame:
    """A run's rows, with each gene's ``position`` in the table."""
    spots, cell_type = call.spots, call.spots.selection.cell_type
    # Only the test of all types together can tell a type's own genes from those of its neighbours.
    whole = call if cell_type is None else call.on_data(spots.data, replace(spots.selection, cell_type=None))
    selection, digest = whole.spots.selection, whole.positions_digest
    runs = read_runs(spots.table)
    found = {
        key: positions_now(spots.table, run.tables["genes"].index)
        for key, run in runs.items()
        if _is_on(run, selection, digest)
    }
    if keys := [key for key, positions in found.items() if (positions >= 0).any()]:
        key = keys[-1]
        run, positions = runs[key], found[key]
    else:
        request = Request(resolve(DEFAULT_METHOD, category_of(selection), {}), selection)
        read = inputs if whole is call else whole.read(request.needs, quietly=True)
        key = call.keep(request.default_key, whole.test(request, read, share=0))
        run, positions = call.runs_on_the_way[key], np.arange(len(inputs.genes))
    logger.info("Using the genes of the run %r.", key)
    call.choices["genes_from"] = key
    results = run.tables["genes"]
    if cell_type is not None:
        groups = run.tables["groups"]
        results = groups[groups["group"] == str(cell_type)]
        if results["rank"].isna().all():
            raise ValueError(f"The run {key!r} could test no gene in {cell_type!r}. Name the genes with mask_var.")
    return results.assign(position=positions)


def _is_on(run: Run, selection: Selection, digest: str) -> bool:
    """Whether a run ranks genes for the question of this selection, on its spots."""
    info, asked = run.info, selection
    if not (info.ranks_genes and info.question.key == category_of(asked) and "genes" in run.tables):
        return False
    if info.groups_from != asked.cell_type_key or not info.of_genes:
        return False
    if "positions" in run.params:
        return run.params["positions"] == digest
    # Version 0.1.0 stored only the arguments.
    names = ("spatial_key", "coordinate_system", "mask_obs")
    masks_are_named = isinstance(asked.mask_obs, str | None) and run.params.get("mask_obs") != NOT_STORED
    return masks_are_named and all(getattr(info.selection, name) == getattr(asked, name) for name in names)


def in_sections(inputs: Inputs, genes: IntArray) -> list[ChosenGenes]:
    """These genes, in each section that has spots."""
    if not len(genes):
        raise ValueError("No gene can be used: all are masked, constant, control probes or not finite.")
    pieces = [piece for piece in inputs.pieces if piece.section.n_spots > 1]
    if not pieces:
        raise ValueError("No section has more than one spot.")
    on_disk = is_on_disk(inputs.layout.table, inputs.layout.selection.layer)
    return [ChosenGenes(piece.section, piece.open, genes, on_disk) for piece in pieces]
