"""What measuring does to a tissue: molecules in the wrong cell, a background, and errors of deconvolution."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from svgenes._space.neighbors import nearest_neighbors
from svgenes._stats.blocks import entry_owners
from svgenes._types import FloatArray, IntArray
from svgenes.datasets._counts import draw_counts
from svgenes.datasets._parts import Part, consecutive, summed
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
    parts: Iterable[Part], neighbors: IntArray, share: float, rng: np.random.Generator
) -> Iterator[tuple[Part, IntArray]]:
    """One section after each molecule has moved to a neighbour with this chance, and the cell that each row is from."""
    reach = _REACH[: neighbors.shape[1]] / _REACH[: neighbors.shape[1]].sum()
    for rows, counts in parts:
        if not len(reach):
            yield (rows, counts), rows
            continue
        kept, lost = counts.copy(), rng.binomial(counts.data.astype(np.int64), share)
        kept.data -= lost
        kept.eliminate_zeros()
        yield (rows, kept), rows
        cells = entry_owners(counts).repeat(lost)
        ways = rng.choice(len(reach), len(cells), p=reach) * len(rows) + cells
        molecules = np.ones(len(ways), counts.dtype), (ways, counts.indices.repeat(lost))
        moved = sparse.csr_matrix(molecules, (len(reach) * len(rows), counts.shape[1]))
        yield (neighbors[rows].T.ravel(), moved), np.tile(rows, len(reach))


def within_reach(coords: FloatArray, n_jobs: int) -> IntArray:
    """The neighbours to which each cell's molecules can stray."""
    return nearest_neighbors(coords, len(_REACH), n_jobs) if len(coords) > 1 else np.empty((len(coords), 0), int)


def add_spillover(tissue: Scaffold, share: float, rng: np.random.Generator, n_jobs: int) -> None:
    """Move molecules within each section, and record the share of each cell's counts that other types made."""
    adata = tissue.adata
    types = adata.obs["cell_type"].cat.codes.to_numpy() if tissue.fitted is None else np.arange(adata.n_obs)
    parts, foreign = [], np.zeros(adata.n_obs)
    for own in (np.flatnonzero(tissue.section == number) for number in range(tissue.n_sections)):
        chunks = consecutive(adata.X[own[start : start + _CHUNK_SPOTS]] for start in range(0, len(own), _CHUNK_SPOTS))
        for (rows, counts), origins in spilled(chunks, within_reach(adata.obsm["spatial"][own], n_jobs), share, rng):
            parts.append((own[rows], counts))
            is_foreign = types[own[rows]] != types[own[origins]]
            np.add.at(foreign, own[rows], is_foreign * counts.sum(axis=1, dtype=float).A1)
    adata.X = summed(parts, adata.n_obs)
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
