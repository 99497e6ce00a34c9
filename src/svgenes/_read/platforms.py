"""What the instrument that made a table implies, as far as its readers leave signs of it."""

from typing import Literal

from anndata import AnnData

from svgenes._read.annotations import genes_named
from svgenes._read.fields import image_libraries

Platform = Literal["Xenium", "MERSCOPE", "CosMx", "Visium"]

UNIT_KEY = "spatial_unit"
UNKNOWN_UNIT = "coordinate units"
#: The unit of the positions in each platform's own tables.
UNITS: dict[Platform | None, str] = {"Xenium": "µm", "MERSCOPE": "µm", "CosMx": "pixels", "Visium": "pixels"}


def platform_of(table: AnnData) -> Platform | None:
    """The platform, from columns and entries that only its readers write."""
    columns, entries = set(table.obs.columns), set(table.obsm)
    if "cell_area" in columns and columns & {"nucleus_area", "control_probe_counts", "transcript_counts"}:
        return "Xenium"
    if entries & {"blank", "blank_genes"} or {"volume", "min_x", "max_x"} <= columns:
        return "MERSCOPE"
    if {"fov", "cell_ID"} <= columns and (entries & {"global", "spatial_fov"} or "CenterX_global_px" in columns):
        return "CosMx"
    factors = (table.uns["spatial"][name].get("scalefactors", ()) for name in image_libraries(table))
    return "Visium" if any("spot_diameter_fullres" in each for each in factors) else None


def dropped_controls(table: AnnData) -> list[str]:
    """A note where the table counts control probes that its matrix no longer has."""
    if "control_probe_counts" not in table.obs.columns or genes_named(table, "NegControl").any():
        return []
    return ["the matrix lacks the control probes that measure background (read it with gex_only=False to keep them)"]
