"""Regressions in which each cell type has a surface of its own: the columns are weight x basis function."""

from collections.abc import Callable

import numpy as np

from svgenes._space.splines import patches
from svgenes._stats.design import Design
from svgenes._types import FloatArray


class Surfaces:
    """Sums over spots for such a regression, taken patch by patch so that their cost hardly grows with the basis.

    Coefficients are ordered by type and then by basis function, of which the first is the constant.
    """

    def __init__(
        self,
        weights: FloatArray,
        points: FloatArray,
        basis_at: Callable[[FloatArray], FloatArray],
        n_patches: int,
        n_products: int | None = None,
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
        first, second = np.triu_indices(self.n_types)
        self._weight_products = self._weights.take(first, axis=1) * self._weights.take(second, axis=1)
        self._type_pair = np.empty((self.n_types, self.n_types), np.intp)
        self._type_pair[first, second] = self._type_pair[second, first] = np.arange(len(first))
        self.design = Design(self.basis, n_products)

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
        by_pair = self.design.gram(by_patch.T).reshape(-1, len(values), self.n_functions, self.n_functions)
        gram = np.empty((len(values), *2 * (self.n_types, self.n_functions)))
        for type_, pairs in enumerate(self._type_pair):
            gram[:, type_] = by_pair[pairs].transpose(1, 2, 0, 3)
        return gram
