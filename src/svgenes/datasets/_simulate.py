"""A tissue with known truth."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from svgenes._checks import require_choice, require_number
from svgenes._read.selection import Data, LibraryKey, Selection
from svgenes._runtime.threads import count_threads, serial_blas
from svgenes._types import FloatArray, IntArray
from svgenes.datasets._counts import draw_counts
from svgenes.datasets._faults import add_proportion_errors, add_spillover, with_background
from svgenes.datasets._patterns import PATTERN_NAMES, PATTERNS_BY_CATEGORY, Patterns, plant
from svgenes.datasets._scaffold import Scaffold, add_anatomy, copied_scaffold, invented_scaffold
from svgenes.datasets._tissue import Arrangement
from svgenes.datasets._truth import add_truth
from svgenes.methods._base import Category

_N_DOMAINS, _N_CELL_TYPES = 5, 4
_CONDITIONAL_SHARE = 1 / 3
_SECTION_SPREAD = 0.1
_LARGEST_STRENGTH = 5


def simulate(
    n_spots: int | None = None,
    n_genes: int | None = None,
    *,
    category: Category = "overall",
    patterns: str | Sequence[str] | None = None,
    spatial_fraction: float = 0.2,
    strength: float | tuple[float, float] = (0.4, 1.0),
    layout: Arrangement | None = None,
    n_dims: int | None = None,
    n_sections: int | None = None,
    n_conditions: int = 1,
    n_domains: int = _N_DOMAINS,
    n_cell_types: int = _N_CELL_TYPES,
    mean_count: float | None = None,
    depth_variation: float | None = None,
    spillover: float = 0,
    background: float = 0,
    proportion_error: float = 0,
    template: "Data | None" = None,
    layer: str | None = None,
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    library_key: LibraryKey = None,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> AnnData:
    """Simulate negative-binomial counts on a tissue with uneven depth, in which some genes have a known pattern.

    Parameters
    ----------
    n_spots
        The spots, or cells, in each section; by default 2,000.
    n_genes
        By default 500, or all genes of the ``template``, from which fewer are drawn at random.
    category
        The question that the patterns suit. ``"overall"`` plants all kinds. ``"cell_type"`` plants patterns within a
        cell type, and cell-type markers as decoys. ``"domain"`` plants domain markers.
    patterns
        The kinds to plant in their place, in turn: ``"gradient"``, ``"hot spot"``, ``"ring"``, ``"layer"``,
        ``"broad field"``, ``"medium field"``, ``"fine field"``, ``"domain"``, ``"cell type marker"``,
        ``"within cell type"``.
    spatial_fraction
        The share of genes that get a pattern.
    strength
        A factor on a pattern's log fold change, or the range over which genes are graded. At 1 a planted pattern's
        peak is eight times its trough, and a fitted pattern is as in the template.
    layout
        ``"hexagonal"`` (the default) and ``"square"`` lattices hold mixtures of cell types; ``"scattered"`` gives
        single cells.
    n_dims
        2, the default, or 3.
    n_sections
        Sections of the same anatomy, each with its own spots and depth map; by default one for each condition.
    n_conditions
        Sections are divided among this many conditions, and a third of the patterns occur in one condition only.
    n_domains
        The number of spatial domains.
    n_cell_types
        The number of cell types.
    mean_count
        The mean count of a gene in a spot. By default 1.5, falling to 0.1 for a million spots as it does in practice.
    depth_variation
        The standard deviation of the smooth part of log depth; by default 0.35. At 0, depth is not spatial.
    spillover
        The share of each cell's molecules that are counted in one of its six nearest neighbours. Segmentation
        misplaces 0.1 to 0.3.
    background
        The mean count that every gene gains in a spot, which differs between 25 fields of view. Forty control probes
        that measure it are added after the genes.
    proportion_error
        How far ``obsm["proportions"]`` is from the truth, from 0 to 1. At 0.3 the two have a correlation of about 0.8.
    template
        Real counts, as an AnnData or a SpatialData, whose positions, sections, depth, gene means and dispersions are
        kept. So are the fitted patterns of some of its most patterned genes, unless ``patterns`` or another
        ``category`` asks for planted ones. Spots without counts are left out.
    layer, spatial_key, table_key, coordinate_system, library_key
        Where the template's data is, as for :func:`svgenes.tl.detect`.
    rng
        Seeds all randomness.
    n_jobs
        The number of threads; by default every core. It does not change the result.

    Returns
    -------
    Sparse counts with coordinates in ``obsm["spatial"]``. ``var["is_spatial"]`` says which genes have a pattern;
    :doc:`/simulation` describes the rest of the truth in ``var``, ``obs`` and ``obsm``.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> adata.shape, int(adata.var["is_spatial"].sum())
    ((2000, 500), 100)
    """
    selection = Selection.among(locals())
    shape: dict[str, Any] = {"n_spots": n_spots, "layout": layout, "n_dims": n_dims, "n_sections": n_sections}
    shape |= {"mean_count": mean_count, "depth_variation": depth_variation}
    given = {name: value for name, value in shape.items() if value is not None}
    counts = {"n_genes": n_genes, "n_conditions": n_conditions, "n_domains": n_domains, "n_cell_types": n_cell_types}
    faults = {"spillover": spillover, "background": background, "proportion_error": proportion_error}
    _check_numbers(given | counts | faults | {"spatial_fraction": spatial_fraction})
    kinds, strengths = _kinds(category, patterns), _strength_range(strength)
    random, n_jobs = np.random.default_rng(rng), count_threads(n_jobs)

    with serial_blas():
        if template is None:
            if named := [name for name, value in vars(selection).items() if value != getattr(Selection, name)]:
                raise ValueError(f"{named[0]} applies to a template, and there is none.")
            given.setdefault("n_sections", n_conditions)
            tissue = invented_scaffold(n_genes or 500, spatial_fraction, n_domains, random, **given)
        elif given:
            raise ValueError(f"{next(iter(given))} cannot be set, as the template decides it.")
        else:
            keeps_patterns = patterns is None and category == "overall"
            if keeps_patterns and (n_domains, n_cell_types, proportion_error) != (_N_DOMAINS, _N_CELL_TYPES, 0):
                raise ValueError(
                    "proportion_error, n_domains and n_cell_types do not apply to a template's own patterns; "
                    "ask for planted ones with patterns or category."
                )
            tissue = copied_scaffold(
                template, selection, n_genes, spatial_fraction, keeps_patterns, n_domains, random, n_jobs
            )
        if n_conditions > tissue.n_sections:
            raise ValueError(f"{n_conditions} conditions need as many sections, and there are {tissue.n_sections}.")

        if tissue.fitted is None:
            add_anatomy(tissue, n_cell_types, random, single_cells=layout == "scattered")
        planted = tissue.fitted or plant(kinds, len(tissue.spatial), tissue.sites, tissue.domains, n_cell_types, random)
        graded = random.permutation(np.linspace(*strengths, len(tissue.spatial)))
        is_conditional = (random.random(len(graded)) < _CONDITIONAL_SHARE) & (n_conditions > 1)
        condition = np.where(is_conditional, random.integers(n_conditions, size=len(graded)), -1)
        add_truth(tissue, planted, graded, condition, n_conditions)
        tissue.adata.X = _draw(tissue, planted, _by_section(tissue, graded, condition, random), random, n_jobs)
        if spillover:
            add_spillover(tissue, spillover, random, n_jobs)
        if proportion_error:
            add_proportion_errors(tissue, proportion_error, random)
        return with_background(tissue, background, random, n_jobs) if background else tissue.adata


def _by_section(tissue: Scaffold, graded: FloatArray, condition: IntArray, rng: np.random.Generator) -> FloatArray:
    """Sections x spatial genes of strengths. Replicates differ a little; fitted patterns already do."""
    strengths = np.tile(graded, (tissue.n_sections, 1))
    if tissue.n_sections > 1 and tissue.fitted is None:
        strengths *= rng.lognormal(0, _SECTION_SPREAD, strengths.shape)
    if (condition >= 0).any():
        of_section = np.empty(tissue.n_sections, np.int64)
        of_section[tissue.section] = tissue.adata.obs["condition"].cat.codes
        strengths *= (condition < 0) | (condition == of_section[:, None])
    return strengths


def _draw(
    tissue: Scaffold, planted: Patterns, strengths: FloatArray, rng: np.random.Generator, n_jobs: int
) -> sparse.csr_matrix:
    """A spot's mean is depth x rate x (1 + share x (fold - 1)), the share being that of the cells with the pattern."""
    sites, spatial, section = tissue.sites, tissue.spatial, tissue.section
    excess = strengths.astype(np.float32)[sites.section]
    np.expm1(np.multiply(excess, planted.log_fold, out=excess), out=excess)
    depth = tissue.depth.astype(np.float32)
    # The last column, which a cell type of -1 selects, stands for all cells.
    shares = np.ones((len(depth), 1), np.float32)
    if (planted.cell_type >= 0).any():
        shares = np.hstack([tissue.adata.obsm["proportions"].to_numpy(), shares])

    # Scale each pattern so that the gene keeps its mean.
    means = tissue.means.astype(np.float32)
    exposure = np.column_stack([np.bincount(sites.of_spot, depth * share) for share in shares.T])
    for number in range(tissue.n_sections):
        own = slice(*np.searchsorted(sites.section, [number, number + 1]))
        added = np.einsum("st,sg->tg", exposure[own], excess[own])[planted.cell_type, np.arange(len(spatial))]
        means[number, spatial] /= 1 + added / exposure[own, -1].sum()

    def means_of(spots: slice) -> FloatArray:
        expected = means.take(section[spots], axis=0)
        expected *= depth[spots, None]
        expected[:, spatial] *= 1 + shares[spots][:, planted.cell_type] * excess.take(sites.of_spot[spots], axis=0)
        return expected

    return draw_counts(means_of, len(depth), tissue.dispersion, rng, n_jobs)


