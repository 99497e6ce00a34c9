"""Drawing sparse negative-binomial counts, a few spots at a time."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse

from svgenes._runtime.threads import thread_map
from svgenes._types import FloatArray

#: The dispersion that stands for Poisson counts.
LEAST_DISPERSION = 1e-4
_CHUNK_ENTRIES = 2**19
# Half the step between single-precision uniforms, which keeps them off zero.
_HALF_STEP = 2.0**-25


def draw_counts(
    means_of: Callable[[slice], FloatArray], n_spots: int, dispersion: FloatArray, rng: np.random.Generator, n_jobs: int
) -> sparse.csr_matrix:
    """Spots x genes with variance ``mean + dispersion * mean**2``; ``means_of`` gives the means of some spots."""
    return sparse.vstack(list(counts_in_chunks(means_of, n_spots, dispersion, rng, n_jobs)), format="csr")


def counts_in_chunks(
    means_of: Callable[[slice], FloatArray], n_spots: int, dispersion: FloatArray, rng: np.random.Generator, n_jobs: int
) -> Iterator[sparse.csr_matrix]:
    """The same counts, a few consecutive spots at a time."""
    step = max(_CHUNK_ENTRIES // len(dispersion), 1)
    starts = range(0, n_spots, step)
    dispersion = np.maximum(dispersion, LEAST_DISPERSION)
    entropy = int(rng.integers(2**63))

    def draw(start: int) -> sparse.csr_matrix:
        return _draw_chunk(means_of(slice(start, start + step)), dispersion, np.random.default_rng([entropy, start]))

    return thread_map(draw, starts, n_jobs)


def _draw_chunk(means: FloatArray, dispersion: FloatArray, rng: np.random.Generator) -> sparse.csr_matrix:
    n_spots, n_genes = means.shape
    uniform = rng.random(means.shape, np.float32)
    # P(count > 0) is at most the mean, so one comparison settles most entries of a sparse matrix.
    entries = np.flatnonzero(uniform < means).astype(np.int32)
    genes = entries % n_genes
    mean, excess = means.take(entries).astype(float), dispersion.take(genes)

    counts = np.empty(len(entries), np.float32)
    low, high = np.flatnonzero(mean < 1), np.flatnonzero(mean >= 1)
    counts[low] = _upper_quantile(uniform.take(entries[low]).astype(float) + _HALF_STEP, mean[low], excess[low])
    counts[high] = rng.poisson(rng.gamma(1 / excess[high], mean[high] * excess[high]))
    row_starts = np.searchsorted(entries, np.arange(n_spots + 1) * n_genes).astype(np.int32)
    chunk = sparse.csr_matrix((counts, genes, row_starts), shape=means.shape)
    chunk.eliminate_zeros()
    return chunk


def _upper_quantile(tail: FloatArray, mean: FloatArray, dispersion: FloatArray) -> FloatArray:
    """The least count that is exceeded with probability at most ``tail``."""
    counts = np.zeros(len(tail), np.float32)
    mass = np.exp(-np.log1p(mean * dispersion) / dispersion)
    ratio = mean / (1 + mean * dispersion)
    left, active, count = 1 - tail - mass, np.arange(len(tail)), 0
    while len(more := np.flatnonzero(left > 0)):
        active, ratio, dispersion = active[more], ratio[more], dispersion[more]
        mass = mass[more] * ratio * (1 + count * dispersion) / (count + 1)
        left = left[more] - mass
        count += 1
        counts[active] = count
    return counts
