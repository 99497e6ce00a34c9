"""Modules of genes that share a pattern."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd

from svgenes._call.compute import recorded_selection
from svgenes._call.detected import Detected, detected_genes, read_sections, usable_genes
from svgenes._call.request import Seed, seed_from
from svgenes._checks import require_number
from svgenes._engine.executor import map_blocks
from svgenes._engine.run import MASKED, gene_blocks
from svgenes._engine.significance import SignificanceRule, rank_and_flag
from svgenes._engine.tables import gene_table
from svgenes._read.annotations import gene_positions
from svgenes._read.container import target_of
from svgenes._read.layout import read_layout
from svgenes._read.selection import Data, LibraryKey, Mask, Selection
from svgenes._read.study import Inputs, Needs, read_study
from svgenes._results.outputs import as_labels, write_labels, write_maps
from svgenes._results.store import Run, check_key, stored_runs, write_run
from svgenes._runtime.progress import with_progress
from svgenes._runtime.threads import count_threads
from svgenes._tools.expression import Expression
from svgenes._tools.modules import Patches, find_modules, pattern_vectors, unit_rows
from svgenes._tools.smoothing import neighborhood_mean
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods._base import OK

MODULE_KEY = "svg_module"
_MOST_GENES = 3000
_MOST_GENES_GIVEN = 10_000
_BLOCK = 256
_MIN_GENES, _MIN_LIKENESS = 5, 0.6


def modules(
    data: Data,
    n_modules: int | None = None,
    *,
    like: str | Sequence[str] | None = None,
    min_genes: int = _MIN_GENES,
    min_likeness: float = _MIN_LIKENESS,
    layer: str | None = None,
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

    Up to 3,000 detected genes are grouped, after running :func:`detect` if needed. Arguments not listed are those of
    :func:`detect`.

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
    if n_modules is not None:
        require_number("n_modules", n_modules, whole=True)
    if like is not None and (n_modules, min_genes, min_likeness) != (None, _MIN_GENES, _MIN_LIKENESS):
        raise ValueError("like ranks genes and forms no modules; leave n_modules, min_genes and min_likeness out.")
    require_number("min_genes", min_genes, above=1, whole=True)
    require_number("min_likeness", min_likeness, at_most=1)
    key = None if key_added is None else check_key(key_added)
    selection = Selection.among(locals())
    layout, seed = read_layout(data, selection), seed_from(rng)
    known = None if like is None else gene_positions(layout.table, like, "like")
    stored_runs(layout.table)
    params = {"function": "modules", "rng": seed, **recorded_selection(selection)}

    def read() -> Inputs:
        study = read_study(layout, Needs(prefers_counts=True), seed=seed, n_jobs=count_threads(n_jobs))
        params.update(study.choices)
        return study

    if known is not None:
        ranking = with_progress(lambda advance: _rank_by_likeness(read(), known, advance), label="modules", total=1)
        result, table = target_of(data, table_key, copied=copy)
        params |= {"like": list(table.var_names[known]), "effect": "Correlation with the known genes' pattern"}
        write_run(table, key or "modules_like", Run(params, {"genes": ranking}))
        return result if copy else None

    options = {"n_modules": n_modules, "min_genes": min_genes, "min_likeness": min_likeness}
    group = partial(find_modules, n_modules=n_modules, min_genes=min_genes, min_likeness=min_likeness)
    detected, genes, maps = with_progress(lambda advance: _group(read(), group, advance), label="modules", total=1)
    result, table = target_of(data, table_key, copied=copy)
    detected.write(table)
    var_key = key or MODULE_KEY
    write_labels(table, "var", var_key, genes["module"].array.copy())
    write_maps(table, f"{var_key}s", maps, genes["module"].cat.categories)
    write_run(table, key or "modules", Run(params | options | {"var_key": var_key, "ranks": False}, {"genes": genes}))
    return result if copy else None


def _group(
    study: Inputs, group: Callable[[FloatArray], tuple[IntArray, FloatArray]], advance: Callable[[float], None]
) -> tuple[Detected, pd.DataFrame, FloatArray]:
    detected = detected_genes(study, least=20, most=_MOST_GENES)
    if len(detected.genes) > _MOST_GENES_GIVEN:
        raise ValueError(f"mask_var selects {len(detected.genes):,} genes; at most {_MOST_GENES_GIVEN:,} are grouped.")
    sections, counts = read_sections(study, detected.genes)
    advance(0.3)
    profiles = []
    for section, block in zip(sections, counts):
        patches, parts = Patches.of(section), gene_blocks(np.arange(block.shape[1]), _BLOCK)
        profiles.append(np.vstack(section.map(patches.profiles, (block[:, part] for part in parts))))
    advance(0.3)
    labels, likeness = group(pattern_vectors(np.concatenate(profiles, axis=2)))
    advance(0.2)

    members = labels[:, None] == np.arange(labels.max() + 1)
    maps = np.full((study.layout.table.n_obs, members.shape[1]), np.nan)
    means = Expression.of(sections, counts, scaled=True).times(members / members.sum(axis=0))
    for section, mean in zip(sections, means):
        maps[section.rows] = neighborhood_mean(section.coords, n_jobs=section.n_jobs) @ mean

    codes = np.full(len(study.genes), -1)
    codes[detected.genes] = labels
    genes = _table(study, detected.genes, np.nan_to_num(likeness), codes >= 0)
    genes["module"] = as_labels(codes, [f"M{number + 1}" for number in range(members.shape[1])])
    return detected, genes, maps


def _rank_by_likeness(study: Inputs, known: IntArray, advance: Callable[[float], None]) -> pd.DataFrame:
    """Correlate one half of each patch with the other, so that a known gene gains nothing from its own noise."""
    genes, known = usable_genes(study), np.unique(known)
    if not len(genes) or not study.roles.finite[known].all():
        raise ValueError("The known genes, and some of the others, must be finite and unmasked.")
    products, squares, reference_squares = np.zeros(len(genes)), np.zeros(len(genes)), 0.0
    pieces = [piece for piece in study.pieces if piece.section.n_spots > 1]
    for piece in pieces:
        patches = Patches.of(piece.section)
        with piece.open() as source:
            reference = unit_rows(patches.profiles(source.read(known))).mean(axis=0)[::-1]
            compare = partial(_products_with, patches, reference)
            sums = np.hstack(list(map_blocks(compare, source, gene_blocks(genes, _BLOCK), piece.section.n_jobs)))
        products, squares = products + sums[0], squares + sums[1]
        reference_squares += float((reference**2).sum())
        advance(1 / len(pieces))
    if reference_squares == 0:
        raise ValueError("The genes in like do not vary, so they have no pattern to compare with.")
    varies = squares > 0
    return _table(study, genes[varies], products[varies] / np.sqrt(squares[varies] * reference_squares), None)


def _products_with(patches: Patches, reference: FloatArray, block: Block) -> FloatArray:
    profiles = patches.profiles(block).astype(float)
    return np.array([(profiles * reference).sum(axis=(1, 2)), (profiles**2).sum(axis=(1, 2))])


def _table(study: Inputs, genes: IntArray, likeness: FloatArray, selected: np.ndarray | None) -> pd.DataFrame:
    score = np.full(len(study.genes), np.nan)
    score[genes] = likeness
    status = np.select([~np.isnan(score), ~study.roles.wanted], [OK, MASKED], "not used")
    columns = {"score": score, "effect": score, "status": status} | ({} if selected is None else {"selected": selected})
    return gene_table(rank_and_flag(columns, np.zeros(len(score), bool), SignificanceRule()), study.genes)
