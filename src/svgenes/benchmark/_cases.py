"""The tissues on which methods are scored, with what is known about them."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import column
from svgenes._read.derived_tables import section_table, with_counts
from svgenes._read.layout import read_layout
from svgenes._read.needs import Needs
from svgenes._read.selection import Data, Selection
from svgenes._read.study import read_study
from svgenes._types import BoolArray
from svgenes.datasets._flat import redraw_flat
from svgenes.datasets._patterns import DOMAIN, SHAPE_NAMES
from svgenes.datasets._simulate import simulate
from svgenes.methods._base import Category

#: No symmetry of a square or a hexagonal lattice.
_TURN = np.radians(37)
_TRUTH_COLUMNS = ("is_spatial", "pattern", "domain", "cell_type", "marker_of", "condition")


@dataclass(frozen=True, eq=False)
class Truth:
    """Of the tested genes. Those that are neither positive nor null count for nothing."""

    positive: BoolArray
    null: BoolArray
    pattern: pd.Series
    #: The cell type or domain of the positive genes; None in the overall category.
    group: pd.Series | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """A data set, as one category's methods meet it."""

    category: Category
    #: The first section, and the second if there is one.
    sections: list[AnnData]
    #: The label argument of the category, for a single section.
    selection: Selection
    tested: BoolArray
    truth: Truth | None
    #: The ``obs`` column of known domains, if there is one.
    domain_key: str | None
    seed: int
    n_jobs: int

    @cached_property
    def null_copy(self) -> AnnData:
        """The first section without any gene's own pattern: redrawn on its depth map, or shuffled if not counts."""
        first, rng = self.sections[0], np.random.default_rng([self.seed, 1])
        study = read_study(read_layout(first, self.selection), Needs(), seed=self.seed, n_jobs=self.n_jobs)
        if study.matrix.summary.is_counts:
            return with_counts(study.layout, redraw_flat(study, study.layout.proportions, rng, self.n_jobs)).table
        return with_counts(study.layout, first.X[rng.permutation(first.n_obs)]).table

    @cached_property
    def turned(self) -> AnnData:
        """The first section, rotated in its plane."""
        turned = self.sections[0].copy()
        turned.uns.pop("spatial", None)  # The image does not turn, and would lie under the wrong spots.
        rotation = np.eye(turned.obsm["spatial"].shape[1])
        rotation[:2, :2] = [[np.cos(_TURN), np.sin(_TURN)], [-np.sin(_TURN), np.cos(_TURN)]]
        turned.obsm["spatial"] = turned.obsm["spatial"] @ rotation
        return turned


def default_datasets(category: Category, seed: int, n_jobs: int) -> dict[str, AnnData]:
    """Spots on a lattice and sparse single cells, with patterns faint enough to tell methods apart.

    Cell-type methods also meet both tissues with the faults of real ones: errors in the proportions, and spill-over.
    """
    patterns = (*SHAPE_NAMES, DOMAIN) if category == "overall" else None
    faint, clear = {"overall": (0.1, 0.5), "cell_type": (0.3, 1.0), "domain": (0.03, 0.3)}[category]
    n_genes = 800 if category == "overall" else 400
    draw = partial(simulate, n_genes=n_genes, category=category, patterns=patterns, spatial_fraction=0.3, n_jobs=n_jobs)
    spots = partial(draw, 1000, strength=(faint, clear), n_sections=2, rng=seed)
    cells = partial(draw, 2000, strength=(1.5 * faint, 1.5 * clear), layout="scattered", mean_count=0.3, rng=seed + 1)
    tissues = {"spots": spots(), "cells": cells()}
    if category == "cell_type":
        tissues["deconvolved spots"] = spots(proportion_error=0.3)
        tissues["segmented cells"] = cells(spillover=0.2, mean_count=1.0)
    return tissues


def read_case(data: Data, given: Selection, category: Category, seed: int, n_jobs: int) -> Case:
    """Split a data set into sections that hold no trace of its truth about genes."""
    selection = Selection(
        cell_type_key=given.cell_type_key if category == "cell_type" else None,
        domain_key=given.domain_key if category == "domain" else None,
    )
    layout = read_layout(data, replace(given, cell_type_key=selection.cell_type_key, domain_key=selection.domain_key))
    study = read_study(layout, Needs(), seed=seed, n_jobs=n_jobs)
    tested, table = study.roles.wanted & ~study.roles.control, layout.table
    known = pd.DataFrame({name: column(table, name, name, "var") for name in _TRUTH_COLUMNS if name in table.var})
    pieces = [piece for piece in study.pieces if piece.section.n_spots]
    return Case(
        category=category,
        sections=[section_table(study, piece) for piece in pieces[:2]],
        selection=replace(selection, library_key=False),
        tested=tested,
        truth=_truth(known[tested].reindex(columns=_TRUTH_COLUMNS), category) if "is_spatial" in known else None,
        domain_key=given.domain_key if given.domain_key in table.obs.columns else None,
        seed=seed,
        n_jobs=n_jobs,
    )


def _truth(known: pd.DataFrame, category: Category) -> Truth:
    is_spatial, is_everywhere = known["is_spatial"].to_numpy(bool), known["condition"].isna().to_numpy()
    if category == "overall":
        return Truth(is_spatial & is_everywhere, ~is_spatial, known["pattern"], None)
    is_decoy = known["marker_of"].notna().to_numpy() & (category == "cell_type")
    positive = known[category].notna().to_numpy() & is_everywhere
    return Truth(positive, ~is_spatial | is_decoy, known["pattern"], known[category])
