"""Sources of foreign molecules that have no label: cells that were left out of the table, or lumped with others.

Their marks are many genes that the labelled types hardly express, and that rise together in several types. They do so
cell by cell, as only cells that touch the source pick them up; a programme that the surroundings induce is smoother.
"""

from dataclasses import dataclass

import numpy as np

from svgenes._types import BoolArray, FloatArray, IntArray
from svgenes.methods.cell_type._census import Census
from svgenes.methods.cell_type._unmixing import Unmixing

_MAX_TRIES = 8
_LEAST_GENES = 5
_LEAST_PATCHES = 12
#: A gene belongs to a set if it has this share of the largest loading.
_MEMBERSHIP = 0.35
_LEAST_Z = 4
#: Marks count as faint below this multiple of the mean gene's level, and are no marks above the second.
_FAINT, _ABUNDANT = 0.4, 2.0
#: The least covariance in which neighbouring cells differ, over that between patches: for faint marks, and for others.
_PATCHY, _VERY_PATCHY = 0.15, 1.0
#: The least correlation between two marks that are not faint.
_TIGHT = 0.06
#: A type that holds this many times the usual level of the marks has their source among its cells.
_HOME_RATIO = 3
#: The weights of a cell's nearest neighbours, and the correlation with one type among them that shows induction.
_NEARNESS, _INDUCED = 1 / np.arange(1, 7), 0.3


@dataclass(frozen=True, eq=False)
class HiddenSource:
    """One such source, in units of the standard deviation of its marks' share of a patch."""

    #: Two halves of the types x patches: the weights that give a gene's slope on the source.
    slopes: FloatArray
    #: Per type: whether it only receives from the source, and how much per molecule.
    receives: BoolArray
    amounts: FloatArray

    def level(self, patch_counts: FloatArray) -> FloatArray:
        """Per gene, what a unit adds to a molecule. What only one half shows is some type's own response."""
        first, second = self.slopes @ patch_counts
        return np.median([first, second, np.zeros_like(first)], axis=0)


def hidden_sources(
    census: Census, unmixings: dict[int, Unmixing], observed: FloatArray, neighbor_types: dict[int, IntArray]
) -> list[HiddenSource]:
    """Search what the ``unmixings`` leave. ``observed`` holds genes x types of counts per molecule."""
    spans, totals = census.patches.spans, census.patch_totals + 1e-12
    excess = {type_: own.residuals(census.patch_counts[spans[type_]]) for type_, own in unmixings.items()}
    types = sorted(excess, key=lambda type_: -len(excess[type_]))
    if sum(len(excess[type_]) for type_ in types[1::2]) < _LEAST_PATCHES:
        return []
    patches = {type_: excess[type_] / np.sqrt(totals[spans[type_], None]) for type_ in types}
    # What two halves of the types have in common cannot be one type's programme.
    common = np.minimum(*(_clear_correlation([patches[type_] for type_ in types[half::2]]) for half in range(2)))
    found = []
    for _ in range(_MAX_TRIES):
        if not len(marks := _tightest_set(common)):
            break
        common[marks], common[:, marks] = 0, 0
        levels = observed[marks].mean(axis=0) / (observed.mean(axis=0) + 1e-300)
        usual = np.median(levels[types]) if len(types) > 2 else levels[types].min()
        receivers = [type_ for type_ in types if levels[type_] <= _HOME_RATIO * usual]
        is_possible = len(marks) >= _LEAST_GENES and usual < _ABUNDANT and len(receivers) > 1
        if not is_possible:
            continue
        cells = {type_: _by_cell(census, type_, unmixings[type_], marks) for type_ in receivers}
        if _is_patchy(census, cells, patches, marks, usual) and not _follows_a_label(cells, neighbor_types):
            shares = {type_: excess[type_][:, marks].sum(axis=1) / totals[spans[type_]] for type_ in receivers}
            found.append(_source(census, shares, marks, observed))
    return found


