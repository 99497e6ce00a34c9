"""``within=`` on labels that are cell types, whose cells pick up the molecules of their neighbours."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from svgenes._call.call import Call
from svgenes._call.request import Request
from svgenes._read.annotations import read_array_positions
from svgenes._read.layout import Spots
from svgenes._results.run import Result
from svgenes._space.representatives import thinned
from svgenes.methods.multiscale.cell_type import MultiscaleCellType
from svgenes.methods.multiscale.overall import Multiscale

_N_NEIGHBORS = 10
#: A spot is a stray if at most this many of its neighbours have its label. Along a region's border, half of them do.
_FEW_ALIKE = 2
#: Labels are cell types if this share of the spots are strays.
_MANY_STRAYS = 0.02
#: Fewer spots than this are an early array's, where a thin layer is one spot wide.
_LEAST_CELLS = 500
_NOTE = "the labels mingle like cell types, so neighbours' molecules are allowed for"


def as_cell_types(call: Call, request: Request) -> tuple[Call, Request]:
    """The default method's cell-type test in place of ``within`` labels that mingle; else the arguments."""
    spots, method = call.spots, request.method
    if spots.within is None or type(method) is not Multiscale or not _mingle(spots):
        return call, request
    selection = replace(spots.selection, within=None, cell_type_key=spots.selection.within)
    typed = replace(spots, selection=selection, within=None, cell_types=spots.within, notes=(*spots.notes, _NOTE))
    return call.on(typed), replace(request, method=MultiscaleCellType(**method.options), selection=selection)


def as_asked(call: Call) -> dict[str, str | None]:
    """The labels' arguments as the user gave them, to be recorded whatever ``as_cell_types`` made of them."""
    return {name: call.params[name] for name in ("within", "cell_type_key")}


def run_within(call: Call, request: Request) -> Result:
    """Like ``call.test``, but through ``as_cell_types``."""
    inner, asked = as_cell_types(call, request)
    result = inner.test(asked)
    result.params |= as_asked(call)
    return result


def _mingle(spots: Spots) -> bool:
    """Whether the labels are scattered among each other. Those of an array's spots are never single cells'."""
    assert spots.within is not None
    rows = np.flatnonzero(spots.used)
    if spots.libraries is not None:
        rows = max(spots.libraries.split(rows).values(), key=len)
    if len(rows) < _LEAST_CELLS or read_array_positions(spots.table) is not None:
        return False
    asked = thinned(rows, 5000)
    near = KDTree(spots.coords[rows], balanced_tree=False).query(spots.coords[asked], _N_NEIGHBORS + 1)[1]
    labels = spots.within.codes[asked]
    is_stray = (spots.within.codes[rows[near]] == labels[:, None]).sum(axis=1) - 1 <= _FEW_ALIKE
    # Regions often come with one label for stray cells, so the label with the most is set aside.
    strays = np.bincount(labels, is_stray)
    return bool(strays.sum() - strays.max() * (len(strays) > 2) >= _MANY_STRAYS * len(labels))
