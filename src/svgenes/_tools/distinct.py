"""Choosing a few strong genes whose patterns differ."""

from collections.abc import Iterable

import numpy as np

from svgenes._tools.modules import Patches
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods import Section

# Strength counts for little beside novelty: the gene ranked 300th weighs half as much as the first.
_RANK_POWER, _RANK_OFFSET, _VARIANCE_POWER = 0.2, 10, 0.15
_STANDARD_ERRORS = 1.5


def shared_variance(parts: Iterable[tuple[Section, Block]]) -> tuple[FloatArray, FloatArray]:
    """The covariance of the genes' patterns over all sections, and the standard error of its diagonal.

    One half of each patch is multiplied with the other, so noise adds nothing on average.
    """
    products: FloatArray = np.zeros(())
    squares: FloatArray = np.zeros(())
    for section, block in parts:
        first, second = np.moveaxis(Patches.of(section).profiles(block), 1, 0)
        products = products + first @ second.T
        squares = squares + ((first * second).astype(float) ** 2).sum(axis=1)
    return (products + products.T) / 2, np.sqrt(squares)


def curve_variance(curves: FloatArray, errors: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The same for smoothed curves, from conditions x genes x bins, in units of their noise before smoothing."""
    known = ~np.isnan(curves)
    levels = np.nansum(curves, axis=2, keepdims=True) / np.maximum(known.sum(axis=2, keepdims=True), 1)
    noise = np.sqrt(np.maximum(np.nansum(errors**2, axis=(0, 2)), 1e-300))
    centred = np.hstack(list(np.where(known, curves - levels, 0))) / noise[:, None]
    return centred @ centred.T, np.full(len(noise), 0.25)


def distinct_first(covariance: FloatArray, error: FloatArray, n_genes: int, *, same_unit: bool) -> IntArray:
    """Of genes in order of rank, take the first, and then each time the strongest that is unlike all those taken."""
    variance = np.maximum(np.maximum(np.diag(covariance), error), np.finfo(float).tiny)
    doubt = np.where(error > 0, _STANDARD_ERRORS * error / variance, 1)
    strength = (np.arange(len(variance)) + _RANK_OFFSET) ** -_RANK_POWER
    if same_unit:
        strength *= variance**_VARIANCE_POWER
    taken, likeness = [0], np.zeros(len(variance))
    while len(taken) < min(n_genes, len(variance)):
        likeness = np.maximum(likeness, covariance[taken[-1]] / np.sqrt(variance) / np.sqrt(variance[taken[-1]]))
        # A weak gene looks new by its noise alone. Once no gene is surely new, the strong ones come back.
        gain = strength * (np.maximum(1 - likeness - doubt, 0) + 0.1 * np.maximum(1 - likeness, 0.2))
        gain[taken] = -1
        taken.append(int(gain.argmax()))
    return np.array(taken)
