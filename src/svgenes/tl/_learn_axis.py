"""An axis learned from the expression itself."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from svgenes._call.call import Call
from svgenes._call.chosen_genes import usable_genes
from svgenes._call.pipeline import Tool, run_tool
from svgenes._model.questions import Question
from svgenes._read.axis import FOLD, HELD_OUT, N_FOLDS, folds_of
from svgenes._read.selection import Data, LibraryKey, Mask, Selection, ValueKind
from svgenes._read.study import Inputs
from svgenes._results.run import Result
from svgenes._runtime.messages import report
from svgenes._tools.chosen import ChosenGenes
from svgenes._tools.holdout import held_out
from svgenes._tools.learned_axis import Patched, learn
from svgenes._types import BoolArray, FloatArray, IntArray

_MOST_GENES = 3000
_LEAST_SPOTS = 60
_LEAST_AGREEMENT = 0.8


def learn_axis(
    data: Data,
    *,
    start: Any = None,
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
    n_jobs: int | None = None,
    copy: bool = False,
) -> "Data | None":
    """Learn the main axis along which expression changes across the tissue, such as the depth in a cortex.

    All sections share the one axis. :func:`gradients` recognises it, and tests no gene on counts that drew it.
    Arguments not listed are those of :func:`detect`. See :doc:`/gradients`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    start
        A mask, or polygons, of spots near the end that is to be 0. It only chooses between the two directions.
    mask_var
        The genes to learn from. Of more than 3,000, the most widely detected are used.
    key_added
        The name of the column and of the run; by default ``"axis"``.

    Returns
    -------
    None, or the copy. ``obs["axis"]`` runs from 0 to 1, and is the share of the spots that come earlier on the axis.
    ``obsm["axis_held_out"]`` and ``var["axis_fold"]`` hold what :func:`gradients` needs.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.learn_axis(adata)
    >>> float(adata.obs["axis"].max())
    1.0
    """
    selection = Selection.among(locals())
    return run_tool(LearnAxis(start), data, selection, key_added=key_added, n_jobs=n_jobs, copy=copy)


@dataclass(frozen=True, eq=False)
class LearnAxis(Tool):
    """Learns the axis from everything, and again from half the spots without each fold of the genes."""

    start: Any

    name = "learn_axis"
    question = Question("axis", "learned axis", "along which axis expression changes most")

    @property
    def default_key(self) -> str:
        return "axis"

    def compute(self, call: Call) -> Result:
        start = None if self.start is None else call.spots.mask(self.start, "start")
        inputs, folds = call.read(), folds_of(call.spots.table.var_names)
        genes = usable_genes(inputs)
        if len(np.unique(folds[genes])) < 2:
            raise ValueError(f"An axis cannot be learned from {len(genes)} genes; pass more in mask_var.")
        rows, drawing, whole, halves, genes = _patched(inputs, genes)
        call.advance(0.4)

        axes = np.full((len(call.spots.used), 1 + N_FOLDS), np.nan)
        axes[rows, 0] = _oriented(np.concatenate(learn(whole, np.arange(len(genes)))), start, rows)
        agreements = []
        for fold in range(N_FOLDS):
            axis = np.concatenate(learn(halves, np.flatnonzero(folds[genes] != fold)))
            agreements.append(np.corrcoef(axis, axes[rows, 0])[0, 1])
            axes[rows[~drawing], 1 + fold] = (axis if agreements[-1] > 0 else 1 - axis)[~drawing]
            call.advance(0.6 / N_FOLDS)
        if (agreement := float(np.abs(agreements).min())) < _LEAST_AGREEMENT:
            report(
                f"svgenes: the tissue has no one clear axis: learned from part of the data, it correlates with the "
                f"whole at only {agreement:.2f}. Narrow it down with mask_obs or mask_var."
            )
        stand_ins = pd.DataFrame(axes, columns=["axis", *(f"without_fold_{fold}" for fold in range(N_FOLDS))])
        params = {"agreement": agreement, "axis_title": "Learned axis (share of spots)"}
        obs, var = {call.key: axes[:, 0]}, {call.key + FOLD: folds}
        return Result({}, params, obs=obs, var=var, obsm={call.key + HELD_OUT: stand_ins})


def _patched(inputs: Inputs, genes: IntArray) -> tuple[IntArray, BoolArray, list[Patched], list[Patched], IntArray]:
    """The rows that get an axis, the half that draws the stand-ins, the sections from all and from those, the genes."""
    pieces = [piece for piece in inputs.pieces if len(np.unique(piece.section.coords[:1000], axis=0)) >= _LEAST_SPOTS]
    if not pieces:
        raise ValueError(f"An axis needs a section with at least {_LEAST_SPOTS} spots.")
    if len(genes) > _MOST_GENES:
        with max(pieces, key=lambda piece: piece.section.n_spots).open() as source:
            genes = np.sort(genes[np.argsort(-source.n_nonzero[genes], kind="stable")[:_MOST_GENES]])
    drawing, whole, halves = [], [], []
    for piece in pieces:
        chosen, section = ChosenGenes(piece.section, piece.open, genes), piece.section
        drawing.append(~held_out(section.coords))
        whole.append(Patched.of(chosen, np.ones(section.n_spots, bool)))
        halves.append(Patched.of(chosen, drawing[-1]))
    if not any(np.abs(section.residuals).max() > 1e-9 for section in halves):
        raise ValueError("The genes do not vary, so they draw no axis.")
    return np.concatenate([piece.section.rows for piece in pieces]), np.concatenate(drawing), whole, halves, genes


def _oriented(axis: FloatArray, start: BoolArray | None, rows: IntArray) -> FloatArray:
    if start is None:
        return axis if axis[: len(axis) // 2].mean() <= 0.5 else 1 - axis
    if not start[rows].any():
        raise ValueError("start selects none of the spots that the axis is learned on.")
    return axis if axis[start[rows]].mean() <= 0.5 else 1 - axis
