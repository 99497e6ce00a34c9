"""Restricting a tool or a figure to the cells of one type."""

from dataclasses import replace

import numpy as np

from svgenes._checks import require_choice
from svgenes._read.layout import Spots, read_layout
from svgenes._read.selection import Data, Selection


def read_spots(data: Data, selection: Selection) -> Spots:
    """The selected spots; with ``cell_type``, those of that type, or under proportions those where it is commonest."""
    if selection.cell_type is None:
        return read_layout(data, selection)
    if selection.cell_type_key is None:
        raise ValueError(f"cell_type={selection.cell_type!r} needs cell_type_key, which says where the types are.")
    spots, name = read_layout(data, selection), str(selection.cell_type)
    require_choice("cell_type", name, spots.groups)
    main = spots.cell_types.codes if spots.cell_types is not None else np.asarray(spots.mixtures).argmax(axis=1)
    used = spots.used & (main == spots.groups.index(name))
    if not used.any():
        raise ValueError(f"{name!r} is the main cell type of none of the selected spots.")
    labels = spots.within or spots.domains
    return replace(
        spots, used=used, cell_types=None, mixtures=None, untyped=None, groups=labels.names if labels else ()
    )
