"""Penalised surfaces for several cell types, on top of one that they share, in a normal approximation.

Type ``k`` has the coefficients ``c_0 + c_k``. Each term has a ridge penalty of its own, written as the variance of a
prior and chosen by Mallows' criterion, which is generalised cross-validation with a known scale. Types come in
independent sets that meet only in the shared term, so no matrix is larger than a set.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from svgenes._stats.design import inverse_root
from svgenes._types import BoolArray, FloatArray

_MAX_UPDATES = 9
#: The first stride, the most by which one may exceed the last, and the longest move of a log variance.
_FIRST_STRIDE, _ACCELERATION, _LONGEST_MOVE = 2.0, 3, 3
#: A gene has converged once its last move is expected to change no term's effective degrees of freedom by more.
_TOLERANCE = 0.4
#: Of its starting value. A term with less variance has no effect, and its information would be lost to rounding.
_LEAST_VARIANCE = 1e-5


class Directions(NamedTuple):
    """For genes x terms, the eigenvectors of a term's information, with the other terms allowed for."""

    #: Largest first; zero where the data leave a direction open.
    values: FloatArray
    vectors: FloatArray
    #: The standardised score along each.
    z: FloatArray


@dataclass(frozen=True, eq=False)
class Terms:
    """The normal equations of the types' own terms, set after set, and last of the shared term."""

    #: Genes x coefficients.
    score: FloatArray
    #: The information: within each set's own terms, between all own terms and the shared one, and within that.
    own: list[FloatArray]
    cross: FloatArray
    shared: FloatArray

    @classmethod
    def of(cls, sets: Sequence[tuple[FloatArray, FloatArray, BoolArray]]) -> "Terms":
        """Take each set's score, its information, and which of its types have a term of their own.

        The score is genes x types x functions, and the information genes x types x functions x types x functions.
        """
        n_genes, _, size = sets[0][0].shape
        scores, own, cross, shared = [], [], [], np.zeros((n_genes, size, size))
        for score, information, has_term in sets:
            with_shared = information.sum(axis=3)
            shared += with_shared.sum(axis=1)
            if n_own := has_term.sum() * size:
                scores.append(score[:, has_term].reshape(n_genes, n_own))
                own.append(information.compress(has_term, 1).compress(has_term, 3).reshape(n_genes, n_own, n_own))
                cross.append(with_shared[:, has_term].reshape(n_genes, n_own, size))
        scores.append(np.hstack([score for score, _, _ in sets]).sum(axis=1))
        return cls(np.hstack(scores), own, np.hstack(cross), shared)

    def choose_variances(self) -> FloatArray:
        """Genes x terms: the variances that minimise the criterion."""
        n_genes, size, _ = self.shared.shape
        diagonal = np.hstack([np.diagonal(part, axis1=1, axis2=2) for part in (*self.own, self.shared)])
        variances = 10 / diagonal.reshape(n_genes, -1, size).sum(axis=2).clip(10)
        least = _LEAST_VARIANCE * variances

        terms, active, stride = self, np.arange(n_genes), np.full(variances.shape, _FIRST_STRIDE)
        last: tuple[FloatArray, FloatArray] | None = None
        for _ in range(_MAX_UPDATES):
            edf, gain = terms.criterion(variances[active])
            step = np.log(np.clip(gain, 0.1, 10))
            if last is not None:  # The secant's stride, where the steps shrink; otherwise a longer one.
                secant = last[1] / np.where(last[0] == step, np.inf, last[0] - step)
                stride = np.where(secant > 0, np.clip(secant, 0.5, _ACCELERATION * stride), _ACCELERATION * stride)
            factor = np.exp(np.clip(stride * step, -_LONGEST_MOVE, _LONGEST_MOVE))
            moved = np.clip(variances[active] * factor, least[active], 1e3)
            move, variances[active] = np.log(moved / variances[active]), moved
            moving = (np.abs(np.expm1(0.7 * move)) * edf * (1 - edf / size)).max(axis=1) > _TOLERANCE
            if not moving.any():
                break
            if not moving.all():
                own = [part[moving] for part in terms.own]
                terms = Terms(terms.score[moving], own, terms.cross[moving], terms.shared[moving])
            active, stride, last = active[moving], stride[moving], (step[moving], move[moving])
        return variances

    def criterion(self, variances: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Each term's effective degrees of freedom, and the gain from raising its variance.

        The gain is the fall in the residual sum of squares over the rise in twice the degrees of freedom: 1 at the
        optimum. With covariance C, penalty P and estimate b, these are the term's parts of b'CPb and tr(C - CPC).
        """
        size = self.shared.shape[1]
        penalty = np.repeat(1 / variances, size, axis=1)
        covariance = self._covariance(penalty)
        estimate = covariance.times(self.score)
        traces, squares = covariance.traces(1 / variances)
        benefit = (estimate * covariance.times(penalty * estimate)).reshape(*variances.shape, size).sum(axis=2)
        return size - traces / variances, benefit / (traces - squares).clip(1e-300)

    def estimate(self, variances: FloatArray) -> FloatArray:
        """Genes x terms x functions."""
        covariance = self._covariance(np.repeat(1 / variances, self.shared.shape[1], axis=1))
        return covariance.times(self.score).reshape(*variances.shape, -1)

    def directions(self, variances: FloatArray, which: slice = slice(None)) -> Directions:
        """Of ``which`` terms. A term's own variance makes no difference to it."""
        size = self.shared.shape[1]
        covariance = self._covariance(np.repeat(1 / variances, size, axis=1))
        estimate = covariance.times(self.score).reshape(*variances.shape, 1, size)[:, which]
        spread, vectors = np.linalg.eigh(covariance.by_term()[:, which])
        values = 1 / spread - 1 / variances[:, which, None]
        values = np.where(values > 1e-7 * values[..., :1].clip(1e-2), values, 0)
        z = (estimate @ vectors)[..., 0, :] / (spread * np.sqrt(np.where(values > 0, values, np.inf)))
        return Directions(values, vectors, z)

    def _covariance(self, penalty: FloatArray) -> "_Covariance":
        size, start, inverses = self.shared.shape[1], 0, []
        right, complement = np.empty((*penalty.shape, size)), _plus_diagonal(self.shared, penalty[:, -size:])
        right[:, -size:] = -np.eye(size)
        for own in self.own:
            part = slice(start, start := start + own.shape[1])
            root = inverse_root(_plus_diagonal(own, penalty[:, part]))
            inverses.append((part, root.mT @ root))
            whitened = root @ self.cross[:, part]
            complement -= whitened.mT @ whitened
            np.matmul(root.mT, whitened, out=right[:, part])
        return _Covariance(inverses, right @ inverse_root(complement).mT)


@dataclass(frozen=True, eq=False)
class _Covariance:
    """The inverse of the penalised information: each set's own inverse, plus ``shared @ shared'``."""

    inverses: list[tuple[slice, FloatArray]]
    shared: FloatArray

    def times(self, vector: FloatArray) -> FloatArray:
        product = self.shared @ (vector[:, None] @ self.shared).mT
        for part, inverse in self.inverses:
            product[:, part] += inverse @ vector[:, part, None]
        return product[..., 0]

    def traces(self, penalties: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Genes x terms, like the penalties P: the traces of each term's block of C and of C P C."""
        n_genes, n_terms, size = *penalties.shape, self.shared.shape[2]
        by_term = self.shared.reshape(n_genes, n_terms, size, size)
        grams = (by_term.mT @ by_term).reshape(n_genes, n_terms, -1)
        traces, squares = grams[..., :: size + 1].sum(axis=2), np.vecdot(grams, penalties[:, None] @ grams)
        for part, inverse in self.inverses:
            terms, own = slice(part.start // size, part.stop // size), self.shared[:, part]
            traces[:, terms] += np.diagonal(inverse, axis1=1, axis2=2).reshape(n_genes, -1, size).sum(axis=2)
            products = own @ own.mT
            products *= 2
            products += inverse
            products *= inverse
            by_row = products @ penalties[:, terms].repeat(size, axis=1)[..., None]
            squares[:, terms] += by_row.reshape(n_genes, -1, size).sum(axis=2)
        return traces, squares

    def by_term(self) -> FloatArray:
        """Genes x terms x functions x functions: the blocks on the diagonal."""
        n_genes, _, size = self.shared.shape
        shared = self.shared.reshape(n_genes, -1, size, size)
        blocks = shared @ shared.mT
        for part, inverse in self.inverses:
            by_type = inverse.reshape(n_genes, *2 * (inverse.shape[1] // size, size))
            blocks[:, part.start // size : part.stop // size] += np.einsum("gkakb->gkab", by_type)
        return blocks


def _plus_diagonal(matrices: FloatArray, diagonal: FloatArray) -> FloatArray:
    total = matrices.copy()
    np.einsum("gii->gi", total)[:] += diagonal
    return total
