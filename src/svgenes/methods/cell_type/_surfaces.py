"""Regressions in which each cell type has a surface of its own: the columns are weight x basis function."""

from collections.abc import Callable

import numpy as np

from svgenes._space.splines import patches
from svgenes._types import FloatArray


class Surfaces:
    """Sums over spots for such a regression, taken patch by patch so that their cost hardly grows with the basis.

    Coefficients are ordered by type and then by basis function, of which the first is the constant.
    """

    def __init__(
        self, weights: FloatArray, points: FloatArray, basis_at: Callable[[FloatArray], FloatArray], n_patches: int
    ) -> None:
        self.patch, centres = patches(points, n_patches)
        self.basis = np.c_[np.ones(len(centres)), basis_at(centres)]
        self.n_types, self.n_functions = weights.shape[1], self.basis.shape[1]

        sizes = np.bincount(self.patch)
        slots = np.arange(sizes.max())
        filled = slots < sizes[:, None]
        positions = np.where(filled, (np.cumsum(sizes) - sizes)[:, None] + slots, 0)
        #: Patches x slots, and patches x types x slots; a slot that is not filled has no weight.
        self._spots = np.argsort(self.patch, kind="stable")[positions]
        self._weights = np.ascontiguousarray((weights[self._spots] * filled[..., None]).mT)
        self._weight_products, self._type_pair = _pairs(self._weights)
        self._basis_products, self._function_pair = _pairs(self.basis)

        share = self._weights.sum(axis=2) / weights.sum(axis=0)
        centred = self.basis[:, 1:] - (share.T @ self.basis[:, 1:])[:, None]
        #: Types x functions x functions: the covariance of the non-constant functions over each type's cells.
        self.spread = (centred * share.T[..., None]).mT @ centred

    def patch_sums(self, values: FloatArray) -> FloatArray:
        """Genes x patches."""
        return (self._weights.sum(axis=1, keepdims=True) @ values.T[self._spots])[:, 0].T

    def by_type(self, values: FloatArray) -> FloatArray:
        """Patches x types: the sums of one value per spot, times each type's weight."""
        return np.vecdot(self._weights, values[self._spots][:, None])

    def scores(self, residual: FloatArray) -> FloatArray:
        """Genes x types x functions: the product of the residuals with each column."""
        return np.tensordot(self._weights @ residual.T[self._spots], self.basis, (0, 0)).transpose(1, 0, 2)

    def gram(self, values: FloatArray) -> FloatArray:
        """Genes x types x functions x types x functions: the columns' cross-products, weighted by ``values``."""
        by_patch = (self._weight_products @ values.T[self._spots]).reshape(len(self.basis), -1)
        packed = (by_patch.T @ self._basis_products).reshape(-1, len(values), self._basis_products.shape[1])
        place = self._type_pair[:, None, :, None] * packed.shape[2] + self._function_pair[:, None, :]
        return packed.transpose(1, 0, 2).reshape(len(values), -1).take(place, axis=1)


def _pairs(array: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The products of each unordered pair along the second axis, and the position of each pair among them."""
    first, second = np.triu_indices(array.shape[1])
    position = np.empty((array.shape[1],) * 2, np.intp)
    position[first, second] = position[second, first] = np.arange(len(first))
    return array.take(first, axis=1) * array.take(second, axis=1), position
