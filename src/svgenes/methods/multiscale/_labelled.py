"""The test within each cell type when spots are single cells with labels."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from svgenes._runtime.messages import report
from svgenes._space.representatives import group_centres
from svgenes._stats.blocks import dense_block, gene_sums
from svgenes._stats.by_label import label_sums
from svgenes._types import Array, Block, Columns, FloatArray, IntArray
from svgenes.methods import Genes, Section, UntestableSectionError
from svgenes.methods._base import OK
from svgenes.methods.cell_type._census import Census, Pools, cells_by_type
from svgenes.methods.cell_type._ownership import NOT_OWN, can_unmix
from svgenes.methods.cell_type._spillover import Sources, Spillover
from svgenes.methods.multiscale._echoes import without_spilled_echoes
from svgenes.methods.multiscale._forms import Grids
from svgenes.methods.multiscale._geometry import PreparedTest
from svgenes.methods.multiscale._noise import Depth, gene_status
from svgenes.methods.multiscale._own_counts import OwnCounts, pools_for
from svgenes.methods.multiscale._sharing import Sharing

MIN_SPOTS = 20
TOO_RARE = f"cell type fills fewer than {MIN_SPOTS} spots"
NO_ROOM = "cell type's positions allow no test"
UNLABELLED = "unlabelled cells"
_COLUMNS = ("score", "log_pval", "effect", "length_scale", "spatial_variance", "spatial_variance_se", "finest_scale")


@dataclass(frozen=True, eq=False)
class _Cleaning:
    sources: Sources
    own_counts: OwnCounts
    sharing: Sharing
    #: Per cell.
    contamination: FloatArray
    spillover: pd.DataFrame


@dataclass(frozen=True, eq=False)
class Labelled:
    """The overall test on each type's cells, with foreign molecules taken out where the values are counts."""

    #: Per type: ``"ok"`` or why it has no test, and the tests of those that do.
    status: Array
    tests: dict[int, PreparedTest]
    pools: Pools
    cleaning: _Cleaning | None
    #: Each cell's type and size factor.
    types: IntArray
    size: FloatArray

    @classmethod
    def of(
        cls, section: Section, genes: Genes, types: IntArray, depth: Depth, finest_scale: float | None
    ) -> "Labelled":
        cells, n_types = cells_by_type(section, types), len(section.groups)
        status = np.where(np.bincount(types)[:n_types] < MIN_SPOTS, TOO_RARE, NO_ROOM).astype(object)
        if (status == TOO_RARE).all():
            raise UntestableSectionError(f"every {TOO_RARE}")
        cleans, cleaning = can_unmix(section, genes), None
        if not section.is_counts:
            report("svgenes: these values are not counts, so the molecules of neighbouring cells are not allowed for.")
        singly = not cleans or finest_scale is not None
        pools = Pools.of(cells, np.bincount(types)) if singly else pools_for(section, cells)
        pooled, expected = as_spots(section, depth, pools)
        if cleans:
            cleaning = _cleaning(section, genes, types, cells, pools, pooled.coords)
            if section.depth_source == "reference":
                # The section's depth compares a cell with neighbours of other types, so it follows their arrangement.
                own = cleaning.own_counts
                expected = replace(expected, size=np.maximum(own.size, 1e-6), totals=np.maximum(own.totals, 1e-6))
        covered = np.flatnonzero(status == NO_ROOM).tolist()
        found = section.map(lambda type_: _prepared(pooled, expected, pools.spans[type_], finest_scale), covered)
        tests = {type_: test for type_, test in zip(covered, found) if test is not None}
        status[list(tests)] = OK
        return cls(status, tests, pools, cleaning, types, depth.size)

    def columns(self, block: Block) -> tuple[Columns, Columns]:
        """The columns by gene and type, and those by gene."""
        n_genes, n_types, spans = block.shape[1], len(self.status), self.pools.spans
        by_type: Columns = {"status": np.tile(self.status, (n_genes, 1))}
        # Every block must have the same columns, whichever types it is tested in.
        z_names = [f"z_level{number}" for number in range(max(test.n_shown for test in self.tests.values()))]
        by_type |= {name: np.full((n_genes, n_types), np.nan) for name in (*_COLUMNS, *z_names)}
        variance = np.zeros((n_genes, n_types))

        def test(type_: int, genes: IntArray, values: Block) -> None:
            own = self.tests[type_]
            found = own.columns(values, by_level=True) | {"finest_scale": np.full(len(genes), own.lengths[0])}
            for name in by_type.keys() & found.keys():
                by_type[name][genes, type_] = found[name]
            z, by_level = ([found[f"{name}_level{n}"] for n in range(own.n_shown)] for name in ("z", "variance"))
            variance[genes, type_] = np.array(by_level)[np.nan_to_num(z).argmax(axis=0), np.arange(len(genes))]

        if self.cleaning is None:
            by_cell = block.tocsr()[np.argsort(self.pools.of_cell)]
            for type_ in self.tests:
                test(type_, np.arange(n_genes), by_cell[spans[type_]].tocsc())
            return by_type, self._explained(block)

        counts, levels = self.pools.sums(block), self.cleaning.sources.levels(block)
        cleaned, is_own = self.cleaning.own_counts.of_all_types(counts, levels), levels.is_own
        for type_ in self.tests:
            status = gene_status(sparse.csc_array(counts[spans[type_]]), np.zeros(n_genes, bool))
            by_type["status"][:, type_] = np.where((status == OK) & ~is_own[:, type_], NOT_OWN, status)
            if len(genes := np.flatnonzero(by_type["status"][:, type_] == OK)):
                test(type_, genes, dense_block(cleaned[spans[type_]][:, genes]))
        rates = levels.observed[:, :n_types] * (by_type["status"] == OK)
        sharing = self.cleaning.sharing.columns(cleaned, rates, by_type["log_pval"], np.ones(n_genes, bool))
        by_type = without_spilled_echoes(by_type, variance, levels.shares_by_source[:, :n_types, :n_types])
        return by_type | {"foreign_share": levels.foreign_share[:, :n_types]}, self._explained(block) | sharing

    def _explained(self, block: Block) -> Columns:
        """How well a mean for each type describes a gene, by least squares with weights 1 / size."""
        sizes = np.bincount(self.types, self.size)
        sums = label_sums(self.types, len(sizes), block).T
        squares, flat = gene_sums(block, block.data**2 / self.size[block.indices]), sums.sum(axis=0) ** 2 / sizes.sum()
        return {"explained_by_types": ((1 / sizes) @ sums**2 - flat) / (squares - flat)}

    def describe(self) -> dict[str, Array | pd.DataFrame]:
        """Each cell's contamination, and the table of which type leaks into which."""
        if self.cleaning is None:
            return {}
        return {"contamination": self.cleaning.contamination, "spillover": self.cleaning.spillover}


