"""The gradient test as a method that the engine can run, and the tables that its sections add up to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from svgenes._engine.run import Outcome
from svgenes._tools.axis import N_BINS, Axis
from svgenes._tools.profiles import Measured, Profiles, log_pvalues
from svgenes._tools.trends import TrendTest
from svgenes._tools.trial_curves import N_CURVES
from svgenes._types import Array, Block, BoolArray, Columns, FloatArray
from svgenes.methods import Genes, Info, Method, Section
from svgenes.methods._base import OK
from svgenes.methods.multiscale._depth import estimate_depth


@dataclass(frozen=True, kw_only=True)
class AlongAxis(Method):
    """Measures one section along ``section.inputs["along"]``. Its columns are the fields of :class:`Measured`."""

    axis: Axis = field(repr=False)

    info: ClassVar[Info] = Info(
        key="gradients",
        name="Gradients",
        family="multiscale",
        test="fixed effect",
        null="The gene is a pattern of its own smoothness, unrelated to the axis",
        citation="This package",
        prefers_counts=True,
        covariates=True,
        min_spots=30,
    )

    def block_size(self, section: Section) -> int:
        return int(np.clip(2**21 // section.n_spots, 12, 256))

    def survey(self, section: Section, genes: Genes) -> FloatArray:
        """The covariates, with those that stand in for depth where the values are not counts."""
        covariates = estimate_depth(section, genes).covariates
        return np.empty((section.n_spots, 0)) if covariates is None else covariates

    def prepare(self, section: Section, survey: FloatArray) -> TrendTest:
        if not section.is_counts:  # Profiles are then in the values' own unit.
            section = replace(section, depth=np.ones(section.n_spots), reference=None)
        return TrendTest.of(section, survey, self.axis, section.inputs["along"])

    def score(self, state: TrendTest, block: Block) -> Columns:
        columns = state.trends(block)._asdict()
        alike = {"weights": state.curves.weights, "depth": state.cell_depth.sum(axis=0)}
        columns |= {name: np.tile(values, (block.shape[1], 1)) for name, values in alike.items()}
        return columns | {"score": np.abs(columns["z"]).max(axis=1)}


def joined(outcomes: Sequence[Outcome], owners: Sequence[BoolArray]) -> Measured:
    """One section, from runs that each tested their own share of the genes."""
    merged = outcomes[0]
    for outcome, own in zip(outcomes[1:], owners[1:]):
        merged = merged.with_genes_of(outcome, own)
    columns, status = merged.columns, merged.columns["status"]
    widths = {
        "z": N_CURVES,
        "chance": N_CURVES,
        "weights": N_CURVES,
        "sums": N_BINS,
        "variances": N_BINS,
        "depth": N_BINS,
    }
    tested, are_counts = (status == OK) & np.any(owners, axis=0), merged.piece.section.is_counts
    arrays = {name: np.where(tested[:, None], columns.get(name, 0), np.zeros(width)) for name, width in widths.items()}
    follows_tiles = tested & columns.get("follows_tiles", False)
    return Measured(status=status, follows_tiles=follows_tiles, are_counts=are_counts, **arrays)


def gene_columns(sections: Sequence[Measured], profiles: Profiles, positions: FloatArray) -> Columns:
    """The test and the description of each gene, over these sections."""
    n_tested = np.sum([section.status == OK for section in sections], axis=0)
    log_p = log_pvalues(sections)
    status: Array = np.where(n_tested > 0, OK, max(sections, key=lambda section: section.depth.sum()).status)
    columns = {"score": -log_p / np.log(10), "log_pval": log_p, "status": status} | profiles.describe(positions)
    if (follows_tiles := 2 * np.sum([section.follows_tiles for section in sections], axis=0) > n_tested).any():
        columns["follows_tiles"] = follows_tiles
    return columns | ({"n_tested": n_tested} if len(sections) > 1 else {})
