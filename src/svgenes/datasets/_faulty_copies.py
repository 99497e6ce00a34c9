"""Null copies of a tissue in which no gene has a pattern of its own, but one fault of the measurement remains."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from svgenes._engine.all_genes import AllGenes
from svgenes._model.source import SectionData
from svgenes._read.layout import Spots
from svgenes._read.study import Inputs
from svgenes._tools.background import Background
from svgenes._types import FloatArray
from svgenes.datasets._faults import miscounted, spilled, within_reach
from svgenes.datasets._flat import fit_flat, redraw_pieces
from svgenes.datasets._parts import Part, batched
from svgenes.datasets._tissue import sites_of
from svgenes.methods.cell_type._census import Census, cells_by_type
from svgenes.methods.cell_type._ownership import can_unmix
from svgenes.methods.cell_type._spillover import Spillover

SPILLOVER, BACKGROUND, PROPORTION_ERROR = FAULTS = ("spillover", "background", "proportion_error")
#: What each copy needs, for the message.
FAULT_NEEDS = {
    SPILLOVER: "a cell_type_key that names labels",
    BACKGROUND: "control probes",
    PROPORTION_ERROR: "a cell_type_key that names proportions",
}
#: Real errors cannot be measured without the truth. These leave a correlation of about 0.8 with it.
_USUAL_ERROR = 0.3


def possible_faults(study: Inputs, spots: Spots) -> list[str]:
    """The copies that these data allow. ``spots`` has the cell types, also if the method is not given them."""
    has_controls = any(piece.section.controls is not None for piece in study.pieces)
    allowed = spots.cell_types is not None, has_controls, spots.mixtures is not None
    return [fault for fault, is_allowed in zip(FAULTS, allowed) if is_allowed]


def redraw_faulty(fault: str, study: Inputs, spots: Spots, rng: np.random.Generator, n_jobs: int) -> Any:
    """New counts for the whole table."""
    redraw = {SPILLOVER: _with_spillover, BACKGROUND: _with_background, PROPORTION_ERROR: _with_errors}[fault]
    return redraw_pieces(study, lambda piece: redraw(piece, study, spots.proportions, rng, n_jobs))


def _with_spillover(
    piece: SectionData, study: Inputs, proportions: FloatArray | None, rng: np.random.Generator, n_jobs: int
) -> Iterator[Part]:
    """Each type's pure profile, from which molecules stray at the section's own rate."""
    model, section = fit_flat(piece, study, proportions, n_jobs), piece.section
    present, types = np.unique(model.exposure.argmax(axis=1), return_inverse=True)
    rate = 0.0
    with piece.open() as source, np.errstate(all="ignore"):
        genes = AllGenes.of(section, source, study.roles.finite & study.roles.counted, 64)
        if can_unmix(section, genes):
            census = Census.of(genes, cells_by_type(section, types))
            leak = Spillover.of(section, types, census).leak
            model.rates[present] = np.maximum(np.linalg.solve(leak.mixing, model.rates[present]), 0)
            rate = leak.common_rate
    neighbors = within_reach(section.coords, n_jobs)
    return (part for part, _ in spilled(batched(model.draw(rng, n_jobs)), neighbors, rate, rng))


def _with_background(
    piece: SectionData, study: Inputs, proportions: FloatArray | None, rng: np.random.Generator, n_jobs: int
) -> Iterator[Part]:
    """As many of each gene's counts as the average control probe has follow the map of the controls."""
    model, controls = fit_flat(piece, study, proportions, n_jobs), piece.section.controls
    background = None if controls is None else Background.of(controls, model.exposure.sum(axis=1), None)
    if background is not None:
        mean = model.exposure.mean(axis=0) @ model.rates
        level = np.where(study.roles.control, mean, np.minimum(background.level, mean))
        rates = np.vstack([model.rates * (1 - level / np.maximum(mean, 1e-30)), level]).astype(np.float32)
        model = replace(model, exposure=np.c_[model.exposure, background.maps[0]].astype(np.float32), rates=rates)
    return model.draw(rng, n_jobs)


def _with_errors(
    piece: SectionData, study: Inputs, proportions: FloatArray | None, rng: np.random.Generator, n_jobs: int
) -> Iterator[Part]:
    """Counts that follow other proportions than the method is given."""
    model, section = fit_flat(piece, study, proportions, n_jobs), piece.section
    depth = model.exposure.sum(axis=1, keepdims=True)
    sites = sites_of(section.coords, np.zeros(section.n_spots, int))
    shares = miscounted(model.exposure / np.maximum(depth, 1e-30), sites, _USUAL_ERROR, rng)
    return replace(model, exposure=depth * shares).draw(rng, n_jobs)
