"""What measuring does to a tissue: molecules in the wrong cell, a background, and errors of deconvolution."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from svgenes._space.neighbors import nearest_neighbors
from svgenes._types import FloatArray, IntArray
from svgenes.datasets._counts import draw_counts
from svgenes.datasets._scaffold import Scaffold, numbered
from svgenes.datasets._tissue import Sites, smooth_field
from svgenes.datasets._truth import FLAT

#: The share of a cell's lost molecules that each of its nearest neighbours gets.
_REACH = np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.04])
_CHUNK_SPOTS = 50_000
_FIELDS_PER_AXIS = 5
_FIELD_SPREAD = 0.7
_N_CONTROLS = 40


def spilled(
    counts: sparse.csr_matrix, coords: FloatArray, types: IntArray, share: float, rng: np.random.Generator, n_jobs: int
) -> tuple[sparse.csr_matrix, FloatArray]:
    """One section after each molecule has moved to a neighbour with this chance, and each cell's foreign molecules."""
    n_spots = counts.shape[0]
    if n_spots < 2:
        return counts, np.zeros(n_spots)
    neighbors = nearest_neighbors(coords, len(_REACH), n_jobs)
    reach = _REACH[: neighbors.shape[1]] / _REACH[: neighbors.shape[1]].sum()
    kept, moves, foreign = counts.copy(), [], np.zeros(n_spots)
    for start in range(0, n_spots, _CHUNK_SPOTS):
        bounds = counts.indptr[start : start + _CHUNK_SPOTS + 1]
        entries = slice(bounds[0], bounds[-1])
        lost = rng.binomial(counts.data[entries].astype(np.int64), share)
        kept.data[entries] -= lost
        source = np.arange(start, start + len(bounds) - 1).repeat(np.diff(bounds)).repeat(lost)
        target = neighbors[source, rng.choice(len(reach), len(source), p=reach)]
        moves.append((target, counts.indices[entries].repeat(lost)))
        foreign += np.bincount(target, types[source] != types[target], n_spots)
    kept.eliminate_zeros()
    targets, genes = map(np.concatenate, zip(*moves))
    return kept + sparse.csr_matrix((np.ones(len(genes), counts.dtype), (targets, genes)), counts.shape), foreign


def add_spillover(tissue: Scaffold, share: float, rng: np.random.Generator, n_jobs: int) -> None:
    """Move molecules within each section, and record the share of each cell's counts that other types made."""
    adata = tissue.adata
    types = adata.obs["cell_type"].cat.codes.to_numpy() if tissue.fitted is None else np.arange(adata.n_obs)
    rows = [np.flatnonzero(tissue.section == number) for number in range(tissue.n_sections)]
    parts = [spilled(adata.X[own], adata.obsm["spatial"][own], types[own], share, rng, n_jobs) for own in rows]
    back = np.argsort(np.concatenate(rows))
    adata.X = sparse.vstack([counts for counts, _ in parts], format="csr")[back]
    foreign = np.concatenate([foreign for _, foreign in parts])[back]
    adata.obs["contamination"] = foreign / np.maximum(np.asarray(adata.X.sum(axis=1)).ravel(), 1)


def miscounted(shares: FloatArray, sites: Sites, size: float, rng: np.random.Generator) -> FloatArray:
    """Proportions with the errors of a deconvolution: shrinkage, confusion of two types, noise and regional bias."""
    blurred = (1 - size) * shares + size / 2 * (shares.mean(axis=0) + np.roll(shares, 1, axis=1))
    bias = np.column_stack([smooth_field(sites.places, 0.3, rng) for _ in shares.T])[sites.of_spot]
    amounts = blurred * np.exp(size * (2 * rng.normal(size=shares.shape) + bias))
    return (amounts / amounts.sum(axis=1, keepdims=True)).astype(np.float32)


def add_proportion_errors(tissue: Scaffold, size: float, rng: np.random.Generator) -> None:
    """Replace the proportions by estimates, and keep the true ones beside them."""
    true = tissue.adata.obsm["true_proportions"] = tissue.adata.obsm["proportions"]
    estimates = miscounted(true.to_numpy(float), tissue.sites, size, rng)
    tissue.adata.obsm["proportions"] = pd.DataFrame(estimates, true.index, true.columns)


def with_background(tissue: Scaffold, level: float, rng: np.random.Generator, n_jobs: int) -> AnnData:
    """The table with control probes appended, and in every column a background that differs by field of view."""
    adata = tissue.adata
    steps = [pd.cut(axis, _FIELDS_PER_AXIS, labels=False) for axis in adata.obsm["spatial"].T[:2]]
    field = (tissue.section * _FIELDS_PER_AXIS + steps[0]) * _FIELDS_PER_AXIS + steps[1]
    rate = rng.lognormal(0, _FIELD_SPREAD, field.max() + 1)[field]
    rate *= level / rate.mean()
    n_columns = adata.n_vars + _N_CONTROLS
    noise = draw_counts(
        lambda spots: np.tile(rate[spots, None], n_columns), len(rate), np.zeros(n_columns), rng, n_jobs
    )
    counts = sparse.csr_matrix((adata.X.data, adata.X.indices, adata.X.indptr), noise.shape)

    controls = pd.DataFrame(index=numbered("NegControlProbe_", _N_CONTROLS))
    controls = controls.assign(is_spatial=False, pattern=FLAT, strength=0.0, mean=0.0, dispersion=0.0)
    var = pd.concat([adata.var, controls]).astype({"pattern": "category"})
    var["control_probe"] = np.r_[adata.var.get("control_probe", np.zeros(adata.n_vars, bool)), [True] * _N_CONTROLS]
    obs = adata.obs.assign(fov=field + 1, background=rate)
    return AnnData(counts + noise, obs, var, dict(adata.uns), obsm=dict(adata.obsm))