def _clear_correlation(parts: list[FloatArray]) -> FloatArray:
    """Genes x genes: the correlations within types, where they are clearly positive."""
    values = np.vstack([own / np.sqrt((own**2).mean(axis=0) + 1e-12) for own in parts]).astype(np.float32)
    correlation = values.T @ values / len(values)
    np.fill_diagonal(correlation, 0)
    return np.where(correlation > 2.5 / np.sqrt(len(values)), correlation, 0)


def _tightest_set(correlation: FloatArray) -> IntArray:
    loading = correlation[correlation.sum(axis=1).argmax()]
    for _ in range(10):
        loading = correlation @ loading + loading
        loading = np.where(loading > _MEMBERSHIP * loading.max(), loading / (loading.max() or 1), 0)
    return np.flatnonzero(loading)


def _by_cell(census: Census, type_: int, unmixing: Unmixing, marks: IntArray) -> FloatArray:
    """The type's sampled cells x marks: residuals over the root of the cell's total."""
    counts, totals = census.sample_counts[type_], census.totals[census.sample[type_]]
    residuals = counts[:, marks] - counts @ unmixing.estimator.astype(np.float32) @ unmixing.basis[marks].T
    return residuals / np.sqrt(totals + totals.mean() / 4)[:, None]


def _follows_a_label(cells: dict[int, FloatArray], neighbor_types: dict[int, IntArray]) -> bool:
    """Whether the marks rise beside one labelled type. As it does not express them, it induces them."""
    score = np.concatenate([own.sum(axis=1) / own.sum(axis=1).std() for own in cells.values()])
    for type_ in np.unique(np.concatenate([neighbor_types[own][:, 0] for own in cells])):
        nearness = [(neighbor_types[own][:, : len(_NEARNESS)] == type_) @ _NEARNESS for own in cells]
        centred = np.concatenate([own - own.mean() for own in nearness])
        if score @ centred > _INDUCED * np.linalg.norm(score) * np.linalg.norm(centred):
            return True
    return False


def _is_patchy(
    census: Census, residuals: dict[int, FloatArray], patches: dict[int, FloatArray], marks: IntArray, level: float
) -> bool:
    """Whether the marks also rise together from one cell to the next."""
    steps, smooth = [], 0.0
    for type_, cells in residuals.items():
        unit = np.sqrt((cells**2).mean(axis=0) + (cells**2).mean() / 20 + 1e-300)
        steps.append(_products((cells[0::2] - cells[1::2]) / unit) / 2)
        smooth += len(steps[-1]) * _products(patches[type_][:, marks] / unit).sum() / len(census.cells[type_])
    rough = np.concatenate(steps)
    least = _PATCHY * smooth
    if level > _FAINT:
        least = max(_VERY_PATCHY * smooth, _TIGHT * len(rough) * len(marks) * (len(marks) - 1))
    return bool(rough.sum() > max(least, _LEAST_Z * rough.std() * np.sqrt(len(rough))))


def _products(values: FloatArray) -> FloatArray:
    """Per row, the sum of the products of different columns."""
    return values.sum(axis=1) ** 2 - np.vecdot(values, values)


def _source(census: Census, shares: dict[int, FloatArray], marks: IntArray, observed: FloatArray) -> HiddenSource:
    """From the marks' excess share of each patch of the receiving types."""
    spans, totals = census.patches.spans, census.patch_totals
    slopes = np.zeros((2, len(totals)))
    for number, (type_, share) in enumerate(shares.items()):
        slopes[number % 2, spans[type_]] = share
    squares = slopes**2 @ totals + 1e-300
    unit = np.sqrt(squares.sum() / sum(totals[spans[type_]].sum() for type_ in shares))
    source = HiddenSource(
        slopes * unit / squares[:, None], np.isin(range(len(spans)), list(shares)), np.zeros(len(spans))
    )
    added = np.maximum(source.level(census.patch_counts[:, marks]), 1e-12)
    for type_, share in shares.items():
        # No more than the emptiest patches lack, nor than there is of the marks.
        lacking = max(-np.quantile(share, 0.05) / unit, 0)
        source.amounts[type_] = min(lacking, np.quantile(observed[marks, type_] / added, 0.25))
    return source
