"""Belayer's line in each layer, at a cost that grows only with the non-zero counts.

What a spot without counts adds to a sum is a smooth function of its place in the layer, or of its depth. Each such sum
over spots is therefore one over a few Chebyshev nodes.
"""

from dataclasses import dataclass

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._stats.blocks import entry_owners, gene_sums, kernel_arrays
from svgenes._stats.design import Design
from svgenes._stats.glm import DISPERSION_BOUNDS, fit_glm
from svgenes._stats.score_tests import one_step
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods.domain._grouped_counts import depth_nodes, interpolation

#: Enough for a rate that changes by a factor of e^100 within a layer.
_N_NODES = 64
#: The precision of a weak prior, which keeps the line finite in a layer that lacks the gene.
_RIDGE = 0.01
_POWERS = np.arange(3)


@dataclass(frozen=True, eq=False)
class Lines:
    """Coefficients are each layer's level and then its slope. Moments are genes x 3 x layers: sums times place^k."""

    layers: IntArray
    #: From -1/2 to 1/2 within each layer.
    place: FloatArray
    exposure: FloatArray
    #: The places of the nodes; and 3 x layers x nodes, their weights in sums over spots times exposure^k.
    places: FloatArray
    place_weights: FloatArray
    #: With a row for each layer and node.
    design: Design
    #: The exposures of other nodes; and nodes x 3 x layers, their weights in moments.
    exposures: FloatArray
    exposure_weights: FloatArray

    @classmethod
    def of(cls, layers: IntArray, place: FloatArray, exposure: FloatArray) -> "Lines":
        """Take each spot's layer, place and sequencing depth."""
        exposures, to_exposures = depth_nodes(exposure)
        by_place, by_exposure = [], []
        for layer in range(layers.max() + 1):
            own = np.flatnonzero(layers == layer)
            nodes, to_places = interpolation(2 * place[own], _N_NODES)
            by_place.append(np.vander(exposure[own], 3, increasing=True).T @ to_places)
            by_exposure.append(to_exposures[own].T @ np.vander(place[own], 3, increasing=True))
        each = np.eye(len(by_place))
        design = Design(np.c_[np.kron(each, np.ones((_N_NODES, 1))), np.kron(each, nodes[:, None] / 2)])
        return cls(layers, place, exposure, nodes / 2, np.stack(by_place, 1), design, exposures, np.dstack(by_exposure))

    def moments(self, block: Block, values: FloatArray) -> FloatArray:
        """Of values that are laid out like the non-zeros."""
        found = np.zeros((block.shape[1], 3, self.place_weights.shape[1]))
        _add_moments(*kernel_arrays(block)[:2], np.require(values, float, "W"), self.layers, self.place, found)
        return found

    def fit(self, block: Block, counts: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """From the counts' moments: the Poisson coefficients, their variances, and the rate's relative spread."""
        n_genes, _, n_layers = counts.shape
        # The likelihood sees two moments of the counts, so the outer nodes can hold them all.
        at_nodes, tilt = np.zeros((n_genes, n_layers, _N_NODES)), counts[:, 1] / self.places[-1]
        at_nodes[..., 0], at_nodes[..., -1] = (counts[:, 0] - tilt) / 2, (counts[:, 0] + tilt) / 2
        spots, exposure, squared_exposure = self.place_weights
        coefficients = fit_glm(at_nodes.reshape(n_genes, -1), self.design, exposure.ravel(), ridge=_RIDGE).coefficients
        rate = np.exp(coefficients @ self.design.matrix.T).reshape(at_nodes.shape)

        genes, own = entry_owners(block), self.layers[block.indices]
        log_rate = coefficients[genes, own] + coefficients[genes, n_layers + own] * self.place[block.indices]
        means = self.exposure[block.indices] * np.exp(log_rate)
        powers = self.places ** _POWERS[:, None]
        information = powers @ (rate * exposure).mT
        squares = powers @ (rate**2 * squared_exposure).mT + self.moments(block, block.data * (block.data - 2 * means))
        variance = self._variance(squares, information, 2 * n_layers)
        covariance = one_step(coefficients, gram(information), gram(variance), _RIDGE)[1]

        mean = np.tensordot(rate, spots) / len(self.place)
        spread = np.tensordot((rate - mean[:, None, None]) ** 2, spots) / len(self.place)
        return coefficients, np.diagonal(covariance, axis1=1, axis2=2), np.sqrt(np.maximum(spread, 0)) / mean

    def scores_at_constant_rate(self, block: Block) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The moments of ``spot_scores``' residual, information and variance, at the ``moment_dispersion``."""
        genes, rate = entry_owners(block), gene_sums(block) / self.exposure.sum()
        at_nodes, at_counts = rate[:, None] * self.exposures, rate[genes] * self.exposure[block.indices]
        # What a count adds to the squared residual of a zero.
        added, spots = block.data * (block.data - 2 * at_counts), self.exposure_weights[:, 0].sum(axis=1)
        node_shrink, shrink = np.ones(at_nodes.shape), np.ones(block.nnz)
        for _ in range(2):
            weights = spots * node_shrink**2 * at_nodes
            excess = np.vecdot(weights, at_nodes - 1) + gene_sums(block, shrink**2 * added)
            dispersion = np.clip(excess / np.vecdot(weights, at_nodes), *DISPERSION_BOUNDS)
            node_shrink, shrink = 1 / (1 + dispersion[:, None] * at_nodes), 1 / (1 + dispersion[genes] * at_counts)
        information, squares = (np.tensordot((at_nodes * node_shrink) ** k, self.exposure_weights, 1) for k in (1, 2))
        variance = self._variance(squares + self.moments(block, shrink**2 * added), information, 1)
        return self.moments(block, shrink * block.data) - information, information, variance

    def _variance(self, squares: FloatArray, information: FloatArray, n_fitted: int) -> FloatArray:
        """Half the squared residuals and half the model's variance, as in ``spot_scores``."""
        half = 0.5 * len(self.place) / max(len(self.place) - n_fitted, 1) * squares
        return half + (half[:, 0].sum(axis=1) / information[:, 0].sum(axis=1))[:, None, None] * information


def gram(moments: FloatArray) -> FloatArray:
    """Genes x coefficients x coefficients: the weighted cross-products of the design."""
    level, mixed, slope = moments.swapaxes(0, 1)[..., None] * np.eye(moments.shape[2])
    return np.block([[level, mixed], [mixed, slope]])


@kernel
def _add_moments(
    starts: IntArray, spots: IntArray, values: FloatArray, layers: IntArray, place: FloatArray, found: FloatArray
) -> None:
    for gene in range(len(found)):
        for entry in range(starts[gene], starts[gene + 1]):
            spot, value = spots[entry], values[entry]
            for power in range(3):
                found[gene, power, layers[spot]] += value
                value *= place[spot]