def _check_numbers(arguments: dict[str, Any]) -> None:
    ranges = {"spatial_fraction": (0, 1), "depth_variation": (0, 3), "mean_count": (1e-6, 1e5)}
    ranges |= {"spillover": (0, 1), "background": (0, 1e3), "proportion_error": (0, 1)}
    for name, value in arguments.items():
        if name in ranges and not (isinstance(value, Real) and ranges[name][0] <= float(value) <= ranges[name][1]):
            raise ValueError(f"{name} must be from {ranges[name][0]:g} to {ranges[name][1]:g}, not {value!r}.")
        if name.startswith("n_") and not (name == "n_genes" and value is None):
            require_number(name, value, whole=True)


def _kinds(category: str, patterns: str | Sequence[str] | None) -> Sequence[str]:
    require_choice("category", category, tuple(PATTERNS_BY_CATEGORY))
    if patterns is None:
        return PATTERNS_BY_CATEGORY[category]
    kinds = [patterns] if isinstance(patterns, str) else list(patterns)
    if not kinds:
        raise ValueError("patterns is empty; for a tissue without patterns pass spatial_fraction=0.")
    for kind in kinds:
        require_choice("patterns", kind, PATTERN_NAMES)
    return kinds


def _strength_range(strength: float | tuple[float, float]) -> tuple[float, float]:
    bounds = np.atleast_1d(strength)
    is_pair = bounds.dtype.kind in "iuf" and bounds.shape in {(1,), (2,)}
    if not (is_pair and 0 < bounds[0] <= bounds[-1] <= _LARGEST_STRENGTH):
        raise ValueError(
            f"strength must be a number or an ascending pair, above 0 and at most {_LARGEST_STRENGTH}, "
            f"not {strength!r}."
        )
    return float(bounds[0]), float(bounds[-1])
