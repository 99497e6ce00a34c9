"""Genes whose spatial variation differs between conditions."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from svgenes._call.call import Call
from svgenes._call.chosen_genes import require_amounts
from svgenes._call.pipeline import Tool, run_tool
from svgenes._call.request import Request
from svgenes._engine.significance import SignificanceRule, rank_and_flag
from svgenes._engine.tables import gene_table
from svgenes._model.questions import Question
from svgenes._model.source import SectionData
from svgenes._read.annotations import as_labels
from svgenes._read.replicates import Replicates, read_replicates
from svgenes._read.selection import Data, Mask, Selection, ValueKind
from svgenes._results.run import Result
from svgenes._space.frame import typical_spacing
from svgenes._stats.multiple import benjamini_hochberg
from svgenes._tools.pattern_scales import MultiscaleByLevel, compare_scales, doublings_to_half
from svgenes._tools.replicates import averaged, compare_groups
from svgenes._types import BoolArray, Columns, FloatArray, IntArray
from svgenes.methods._base import OK
from svgenes.methods.multiscale._levels import finest_length
from svgenes.methods.multiscale.overall import Multiscale

logger = logging.getLogger("svgenes")

# Spacings further apart than this (densities 25-fold) show different units of length, not different tissues.
_LARGEST_SPACING_RATIO = 5


def compare(
    data: Data,
    *,
    condition_key: str,
    library_key: str | None = None,
    donor_key: str | None = None,
    reference: str | None = None,
    finest_scale: float | None = None,
    layer: str | None = None,
    values: ValueKind = "auto",
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    size_factors: str | None = "auto",
    covariates: str | Sequence[str] | None = None,
    fdr: float = 0.05,
    min_effect: float | None = None,
    n_top_genes: int | None = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> "Data | None":
    """Find genes whose spatial variation is stronger in one condition than in another, or of another size.

    Each section gives every gene a spatial variance relative to its squared mean, which depends on neither the depth,
    the number of cells nor the gene's level. A moderated F test then compares the conditions, with sections or donors
    as the replicates. A second test compares the patterns' length scales, whatever their strength. Sections
    need no alignment. See :doc:`/sections`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData with raw counts.
    condition_key
        The ``obs`` column of two or more conditions, each with at least two replicates. It is constant within a
        section; sections without a value are left out.
    library_key
        The ``obs`` column of sections. By default it is inferred.
    donor_key
        The ``obs`` column of donors, whose sections are then averaged into one replicate per condition. If every donor
        is in several conditions, the test is paired.
    reference
        The condition that ``effect`` is relative to; by default the first category.
    finest_scale
        The finest pattern to measure, in the coordinates' unit. By default it suits the sparsest section.
    layer, values, spatial_key, table_key, coordinate_system, mask_var, mask_obs, size_factors, covariates
        As in :func:`svgenes.tl.detect`.
    fdr
        The false discovery rate below which a gene is significant.
    min_effect
        The least absolute ``effect`` of a significant gene.
    n_top_genes
        Call this many of the best genes, whatever their p-values.
    key_added
        The run's name in ``uns["svg"]``; by default ``"compare"``.
    n_jobs
        The number of threads; by default every core.
    copy
        Return an annotated copy and leave ``data`` as it is.

    Returns
    -------
    None, or the copy. :func:`svgenes.get.results` reads the run, also ``by="condition"`` and ``by="library"``.
    ``effect`` is the log2 ratio of the spatial variance to that of the reference, shrunk towards 0 for weak patterns;
    with more than two conditions it is that of the ``strongest`` to the ``weakest``. The test of length scales gives
    ``scale_pval``, ``scale_padj``, ``scale_significant`` and ``scale_effect``, the log2 ratio of the lengths.
    ``var`` is left as it is.

    Examples
    --------
    >>> import anndata as ad
    >>> import svgenes as svg
    >>> adata = ad.concat({f"s{i}": svg.datasets.simulate(rng=i) for i in range(4)}, label="section", index_unique="-")
    >>> adata.obs["arm"] = adata.obs["section"].isin(["s0", "s1"]).map({True: "healthy", False: "ill"})
    >>> svg.tl.compare(adata, library_key="section", condition_key="arm")
    >>> list(svg.get.results(adata, by="condition")["condition"].unique())
    ['healthy', 'ill']
    """
    selection = Selection.among(locals())
    tool = Compare(condition_key, donor_key, reference, finest_scale, SignificanceRule(fdr, min_effect, n_top_genes))
    return run_tool(tool, data, selection, key_added=key_added, n_jobs=n_jobs, copy=copy)


@dataclass(frozen=True)
class Compare(Tool):
    """Measures every section with the default method, and compares the measurements."""

    condition_key: str
    donor_key: str | None
    reference: str | None
    finest_scale: float | None
    rule: SignificanceRule

    name = "compare"
    question = Question("compare", "comparison of conditions", "whether a gene's pattern differs between conditions")

    def compute(self, call: Call) -> Result:
        spots, method = call.spots, MultiscaleByLevel(finest_scale=self.finest_scale)
        design = read_replicates(spots, self.condition_key, self.donor_key, self.reference)
        used = spots.used.copy()
        for part in spots.parts:
            if part.library not in design.of_section:
                logger.warning("Left out %s, which has no condition.", part.library)
                used[part.rows] = False
        call = call.on(replace(spots, used=used, n_unlabelled=spots.n_unlabelled + int(spots.used.sum() - used.sum())))
        inputs = call.read()
        require_amounts(inputs, self.name)
        in_spacings = False
        if self.finest_scale is None:
            pieces, scale, in_spacings = _at_one_scale(inputs.pieces)
            others = [replace(other, pieces=_at_one_scale(other.pieces)[0]) for other in inputs.others]
            inputs, method = replace(inputs, pieces=pieces, others=others), MultiscaleByLevel(finest_scale=scale)
        measured = call.test(Request(method, spots.selection, SignificanceRule(self.rule.fdr)), inputs)
        if in_spacings:
            measured.params["unit"] = "spot spacings"
        return _compared(measured, design, inputs.roles.control, self.rule)


def _at_one_scale(pieces: list[SectionData]) -> tuple[list[SectionData], float | None, bool]:
    """The coarsest of the sections' own finest scales: a denser section would otherwise see more of a fine pattern.

    Also whether lengths are now in each section's own spacing.
    """
    sections = {
        number: piece.section
        for number, piece in enumerate(pieces)
        if piece.section.n_spots >= Multiscale.info.min_spots and piece.section.coords.any()
    }
    if not sections:
        return pieces, None, False
    spacings = np.array([typical_spacing(section.coords) for section in sections.values()])
    are_arrays = all(section.array_positions is not None for section in sections.values())
    if in_spacings := are_arrays or spacings.max() > _LARGEST_SPACING_RATIO * spacings.min():
        # Each scan of an array has its own pixel size, but the spots are equally far apart.
        logger.info("Measuring lengths in each section's own distance between spots.")
        sections = {
            number: replace(section, coords=section.coords / spacing)
            for (number, section), spacing in zip(sections.items(), spacings)
        }
    scale = max(finest_length(section, None) for section in sections.values())
    pieces = [replace(piece, section=sections.get(number, piece.section)) for number, piece in enumerate(pieces)]
    return pieces, scale, bool(in_spacings)


def _compared(measured: Result, design: Replicates, control: BoolArray, rule: SignificanceRule) -> Result:
    """From the run on each section to the comparison."""
    genes, libraries, sections = (measured.tables[name] for name in ("genes", "libraries", "sections"))
    replicate = np.array([design.of_section[name] for name in sections["library"]])
    usable = np.unique(replicate[sections["status"] == OK])
    counts = np.bincount(design.condition[usable], minlength=len(design.conditions))
    if counts.min() < 2:
        raise ValueError(
            f"Too few replicates: only {dict(zip(design.conditions, counts.tolist()))} could be tested, and compare "
            "needs at least 2 in each condition."
        )

    by_section = partial(_by_section, libraries, len(sections))
    variance, error, _ = averaged(by_section("spatial_variance"), by_section("spatial_variance_se"), replicate)
    test = compare_groups(variance, error, design.condition, design.pairing)
    tested, levels = ~np.isnan(test.log_p), test.levels / np.log(2)
    size = np.fmax.reduce(levels, axis=1) - np.fmin.reduce(levels, axis=1)
    names = np.array([*design.conditions, ""], object)
    means, _, n_replicates = averaged(variance, error, design.condition)
    status = genes["status"].to_numpy(object, copy=True)
    status[(status == OK) & ~tested] = "tested in too few replicates"
    columns = {
        "score": -test.log_p / np.log(10),
        "log_pval": test.log_p,
        "effect": size,
        "status": status,
        "strongest": names[np.where(tested, np.nan_to_num(levels, nan=-np.inf).argmax(axis=1), -1)],
        "weakest": names[np.where(tested, np.nan_to_num(levels, nan=np.inf).argmin(axis=1), -1)],
        "f": test.f,
        "df": test.df,
        "n_replicates": n_replicates.sum(axis=1),
    }
    lengths, scale_columns = _compared_scales(libraries, sections, replicate, design, control, rule.fdr)
    columns = rank_and_flag(columns, control, rule) | scale_columns
    label = "log2 ratio of spatial variance, strongest / weakest"
    if len(design.conditions) == 2:
        columns["effect"] = levels[:, 1] - levels[:, 0]
        label = f"log2 ratio of spatial variance, {design.conditions[1]} / {design.conditions[0]}"

    condition = as_labels(design.condition[replicate], design.conditions)
    n_conditions = len(design.conditions)
    conditions = {
        "gene": libraries["gene"].array.take(np.tile(np.arange(len(genes)), n_conditions)),
        "condition": pd.Categorical.from_codes(np.repeat(np.arange(n_conditions), len(genes)), condition.categories),
        "rank": np.tile(columns["rank"], n_conditions),
        "spatial_variance": means.T.ravel(),
        "half_length": lengths.T.ravel(),
        "n_replicates": n_replicates.T.ravel(),
    }
    tables = {
        "genes": gene_table(columns, genes.index),
        "conditions": pd.DataFrame(conditions),
        "libraries": libraries.filter(regex="^(?!variance_level)").assign(condition=condition.repeat(len(genes))),
        "sections": sections.assign(condition=condition, replicate=replicate),
    }
    params = {
        "joins_sections": False,
        "method_name": "Comparison of conditions",
        "effect": label,
        "conditions": design.conditions,
        "paired": design.pairing is not None,
    }
    return Result(tables, measured.params | asdict(rule) | params)


def _by_section(libraries: pd.DataFrame, n_sections: int, name: str) -> FloatArray:
    """Genes x sections."""
    values = libraries[name].to_numpy() if name in libraries else np.full(len(libraries), np.nan)
    return values.reshape(n_sections, -1).T


def _compared_scales(
    libraries: pd.DataFrame,
    sections: pd.DataFrame,
    replicate: IntArray,
    design: Replicates,
    control: BoolArray,
    fdr: float,
) -> tuple[FloatArray, Columns]:
    """Genes x conditions of lengths, and the columns of their test."""
    by_section = partial(_by_section, libraries, len(sections))
    # A section too sparse for the finest scale starts some doublings later.
    first = np.log2(sections["length_level0"] / sections["length_level0"].min()).round().fillna(0).to_numpy(int)
    n_levels = sections.filter(like="length_level").shape[1]
    found = np.full((2, n_levels + first.max(), len(sections), len(control)), np.nan)
    for level in range(n_levels):
        for values, name in zip(found, (f"variance_level{level}", f"variance_level{level}_se")):
            values[first + level, np.arange(len(sections))] = by_section(name).T
    variance, error, _ = np.stack([averaged(each.T, errors.T, replicate) for each, errors in zip(*found)], axis=-1)
    test = compare_scales(variance, error, design.condition, design.pairing)

    means = np.stack([averaged(variance[..., n], error[..., n], design.condition)[0] for n in range(len(found[0]))], -1)
    doublings = np.where(np.isnan(test.levels), np.nan, doublings_to_half(means))
    spread = np.fmax.reduce(doublings, axis=1) - np.fmin.reduce(doublings, axis=1)
    padj = benjamini_hochberg(test.log_p)
    return sections["length_level0"].min() * 2**doublings, {
        "scale_pval": np.exp(test.log_p),
        "scale_padj": padj,
        "scale_effect": doublings[:, 1] - doublings[:, 0] if len(design.conditions) == 2 else spread,
        "scale_significant": (padj < fdr) & ~control,
    }
