"""Which spots are analysed together, and what is known of them apart from their genes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from anndata import AnnData

from svgenes._read import elements
from svgenes._read.annotations import LabelKey, Labels, indicators, read_labels, read_mask, read_proportions
from svgenes._read.container import table_of
from svgenes._read.coordinates import Frame, read_positions
from svgenes._read.exclusions import off_tissue, without_position
from svgenes._read.libraries import SECTION_KEY, find_sections
from svgenes._read.platforms import UNKNOWN_UNIT, dropped_controls
from svgenes._read.regions import is_regions, label_by_regions, with_outside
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
    #: On the tissue, in ``mask_obs``, and with a position and every label that the call needs.
    used: BoolArray
    n_unlabelled: int = 0
    coords: FloatArray
    frame: Frame = "spatial"
    #: The unit of ``coords``, to follow a number: "µm", "pixels", or "coordinate units" where the object does not say.
    unit: str = UNKNOWN_UNIT
    library_key: str | None = None
    libraries: Labels | None = None
    within: Labels | None = None
    domains: Labels | None = None
    #: What ``cell_type_key`` gives: either labels, or spots x types of proportions.
    cell_types: Labels | None = None
    mixtures: FloatArray | None = None
    #: Spots that would be used but for their missing cell-type label; their molecules still reach their neighbours.
    untyped: BoolArray | None = None
    #: The cell types, the domains or the ``within`` labels.
    groups: tuple[str, ...] = ()
    #: What was inferred and what was left out, as short phrases for the one line that users see.
    notes: tuple[str, ...] = ()
    #: By argument, the labels that no column holds yet: those of polygons, and of separate pieces of tissue.
    drawn: Mapping[str, Labels] = field(default_factory=dict)

    @cached_property
    def parts(self) -> list[SectionRows]:
        """The used rows, by library and then by ``within`` label."""
        return [
            SectionRows(library, group, rows)
            for library, in_library in _split(np.flatnonzero(self.used), self.libraries).items()
            for group, rows in _split(in_library, self.within).items()
        ]

    @cached_property
    def proportions(self) -> FloatArray | None:
        """Spots x cell types, also where they are labels."""
        if self.cell_types is None:
            return self.mixtures
        return indicators(self.cell_types, f"cell_type_key={self.cell_types.key!r}")

    def coords_of(self, rows: IntArray) -> FloatArray:
        """The coordinates of some rows, without a third axis that is constant among them."""
        coords = self.coords.take(rows, axis=0)
        if coords.shape[1] == 3 and len(coords):
            constant = [axis for axis in range(3) if np.ptp(coords[:, axis]) == 0]
            return np.ascontiguousarray(np.delete(coords, constant[-1:], axis=1))
        return coords

    def labels(self, key: LabelKey, argument: str) -> Labels:
        """The labels that a column of ``obs`` or some polygons give the spots."""
        if is_regions(self.data, self.table, key):
            return with_outside(label_by_regions(self, key, argument))
        return read_labels(self.table, key, argument)

    def mask(self, key: Any, argument: str) -> BoolArray:
        """The spots that a mask selects, or that lie in any of some polygons."""
        if is_regions(self.data, self.table, key):
            return label_by_regions(self, key, argument).codes >= 0
        return read_mask(self.table, key, "obs", argument)

    def region_under(self, rows: IntArray) -> tuple[str, IntArray] | None:
        """The element of the SpatialData that places most of these rows, and its rows; None if ``obsm`` places them."""
        if self.frame not in {"system", "table"}:
            return None
        return max(elements.rows_by_region(self.table, rows).items(), key=lambda item: len(item[1]))

    def system_under(self, rows: IntArray, among: list[str] | None = None) -> tuple[str, FloatArray] | None:
        """The coordinate system of these rows, and the 3 x 3 matrix that takes its (x, y, 1) to ``coords``.

        With ``among``, it is one of those. None if the rows lie in no such system.
        """
        if (found := self.region_under(rows)) is None:
            return None
        region, rows = found
        element, own = self.data[region], elements.system_of(self.data, region, self.selection.coordinate_system)
        system = next((name for name in (own, *elements.systems_of(element)) if among is None or name in among), None)
        if system is None:
            return None
        to_own = elements.plane_affine(element, own) @ np.linalg.inv(elements.plane_affine(element, system))
        if self.frame == "system":
            return system, to_own
        return system, np.linalg.inv(
            elements.table_to_system(self.data, self.table, self.coords, region, rows, own)
        ) @ to_own


def _split(rows: IntArray, labels: Labels | None) -> dict[str | None, IntArray]:
    return {None: rows} if labels is None else labels.split(rows)


def read_layout(data: Data, selection: Selection) -> Spots:
    """Read and check the positions and labels."""
    table = table_of(data, selection.table_key)
    if 0 in table.shape:
        raise ValueError(f"The table is empty: {table.n_obs} spots x {table.n_vars} genes.")
    is_drawn = is_regions(data, table, selection.mask_obs)
    wanted = read_mask(table, None if is_drawn else selection.mask_obs, "obs")
    spots = _with_sections(_on_tissue(data, table, selection, wanted), wanted)
    if is_drawn:
        spots = replace(spots, used=spots.used & spots.mask(selection.mask_obs, "mask_obs"))
    spots = _with_groups(spots)
    return replace(spots, notes=(*spots.notes, *dropped_controls(table)))


def _on_tissue(data: Data, table: AnnData, selection: Selection, wanted: BoolArray) -> Spots:
    """The spots that have a position on the tissue, whether or not they are ``wanted``."""
    positions = read_positions(data, selection, wanted)
    placed, notes = ~without_position(positions.coords), list(positions.notes)
    if not (wanted & placed).any():
        raise ValueError("None of the selected spots has a position.")
    if n_unplaced := int((wanted & ~placed).sum()):
        notes.append(f"{_spots(n_unplaced)} with a missing or placeholder position left out")
    name, is_off = off_tissue(table, positions.coords, placed) or ("", ~placed)
    # Who selects only the spots off the tissue wants to look at them.
    if (wanted & placed & ~is_off).any():
        if n_off := int((wanted & placed & is_off).sum()):
            notes.append(f"{_spots(n_off)} off the tissue (obs[{name!r}]) left out")
        placed &= ~is_off
    known: dict[str, Any] = {"coords": positions.coords, "frame": positions.frame, "unit": positions.unit}
    return Spots(data=data, table=table, selection=selection, used=placed, notes=tuple(notes), **known)


def _with_sections(spots: Spots, wanted: BoolArray) -> Spots:
    table, key, used = spots.table, spots.selection.library_key, spots.used & wanted
    notes: list[str] = []
    is_drawn = is_regions(spots.data, table, key)
    if key is False:
        libraries = None
    elif is_drawn:
        libraries = label_by_regions(spots, key, "library_key")
    elif key is None or (key == SECTION_KEY and key not in table.obs.columns):
        libraries, notes = _inferred_sections(spots, used)
        is_drawn = libraries is not None and libraries.key == SECTION_KEY
    else:
        libraries = read_labels(table, key, "library_key")
    if libraries is None:
        return replace(spots, used=used, notes=(*spots.notes, *notes))
    spots = replace(spots, used=used, libraries=libraries, library_key=libraries.key, notes=(*spots.notes, *notes))
    return _keep_labelled(
        replace(spots, drawn={"library_key": libraries} if is_drawn else {}), libraries.codes >= 0, "in no section"
    )


def _inferred_sections(spots: Spots, used: BoolArray) -> tuple[Labels | None, list[str]]:
    """Judged from the whole tissue, as a mask may cut one section into pieces."""
    selection = spots.selection
    keys = (selection.within, selection.domain_key, selection.cell_type_key, *selection.covariate_names)
    other_uses = [key for key in keys if isinstance(key, str)]
    whole, rows = np.flatnonzero(spots.used), np.flatnonzero(used)
    try:
        return find_sections(spots.table, spots.coords, whole, rows, other_uses)
    except ValueError:
        if len(rows) == len(whole):
            raise
    # What is unclear about the whole table may be clear about the selected spots.
    return find_sections(spots.table, spots.coords, rows, rows, other_uses)


def _with_groups(spots: Spots) -> Spots:
    """Read the domains, the ``within`` labels and the cell types."""
    table, selection, unlabelled = spots.table, spots.selection, spots
    for argument, name in (("domain_key", "domains"), ("within", "within"), ("cell_type_key", "cell_types")):
        if (key := getattr(selection, argument)) is None:
            continue
        is_drawn = is_regions(spots.data, table, key)
        if argument == "cell_type_key" and not is_drawn and not (isinstance(key, str) and key in table.obs.columns):
            mixtures, groups = read_proportions(table, key)
            spots = _keep_labelled(
                replace(spots, mixtures=mixtures, groups=groups), ~np.isnan(mixtures[:, 0]), "with no cell type"
            )
            continue
        labels = unlabelled.labels(key, argument)
        changes: dict[str, Any] = {name: labels, "groups": labels.names}
        if is_drawn:
            changes["drawn"] = {**spots.drawn, argument: labels}
        if argument == "cell_type_key":
            changes["untyped"] = spots.used & (labels.codes < 0)
        spots = _keep_labelled(
            replace(spots, **changes),
            labels.codes >= 0,
            "in no polygon" if is_drawn else f"with no label in obs[{key!r}]",
        )
    return spots


def _keep_labelled(spots: Spots, is_labelled: BoolArray, what: str) -> Spots:
    used = spots.used & is_labelled
    if not used.any():
        raise ValueError("None of the selected spots has a label.")
    if not (n_lost := int(spots.used.sum() - used.sum())):
        return spots
    note = f"{_spots(n_lost)} {what} left out"
    return replace(spots, used=used, n_unlabelled=spots.n_unlabelled + n_lost, notes=(*spots.notes, note))


def _spots(count: int) -> str:
    return f"{count:,} spot{'s' * int(count != 1)}"
