"""Vecchia's nearest-neighbour likelihood with an exponential kernel, for many genes and covariances at once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.blocks import kernel_arrays
from svgenes._types import Block, FloatArray, IntArray

_SPOTS_PER_CALL = 10_000


class Whitening(NamedTuple):
    """The inverse Cholesky factors of several covariances, which share their pattern of non-zeros."""

    #: Spots x (1 + k): each spot and then its neighbours, padded with -1.
    members: IntArray
    #: Spots x members x covariances.
    weights: FloatArray

    @classmethod
    def of(cls, coords: FloatArray, neighbors: IntArray, ratios: FloatArray) -> "Whitening":
        """Of ``I + ratio * exp(-d)``, for coordinates in lengths and spots x k from ``earlier_neighbors``."""
        members = np.c_[np.arange(len(coords)), neighbors]
        weights = np.zeros((*members.shape, len(ratios)))
        for start in range(0, len(coords), _SPOTS_PER_CALL):
            stop_if_interrupted()
            _solve(coords, members[start : start + _SPOTS_PER_CALL], ratios, weights[start:])
        return cls(members, weights)

    @classmethod
    def joined(cls, parts: "list[Whitening]") -> "Whitening":
        """The covariances of all parts, one after another."""
        return cls(parts[0].members, np.concatenate([part.weights for part in parts], axis=2))


@dataclass(frozen=True, eq=False)
class NeighborModel:
    """``y ~ N(design @ b, noise * C)`` for each covariance C of a whitening, with b and the noise at their best."""

    whitening: Whitening
    log_determinant: FloatArray
    #: Spots x (covariances x columns): the design times the inverse covariance, made orthonormal under that.
    weighted_design: FloatArray

    @classmethod
    def of(cls, whitening: Whitening, design: FloatArray) -> "NeighborModel":
        """Take spots x columns."""
        members, weights = whitening
        weighted = np.stack([_precision_times(members, weights, np.ascontiguousarray(each)) for each in design.T], 2)
        roots = np.linalg.inv(np.linalg.cholesky(np.tensordot(design, weighted, (0, 0)).swapaxes(0, 1)))
        weighted = np.einsum("cab,icb->ica", roots, weighted).reshape(len(design), -1)
        return cls(whitening, -2 * np.log(weights[:, 0]).sum(axis=0), weighted)

    def log_likelihood_ratios(self, values: Block, squares: FloatArray) -> FloatArray:
        """Genes x covariances, against the ordinary regression, whose residuals have these sums of squares."""
        by_spot, (members, weights) = kernel_arrays(values.tocsr()), self.whitening
        residual = np.zeros((values.shape[1], weights.shape[2]))
        for start in range(0, len(members), _SPOTS_PER_CALL):
            stop_if_interrupted()
            _add_whitened_squares(*by_spot, members[start : start + _SPOTS_PER_CALL], weights[start:], residual)
        residual -= ((values.T @ self.weighted_design).reshape(*residual.shape, -1) ** 2).sum(axis=2)
        return -(len(members) * np.log(residual / squares[:, None]) + self.log_determinant) / 2


@kernel
def _solve(coords: FloatArray, members: IntArray, ratios: FloatArray, weights: FloatArray) -> None:
    n_ratios, most = len(ratios), members.shape[1]
    factor, inverse = np.empty((most, most, n_ratios)), np.empty((most, n_ratios))
    for spot in range(len(members)):
        last = 0
        while last < most - 1 and members[spot, last + 1] >= 0:
            last += 1
        # Cholesky's factor of the covariance of the members, the spot itself last, for all ratios side by side.
        for i in range(last + 1):
            for j in range(i + 1):
                squared = 0.0
                for axis in range(coords.shape[1]):
                    squared += (coords[members[spot, last - i], axis] - coords[members[spot, last - j], axis]) ** 2
                correlation = np.exp(-min(np.sqrt(squared), 50.0))
                for r in range(n_ratios):
                    total = ratios[r] * correlation
                    for k in range(j):
                        total -= factor[i, k, r] * factor[j, k, r]
                    if i == j:
                        inverse[i, r] = 1 / np.sqrt(total + 1)
                    else:
                        factor[i, j, r] = total * inverse[j, r]
        # The last row of its inverse whitens the spot.
        for j in range(last, -1, -1):
            for r in range(n_ratios):
                total = 1.0 if j == last else 0.0
                for i in range(j + 1, last + 1):
                    total -= weights[spot, last - i, r] * factor[i, j, r]
                weights[spot, last - j, r] = total * inverse[j, r]


@kernel
def _precision_times(members: IntArray, weights: FloatArray, values: FloatArray) -> FloatArray:
    """Spots x covariances."""
    n_covariances = weights.shape[2]
    product, whitened = np.zeros((len(members), n_covariances)), np.zeros(n_covariances)
    for spot in range(len(members)):
        for c in range(n_covariances):
            whitened[c] = 0
        for j in range(members.shape[1]):  # Padding has no weight.
            for c in range(n_covariances):
                whitened[c] += weights[spot, j, c] * values[members[spot, j]]
        for j in range(members.shape[1]):
            for c in range(n_covariances):
                product[members[spot, j], c] += weights[spot, j, c] * whitened[c]
    return product


@kernel
def _add_whitened_squares(
    starts: IntArray, genes: IntArray, values: FloatArray, members: IntArray, weights: FloatArray, squares: FloatArray
) -> None:
    """At each spot, only the genes that one of its members has take any work."""
    n_genes, n_covariances = squares.shape
    whitened = np.zeros(squares.shape)
    present, seen_at = np.empty(n_genes + 1, np.uint32), np.full(n_genes, -1)
    for spot in range(len(members)):
        n_present = 0
        for j in range(members.shape[1]):
            if members[spot, j] < 0:
                break
            for entry in range(starts[members[spot, j]], starts[members[spot, j] + 1]):
                gene, value = genes[entry], values[entry]
                present[n_present] = gene
                n_present += seen_at[gene] != spot
                seen_at[gene] = spot
                for c in range(n_covariances):
                    whitened[gene, c] += value * weights[spot, j, c]
        for gene in present[:n_present]:
            for c in range(n_covariances):
                squares[gene, c] += whitened[gene, c] * whitened[gene, c]
                whitened[gene, c] = 0
