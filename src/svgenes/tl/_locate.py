"""Where each gene is high or low."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from svgenes._call.call import Call
from svgenes._call.chosen_genes import detected_genes, usable_genes
from svgenes._call.pipeline import Tool, run_tool
from svgenes._call.request import Seed
from svgenes._checks import require_number
from svgenes._engine.all_genes import gene_blocks
from svgenes._engine.significance import SignificanceRule, rank_and_flag
from svgenes._model.questions import Question
from svgenes._model.source import SectionData
from svgenes._read.container import is_spatialdata
from svgenes._read.features import read_features
from svgenes._read.named import named_positions
from svgenes._read.selection import Data, FeatureKey, LibraryKey, Mask, Selection, ValueKind
from svgenes._read.study import Inputs
from svgenes._results.located import FITTED, HOTSPOTS, as_shapes, column_names, element_names
from svgenes._results.run import Result
from svgenes._results.store import read_runs
from svgenes._runtime.threads import thread_map
from svgenes._tools.gene_regions import REGION_COLUMNS, RegionFinder
from svgenes._types import Array, IntArray
from svgenes.get._top import shortlist

_DEFAULT_GENES = 50
_FEWEST_SPOTS = 10
#: The two maps take five bytes for each.
_MOST_VALUES = 10**9
_BLOCK = 4


def locate(
    data: Data,
    genes: str | Sequence[str] | None = None,
    *,
    alpha: float = 0.05,
    min_fold: float = 1.25,
    gene_symbols: str | None = None,
    features: FeatureKey = None,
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
    """Find the regions in which each gene is high or low, and its map without the noise.

    Each section is compared with itself, after allowing for depth and background. See :doc:`/locate`. Arguments not
    listed are those of :func:`detect`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    genes
        The genes, or with ``features`` those features. By default the genes of ``mask_var``, or all features, or else
        up to 50 genes of :func:`svgenes.get.top`; if nothing was detected on these spots yet, the default method runs.
    alpha
        The false discovery rate: the share of a gene's high spots, and of its low spots, that may be wrong.
    min_fold
        How many times higher or lower than the gene's typical level a spot must be.
    gene_symbols
        A column of ``var`` in which to look ``genes`` up.
    cell_type_key, cell_type
        Use only the cells of this type.
    key_added
        The name of the run. It also replaces ``svg`` in the names below.

    Returns
    -------
    None, or the copy. ``obsm["svg_hotspots"]`` is a DataFrame of spots x genes that holds 1 in a high region, -1 in a
    low one and 0 elsewhere. ``obsm["svg_fitted"]`` holds the denoised maps, as counts at the median depth.
    ``svg.get.results(data, "locate", by="region")`` lists the regions, and ``by="gene"`` sums them up. A SpatialData
    also gets their polygons, as ``shapes["svg_regions"]``.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.locate(adata, ["gene0", "gene1"])
    >>> list(adata.obsm["svg_hotspots"].columns)
    ['gene0', 'gene1']
    """
    if cell_type_key is not None and cell_type is None:
        raise ValueError("cell_type_key needs cell_type, the type within which genes are located.")
    if genes is not None and mask_var is not None:
        raise ValueError("genes and mask_var both say which genes to locate; pass one or the other.")
    selection = Selection.among(locals())
    names = None if genes is None else [str(gene) for gene in ([genes] if isinstance(genes, str) else genes)]
    tool = Locate(names, alpha, min_fold, gene_symbols)
    return run_tool(tool, data, selection, key_added=key_added, rng=rng, n_jobs=n_jobs, copy=copy)


@dataclass(frozen=True)
class Locate(Tool):
    """Maps each gene, section by section."""

    genes: list[str] | None
    alpha: float
    min_fold: float
    gene_symbols: str | None

    name = "locate"
    question = Question("locate", "regions", "where a gene is high or low")
    ranks_genes = False

    def __post_init__(self) -> None:
        require_number("alpha", self.alpha, at_most=0.5)
        require_number("min_fold", self.min_fold, above=1)

    def compute(self, call: Call) -> Result:
        inputs, positions = self._read(call)
        pieces = _large_enough(inputs)
        if not pieces:
            raise ValueError(f"Regions need a section of at least {_FEWEST_SPOTS} spots.")
        maps = _Maps.empty(positions, call.spots.table.n_obs)
        found = [regions for modality in (inputs, *inputs.others) for regions in self._fill(maps, call, modality)]
        names, prefix = inputs.genes[positions], call.key_added or "svg"
        regions, columns = _joined(found, names), column_names(list(names))
        listed = regions.drop(columns=["number", "geometry"], errors="ignore")
        return Result(
            {"genes": _by_gene(regions, names, columns, maps), "regions": listed},
            {"effect": "Fold change of the largest high region", "is_counts": pieces[0].section.is_counts},
            obsm={
                prefix + suffix: pd.DataFrame(values.T, columns=columns, copy=False)
                for suffix, values in ((HOTSPOTS, maps.calls), (FITTED, maps.fitted))
            },
            shapes=_shapes(call, prefix, pieces, regions),
        )

    def _fill(self, maps: "_Maps", call: Call, modality: Inputs) -> Iterator[pd.DataFrame]:
        """Map the genes of one modality, and yield their regions."""
        numbers, pieces = np.flatnonzero(modality.roles.wanted[maps.positions]), _large_enough(modality)
        if not len(numbers) or not pieces:
            return
        depths = np.concatenate([piece.section.depth for piece in pieces])
        median = float(np.median(depths))
        for piece in pieces:
            coords = call.spots.coords[piece.section.rows]
            finder = RegionFinder.of(piece.section, coords, median, self.alpha, self.min_fold)
            for regions in maps.fill(piece, finder, numbers, with_polygons=is_spatialdata(call.spots.data)):
                call.advance(len(coords) / len(depths) / len(maps.positions))
                if regions is not None:
                    yield regions.assign(library=piece.library)

    def _read(self, call: Call) -> tuple[Inputs, IntArray]:
        """The data, and the positions of the genes to locate."""
        table, selection = call.spots.table, call.spots.selection
        if self.genes is not None:
            features = None if selection.features is None else read_features(table, selection.features).names
            positions = pd.unique(named_positions(table, features, self.genes, self.gene_symbols))
            inputs = call.read()
        elif selection.features is not None or selection.mask_var is not None:
            inputs = call.read()
            positions = np.concatenate([usable_genes(modality) for modality in (inputs, *inputs.others)])
        else:
            positions = _short_list(call, inputs := call.read())
        if not len(positions):
            raise ValueError("No gene can be located: all are masked, constant, control probes or not finite.")
        if len(positions) * table.n_obs > _MOST_VALUES:
            raise ValueError(
                f"The maps of {len(positions):,} genes in {table.n_obs:,} spots would fill the memory; "
                f"locate at most {_MOST_VALUES // table.n_obs:,} genes."
            )
        return inputs, positions


def _large_enough(inputs: Inputs) -> list[SectionData]:
    return [piece for piece in inputs.pieces if piece.section.n_spots >= _FEWEST_SPOTS]


def _short_list(call: Call, inputs: Inputs) -> IntArray:
    best = detected_genes(call, inputs, least=1, most=1)
    spots, cell_type = call.spots, call.spots.selection.cell_type
    run = (read_runs(spots.table) | call.runs_on_the_way)[call.choices["genes_from"]]
    groups = None if cell_type is None else [cell_type]
    listed = shortlist(spots.data, run, _DEFAULT_GENES, groups=groups, table_key=spots.selection.table_key)
    return listed["position"].to_numpy(int) if len(listed) else best


@dataclass(frozen=True, eq=False)
class _Maps:
    """The genes, numbered in the order of their ``positions``, x the rows of the table."""

    positions: IntArray
    calls: Array
    fitted: Array

    @classmethod
    def empty(cls, positions: IntArray, n_rows: int) -> "_Maps":
        shape = len(positions), n_rows
        return cls(positions, np.zeros(shape, np.int8), np.full(shape, np.nan, np.float32))

    def fill(
        self, piece: SectionData, finder: RegionFinder, numbers: IntArray, *, with_polygons: bool
    ) -> Iterator[pd.DataFrame | None]:
        """Write one section's part of the maps, and yield each gene's regions with its ``number``."""
        order = np.argsort(piece.section.rows)
        rows, sites = piece.section.rows[order], finder.ground.sites.index[order]

        def locate_block(some: IntArray) -> list[pd.DataFrame | None]:
            block, tables = source.read(self.positions[some]), []
            for column, number in enumerate(some):
                gene, regions = block[:, column : column + 1], None
                if piece.finite is None or piece.finite[self.positions[number]]:
                    located, regions = finder.find(gene, with_polygons=with_polygons)
                    self.fitted[number, rows] = located.fitted.astype(np.float32)[sites]
                    if regions is not None:
                        self.calls[number, rows], regions["number"] = located.calls[sites], number
                tables.append(regions)
            return tables

        blocks = gene_blocks(numbers[np.argsort(self.positions[numbers])], _BLOCK)
        with piece.open() as source:
            for tables in thread_map(locate_block, blocks, piece.section.n_jobs):
                yield from tables


def _joined(found: list[pd.DataFrame], names: pd.Index) -> pd.DataFrame:
    """All regions: by gene, then the high ones first, then the largest first."""
    kinds = {"number": np.int64, "library": object} | REGION_COLUMNS
    regions = pd.concat(found or [pd.DataFrame(columns=list(kinds)).astype(kinds)])
    regions = regions.sort_values(["number", "direction", "n_spots"], ascending=[True, True, False], ignore_index=True)
    libraries = regions.pop("library")
    if libraries.notna().any():
        regions.insert(0, "library", libraries.astype("category"))
    regions.insert(0, "region", regions.groupby("number").cumcount() + 1)
    regions.insert(0, "gene", pd.Categorical(names[regions["number"]], names.unique()))
    return regions.astype({"direction": pd.CategoricalDtype(["high", "low"])})


def _by_gene(regions: pd.DataFrame, names: pd.Index, columns: pd.Index, maps: _Maps) -> pd.DataFrame:
    """A row for each gene, in the order of the maps' columns."""
    n_mapped = np.array([np.count_nonzero(np.isfinite(fitted)) for fitted in maps.fitted])
    own = {"column": columns.to_numpy()}
    for direction in ("high", "low"):
        numbers, sizes = regions.loc[regions["direction"] == direction, ["number", "n_spots"]].to_numpy().T
        own[f"n_{direction}_regions"] = np.bincount(numbers, minlength=len(names))
        own[f"{direction}_share"] = np.bincount(numbers, sizes, len(names)) / np.where(n_mapped, n_mapped, np.nan)
    folds = regions[regions["direction"] == "high"].groupby("number")["fold_change"].first()
    score = own["high_share"] + own["low_share"]
    own |= {"score": score, "selected": score > 0, "effect": folds.reindex(range(len(names))).to_numpy()}
    own["status"] = np.where(n_mapped > 0, "ok", "not finite")
    genes = pd.DataFrame(rank_and_flag(own, np.zeros(len(names), bool), SignificanceRule()), names.rename("gene"))
    return genes.astype({"status": "category"})


def _shapes(call: Call, prefix: str, pieces: list[SectionData], regions: pd.DataFrame) -> dict[str, Any]:
    """An element for each section with regions. Those of an earlier run of this name go."""
    earlier = read_runs(call.spots.table).get(call.key)
    shapes = dict.fromkeys(earlier.info.wrote["shapes"] if earlier else ())
    if "geometry" in regions:
        regions = regions.drop(columns="number").dropna(subset="geometry").astype({"gene": str, "direction": str})
        for name, piece in zip(element_names(prefix, [piece.library for piece in pieces]), pieces):
            own = regions[regions["library"] == piece.library] if "library" in regions else regions
            if len(own):
                shapes[name] = as_shapes(call.spots, piece.section.rows, own)
    return shapes