def _cleaning(
    section: Section, genes: Genes, types: IntArray, cells: list[IntArray], pools: Pools, centres: FloatArray
) -> _Cleaning:
    census, n_types = Census.of(genes, cells), len(section.groups)
    spillover = Spillover.of(section, types, census)
    own_counts, contamination = OwnCounts.of(section, genes, types, census, spillover, pools)
    exposure = sparse.csr_array((own_counts.size, pools.types, np.arange(len(centres) + 1)))[:, :n_types]
    contamination[(types == n_types) | ~np.isin(types, list(spillover.unmixings))] = np.nan

    table = _spillover_table(spillover.shares(census), section.groups, list(spillover.unmixings))
    return _Cleaning(spillover.sources, own_counts, Sharing.of(centres, exposure), contamination, table)


def _spillover_table(shares: FloatArray, groups: tuple[str, ...], receivers: list[int]) -> pd.DataFrame:
    """A row for each receiving type and source. All sources without a label count as one."""
    sources = [*groups, *[UNLABELLED] * (shares.shape[1] - len(groups))]
    rows = [(groups[own], *pair) for own in receivers if own < len(groups) for pair in zip(sources, shares[own])]
    table = pd.DataFrame(rows, columns=["group", "source", "share"])
    return table.groupby(["group", "source"], sort=False, as_index=False).sum()


def as_spots(section: Section, depth: Depth, pools: Pools) -> tuple[Section, Depth]:
    """The pools as spots."""
    sums = (
        np.bincount(pools.of_cell, values) for values in (section.depth, section.n_detected, depth.size, depth.totals)
    )
    own_depth, n_detected, size, totals = sums
    covariates = None if depth.covariates is None else group_centres(depth.covariates, pools.of_cell)
    controls = None if depth.controls is None else (pools.members.T @ depth.controls).tocsc()
    pooled = replace(
        section, coords=group_centres(section.coords, pools.of_cell), depth=own_depth, n_detected=n_detected
    )
    return pooled, replace(depth, size=size, totals=totals, covariates=covariates, controls=controls)


def _prepared(section: Section, depth: Depth, span: slice, finest_scale: float | None) -> PreparedTest | None:
    coords, own_depth = section.coords[span], depth.at(np.arange(span.start, span.stop))
    n_covariates = 0 if own_depth.covariates is None else own_depth.covariates.shape[1]
    if not np.ptp(coords, axis=0).any() or len(coords) <= 2 * (n_covariates + 1):
        return None
    own = replace(section, coords=coords, depth=section.depth[span], n_detected=section.n_detected[span])
    own = replace(own, n_jobs=1, memo=None)  # What is shared belongs to the positions of all cells.
    with suppress(UntestableSectionError):
        return PreparedTest.of(own, Grids.of(own, finest_scale), own_depth)
    return None
