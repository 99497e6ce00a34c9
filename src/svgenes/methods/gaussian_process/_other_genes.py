"""The principal components that stand for all genes in SVCA."""

from functools import partial

import numpy as np

from svgenes._runtime.intrinsics import WIDTH, sum_rows
from svgenes._runtime.jit import kernel
from svgenes._space.sites import Sites
from svgenes._stats.blocks import gene_sums
from svgenes._stats.panels import Panels, zero_panel
from svgenes._stats.spectrum import EXACT_SPOTS
from svgenes._stats.split import Split
from svgenes._types import Block, FloatArray, IntArray
from svgenes.methods import Genes, UntestableSectionError
from svgenes.methods.gaussian_process._naivede import Stabiliser
from svgenes.methods.gaussian_process._variance_components import Intrinsic


def leading_components(
    genes: Genes, sites: Sites, stabiliser: Stabiliser, log_depth: FloatArray, n_components: int
) -> Intrinsic:
    """Of the genes' stabilised residuals and the centred log depth."""
    # Subspace iteration on F F', of which log depth is one more column; one exact pass on a small section.
    exact, shape = len(sites) <= EXACT_SPOTS, (len(sites), n_components + 20)
    image = np.eye(len(sites)) if exact else np.random.default_rng(0).standard_normal(shape)
    for _ in range(1 if exact else 4):
        basis = image if exact else np.linalg.qr(image)[0]
        image, total, summed = np.outer(log_depth, log_depth @ basis), log_depth @ log_depth, np.zeros(basis.shape)
        probes = None if exact else Panels.of([_off(stabiliser, basis)]).rows.reshape(-1, len(sites), WIDTH)
        for product, squares in genes.map(partial(_covariance_times, sites, stabiliser, probes)):
            summed, total = summed + product[:, : basis.shape[1]], total + squares
        image += summed if exact else _off(stabiliser, summed)
    values, vectors = np.linalg.eigh(basis.T @ image)
    n_kept = min(n_components, len(sites) - 1)
    values, vectors = values[-n_kept:], vectors[:, -n_kept:]
    # The other components are taken as equal, which makes them a part of the noise.
    floor = max(total - values.sum(), 0) / max(len(sites) - 1 - n_kept, 1)
    kept = values - floor > 1e-9 * total + 1e-20
    if not kept.any():
        raise UntestableSectionError("no gene varies, apart from depth")
    return Intrinsic.of(basis @ vectors[:, kept], values[kept] - floor, floor)


def _off(stabiliser: Stabiliser, columns: FloatArray) -> FloatArray:
    """Sites x columns, less what the stabiliser regresses out."""
    return columns - stabiliser.shapes.T @ (stabiliser.shapes @ columns)


def _covariance_times(
    sites: Sites, stabiliser: Stabiliser, panels: FloatArray | None, block: Block
) -> tuple[FloatArray, float]:
    """The features' cross-products, or those of their sparse parts times some panels; and their sum of squares."""
    features = stabiliser.residuals(sites.values(block))
    if panels is None:
        product = features.dense.T @ features.dense
    else:
        images = [zero_panel(len(sites)) for _ in panels]
        for panel, image in zip(panels, images):
            _there_and_back(*features.arrays, panel, image)
        product = np.hstack(images)
    return product, float(feature_squares(features).sum())


@kernel
def _there_and_back(
    starts: IntArray, sites: IntArray, values: FloatArray, panel: FloatArray, image: FloatArray
) -> None:
    loadings = np.empty(WIDTH, np.float32)
    for gene in range(len(starts) - 1):
        first, end = np.int64(starts[gene]), np.int64(starts[gene + 1])
        sum_rows(loadings, panel, 0, sites, values, (first, end))
        for entry in range(first, end):
            site, value = sites[entry], np.float32(values[entry])
            for k in range(panel.shape[1]):
                image[site, k] += value * loadings[k]


def feature_squares(features: Split) -> FloatArray:
    """Each feature's sum of squares; its shapes are orthonormal."""
    whole = gene_sums(features.nonzero, features.nonzero.data**2)
    left = whole - np.vecdot(features.coefficients, features.coefficients)
    return np.where(left > 1e-13 * whole, left, 0)
