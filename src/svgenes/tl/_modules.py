"""Modules of genes that share a pattern."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from svgenes._call.call import Call
from svgenes._call.chosen_genes import detected_genes, in_sections, usable_genes
from svgenes._call.pipeline import Tool, run_tool
from svgenes._call.request import Seed
from svgenes._checks import require_number
from svgenes._engine.executor import sum_by_spot
from svgenes._engine.run import MASKED
from svgenes._engine.significance import SignificanceRule, rank_and_flag
from svgenes._engine.tables import gene_table
from svgenes._model.questions import Question
from svgenes._read.annotations import as_labels, gene_positions
from svgenes._read.selection import Data, LibraryKey, Mask, Selection, ValueKind
from svgenes._read.study import Inputs
from svgenes._results.run import Result
from svgenes._tools.chosen import ChosenGenes
from svgenes._tools.expression import standardised
from svgenes._tools.modules import find_modules, pattern_vectors, unit_rows
from svgenes._tools.patches import Patches, SharedPatterns
from svgenes._tools.smoothing import neighborhood_mean
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods._base import OK

MODULE_KEY = "svg_module"
_LEAST_GENES, _MOST_GENES = 20, 3000
_MOST_GENES_GIVEN = 10_000
_MIN_GENES, _MIN_LIKENESS = 5, 0.6


def modules(
    data: Data,
    n_modules: int | None = None,
    *,
    like: str | Sequence[str] | None = None,
    min_genes: int = _MIN_GENES,
    min_likeness: float = _MIN_LIKENESS,
    cell_type_key: str | None = None,
    cell_type: str | None = None,
    layer: str | None = None,
    values: ValueKind = "auto",
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    size_factors: str | None = "auto",
    library_key: LibraryKey = None,
    key_added: str | None = None,
    rng: Seed = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> "Data | None":
    """Group genes by their spatial pattern, or rank them by likeness to genes that you know.

    Up to 3,000 detected genes are grouped. They come from the newest run of :func:`detect` on the same spots and
    coordinates; if there is none, the default method runs first. Arguments not listed are those of :func:`detect`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    n_modules
        The most modules to form. By default their number follows from ``min_likeness``.
    like
        Form no modules, but rank all genes by the correlation of their maps with the mean map of these genes.
    min_genes
        The size of the smallest module.
    min_likeness
        The least correlation, without the noise, between a gene's pattern and its module's. Higher values give more
        and tighter modules, and more strays.
    cell_type_key, cell_type
        Use only the cells of this type, and the genes that vary within it. ``cell_type_key`` names labels in ``obs`` or
        proportions in ``obsm``; with proportions, the spots used are those in which the type is the commonest.
    mask_var
        The genes to use, in place of the detected ones; at most 10,000 are grouped.
    key_added
        The name of the run and of the ``var`` column; ``obsm`` gets it with an "s".

    Returns
    -------
    None, or the copy. ``var["svg_module"]`` holds ``"M1"``, ``"M2"``, ..., largest first, and nothing for strays.
    ``obsm["svg_modules"]`` holds each module's map. ``svg.get.results(data, "modules")`` lists each gene's ``module``,
    with its likeness as ``score``. With ``like``, there is only the run, ``"modules_like"``.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.modules(adata)
    >>> adata.obsm["svg_modules"].columns[0]
    'M1'
    """
    if like is not None and (n_modules, min_genes, min_likeness) != (None, _MIN_GENES, _MIN_LIKENESS):
        raise ValueError("like ranks genes and forms no modules; leave n_modules, min_genes and min_likeness out.")
    if cell_type_key is not None and cell_type is None:
        raise ValueError("cell_type_key needs cell_type, the type whose genes are grouped.")
    selection = Selection.among(locals())
    tool = Modules(n_modules, min_genes, min_likeness) if like is None else Likeness(like)
    return run_tool(tool, data, selection, key_added=key_added, rng=rng, n_jobs=n_jobs, copy=copy)


@dataclass(frozen=True)
class Modules(Tool):
    """Groups the detected genes, and maps each group."""

    n_modules: int | None
    min_genes: int
    min_likeness: float

    name = "modules"
    question = Question("modules", "modules", "which genes share a pattern")
    ranks_genes = False

    def __post_init__(self) -> None:
        if self.n_modules is not None:
            require_number("n_modules", self.n_modules, whole=True)
        require_number("min_genes", self.min_genes, above=1, whole=True)
        require_number("min_likeness", self.min_likeness, at_most=1)

    def compute(self, call: Call) -> Result:
        inputs = call.read()
        # Among one type's cells, genes that are not called would be grouped by the neighbours that they leak from.
        least = _LEAST_GENES if call.spots.selection.cell_type is None else 1
        detected = detected_genes(call, inputs, least=least, most=_MOST_GENES)
        if len(detected) > _MOST_GENES_GIVEN:
            raise ValueError(f"mask_var selects {len(detected):,} genes; at most {_MOST_GENES_GIVEN:,} are grouped.")
        sections = in_sections(inputs, detected)
        call.advance(0.3)
        vectors = pattern_vectors(SharedPatterns.of(sections))
        call.advance(0.3)
        labels, likeness = find_modules(vectors, **vars(self))
        call.advance(0.2)

        names = pd.Index([f"M{number + 1}" for number in range(labels.max() + 1)], dtype=object)
        maps = np.full((call.spots.table.n_obs, len(names)), np.nan, np.float32)
        members = [replace(each, genes=detected[labels >= 0]) for each in sections]
        for each in standardised(members) if len(names) else ():
            _fill_maps(maps, each, labels[labels >= 0])

        codes = np.full(len(inputs.genes), -1)
        codes[detected] = labels
        genes = _table(inputs, detected, np.nan_to_num(likeness), codes >= 0).assign(module=as_labels(codes, names))
        var_key = call.key_added or MODULE_KEY
        return Result(
            {"genes": genes},
            {"var_key": var_key},
            var={var_key: genes["module"].array},
            obsm={f"{var_key}s": pd.DataFrame(maps, columns=names)},
        )


def _fill_maps(maps: FloatArray, chosen: ChosenGenes, labels: IntArray) -> None:
    """In a section's rows, put each module's mean, centred and smoothed."""
    section = chosen.section
    smooth = neighborhood_mean(section.coords, n_jobs=section.n_jobs)
    with chosen.open() as source:
        for module in range(maps.shape[1]):
            genes = chosen.genes[labels == module]
            mean = sum_by_spot(source, chosen.blocks(source, genes), section.n_spots, section.n_jobs) / len(genes)
            maps[section.rows, module] = smooth @ (mean - mean.mean())


@dataclass(frozen=True)
class Likeness(Tool):
    """Correlates one half of each patch with the other, so that a known gene gains nothing from its own noise."""

    like: str | Sequence[str]

    name = "modules"
    question = Question("likeness", "likeness to known genes", "which genes have the pattern of the known ones")
    default_key = "modules_like"

    def compute(self, call: Call) -> Result:
        known = np.unique(gene_positions(call.spots.table, self.like, "like"))
        inputs = call.read()
        genes = usable_genes(inputs)
        if not len(genes) or not inputs.roles.finite[known].all():
            raise ValueError("The known genes, and some of the others, must be finite and unmasked.")
        products, squares, reference_squares = np.zeros(len(genes)), np.zeros(len(genes)), 0.0
        sections = in_sections(inputs, genes)
        for each in sections:
            patches = Patches.of(each.section)
            reference = unit_rows(np.vstack(list(replace(each, genes=known).map(patches.profiles)))).mean(axis=0)[::-1]
            sums = np.hstack(list(each.map(partial(_products_with, patches, reference))))
            products, squares = products + sums[0], squares + sums[1]
            reference_squares += float((reference**2).sum())
            call.advance(1 / len(sections))
        if reference_squares == 0:
            raise ValueError("The genes in like do not vary, so they have no pattern to compare with.")
        varies = squares > 0
        table = _table(inputs, genes[varies], products[varies] / np.sqrt(squares[varies] * reference_squares), None)
        params = {"like": list(inputs.genes[known]), "effect": "Correlation with the known genes' pattern"}
        return Result({"genes": table}, params)


def _products_with(patches: Patches, reference: FloatArray, block: Block) -> FloatArray:
    profiles = patches.profiles(block).astype(float)
    return np.array([(profiles * reference).sum(axis=(1, 2)), (profiles**2).sum(axis=(1, 2))])


def _table(study: Inputs, genes: IntArray, likeness: FloatArray, selected: np.ndarray | None) -> pd.DataFrame:
    score = np.full(len(study.genes), np.nan)
    score[genes] = likeness
    status = np.select([~np.isnan(score), ~study.roles.wanted], [OK, MASKED], "not used")
    columns = {"score": score, "effect": score, "status": status} | ({} if selected is None else {"selected": selected})
    return gene_table(rank_and_flag(columns, np.zeros(len(score), bool), SignificanceRule()), study.genes)
