"""Fitted surfaces as they are stored."""

from collections.abc import Iterator

import numpy as np

from svgenes._types import BoolArray, FloatArray
from svgenes.methods._fits import Rows
from svgenes.methods.cell_type._regression import NullFit

#: Where a type has less of a spot, its surface is a guess.
_LEAST_WEIGHT = 0.1


def surface_rows(fit: NullFit, coefficients: FloatArray, has_fit: BoolArray) -> Iterator[Rows]:
    """One gene's surfaces in a mixture, from types x non-constant functions, each about its mean over the type."""
    mixture = fit.mixture
    at_patches = coefficients @ mixture.surfaces.basis[:, 1:].T / np.log(2)
    for type_, weight, surface, counts in zip(mixture.types, mixture.weights.T, at_patches, fit.type_counts[0]):
        if has_fit[type_] and counts >= 10:
            present = weight >= min(_LEAST_WEIGHT, weight.max() / 2)
            values = surface[mixture.surfaces.patch[present]]
            values -= np.average(values, weights=weight[present])
            yield {
                "group": type_,
                "spot": mixture.spots[present],
                "quantity": "log2 fold change",
                "value": values,
            }
