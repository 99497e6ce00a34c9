"""Which spots are analysed together, and what is known of them apart from their genes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from anndata import AnnData

from svgenes._read.annotations import Labels, read_labels, read_mask, read_proportions
from svgenes._read.container import table_of
from svgenes._read.coordinates import read_coordinates
from svgenes._read.libraries import choose_library_key, read_libraries
from svgenes._read.selection import Data, Selection
from svgenes._types import BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class SectionRows:
    """The rows of one section, or of one ``within`` label in it."""

    library: str | None
    group: str | None
    rows: IntArray


@dataclass(frozen=True, kw_only=True, eq=False)
class Spots:
    """Everything here has a row for each row of the table. Reading it does not touch the matrix."""

    data: Data
    table: AnnData
    selection: Selection
    #: In ``mask_obs``, and with every label that the call needs.
    used: BoolArray
    n_unlabelled: int
    coords: FloatArray
    library_key: str | None
    libraries: Labels | None
    within: Labels | None
    domains: Labels | None
    proportions: FloatArray | None
    #: The cell types, the domains or the ``within`` labels.
    groups: tuple[str, ...]
    #: The unit of ``coords``, to follow a number: "µm", "pixels", or "coordinate units" where the object does not say.
    unit: str = "coordinate units"
    #: What was inferred and what was left out, as short phrases for the one line that users see.
    notes: tuple[str, ...] = ()
    #: By argument, the labels that no column holds yet: those of polygons, and of separate pieces of tissue.
    drawn: Mapping[str, Labels] = field(default_factory=dict)

    @cached_property
    def parts(self) -> list[SectionRows]:
        """The used rows, by library and then by ``within`` label."""
        return [
            SectionRows(library, group, rows)
            for library, in_library in _split(np.flatnonzero(self.used), self.libraries)
            for group, rows in _split(in_library, self.within)
        ]

    def coords_of(self, rows: IntArray) -> FloatArray:
        """The coordinates of some rows, without a third axis that is constant among them."""
        coords = self.coords.take(rows, axis=0)
        if coords.shape[1] == 3 and len(coords):
            constant = [axis for axis in range(3) if np.ptp(coords[:, axis]) == 0]
            return np.ascontiguousarray(np.delete(coords, constant[-1:], axis=1))
        return coords


def _split(rows: IntArray, labels: Labels | None) -> list[tuple[str | None, IntArray]]:
    if labels is None:
        return [(None, rows)]
    codes = labels.codes[rows]
    ends = np.cumsum(np.bincount(codes, minlength=len(labels.names)))
    by_label = np.split(rows[np.argsort(codes, kind="stable")], ends[:-1])
    return [(name, found) for name, found in zip(labels.names, by_label) if len(found)]


def read_layout(data: Data, selection: Selection) -> Spots:
    """Read and check the positions and labels."""
    table = table_of(data, selection.table_key)
    if 0 in table.shape:
        raise ValueError(f"The table is empty: {table.n_obs} spots x {table.n_vars} genes.")
    wanted = read_mask(table, selection.mask_obs, "obs")
    coords = read_coordinates(data, selection, wanted)
    library_key = choose_library_key(table, selection.library_key, coords, wanted)
    libraries = read_libraries(table, library_key)
    within = None if selection.within is None else read_labels(table, selection.within, "within")
    domains = None if selection.domain_key is None else read_labels(table, selection.domain_key, "domain_key")

    used, proportions, groups = wanted.copy(), None, (within or domains or Labels(np.empty(0), ())).names
    for labels in (libraries, within, domains):
        if labels is not None:
            used &= labels.codes >= 0
    if selection.cell_type_key is not None:
        proportions, groups = read_proportions(table, selection.cell_type_key)
        used &= ~np.isnan(proportions[:, 0])
    if not used.any():
        raise ValueError("None of the selected spots has a label.")
    return Spots(
        data=data,
        table=table,
        selection=selection,
        used=used,
        n_unlabelled=int(wanted.sum() - used.sum()),
        coords=coords,
        library_key=library_key,
        libraries=libraries,
        within=within,
        domains=domains,
        proportions=proportions,
        groups=groups,
    )
