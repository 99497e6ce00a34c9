"""Genes that follow an axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from svgenes._call.call import Call
from svgenes._call.pipeline import Tool, run_tool
from svgenes._call.reading import read_inputs
from svgenes._engine.run import Outcome, run_method
from svgenes._engine.significance import SignificanceRule, rank_and_flag
from svgenes._engine.tables import gene_table
from svgenes._model.questions import Question
from svgenes._read.annotations import as_labels
from svgenes._read.axis import StandIns, read_axis
from svgenes._read.one_cell_type import read_spots
from svgenes._read.replicates import Replicates, read_replicates
from svgenes._read.selection import Data, FeatureKey, LibraryKey, Mask, Selection, ValueKind
from svgenes._read.study import Inputs
from svgenes._results.run import Result
from svgenes._results.store import read_runs
from svgenes._runtime.messages import report
from svgenes._tools.axis import N_BINS, Axis
from svgenes._tools.borrowed_gradients import borrowed
from svgenes._tools.gradients import AlongAxis, gene_columns, joined
from svgenes._tools.profile_differences import compare_profiles, largest_difference
from svgenes._tools.profiles import Measured, Profiles, ratio
from svgenes._types import BoolArray, Columns, FloatArray, IntArray
from svgenes.methods._base import OK


def gradients(
    data: Data,
    along: str,
    *,
    cell_type_key: str | None = None,
    cell_type: str | None = None,
    condition_key: str | None = None,
    donor_key: str | None = None,
    layer: str | None = None,
    values: ValueKind = "auto",
    features: FeatureKey = None,
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    size_factors: str | None = "auto",
    covariates: str | Sequence[str] | None = None,
    library_key: LibraryKey = None,
    fdr: float = 0.05,
    min_effect: float | None = None,
    n_top_genes: int | None = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> "Data | None":
    """Find genes that follow an axis, such as the distance to a tumour's edge or the depth in a cortex.

    A gene is called if it follows the axis more closely than an unrelated pattern of its own smoothness would.
    Sections are tested alone, and their evidence adds up where they agree. Arguments not listed are those of
    :func:`detect`. See :doc:`/gradients`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    along
        A column of ``obs`` with numbers or ordered categories, such as one from :func:`distance` or
        :func:`learn_axis`. Spots without a value are left out.
    cell_type_key, cell_type
        Test the cells of this one type. A gene is not called if molecules that spill over from the neighbouring cells
        would explain its curve; the column ``from_neighbors`` marks those.
    condition_key
        A column of ``obs`` that gives each section's condition. The run then tests whether a gene's profile differs
        between the conditions, each of which needs two replicates or more.
    donor_key
        With ``condition_key``: the sections of one donor in one condition are a single replicate.
    key_added
        The run's name in ``uns["svg"]``; by default ``"gradients"``.

    Returns
    -------
    None, or the copy. :func:`svgenes.get.results` gives each gene's ``shape`` (rising, falling, peaked or dipping),
    ``peak_at`` (where it peaks or dips, or is half-way if it only rises or falls) and ``effect`` (log2 of its highest
    level over its lowest). ``by="profile"`` gives the curves that :func:`svgenes.pl.profile` draws, and
    ``by="library"`` and ``by="condition"`` the test in each section and condition. ``var`` is not changed.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.distance(adata, "domain", to=adata.obs["domain"].iloc[0])
    >>> svg.tl.gradients(adata, along="distance")
    >>> adata.var.loc[svg.get.results(adata).index[0], "pattern"]
    'domain'
    """
    if cell_type_key is not None and cell_type is None:
        raise ValueError("Name the type to test with cell_type=, or adjust for all types with covariates=.")
    selection = Selection.among(locals())
    tool = Gradients(along, condition_key, donor_key, SignificanceRule(fdr, min_effect, n_top_genes))
    return run_tool(tool, data, selection, key_added=key_added, n_jobs=n_jobs, copy=copy)


@dataclass(frozen=True)
class Gradients(Tool):
    """Measures each section alone, and then joins or compares them."""

    along: str
    condition_key: str | None
    donor_key: str | None
    rule: SignificanceRule

    name = "gradients"

    def __post_init__(self) -> None:
        if self.donor_key is not None and self.condition_key is None:
            raise ValueError("donor_key says which sections are one replicate of a condition; pass condition_key too.")

    @property
    def question(self) -> Question:
        if self.condition_key is None:
            return Question("gradient", "gradients", f"whether a gene follows {self.along}")
        return Question("gradient", "gradient differences", f"whether conditions differ along {self.along}")

    def compute(self, call: Call) -> Result:
        along = read_axis(call.spots.table, self.along)
        stand_ins = StandIns.of(call.spots.table, along)
        call = self._on_the_axis(call, along, stand_ins)
        axis, used = Axis.of(along[call.spots.used]), call.spots.used
        bins = axis.bins(along[used])
        positions = ratio(np.bincount(bins, along[used], N_BINS), np.bincount(bins, minlength=N_BINS), np.nan)
        replicates = None
        if self.condition_key is not None:
            replicates = read_replicates(call.spots, self.condition_key, self.donor_key, None)

        inputs = call.read()
        sections = _measure(call, inputs, axis, along, stand_ins)
        if replicates is not None:
            sections = {name: sections[name] for name in replicates.of_section}
        profiles = Profiles.of(list(sections.values()))
        has_neighbors = call.spots.selection.cell_type is not None and profiles.are_counts
        flags = (
            _from_neighbors(call, profiles, np.where(used, axis.bins(np.nan_to_num(along)), -1))
            if has_neighbors
            else {}
        )
        tables = _Tables(inputs, self.rule, positions, flags)
        columns = gene_columns(list(sections.values()), profiles, positions)
        stored = {"profiles": tables.profiles({"": profiles})}
        if replicates is not None:
            differences, stored = _compared(sections, replicates, tables)
            columns |= differences | {"status": _status_of_difference(columns, differences)}
        if len(sections) > 1:
            stored["libraries"] = tables.tests("library", {name: [each] for name, each in sections.items()})

        scale = "log2 of the highest level over the lowest" if profiles.are_counts else "Highest level less the lowest"
        params = {
            "effect": scale if replicates is None else "Largest change in the gap between conditions",
            "joins_sections": replicates is None,
            "axis_title": self._title(call),
            "profile_unit": "Counts at the median depth" if profiles.are_counts else "Value",
            "learned_axis": stand_ins and stand_ins.key,
        }
        return Result({"genes": tables.genes(columns), **stored}, call.params | params)

    def _on_the_axis(self, call: Call, along: FloatArray, stand_ins: StandIns | None) -> Call:
        used, known = call.spots.used, ~np.isnan(along)
        if len(np.unique(along[used & known])) < 2:
            raise ValueError(f"along={self.along!r} is missing or the same for all the selected spots.")
        if n_missing := (used & ~known).sum():
            report(f"svgenes: left out {n_missing:,} spots that have no value in obs[{self.along!r}].")
        if stand_ins is not None:
            known &= ~np.isnan(stand_ins.axes[:, 0])
            if len(np.unique(along[used & known])) < 2:
                raise ValueError(
                    f"All the selected spots helped to draw {stand_ins.key!r}; learn the axis on them again."
                )
            report(f"svgenes: {self.along!r} was learned from these counts, so genes are tested on held-out counts.")
        return call.on_spots(known)

    def _title(self, call: Call) -> str:
        """What the tool that wrote the column calls it."""
        runs = [run for run in read_runs(call.spots.table).values() if self.along in run.info.wrote["obs"]]
        return runs[-1].params.get("axis_title", self.along) if runs else self.along


def _measure(
    call: Call, inputs: Inputs, axis: Axis, along: FloatArray, stand_ins: StandIns | None
) -> dict[str, Measured]:
    """Run each modality, and each fold of the genes along its own stand-in."""
    everything = np.ones(len(inputs.genes), bool)
    folds = [(everything, along)]
    if stand_ins is not None and call.spots.selection.features is None:
        folds = [(stand_ins.folds == fold, values) for fold, values in enumerate(stand_ins.axes.T)]
    elif stand_ins is not None:  # A feature may hold genes of any fold, so only the spots are held out.
        folds = [(everything, stand_ins.axes.mean(axis=1))]
    shares = [(own, own.roles.wanted & genes, values) for own in (inputs, *inputs.others) for genes, values in folds]
    shares = [share for share in shares if share[1].any()]

    def run(own: Inputs, wanted: BoolArray, values: FloatArray) -> list[Outcome]:
        pieces = [
            replace(piece, section=replace(piece.section, inputs={"along": values[piece.section.rows]}))
            for piece in own.pieces
        ]
        roles = replace(own.roles, wanted=wanted)
        return run_method(AlongAxis(axis=axis), pieces, roles, None, lambda done: call.advance(done / len(shares)))

    sections = {}
    for outcomes in zip(*(run(*share) for share in shares)):
        name = str(outcomes[0].piece.library)
        if outcomes[0].skipped:
            report(f"svgenes: skipped the section {name!r}: {outcomes[0].skipped}.")
        sections[name] = joined(outcomes, [wanted for _, wanted, _ in shares])
    return sections


def _from_neighbors(call: Call, profiles: Profiles, bins: IntArray) -> Columns:
    """Flag the genes whose curve in one cell type is that of the other cells around it, and keep them uncalled."""
    everyone = read_spots(
        call.spots.data, replace(call.spots.selection, cell_type_key=None, cell_type=None, covariates=None)
    )
    inputs, flags = read_inputs(everyone, n_jobs=call.n_jobs), np.zeros(len(profiles.depth), bool)
    for own in (inputs, *inputs.others):
        if len(genes := np.flatnonzero(own.roles.wanted & profiles.depth.any(axis=1))):
            flags[genes] = borrowed(profiles, own.pieces, bins, genes)
    return {"from_neighbors": flags, "passes": ~flags}


@dataclass(frozen=True, eq=False)
class _Tables:
    """Turns results into the tables that are stored."""

    inputs: Inputs
    rule: SignificanceRule
    #: The mean place of each bin's spots on the axis.
    positions: FloatArray
    #: Columns that hold for a gene in every table.
    flags: Columns

    def genes(self, columns: Columns) -> pd.DataFrame:
        control = np.any([own.roles.control for own in (self.inputs, *self.inputs.others)], axis=0)
        return gene_table(rank_and_flag(columns | self.flags, control, self.rule), self.inputs.genes)

    def tests(self, by: str, sections: Mapping[str, Sequence[Measured]]) -> pd.DataFrame:
        """A family of tests for each set of sections."""
        columns = {name: gene_columns(own, Profiles.of(own), self.positions) for name, own in sections.items()}
        tables = {name: self.genes(own) for name, own in columns.items()}
        shared = [name for name in next(iter(tables.values())) if all(name in table for table in tables.values())]
        table = pd.concat(tables, names=[by])[shared].swaplevel().reset_index()
        kinds = {by: pd.CategoricalDtype(pd.Index(list(sections), dtype=object))}
        return table.astype(kinds | dict.fromkeys(("gene", "status", "shape"), "category"))

    def profiles(self, by_condition: Mapping[str, Profiles]) -> pd.DataFrame:
        """Rows by condition, then by gene in the order of the table of genes, then by bin."""
        filled, genes = np.flatnonzero(~np.isnan(self.positions)), pd.Categorical(self.inputs.genes)
        depth = np.median(np.concatenate([piece.section.depth for piece in self.inputs.pieces]))
        depth = depth if self.inputs.pieces[0].section.is_counts else 1
        n_rows = len(genes) * len(filled)
        table = {
            "gene": genes.take(np.tile(np.arange(len(genes)).repeat(len(filled)), len(by_condition))),
            "position": np.tile(self.positions[filled], len(genes) * len(by_condition)),
        }
        if len(by_condition) > 1:
            codes = np.arange(len(by_condition)).repeat(n_rows)
            table["condition"] = as_labels(codes, list(by_condition))
        values = np.array([(each.means, each.errors, each.smoothed[0]) for each in by_condition.values()])
        for name, own in zip(("mean", "se", "fitted"), np.moveaxis(values[..., filled], 1, 0)):
            table[name] = (own * depth).astype(np.float32).ravel()
        return pd.DataFrame(table)


def _compared(
    sections: Mapping[str, Measured], replicates: Replicates, tables: _Tables
) -> tuple[Columns, dict[str, pd.DataFrame]]:
    """The test of a difference between the conditions, and each condition's own tables."""

    def sections_of(chosen: BoolArray) -> list[Measured]:
        return [sections[name] for name, replicate in replicates.of_section.items() if chosen[replicate]]

    by_replicate = [sections_of(chosen) for chosen in np.eye(len(replicates.condition), dtype=bool)]
    by_condition = {name: sections_of(replicates.condition == n) for n, name in enumerate(replicates.conditions)}
    profiles = {name: Profiles.of(own) for name, own in by_condition.items()}
    log_p = compare_profiles(by_replicate, replicates.condition, replicates.pairing)
    columns = {"score": -log_p / np.log(10), "log_pval": log_p, "effect": largest_difference(list(profiles.values()))}
    return columns, {"conditions": tables.tests("condition", by_condition), "profiles": tables.profiles(profiles)}


def _status_of_difference(columns: Columns, differences: Columns) -> np.ndarray:
    is_lost = (columns["status"] == OK) & np.isnan(differences["score"])
    return np.where(is_lost, "too few replicates share a stretch of the axis", columns["status"])
