"""Spots that the object itself shows to be no part of the tissue."""

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import column
from svgenes._read.vocabulary import squeezed
from svgenes._space.overlay import overlap
from svgenes._space.pieces import Clumps, sampled
from svgenes._types import BoolArray, FloatArray, IntArray

_FLAGS = {"intissue", "ontissue", "isintissue", "isontissue", "istissue", "undertissue", "overtissue", "tissuecovered"}
_NO = {"0", "0.0", "false", "f", "no", "n", "out", "off", "outside", "background"}
_YES = {"1", "1.0", "true", "t", "yes", "y", "in", "on", "inside", "tissue"}


def off_tissue(table: AnnData, coords: FloatArray, placed: BoolArray) -> tuple[str, BoolArray] | None:
    """The column that says which spots lie under the tissue, and the spots that do not."""
    for name in table.obs.columns:
        if squeezed(name) not in {*_FLAGS, "tissue"}:
            continue
        codes, values = pd.factorize(column(table, name, name))
        answers = [str(value).strip().lower() for value in values]
        if not set(answers) <= _NO | _YES | {"nan", ""} or not _NO & set(answers):
            continue
        is_off = np.array([*(answer in _NO for answer in answers), False])[codes]
        if squeezed(name) in _FLAGS or not _numbers_two_tissues(coords[placed], is_off[placed].astype(int)):
            return name, is_off
    return None


def _numbers_two_tissues(coords: FloatArray, flags: IntArray) -> bool:
    """Seurat calls its flag "tissue", but so may someone who joins two tissues, one after the other."""
    return np.count_nonzero(np.diff(flags)) == 1 and overlap(coords, flags) or Clumps(coords).separate(flags)


def without_position(coords: FloatArray) -> BoolArray:
    """The spots whose position is missing, or is a placeholder such as (0, 0) or -999999."""
    x, y = coords[:, 0], coords[:, 1]
    unplaced = ~np.logical_and.reduce([np.isfinite(axis) for axis in coords.T])
    sample = sampled(len(coords), 2000)
    if len(sample := sample[~unplaced[sample]]) < 30:
        return unplaced
    for axis in (x, y):
        unplaced |= _far_out(axis, axis[sample], unplaced)
    values, counts = np.unique(x[(x == y) & ~unplaced], return_counts=True)
    for value in {
        *values[(values == 0) | (values == -1)],
        *values[(counts == counts.max(initial=0)) & (counts > 4)][:1],
    }:
        here = (x == value) & (y == value)
        others = ~(unplaced | here)
        if others.sum() >= 20 and _is_placeholder(coords[others, :2] - value, int(here.sum())):
            unplaced |= here
    return unplaced


def _far_out(axis: FloatArray, sample: FloatArray, unplaced: BoolArray) -> BoolArray:
    """Values several tissue widths away that are too few to be another section."""
    # Distinct values, so that a placeholder counts once however many spots have it.
    low, high = np.quantile(np.unique(sample), [0.1, 0.9], method="nearest")
    found = np.zeros(len(axis), bool)
    for beyond in (axis < low - 4 * (high - low), axis > high + 4 * (high - low)) if high > low else ():
        rows = np.flatnonzero(beyond & ~unplaced)
        if len(rows) < 10 or len(np.unique(axis[rows])) < 5:
            found[rows] = True
    return found


def _is_placeholder(offsets: FloatArray, n_here: int) -> bool:
    """Whether a position lies alone, or holds many more spots than those around it, which are at these offsets."""
    distances = np.hypot(*offsets.T)
    nearest = np.argpartition(distances, min(200, len(distances) - 1))[:200]
    places, counts = np.unique(offsets[nearest], axis=0, return_counts=True)
    away = np.sort(np.hypot(*places.T))[:20]
    return bool((len(away) == 20 and away[0] > 0.75 * away[-1]) or n_here > max(4, 3 * int(counts.max())))
