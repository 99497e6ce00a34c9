"""SVCA's four variance components, for many genes on one grid of variance ratios.

The covariance is proportional to ``I + a F F' + b E + c Z F F' Z``, with ``Z = E - I``. F is a few principal
components of all genes. Every factorisation is shared, and a gene's own part of F is taken out by rank-one updates.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._stats.search import RatioGrid, value_at
from svgenes._stats.spectrum import Spectrum
from svgenes._types import BoolArray, FloatArray, IntArray

# The five vectors that a gene needs, as one of u, v and its values, and the power of Z that multiplies each.
_ROW, _POWER = np.array([0, 0, 1, 1, 2]), np.array([0, 1, 0, 1, 0])
#: Their unordered pairs, row by row of a lower triangle.
_FIRST, _SECOND = np.tril_indices(5)
_SIGNS = np.array([1, -1, 1])


class Targets(NamedTuple):
    """Genes to explain. Without a gene's own part, F becomes ``F - feature own'`` and F F' gains ``u u' - v v'``.

    Here ``v = F direction`` and ``u = norm feature - v``, where ``own = norm direction``.
    """

    #: Genes x components: the products with F of each gene's feature, and of the values to explain.
    feature_loadings: FloatArray
    loadings: FloatArray
    #: Per gene: feature x feature, feature x values and values x values.
    products: FloatArray
    direction: FloatArray
    norm: FloatArray

    def of_genes(self, genes: BoolArray) -> "Targets":
        return Targets(*(each[genes] for each in self))


class Fit(NamedTuple):
    """One row per gene."""

    #: Against the model without spatial terms.
    log_ratio: FloatArray
    #: The intrinsic, environmental and interaction variances, over that of the noise.
    variances: FloatArray


def _grid(eigenvalues: FloatArray, gower: float, n_points: int) -> RatioGrid:
    """From a barely detectable component to one with fifty times the variance of the noise."""
    norm = np.linalg.norm(eigenvalues)
    return RatioGrid.spanning(1.5 / norm, 50 / gower, n_points, norm**2 / eigenvalues.sum())


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """The term ``F F'``."""

    #: Spots x orthogonal components.
    features: FloatArray
    #: Their squared lengths, which are the eigenvalues of the genes' cross-products less ``floor``.
    sizes: FloatArray
    floor: float
    grid: RatioGrid

    @classmethod
    def of(cls, vectors: FloatArray, sizes: FloatArray, floor: float) -> "Intrinsic":
        """Take the components at length one."""
        return cls(vectors * np.sqrt(sizes), sizes, floor, _grid(sizes, sizes.sum() / len(vectors), 10))

    def targets(self, feature_loadings: FloatArray, loadings: FloatArray, products: FloatArray) -> Targets:
        """Find each gene's own part in F."""
        own = feature_loadings / (self.sizes + self.floor)
        norm = np.maximum(np.linalg.norm(own, axis=1), 1e-100)
        return Targets(feature_loadings, loadings, products, own / norm[:, None], norm)

    def fit(self, genes: Targets) -> tuple[FloatArray, FloatArray]:
        """The ratio a in the model without spatial terms, and the variance that it gives F, over that of the noise."""
        a, (ff, fy, yy), norm = self.grid.ratios, genes.products.T, genes.norm
        v = genes.direction * self.sizes
        u = norm[:, None] * genes.feature_loadings - v
        uv, vv, vy = (np.vecdot(each, genes.direction) for each in (u, v, genes.loadings))
        plain = np.array([norm**2 * ff - 2 * uv - vv, uv, vv, norm * fy - vy, vy, yy])
        gained, vectors = plain[0] - plain[2], np.array([u, v, genes.loadings])
        pairs = vectors[_FIRST[:6]] * vectors[_SECOND[:6]]
        uu, uv, vv, uy, vy, yy = plain[..., None] - pairs @ (a / (1 + np.outer(self.sizes, a)))
        # u joins the covariance, and v leaves.
        joins = 1 + a * uu
        leaves = 1 - a * (vv - a * uv**2 / joins)
        residual = yy - a * uy**2 / joins + a * (vy - a * uv * uy / joins) ** 2 / leaves
        deviance = len(self.features) * np.log(residual) + np.log(joins * leaves)
        ratio = self.grid.ratio_at(
            self.grid.maximise((deviance + np.log1p(np.outer(self.sizes, a)).sum(axis=0)) / -2)[1]
        )
        return ratio, ratio * (self.sizes.sum() + gained) / (len(self.features) - 1)

    def effects(self, genes: Targets, ratio: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The effects of F on each gene's feature and on its values, at this ratio a, as 2 x genes x components.

        With them come the multiples of the feature that must be added back, since F holds the gene itself.
        """
        own, ratio = genes.direction * genes.norm[:, None], ratio[:, None]
        half = genes.feature_loadings - genes.products[:, :1] * own / 2
        right = np.array([genes.feature_loadings, genes.loadings]) - genes.products.T[:2, :, None] * own
        # The system is a diagonal less half own' + own half', which Woodbury's identity solves.
        inverse = ratio / (1 + ratio * self.sizes)
        low, swapped = np.stack([half, own], axis=2) * inverse[..., None], np.stack([own, half], axis=1)
        plain = (right * inverse)[..., None]
        effects = (plain + low @ np.linalg.solve(np.eye(2) - swapped @ low, swapped @ plain))[..., 0]
        return effects, np.vecdot(effects, own)


@dataclass(frozen=True, eq=False)
class Components:
    """The whole model at one length. With ``D = I + b E``, arrays run over the grid of b first."""

    intrinsic: Intrinsic
    spectrum: Spectrum
    environment_grid: RatioGrid
    interaction_grid: RatioGrid
    #: Eigenvectors of E x components.
    rotated_features: FloatArray
    #: ``Z^m D^-1``, for each b and m up to 2, is a sum with weights ``mixing[b, m]``: of the matrices that have E's
    #: eigenvectors and ``functions`` for eigenvalues, and last of the identity.
    functions: FloatArray
    mixing: FloatArray
    #: The cross-products of F under each of those matrices.
    grams: FloatArray
    #: The sum of squares of ZF, centred.
    interaction_size: float
    #: The eigenvectors of ZF's Gram matrix under D^-1, and for each c the share of each that this term absorbs.
    interaction_vectors: FloatArray
    interaction_shares: FloatArray
    #: From a vector's products with F and with those eigenvectors to its products, for each c, with the eigenvectors
    #: of F's Gram matrix once the interactions have joined the covariance; and their shares for each c and a.
    transforms: FloatArray
    intrinsic_shares: FloatArray
    log_determinants: FloatArray

    @classmethod
    def of(cls, intrinsic: Intrinsic, spectrum: Spectrum) -> "Components":
        """Factorise the covariance at every point of the grid."""
        s, rotated = spectrum.values, spectrum.rotate(intrinsic.features.T).T.astype(float)
        by_environment = _grid(s, spectrum.gower, 9)
        gain = np.outer(by_environment.ratios, s)
        table = (s - 1) ** np.arange(3)[:, None] / (1 + gain[:, None]) - _SIGNS[:, None]
        # Partial fractions show that these 27 functions span 10 dimensions.
        norms = np.maximum(np.linalg.norm(table, axis=2, keepdims=True), 1e-100)
        functions = np.linalg.svd((table / norms).reshape(-1, len(s)), full_matrices=False)[2][:10]
        mixing = np.dstack([table @ functions.T, np.broadcast_to(_SIGNS, table.shape[:2])])
        grams = np.array([*((rotated.T * function) @ rotated for function in functions), np.diag(intrinsic.sizes)])
        own, cross, neighbors = np.tensordot(mixing, grams, 1).swapaxes(0, 1)

        values, interaction_vectors = np.linalg.eigh(neighbors)
        values = np.maximum(values, 1e-12 * intrinsic.sizes.max())
        size = values[0].sum() - (((spectrum.constant * s) @ rotated) ** 2).sum()
        by_interaction = _grid(values[0], max(size, 1e-3 * values[0].sum()) / spectrum.n_spots, 8)
        c, a = by_interaction.ratios[:, None], intrinsic.grid.ratios[:, None]
        interaction_shares = c / (1 + c * values[:, None])
        log_determinants = np.log1p(gain).sum(axis=1)[:, None] + np.log1p(c * values[:, None]).sum(axis=2)

        cross = (cross @ interaction_vectors)[:, None]
        absorbed = cross * interaction_shares[:, :, None]
        values, vectors = np.linalg.eigh(own[:, None] - absorbed @ cross.mT)
        intrinsic_gain = a * np.maximum(values, 0)[:, :, None]
        return cls(
            intrinsic=intrinsic,
            spectrum=spectrum,
            environment_grid=by_environment,
            interaction_grid=by_interaction,
            rotated_features=rotated,
            functions=functions,
            mixing=mixing,
            grams=grams,
            interaction_size=size,
            interaction_vectors=interaction_vectors,
            interaction_shares=interaction_shares,
            transforms=np.ascontiguousarray(np.concatenate([vectors.mT, -vectors.mT @ absorbed], axis=3)),
            intrinsic_shares=a / (1 + intrinsic_gain),
            log_determinants=log_determinants[..., None] + np.log1p(intrinsic_gain).sum(axis=3),
        )

    def fit(self, genes: Targets, rotated: FloatArray, row: IntArray) -> Fit:
        """Maximise over a, then c, then b.

        ``rotated`` holds the genes' features and then such values as differ from these; ``row`` says which are whose.
        """
        spectrum, intrinsic = self.spectrum, self.intrinsic
        loadings, products = self._inner_products(genes, rotated, row)
        over_c, a_index = np.stack([self._over_a(i, loadings, products) for i in range(len(self.mixing))], 2)
        over_b, c_index = self.interaction_grid.maximise(over_c)
        log_likelihood, b_index = self.environment_grid.maximise(over_b)

        to_mean = spectrum.constant * spectrum.values
        v_mean = genes.direction @ (to_mean @ self.rotated_features)
        u_mean = genes.norm * (rotated[: len(row)] @ to_mean) - v_mean
        gained = products[:, 0, 0] - products[:, 1, 1]
        interaction_size = self.interaction_size + self.mixing[0, 2] @ gained - u_mean**2 + v_mean**2
        a = intrinsic.grid.ratio_at(value_at(value_at(a_index, c_index), b_index))
        variances = np.c_[
            a * (intrinsic.sizes.sum() + gained[-1]) / (spectrum.n_spots - 1),
            self.environment_grid.ratio_at(b_index) * spectrum.gower,
            self.interaction_grid.ratio_at(value_at(c_index, b_index)) * interaction_size / (spectrum.n_spots - 1),
        ]
        return Fit(log_likelihood - over_c[:, 0, 0], np.maximum(variances, 0))

    def _inner_products(self, genes: Targets, rotated: FloatArray, row: IntArray) -> tuple[FloatArray, FloatArray]:
        """The products of u, v and the values with F (3 x components x genes) and with each other (3 x 3 x genes).

        A first axis runs over the matrices that ``mixing`` weighs. Being in the span of F, v takes no sum over spots.
        """
        n_genes, direction = len(row), genes.direction.T
        features, functions = map(self.spectrum.stored, (self.rotated_features, self.functions))
        # Whichever side has fewer vectors takes the eigenvalues.
        if len(rotated) < features.shape[1]:
            by_row = np.array([(rotated * function) @ features for function in functions]).mT
        else:
            by_row = np.array([rotated @ (function[:, None] * features) for function in functions]).mT
        v, y = self.grams @ direction, np.vstack([by_row[..., row], genes.loadings.T[None]])
        u = genes.norm * np.vstack([by_row[..., :n_genes], genes.feature_loadings.T[None]]) - v

        rotated = rotated.astype(float)
        squares, cross = self.functions @ (rotated**2).T, self.functions @ (rotated[:n_genes] * rotated[row]).T
        ff, fy, yy = np.hstack([np.array([squares[:, :n_genes], cross, squares[:, row]]), genes.products.T[:, None]])
        uv, vv, vy = ((each * direction).sum(axis=1) for each in (u, v, y))
        uu, uy = genes.norm**2 * ff - 2 * uv - vv, genes.norm * fy - vy
        return np.stack([u, v, y], axis=1), np.moveaxis(np.array([[uu, uv, uy], [uv, vv, vy], [uy, vy, yy]]), 2, 0)

    def _over_a(self, i: int, loadings: FloatArray, products: FloatArray) -> tuple[FloatArray, FloatArray]:
        """At the i-th value of b: for genes x c, the maximum over a and its fractional index."""
        loadings, products = (np.tensordot(self.mixing[i], each, 1) for each in (loadings, products))
        on_neighbors = self.interaction_vectors[i].T @ loadings[_POWER + 1, _ROW]
        residual, determinant = _likelihood_terms(
            np.ascontiguousarray(products[_POWER[_FIRST] + _POWER[_SECOND], _ROW[_FIRST], _ROW[_SECOND]]),
            on_neighbors,
            self.transforms[i][:, None] @ np.hstack([loadings[_POWER, _ROW], on_neighbors]),
            self.interaction_shares[i],
            np.ascontiguousarray(self.intrinsic_shares[i]),
            self.interaction_grid.ratios,
            self.intrinsic.grid.ratios,
        )
        deviance = self.spectrum.n_spots * np.log(residual) + np.log(determinant) + self.log_determinants[i][..., None]
        return self.intrinsic.grid.maximise(deviance.transpose(2, 0, 1) / -2)


@kernel
def _likelihood_terms(
    products: FloatArray,
    on_neighbors: FloatArray,
    on_features: FloatArray,
    interaction_shares: FloatArray,
    intrinsic_shares: FloatArray,
    c_ratios: FloatArray,
    a_ratios: FloatArray,
) -> FloatArray:
    """The values' sum of squares under the inverse covariance, and a gene's factor on its determinant: c x a x genes.

    ``products`` holds the pairs of u, Zu, v, Zv and the values under the inverse so far. Genes come last in every
    array, so that they fill the vector lanes.
    """
    n_pairs, n_genes = products.shape
    found = np.empty((2, len(c_ratios), len(a_ratios), n_genes))
    by_interaction, by_intrinsic = np.empty((n_pairs, len(c_ratios), n_genes)), np.empty((n_pairs, *found.shape[2:]))
    form, scale = np.empty((5, 5, n_genes)), np.empty(n_genes)
    _weighted_pairs(on_neighbors, interaction_shares, by_interaction)
    for c in range(len(c_ratios)):
        _weighted_pairs(on_features[c], intrinsic_shares[c], by_intrinsic)
        for a in range(len(a_ratios)):
            # The interaction and intrinsic terms of all genes join the covariance.
            for pair in range(n_pairs):
                entry = form[_FIRST[pair], _SECOND[pair]]
                for gene in range(n_genes):
                    entry[gene] = products[pair, gene] - by_interaction[pair, c, gene] - by_intrinsic[pair, a, gene]
            # Then u and Zu join it, and v and Zv leave.
            determinant = found[1, c, a]
            for step in range(4):
                ratio = (c_ratios[c] if step % 2 else a_ratios[a]) * (1 if step < 2 else -1)
                for gene in range(n_genes):
                    pivot = 1 + ratio * form[step, step, gene]
                    determinant[gene] = pivot * determinant[gene] if step else pivot
                    scale[gene] = ratio / pivot
                for i in range(step + 1, 5):
                    for j in range(step + 1, i + 1):
                        entry, first, second = form[i, j], form[i, step], form[j, step]
                        for gene in range(n_genes):
                            entry[gene] -= scale[gene] * first[gene] * second[gene]
            for gene in range(n_genes):
                found[0, c, a, gene] = form[4, 4, gene]
    return found


@kernel
def _weighted_pairs(vectors: FloatArray, weights: FloatArray, found: FloatArray) -> None:
    """For each pair of ``vectors``, each of components x genes, sum their product under each row of ``weights``."""
    product = np.empty(vectors.shape[1:])
    flat = product.ravel()
    for pair in range(len(found)):
        first, second = vectors[_FIRST[pair]].ravel(), vectors[_SECOND[pair]].ravel()
        for entry in range(len(flat)):
            flat[entry] = first[entry] * second[entry]
        np.dot(weights, product, found[pair])
